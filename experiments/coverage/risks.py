"""Other risks, and rows that come in groups, on populations that can be summed over."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

import nonvacuous as nv
from experiments.coverage import problems
from experiments.coverage.problems import ABOVE, DELTA, FLIPPED, LINEAR, POINTS, N
from experiments.coverage.tally import Outcome
from nonvacuous import deterministic, risks

# The examples of the rare class.
RARE = 12
GROUPS = 24
# The rows of a short group and of a long one, and the share of the groups that are long.
SHORT = 1
LONG = 7
_LONG_SHARE = 0.25

_QUANTILES = ndtri((np.arange(1000)[:, None] + 0.5) / 1000)
# Each point's chance of the label 1.
_CHANCES = np.where(ABOVE, 1 - FLIPPED, FLIPPED)
# Each point's target in a regression, to which one of these amounts of noise is added.
_TARGETS = POINTS[:, 0].sum(axis=1) / 2
_NOISE = np.array([-0.2, 0, 0, 0.2, 3])
# These labels and groups are the same in every run, so that the runs share compiled code.
_CLASSES = np.arange(N) < RARE
_PATIENTS = np.repeat(np.arange(32), [2, 14] * 16)

Outputs = NDArray[np.float64]
"""Equally likely outputs, in rows, at each of the points."""


class Case(NamedTuple):
    name: str
    risk: risks.Risk
    truth: Callable[[Outputs], float]


def _mean_loss(loss: Callable[[Outputs, int], Any], chances: Any, outputs: Outputs) -> float:
    return float(np.mean(chances * loss(outputs, 1) + (1 - chances) * loss(outputs, 0)))


def _wrong(outputs: Outputs, label: int) -> Any:
    return outputs * (2 * label - 1) <= 0


def _class_error(label: int, outputs: Outputs) -> float:
    return float(np.average(_wrong(outputs, label).mean(axis=0), weights=_CHANCES if label else 1 - _CHANCES))


def _balanced_error(outputs: Outputs) -> float:
    return (_class_error(0, outputs) + _class_error(1, outputs)) / 2


def _cost(outputs: Outputs, label: int) -> Any:
    """A missed 1 costs 4, as a tie does, and a missed 0 costs 1."""
    return np.where(outputs == 0, 4, (1 + 3 * label) * _wrong(outputs, label))


def _hinge(outputs: Any, label: Any) -> Any:
    return 1 - (2 * label - 1) * outputs


def _clipped_hinge(outputs: Outputs, label: int) -> Any:
    return np.clip(_hinge(outputs, label), 0, 1.5)


def _capped(power: int, cap: float, outputs: Outputs) -> float:
    losses = [np.minimum(abs(outputs - _TARGETS - noise) ** power, cap).mean() for noise in _NOISE]
    return float(np.mean(losses))


_ONE_CLASS = Case("One class's error", risks.class_error(1), functools.partial(_class_error, 1))
_BALANCED = Case("Balanced error", risks.balanced_error(), _balanced_error)
_COST = Case("Cost", risks.cost([[0, 1], [4, 0]]), functools.partial(_mean_loss, _cost, _CHANCES))
_OWN = Case(
    "Own hinge loss",
    risks.custom(lambda outputs, y: _hinge(outputs[0], y), 1.5, name="hinge loss"),
    functools.partial(_mean_loss, _clipped_hinge, _CHANCES),
)
_ABSOLUTE = Case("Absolute error", risks.absolute(0.8), functools.partial(_capped, 1, 0.8))
_SQUARED = Case("Squared error", risks.squared(2), functools.partial(_capped, 2, 2))
# A long group's labels are flipped as in `line`, and a short one's three times as often.
_FLIPPED_IN_GROUPS = _LONG_SHARE * FLIPPED + (1 - _LONG_SHARE) * 3 * FLIPPED
_GROUPED = Case(
    "Unequal groups",
    risks.error(),
    functools.partial(_mean_loss, _wrong, np.where(ABOVE, 1 - _FLIPPED_IN_GROUPS, _FLIPPED_IN_GROUPS)),
)


def on_risks(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    rows = rng.integers(len(POINTS), size=N)
    # Given its label, an example is an independent draw from its class.
    rare = rng.choice(len(POINTS), RARE, p=_CHANCES / _CHANCES.sum())
    common = rng.choice(len(POINTS), N - RARE, p=(1 - _CHANCES) / (1 - _CHANCES).sum())
    by_class = (POINTS[np.concatenate([rare, common])], _CLASSES)
    values = (POINTS[rows], _TARGETS[rows] + rng.choice(_NOISE, N))
    line = problems.line(rng)

    def fitted(data: Any, risk: risks.Risk) -> nv.Posterior:
        prior = problems.initial_prior(LINEAR, POINTS.shape[1:])
        posterior, _ = nv.fit(LINEAR, prior, data, key=key, risk=risk, steps=64, batch_size=8, delta=DELTA)
        return posterior

    balanced = fitted(by_class, _BALANCED.risk)
    yield from _outcomes(_ONE_CLASS, balanced, by_class, key, ["stochastic", "holdout"])
    yield from _outcomes(_BALANCED, balanced, by_class, key, ["stochastic", "vote", "holdout"])
    yield from _outcomes(_COST, _least_squares(line), line, key, ["stochastic", "holdout"])
    yield from _outcomes(_OWN, _least_squares(line), line, key, ["stochastic"])
    regression = fitted(values, _ABSOLUTE.risk)
    yield from _outcomes(_ABSOLUTE, regression, values, key, ["stochastic", "holdout"])
    yield from _outcomes(_SQUARED, regression, values, key, ["stochastic", "single draw"])


def on_groups(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    is_long = rng.uniform(size=GROUPS) < _LONG_SHARE
    groups = np.repeat(np.arange(GROUPS), np.where(is_long, LONG, SHORT))
    rows = rng.integers(len(POINTS), size=len(groups))
    flipped = rng.uniform(size=GROUPS) < np.where(is_long, 1, 3) * FLIPPED
    data = (POINTS[rows], ABOVE[rows] ^ flipped[groups])
    yield from _outcomes(_GROUPED, _least_squares(data), data, key, ["stochastic", "holdout"], groups)

    x, y = problems.coins(rng)
    noise = rng.normal(scale=0.1, size=x[_PATIENTS].shape).astype(np.float32)
    data = (x[_PATIENTS] + noise, y[_PATIENTS])
    # A split that is fixed before the data is as good as any.
    prior = problems.learnt_prior(LINEAR, data, jax.random.key(0), _PATIENTS)
    learnt = problems.untrained_posterior(prior, data, _PATIENTS)
    memorised = _least_squares(data)
    for name, posterior, kind in (
        ("memorised", memorised, "stochastic"),
        ("memorised", memorised, "single draw"),
        ("learnt prior", learnt, "stochastic"),
        ("learnt prior", learnt, "holdout"),
    ):
        run = _certified(kind, posterior, data, key, risks.error(), _PATIENTS)
        yield Outcome.of(f"Coin tosses, {name} ({kind})", run.certificate, truth=0.5)


def _outcomes(
    case: Case, posterior: nv.Posterior, data: Any, key: jax.Array, kinds: list[str], groups: Any = None
) -> Iterator[Outcome]:
    for kind in kinds:
        run = _certified(kind, posterior, data, key, case.risk, groups)
        yield Outcome.of(f"{case.name} ({kind})", run.certificate, case.truth(_outputs(run)))


def _outputs(run: nv.Run) -> Any:
    """The `Outputs` of the predictor that a run certifies."""
    if run.certificate.kind == "stochastic":
        mean, deviation = problems.output_moments(LINEAR, run.posterior, POINTS)
        return mean + deviation * _QUANTILES
    outputs = np.array([problems.outputs_of(LINEAR, params, POINTS) for params in run.networks], float)
    if run.certificate.kind == "vote":
        return np.sign(outputs).sum(axis=0, keepdims=True)
    return outputs


def _certified(
    kind: str, posterior: nv.Posterior, data: Any, key: jax.Array, risk: risks.Risk, groups: Any
) -> nv.Run:
    prior = posterior.prior
    statement: dict[str, Any] = {"risk": risk, "groups": groups, "delta": DELTA, "independent": True}
    if kind == "holdout":
        return deterministic.holdout(LINEAR, prior, data, **statement)
    if kind == "vote":
        return deterministic.vote(LINEAR, prior, posterior, data, key=key, members=3, **statement)
    if kind == "single draw":
        return deterministic.single_draw(LINEAR, prior, posterior, data, key=key, draws=3, **statement)
    certificate = nv.certify(
        LINEAR, prior, posterior, data, key=key, delta_monte_carlo=0.1, trials=1024, **statement
    )
    return nv.Run(certificate, posterior)


def _least_squares(data: Any) -> nv.Posterior:
    """A posterior around the least-squares fit to the labels as ±3. It takes no compiling for a new size."""
    x, y = data
    kernel = np.linalg.lstsq(x.reshape(len(x), -1), 6 * y - 3.0, rcond=0.1)[0]
    with_bias = np.append(kernel, 0).astype(np.float32)[:, None]
    objective = _objective(x.shape[1:])
    params, state = objective.init(variance=0.3)
    return objective.posterior(params._replace(location=(jax.device_put(with_bias),)), state)


@functools.cache
def _objective(shape: tuple[int, ...]) -> nv.Objective:
    data = (np.zeros((N, *shape), np.float32), _CLASSES)
    return nv.objective(LINEAR, problems.initial_prior(LINEAR, shape), data, basis=None)
