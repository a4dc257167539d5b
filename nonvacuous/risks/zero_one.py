"""The 0-1 error of a classifier, over all examples or by class, and its differentiable stand-ins."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import log_ndtr, ndtr
from numpy.typing import NDArray

from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.core.errors import InputError
from nonvacuous.inputs.examples import Data, checked_labels, class_indices
from nonvacuous.inputs.groups import Groups, Unit, shares
from nonvacuous.risks.risk import NODE_WEIGHTS, NODES, Outputs, Risk, Targets, population

# This many standard deviations from the boundary, float32 no longer tells Φ from 0 or 1.
_FAR = 30.0
_SMOOTHING = 0.1


class ClassRisk(Risk):
    """A risk of a classifier, whose answer is the class with the top logit, or for one output its sign's."""

    classifies = True

    def targets(self, data: Data, rows: int, outputs: int) -> NDArray[np.int32]:
        return checked_labels(data, rows, outputs)

    def predictions(self, logits: jax.Array) -> jax.Array:
        return jnp.asarray(logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(axis=1), jnp.int32)

    def batch_targets(self, labels: jax.Array, rows: int, outputs: int) -> jax.Array:
        return class_indices(labels, rows, outputs)

    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        return jnp.where(targets < 0, 0, cross_entropy(logits, jnp.maximum(targets, 0)))


class ZeroOneError(ClassRisk):
    """See `nonvacuous.risks.error`."""

    name, maximum, noun, zero_one = "error", 1.0, "Error", True

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return mistakes(logits, targets)

    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        known = targets >= 0
        return float(weights.sum() - np.bincount(targets[known], weights[known], 1).max())

    def smoothed_losses(self, outputs: Outputs, targets: jax.Array, temper: jax.Array | None) -> jax.Array:
        return on_known_classes(lambda labels: smoothed_error(outputs, labels, temper), targets)

    def shown(self, value: float, *, upper: bool = False) -> str:
        return f"{min(rounded_up(value, 4), 1) if upper else value:.2%}"

    def phrase(self, bound: str, unit: Unit) -> str:
        return _errs(bound, unit)

    def guessing(self, loss: float, unit: Unit) -> str:
        where = "the bound's examples" if unit == "example" else "a group's rows, on average"
        return f"Always guessing the commonest class errs on {loss:.2%} of {where}."


ERROR: Risk = ZeroOneError()


@dataclass(frozen=True)
class ClassError(ZeroOneError):
    """See `nonvacuous.risks.class_error`."""

    label: Any

    name = "class-error"

    def __post_init__(self) -> None:
        label = np.asarray(self.label)
        if not (label.shape == () and label.dtype.kind in "biuf" and -1 <= label < 2**31 and label % 1 == 0):
            raise InputError(f"The class must be given by its number, such as 1, not as {self.label!r}.")
        object.__setattr__(self, "label", int(label))

    def check_outputs(self, outputs: int) -> None:
        if not (-1 if outputs == 1 else 0) <= self.label < (classes := max(2, outputs)):
            raise InputError(f"There is no class {self.label}: the model has the classes 0 to {classes - 1}.")

    def counted(self, targets: Targets) -> NDArray[np.bool_]:
        return np.asarray(targets == max(self.label, 0))

    @property
    def trained(self) -> Risk:
        return BalancedError()

    def phrase(self, bound: str, unit: Unit) -> str:
        return _errs(bound, unit, f" of class {self.label}")

    def guessing(self, loss: float, unit: Unit) -> str:
        return (
            f"Always answering class {self.label} would score 0, so read it beside the other classes' errors."
        )


class BalancedError(ZeroOneError):
    """See `nonvacuous.risks.balanced_error`."""

    name, by_class = "balanced-error", True

    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        return float(weights.sum() * (1 - 1 / max(2, outputs)))

    def row_weights(self, targets: Targets, groups: Groups) -> NDArray[np.float32]:
        weights, classes = shares(groups, len(targets), targets), np.unique(targets, return_inverse=True)[1]
        weights = weights / np.bincount(classes, weights)[classes]
        return np.asarray(weights / weights.mean(), np.float32)

    def phrase(self, bound: str, unit: Unit) -> str:
        return (
            f"has a balanced error, the mean of its classes' errors, of at most {bound} on {population(unit)}"
        )

    def guessing(self, loss: float, unit: Unit) -> str:
        return f"Always guessing one class has a balanced error of {loss:.2%}."


def _errs(bound: str, unit: Unit, which: str = "") -> str:
    if unit == "example":
        return f"errs on at most {bound} of {population(unit, which)}"
    return f"has an error of at most {bound} on {population(unit, which)}"


def mistakes(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Where the logits (…, outputs) miss the class indices. Ties and logits that are not finite miss."""
    if logits.shape[-1] == 1:
        right = ((labels == 1) & (logits[..., 0] > 0)) | ((labels == 0) & (logits[..., 0] < 0))
    else:
        own = labels[..., None] == jnp.arange(logits.shape[-1])
        right = jnp.max(jnp.where(own, logits, -jnp.inf), -1) > jnp.max(jnp.where(own, -jnp.inf, logits), -1)
    return ~(right & jnp.isfinite(logits).all(axis=-1))


def on_known_classes(loss: Callable[[jax.Array], jax.Array], labels: jax.Array) -> jax.Array:
    """Apply a loss to the labels. A class that the model has no output for loses 1, whatever it predicts."""
    return jnp.where(labels < 0, 1, loss(jnp.maximum(labels, 0)))


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """−ln p(label), in nats. For one output this is the logistic loss, ln(1 + exp(−y·logit)) with y = ±1."""
    if logits.shape[-1] == 1:
        return jax.nn.softplus(-_signs(labels) * logits[:, 0])
    return jnp.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def cross_entropy_in_bits(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The cross-entropy divided by ln 2, which is never below the 0-1 error."""
    return cross_entropy(logits, labels) / math.log(2)


def smoothed_error(outputs: Outputs, labels: jax.Array, temper: jax.Array | None = None) -> jax.Array:
    """The probability of a mistake, with the last layer's noise integrated out.

    For one output N(μ, σ²) it is Φ(−yμ/σ). For k outputs it is 1 − p, where
    p = E_z Π_{j≠y} Φ((μ_y + σ_y·z − μ_j)/σ_j) comes from quadrature. Either can abandon whole classes early
    in training, so `temper` t gives (1 − pᵗ)/t instead, which tends to −ln p as t falls to 0.

    Where the last layer cannot be integrated out, a σ in proportion to the batch's margins smooths the
    sampled logits. Training would escape a fixed σ by inflating them, and its gradients would turn to noise.
    """
    mean = outputs.mean
    deviation = smoothing(mean) if outputs.deviation is None else outputs.deviation
    if mean.shape[-1] == 1:
        margin = standardised(_signs(labels) * mean[:, 0], deviation[:, 0])
        return jnp.asarray(ndtr(-margin)) if temper is None else _tempered(log_ndtr(margin), temper)
    own = jax.nn.one_hot(labels, mean.shape[-1], dtype=bool)
    own_mean, own_deviation = (jnp.sum(jnp.where(own, value, 0), -1) for value in (mean, deviation))
    own_logit = own_mean + own_deviation * NODES[:, None].astype(np.float32)
    beaten = log_ndtr(standardised(own_logit[..., None] - mean, deviation))
    log_weights = np.log(NODE_WEIGHTS / NODE_WEIGHTS.sum())[:, None].astype(np.float32)
    log_right = jax.nn.logsumexp(log_weights + jnp.sum(jnp.where(own, 0, beaten), -1), axis=0)
    return _tempered(log_right, 1.0 if temper is None else temper)


def smoothing(logits: jax.Array) -> jax.Array:
    """A standard deviation for logits that have none: a part of the batch's mean margin, and at least 1."""
    highest = jax.lax.top_k(logits, min(2, logits.shape[-1]))[0]
    margins = jnp.abs(highest[:, 0]) if logits.shape[-1] == 1 else highest[:, 0] - highest[:, 1]
    return jnp.broadcast_to(jnp.maximum(1, _SMOOTHING * jnp.mean(margins)), logits.shape)


def _tempered(log_right: jax.Array, temper: jax.Array | float) -> jax.Array:
    return -jnp.expm1(temper * log_right) / temper


def standardised(margin: jax.Array, deviation: jax.Array) -> jax.Array:
    """margin/σ. With next to no noise the outcome is certain, and a tie is a mistake."""
    noisy = deviation > 1e-15
    certain = jnp.where(margin > 0, _FAR, -_FAR)
    return jnp.where(noisy, jnp.clip(margin / jnp.where(noisy, deviation, 1), -_FAR, _FAR), certain)


def _signs(labels: jax.Array) -> jax.Array:
    return (2 * labels - 1).astype(jnp.float32)
