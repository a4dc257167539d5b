"""Adapting GPT-2 in a small random subspace of the gains and biases of all its layers.

Each kind of vector has its own coordinates, which all the layers share. Each of its entries follows one
coordinate, with a sign. That pattern comes from a hash of the vector's name, so it need not be stored.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import check_count
from nonvacuous.core.randomness import hashed_words
from nonvacuous.core.trees import Params
from nonvacuous.inputs.pretraining import Pretraining
from nonvacuous.pretrained import gpt2

_FIRST_POSITION = "first position"
_LAST_NORM = "norm"
# How the coordinates are shared among the kinds of vector, which are named by their part and their leaf.
_SHARES = {
    "first_norm.bias": 2,
    "attention.bias": 2,
    "second_norm.weight": 1,
    "widened.bias": 1,
    "narrowed.bias": 2,
    "norm.weight": 1,
    "norm.bias": 3,
    _FIRST_POSITION: 1,
}
DEFAULT_DIMENSIONS = 3328
# A posterior's bases grow with the square of this. They then take 40 MB.
_MAX_DIMENSIONS = 8192


def origin(dimensions: int) -> Params:
    """About so many coordinates, at which the model is its base. Each kind of vector is one of its layers."""
    total = sum(_SHARES.values())
    check_count("dimensions", dimensions, total, _MAX_DIMENSIONS)
    sizes = {name: dimensions * share // total for name, share in _SHARES.items()}
    # As a kernel with one output, a kind's coordinates can have a basis.
    return {name: {"coordinates": np.zeros((size, 1), np.float32)} for name, size in sizes.items()}


@dataclass(frozen=True)
class Adapted:
    """The model `apply(params, tokens)`, whose parameters are a "backbone" and a point of the "subspace"."""

    config: gpt2.Config
    pretraining: Pretraining

    def __call__(self, params: Params, tokens: jax.Array) -> jax.Array:
        weights = adapted_weights(params)
        return jax.vmap(lambda each: gpt2.logits(self.config, weights, each))(jnp.asarray(tokens))


def adapted_weights(params: Params) -> Params:
    """The weights of an ordinary GPT-2 that computes the same."""
    # Mapping makes new dicts, so the backbone's are not changed.
    weights = jax.tree.map(lambda leaf: leaf, params["backbone"])
    for name, held in params["subspace"].items():
        coordinates = jnp.ravel(held["coordinates"])
        if name == _FIRST_POSITION:
            weights["start"] += _spread(name, coordinates, weights["start"].shape)
            continue
        part, leaf = name.split(".")
        holders = _holders(weights, part)
        changes = _spread(name, coordinates, (len(holders), *holders[0][leaf].shape))
        for holder, original, change in zip(
            holders, _holders(params["backbone"], part), changes, strict=True
        ):
            # A norm's gain and bias move in proportion to that gain, whose entries differ far in size.
            unit = original["weight"] if part.endswith("norm") else 1
            holder[leaf] += unit * change
    return weights


def _holders(weights: Params, part: str) -> list[dict[str, jax.Array]]:
    """Each layer's arrays for that part."""
    return [weights[part]] if part == _LAST_NORM else [layer[part] for layer in weights["layers"]]


def _spread(name: str, coordinates: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """An array in which each coordinate occurs equally often, at random places and with random signs."""
    words = hashed_words(name.encode(), math.prod(shape))
    places = (np.argsort(words, kind="stable") % len(coordinates)).astype(np.int32)
    signs = np.where(words & 1, 1, -1).astype(np.int8)
    return (coordinates[places] * signs).reshape(shape)
