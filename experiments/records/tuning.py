"""A learnt prior. Its variance and Catoni's β are fixed without the bound's examples, so both are free."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

import nonvacuous as nv
from experiments import holdouts
from experiments.records.tasks import Data
from nonvacuous.progress import Progress
from nonvacuous.variants import Distortion

# Tuning is free only on the prior's rows, so every seed keeps the split that it was done on.
_SPLIT_SEED = 0
_PRIOR_SHARE = 0.5
_LOG_VARIANCES = (-18, -16, -14, -12, -10)
_DRAWS = 4
# The pilot network learns from this share of the prior's rows, for a sixth of the steps.
_PILOT_SHARE = 0.8
_PILOT_SHORTER_BY = 6
# The prior's noise may add this part of the sampling error.
_MAX_NOISE = 0.1


class Tuned(NamedTuple):
    log_variance: float
    beta: float


def tuned(
    model: nn.Module, data: Data, steps: int, nats: float, progress: Progress, validation: Data | None
) -> Tuned:
    """The widest variance whose noise is harmless to a pilot network, and the best β at its error.

    Args:
        model: The network whose prior is learnt.
        data: All the examples. Only the prior's rows are looked at.
        steps: The length of the real prior's training.
        nats: The selection cost plus ln(1/δ).
        progress: Called as the pilot network trains.
        validation: Examples outside `data` to judge by, or None for an inner split of the prior's rows.
    """
    key = jax.random.key(_SPLIT_SEED)
    bound_rows = nv.Prior.learn(model, data, key=key, share=_PRIOR_SHARE, steps=0, decay=1).bound_rows(data)
    n = len(bound_rows)
    own = data.take(np.setdiff1d(np.arange(len(data.y)), bound_rows))
    pilot = nv.Prior.learn(
        model,
        own,
        key=key,
        steps=steps // _PILOT_SHORTER_BY,
        share=_PILOT_SHARE,
        augment=Distortion(),
        progress=progress,
    )
    if validation is None:
        validation = own.take(pilot.bound_rows(own))

    error = nv.error_rate(model, pilot.mean, validation)
    variance_of_a_loss = max(error, 1 / n) * (1 - error)
    max_error = error + _MAX_NOISE * math.sqrt(variance_of_a_loss / n)
    widest = _LOG_VARIANCES[0]
    for log_variance in _LOG_VARIANCES:
        if _noisy_error(model, pilot.mean, log_variance, validation) > max_error:
            break
        widest = log_variance
    beta = math.sqrt(2 * nats / (n * variance_of_a_loss))
    return Tuned(widest, float(f"{beta:.3g}"))


def _noisy_error(model: nn.Module, weights: Any, log_variance: float, data: Data) -> float:
    rng = np.random.default_rng(0)

    def noisy(leaf: Any) -> Any:
        return leaf + rng.normal(0, math.exp(log_variance / 2), leaf.shape).astype(np.float32)

    return float(np.mean([nv.error_rate(model, jax.tree.map(noisy, weights), data) for _ in range(_DRAWS)]))


def learnt_prior(
    model: nn.Module,
    data: Data,
    start: nv.Prior,
    steps: int,
    log_variance: float,
    progress: Progress,
    checkpoint: Path | None,
) -> nv.Prior:
    """A prior that is trained from `start` on half of the rows, with distortions. It has one variance."""
    return nv.Prior.learn(
        model,
        data,
        key=jax.random.key(_SPLIT_SEED),
        share=_PRIOR_SHARE,
        start=start,
        steps=steps,
        augment=Distortion(),
        grid=nv.VarianceGrid(top=log_variance + 1, step=1, size=1),
        checkpoint=checkpoint,
        progress=progress,
    )


def learnt_holdout(model: nn.Module, data: Data, start: nv.Prior, steps: int, progress: Progress) -> nv.Run:
    """A holdout whose network is trained as the learnt prior is, but on a fair share of the rows."""
    key = jax.random.key(_SPLIT_SEED)

    def learn(share: float) -> nv.Prior:
        return nv.Prior.learn(
            model,
            data,
            key=key,
            share=share,
            start=start,
            steps=steps // _PILOT_SHORTER_BY if share in holdouts.PILOT_SHARES else steps,
            augment=Distortion(),
            progress=progress,
        )

    return holdouts.learnt_holdout(model, data, key, learn, min_share=_PRIOR_SHARE)
