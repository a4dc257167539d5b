"""What an argument `inequality=` stands for, and the probes that a user's own inequality must pass.

The probes try it at fixed points, against rules that every valid inequality keeps. They are no proof.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import betainccinv

from nonvacuous.bounds.inequality import Inequality, OfComplexity, Setting
from nonvacuous.core.errors import InputError, check_choice, name_characters

InequalityChoice = str | Inequality | Callable[[jax.Array, jax.Array], jax.Array]
"""A built-in inequality's name, an `Inequality`, or a function (error, c) of PAC-Bayes-kl's complexity."""


def chosen_inequality(choice: InequalityChoice, built_in: Mapping[str, Inequality]) -> Inequality:
    """The inequality to certify with. A user's own must pass the probes."""
    inequality = as_inequality(choice, built_in)
    if not inequality.is_theorem:
        _check_rules(inequality)
    return inequality


def as_inequality(choice: InequalityChoice, built_in: Mapping[str, Inequality]) -> Inequality:
    """The inequality to train on. Training may use any formula, so it is not probed."""
    if callable(choice):
        name = name_characters(getattr(choice, "__name__", type(choice).__name__))[:50]
        return OfComplexity(f"own {name}".strip(), choice)
    if not isinstance(choice, Inequality):
        check_choice("inequality", choice, built_in)
        return built_in[choice]
    namesake = built_in.get(choice.name, built_in.get(choice.name.lower()))
    if namesake is not None and namesake.at_beta(choice.fixed_beta) != choice:
        raise InputError(f"A built-in inequality is named {choice.name!r}. Give yours another name.")
    return choice


class Probe(NamedTuple):
    """The arguments of an inequality."""

    error: float
    nats: float
    n: int
    delta: float

    def __str__(self) -> str:
        return ", ".join(f"{name}={value:g}" for name, value in self._asdict().items())


Bounds = Mapping[Probe, float]
"""The bound at each probe, at most 1. Where the formula gives no number it is NaN, which breaks no rule."""

# Each step in the nats is matched by one in −ln δ.
_STEP = 20.0
_VALUES: dict[str, tuple[Any, ...]] = {
    "error": (0.0, 0.05, 0.3),
    "nats": (0.0, _STEP, 600.0),
    "n": (20, 1000, 1_000_000),
    "delta": (0.05, 0.05 * math.exp(-_STEP)),
}
# This allows for a formula in float32, and for rounding up to six decimals.
_TOLERANCE = 3e-6


def _check_rules(inequality: Inequality) -> None:
    """Refuse an inequality that breaks a rule at any of the probes."""
    if inequality.functions:
        _check_functions(inequality)
    probes = itertools.starmap(Probe, itertools.product(*_VALUES.values()))
    bounds = {probe: _bound_at(inequality, probe) for probe in probes}
    rules = (_reads_its_arguments, _stays_above_the_binomial_limit, _rises_with_the_error, _charges_its_nats)
    for rule in rules:
        fault = next(rule(bounds), None)
        if fault:
            raise InputError(f"The inequality {inequality.name!r} is no bound: {fault}.")


def _check_functions(inequality: Inequality) -> None:
    """Refuse functions that leave [0, 1], and a formula that falls when one of their means rises."""
    means = inequality.values(np.linspace(0, 1, 65)).mean(axis=1)
    probe = Probe(0.5, _STEP, 1000, 0.05)
    bound = _bound_at(inequality, probe, means)
    for number, step in enumerate(np.diag(1 - means) / 10):
        if _bound_at(inequality, probe, means + step) < bound - _TOLERANCE:
            raise InputError(
                f"The inequality {inequality.name!r} is no bound: it falls when the mean of function "
                f"{number} rises, but Monte Carlo bounds each mean from above. Use 1 minus that function."
            )


def _bound_at(inequality: Inequality, probe: Probe, means: Any = None) -> float:
    """The bound, or NaN where `certify` would refuse it. A valid formula need not be defined everywhere.

    By default, the means of any functions are those of a loss of 0 or 1 with the probe's error.
    """
    if means is None and inequality.functions:
        means = inequality.values(np.array([0.0, 1.0])) @ [1 - probe.error, probe.error]
    error = probe.error if means is None else means
    try:
        bound = inequality.bound(error, probe.nats + inequality.cost, Setting(probe.n, probe.delta))
    except InputError:
        return math.nan
    return min(float(bound), 1.0)


def _reads_its_arguments(bounds: Bounds) -> Iterator[str]:
    claims = {probe: bound for probe, bound in bounds.items() if bound < 1}
    for argument, values in _VALUES.items():
        unchanged = (
            bounds[probe._replace(**{argument: value})] == bound
            for probe, bound in claims.items()
            for value in values
        )
        if claims and all(unchanged):
            yield f"it ignores its argument {argument}"


def _stays_above_the_binomial_limit(bounds: Bounds) -> Iterator[str]:
    """No valid bound is below the exact binomial limit at the level 2δ/e^nats.

    Take e^nats independent predictors whose true error is that limit. With probability above δ, one of them
    makes this few errors, and picking it costs exactly `nats`.
    """
    for probe, bound in bounds.items():
        errors = round(probe.error * probe.n)
        limit = betainccinv(errors + 1, probe.n - errors, 2 * probe.delta * math.exp(-probe.nats))
        if bound < limit - _TOLERANCE:
            yield f"at {probe} it gives {bound:g}, but the exact binomial limit allows none below {limit:g}"


def _rises_with_the_error(bounds: Bounds) -> Iterator[str]:
    for probe, bound in bounds.items():
        for error in _VALUES["error"]:
            if error > probe.error and bounds[probe._replace(error=error)] < bound - _TOLERANCE:
                yield f"at {probe} it falls when the error rises to {error}"


def _charges_its_nats(bounds: Bounds) -> Iterator[str]:
    delta, divided_delta = _VALUES["delta"]
    for error, n in itertools.product(_VALUES["error"], _VALUES["n"]):
        by_nats = bounds[Probe(error, _STEP, n, delta)]
        by_delta = bounds[Probe(error, 0.0, n, divided_delta)]
        if by_nats < by_delta - _TOLERANCE:
            yield (
                f"at {Probe(error, 0.0, n, delta)}, adding {_STEP:g} nats gives {by_nats:g}, which is less "
                f"than the {by_delta:g} from dividing delta by exp({_STEP:g})"
            )
