"""Regression: the absolute and the squared error of one output, each cut off at a cap."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, checked_amount
from nonvacuous.inputs.examples import Data, numeric_targets
from nonvacuous.inputs.groups import Unit
from nonvacuous.risks.risk import Risk, Targets, exactly, population
from nonvacuous.risks.smoothing import NODE_WEIGHTS, NODES, Outputs, leaky_cap

Array = NDArray[Any]

# Multiplying by this covers the rounding in three float32 operations.
_UP = np.float32(1 + 2**-21)
# The most that rounding to float32 moves a target, relatively.
_HALF_ULP = np.float32(2**-24)
# That rounding may be at most this share of the miss that reaches the cap, or it would spoil the bound.
_MAX_ROUNDING = 0.01


@dataclass(frozen=True)
class _CappedError(Risk):
    """min(|prediction − y|ᵖ, cap), for the `power` p."""

    cap: float

    power: ClassVar[int]
    suits_bernstein = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "cap", checked_amount("cap", self.cap))

    @property
    def maximum(self) -> float:
        return self.cap

    @property
    def reach(self) -> float:
        """The miss whose loss is the cap."""
        return float(self.cap ** (1 / self.power))

    def check_outputs(self, outputs: int) -> None:
        if outputs != 1:
            raise InputError(
                f"The {self.name} error is that of one output, but the model has {outputs}. "
                "For several, write the loss with risks.custom."
            )

    def targets(self, data: Data, rows: int, outputs: int) -> NDArray[np.float32]:
        y = numeric_targets(data[1], rows, np.float64)
        if y.size != rows:
            raise InputError(f"The targets have shape {y.shape}, but the {self.name} error needs ({rows},).")
        typical = np.median(np.abs(y))
        if typical * _HALF_ULP > _MAX_ROUNDING * self.reach:
            raise InputError(
                f"Targets of about {typical:.3g} are too large for float32 to hold as finely as a cap of "
                f"{self.cap:g} needs. Subtract a constant that you knew beforehand."
            )
        return y.ravel().astype(np.float32)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """The largest loss on any number that rounds to the target."""
        misses = jnp.abs(logits[:, 0] - targets) + _HALF_ULP * jnp.abs(targets)
        return misses**self.power * _UP

    def lower_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """The least loss of any numbers that round to the output and the target."""
        rounding = 2 * _HALF_ULP * (jnp.abs(logits[:, 0]) + jnp.abs(targets))
        misses = jnp.maximum(jnp.abs(logits[:, 0] - targets) - rounding, 0)
        return self.within_range_below(misses**self.power / _UP)

    def predictions(self, logits: jax.Array) -> jax.Array:
        return logits[:, 0]

    # Training

    def batch_targets(self, labels: jax.Array, rows: int, outputs: int) -> jax.Array:
        labels = jnp.asarray(labels, jnp.float32)
        if labels.shape not in ((rows,), (rows, 1)):
            raise InputError(f"The batch has {rows} rows of features, but targets of shape {labels.shape}.")
        return labels.reshape(rows)

    def smoothed_losses(self, outputs: Outputs, targets: jax.Array, temper: jax.Array | None) -> jax.Array:
        """The loss with a leaky cap, and with the last layer's noise integrated out where it can be."""
        misses = (outputs.mean[:, 0] - targets)[None]
        weights = np.ones(1, np.float32)
        if outputs.deviation is not None:
            misses += NODES * outputs.deviation[:, 0]
            weights = NODE_WEIGHTS.astype(np.float32)
        shares_of_cap = jnp.abs(misses / self.reach) ** self.power
        return self.cap * jnp.dot(weights, leaky_cap(shares_of_cap, temper))

    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        """Huber's loss, which turns linear soon for the absolute error, and by the cap for the squared."""
        knee = jnp.minimum(2, self.reach / scale) * (0.1 if self.power == 1 else 1)
        misses = (logits[:, 0] - targets) / scale
        return jnp.asarray(optax.huber_loss(misses, delta=knee) / knee)

    def standardisation(self, targets: Targets) -> tuple[float, float]:
        """The median, and the mean distance from it with the farthest twentieth clipped."""
        centre = float(np.median(targets))
        distances = np.abs(targets.astype(np.float64) - centre)
        scale = np.minimum(distances, np.quantile(distances, 0.95)).mean()
        return centre, float(scale or self.reach)

    # Describing

    @property
    def measure(self) -> str:
        return f"a mean {self.name} error, capped at {exactly(self.cap)},"

    def phrase(self, bound: str, unit: Unit) -> str:
        return f"has {self.measure} of at most {bound} on {population(unit)}"

    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        """Search every answer at which the sum of the capped losses can be least."""
        order = np.argsort(targets)
        y = targets[order] - np.median(targets).astype(np.float64)
        weights = weights[order]
        answers, savings = self._candidates(y, _running_moments(y, weights))
        best = answers[savings.argmax()]
        return float(weights @ np.minimum(np.abs(best - y) ** self.power, self.cap))

    @abstractmethod
    def _candidates(self, y: Array, moments: Array) -> tuple[Array, Array]:
        """Constant answers to the sorted targets, and how far each one's total loss is below the maximum."""

    def _within_reach(self, y: Array, answers: Array) -> tuple[Array, Array]:
        """For each answer, the start and the end of the run of sorted targets that lose less than the cap."""
        return np.searchsorted(y, answers - self.reach), np.searchsorted(y, answers + self.reach, "right")


class AbsoluteError(_CappedError):
    """The mean of min(|prediction − y|, cap)."""

    name = "absolute"
    power = 1

    def _candidates(self, y: Array, moments: Array) -> tuple[Array, Array]:
        # The total is piecewise linear, and turns upward only at a target.
        start, end = self._within_reach(y, y)
        weight_below, sum_below, _ = moments[:, :-1] - moments[:, start]
        weight_above, sum_above, _ = moments[:, end] - moments[:, :-1]
        loss_below = y * weight_below - sum_below
        loss_above = sum_above - y * weight_above
        return y, self.cap * (weight_below + weight_above) - loss_below - loss_above


class SquaredError(_CappedError):
    """The mean of min((prediction − y)², cap)."""

    name = "squared"
    power = 2

    def _candidates(self, y: Array, moments: Array) -> tuple[Array, Array]:
        # The best answer is the mean of the targets within its reach, and those change only at these edges.
        edges = np.sort(np.concatenate([y - self.reach, y + self.reach]))
        start, end = self._within_reach(y, (edges[1:] + edges[:-1]) / 2)
        weight, total, squares = (moments[:, end] - moments[:, start])[:, end > start]
        loss = np.maximum(squares - total**2 / weight, 0)
        return total / weight, self.cap * weight - loss


def _running_moments(y: Array, weights: Array) -> Array:
    """Three rows, whose column j less column i is Σw, Σwy and Σwy² over the sorted targets i ≤ k < j.

    The sums run outward from the median, so that outliers do not swamp them.
    """
    terms = np.array([weights, weights * y, weights * y**2])
    middle = len(y) // 2
    below = -np.flip(np.flip(terms[:, :middle], axis=1).cumsum(axis=1), axis=1)
    above = terms[:, middle:].cumsum(axis=1)
    return np.hstack([below, np.zeros((3, 1)), above])
