"""Trying a user's inequality at fixed points, against rules that every valid one keeps. It is no proof."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from scipy.special import betainccinv

from nonvacuous.core.errors import InputError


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


def check_rules(name: str, bound: Callable[[Probe], float]) -> None:
    """Refuse an inequality that breaks a rule at any of the probes."""
    probes = itertools.starmap(Probe, itertools.product(*_VALUES.values()))
    bounds = {probe: min(bound(probe), 1.0) for probe in probes}
    rules = (_reads_its_arguments, _stays_above_the_binomial_limit, _rises_with_the_error, _charges_its_nats)
    for rule in rules:
        if fault := next(rule(bounds), None):
            raise InputError(f"The inequality {name!r} is no bound: {fault}.")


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
    delta, divided = _VALUES["delta"]
    for error, n in itertools.product(_VALUES["error"], _VALUES["n"]):
        by_nats = bounds[Probe(error, _STEP, n, delta)]
        by_delta = bounds[Probe(error, 0.0, n, divided)]
        if by_nats < by_delta - _TOLERANCE:
            yield (
                f"at {Probe(error, 0.0, n, delta)}, adding {_STEP:g} nats gives {by_nats:g}, which is less "
                f"than the {by_delta:g} from dividing delta by exp({_STEP:g})"
            )
