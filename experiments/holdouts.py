"""A holdout with a fair split, which is chosen before any of the rows that it is tested on is read.

More training rows lower the error, and more test rows the slack. Two pilot networks show how fast the error
falls. They read only the first 40% of the rows in a random order, which every split gives to training.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

import nonvacuous as nv
from nonvacuous import deterministic, risks

METHOD = (
    "Its share of the examples for training is chosen beforehand, from 40% to 95%, by two pilot networks "
    "that read only the first 40%."
)
PILOT_SHARES = (0.1, 0.3)
_SHARES = np.arange(8, 20) / 20
# The pilots are judged on the rows between these two shares.
_JUDGED = (PILOT_SHARES[1], float(_SHARES[0]))
# No error is expected to fall faster than with this power of the number of rows.
_STEEPEST = 0.5
_DELTA = 0.035
_ERROR = risks.error()

Rows = NDArray[np.int64]


def fair_holdout(
    model: Any,
    data: Any,
    train: Callable[[Rows], nv.Prior],
    *,
    risk: risks.Risk = _ERROR,
    groups: Any = None,
    inequality: str | None = None,
) -> nv.Run:
    """Train on a fair share of the examples, and certify on the rest. The run's notes hold the "share".

    Args:
        model: What is certified.
        data: All the features and labels.
        train: Trains on these rows, and gives the network as a declared prior.
        risk: What is bounded.
        groups: Each row's group, if whole groups are to be split.
        inequality: That of `deterministic.holdout`.
    """
    x, y = data
    units = np.arange(len(y)) if groups is None else np.unique(groups, return_inverse=True)[1]
    n = int(units.max()) + 1
    places = np.argsort(np.random.default_rng(0).permutation(n))[units] / n

    def between(start: float, end: float) -> Rows:
        return np.flatnonzero((start <= places) & (places < end))

    def groups_of(rows: Rows) -> Any:
        return None if groups is None else units[rows]

    pilots = [train(between(0, share)) for share in PILOT_SHARES]
    rows = between(*_JUDGED)
    losses = [
        nv.error_rate(model, each.mean, (x[rows], y[rows]), risk=risk, groups=groups_of(rows))
        for each in pilots
    ]
    share = best_share([loss / risk.maximum for loss in losses], n, pilots[0].candidates)

    rows = between(share, 1)
    run = deterministic.holdout(
        model,
        train(between(0, share)),
        (x[rows], y[rows]),
        risk=risk,
        groups=groups_of(rows),
        inequality=inequality,
    )
    return replace(run, notes={"share": share})


def learnt_holdout(
    model: Any, data: Any, key: jax.Array, learn: Callable[[float], nv.Prior], min_share: float = 0
) -> nv.Run:
    """The same for a network from `Prior.learn`, whose splits under one key lie inside one another.

    Args:
        model: What is certified.
        data: All the features and labels.
        key: The one that `learn` gives to `Prior.learn`.
        learn: Learns a prior from this share of the rows.
        min_share: The share that the model was tuned on, whose rows must not be tested on.
    """
    x, y = data
    pilots = [learn(share) for share in PILOT_SHARES]
    rows = judged_rows(key, len(y))
    losses = [nv.error_rate(model, each.mean, (x[rows], y[rows])) for each in pilots]
    share = max(best_share(losses, len(y), pilots[0].candidates), min_share)
    return replace(deterministic.holdout(model, learn(share), data), notes={"share": share})


def judged_rows(key: jax.Array, n: int) -> Rows:
    """The rows to judge the pilots on, if the library splits n rows by this key."""
    # The split does not depend on what the rows hold.
    blank = (np.zeros((n, 1)), np.arange(n) % 2)

    def left_by(share: float) -> Rows:
        untrained = nv.Prior.learn(nv.MLP(()), blank, key=key, share=share, steps=0, decay=1)
        return untrained.bound_rows(blank)

    start, end = _JUDGED
    return np.setdiff1d(left_by(start), left_by(end))


def best_share(pilot_losses: list[float], n: int, candidates: int = 1) -> float:
    """The share with the least bound, if the loss goes on falling with the power that the pilots show."""
    smaller, larger = PILOT_SHARES
    tested = (_JUDGED[1] - _JUDGED[0]) * n
    # Laplace's rule keeps a lucky pilot's loss above 0.
    first, second = ((loss * tested + 1) / (tested + 2) for loss in pilot_losses)
    power = np.clip(math.log(first / second) / math.log(larger / smaller), 0, _STEEPEST)
    losses = second * (_SHARES / larger) ** -power
    bounds = nv.kl_inverse(losses, math.log(candidates / _DELTA) / ((1 - _SHARES) * n))
    return float(_SHARES[np.argmin(bounds)])
