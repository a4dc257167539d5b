"""Priors, posteriors and networks as named arrays, with the JSON that says how they fit together."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax.core import FrozenDict
from numpy.typing import NDArray

from nonvacuous.checks.figures import validated
from nonvacuous.core.devices import to_host
from nonvacuous.core.errors import check_count
from nonvacuous.core.trees import Params, paths
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.registry import stored_family
from nonvacuous.families.search_space import MAX_CANDIDATES, Member
from nonvacuous.inputs.equinox import is_equinox
from nonvacuous.inputs.parameters import Origin
from nonvacuous.inputs.pretraining import Pretraining
from nonvacuous.proof.certificate import Whole
from nonvacuous.proof.posterior import Block, Posterior, Slot
from nonvacuous.proof.prior import GridIndex, Prior
from nonvacuous.proof.split import Split

Arrays = dict[str, NDArray[Any]]
Json = Any


class _StoredKey(msgspec.Struct):
    impl: str
    data: list[int]


class _StoredPrior(msgspec.Struct):
    origin: Origin
    key: _StoredKey | None
    grid: dict[str, Any]
    candidates: int
    leaves: list[str]
    tree: Any
    split: dict[str, Any] | None = None
    frozen: list[Whole] = []
    member: dict[str, Any] | None = None
    pretrained: Pretraining | None = None


class _StoredSlot(msgspec.Struct, forbid_unknown_fields=True):
    weights: Whole
    bias: Whole | None = None
    transposed: bool = False


def pack_prior(prior: Prior) -> tuple[Json, Arrays]:
    names, key = leaf_names(prior.mean), prior.key
    description = {
        "origin": prior.origin,
        "key": None
        if key is None
        else {"impl": str(jax.random.key_impl(key)), "data": to_host(key).tolist()},
        "grid": dataclasses.asdict(prior.grid),
        "candidates": prior.candidates,
        "split": None if prior.split is None else prior.split.describe(),
        "frozen": list(prior.frozen),
        **({"member": prior.member.describe()} if prior.member else {}),
        **({"pretrained": dataclasses.asdict(prior.pretrained)} if prior.pretrained else {}),
        **prior.family.describe(),
        "leaves": names,
        "tree": _plain_tree(prior.mean, names),
    }
    arrays = dict(zip(names, jax.tree.leaves(prior.mean), strict=True)) | prior.family.arrays(names)
    return description, _on_host(arrays)


def described_prior(description: Json, arrays: Arrays) -> Prior:
    """The prior before its mean is filled in: enough for its selection cost and its assumptions alone.

    Each leaf of its mean is that leaf's name. Where the description has no tree, the mean is their list.
    """
    stored = validated(description, _StoredPrior, "prior")
    tree = stored.leaves if stored.tree is None else _decode(stored.tree)
    if jax.tree.leaves(tree) != stored.leaves or max(stored.frozen, default=0) >= len(stored.leaves):
        raise ValueError("the prior's tree, its leaves and its frozen positions differ")
    check_count("candidates", stored.candidates, maximum=MAX_CANDIDATES)
    key = stored.key and jax.random.wrap_key_data(
        jnp.array(stored.key.data, jnp.uint32), impl=stored.key.impl
    )
    split = None if stored.split is None else Split.stored(**stored.split)
    static = (VarianceGrid(**stored.grid), stored.origin, stored.candidates, tuple(sorted(stored.frozen)))
    member = None if stored.member is None else Member.stored(**stored.member)
    family, unsealed = stored_family(description, arrays), jnp.zeros(0, jnp.uint8)
    return Prior(tree, key, unsealed, split, *static, family, member, stored.pretrained)


def unpack_prior(description: Json, arrays: Arrays) -> Prior:
    prior, names = described_prior(description, arrays), description["leaves"]
    _check_names(arrays, [*names, *prior.family.arrays(names)])
    for position, name in enumerate(names):
        if position not in prior.frozen and arrays[name].dtype != np.float32:
            raise ValueError(f"the prior's {name} is neither float32 nor frozen")
        if not np.isfinite(arrays[name]).all():
            raise ValueError(f"the prior's {name} is not finite")
    return prior.resealed(mean=jax.tree.map(lambda name: jax.device_put(arrays[name]), prior.mean))


def pack_posterior(posterior: Posterior) -> tuple[Json, Arrays]:
    arrays = {
        f"{position}/{name}": array
        for position, block in enumerate(posterior.blocks)
        for name in ("shift", "log_ratio", "basis")
        if (array := getattr(block, name)) is not None
    }
    blocks = [block.slot._asdict() for block in posterior.blocks]
    return {"grid_index": posterior.grid_index(), "blocks": blocks}, _on_host(arrays)


def described_index(description: Json, prior: Prior) -> GridIndex:
    """Where the posterior's prior variance, or each layer's, lies on the grid."""
    index: GridIndex = description["grid_index"]
    for each in index if isinstance(index, list) else [index]:
        check_count("The grid index", each, maximum=prior.grid.size)
    if np.shape(index) != prior.family.variances:
        raise ValueError("the posterior does not have one grid index for each of the prior's variances")
    return index


def unpack_posterior(description: Json, arrays: Arrays, prior: Prior) -> Posterior:
    posterior = unchecked_posterior(description, arrays, prior)
    posterior.check()
    _check_names(arrays, list(pack_posterior(posterior)[1]))
    return posterior


def unchecked_posterior(description: Json, arrays: Arrays, prior: Prior) -> Posterior:
    """The posterior, before it is held against the prior's arrays."""

    def block(position: int, slot: Json) -> Block:
        shift, log_ratio = (jax.device_put(arrays[f"{position}/{name}"]) for name in ("shift", "log_ratio"))
        basis = arrays.get(f"{position}/basis")
        # Testing that it is orthonormal takes memory in the square of its width.
        if basis is not None and (basis.ndim != 2 or basis.shape[1] > len(basis)):
            raise ValueError(f"a basis cannot have the shape {basis.shape}")
        return Block(shift, log_ratio, jax.device_put(basis), Slot(**msgspec.structs.asdict(slot)))

    index, slots = (
        described_index(description, prior),
        validated(description["blocks"], list[_StoredSlot], "blocks"),
    )
    blocks = tuple(itertools.starmap(block, enumerate(slots)))
    return Posterior(prior, jax.device_put(prior.grid.log_variance(index)), blocks)


def pack_networks(networks: Sequence[Params]) -> Arrays:
    return {
        f"{number}/{name}": np.array(leaf, order="C")
        for number, params in enumerate(networks)
        for name, leaf in zip(leaf_names(params), jax.tree.leaves(params), strict=True)
    }


def unpack_networks(arrays: Arrays, names: list[str], count: int, like: Params) -> tuple[Params, ...]:
    centre, structure = jax.tree.flatten(like)
    _check_names(arrays, [f"{number}/{name}" for number in range(count) for name in names])
    networks = [[arrays[f"{number}/{name}"] for name in names] for number in range(count)]
    for leaves in networks:
        for leaf, wanted in zip(leaves, centre, strict=True):
            if (leaf.shape, leaf.dtype) != (wanted.shape, wanted.dtype) or not np.isfinite(leaf).all():
                raise ValueError("a network's arrays are not finite, or not shaped like the prior's")
    return tuple(jax.tree.unflatten(structure, jax.device_put(leaves)) for leaves in networks)


def leaf_names(params: Params) -> list[str]:
    """Each leaf's position and path. The position keeps names distinct whatever the keys hold."""
    return [f"{position}/{path}" for position, path in enumerate(paths(params))]


def _on_host(arrays: Mapping[str, jax.Array]) -> Arrays:
    return {name: np.array(array, order="C") for name, array in arrays.items()}


def _check_names(arrays: Arrays, names: list[str]) -> None:
    if sorted(arrays) != sorted(names) or any(array.dtype.itemsize > 4 for array in arrays.values()):
        raise ValueError("the stored arrays are not the 32-bit arrays that it lists")


def _plain_tree(params: Params, names: list[str]) -> Json:
    """The structure as JSON, or None if it holds a class, which only its owner's code could rebuild."""
    if is_equinox(params):
        # Such a module takes its arrays by their order.
        return ["list", *names]
    try:
        encoded = _encode(jax.tree.unflatten(jax.tree.structure(params), names))
    except (TypeError, ValueError, AttributeError):
        return None
    return encoded if jax.tree.leaves(_decode(encoded)) == names else None


def _encode(tree: Any) -> Json:
    if tree is None or isinstance(tree, str):
        return tree
    if type(tree) in (list, tuple):
        return [type(tree).__name__, *map(_encode, tree)]
    if type(tree) in (dict, FrozenDict) and all(isinstance(key, str) for key in tree):
        return {key: _encode(value) for key, value in tree.items()}
    if type(tree) is dict and all(type(key) is int for key in tree):
        return ["numbered", *([key, _encode(value)] for key, value in tree.items())]
    raise TypeError


def _decode(tree: Json) -> Any:
    if isinstance(tree, list) and tree[0] == "numbered":
        return {int(key): _decode(value) for key, value in tree[1:]}
    if isinstance(tree, list):
        return {"list": list, "tuple": tuple}[tree[0]](map(_decode, tree[1:]))
    return {key: _decode(value) for key, value in tree.items()} if isinstance(tree, Mapping) else tree
