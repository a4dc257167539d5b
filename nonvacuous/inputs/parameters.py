"""Any model's weights as one plain tree of float32 arrays, and which of its leaves are frozen."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.training.train_state import TrainState

from nonvacuous.core.errors import InputError, abridged, first_line
from nonvacuous.core.randomness import typed_key
from nonvacuous.core.trees import Frozen, Params, branches, check_weights, paths, positions
from nonvacuous.inputs.adapters import (
    holds_weights,
    is_nnx,
    linen_variables,
    mode_arguments,
    module_of,
    without_dropout,
)
from nonvacuous.inputs.equinox import arrays_of, equinox_state_positions, is_equinox
from nonvacuous.inputs.features import Features, example_of

if TYPE_CHECKING:
    from nonvacuous.proof.prior import Prior

Origin = Literal["module", "function", "declared", "zero", "trained"]
"""Where a prior's mean came from, before any learning on rows that were set aside.

- "module": a Linen module's `init`.
- "function": another initialiser.
- "declared": the user, who declared that the weights never saw the examples.
- "zero": it is 0, as the margin bound needs.
- "trained": it is the network that `disagreement` certifies, and may have seen any labelled example.
"""

_NNX_CLASSES = ("Module", "State", "TrainState")
_TRAIN_STATE_FIELDS = {field.name for field in dataclasses.fields(TrainState)}


# Weights that the user holds


def plain(weights: Any) -> Params:
    """The arrays of a module or a state. Any other tree is returned as it is.

    An NNX module's are nested dicts, which `nnx.update` takes. A `TrainState`'s are Linen's variables: its
    "params", and each field of its own that is a dict of arrays, such as "batch_stats".
    """
    if is_nnx(weights, *_NNX_CLASSES):
        return _nnx_arrays(weights, parameters_only=False)
    if isinstance(weights, TrainState):
        return _train_state_arrays(weights)
    return arrays_of(weights) if is_equinox(weights) else weights


def _nnx_arrays(weights: Any, *, parameters_only: bool) -> Params:
    from flax import nnx

    variable_filter = nnx.Param if parameters_only else nnx.Not(nnx.RngState)
    state = weights if isinstance(weights, nnx.State) else nnx.state(module_of(weights))
    return nnx.to_pure_dict(nnx.filter_state(state, variable_filter))


def _train_state_arrays(state: TrainState) -> Params:
    params = plain(state.params)
    collections = {
        name: value
        for name, value in vars(state).items()
        if name not in _TRAIN_STATE_FIELDS and isinstance(value, Mapping) and value
    }
    is_linen = isinstance(params, Mapping) and (collections or isinstance(module_of(state), nn.Module))
    return {**linen_variables(params), **collections} if is_linen else params


def checked_variables(weights: Any, frozen: Frozen, *, linen: bool = False) -> tuple[Params, set[int]]:
    """The arrays, and the positions of those that are frozen: by name, or since they are no parameters.

    With `linen`, the weights are known to be a Linen module's variables.
    """
    check_weights("weights", weights)
    tree = plain(weights)
    fixed = positions(tree, frozen) | _state_positions(weights, tree, linen)
    leaves, structure = jax.tree.flatten_with_path(tree)
    if len(leaves) <= len(fixed):
        raise InputError("The model has no parameters" + (" that are not frozen." if fixed else "."))
    converted = [
        _as_float32(f"params{jax.tree_util.keystr(path)}", leaf, is_frozen=position in fixed)
        for position, (path, leaf) in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, converted), fixed


def _state_positions(weights: Any, tree: Params, linen: bool) -> set[int]:
    """The leaves that are no parameters, such as BatchNorm's statistics."""
    if is_equinox(weights):
        return equinox_state_positions(weights)
    if is_nnx(weights, *_NNX_CLASSES):
        parameters = set(paths(_nnx_arrays(weights, parameters_only=True)))
        return positions(tree, lambda path: path not in parameters)
    if not (isinstance(tree, Mapping) and (linen or "params" in tree)):
        return set()
    if linen or isinstance(weights, TrainState):
        collections = {name: tree[name] for name in tree if name != "params"}
    else:
        # A plain dict may be a function's parameters, so only the usual name marks state.
        collections = {name: tree[name] for name in tree if name == "batch_stats"}
    return positions(tree, set(paths(collections)).__contains__)


def _as_float32(name: str, leaf: Any, *, is_frozen: bool) -> jax.Array:
    """Convert a leaf to float32, as a narrower type would round noise away. Frozen integers stay integers."""
    if not isinstance(leaf, float | int | np.generic | np.ndarray | jax.Array):
        raise InputError(f"{name} must be an array, not {type(leaf).__name__}.")
    dtype = jnp.result_type(leaf)
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise InputError(f"{name} is a random key, which is no weight. Let __call__ take it as key= instead.")
    if is_frozen and (jnp.issubdtype(dtype, np.bool_) or jnp.issubdtype(dtype, jnp.integer)):
        return jnp.array(leaf, dtype if dtype.itemsize <= 4 else jnp.int32)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise InputError(f"{name} must hold floating-point numbers, not {dtype}.")
    converted = jnp.array(leaf, jnp.float32)
    if not np.isfinite(np.asarray(converted)).all():
        raise InputError(f"{name} holds a number that is not finite.")
    return converted


# A random initialisation


def initialised(
    model: Any, key: jax.Array, example: Any, frozen: Frozen
) -> tuple[Params, set[int], Origin, jax.Array]:
    """A random initialisation, its frozen positions, what gave it, and the key in its typed form.

    The initialiser gets the key in the form that the user gave it in.
    """
    typed = typed_key(key)
    module = module_of(model)
    linen = isinstance(module, nn.Module)

    def initialise(key: jax.Array) -> tuple[Params, set[int]]:
        weights = _module_init(module, key, example) if linen else _function_init(module, key)
        return checked_variables(weights, frozen, linen=linen)

    mean, fixed = initialise(key)
    other_key = jax.random.fold_in(typed, 1)
    other_mean, _ = initialise(other_key if typed is key else jax.random.key_data(other_key))
    _check_key_matters(mean, other_mean, fixed)
    return mean, fixed, "module" if linen else "function", typed


def _module_init(module: nn.Module, key: jax.Array, example: Any) -> Params:
    if example is None:
        raise InputError(
            "Prior.at_init needs input_shape=, the shape of one example, to initialise a module."
        )
    try:
        with without_dropout():
            zeros = jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape), leaf.dtype), example)
            return module.init(key, zeros, **mode_arguments(module, training=False))
    except Exception as error:
        shape = jax.tree.map(np.shape, example)
        dtype = jax.tree.map(lambda leaf: leaf.dtype.name, example)
        raise InputError(
            f"The model cannot be initialised with input_shape={shape} and input_dtype={dtype}: "
            f"{first_line(error)}"
        ) from error


def _function_init(init: Any, key: jax.Array) -> Any:
    if holds_weights(init):
        library = "Equinox" if is_equinox(init) else "NNX"
        argument = "key=key" if is_equinox(init) else "rngs=nnx.Rngs(key)"
        raise InputError(
            f"An {library} module already holds weights, which may have been trained. Give Prior.at_init a "
            f"function that makes a fresh one, such as lambda key: Net({argument}). For weights that never "
            "saw the data, use Prior.declared."
        )
    if not callable(init):
        raise InputError(
            f"Prior.at_init takes a Linen module or a function init(key), not {type(init).__name__}. "
            "For weights that never saw the data, use Prior.declared."
        )
    try:
        return init(key)
    except Exception as error:
        raise InputError(f"The initialiser cannot be called as init(key): {first_line(error)}") from error


def _check_key_matters(mean: Params, under_another_key: Params, frozen: Collection[int]) -> None:
    """Refuse an initialiser that ignores its key. Constants and identity matrices, with two values, pass."""
    pairs = zip(jax.tree.leaves_with_path(mean), jax.tree.leaves(under_another_key), strict=True)
    for position, ((path, leaf), other) in enumerate(pairs):
        if position not in frozen and np.array_equal(leaf, other) and len(np.unique(np.asarray(leaf))) > 2:
            raise InputError(
                f"The initialiser returns the same weights{jax.tree_util.keystr(path)} for any key, so they "
                "may have been trained. If they never saw the data, say so with Prior.declared or frozen=."
            )


def example_from(shapes: Any, dtypes: Any) -> Any:
    """One example's shapes and types, from a pytree of shapes and a prefix of it that holds the types."""

    def is_shape(node: Any) -> bool:
        return isinstance(node, tuple | list) and all(isinstance(side, Integral) for side in node)

    def typed(dtype: Any, part: Any) -> Any:
        return jax.tree.map(lambda shape: jax.ShapeDtypeStruct(tuple(shape), dtype), part, is_leaf=is_shape)

    try:
        return jax.tree.map(typed, jnp.float32 if dtypes is None else dtypes, shapes)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"input_shape={shapes} and input_dtype={dtypes} do not describe one example: {first_line(error)}"
        ) from error


def input_options(x: Features) -> dict[str, Any]:
    """The `input_shape` and `input_dtype` that `Prior.at_init` takes for these features."""
    example = example_of(x)
    return {
        "input_shape": jax.tree.map(np.shape, example),
        "input_dtype": jax.tree.map(jnp.result_type, example),
    }


# Weights beside a prior's


def leaves_like(prior: Prior, weights: Params, name: str) -> list[jax.Array]:
    """The weights' leaves, checked against the prior's. Frozen ones and Linen's "params" may be absent.

    An error calls the weights by the `name` of their argument, such as "start".
    """
    check_weights(name, weights)
    wanted = _by_path(prior.mean)
    given = _by_path(_nested_like(prior.mean, weights))
    for position, path in enumerate(wanted):
        if position in prior.frozen:
            given.setdefault(path, wanted[path])
    unmatched = sorted(given.keys() ^ wanted.keys())
    if unmatched:
        fault = "lacks" if unmatched[0] in wanted else "has"
        raise InputError(f"{name} does not match the prior's parameters: it {fault} {name}{unmatched[0]}.")
    for path, leaf in wanted.items():
        shape = np.shape(given[path])
        if shape != leaf.shape:
            raise InputError(f"{name}{path} has shape {shape}, but the prior's is {leaf.shape}.")
        if not np.isfinite(np.asarray(given[path], np.float32)).all():
            raise InputError(f"{name}{path} holds a number that is not finite.")
    return [jnp.asarray(given[path], leaf.dtype) for path, leaf in wanted.items()]


def _nested_like(mean: Params, weights: Params) -> Params:
    """The weights' arrays, with or without the level "params", as the prior's mean has them."""
    tree = plain(weights.params if isinstance(weights, TrainState) else weights)
    if isinstance(tree, Mapping) and isinstance(mean, Mapping):
        if "params" in mean and "params" not in tree:
            return {"params": tree}
        if list(tree) == ["params"] and "params" not in mean:
            return tree["params"]
    if is_equinox(tree) and isinstance(mean, list):
        # A run folder gives an Equinox module's arrays back as a list.
        return jax.tree.leaves(tree)
    return tree


def _by_path(tree: Params) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def changed_frozen(prior: Prior, leaves: Sequence[Any], among: Iterable[int] | None = None) -> str:
    """Name the frozen leaves, or those `among` them, that differ from the prior's. Empty if none does."""
    centre = jax.tree.leaves(prior.mean)
    changed = [
        position
        for position in (prior.frozen if among is None else among)
        if not np.array_equal(leaves[position].astype(centre[position].dtype), centre[position])
    ]
    return abridged(branches(prior.mean, changed), 4)
