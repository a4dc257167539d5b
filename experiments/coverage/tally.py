"""Counting how often a bound is false."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from scipy import stats

import nonvacuous as nv

# A true bound is called false by chance less often than this.
_LEVEL = 1e-4


class Outcome(NamedTuple):
    """One run's measured `error`, and the `truth` that its `bound` claims to be above."""

    name: str
    error: float
    truth: float
    bound: float

    @classmethod
    def of(cls, name: str, certificate: nv.Certificate, truth: float) -> "Outcome":
        return cls(name, certificate.empirical_error, truth, certificate.bound)


class Tally(NamedTuple):
    """Sums over runs. `flattered` counts those whose measured error was below the truth."""

    runs: int = 0
    false: int = 0
    flattered: int = 0
    error: float = 0.0
    truth: float = 0.0
    bound: float = 0.0
    least_gap: float = math.inf

    def plus(self, one: Outcome) -> "Tally":
        return Tally(
            self.runs + 1,
            self.false + int(not one.bound >= one.truth),
            self.flattered + int(one.error < one.truth),
            self.error + one.error,
            self.truth + one.truth,
            self.bound + one.bound,
            min(self.least_gap, one.bound - one.truth),
        )

    def is_within(self, delta: float) -> bool:
        """Whether a bound that is false with probability `delta` could well be false so often."""
        return bool(stats.binom.sf(self.false - 1, self.runs, delta) > _LEVEL)


def added(tallies: Mapping[str, Tally], outcomes: Iterable[Outcome]) -> dict[str, Tally]:
    """The tallies by case, after one more run."""
    return {outcome.name: tallies.get(outcome.name, Tally()).plus(outcome) for outcome in outcomes}
