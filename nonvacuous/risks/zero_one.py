"""The default risk: the 0-1 error of a classifier."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.inputs.examples import Data, checked_labels, class_indices
from nonvacuous.inputs.groups import Unit
from nonvacuous.risks.risk import Risk, Targets, population
from nonvacuous.risks.smoothing import Outputs, cross_entropy, on_known_classes, smoothed_error


def mistakes(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Where the logits (…, outputs) miss the class indices. A tie misses, as does a logit that is not finite.

    One output stands for class 1 if it is positive, and for class 0 if it is negative.
    """
    if logits.shape[-1] == 1:
        is_right = ((labels == 1) & (logits[..., 0] > 0)) | ((labels == 0) & (logits[..., 0] < 0))
    else:
        is_label = labels[..., None] == jnp.arange(logits.shape[-1])
        of_label = jnp.max(jnp.where(is_label, logits, -jnp.inf), axis=-1)
        of_best_other = jnp.max(jnp.where(is_label, -jnp.inf, logits), axis=-1)
        is_right = of_label > of_best_other
    return ~(is_right & jnp.isfinite(logits).all(axis=-1))


def top_classes(logits: jax.Array) -> jax.Array:
    """For logits (examples, outputs), which classes have the top logit. One output of 0 ties both classes."""
    if logits.shape[1] == 1:
        return jnp.hstack([logits <= 0, logits >= 0])
    return logits == logits.max(axis=1, keepdims=True)


class ClassRisk(Risk):
    """A risk of a classifier, whose answer is the class with the top logit, or for one output its sign's."""

    classifies = True

    def targets(self, data: Data, rows: int, outputs: int) -> NDArray[np.int32]:
        return checked_labels(data, rows, outputs)

    def predictions(self, logits: jax.Array) -> jax.Array:
        classes = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(axis=1)
        return jnp.asarray(classes, jnp.int32)

    # Training

    def batch_targets(self, labels: jax.Array, rows: int, outputs: int) -> jax.Array:
        return class_indices(labels, rows, outputs)

    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        return jnp.where(targets < 0, 0, cross_entropy(logits, jnp.maximum(targets, 0)))


class ZeroOneError(ClassRisk):
    """The share of the examples that are put into the wrong class."""

    name = "error"
    maximum = 1.0
    noun = "Error"
    measure = "an error"
    zero_one = True

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return mistakes(logits, targets)

    def lower_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """A tie is right if the label is among the tied classes."""
        is_top = top_classes(logits)
        is_label = targets[:, None] == jnp.arange(is_top.shape[1])
        return 1 - jnp.any(is_top & is_label, axis=1).astype(jnp.float32)

    # Training and describing

    def smoothed_values(
        self, function: Callable[..., jax.Array], losses: jax.Array, targets: Any
    ) -> jax.Array:
        """The function's expectation, where `losses` are the chances of a mistake."""
        if_right = function(jnp.zeros_like(losses))
        if_wrong = function(jnp.ones_like(losses))
        return if_right + losses * (if_wrong - if_right)

    def smoothed_losses(self, outputs: Outputs, targets: jax.Array, temper: jax.Array | None) -> jax.Array:
        return on_known_classes(lambda labels: smoothed_error(outputs, labels, temper), targets)

    def shown(self, value: float, *, upper: bool = False) -> str:
        share: Any = min(rounded_up(value, 4), 1) if upper else value
        return f"{share:.2%}"

    def phrase(self, bound: str, unit: Unit) -> str:
        return error_phrase(bound, unit)

    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        is_known = targets >= 0
        by_class = np.bincount(targets[is_known], weights[is_known], minlength=1)
        return float(weights.sum() - by_class.max())

    def guessing(self, loss: float, unit: Unit) -> str:
        where = "the bound's examples" if unit == "example" else "a group's rows, on average"
        return f"Always guessing the commonest class errs on {loss:.2%} of {where}."


ERROR: Risk = ZeroOneError()


def error_phrase(bound: str, unit: Unit, which: str = "") -> str:
    """Say that a classifier's error is at most `bound`. `which` narrows the examples."""
    if unit == "example":
        return f"errs on at most {bound} of {population(unit, which)}"
    return f"has an error of at most {bound} on {population(unit, which)}"
