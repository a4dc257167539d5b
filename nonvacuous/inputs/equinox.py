"""Equinox modules, which are pytrees and take one example at a time. Equinox is used only if it is loaded."""

import inspect
import sys
from typing import Any

import jax

from nonvacuous.core.errors import InputError
from nonvacuous.core.trees import Params
from nonvacuous.inputs.features import Batch, row_count


def is_equinox(model: Any) -> bool:
    """Whether it is an Equinox network. Equinox's wrappers of functions, such as `filter_jit`, are not."""
    equinox = sys.modules.get("equinox")
    is_module = equinox is not None and isinstance(model, equinox.Module)
    return is_module and not type(model).__module__.startswith("equinox._")


def arrays_of(module: Any) -> Params:
    """The module with None in place of all that is no array. `equinox.combine` puts that back."""
    equinox = sys.modules["equinox"]
    return equinox.filter(module, equinox.is_array)


def equinox_call(
    module: Any, params: Params, x: Batch, key: jax.Array, modes: dict[str, Any], *, training: bool
) -> Any:
    """Run a copy of the module that holds `params` on each example of a batch, with its switches `modes`."""
    equinox, leaves = sys.modules["equinox"], jax.tree.leaves(params)
    own, structure = jax.tree.flatten(arrays_of(module))
    if [leaf.shape for leaf in own] != [leaf.shape for leaf in leaves]:
        raise InputError("The Equinox module and its parameters do not hold arrays of the same shapes.")
    arguments = inspect.signature(module.__call__).parameters
    if "state" in arguments and arguments["state"].default is inspect.Parameter.empty:
        raise InputError(
            "The Equinox module needs a state, as BatchNorm does. Wrap it in a function apply(params, x), "
            "and keep the state among the prior's frozen arrays."
        )
    copy = equinox.nn.inference_mode(
        equinox.combine(jax.tree.unflatten(structure, leaves), module), not training
    )
    modes = modes | ({"inference": not training} if "inference" in arguments else {})

    def one(example: Any, key: jax.Array) -> Any:
        return copy(example, **modes, **({"key": key} if "key" in arguments else {}))

    if row_count(x) != 1:
        return jax.vmap(one)(x, jax.random.split(key, row_count(x)))
    # Mapping would transpose each dense layer's product, and hide that its bias is just added to it.
    return jax.tree.map(lambda logits: logits[None], one(jax.tree.map(lambda leaf: leaf[0], x), key))
