"""Priors, posteriors and networks as named arrays, with the JSON that says how they fit together."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax.core import FrozenDict
from numpy.typing import NDArray

from nonvacuous.checks.ranges import Whole
from nonvacuous.core.devices import to_host
from nonvacuous.core.errors import check_count
from nonvacuous.core.trees import Params, paths
from nonvacuous.distributions import Distribution, Form, OwnBlock, OwnPosterior
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.registry import stored_family
from nonvacuous.families.search_space import MAX_CANDIDATES, Member
from nonvacuous.inputs.equinox import is_equinox
from nonvacuous.inputs.parameters import Origin
from nonvacuous.inputs.pretraining import Pretraining
from nonvacuous.proof.posterior import Block, Posterior, Slot
from nonvacuous.proof.prior import GridIndex, Prior
from nonvacuous.proof.split import Split

Arrays = dict[str, NDArray[Any]]


class StoredKey(msgspec.Struct, frozen=True):
    impl: str
    data: list[int]


class StoredPrior(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of a `Prior`, apart from its arrays.

    Attributes:
        layers, dropout, inherited: Those of its family.
        leaves: The names of its mean's arrays, in order.
        tree: How they nest, or None if they are held in a class.
    """

    origin: Origin
    key: StoredKey | None
    grid: dict[str, Any]
    candidates: int
    split: dict[str, Any] | None = None
    frozen: tuple[Whole, ...] = ()
    member: dict[str, Any] | None = None
    pretrained: Pretraining | None = None
    layers: Any = None
    dropout: float = 0.0
    inherited: Any = None
    leaves: list[str]
    tree: Any


class StoredSlot(msgspec.Struct, frozen=True):
    weights: Whole
    bias: Whole | None = None
    transposed: bool = False


class StoredPosterior(msgspec.Struct, frozen=True):
    """Where a posterior's prior variance lies on the grid, and which leaves each of its blocks covers.

    Attributes:
        seen: The split of the rows, if it was trained on a share of them.
    """

    grid_index: GridIndex
    blocks: list[StoredSlot]
    seen: dict[str, Any] | None = None


def leaf_names(params: Params) -> list[str]:
    """Each leaf's position and path. The position keeps the names distinct, whatever the keys hold."""
    return [f"{position}/{path}" for position, path in enumerate(paths(params))]


def pack_prior(prior: Prior) -> tuple[StoredPrior, Arrays]:
    names = leaf_names(prior.mean)
    key = None
    if prior.key is not None:
        key = StoredKey(str(jax.random.key_impl(prior.key)), to_host(prior.key).tolist())
    stored = StoredPrior(
        origin=prior.origin,
        key=key,
        grid=dataclasses.asdict(prior.grid),
        candidates=prior.candidates,
        split=None if prior.split is None else prior.split.describe(),
        frozen=prior.frozen,
        member=None if prior.member is None else prior.member.describe(),
        pretrained=prior.pretrained,
        leaves=names,
        tree=_stored_tree(prior.mean, names),
        **prior.family.describe(),
    )
    mean = dict(zip(names, jax.tree.leaves(prior.mean), strict=True))
    return stored, _on_host(mean | prior.family.arrays(names))


def prior_without_arrays(stored: StoredPrior) -> Prior:
    """The prior with each leaf's name in place of its array: enough for its selection cost and assumptions.

    If no tree is stored, its mean is the list of the names.
    """
    names = stored.leaves if stored.tree is None else _decoded(stored.tree)
    if jax.tree.leaves(names) != stored.leaves or max(stored.frozen, default=0) >= len(stored.leaves):
        raise ValueError("the prior's tree, its leaves and its frozen positions differ")
    check_count("candidates", stored.candidates, maximum=MAX_CANDIDATES)
    key = None
    if stored.key is not None:
        key = jax.random.wrap_key_data(jnp.array(stored.key.data, jnp.uint32), impl=stored.key.impl)
    return Prior(
        mean=names,
        key=key,
        seal=jnp.zeros(0, jnp.uint8),
        split=None if stored.split is None else Split.stored(**stored.split),
        grid=VarianceGrid(**stored.grid),
        origin=stored.origin,
        candidates=stored.candidates,
        frozen=stored.frozen,
        family=stored_family(msgspec.structs.asdict(stored), {}),
        member=None if stored.member is None else Member.stored(**stored.member),
        pretrained=stored.pretrained,
    )


def unpack_prior(stored: StoredPrior, arrays: Arrays) -> Prior:
    prior = prior_without_arrays(stored)
    family = stored_family(msgspec.structs.asdict(stored), arrays)
    _check_names(arrays, [*stored.leaves, *family.arrays(stored.leaves)])
    mean = jax.tree.map(lambda name: jax.device_put(arrays[name]), prior.mean)
    return prior.resealed(mean=mean, family=family)


def pack_posterior(posterior: Posterior) -> tuple[StoredPosterior, Arrays]:
    seen = None if posterior.seen is None else posterior.seen.describe()
    if isinstance(posterior, OwnPosterior):
        slots = []
        arrays = {f"own/{number}": array for number, array in enumerate(posterior.block.arrays)}
    else:
        slots = [StoredSlot(*block.slot) for block in posterior.blocks]
        arrays = _arrays_of_blocks(posterior.blocks)
    return StoredPosterior(posterior.grid_index(), slots, seen), _on_host(arrays)


def checked_grid_index(stored: StoredPosterior, prior: Prior) -> GridIndex:
    """Where the posterior's prior variance, or each layer's, lies on the grid."""
    if np.shape(stored.grid_index) != prior.family.variances:
        raise ValueError("the posterior does not have one grid index for each of the prior's variances")
    for index in np.ravel(stored.grid_index).tolist():
        check_count("The grid index", index, maximum=prior.grid.size)
    return stored.grid_index


def unpack_posterior(stored: StoredPosterior, arrays: Arrays, prior: Prior, own: str | None) -> Posterior:
    """The posterior, whose `own` distribution has this name if it has one. It has still to be checked."""
    log_variance = jax.device_put(prior.grid.log_variance(stored.grid_index))
    seen = None if stored.seen is None else Split.stored(**stored.seen)
    if own is None:
        return Posterior(prior, log_variance, _unpacked_blocks(stored, arrays), seen=seen)
    names = [f"own/{number}" for number in range(len(arrays))]
    _check_names(arrays, names)
    block = OwnBlock(tuple(jax.device_put(arrays[name]) for name in names), own, None)
    return OwnPosterior(prior, log_variance, (block,), seen=seen)


def with_distribution(posterior: OwnPosterior, distribution: Distribution) -> OwnPosterior:
    """Give a stored posterior its distribution's code."""
    block = dataclasses.replace(posterior.block, form=Form.of(distribution, posterior.prior))
    return dataclasses.replace(posterior, blocks=(block,))


def _unpacked_blocks(stored: StoredPosterior, arrays: Arrays) -> tuple[Block, ...]:
    blocks = []
    for number, slot in enumerate(stored.blocks):
        basis = arrays.get(f"{number}/basis")
        # Checking that a basis is orthonormal takes memory in the square of its width.
        if basis is not None and (basis.ndim != 2 or basis.shape[1] > len(basis)):
            raise ValueError(f"a basis cannot have the shape {basis.shape}")
        shift = jax.device_put(arrays[f"{number}/shift"])
        log_ratio = jax.device_put(arrays[f"{number}/log_ratio"])
        blocks.append(Block(shift, log_ratio, jax.device_put(basis), Slot(*msgspec.structs.astuple(slot))))
    _check_names(arrays, list(_arrays_of_blocks(blocks)))
    return tuple(blocks)


def _arrays_of_blocks(blocks: Sequence[Block]) -> dict[str, jax.Array]:
    arrays = {}
    for number, block in enumerate(blocks):
        arrays[f"{number}/shift"] = block.shift
        arrays[f"{number}/log_ratio"] = block.log_ratio
        if block.basis is not None:
            arrays[f"{number}/basis"] = block.basis
    return arrays


def pack_networks(networks: Sequence[Params]) -> Arrays:
    arrays = {}
    for number, params in enumerate(networks):
        for name, leaf in zip(leaf_names(params), jax.tree.leaves(params), strict=True):
            arrays[f"{number}/{name}"] = leaf
    return _on_host(arrays)


def unpack_networks(arrays: Arrays, names: list[str], count: int) -> list[list[jax.Array]]:
    """The leaves of each of `count` networks."""
    _check_names(arrays, [f"{number}/{name}" for number in range(count) for name in names])
    return [[jax.device_put(arrays[f"{number}/{name}"]) for name in names] for number in range(count)]


def _on_host(arrays: Mapping[str, jax.Array]) -> Arrays:
    return {name: np.array(array, order="C") for name, array in arrays.items()}


def _check_names(arrays: Arrays, names: list[str]) -> None:
    if sorted(arrays) != sorted(names) or any(array.dtype.itemsize > 4 for array in arrays.values()):
        raise ValueError("its arrays are not the 32-bit arrays that the certificate lists")


def _stored_tree(params: Params, names: list[str]) -> Any:
    """The structure as JSON, or None if it holds a class, which only its owner's code could rebuild."""
    if is_equinox(params):
        # An Equinox module takes its arrays back by their order.
        return _encoded(names)
    try:
        return _encoded(jax.tree.unflatten(jax.tree.structure(params), names))
    except (TypeError, ValueError, AttributeError):
        return None


def _encoded(tree: Any) -> Any:
    """Nested dicts, lists and tuples of names as JSON, which has neither tuples nor numbers for keys."""
    if tree is None or isinstance(tree, str):
        return tree
    if type(tree) in (list, tuple):
        return [type(tree).__name__, *map(_encoded, tree)]
    if type(tree) in (dict, FrozenDict) and all(isinstance(key, str) for key in tree):
        return {key: _encoded(value) for key, value in tree.items()}
    if type(tree) is dict and all(type(key) is int for key in tree):
        return ["numbered", *([key, _encoded(value)] for key, value in tree.items())]
    raise TypeError(f"JSON cannot describe a {type(tree).__name__}.")


def _decoded(tree: Any) -> Any:
    match tree:
        case ["list", *items]:
            return list(map(_decoded, items))
        case ["tuple", *items]:
            return tuple(map(_decoded, items))
        case ["numbered", *pairs]:
            return {key: _decoded(value) for key, value in pairs}
        case dict():
            return {key: _decoded(value) for key, value in tree.items()}
    return tree
