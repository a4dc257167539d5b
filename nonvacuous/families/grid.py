"""The prior variances among which training may choose, and what choosing costs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nonvacuous.core.errors import InputError, check_choice, check_count

# Beyond this, squares of the noise leave the range of float32.
WIDEST_LOG_VARIANCE = 60
_MIN_STEP = 1e-4
# The width of the bend that keeps a trained log-variance on the grid.
_KNEE = 0.05


@dataclass(frozen=True)
class VarianceGrid:
    """The variances λⱼ = exp(top − j·step), j = 1 … size, declared before any data is seen.

    Attributes:
        top: The log-variance one step above the largest.
        step: The distance between neighbouring log-variances.
        size: How many there are.
        weights: The share πⱼ of the confidence that each gets: 1/size, or 6/(π²j²).
        start: The log-variance at which training starts, or the nearest in range. Choosing it costs nothing.

    >>> import jax, nonvacuous as nv
    >>> grid = nv.VarianceGrid(top=0, step=0.5, size=20)
    >>> prior = nv.Prior.at_init(nv.MLP(hidden=(8,)), jax.random.key(0), input_shape=(4,), grid=grid)
    >>> prior.grid.lowest, prior.grid.highest
    (-10.0, -0.5)
    """

    top: float = 4.0
    step: float = 0.1
    size: int = 200
    weights: Literal["uniform", "inverse-square"] = "uniform"
    start: float = -3.0

    def log_variance(self, index: ArrayLike) -> Any:
        """ln λⱼ, as the float32 that the sampler uses."""
        return np.asarray(self.top - np.asarray(index) * self.step, np.float32)[()]

    def cost(self, index: int) -> float:
        """ln(1/πⱼ), in nats: the union bound's price for picking λⱼ."""
        if self.weights == "uniform":
            return math.log(self.size)
        return math.log((math.pi * index) ** 2 / 6)

    def nearest(self, log_variance: ArrayLike) -> Any:
        """The j of a log-variance, or a list for several."""
        steps = np.rint((self.top - np.asarray(log_variance, np.float64)) / self.step)
        return np.clip(steps, 1, self.size).astype(int).tolist()

    @property
    def highest(self) -> float:
        return self.top - self.step

    @property
    def lowest(self) -> float:
        return self.top - self.size * self.step

    def __post_init__(self) -> None:
        check_count("The grid's size", self.size)
        check_choice("grid weights", self.weights, ("uniform", "inverse-square"))
        object.__setattr__(self, "size", int(self.size))
        for name in ("top", "step", "start"):
            object.__setattr__(self, name, _as_float(name, getattr(self, name)))
        if not self.step >= _MIN_STEP:
            raise InputError(f"The grid's step must be at least {_MIN_STEP}, not {self.step}.")
        if not -WIDEST_LOG_VARIANCE <= self.lowest <= self.highest <= WIDEST_LOG_VARIANCE:
            raise InputError(
                f"The grid's log-variances, from {self.lowest:g} to {self.highest:g}, must lie within "
                f"±{WIDEST_LOG_VARIANCE}."
            )
        if not math.isfinite(self.start):
            raise InputError(f"The grid's start must be finite, not {self.start}.")
        object.__setattr__(self, "start", min(max(self.start, self.lowest), self.highest))

    # Training moves between the grid's points, and rounds to one at its end. No bound rests on these.

    def relaxed_cost(self, log_variance: jax.Array) -> jax.Array:
        """`cost` as a differentiable function of ln λ."""
        if self.weights == "uniform":
            return jnp.full_like(log_variance, self.cost(1))
        index = jnp.maximum((self.top - log_variance) / self.step, 1)
        return self.cost(1) + 2 * jnp.log(index)

    def confine(self, log_variance: jax.Array) -> jax.Array:
        """The identity well inside the grid, bending smoothly so that it never passes either end."""
        knee = min(_KNEE, self.size * self.step / 50)
        below_top = self.highest - knee * jax.nn.softplus((self.highest - log_variance) / knee)
        above_bottom = self.lowest + knee * jax.nn.softplus((below_top - self.lowest) / knee)
        return jnp.minimum(above_bottom, self.highest)


def _as_float(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"The grid's {name} must be a number, not {value!r}.") from None
