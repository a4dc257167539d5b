"""A network whose convolutions are fixed filters, so that only its last layer costs any KL."""

import dataclasses
import math
import numbers

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, check_count, check_flag
from nonvacuous.models.images import offsets, resampled, with_channels
from nonvacuous.models.networks import STORED_IF_SET

_DIRECTIONS = 8
_FEATURE_NORM = 4.0
_EPSILON = 1e-8
# The standard deviation of an upright shape's ink, as a part of the image's height.
_UPRIGHT_SPREAD = 3 / 14
# The width of the pooling's Gaussian, in strides; and the power that compresses the pooled responses.
_GREY_BLUR = 0.6
_GREY_POWER = 0.375
_COLOUR_BLUR = 0.5
_COLOUR_POWER = 0.25
# Hues and their edges count for more than brightness does.
_HUE_WEIGHT = 1.4

# For each response, the one that it becomes in the image's mirror image.
_MIRRORED_EDGES = (4 - np.arange(8)) % 8
_MIRRORED_ORIENTATIONS = -np.arange(4) % 4
_MIRRORED_RIDGES = np.concatenate([_MIRRORED_ORIENTATIONS, 4 + _MIRRORED_ORIENTATIONS])
_MIRRORED_TEXTURES = (4 * _MIRRORED_ORIENTATIONS[:, None] + _MIRRORED_ORIENTATIONS).ravel()


class FilterBank(nn.Module):
    """Measures an image's edges and ridges in eight directions, and classifies by one dense layer over those.

    The filters are derivatives of a Gaussian. Their responses are rectified, pooled, compressed by a power,
    then centred and scaled to one length. All of that reads the one image alone and has no parameters.
    An example has shape (height, width) or (height, width, channels), with pixels from about 0 to 1.

    Its design was tuned on MNIST and Fashion-MNIST, and for colour on CIFAR-10. On those, give the prior
    `candidates=2**64`, or for colour `2**67`.

    Attributes:
        outputs: 1 for two classes, told apart by its sign; otherwise the number of classes.
        pieces: Each class scores the highest of so many linear functions, for classes of several kinds.
        edges: The width of the Gaussian whose first derivatives are taken, in pixels.
        ridges: The same for the second derivatives.
        stride: The distance between the pooled positions, in pixels.
        gamma: Pixels are first raised to this power.
        upright: First centre the shape, and undo its slant and size. It suits light writing on black.
        colour: Read three channels as red, green and blue, as suits photographs. Edges and ridges are then
            those of brightness. Hues, their edges, and the edges of texture are pooled more coarsely.
            Without it, each channel is an image of its own.
        mirror: With `colour`, give an image and its mirror image the same features, which halves them.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> variables = jax.eval_shape(nv.FilterBank(outputs=10).init, jax.random.key(0), np.ones((2, 28, 28)))
    >>> variables["params"]["Dense_0"]["kernel"].shape
    (784, 10)
    """

    outputs: int = 1
    pieces: int = 1
    edges: float = 1.0
    ridges: float = 1.5
    stride: int = 4
    gamma: float = 1.0
    upright: bool = False
    colour: bool = dataclasses.field(default=False, kw_only=True, metadata=STORED_IF_SET)
    mirror: bool = dataclasses.field(default=False, kw_only=True, metadata=STORED_IF_SET)

    def __post_init__(self) -> None:
        for name in ("outputs", "pieces", "stride"):
            check_count(name, getattr(self, name))
            setattr(self, name, int(getattr(self, name)))
        for name in ("edges", "ridges", "gamma"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0.1 <= float(value) <= 100):
                raise InputError(f"{name} must be a number from 0.1 to 100, not {value!r}.")
            setattr(self, name, float(value))
        for name in ("upright", "colour", "mirror"):
            check_flag(name, getattr(self, name))
        if self.mirror and not self.colour:
            raise InputError("mirror=True is a part of the design for photographs, and needs colour=True.")
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        features = jax.vmap(self._features)(with_channels(x))
        if self.pieces == 1:
            return nn.Dense(self.outputs)(features)
        pieces = nn.Dense(max(2, self.outputs) * self.pieces)(features)
        scores = pieces.reshape(x.shape[0], -1, self.pieces).max(axis=2)
        return scores if self.outputs > 1 else scores[:, 1:] - scores[:, :1]

    def _features(self, image: jax.Array) -> jax.Array:
        if min(image.shape[:2]) < self.stride:
            raise InputError(
                f"An image of {image.shape[:2]} pixels is smaller than the stride, {self.stride}."
            )
        if self.gamma != 1:
            image = jnp.sign(image) * jnp.abs(image) ** self.gamma
        if self.upright:
            image = _upright(image)
        planes = jnp.moveaxis(image, 2, 0)
        features = self._colour_features(planes) if self.colour else self._grey_features(planes)
        return jnp.asarray(_FEATURE_NORM * features / (jnp.linalg.norm(features) + 1e-4))

    def _grey_features(self, planes: jax.Array) -> jax.Array:
        responses = jnp.concatenate([_edges(planes, self.edges), _ridges(planes, self.ridges)])
        height, width = planes.shape[1:]
        down = _pooling_matrix(height, self.stride, height // self.stride, _GREY_BLUR)
        across = _pooling_matrix(width, self.stride, width // self.stride, _GREY_BLUR)
        features = (down @ responses @ across.T + _EPSILON).ravel() ** _GREY_POWER
        return jnp.asarray(features - features.mean())

    def _colour_features(self, planes: jax.Array) -> jax.Array:
        if len(planes) != 3:
            raise InputError(
                f"colour=True needs red, green and blue on the last axis, not {len(planes)} channels."
            )
        brightness = planes.mean(axis=0, keepdims=True) - planes.mean()
        red, green, blue = planes
        opponents = jnp.stack([red - green, (red + green) / 2 - blue])
        angles = _angles(2 * np.pi, 4)
        hues = nn.relu(np.cos(angles) * opponents[0] + np.sin(angles) * opponents[1])
        edges = _edges(brightness, self.edges)
        textures = [_unsigned(_edges(_unsigned(edges)[:, 0], width)) for width in (1, 2)]
        ridges = [_ridges(brightness, width) for width in (self.ridges, 2 * self.ridges)]
        # A mirror leaves hues, light and dark as they are.
        return jnp.concatenate(
            [
                self._pooled(edges, _MIRRORED_EDGES, coarse=False),
                *(self._pooled(ridge, _MIRRORED_RIDGES, coarse=False) for ridge in ridges),
                _HUE_WEIGHT * self._pooled(_edges(opponents, 1), _MIRRORED_EDGES),
                _HUE_WEIGHT * self._pooled(hues, np.arange(4)),
                self._pooled(nn.relu(jnp.stack([brightness, -brightness])), np.arange(2)),
                *(self._pooled(texture, _MIRRORED_TEXTURES) for texture in textures),
            ]
        )

    def _pooled(self, responses: jax.Array, mirrored: NDArray[np.int64], coarse: bool = True) -> jax.Array:
        """One kind of responses, pooled, compressed and centred. `mirrored` is their order in a mirror."""

        def pooling_matrix(side: int) -> NDArray[np.float32]:
            fine_count = side // self.stride
            count = math.ceil(fine_count / 2) if coarse else fine_count
            return _pooling_matrix(side, self.stride * fine_count / count, count, _COLOUR_BLUR)

        down, across = map(pooling_matrix, responses.shape[-2:])
        width = len(across)
        maps = (down @ responses @ across.T + _EPSILON) ** _COLOUR_POWER
        maps = (maps - maps.mean()).reshape(len(mirrored), -1, width)
        if not self.mirror:
            return jnp.ravel(maps)
        symmetric = maps + maps[mirrored, :, ::-1]
        # The right half now repeats the left. A middle column repeats itself, so it is weighted down.
        left_half = np.arange(math.ceil(width / 2))
        weights = np.where(2 * left_half + 1 == width, 0.5**0.5, 1).astype(np.float32)
        return jnp.ravel(symmetric[:, :, left_half] * weights)


def _upright(image: jax.Array) -> jax.Array:
    """Centre the ink, and undo its slant and size, by its first and second moments."""
    ink = jnp.abs(image).sum(axis=2)
    ink /= ink.sum() + _EPSILON
    grid = offsets(image.shape[:2])
    centre = jnp.sum(ink * grid, axis=(1, 2), keepdims=True)
    down, across = grid - centre
    vertical_variance = jnp.sum(ink * down**2) + _EPSILON
    slant = jnp.sum(ink * down * across) / vertical_variance
    horizontal_variance = jnp.sum(ink * (across - slant * down) ** 2) + _EPSILON

    height = vertical_variance**0.5
    # The width moves only half-way to the height, so that a 1 stays thinner than a 0.
    width = (vertical_variance * horizontal_variance) ** 0.25
    wanted_spread = _UPRIGHT_SPREAD * len(image)
    vertical_scale = height / wanted_spread
    horizontal_scale = width / wanted_spread
    matrix = jnp.array([[vertical_scale, 0], [slant * vertical_scale, horizontal_scale]])
    return resampled(image, matrix, centre)


def _edges(planes: jax.Array, width: float) -> jax.Array:
    """The gradient's length, shared among the directions by the fourth power of the cosine."""
    angles = _angles(2 * np.pi, _DIRECTIONS)
    down = _derivative(planes, width, down=1, across=0)
    across = _derivative(planes, width, down=0, across=1)
    slopes = np.cos(angles) * across + np.sin(angles) * down
    return _sharpened(slopes, energy=down**2 + across**2)


def _ridges(planes: jax.Array, width: float) -> jax.Array:
    """The curvature in four directions, with ridges and valleys apart."""
    angles = _angles(np.pi, _DIRECTIONS // 2)
    weights = (np.cos(angles) ** 2, np.sin(2 * angles), np.sin(angles) ** 2)
    terms = (weight * _derivative(planes, width, down, 2 - down) for down, weight in enumerate(weights))
    curvature = jnp.asarray(sum(terms))
    return _sharpened(jnp.concatenate([curvature, -curvature]), energy=jnp.sum(curvature**2, axis=0))


def _unsigned(edges: jax.Array) -> jax.Array:
    """Edges by orientation alone, whichever side is the lighter."""
    return edges[: _DIRECTIONS // 2] + edges[_DIRECTIONS // 2 :]


def _sharpened(responses: jax.Array, energy: jax.Array) -> jax.Array:
    """Rectify the responses, and weaken those that hold a small share of the energy."""
    length = jnp.sqrt(energy + _EPSILON)
    return length * (nn.relu(responses) / length) ** 4


def _angles(end: float, count: int) -> NDArray[np.float32]:
    """Evenly spaced angles, on an axis before those of the planes."""
    return np.linspace(0, end, count, endpoint=False, dtype=np.float32).reshape(-1, 1, 1, 1)


def _derivative(planes: jax.Array, width: float, down: int, across: int) -> jax.Array:
    """Filter by a Gaussian's derivative of these orders, as one matrix product for each axis."""

    def matrix(side: int, order: int) -> NDArray[np.float32]:
        distance = (np.arange(side) - np.arange(side)[:, None]) / width
        hermite = (1, distance, distance**2 - 1)[order]
        return np.asarray(hermite * _gaussian(distance) / (width * np.sqrt(2 * np.pi)), np.float32)

    return jnp.matmul(matrix(planes.shape[1], down), planes) @ matrix(planes.shape[2], across).T


def _pooling_matrix(side: int, stride: float, count: int, blur: float) -> NDArray[np.float32]:
    """Each of its `count` rows averages the pixels of one axis under a Gaussian."""
    centres = (side - 1) / 2 + stride * (np.arange(count) - (count - 1) / 2)
    weights = _gaussian((np.arange(side) - centres[:, None]) / (blur * stride))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _gaussian(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    # Its far tail would be subnormal in float32, which is slow.
    return np.where(np.abs(distance) < 6, np.exp(-(distance**2) / 2), 0)
