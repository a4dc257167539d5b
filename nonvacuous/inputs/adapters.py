"""Any model as one function `apply(params, x)`. The user's model is left as it was."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.training.train_state import TrainState

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.core.randomness import stream
from nonvacuous.core.tracing import depends_on_first_argument
from nonvacuous.core.trees import Params, paths
from nonvacuous.inputs.equinox import equinox_call, is_equinox, module_and_state
from nonvacuous.inputs.features import Batch

Apply = Callable[[Params, Batch], jax.Array]
"""(parameters, a batch of examples) → logits of shape (batch, outputs), or (batch,) for one output."""

Model = nn.Module | TrainState | Apply | Callable[..., Any] | tuple[Any, Any]
"""The last two are an NNX or Equinox module, and the pair of an Equinox module and its state."""

# The usual names for a module's switch, and the value that each has in training.
_SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def as_apply(model: Model) -> Apply:
    """Wrap a model as the function that is certified: without dropout, and with its stored statistics."""
    module = module_of(model)
    if not (callable(module) or is_equinox(module)):
        raise InputError(
            f"model must be a Linen, NNX or Equinox module, or a function apply(params, x), not {module!r}."
        )

    def apply(params: Params, x: Batch) -> Any:
        with without_dropout():
            if holds_weights(module):
                logits, _ = _call_copy(module, params, x, jax.random.key(0), training=False)
                return logits
            if isinstance(module, nn.Module):
                return module.apply(linen_variables(params), x, **mode_arguments(module, training=False))
            return module(params, x)

    return apply


def module_of(model: Any) -> Any:
    """A `TrainState`'s module or function. Any other model is returned as it is."""
    if is_nnx(model, "TrainState"):
        from flax import nnx

        states = [value for value in vars(model).values() if isinstance(value, nnx.State)]
        return nnx.merge(model.graphdef, *states)
    if isinstance(model, TrainState):
        owner = getattr(model.apply_fn, "__self__", None)
        return owner if isinstance(owner, nn.Module) else model.apply_fn
    return model


def holds_weights(model: Any) -> bool:
    """Whether it is an NNX or an Equinox module."""
    return is_nnx(model, "Module") or is_equinox(model)


def is_nnx(value: Any, *classes: str) -> bool:
    """Whether it is of one of NNX's classes. NNX is slow to import, and whoever holds one has imported it."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and any(isinstance(value, getattr(nnx, name)) for name in classes)


def draws_its_own_noise(model: Model, params: Params, x: Batch) -> bool:
    """Whether an NNX or Equinox module's logits depend on its keys. A Linen module is given none."""

    def logits(key: jax.Array) -> Any:
        return _call_copy(model, params, x, key, training=False)[0]

    return holds_weights(model) and depends_on_first_argument(logits, jax.random.key(0))


def mode_arguments(module: Any, *, training: bool) -> dict[str, Any]:
    """Values for the switches that the module's `__call__` has, such as `train=`."""
    after_the_input = list(inspect.signature(type(module).__call__).parameters)[2:]
    switches = [name for name in after_the_input if name in _SWITCHES]
    if not holds_weights(module):
        # Linen's BatchNorm takes its switch as a field or as an argument, and refuses both.
        switches = [name for name in switches if getattr(module, name, None) is None]
    return {name: _SWITCHES[name] == training for name in switches}


# Linen


def linen_variables(params: Params) -> Any:
    """Linen's variables, given them or their "params" alone, as a `TrainState` holds those."""
    return {"params": params} if isinstance(params, Mapping) and "params" not in params else params


def without_dropout() -> contextlib.AbstractContextManager[Any]:
    """Switch off Linen's dropout, even in a model that has no switch for it."""
    return nn.intercept_methods(_skip_dropout)


def _skip_dropout(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if isinstance(module, nn.Dropout) and context.method_name == "__call__":
        return args[0] if args else kwargs["inputs"]
    if not (isinstance(module, nn.MultiHeadDotProductAttention) and module.dropout_rate):
        return method(*args, **kwargs)
    # Attention drops out its weights by itself, without a `Dropout` layer.
    rate = module.dropout_rate
    object.__setattr__(module, "dropout_rate", 0.0)
    try:
        return method(*args, **kwargs)
    finally:
        object.__setattr__(module, "dropout_rate", rate)


# NNX and Equinox


def _call_copy(model: Any, params: Params, x: Batch, key: jax.Array, *, training: bool) -> tuple[Any, Params]:
    """Run a copy that holds `params` and none of the model's own arrays. Returns the logits and arrays."""
    if is_nnx(model, "Module"):
        return _nnx_call(model, params, x, key, training=training)
    module, _ = module_and_state(model)
    return equinox_call(model, params, x, key, mode_arguments(module, training=training), training=training)


def _nnx_call(model: Any, params: Params, x: Batch, key: jax.Array, *, training: bool) -> tuple[Any, Params]:
    from flax import nnx

    copy = _nnx_copy(model, params, key)
    if training:
        copy.train()
    else:
        copy.eval()
    arguments = mode_arguments(model, training=training)
    if "rngs" in inspect.signature(type(model).__call__).parameters:
        arguments["rngs"] = nnx.Rngs(stream(key, "call"))
    logits = copy(x, **arguments)

    # A call may sow values into the copy, so only what was there before is read back.
    after = nnx.to_pure_dict(nnx.state(copy, nnx.Not(nnx.RngState)))
    by_path = dict(zip(paths(after), jax.tree.leaves(after), strict=True))
    return logits, jax.tree.unflatten(jax.tree.structure(params), [by_path[path] for path in paths(params)])


def _nnx_copy(model: Any, params: Params, key: jax.Array) -> Any:
    """A module like `model` that holds `params`, with random generators from `key`."""
    from flax import nnx

    parts: Any = nnx.split(model, nnx.RngState, ...)
    graph, generators, state = parts
    different = sorted(set(paths(nnx.to_pure_dict(state))) ^ set(paths(params)))
    if different:
        raise InputError(f"The NNX module and its parameters do not both hold {abridged(different, 4)}.")
    # Mapping makes new variables, so the replacement does not reach the user's module.
    state = jax.tree.map(lambda leaf: leaf, state)
    nnx.replace_by_pure_dict(state, params)
    return nnx.merge(graph, _reseeded(generators, key), state)


def _reseeded(generators: Any, key: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(generators)
    for position, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaves[position] = jax.random.split(jax.random.fold_in(key, position), leaf.shape)
    return jax.tree.unflatten(structure, leaves)


# Training a learnt prior. No certificate runs this.


def in_training(model: Model, params: Params, x: Batch, key: jax.Array) -> tuple[Any, Params]:
    """Run a model with dropout and batch statistics. Returns the logits, and the updated arrays."""
    module = module_of(model)
    if holds_weights(module):
        return _call_copy(module, params, x, key, training=True)
    if not isinstance(module, nn.Module):
        return as_apply(module)(params, x), params
    variables = linen_variables(params)
    logits, updated = module.apply(
        variables,
        x,
        rngs={name: stream(key, name) for name in ("params", "dropout")},
        mutable=[collection for collection in variables if collection != "params"],
        **mode_arguments(module, training=True),
    )
    return logits, {**variables, **updated}
