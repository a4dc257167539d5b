"""Resampling images, and distorting those that a prior learns from."""

import math
import numbers
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError

_CONTROL_POINTS = 5
# One image's normal draws: for the turn, the stretch's matrix, the shift, and the control points' moves.
_TURN = 0
_STRETCH = slice(1, 5)
_SHIFT = slice(5, 7)
_BEND = slice(7, 7 + 2 * _CONTROL_POINTS**2)


def with_channels(x: jax.Array) -> jax.Array:
    """A batch as (images, height, width, channels), in float32."""
    if x.ndim not in (3, 4):
        raise InputError(
            f"Each example must be an image, (height, width) or (height, width, channels), not {x.shape[1:]}."
        )
    return jnp.asarray(x, jnp.float32).reshape(*x.shape[:3], -1)


def offsets(sides: tuple[int, ...]) -> NDArray[np.float32]:
    """Each pixel's row and column, measured from the middle: (2, height, width)."""
    middle = (np.array(sides)[:, None, None] - 1) / 2
    return np.asarray(np.indices(sides) - middle, np.float32)


def resampled(image: jax.Array, matrix: jax.Array, moves: jax.Array) -> jax.Array:
    """The image whose pixel at offset p is this one's at matrix·p + moves, by bilinear interpolation."""
    grid = offsets(image.shape[:2])
    source_offsets = jnp.sum(matrix[:, :, None, None] * grid, axis=1) + moves
    top_left = grid[:, :1, :1]
    rows, columns = source_offsets - top_left

    def resampled_plane(plane: jax.Array) -> jax.Array:
        return jnp.asarray(map_coordinates(plane, [rows, columns], order=1))

    return jax.vmap(resampled_plane, in_axes=2, out_axes=2)(image)


@dataclass(frozen=True)
class Distortion:
    """Augmentation for `Prior.learn`: turns, stretches, moves and bends each image at random, padding with 0.

    Each attribute is the standard deviation of a normal draw.

    Attributes:
        degrees: The turn.
        stretch: Each entry of a matrix that is added to the turn's, which stretches and shears.
        shift: The move, in pixels along each axis.
        bend: A further move at each of 5 × 5 points, in pixels, which is smooth between them.

    >>> import jax, numpy as np
    >>> from nonvacuous.variants import Distortion
    >>> jax.jit(Distortion(degrees=10))(jax.random.key(0), np.ones((2, 28, 28))).shape
    (2, 28, 28)
    """

    degrees: float = 6.0
    stretch: float = 0.06
    shift: float = 1.0
    bend: float = 0.8

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise InputError(f"{name} must be a number of at least 0, not {value!r}.")

    def __call__(self, key: jax.Array, x: jax.Array) -> jax.Array:
        images = with_channels(x)
        noise = jax.random.normal(key, (len(x), _BEND.stop), jnp.float32)
        return jax.vmap(self._distorted)(images, noise).reshape(x.shape)

    def _distorted(self, image: jax.Array, noise: jax.Array) -> jax.Array:
        angle = math.radians(self.degrees) * noise[_TURN]
        turn = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
        control_moves = noise[_BEND].reshape(2, _CONTROL_POINTS, _CONTROL_POINTS)
        bend = jax.image.resize(control_moves, (2, *image.shape[:2]), "cubic")
        moves = self.shift * noise[_SHIFT, None, None] + self.bend * bend
        matrix = turn + self.stretch * noise[_STRETCH].reshape(2, 2)
        return resampled(image, matrix, moves)
