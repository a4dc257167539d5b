"""Other risks, and rows that come in groups, on populations that can be summed over."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

import nonvacuous as nv
from covering import problems
from covering.certificates import DELTA, FIT, LEARN, LINEAR, NARROW, at_init
from covering.problems import ABOVE, FLIPPED, POINTS, N
from covering.tally import Outcome
from nonvacuous import deterministic, risks

RARE, GROUPS, SIZES, LONG = 12, 24, (1, 7), 0.25
_CERTIFY: dict[str, Any] = {"delta": DELTA, "delta_monte_carlo": 0.1, "trials": 1024}
_QUANTILES = ndtri((np.arange(1000)[:, None] + 0.5) / 1000)
# Each point's chance of the label 1; and its target, to which one of these amounts is added.
_CHANCES = np.where(ABOVE, 1 - FLIPPED, FLIPPED)
_VALUES, _NOISE = POINTS[:, 0].sum(axis=1) / 2, np.array([-0.2, 0, 0, 0.2, 3])
# The labels and the layout of these groups are fixed, so that their runs share compiled code.
_CLASSES, _PATIENTS = np.arange(N) < RARE, np.repeat(np.arange(32), [2, 14] * 16)

Outputs = NDArray[np.float64]
"""Equally likely outputs, in rows, at each of the points."""


class Case(NamedTuple):
    name: str
    risk: risks.Risk
    truth: Callable[[Outputs], float]


def _on_labels(loss: Callable[[Outputs, int], Any], chances: Any = _CHANCES) -> Callable[[Outputs], float]:
    return lambda outputs: float(np.mean(chances * loss(outputs, 1) + (1 - chances) * loss(outputs, 0)))


def _wrong(outputs: Outputs, label: int) -> Any:
    return outputs * (2 * label - 1) <= 0


def _class_error(label: int, outputs: Outputs) -> float:
    return float(np.average(_wrong(outputs, label).mean(axis=0), weights=_CHANCES if label else 1 - _CHANCES))


def _capped(power: int, cap: float, outputs: Outputs) -> float:
    return float(np.mean([np.minimum(abs(outputs - _VALUES - each) ** power, cap).mean() for each in _NOISE]))


def _hinge(outputs: Any, label: Any) -> Any:
    return 1 - (2 * label - 1) * outputs


_ONE = Case("One class's error", risks.class_error(1), functools.partial(_class_error, 1))
_BALANCED = Case(
    "Balanced error", risks.balanced_error(), lambda each: (_class_error(0, each) + _class_error(1, each)) / 2
)
_COST = Case(
    "Cost",
    risks.cost([[0, 1], [4, 0]]),
    _on_labels(lambda each, y: np.where(each == 0, 4, (1 + 3 * y) * _wrong(each, y))),
)
_OWN = Case(
    "Own hinge loss",
    risks.custom(lambda outputs, y: _hinge(outputs[0], y), 1.5, name="hinge loss"),
    _on_labels(lambda each, y: np.clip(_hinge(each, y), 0, 1.5)),
)
_ABSOLUTE = Case("Absolute error", risks.absolute(0.8), functools.partial(_capped, 1, 0.8))
_SQUARED = Case("Squared error", risks.squared(2), functools.partial(_capped, 2, 2))
# A long group's labels are flipped as in `line`, and a short one's three times as often.
_IN_GROUPS = LONG * FLIPPED + (1 - LONG) * 3 * FLIPPED
_GROUPED = Case(
    "Unequal groups", risks.error(), _on_labels(_wrong, np.where(ABOVE, 1 - _IN_GROUPS, _IN_GROUPS))
)


def on_risks(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    prior, rows = at_init(LINEAR, POINTS.shape[1:]), rng.integers(len(POINTS), size=N)
    # Given its label, an example is an independent draw from its class.
    chances = (_CHANCES / _CHANCES.sum(), (1 - _CHANCES) / (1 - _CHANCES).sum())
    drawn = [
        rng.choice(len(POINTS), size, p=each) for size, each in zip((RARE, N - RARE), chances, strict=True)
    ]
    by_class, values = (
        (POINTS[np.concatenate(drawn)], _CLASSES),
        (POINTS[rows], _VALUES[rows] + rng.choice(_NOISE, N)),
    )
    line = problems.line(rng)
    balanced = nv.fit(LINEAR, prior, by_class, key=key, risk=_BALANCED.risk, **FIT)[0]
    yield from _outcomes(_ONE, balanced, by_class, key, "stochastic", "holdout")
    yield from _outcomes(_BALANCED, balanced, by_class, key, "stochastic", "vote", "holdout")
    yield from _outcomes(_COST, _least_squares(line), line, key, "stochastic", "holdout")
    yield from _outcomes(_OWN, _least_squares(line), line, key, "stochastic")
    regression = nv.fit(LINEAR, prior, values, key=key, risk=_ABSOLUTE.risk, **FIT)[0]
    yield from _outcomes(_ABSOLUTE, regression, values, key, "stochastic", "holdout")
    yield from _outcomes(_SQUARED, regression, values, key, "stochastic", "single draw")


def on_groups(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    long = rng.uniform(size=GROUPS) < LONG
    groups = np.repeat(np.arange(GROUPS), np.where(long, SIZES[1], SIZES[0]))
    rows, flipped = (
        rng.integers(len(POINTS), size=len(groups)),
        rng.uniform(size=GROUPS) < np.where(long, 1, 3) * FLIPPED,
    )
    data: Any = POINTS[rows], ABOVE[rows] ^ flipped[groups]
    yield from _outcomes(_GROUPED, _least_squares(data), data, key, "stochastic", "holdout", groups=groups)

    x, y = (each[: _PATIENTS.max() + 1][_PATIENTS] for each in problems.coins(rng))
    data = x + rng.normal(scale=0.1, size=x.shape).astype(np.float32), y
    # A split that is fixed before the data is as good as any.
    options = {"key": jax.random.key(0), "start": at_init(LINEAR, x.shape[1:]), "grid": NARROW, **LEARN}
    learnt = nv.Prior.learn(LINEAR, data, groups=_PATIENTS, **options, **problems.DRAWN)
    memorised = _least_squares(data)
    for name, posterior, kinds in (
        ("Coin tosses, memorised", memorised, ("stochastic", "single draw")),
        ("Coin tosses, learnt prior", _at(learnt, data, _PATIENTS), ("stochastic", "holdout")),
    ):
        for kind in kinds:
            made = _run(kind, posterior, data, key, groups=_PATIENTS).certificate
            yield Outcome(f"{name} ({kind})", made.empirical_error, 0.5, made.bound)


def _outcomes(
    case: Case, posterior: nv.Posterior, data: Any, key: jax.Array, *kinds: str, groups: Any = None
) -> Iterator[Outcome]:
    for kind in kinds:
        run = _run(kind, posterior, data, key, risk=case.risk, groups=groups)
        if kind == "stochastic":
            mean, deviation = problems.output_moments(LINEAR, posterior, POINTS)
            outputs = mean + deviation * _QUANTILES
        else:
            outputs = np.array(
                [problems.outputs_of(LINEAR, params, POINTS) for params in run.networks], float
            )
            outputs = np.sign(outputs).sum(axis=0, keepdims=True) if kind == "vote" else outputs
        made = run.certificate
        yield Outcome(f"{case.name} ({kind})", made.empirical_error, case.truth(outputs), made.bound)


def _run(kind: str, posterior: nv.Posterior, data: Any, key: jax.Array, **task: Any) -> nv.Run:
    task |= problems.DRAWN
    parts: tuple[Any, Any, Any, Any] = (LINEAR, posterior.prior, posterior, data)
    if kind == "stochastic":
        return nv.Run(
            nv.certify(LINEAR, posterior.prior, posterior, data, key=key, **_CERTIFY, **task), posterior
        )
    if kind == "holdout":
        return deterministic.holdout(LINEAR, posterior.prior, data, delta=DELTA, **task)
    if kind == "vote":
        return deterministic.vote(*parts, key=key, members=3, delta=DELTA, **task)
    return deterministic.single_draw(*parts, key=key, draws=3, delta=DELTA, **task)


def _at(prior: nv.Prior, data: Any, groups: Any) -> nv.Posterior:
    objective = nv.objective(LINEAR, prior, data, groups=groups, basis=None)
    return objective.posterior(*objective.init())


def _least_squares(data: Any) -> nv.Posterior:
    """A posterior around the least-squares fit to the labels as ±3. It takes no compiling for a new size."""
    x, y = data
    objective = _objective(x.shape[1:])
    weights = np.linalg.lstsq(x.reshape(len(x), -1), 6 * y - 3.0, rcond=0.1)[0].astype(np.float32)
    params, state = objective.init(variance=0.3)
    return objective.posterior(
        params._replace(location=(jax.device_put(np.append(weights, np.float32(0))[:, None]),)), state
    )


@functools.cache
def _objective(shape: tuple[int, ...]) -> nv.Objective:
    return nv.objective(
        LINEAR, at_init(LINEAR, shape), (np.zeros((N, *shape), np.float32), _CLASSES), basis=None
    )
