"""Equinox modules, which are pytrees and take one example at a time.

A module with state, such as BatchNorm's statistics, comes as the pair (module, state) that
`equinox.nn.make_with_state` returns. Equinox is not a dependency: it is used only if the user has loaded it.
"""

import inspect
import sys
from typing import Any

import jax
import jax.numpy as jnp

from nonvacuous.core.errors import InputError
from nonvacuous.core.trees import Params
from nonvacuous.inputs.features import Batch, row_count


def is_equinox(model: Any) -> bool:
    """Whether it is an Equinox network, with or without a state. Wrappers such as `filter_jit` are not."""
    equinox = sys.modules.get("equinox")
    if equinox is None:
        return False
    module, _ = module_and_state(model)
    return isinstance(module, equinox.Module) and not type(module).__module__.startswith("equinox._")


def module_and_state(model: Any) -> tuple[Any, Any]:
    """Take apart a pair (module, state). A module alone has the state None."""
    is_pair = isinstance(model, tuple) and len(model) == 2 and isinstance(model[1], _equinox().nn.State)
    return model if is_pair else (model, None)


def arrays_of(model: Any) -> Params:
    """The model with None in place of all that is no array. `equinox.combine` puts that back."""
    return _equinox().filter(model, _equinox().is_array)


def equinox_state_positions(model: Any) -> set[int]:
    """Which of the model's arrays are no parameters: its integers and booleans, and all of its state."""
    module, _ = module_and_state(model)
    module_size = len(jax.tree.leaves(arrays_of(module)))
    return {
        position
        for position, leaf in enumerate(jax.tree.leaves(arrays_of(model)))
        if position >= module_size or not jnp.issubdtype(leaf.dtype, jnp.inexact)
    }


def equinox_call(
    model: Any, params: Params, x: Batch, key: jax.Array, switches: dict[str, bool], *, training: bool
) -> tuple[Any, Params]:
    """Run a copy that holds `params` on each example. Returns the logits, and `params` with the new state."""
    module, state = module_and_state(_with_arrays(model, params))
    module = _in_mode(module, training=training)
    arguments = inspect.signature(type(module).__call__).parameters
    if state is None and "state" in arguments and _needs_state(module, arguments["state"]):
        raise InputError(
            "The Equinox module needs a state, as BatchNorm does. Pass the pair (module, state) from "
            "eqx.nn.make_with_state as the model, and make the prior from such a pair too."
        )

    def call(example: Any, key: jax.Array) -> tuple[Any, Any]:
        keywords: dict[str, Any] = dict(switches)
        if "inference" in arguments:
            keywords["inference"] = not training
        if "key" in arguments:
            keywords["key"] = key
        if state is None:
            return module(example, **keywords), None
        return _call_with_state(module, example, state, keywords, training=training)

    if row_count(x) == 1 and not (training and state is not None):
        # Mapping would transpose each dense layer's product, and hide that its bias is just added to it.
        logits, _ = call(jax.tree.map(lambda leaf: leaf[0], x), key)
        return jax.tree.map(lambda leaf: leaf[None], logits), params

    mapped = jax.vmap(call, out_axes=(0, None), axis_name=_batch_axis_name(module) if training else None)
    logits, new_state = mapped(x, jax.random.split(key, row_count(x)))
    if state is None:
        return logits, params
    new_leaves = jax.tree.leaves(arrays_of((module, new_state)))
    return logits, jax.tree.unflatten(jax.tree.structure(params), new_leaves)


def _equinox() -> Any:
    return sys.modules["equinox"]


def _with_arrays(model: Any, params: Params) -> Any:
    """A copy of the model with the leaves of `params` in place of its arrays, in order."""
    if not callable(module_and_state(model)[0]):
        raise InputError("The Equinox module has no __call__. Wrap it in a function apply(params, x).")
    own, structure = jax.tree.flatten(arrays_of(model))
    leaves = jax.tree.leaves(params)
    if [leaf.shape for leaf in own] != [leaf.shape for leaf in leaves]:
        raise InputError("The Equinox module and its parameters do not hold arrays of the same shapes.")
    return _equinox().combine(jax.tree.unflatten(structure, leaves), model)


def _in_mode(module: Any, *, training: bool) -> Any:
    try:
        return _equinox().nn.inference_mode(module, not training)
    except TypeError as error:
        raise InputError(
            "eqx.nn.inference_mode cannot switch the Equinox module. A field `inference` cannot be static."
        ) from error


def _call_with_state(
    module: Any, example: Any, state: Any, keywords: dict[str, Any], *, training: bool
) -> tuple[Any, Any]:
    before, structure = jax.tree.flatten(state)
    # Updating a state makes the old one unusable, so the module gets one of its own.
    result = module(example, state=jax.tree.unflatten(structure, before), **keywords)
    logits, new_state = module_and_state(result)
    if new_state is None:
        raise InputError("An Equinox module that is given a state must return the pair (logits, state).")
    is_changed = any(old is not new for old, new in zip(before, jax.tree.leaves(new_state), strict=True))
    if is_changed and not training:
        raise InputError(
            "The Equinox module changes its state as it predicts, even in inference mode. Each prediction "
            "must depend on the weights and one example alone."
        )
    return logits, new_state


def _needs_state(module: Any, argument: inspect.Parameter) -> bool:
    return argument.default is inspect.Parameter.empty or bool(_layers(module, _equinox().nn.StateIndex))


def _batch_axis_name(module: Any) -> Any:
    """The name by which the module's BatchNorm layers refer to the batch, if it has any."""
    norms = _layers(module, _equinox().nn.BatchNorm)
    return norms[0].axis_name if norms else None


def _layers(module: Any, layer_type: type) -> list[Any]:
    nodes = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, layer_type))
    return [node for node in nodes if isinstance(node, layer_type)]
