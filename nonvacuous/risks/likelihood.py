"""The log-loss of a classifier, or of a model of sequences, with its prediction smoothed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.core.errors import InputError, check_count, check_probability
from nonvacuous.inputs.examples import PADDING, Data, checked_labels, checked_tokens, class_indices
from nonvacuous.inputs.groups import Unit
from nonvacuous.risks.risk import Risk, Shape, Targets, population
from nonvacuous.risks.smoothing import Outputs

DEFAULT_SMOOTHING = 0.1
# Float32's error in a log-probability is below this, times its size plus the root of the number of classes.
_ROUNDING = 2.0**-21


@dataclass(frozen=True)
class LogLoss(Risk):
    """−ln((1 − α)·p + α/V), for the probability p of the label among V classes, and the `smoothing` α.

    A sequence loses the mean over its tokens. An example of a class is treated as a sequence of one token.
    """

    smoothing: float = DEFAULT_SMOOTHING
    outputs: Shape = ()

    name = "log-loss"
    noun = "Log-loss"
    reads_sequences = True
    suits_bernstein = True

    def __post_init__(self) -> None:
        check_probability("smoothing", self.smoothing)
        for size in self.outputs:
            check_count("The size of the outputs", size)
        object.__setattr__(self, "smoothing", float(self.smoothing))
        object.__setattr__(self, "outputs", tuple(self.outputs))

    def sized(self, shape: Shape) -> LogLoss:
        return replace(self, outputs=shape)

    @property
    def shape(self) -> Shape:
        return self.outputs

    @property
    def classifies(self) -> bool:
        return len(self.outputs) < 2

    @property
    def classes(self) -> int:
        """V. One output stands for two classes."""
        if not self.outputs:
            raise InputError("The largest log-loss depends on the number of classes, which is not known yet.")
        return max(2, self.outputs[-1])

    @property
    def maximum(self) -> float:
        return log_above(self.classes / self.smoothing)

    def targets(self, data: Data, rows: int, outputs: int) -> NDArray[np.int32]:
        if self.classifies:
            return checked_labels(data, rows, outputs)
        return checked_tokens(data[1], rows, self.outputs[0], self.classes)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        uniform = -math.log(self.classes)
        return self.mixed_losses(self.log_probabilities(logits, targets), uniform, targets)

    def log_probabilities(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Each label's ln p, in the shape (examples, tokens). A class that has no output gets −∞."""
        logits = self._by_token(logits)
        labels = labels.reshape(len(labels), -1)
        below_top = logits - jax.lax.stop_gradient(logits.max(axis=2, keepdims=True))
        of_label = jnp.take_along_axis(below_top, jnp.maximum(labels, 0)[..., None], axis=2)[..., 0]
        return jnp.where(labels < 0, -jnp.inf, of_label - jnp.log(jnp.exp(below_top).sum(axis=2)))

    def mixed_losses(self, own: jax.Array, other: Any, labels: jax.Array, baseline: Any = 0) -> jax.Array:
        """The log-loss of the mixture of two predictions, less that of a `baseline`, rounded up.

        All three are given by their log-probabilities of the labels.
        """
        is_read = labels.reshape(len(labels), -1) != PADDING
        own = jnp.where(is_read, own, 0)
        mixed = jnp.logaddexp(math.log1p(-self.smoothing) + own, math.log(self.smoothing) + other)
        rounding = _ROUNDING * (math.sqrt(self.classes) + jnp.abs(mixed) + jnp.abs(baseline))
        return jnp.mean(baseline - mixed + jax.lax.stop_gradient(rounding), axis=1, where=is_read)

    def predictions(self, logits: jax.Array) -> jax.Array:
        return self.mixture(logits, jnp.zeros_like(logits))

    def mixture(self, logits: jax.Array, other_logits: jax.Array) -> jax.Array:
        """The probabilities of the mixture of two predictions. The last axis is over the classes."""
        own = jax.nn.softmax(self._by_token(logits))
        other = jax.nn.softmax(self._by_token(other_logits))
        mixed = (1 - self.smoothing) * own + self.smoothing * other
        return mixed[:, 0] if self.classifies else mixed

    def _by_token(self, logits: jax.Array) -> jax.Array:
        """The logits in the shape (examples, tokens, classes)."""
        logits = logits.reshape(len(logits), -1, self.outputs[-1])
        return jnp.concatenate([jnp.zeros_like(logits), logits], axis=2) if self.outputs[-1] == 1 else logits

    # Training

    def batch_targets(self, labels: jax.Array, rows: int, outputs: int) -> jax.Array:
        if self.classifies:
            return class_indices(labels, rows, outputs)
        labels = jnp.asarray(labels, jnp.int32)
        if labels.shape != (rows, self.outputs[0]):
            raise InputError(f"The batch's labels have shape {labels.shape}, not {(rows, self.outputs[0])}.")
        return labels

    def smoothed_losses(self, outputs: Outputs, targets: jax.Array, temper: jax.Array | None) -> jax.Array:
        """The loss itself. It is flat for a confident mistake, so at first it is mixed with the plain one."""
        losses = self.losses(outputs.logits, targets)
        if temper is None:
            return losses
        return temper * losses + (1 - temper) * self.fitting_losses(outputs.logits, targets, 1)

    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        """The log-loss without smoothing."""
        return self.plain_losses(self.log_probabilities(logits, targets), targets)

    def plain_losses(self, log_probabilities: Any, labels: Any) -> jax.Array:
        """The mean of −ln p over each example's known labels."""
        is_known = labels.reshape(len(labels), -1) >= 0
        total = jnp.sum(jnp.where(is_known, -log_probabilities, 0), axis=1)
        return total / jnp.maximum(is_known.sum(axis=1), 1)

    # Describing

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"outputs": list(self.outputs)}

    @property
    def unit(self) -> str:
        return "nats" if self.classifies else "nats a token"

    def population(self, unit: Unit) -> str:
        if self.classifies:
            return population(unit)
        which = "a new document" if unit == "example" else "a random document of a new group"
        return f"{which} (up to {self.outputs[0]:,} tokens)"

    def phrase(self, bound: str, unit: Unit) -> str:
        mixed = f"once mixed with {100 * self.smoothing:g}% of the uniform distribution"
        return f"has, {mixed}, an expected log-loss of at most {bound} {self.unit} on {self.population(unit)}"

    def frequencies(self, labels: Targets, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each class's share of the weights. An example's weight is divided among its tokens."""
        labels = labels.reshape(len(labels), -1)
        is_known = labels >= 0
        by_token = is_known * (weights / np.maximum(is_known.sum(axis=1), 1))[:, None]
        totals = np.bincount(labels[is_known], by_token[is_known], minlength=self.classes)
        return np.asarray(totals / max(totals.sum(), 1e-300))

    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        """The entropy of the labels, which no constant answer can beat."""
        frequencies = self.frequencies(targets, weights)
        return float(-xlogy(frequencies, frequencies).sum() * weights.sum())

    def guessing(self, loss: float, unit: Unit) -> str:
        answer = "classes' base rates" if self.classifies else "tokens' frequencies (the unigram model)"
        return f"Always answering the {answer} scores {self.shown(loss)} on the bound's {unit}s."


def log_above(value: float) -> float:
    """The logarithm, rounded up to nine decimals so that every machine stores the same."""
    return float(rounded_up(math.log(value) + 1e-12, 9))
