"""Any model as one function `apply(params, x)` and one plain tree of arrays. The model is left as it was."""

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.training.train_state import TrainState
from jax.interpreters.partial_eval import dce_jaxpr

from nonvacuous.core.errors import InputError, abridged, first_line
from nonvacuous.core.randomness import stream, typed_key
from nonvacuous.core.trees import Frozen, Params, as_float32, branches, paths, positions
from nonvacuous.inputs.equinox import arrays_of, equinox_call, is_equinox
from nonvacuous.inputs.features import Batch

if TYPE_CHECKING:
    from nonvacuous.proof.prior import Prior

Origin = Literal["module", "function", "declared", "zero"]
"""What gave a prior's mean."""

Apply = Callable[[Params, Batch], jax.Array]
"""(parameters, a batch of examples) → logits of shape (batch, outputs), or (batch,) for one output."""

Model = nn.Module | nnx.Module | TrainState | Apply | Callable[..., Any]
"""The last is an Equinox module."""

_TRAIN_STATE_FIELDS = {field.name for field in dataclasses.fields(TrainState)}
# The usual names for a module's switch, and the value that each has in training.
_MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def as_apply(model: Model) -> Apply:
    """Wrap a model as the function that is certified: without dropout, and with its stored statistics."""
    if not callable(model := module_of(model)):
        raise InputError(
            f"model must be a Linen, NNX or Equinox module, or a function apply(params, x), not {model!r}."
        )

    def apply(params: Params, x: Batch) -> Any:
        with without_dropout():
            if holds_weights(model):
                return _call_copy(model, params, x, jax.random.key(0), training=False)[0]
            if isinstance(model, nn.Module):
                return model.apply(_linen(params), x, **mode_arguments(model, training=False))
            return model(params, x)

    return apply


def module_of(model: Any) -> Any:
    """A `TrainState`'s module or function. Any other model stays."""
    if isinstance(model, nnx.TrainState):
        return nnx.merge(
            model.graphdef, *(each for each in vars(model).values() if isinstance(each, nnx.State))
        )
    if not isinstance(model, TrainState):
        return model
    owner = getattr(model.apply_fn, "__self__", None)
    return owner if isinstance(owner, nn.Module) else model.apply_fn


def holds_weights(model: Any) -> bool:
    """Whether it is an NNX or an Equinox module."""
    return isinstance(model, nnx.Module) or is_equinox(model)


def _call_copy(model: Any, params: Params, x: Batch, key: jax.Array, *, training: bool) -> tuple[Any, Params]:
    if isinstance(model, nnx.Module):
        return _nnx_call(model, params, x, key, training=training)
    return equinox_call(
        model, params, x, key, mode_arguments(model, training=training), training=training
    ), params


def in_training(model: Model, params: Params, x: Batch, key: jax.Array) -> tuple[Any, Params]:
    """Run a model with dropout and batch statistics. Returns the logits, and the updated arrays."""
    if holds_weights(model := module_of(model)):
        return _call_copy(model, params, x, key, training=True)
    if isinstance(model, nn.Module):
        variables, rngs = _linen(params), {name: stream(key, name) for name in ("params", "dropout")}
        state = [name for name in variables if name != "params"]
        logits, updated = model.apply(
            variables, x, rngs=rngs, mutable=state, **mode_arguments(model, training=True)
        )
        return logits, {**variables, **updated}
    return as_apply(model)(params, x), params


def draws_its_own_noise(model: Model, params: Params, x: Batch) -> bool:
    """Whether an NNX or Equinox module's logits depend on its keys. A Linen module is given none."""
    if not holds_weights(model):
        return False
    program = jax.make_jaxpr(lambda key: _call_copy(model, params, x, key, training=False)[0])
    _, (used,) = dce_jaxpr(program(jax.random.key(0)).jaxpr, [True])
    return bool(used)


def mode_arguments(module: Any, *, training: bool) -> dict[str, Any]:
    """Values for the switches that the module's `__call__` has, such as `train=`."""
    names = list(inspect.signature(type(module).__call__).parameters)[2:]
    # A layer such as BatchNorm takes its switch as a field or as an argument, and refuses both.
    unset = (name for name in names if holds_weights(module) or getattr(module, name, None) is None)
    return {name: _MODES[name] == training for name in unset if name in _MODES}


def without_dropout() -> contextlib.AbstractContextManager[Any]:
    """Switches off Linen's dropout, even in a model that has no switch for it."""
    return nn.intercept_methods(_skip_dropout)


def _skip_dropout(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if isinstance(module, nn.Dropout) and context.method_name == "__call__":
        return args[0] if args else kwargs["inputs"]
    if isinstance(module, nn.MultiHeadDotProductAttention) and (rate := module.dropout_rate):
        object.__setattr__(module, "dropout_rate", 0.0)
        try:
            return method(*args, **kwargs)
        finally:
            object.__setattr__(module, "dropout_rate", rate)
    return method(*args, **kwargs)


def _linen(params: Params) -> Any:
    """Linen's variables, from them or from their "params" alone, as a TrainState holds them."""
    return {"params": params} if isinstance(params, Mapping) and "params" not in params else params


def _nnx_call(
    model: nnx.Module, params: Params, x: Batch, key: jax.Array, *, training: bool
) -> tuple[Any, Params]:
    """Run a copy that holds `params` and none of the model's own arrays, with generators from `key`."""
    parts: Any = nnx.split(model, nnx.RngState, ...)
    graph, generators, state = parts
    ours, theirs = paths(nnx.to_pure_dict(state)), paths(params)
    if different := sorted(set(ours) ^ set(theirs)):
        raise InputError(f"The NNX module and its parameters do not both hold {abridged(different, 4)}.")
    # Mapping makes new variables, so nothing below reaches the user's module.
    state, generators = jax.tree.map(lambda leaf: leaf, (state, generators))
    nnx.replace_by_pure_dict(state, params)
    copy: Any = nnx.merge(graph, _reseeded(generators, key), state)
    copy.train() if training else copy.eval()
    arguments = mode_arguments(model, training=training)
    if "rngs" in inspect.signature(type(model).__call__).parameters:
        arguments["rngs"] = nnx.Rngs(stream(key, "call"))
    logits = copy(x, **arguments)
    # A call may sow values into the copy, so only what was there before is read back.
    after = nnx.to_pure_dict(nnx.state(copy, nnx.Not(nnx.RngState)))
    updated = dict(zip(paths(after), jax.tree.leaves(after), strict=True))
    return logits, jax.tree.unflatten(jax.tree.structure(params), [updated[path] for path in theirs])


def _reseeded(generators: Any, key: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(generators)
    fresh = [
        jax.random.split(jax.random.fold_in(key, position), leaf.shape)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        else leaf
        for position, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, fresh)


def describe_model(model: object) -> dict[str, Any] | None:
    """A built-in model's name and settings as JSON. Any other model, even a subclass of one, has None."""
    if not (isinstance(model, nn.Module) and type(model).__module__.startswith("nonvacuous.models.")):
        return None
    fields = dataclasses.fields(model)
    unset = {
        each.name
        for each in fields
        if each.metadata.get("optional") and getattr(model, each.name) == each.default
    }
    settings = {each.name: getattr(model, each.name) for each in fields if each.name not in unset}
    del settings["parent"], settings["name"]
    return dict(json.loads(json.dumps({"name": type(model).__name__, **settings})))


def plain(weights: Any) -> Params:
    """The arrays of a module or a state. Other trees stay.

    An NNX module's are nested dicts, which `nnx.update` takes. A `TrainState`'s are Linen's variables: its
    "params", and each field of its own that is a dict of arrays, such as "batch_stats".
    """
    weights = module_of(weights) if isinstance(weights, nnx.TrainState) else weights
    if isinstance(weights, nnx.Module | nnx.State):
        return nnx.to_pure_dict(_state(weights, nnx.Not(nnx.RngState)))
    if isinstance(weights, TrainState):
        added = {name: each for name, each in vars(weights).items() if name not in _TRAIN_STATE_FIELDS}
        others = {name: each for name, each in added.items() if isinstance(each, Mapping) and each}
        params = plain(weights.params)
        linen = isinstance(params, Mapping) and (others or isinstance(module_of(weights), nn.Module))
        return {**_linen(params), **others} if linen else params
    return arrays_of(weights) if is_equinox(weights) else weights


def checked_variables(weights: Any, frozen: Frozen, *, linen: bool = False) -> tuple[Params, set[int]]:
    """The arrays, and the positions of those that are frozen: by name, or since they are no parameters."""
    weights = module_of(weights) if isinstance(weights, nnx.TrainState) else weights
    tree, state = plain(weights), set()
    linen = linen or (isinstance(weights, TrainState) and isinstance(tree, Mapping) and "params" in tree)
    if is_equinox(weights):
        leaves = zip(paths(tree), jax.tree.leaves(tree), strict=True)
        state = {path for path, leaf in leaves if not jnp.issubdtype(leaf.dtype, jnp.inexact)}
    elif isinstance(weights, nnx.Module | nnx.State):
        state = set(paths(tree)) - set(paths(nnx.to_pure_dict(_state(weights, nnx.Param))))
    elif isinstance(tree, Mapping) and (linen or "params" in tree):
        collections = (name for name in tree if name == "batch_stats" or (linen and name != "params"))
        state = set(paths({name: tree[name] for name in collections}))
    fixed = positions(tree, frozen) | positions(tree, state.__contains__)
    return as_float32(tree, fixed), fixed


def initialised(
    model: Any, key: jax.Array, example: Any, frozen: Frozen
) -> tuple[Params, set[int], Origin, jax.Array]:
    """A random initialisation, its frozen positions, what gave it, and the key in its typed form."""
    typed, linen = typed_key(key), isinstance(model := module_of(model), nn.Module)

    def initialise(key: jax.Array) -> tuple[Params, set[int]]:
        weights = _module_init(model, key, example) if linen else _function_init(model, key)
        return checked_variables(weights, frozen, linen=linen)

    (mean, fixed), other = initialise(key), jax.random.fold_in(typed, 1)
    _refuse_fixed_weights(mean, initialise(other if typed is key else jax.random.key_data(other))[0], fixed)
    return mean, fixed, "module" if linen else "function", typed


def leaves_like(prior: "Prior", tree: Params, name: str) -> list[jax.Array]:
    """The tree's leaves, checked against the prior's. Frozen ones and Linen's "params" may be absent."""
    tree = plain(tree.params if isinstance(tree, TrainState) else tree)
    if isinstance(tree, Mapping) and isinstance(prior.mean, Mapping):
        if "params" in prior.mean and "params" not in tree:
            tree = {"params": tree}
        elif list(tree) == ["params"] and "params" not in prior.mean:
            tree = tree["params"]
    if is_equinox(tree) and isinstance(prior.mean, list):
        # A run folder gives an Equinox module's arrays back as a list.
        tree = jax.tree.leaves(tree)
    given, wanted = (
        {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(each)}
        for each in (tree, prior.mean)
    )
    given = {path: wanted[path] for place, path in enumerate(wanted) if place in prior.frozen} | given
    for path in sorted(given.keys() ^ wanted.keys()):
        fault = "lacks" if path in wanted else "has"
        raise InputError(f"{name} does not match the prior's parameters: it {fault} {name}{path}.")
    for path, leaf in wanted.items():
        if np.shape(given[path]) != leaf.shape:
            raise InputError(
                f"{name}{path} has shape {np.shape(given[path])}, but the prior's is {leaf.shape}."
            )
        if not np.isfinite(np.asarray(given[path], np.float32)).all():
            raise InputError(f"{name}{path} holds a number that is not finite.")
    return [jnp.asarray(given[path], leaf.dtype) for path, leaf in wanted.items()]


def _state(weights: Any, kind: Any) -> Any:
    return nnx.filter_state(nnx.state(weights) if isinstance(weights, nnx.Module) else weights, kind)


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
        shape, dtype = jax.tree.map(np.shape, example), jax.tree.map(lambda leaf: leaf.dtype.name, example)
        raise InputError(
            f"The model cannot be initialised with input_shape={shape} and input_dtype={dtype}: "
            f"{first_line(error)}"
        ) from error


def _function_init(init: Any, key: jax.Array) -> Any:
    if holds_weights(init):
        library, argument = ("Equinox", "key=key") if is_equinox(init) else ("NNX", "rngs=nnx.Rngs(key)")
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


def _refuse_fixed_weights(mean: Params, under_another_key: Params, frozen: Collection[int]) -> None:
    """Refuse an initialiser that ignores its key. Constants and identity matrices, with two values, pass."""
    pairs = zip(jax.tree.leaves_with_path(mean), jax.tree.leaves(under_another_key), strict=True)
    for position, ((path, leaf), other) in enumerate(pairs):
        if position not in frozen and np.array_equal(leaf, other) and len(np.unique(np.asarray(leaf))) > 2:
            raise InputError(
                f"The initialiser returns the same weights{jax.tree_util.keystr(path)} for any key, so they "
                "may have been trained. If they never saw the data, say so with Prior.declared or frozen=."
            )


def changed_frozen(prior: "Prior", leaves: Sequence[Any], among: Iterable[int] | None = None) -> str:
    """Name the frozen leaves, or those `among` them, that differ from the prior's. Empty if none does."""
    centre = jax.tree.leaves(prior.mean)
    among = prior.frozen if among is None else among
    changed = [at for at in among if not np.array_equal(leaves[at].astype(centre[at].dtype), centre[at])]
    return abridged(branches(prior.mean, changed), 4)
