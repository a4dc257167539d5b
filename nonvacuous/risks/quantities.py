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
from nonvacuous.risks.risk import NODE_WEIGHTS, NODES, Outputs, Risk, Targets, leaky_cap, population

# This covers three float32 operations.
_UP = np.float32(1 + 2**-21)
# The most that rounding to float32 moves a target, relatively.
_HALF_ULP = np.float32(2**-24)
# Beyond this part of the miss that reaches the cap, that rounding would spoil the bound.
_COARSEST = 0.01


@dataclass(frozen=True)
class _CappedError(Risk):
    """min(|prediction − y|ᵖ, cap)."""

    cap: float

    power: ClassVar[int]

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
        if (typical := np.median(np.abs(y))) * _HALF_ULP > _COARSEST * self.reach:
            raise InputError(
                f"Targets of about {typical:.3g} are too large for float32 to hold as finely as a cap of "
                f"{self.cap:g} needs. Subtract a constant that you knew beforehand."
            )
        return y.ravel().astype(np.float32)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """The largest loss on any number that rounds to the target."""
        return (jnp.abs(logits[:, 0] - targets) + _HALF_ULP * jnp.abs(targets)) ** self.power * _UP

    def predictions(self, logits: jax.Array) -> jax.Array:
        return logits[:, 0]

    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        """Search every answer at which the sum of the capped losses can be least."""
        order = np.argsort(targets)
        y, weights = targets[order] - np.median(targets).astype(np.float64), weights[order]
        # Sums that run outward from the median are not swamped by outliers.
        terms, middle = np.array([weights, weights * y, weights * y**2]), len(y) // 2
        below = -terms[:, :middle][:, ::-1].cumsum(axis=1)[:, ::-1]
        sums = np.hstack([below, np.zeros((3, 1)), terms[:, middle:].cumsum(axis=1)])
        answers, savings = self._candidates(y, sums)
        return float(weights @ np.minimum(np.abs(answers[savings.argmax()] - y) ** self.power, self.cap))

    @abstractmethod
    def _candidates(self, y: NDArray[Any], sums: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Constant answers to the sorted targets, and by how much each one's total loss is below the most.

        Differences of the columns of `sums` are Σw, Σwy and Σwy² over a run of the targets.
        """

    def _window(self, y: NDArray[Any], centres: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        return np.searchsorted(y, centres - self.reach), np.searchsorted(y, centres + self.reach, "right")

    def batch_targets(self, labels: jax.Array, rows: int, outputs: int) -> jax.Array:
        if (labels := jnp.asarray(labels, jnp.float32)).shape not in ((rows,), (rows, 1)):
            raise InputError(f"The batch has {rows} rows of features, but targets of shape {labels.shape}.")
        return labels.reshape(rows)

    def smoothed_losses(self, outputs: Outputs, targets: jax.Array, temper: jax.Array | None) -> jax.Array:
        """The loss with a leaky cap, and with the last layer's noise integrated out where it can be."""
        miss, weights = (outputs.mean[:, 0] - targets)[None], np.ones(1, np.float32)
        if outputs.deviation is not None:
            miss += NODES[:, None].astype(np.float32) * outputs.deviation[:, 0]
            weights = (NODE_WEIGHTS / NODE_WEIGHTS.sum()).astype(np.float32)
        return self.cap * jnp.dot(weights, leaky_cap(jnp.abs(miss / self.reach) ** self.power, temper))

    def standardisation(self, targets: Targets) -> tuple[float, float]:
        centre = float(np.median(targets))
        misses = np.abs(targets.astype(np.float64) - centre)
        return centre, float(np.minimum(misses, np.quantile(misses, 0.95)).mean() or self.reach)

    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        """Huber's loss, which turns linear soon for the absolute error, and by the cap for the squared."""
        knee = jnp.minimum(2, self.reach / scale) * (0.1 if self.power == 1 else 1)
        return jnp.asarray(optax.huber_loss((logits[:, 0] - targets) / scale, delta=knee) / knee)

    def phrase(self, bound: str, unit: Unit) -> str:
        cap = f"{self.cap:,}".removesuffix(".0")
        return f"has a mean {self.name} error, capped at {cap}, of at most {bound} on {population(unit)}"


class AbsoluteError(_CappedError):
    """See `nonvacuous.risks.absolute`."""

    name, power = "absolute", 1

    def _candidates(self, y: NDArray[Any], sums: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        # The total is piecewise linear, and turns upward only at a target.
        low, high = self._window(y, y)
        left, right = sums[:, :-1] - sums[:, low], sums[:, high] - sums[:, :-1]
        return y, self.cap * (left[0] + right[0]) - (y * left[0] - left[1]) - (right[1] - y * right[0])


class SquaredError(_CappedError):
    """See `nonvacuous.risks.squared`."""

    name, power = "squared", 2

    def _candidates(self, y: NDArray[Any], sums: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        # The best answer is the mean of the targets within its reach, and those change only at these edges.
        edges = np.sort(np.concatenate([y - self.reach, y + self.reach]))
        low, high = self._window(y, (edges[1:] + edges[:-1]) / 2)
        weight, first, second = (sums[:, high] - sums[:, low])[:, high > low]
        return first / weight, self.cap * weight - np.maximum(second - first**2 / weight, 0)
