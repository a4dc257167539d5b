"""Timing on a machine that others may share."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

Stopwatch = Callable[[], float]
"""Does a job, and returns the seconds that it took."""


class Timing(NamedTuple):
    """The least time of several calls, and how much longer the first one took, which compiled."""

    seconds: float
    compilation: float

    def divided(self, steps: int) -> "Timing":
        """The time of one step. Compilation happens once for all of them."""
        return Timing(self.seconds / steps, self.compilation)


def timed(function: Callable[..., object], *arguments: Any, **options: Any) -> Stopwatch:
    def stopwatch() -> float:
        began = time.perf_counter()
        jax.block_until_ready(function(*arguments, **options))
        return time.perf_counter() - began

    return stopwatch


def timed_steps(trainer: Callable[..., object], *arguments: Any, **options: Any) -> Stopwatch:
    """From a trainer's first report to its last, which leaves out the checks and the basis."""

    def stopwatch() -> float:
        reports: list[float] = []
        trainer(*arguments, **options, progress=lambda _: reports.append(time.perf_counter()))
        return reports[-1] - reports[0]

    return stopwatch


def side_by_side(jobs: Mapping[str, Stopwatch], rounds: int) -> dict[str, Timing]:
    """The jobs take turns, so that a slow spell of the machine falls on all of them."""
    first = {name: job() for name, job in jobs.items()}
    later = [{name: job() for name, job in jobs.items()} for _ in range(rounds)]
    quickest = {name: min(times[name] for times in later) for name in jobs}
    return {name: Timing(quickest[name], max(0, first[name] - quickest[name])) for name in jobs}
