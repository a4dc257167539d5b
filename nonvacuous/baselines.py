"""What a certificate is compared with, on the bound's rows. No bound rests on these figures."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from nonvacuous.proof.counts import Sample
    from nonvacuous.proof.kind import Evaluation

# Below this, float64 holds every whole number.
_MAX_EXACT = 2**53


class Baselines(NamedTuple):
    """The losses of other predictors than the certified one.

    Attributes:
        guessing_errors: The total loss of the best constant answer.
        reference_loss: The mean loss of an excess's reference.
        holdout_errors: The total loss of a learnt prior's own network.
        holdout_by_class: That network's errors on each class.
    """

    guessing_errors: float
    reference_loss: float | None
    holdout_errors: float | None
    holdout_by_class: dict[int, float]


def baselines_on(on: Evaluation) -> Baselines:
    """Measure them."""
    sample = on.sample
    holdout_errors = None
    holdout_by_class = {}
    if on.prior.split is not None:
        holdout = on.measured(on.prior.mean)
        holdout_errors = holdout.rate * on.setting.n if sample.risk.by_class else holdout.errors
        holdout_by_class = {each.label: each.errors for each in holdout.classes}
    guessing_errors = _constant_loss(sample, on.network.outputs)
    return Baselines(guessing_errors, _reference_loss(sample), holdout_errors, holdout_by_class)


def _constant_loss(sample: Sample, outputs: int) -> float:
    risk = sample.risk
    total = risk.constant_loss(sample.for_the_loss.y[sample.counted], sample.weights(), outputs)
    total = min(max(total, sample.n * risk.minimum), sample.n * risk.maximum)
    return int(total) if total.is_integer() and abs(total) < _MAX_EXACT else total


def _reference_loss(sample: Sample) -> float | None:
    losses = sample.risk.reference_losses(sample.for_the_loss.y[sample.counted])
    return None if losses is None else float(sample.weights() @ np.asarray(losses)) / sample.n
