"""The models that a run folder can describe, so that `verify` needs no code from it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.randomness import typed_key
from nonvacuous.models.filter_bank import FilterBank
from nonvacuous.models.networks import CNN, MLP

_MODELS: dict[str, type[nn.Module]] = {model.__name__: model for model in (MLP, CNN, FilterBank)}
# A filter bank's matrices grow with the square of an image's side, and so faster than its parameters.
_MAX_SIDE = 4096


def rebuild(description: Mapping[str, Any], example_shape: Sequence[int], params: Any) -> nn.Module:
    """Build the model that `describe_model` gave this description, and check that it has these parameters."""
    settings = dict(description)
    model_class = _MODELS.get(str(settings.pop("name", None)))
    if model_class is None or not settings.keys() <= _setting_names(model_class):
        raise InputError(f"{dict(description)} does not describe a built-in model.")
    try:
        model = model_class(**settings)
        fits = _could_have(model, example_shape, params) and _has(model, example_shape, params)
    except Exception as error:
        raise InputError(f"{dict(description)} cannot be built: {first_line(error)}") from error
    if not fits:
        raise InputError(f"The stored parameters are not those of {dict(description)}.")
    return model


def initial_params(model: nn.Module, key: jax.Array, example_shape: Sequence[int]) -> Any:
    """Initialise a rebuilt model without running it on an example, which may be of any size."""
    model, batch = _stand_in(model, example_shape)
    # Compiling drops all that the weights do not depend on. Newer Flax's `lazy_init` would run on real zeros.
    return jax.jit(lambda key: model.init(key, jnp.zeros(batch.shape)))(typed_key(key))


def _could_have(model: nn.Module, example_shape: Sequence[int], params: Any) -> bool:
    """Rule out a model that is far larger than its parameters, since tracing it could take any time."""
    leaves = jax.tree.leaves(params)
    if isinstance(model, FilterBank):
        _, batch = _stand_in(model, example_shape)
        parameter_count = sum(leaf.size for leaf in leaves)
        return max(example_shape, default=0) <= _MAX_SIDE and math.prod(batch.shape) <= parameter_count
    layer_count = len(getattr(model, "filters", ())) + len(getattr(model, "hidden", ()))
    return layer_count <= len(leaves)


def _has(model: nn.Module, example_shape: Sequence[int], params: Any) -> bool:
    """Whether the model has parameters of these shapes."""
    model, batch = _stand_in(model, example_shape)
    wanted = jax.eval_shape(model.init, jax.random.key(0), batch)
    return bool(jax.tree.map(jnp.shape, params) == jax.tree.map(lambda leaf: leaf.shape, wanted))


def _stand_in(model: nn.Module, shape: Sequence[int]) -> tuple[nn.Module, jax.ShapeDtypeStruct]:
    """A model and a batch with the same parameters. A filter bank's depend only on its pooled positions."""
    if isinstance(model, FilterBank):
        pooled_sides = [side // model.stride for side in shape[:2]]
        shape = [*pooled_sides, *shape[2:]]
        model = model.clone(stride=1)
    return model, jax.ShapeDtypeStruct((1, *shape), jnp.float32)


def _setting_names(model_class: type[nn.Module]) -> set[str]:
    """A module's fields, without the two that Flax adds."""
    return {field.name for field in dataclasses.fields(model_class)} - {"parent", "name"}
