"""A classifier's mean cost, when some mistakes are dearer than others."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, checked_amount
from nonvacuous.inputs.arrays import numbers
from nonvacuous.inputs.groups import Unit
from nonvacuous.risks.risk import Targets, float32_above, population
from nonvacuous.risks.smoothing import Outputs, smoothed_error, smoothing_deviation, standardised
from nonvacuous.risks.zero_one import ClassRisk, mistakes, top_classes


@dataclass(frozen=True)
class Cost(ClassRisk):
    """The mean of `matrix[true class, answer]`. The matrix is kept as tuples, so that it can be hashed."""

    matrix: Any

    name = "cost"
    noun = "Cost"

    def __post_init__(self) -> None:
        matrix = numbers("costs", self.matrix).astype(np.float64)
        if matrix.ndim != 2 or min(matrix.shape) < 2:
            raise InputError(
                "The costs need a row for each true class and a column for each predicted one, "
                f"but have shape {matrix.shape}."
            )
        if not (matrix >= 0).all():
            row, column = np.argwhere(~(matrix >= 0))[0]
            raise InputError(
                f"The cost [{row}, {column}] is {matrix[row, column]}, but none may be negative. "
                "Add one amount to them all."
            )
        checked_amount("The largest cost", matrix.max())
        object.__setattr__(self, "matrix", tuple(map(tuple, matrix.tolist())))

    @property
    def maximum(self) -> float:
        return float(max(map(max, self.matrix)))

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        answers = self.predictions(logits)
        by_answer = self._costs_by_answer(targets, logits.shape[1])
        costs = jnp.take_along_axis(by_answer, answers[:, None], axis=1)[:, 0]
        # An answer that would be a mistake even if it were the label is a tie.
        is_tie = mistakes(logits, answers)
        return jnp.where(is_tie, jnp.inf, costs)

    def lower_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """A tie costs what the cheapest of the tied classes does."""
        table = -float32_above(-self._table(logits.shape[1]))
        by_answer = jnp.asarray(table)[jnp.maximum(targets, -1)]
        return jnp.min(by_answer, axis=1, where=top_classes(logits), initial=jnp.inf)

    def _costs_by_answer(self, targets: jax.Array, outputs: int) -> jax.Array:
        """What each answer would cost, for each example. A negative target takes the table's last row."""
        return jnp.asarray(float32_above(self._table(outputs)))[jnp.maximum(targets, -1)]

    def _table(self, outputs: int) -> NDArray[np.float64]:
        """The costs for the model's classes, and a last row for any other class. Gaps hold the maximum."""
        classes = max(2, outputs)
        given = np.array(self.matrix)[:classes, :classes]
        table = np.full((classes + 1, classes), self.maximum)
        table[: given.shape[0], : given.shape[1]] = given
        return table

    # Training

    def smoothed_losses(self, outputs: Outputs, targets: jax.Array, temper: jax.Array | None) -> jax.Array:
        """The expected cost. Early on it is mixed with a tempered error, which cannot abandon a class."""
        mean = outputs.mean
        costs = self._costs_by_answer(targets, mean.shape[1])
        deviation = smoothing_deviation(outputs)
        if mean.shape[1] == 1:
            chances = ndtr(standardised(jnp.hstack([-mean, mean]), deviation))
        else:
            # The chances of the top logit under Gumbel noise of the same variance.
            width = jnp.mean(deviation, axis=1, keepdims=True) * (math.sqrt(6) / math.pi)
            chances = jax.nn.softmax(mean / (width + 1e-12))
        expected = jnp.sum(chances * costs, axis=1)
        if temper is None:
            return expected
        early = _regret(costs) * smoothed_error(outputs, costs.argmin(axis=1), temper)
        return temper * expected + (1 - temper) * early

    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        """The cross-entropy of the cheapest answer, weighted by what missing it costs."""
        costs = self._costs_by_answer(targets, logits.shape[1])
        spreads = np.ptp(self._table(logits.shape[1])[:-1], axis=1)
        typical_spread = float(spreads.mean()) or 1.0
        weights = _regret(costs) / typical_spread
        return weights * super().fitting_losses(logits, costs.argmin(axis=1), scale)

    # Describing

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "maximum": self.maximum, "matrix": list(map(list, self.matrix))}

    def phrase(self, bound: str, unit: Unit) -> str:
        return f"has a mean cost of at most {bound} on {population(unit)}"

    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        table = self._table(outputs)
        rows = np.where(targets < 0, len(table) - 1, targets)
        weight_by_row = np.bincount(rows, weights, minlength=len(table))
        return float(np.min(weight_by_row @ table))


def _regret(costs: jax.Array) -> jax.Array:
    """How much more than the cheapest answer the others cost, on average."""
    return jnp.sum(costs - costs.min(axis=1, keepdims=True), axis=1) / (costs.shape[1] - 1)
