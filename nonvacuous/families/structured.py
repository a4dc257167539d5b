"""Structured priors: each layer has a variance and a taper of its own."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import jax
import msgspec
import numpy as np
from msgspec import Meta

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.core.hashing import checksum
from nonvacuous.core.trees import Params, paths
from nonvacuous.families.family import Family
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.taper import Layer, Taper

Structure = Mapping[str, Taper]
"""Tapers by the layer's name, such as "Dense_0". Every layer gets its own variance, named or not."""

# A unit that a taper silences keeps its initial weights. The others need room to outweigh those.
STRUCTURED_GRID: VarianceGrid = VarianceGrid(top=10, start=0)


class _StoredLayer(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    leaves: tuple[Annotated[int, Meta(ge=0)], ...]
    taper: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Structured(Family):
    """Gaussians with a λ for each layer, and within a layer the covariance that its `Taper` gives."""

    layers: tuple[Layer, ...] = field(repr=False, metadata={"static": True})

    default_grid = STRUCTURED_GRID
    tapered = True

    @property
    def variances(self) -> tuple[int, ...]:
        return (len(self.layers),)

    @property
    def costs(self) -> list[float]:
        return [layer.taper.cost for layer in self.layers]

    def layer_of(self, position: int, free: Sequence[int] = ()) -> Layer:
        return next(layer for layer in self.layers if position in layer.leaves)

    def log_variance_of(self, position: int, log_variance: jax.Array) -> jax.Array:
        return log_variance[self.layers.index(self.layer_of(position))]

    def check(self, leaves: Sequence[Any], free: Sequence[int]) -> None:
        if sorted(position for layer in self.layers for position in layer.leaves) != list(free):
            raise InputError("The prior's layers do not hold each of its parameters exactly once.")
        for layer in self.layers:
            if layer.taper.is_flat:
                continue
            kernels = [leaves[position].shape for position in layer.leaves if leaves[position].ndim > 1]
            if len(kernels) != 1:
                raise InputError(f"{layer.name} has no kernel, so it cannot have a taper.")
            layer.taper.check(kernels[0], layer.name)

    def hashed(self) -> list[Any]:
        digest = checksum(self.describe()["layers"])
        return [np.frombuffer(bytes.fromhex(digest), np.uint8)]

    def describe(self) -> dict[str, Any]:
        layers = [
            {"name": layer.name, "leaves": layer.leaves, "taper": dataclasses.asdict(layer.taper)}
            for layer in self.layers
        ]
        return super().describe() | {"layers": layers}

    @classmethod
    def stored(cls, description: Mapping[str, Any], arrays: Mapping[str, Any]) -> Self | None:
        if description.get("layers") is None:
            return None
        layers = msgspec.convert(description["layers"], list[_StoredLayer])
        return cls(tuple(Layer(each.name, each.leaves, Taper(**each.taper)) for each in layers))


def family_for(mean: Params, frozen: Collection[int], structure: Structure | None) -> Family:
    """The family that an argument `structure=` stands for."""
    if structure is None:
        return Family()
    if not isinstance(structure, Mapping) or not all(isinstance(each, Taper) for each in structure.values()):
        raise InputError(
            "structure must map the names of layers to tapers, as {'Dense_0': Taper(units=30)} does, "
            f"not be {structure!r}."
        )
    layers = _layers(mean, frozen)
    known = [name for name, _ in layers]
    for name in structure:
        if name not in known:
            raise InputError(f"structure names {name!r}, but the trained layers are: {abridged(known, 12)}.")
    return Structured(tuple(Layer(name, leaves, structure.get(name, Taper())) for name, leaves in layers))


def _layers(mean: Params, frozen: Collection[int]) -> list[tuple[str, tuple[int, ...]]]:
    """Each layer's name, and the positions of its leaves that are not frozen.

    The leaves under one parent are a layer, unless they hold several kernels. Then each is its own.
    """
    names = [path.removeprefix("params/") for path in paths(mean)]
    leaves = jax.tree.leaves(mean)
    by_parent = collections.defaultdict(list)
    for position, name in enumerate(names):
        if position not in frozen:
            parent, _, _ = name.rpartition("/")
            by_parent[parent].append(position)
    layers: list[tuple[str, tuple[int, ...]]] = []
    for parent, members in by_parent.items():
        kernel_count = sum(leaves[position].ndim > 1 for position in members)
        if parent and kernel_count <= 1:
            layers.append((parent, tuple(members)))
        else:
            layers.extend((names[position], (position,)) for position in members)
    return layers
