"""Adding up losses: over independent units, by class, and never rounded down."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.groups import Groups, among, shares, unit_count
from nonvacuous.risks.risk import Risk, Targets

# This covers the rounding of float64 sums of up to ten million terms in a row.
_UP = 1 + 2e-9


class ClassCount(NamedTuple):
    """The mistakes on one class. `n` counts its examples, or the groups that have any."""

    label: int
    n: int
    errors: float
    trials: int


class Count(NamedTuple):
    """The losses of independent trials. One trial is one example, or the mean over one group.

    Attributes:
        errors: Their sum. It is a whole number if it counts mistakes on independent rows.
        trials: How many there were.
        classes: For a classifier, each class's mistakes.
        capped: For any other model, the share of the rows that lost the most.
    """

    errors: float
    trials: int
    classes: tuple[ClassCount, ...] = ()
    capped: float | None = None

    @property
    def rate(self) -> float:
        return self.errors / self.trials


class Sums(NamedTuple):
    """For each row: its loss, its mistakes and how often it lost the most, added up over its `passes`."""

    losses: NDArray[np.float64]
    mistakes: NDArray[np.float64]
    capped: NDArray[np.float64]
    passes: NDArray[np.int64]


class Sample(NamedTuple):
    """The rows that a risk is measured on, among all the examples and their groups."""

    examples: Examples
    rows: Rows
    risk: Risk
    groups: Groups = None

    @property
    def targets(self) -> Targets:
        return self.examples.y[self.rows]

    @property
    def counted(self) -> Rows:
        """The rows that the risk is taken over."""
        return self.rows[self.risk.counted(self.targets)]

    @property
    def n(self) -> int:
        """How many independent units those rows belong to."""
        return unit_count(self.groups, self.counted)

    def class_sizes(self, outputs: int) -> NDArray[np.int64]:
        """Each class's number of units."""
        return np.rint(self._by_class(1.0, outputs)).astype(np.int64)

    def constant_loss(self, outputs: int) -> float:
        """The total loss, over the n units, of the best constant answer."""
        rows = self.counted
        weights = shares(among(self.groups, rows), len(rows))
        total = min(
            self.risk.constant_loss(self.examples.y[rows], weights, outputs), self.n * self.risk.maximum
        )
        return int(total) if total.is_integer() and total < 2**53 else max(total, 0)

    def added_up(self, sums: Sums, outputs: int) -> Count:
        """Add up the rows' sums. The rows that count, and those of one class, had equal passes."""
        risk, classes = self.risk, self._classes(sums, outputs) if self.risk.classifies else ()
        if risk.by_class:
            trials = sum(each.trials for each in classes)
            return Count(trials * balanced_rate(classes), trials, classes)
        counted = risk.counted(self.targets)
        weights = shares(among(self.groups, self.counted), int(counted.sum()))
        trials = self.n * int(sums.passes[counted].max(initial=0))
        errors = self._rounded(np.sum(weights * sums.losses[counted]), trials * risk.maximum)
        capped = None if risk.classifies else float(np.mean(sums.capped / sums.passes))
        return Count(errors, trials, classes, capped)

    def _classes(self, sums: Sums, outputs: int) -> tuple[ClassCount, ...]:
        sizes, errors = self.class_sizes(outputs), self._by_class(sums.mistakes, outputs)
        passes, known = np.zeros(len(sizes), np.int64), self.targets >= 0
        passes[self.targets[known]] = sums.passes[known]
        return tuple(
            ClassCount(label, n, self._rounded(errors[label], trials), trials)
            for label, (n, trials) in enumerate(zip(sizes.tolist(), (sizes * passes).tolist(), strict=True))
            if n or self.risk.by_class
        )

    def _by_class(self, values: NDArray[np.float64] | float, outputs: int) -> NDArray[np.float64]:
        """For each class, the sum over its units of their mean value on it."""
        labels = self.targets
        weighted = values * shares(among(self.groups, self.rows), len(labels), labels)
        return np.asarray(
            np.bincount(labels[labels >= 0], weighted[labels >= 0], max(2, outputs)), np.float64
        )

    def _rounded(self, total: float, most: float) -> float:
        exact = self.groups is None and float(total).is_integer() and total < 2**53 and self.risk.classifies
        return min(int(total) if exact else float(total) * _UP, most)


def balanced_rate(classes: Sequence[ClassCount]) -> float:
    """The mean of the classes' errors. One that has no examples counts as always wrong."""
    return math.fsum(each.errors / each.trials if each.trials else 1 for each in classes) / len(classes)


def pooled(counts: Sequence[Count]) -> Count:
    """Add up several networks' counts on one sample."""
    classes = tuple(
        each[0]._replace(errors=sum(one.errors for one in each), trials=sum(one.trials for one in each))
        for each in zip(*(count.classes for count in counts), strict=True)
    )
    capped = [count.capped for count in counts if count.capped is not None]
    errors, trials = sum(count.errors for count in counts), sum(count.trials for count in counts)
    return Count(errors, trials, classes, sum(capped) / len(capped) if capped else None)
