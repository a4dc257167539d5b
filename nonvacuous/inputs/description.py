"""A model and its examples as a certificate stores them, or a message names them. No bound rests on this."""

import dataclasses
import json
from typing import Any

import flax.linen as nn
import jax

from nonvacuous.core.trees import paths


def describe_model(model: object) -> dict[str, Any] | None:
    """A built-in model's name and settings as JSON. Any other model, even a subclass of one, has None."""
    if not (isinstance(model, nn.Module) and type(model).__module__.startswith("nonvacuous.models.")):
        return None
    description = {"name": type(model).__name__}
    for field in dataclasses.fields(model):
        value = getattr(model, field.name)
        is_unset = field.metadata.get("optional") and value == field.default
        # Linen gives every module a parent and a name.
        if not is_unset and field.name not in ("parent", "name"):
            description[field.name] = value
    return dict(json.loads(json.dumps(description)))


def describe_example(example: Any) -> dict[str, Any]:
    """An example's shape and type as JSON. A pytree has those of its `leaves`, by their paths."""
    leaves = [{"shape": list(leaf.shape), "dtype": leaf.dtype.name} for leaf in jax.tree.leaves(example)]
    if isinstance(example, jax.ShapeDtypeStruct):
        return leaves[0]
    return {"leaves": dict(zip(paths(example), leaves, strict=True))}


def in_words(example: Any) -> str:
    """An example's shapes and types for a message, such as `{mask: bool[3], tokens: int32[3]}`."""
    words = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", example)
    return str(words).replace("'", "")
