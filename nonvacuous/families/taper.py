"""How a prior's standard deviation falls off within one layer, and what choosing that costs.

A kernel, as a matrix with a row for each input, is w₀ + √λ·B·diag(s)·Z·diag(t), and its bias w₀ + √λ·t ⊙ z,
where Z and z are standard normal under the prior. B is the orthonormal cosine basis, s the spectrum and t the
profile over the units. None of the three has seen any data.
"""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, check_count, check_flag

if TYPE_CHECKING:
    from nonvacuous.proof.posterior import Slot

# The declared grids. A knee is 2^(k/4), from 1 to about 3,400.
_KNEES_PER_OCTAVE = 4
_KNEES = 48
_SLOPES = (1, 2, 4, 8)
_MAX_SIDE = 4096


@dataclass(frozen=True)
class Taper:
    """What a prior expects of one layer: that its weights are smooth, or that it needs few units.

    Each factor on the standard deviation is 1/√(1 + (f/knee)^(2·slope)), where f is a frequency or a unit's
    number, counted from 0. Knees are rounded to the nearest 2^(k/4), and a slope is 1, 2, 4 or 8. The
    certificate is charged for all four, so they may be tuned on the examples.

    Attributes:
        frequency: The knee of the spectrum, in half-periods across the image or the filter.
        units: The knee of the profile over the layer's outputs: its units, or its filters.
        image: The (height, width) or (height, width, channels) that a dense layer's inputs were flattened
            from. A convolution's filters have their own shape.
        frequency_slope: How fast the spectrum falls beyond its knee.
        units_slope: How fast the profile does.
        transposed: The kernel is a matrix with a row for each output, and not for each input as in Flax.

    >>> import nonvacuous as nv
    >>> nv.Taper(frequency=8, units=15, image=(28, 28)).units
    16.0
    """

    frequency: float | None = None
    units: float | None = None
    image: tuple[int, ...] | None = None
    frequency_slope: int = 2
    units_slope: int = 2
    transposed: bool = False

    def __post_init__(self) -> None:
        for name in ("frequency", "units"):
            object.__setattr__(self, name, _knee_on_grid(name, getattr(self, name)))
        for name in ("frequency_slope", "units_slope"):
            object.__setattr__(self, name, _checked_slope(name, getattr(self, name)))
        check_flag("transposed", self.transposed)
        if self.image is not None:
            object.__setattr__(self, "image", _checked_image(self.image))
            if self.frequency is None:
                raise InputError("A taper with an image needs frequency= too, the knee of its spectrum.")

    @property
    def is_flat(self) -> bool:
        """Whether every factor is 1."""
        return self.frequency is None and self.units is None

    @property
    def cost(self) -> float:
        """The nats charged for it. Each factor gives half its share to being absent, half to its values."""
        chosen = (self.frequency is not None) + (self.units is not None)
        return 2 * math.log(2) + chosen * math.log(_KNEES * len(_SLOPES))

    def check(self, kernel: tuple[int, ...], name: str) -> None:
        """Refuse a kernel of a shape that this taper does not describe."""
        if len(kernel) > 2 and (self.image or self.transposed):
            raise InputError(f"{name} has filters of shape {kernel}, so leave out image= and transposed=.")
        if len(kernel) == 2 and self.frequency is not None:
            inputs = kernel[1] if self.transposed else kernel[0]
            if self.image is None or math.prod(self.image) != inputs:
                raise InputError(
                    f"{name} has {inputs} inputs, so its spectrum needs image=(height, width) or "
                    f"(height, width, channels) with that product, not {self.image}."
                )
        if self.frequency is not None and max(self._sides(kernel)) > _MAX_SIDE:
            raise InputError(f"The spectrum of {name} needs sides of at most {_MAX_SIDE:,}.")

    def profile(self, width: int) -> NDArray[np.float32]:
        """The factor t on each unit, for a layer with so many outputs."""
        return _factor(np.arange(width), self.units, self.units_slope)

    def whitened_input(self, inputs: jax.Array) -> jax.Array:
        """Whiten a dense layer's input x as s ⊙ Bᵀx, whose product with Z is x·B·diag(s)·Z."""
        if self.image is None:
            return inputs
        sides = self.image[:2]
        return (_cosines(inputs.reshape(*sides, -1)) * self._spectrum(sides)).ravel()

    def coloured(self, whitened: jax.Array) -> jax.Array:
        """Turn whitened weights Z, laid out as the kernel is, into B·diag(s)·Z·diag(t)."""
        if self.is_flat:
            return whitened
        kernel = self._in_flax_layout(whitened)
        if self.frequency is not None:
            sides = self._sides(kernel.shape)
            weighted = kernel.reshape(*sides, -1) * self._spectrum(sides)
            kernel = _cosines(weighted, inverse=True).reshape(kernel.shape)
        return self._in_flax_layout(kernel * self.profile(kernel.shape[-1]))

    def rotated(self, kernel: jax.Array) -> jax.Array:
        """Rotate a kernel W into the cosine basis, as BᵀW in the same layout."""
        if self.frequency is None:
            return kernel
        kernel = self._in_flax_layout(kernel)
        images = kernel.reshape(*self._sides(kernel.shape), -1)
        return self._in_flax_layout(_cosines(images).reshape(kernel.shape))

    def factors(self, kernel: tuple[int, ...]) -> NDArray[np.float32]:
        """The prior's standard deviation sᵢ·tⱼ for each entry of BᵀW, in units of √λ."""
        shape = kernel[::-1] if self.transposed else kernel
        factors = np.broadcast_to(self.profile(shape[-1]), shape)
        if self.frequency is not None:
            sides = self._sides(shape)
            factors = (self._spectrum(sides) * factors.reshape(*sides, -1)).reshape(shape)
        return factors.T if self.transposed else factors

    def _in_flax_layout(self, kernel: jax.Array) -> jax.Array:
        """The kernel with a row for each input. Applied twice, this gives the kernel's own layout again."""
        return kernel.T if self.transposed else kernel

    def _sides(self, kernel: tuple[int, ...]) -> tuple[int, ...]:
        """The sides of the image or the filter that the spectrum is taken over."""
        return kernel[:-2] if self.image is None else self.image[:2]

    def _spectrum(self, sides: tuple[int, ...]) -> NDArray[np.float32]:
        frequencies = np.sqrt(np.sum(np.indices(sides) ** 2, axis=0))
        return _factor(frequencies[..., None], self.frequency, self.frequency_slope)


def _checked_slope(name: str, slope: Any) -> int:
    if not isinstance(slope, numbers.Real) or slope not in _SLOPES:
        raise InputError(f"{name} must be 1, 2, 4 or 8, not {slope!r}.")
    return int(float(slope))


def _checked_image(image: Any) -> tuple[int, ...]:
    if not isinstance(image, tuple | list) or len(image) not in (2, 3):
        raise InputError(f"image must be (height, width) or with channels last, not {image!r}.")
    for size in image:
        check_count("An image's size", size)
    return tuple(map(int, image))


def _knee_on_grid(name: str, knee: Any) -> float | None:
    if knee is None:
        return None
    highest = 2 ** ((_KNEES - 1) / _KNEES_PER_OCTAVE)
    if isinstance(knee, bool) or not isinstance(knee, numbers.Real) or not 1 <= float(knee) <= highest:
        raise InputError(f"{name} must be a number from 1 to {int(highest):,}, or None, not {knee!r}.")
    index = round(math.log2(knee) * _KNEES_PER_OCTAVE)
    return float(2 ** (index / _KNEES_PER_OCTAVE))


def _factor(values: NDArray[Any], knee: float | None, slope: int) -> NDArray[np.float32]:
    """1/√(1 + (value/knee)^(2·slope)), which is 1 without a knee."""
    return np.asarray((1 + (values / (knee or math.inf)) ** (2 * slope)) ** -0.5, np.float32)


def _cosines(array: jax.Array, *, inverse: bool = False) -> jax.Array:
    """The orthonormal DCT-II, or its inverse, along every axis but the last."""
    for axis, size in enumerate(array.shape[:-1]):
        matrix = scipy.fft.dct(np.eye(size), norm="ortho", axis=0).astype(np.float32)
        array = jnp.moveaxis(jnp.tensordot(array, matrix, (axis, 0 if inverse else 1)), -1, axis)
    return array


class Layer(NamedTuple):
    """Leaves that share a variance, by their positions. At most one, the kernel, has several axes."""

    name: str
    leaves: tuple[int, ...]
    taper: Taper

    def coloured(self, whitened: jax.Array) -> jax.Array:
        """Turn a whitened leaf into its distance from the prior's mean, in units of √λ."""
        if whitened.ndim > 1 or self.taper.is_flat:
            return self.taper.coloured(whitened)
        return whitened * self.factors(whitened.shape)

    def rotated(self, distance: jax.Array) -> jax.Array:
        """A leaf in the coordinates where the prior is diagonal."""
        return self.taper.rotated(distance) if distance.ndim > 1 else distance

    def factors(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """The prior's standard deviations there, in units of √λ."""
        if len(shape) > 1:
            return self.taper.factors(shape)
        return self.taper.profile(math.prod(shape)).reshape(shape)

    def holds(self, slot: Slot) -> bool:
        """Whether the slot is a part of this layer, with its outputs along the same axis."""
        aligned = self.taper.is_flat or slot.transposed == self.taper.transposed
        return aligned and set(slot.leaves) <= set(self.leaves)
