"""Priors that were posteriors: Gaussians with the covariance that an earlier training gave them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from nonvacuous.core.errors import InputError
from nonvacuous.families.family import Family, Leaves
from nonvacuous.families.grid import WIDEST_LOG_VARIANCE, VarianceGrid
from nonvacuous.families.structured import Structured
from nonvacuous.families.taper import Layer

if TYPE_CHECKING:
    from nonvacuous.proof.posterior import Block

# Within this, the sum with a posterior's own log-variance still has a normal float32 exponential.
WIDEST_LOG_RATIO = 20.0

SlotFields = tuple[int, int | None, bool]
"""A `Slot`: the positions of a kernel and of any bias, and whether the kernel is transposed."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Rotated:
    """A layer's log-variances along a basis, as a posterior's block has them."""

    log_ratio: jax.Array
    basis: jax.Array
    slot: SlotFields = field(metadata={"static": True})

    @property
    def leaves(self) -> set[int]:
        weights, bias, _ = self.slot
        return {weights} if bias is None else {weights, bias}


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    layers: Any
    rotated: list[SlotFields]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Inherited(Family):
    """The priors N(w, λΣ), for an earlier posterior N(w, Σ). Their posteriors are diagonal where that was.

    Attributes:
        first: The family that the first posterior was measured from, which has the layers and their tapers.
        log_variance: The earlier posterior's ln λ, in that family's shape.
        log_ratios: Its ρ, for each leaf where it was diagonal in the weights' own axes.
        rotated: Its ρ and its basis elsewhere.
    """

    first: Family
    log_variance: jax.Array = field(repr=False)
    log_ratios: Leaves = field(repr=False)
    rotated: tuple[Rotated, ...] = field(repr=False)

    # It holds λ = 1 alone, which costs nothing.
    default_grid = VarianceGrid(top=1, step=1, size=1)
    takes_a_basis = False
    learnt = True

    def log_variance_of(self, position: int, log_variance: jax.Array) -> jax.Array:
        return self.first.log_variance_of(position, self.log_variance) + log_variance

    def layer_of(self, position: int, free: Sequence[int]) -> Layer:
        return self.first.layer_of(position, free)

    def stretched(self, block: Block) -> Block:
        if block.basis is None:
            earlier = block.slot.gather(self.log_ratios)
        else:
            earlier = next(each.log_ratio for each in self.rotated if each.slot == block.slot)
        if earlier.shape != block.shift.shape:
            # In training, a block may hold only a layer's first units.
            earlier = earlier[:, : block.shift.shape[1]]
        return replace(block, shift=jnp.exp(earlier / 2) * block.shift, log_ratio=block.log_ratio + earlier)

    def allows(self, block: Block) -> bool:
        if block.basis is None:
            return set(block.slot.leaves) <= self.log_ratios.keys()
        return any(
            each.slot == block.slot
            and np.array_equal(each.basis, block.basis)
            and each.log_ratio.shape == block.log_ratio.shape
            for each in self.rotated
        )

    @property
    def bases(self) -> dict[SlotFields, jax.Array]:
        return {each.slot: each.basis for each in self.rotated}

    @property
    def costs(self) -> list[float]:
        return self.first.costs

    def check(self, leaves: Sequence[Any], free: Sequence[int]) -> None:
        """Its bases are checked as the posterior's, which must equal them."""
        self.first.check(leaves, free)
        covered = [*self.log_ratios, *(leaf for each in self.rotated for leaf in each.leaves)]
        log_ratios = [*self.log_ratios.values(), *(each.log_ratio for each in self.rotated)]
        fits = (
            sorted(covered) == list(free)
            and all(each.shape == leaves[position].shape for position, each in self.log_ratios.items())
            and self.log_variance.shape == self.first.variances
            and all(each.dtype == np.float32 for each in jax.tree.leaves(self))
        )
        in_range = all((np.abs(each) <= WIDEST_LOG_RATIO).all() for each in log_ratios)
        if not (fits and in_range and (np.abs(self.log_variance) <= WIDEST_LOG_VARIANCE).all()):
            raise InputError("The prior's variances do not fit its parameters, or are out of range.")

    def hashed(self) -> list[Any]:
        slots = [[weights, -1 if bias is None else bias, flip] for weights, bias, flip in self.bases]
        return [*self.first.hashed(), np.array(slots, np.int32), *jax.tree.leaves(self)]

    def unstretched(self, position: int, distance: jax.Array) -> jax.Array:
        raise InputError("A prior that was a posterior takes no weights to start from, or to compress.")

    def describe(self) -> dict[str, Any]:
        stored = {"layers": self.first.describe()["layers"], "rotated": [list(slot) for slot in self.bases]}
        return super().describe() | {"inherited": stored}

    def arrays(self, names: Sequence[str]) -> dict[str, jax.Array]:
        arrays = {f"log_ratio/{names[position]}": each for position, each in self.log_ratios.items()}
        for number, each in enumerate(self.rotated):
            arrays[f"rotated/{number}/log_ratio"] = each.log_ratio
            arrays[f"rotated/{number}/basis"] = each.basis
        return arrays | {"log_variance": self.log_variance}

    @classmethod
    def stored(cls, description: Mapping[str, Any], arrays: Mapping[str, Any]) -> Self | None:
        if description.get("inherited") is None:
            return None
        stored = msgspec.convert(description["inherited"], _Stored)
        first = Structured.stored({"layers": stored.layers}, {}) or Family()
        if not arrays:
            # Without its arrays, it still gives its selection cost.
            return cls(first, jnp.zeros(first.variances, jnp.float32), {}, ())
        on_device = jax.device_put(dict(arrays))
        names = enumerate(f"log_ratio/{name}" for name in description["leaves"])
        log_ratios = {position: on_device[name] for position, name in names if name in arrays}
        rotated = [
            Rotated(on_device[f"rotated/{number}/log_ratio"], on_device[f"rotated/{number}/basis"], slot)
            for number, slot in enumerate(stored.rotated)
        ]
        return cls(first, on_device["log_variance"], log_ratios, tuple(rotated))
