"""Quicker Gaussian noise for a large layer's weights. It is coarse, so only training may use it."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from nonvacuous.core.chunks import divided_up
from nonvacuous.core.randomness import computed_once, normals, stream, wide_key

# Drawing fewer weights than this takes only a small part of a step.
_MIN_COARSE = 1 << 17
_LEVELS = 1 << 16


def training_normals(
    key: jax.Array, shapes: Sequence[tuple[int, ...]], are_weights: Sequence[bool]
) -> list[jax.Array]:
    """Standard normal arrays of these shapes. Large ones that `are_weights` have only 65,536 levels."""
    is_coarse = [
        whole and math.prod(shape) >= _MIN_COARSE for shape, whole in zip(shapes, are_weights, strict=True)
    ]
    noise = normals(key, [(0,) if coarse else shape for shape, coarse in zip(shapes, is_coarse, strict=True)])
    for position in np.flatnonzero(is_coarse).tolist():
        noise[position] = _coarse_normals(stream(key, f"coarse {position}"), shapes[position])
    return noise


def _coarse_normals(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Each random word picks two of the normal distribution's quantiles from a table."""
    size = math.prod(shape)
    pairs = divided_up(size, 2)
    seed = jax.random.bits(key, (1, 4), jnp.uint32)

    def draw() -> list[jax.Array]:
        return [jax.random.bits(wide_key(seed[0]), (pairs,), jnp.uint32)]

    def look_up() -> list[jax.Array]:
        levels = jax.lax.bitcast_convert_type(words, jnp.uint16).ravel()[:size].astype(jnp.int32)
        return [
            jnp.asarray(_quantiles())
            .at[levels]
            .get(mode="promise_in_bounds", wrap_negative_indices=False)
            .reshape(shape)
        ]

    (words,) = computed_once(draw, [(pairs,)], seed, jnp.uint32)
    return computed_once(look_up, [shape], seed)[0]


@functools.cache
def _quantiles() -> NDArray[np.float32]:
    return np.asarray(ndtri((np.arange(_LEVELS) + 0.5) / _LEVELS), np.float32)
