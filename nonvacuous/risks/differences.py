"""The excess of a model's loss over a fixed reference's. A bound below 0 proves that the model is better.

The reference runs once on each example, and its score there goes with the label as a `Paired` target.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, checked_amount, first_line
from nonvacuous.inputs.examples import Data, Examples, Rows
from nonvacuous.inputs.features import Batch
from nonvacuous.inputs.frames import ColumnNames
from nonvacuous.inputs.groups import Groups, Unit
from nonvacuous.risks.likelihood import LogLoss, log_above
from nonvacuous.risks.reference import Paired, Reference, as_one_logit
from nonvacuous.risks.risk import Risk, Shape, Targets, population
from nonvacuous.risks.smoothing import Outputs

_MAX_NAME = 100


@dataclass(frozen=True)
class Excess(Risk):
    """ℓ(model) − γ·ℓ(reference), for the loss ℓ of `risk` and the `weight` γ."""

    risk: Risk
    reference_name: str
    weight: float = 1.0
    # A risk that was read from a run folder has none.
    reference: Reference | None = field(default=None, repr=False)
    outputs: Shape = field(default=(), repr=False, compare=False)
    reference_sha256: str | None = None

    name = "excess"
    own = True
    suits_bernstein = True
    # Whether the certified predictor is the model's mixture with the reference.
    mixes: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if isinstance(self.risk, Excess) or self.risk.trained != self.risk or self.risk.by_class:
            raise InputError(
                f"There is no excess of the risk {self.risk.name!r}. For one class's error, select that "
                "class's rows and take the excess of risks.error()."
            )
        name = self.reference_name
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MAX_NAME):
            raise InputError(f"The reference needs a short name on one line, unlike {name!r}.")
        object.__setattr__(self, "weight", checked_amount("weight", self.weight))
        if self.weight > 1:
            raise InputError(f"weight must be at most 1, not {self.weight}.")

    @property
    def minimum(self) -> float:
        return self.risk.minimum - self.weight * self.risk.maximum

    @property
    def maximum(self) -> float:
        return self.risk.maximum - self.weight * self.risk.minimum

    @property
    def classifies(self) -> bool:
        return self.risk.classifies

    @property
    def reads_sequences(self) -> bool:
        return self.risk.reads_sequences

    @property
    def shape(self) -> Shape:
        return self.outputs or self.risk.shape

    def sized(self, shape: Shape) -> Risk:
        return replace(self, risk=self.risk.sized(shape), outputs=shape)

    def like(self, stored: Risk) -> Risk:
        if not isinstance(stored, Excess):
            return self
        named = replace(self, reference_name=stored.reference_name, reference_sha256=stored.reference_sha256)
        return named.sized(stored.shape)

    def check_outputs(self, outputs: int) -> None:
        self.risk.check_outputs(outputs)

    def targets(self, data: Data, rows: int, outputs: int) -> Targets:
        return self.risk.targets(data, rows, outputs)

    def check_reference(self, examples: Examples, groups: Groups, rows: Rows, columns: ColumnNames) -> None:
        self._given_reference().check_fits(examples, groups, rows, columns)

    def loss_targets(self, examples: Examples) -> Paired:
        return Paired(examples.y, self._given_reference().scores(self, examples))

    def reference_scores(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """What the loss needs of the reference's outputs: its own loss, rounded down."""
        return self.risk.lower_losses(outputs, labels)

    def losses(self, logits: jax.Array, targets: Any) -> Any:
        is_exact = self.risk.zero_one and (self.weight * 2**20).is_integer()
        rounding = 0 if is_exact else 2**-22 * max(-self.minimum, self.maximum)
        return self.risk.clipped(logits, targets.labels) - self.weight * targets.reference + rounding

    def predictions(self, logits: jax.Array) -> jax.Array:
        return self.risk.predictions(logits)

    def _given_reference(self) -> Reference:
        if self.reference is None:
            raise InputError("A run folder does not hold the reference of an excess. Pass the risk as risk=.")
        return self.reference

    # Training

    @property
    def alone(self) -> Risk:
        return self.risk

    def batch_targets(self, labels: Any, rows: int, outputs: int) -> jax.Array:
        return self.risk.batch_targets(labels, rows, outputs)

    def batch_loss_targets(self, x: Batch, labels: Any, rows: int, outputs: int) -> Paired:
        if isinstance(labels, Paired):
            return labels
        labels = self.batch_targets(labels, rows, outputs)
        return Paired(labels, self.reference_scores(self._traced_reference(x, rows), labels))

    def _traced_reference(self, x: Batch, rows: int) -> jax.Array:
        reference = self._given_reference()
        try:
            outputs = jnp.asarray(reference(x), jnp.float32)
            return jnp.reshape(as_one_logit(outputs, self.shape), (rows, math.prod(self.shape)))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                "Here the reference runs on each batch, so it must be written in jax.numpy and have the "
                f"model's outputs. fit and certify take any. {first_line(error)}"
            ) from error

    def smoothed_losses(self, outputs: Outputs, targets: Any, temper: jax.Array | None) -> Any:
        return self.risk.smoothed_losses(outputs, targets.labels, temper) - self.weight * targets.reference

    def smoothed_values(
        self, function: Callable[..., jax.Array], losses: jax.Array, targets: Any
    ) -> jax.Array:
        taken_off = self.weight * targets.reference
        return self.risk.smoothed_values(
            lambda own: function(own - taken_off), losses + taken_off, targets.labels
        )

    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        return self.risk.fitting_losses(logits, targets, scale)

    # Describing

    @property
    def noun(self) -> str:
        return f"Excess {self.risk.noun.lower()}"

    def describe(self) -> dict[str, Any]:
        settings = {"of": self.risk.describe(), "reference": self.reference_name, "weight": self.weight}
        if self.reference_sha256 is not None:
            settings["sha256"] = self.reference_sha256
        return {"name": self.name, "maximum": self.maximum, "minimum": self.minimum, **settings}

    @property
    def assumptions(self) -> list[str]:
        fixed = f"The model is compared with {self.reference_name}, which does not depend on these examples."
        return [fixed, *self.risk.assumptions]

    def shown(self, value: float, *, upper: bool = False) -> str:
        return self.risk.shown(value, upper=upper)

    def phrase(self, bound: str, unit: Unit) -> str:
        return f"has {self.risk.measure} {self._compared(bound)} on {population(unit)}"

    def _compared(self, bound: str, amount: str = "") -> str:
        """Say how far the loss is from the reference's, if the excess is at most `bound`."""
        size = bound.removeprefix("-").replace("%", " percentage points")
        theirs = (
            f"{self.reference_name}'s"
            if self.weight == 1
            else f"{self.weight:g} times {self.reference_name}'s"
        )
        if bound.startswith("-"):
            return f"at least {size}{amount} below {theirs}"
        return f"at most {size}{amount} above {theirs}"

    def reference_losses(self, targets: Paired) -> Any:
        return targets.reference

    def constant_loss(self, targets: Any, weights: NDArray[np.float64], outputs: int) -> float:
        constant = self.risk.constant_loss(targets.labels, weights, outputs)
        return constant - self.weight * float(weights @ targets.reference)

    def guessing(self, loss: float, unit: Unit) -> str:
        return f"The best constant answer has an excess of {self.shown(loss)} on the bound's {unit}s."


@dataclass(frozen=True)
class LogLossExcess(Excess):
    """The mean over the tokens of ln(p₀/p), for the reference's p₀ and the mixture p = (1 − α)·model + α·p₀.

    It is at most ln(1/α), whatever the vocabulary.
    """

    risk: LogLoss

    mixes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight != 1:
            raise InputError("An excess of the log-loss takes no weight.")

    @property
    def minimum(self) -> float:
        # The reference's loss has no limit. A larger gain on one example counts as only this one.
        return -self.risk.maximum

    @property
    def maximum(self) -> float:
        return log_above(1 / self.risk.smoothing)

    def reference_scores(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """The reference's log-probability of each token; 0 for padding and for a class without an output."""
        log_probabilities = self.risk.log_probabilities(outputs, labels)
        return jnp.where(labels.reshape(len(labels), -1) < 0, 0, log_probabilities)

    def losses(self, logits: jax.Array, targets: Any) -> jax.Array:
        return self.of_log_probabilities(self.risk.log_probabilities(logits, targets.labels), targets)

    def of_log_probabilities(self, own: jax.Array, targets: Paired) -> jax.Array:
        """The loss, from the model's log-probability of each label."""
        return self.risk.mixed_losses(own, targets.reference, targets.labels, baseline=targets.reference)

    def answers(self, logits: jax.Array, x: Batch) -> jax.Array:
        return self.risk.mixture(logits, self._traced_reference(x, len(logits)))

    # Training

    def smoothed_losses(self, outputs: Outputs, targets: Any, temper: jax.Array | None) -> jax.Array:
        """The loss itself. It is flat far below the reference, so at first it is mixed with the plain one."""
        own = self.risk.log_probabilities(outputs.logits, targets.labels)
        losses = self.of_log_probabilities(own, targets)
        if temper is None:
            return losses
        return temper * losses + (1 - temper) * self.risk.plain_losses(
            own - targets.reference, targets.labels
        )

    def smoothed_values(
        self, function: Callable[..., jax.Array], losses: jax.Array, targets: Any
    ) -> jax.Array:
        return Risk.smoothed_values(self, function, losses, targets)

    # Describing

    def phrase(self, bound: str, unit: Unit) -> str:
        mixed = f"once mixed with {100 * self.risk.smoothing:g}% of {self.reference_name}"
        compared = self._compared(bound, f" {self.risk.unit}")
        return f"has, {mixed}, an expected log-loss {compared} on {self.risk.population(unit)}"

    def reference_losses(self, targets: Paired) -> Any:
        return self.risk.plain_losses(targets.reference, targets.labels)

    def constant_loss(self, targets: Any, weights: NDArray[np.float64], outputs: int) -> float:
        """That of the labels' frequencies, mixed with the reference as the model is."""
        labels = targets.labels.reshape(len(targets), -1)
        frequencies = np.maximum(self.risk.frequencies(labels, weights), 1e-30)
        own = np.log(frequencies[np.maximum(labels, 0)]).astype(np.float32)
        return float(weights @ np.asarray(self.of_log_probabilities(jnp.asarray(own), targets)))

    def guessing(self, loss: float, unit: Unit) -> str:
        answer = (
            "The classes' base rates" if self.classifies else "The tokens' frequencies (the unigram model)"
        )
        return f"{answer}, mixed alike, have an excess of {self.shown(loss)} on the bound's {unit}s."


def excess_of(
    risk: Risk, name: str, weight: float, reference: Reference | None, sha256: str | None
) -> Excess:
    """The excess in the form that the risk takes."""
    if isinstance(risk, LogLoss):
        return LogLossExcess(risk, name, weight, reference, reference_sha256=sha256)
    return Excess(risk, name, weight, reference, reference_sha256=sha256)
