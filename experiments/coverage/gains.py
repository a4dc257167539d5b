"""Gains over a reference, and Bernstein's inequality, on populations that can be summed over."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import expit, ndtri

import nonvacuous as nv
from experiments.coverage import problems
from experiments.coverage.problems import ABOVE, DELTA, FLIPPED, LINEAR, POINTS
from experiments.coverage.tally import Outcome
from nonvacuous import deterministic, risks

N = 512
GROUP = 4
_SMOOTHING = 0.2
_CAP = 1.5
_QUANTILES = ndtri((np.arange(2000)[:, None] + 0.5) / 2000)
_LINE = np.array([1, 1, 1, -1, -1, -1], np.float32)
# The reference overlooks two of the six pixels.
_FLAWED = _LINE * np.array([1, 1, 0, 1, 1, 0], np.float32)
_CHANCES = np.where(ABOVE, 1 - FLIPPED, FLIPPED)
_TARGETS = POINTS.reshape(len(POINTS), -1) @ _LINE
_NOISE = np.array([-0.2, 0, 0, 0.2, 3], np.float32)


def _reference(x: Any) -> Any:
    return x.reshape(len(x), -1) @ _FLAWED


_THEIRS = _reference(POINTS).astype(float)


class Case(NamedTuple):
    """A risk, and its true value for a predictor that has these equally likely outputs at each point."""

    risk: risks.Risk
    truth: Callable[[Any], float]


def _excess_error(outputs: Any) -> float:
    ours, theirs = (np.where(each > 0, 1 - _CHANCES, _CHANCES) for each in (outputs, _THEIRS))
    return float(np.mean(ours - theirs))


def _excess_log_loss(outputs: Any) -> float:
    total = 0
    for sign, chances in ((1, _CHANCES), (-1, 1 - _CHANCES)):
        ratios = expit(sign * outputs) / expit(sign * _THEIRS)
        total -= chances * np.log((1 - _SMOOTHING) * ratios + _SMOOTHING)
    return float(np.mean(total))


def _absolute(outputs: Any) -> float:
    return float(np.mean([np.minimum(abs(outputs - _TARGETS - noise), _CAP) for noise in _NOISE]))


_ERROR = Case(risks.excess(risks.error(), over=_reference), _excess_error)
_NO_GAIN = Case(_ERROR.risk, lambda outputs: 0.0)
_LOG_LOSS = Case(risks.excess(risks.log_loss(_SMOOTHING), over=_reference), _excess_log_loss)
_ABSOLUTE = Case(risks.absolute(_CAP), _absolute)


def outcomes(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    rows = rng.integers(len(POINTS), size=N)
    line = (POINTS[rows], ABOVE[rows] ^ (rng.uniform(size=N) < FLIPPED))
    values = (POINTS[rows], _TARGETS[rows] + rng.choice(_NOISE, N))
    coins = (POINTS[rows], rng.uniform(size=N) < 0.5)
    groups = np.arange(N) // GROUP
    copies = (coins[0][groups], coins[1][groups])
    for name, case, data, their_groups, kinds in (
        ("Excess error", _ERROR, line, None, ("stochastic", "single draw", "holdout")),
        ("Excess log-loss", _LOG_LOSS, line, None, ("stochastic", "single draw")),
        ("Absolute error", _ABSOLUTE, values, None, ("stochastic", "single draw")),
        ("No gain on coin tosses", _NO_GAIN, coins, None, ("stochastic", "single draw", "holdout")),
        ("No gain on groups of copies", _NO_GAIN, copies, groups, ("stochastic",)),
    ):
        posterior = _least_squares(data)
        for kind in kinds:
            run = _certified(kind, posterior, data, key, case.risk, their_groups)
            yield Outcome.of(f"{name} ({kind})", run.certificate, case.truth(_outputs(run)))


def _certified(
    kind: str, posterior: nv.Posterior, data: Any, key: jax.Array, risk: risks.Risk, groups: Any
) -> nv.Run:
    statement: dict[str, Any] = {
        "risk": risk,
        "groups": groups,
        "delta": DELTA,
        "inequality": "bernstein",
        "independent": True,
    }
    prior = posterior.prior
    if kind == "holdout":
        return deterministic.holdout(LINEAR, _true_line(), data, **statement)
    if kind == "single draw":
        return deterministic.single_draw(LINEAR, prior, posterior, data, key=key, draws=3, **statement)
    return nv.Run(
        nv.certify(
            LINEAR, prior, posterior, data, key=key, delta_monte_carlo=0.1, trials=16_384, **statement
        ),
        posterior,
    )


def _outputs(run: nv.Run) -> Any:
    if run.certificate.kind == "stochastic":
        mean, deviation = problems.output_moments(LINEAR, run.posterior, POINTS)
        return mean + deviation * _QUANTILES
    return np.asarray(problems.outputs_of(LINEAR, run.params, POINTS), float)


def _least_squares(data: Any) -> nv.Posterior:
    """A posterior around the least-squares fit to the targets, or to the labels as ±2."""
    x, y = data
    kernel = np.linalg.lstsq(x.reshape(len(x), -1), 4.0 * y - 2 if y.dtype == bool else y)[0]
    params, state = _objective().init(variance=0.02)
    location = jax.device_put(np.append(kernel, 0).astype(np.float32)[:, None])
    return _objective().posterior(params._replace(location=(location,)), state)


@functools.cache
def _objective() -> nv.Objective:
    return nv.objective(LINEAR, problems.initial_prior(LINEAR, POINTS.shape[1:]), (POINTS, ABOVE), basis=None)


@functools.cache
def _true_line() -> nv.Prior:
    return nv.Prior.declared(problems.linear_weights(_LINE))
