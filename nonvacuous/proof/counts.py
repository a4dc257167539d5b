"""Adding up losses: over independent units, by class, and never rounded down.

A unit is an example, or a group of rows. A group's loss is the mean over its rows, so each pass over the
sample gives one trial for each unit.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.inequality import KL, Inequality
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.groups import Groups, among, shares, unit_count
from nonvacuous.risks.risk import Risk, Targets
from nonvacuous.risks.zero_one import ERROR

# This covers the rounding of float64 sums of up to ten million terms in a row.
_UP = 1 + 2e-9
# Below this, float64 holds every whole number.
_MAX_EXACT = 2**53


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
        capped: For any other model, the share of the rows whose loss reached the maximum.
        means: If the inequality has functions of the loss, the mean of each.
    """

    errors: float
    trials: int
    classes: tuple[ClassCount, ...] = ()
    capped: float | None = None
    means: tuple[float, ...] = ()

    @property
    def rate(self) -> float:
        return self.errors / self.trials


class Sums(NamedTuple):
    """For each row, totals over its `passes`: its loss, its mistakes, and how often the loss was capped.

    `values` has such totals for each of the inequality's functions.
    """

    losses: NDArray[np.float64]
    mistakes: NDArray[np.float64]
    capped: NDArray[np.float64]
    passes: NDArray[np.int64]
    values: Sequence[NDArray[np.float64]] = ()


class Sample(NamedTuple):
    """What a risk is measured on.

    Attributes:
        examples: All the examples, a learnt prior's too.
        rows: Those that the prior never saw.
        risk: What is measured.
        groups: The group of each of the examples, if they have groups.
        inequality: Any functions of the loss that it has are measured too.
        loss_targets: What the loss reads for each of the examples, once `with_reference` has run.
    """

    examples: Examples
    rows: Rows
    risk: Risk
    groups: Groups = None
    inequality: Inequality = KL
    loss_targets: Any = None

    def with_reference(self) -> "Sample":
        """Run the risk's reference on the examples, if it has one."""
        return self._replace(loss_targets=self.risk.loss_targets(self.examples))

    @property
    def for_the_loss(self) -> Examples:
        """The examples, with the targets that the loss reads."""
        return self.examples if self.loss_targets is None else self.examples._replace(y=self.loss_targets)

    @property
    def targets(self) -> Targets:
        return self.examples.y[self.rows]

    @property
    def counted(self) -> Rows:
        """The rows that the risk is taken over: all, unless it is one class's error."""
        return self.rows[self.risk.counted(self.targets)]

    @property
    def n(self) -> int:
        """The n of the bound: how many independent units the `counted` rows belong to."""
        return unit_count(self.groups, self.counted)

    def added_up(self, sums: Sums, outputs: int) -> Count:
        """Add up the rows' sums. The rows that count, and those of one class, must have had equal passes."""
        classes = self._classes(sums, outputs) if self.risk.classifies else ()
        if self.risk.by_class:
            trials = sum(each.trials for each in classes)
            return Count(trials * balanced_rate(classes), trials, classes)

        is_counted = self.risk.counted(self.targets)
        passes = int(sums.passes[is_counted].max(initial=0))
        trials = self.n * passes
        weights = self.weights()
        errors = self._rounded_up(np.sum(weights * sums.losses[is_counted]), trials, self.risk)
        totals = [float(weights @ each[is_counted]) * _UP for each in sums.values]
        means = tuple(min(total / trials, 1.0) for total in totals)
        capped = None if self.risk.classifies else float(np.mean(sums.capped / sums.passes))
        return Count(errors, trials, classes, capped, means)

    def class_sizes(self, outputs: int) -> NDArray[np.int64]:
        """Each class's number of units."""
        return np.rint(self._by_class(1.0, outputs)).astype(np.int64)

    def weights(self) -> NDArray[np.float64]:
        """Each counted row's weight in the mean over its unit."""
        rows = self.counted
        return shares(among(self.groups, rows), len(rows))

    def _classes(self, sums: Sums, outputs: int) -> tuple[ClassCount, ...]:
        sizes = self.class_sizes(outputs)
        errors = self._by_class(sums.mistakes, outputs)
        is_known = self.targets >= 0
        passes = np.zeros(len(sizes), np.int64)
        passes[self.targets[is_known]] = sums.passes[is_known]
        classes = []
        for label, n in enumerate(sizes.tolist()):
            # A balanced error is the mean over all the model's classes, so an absent one is listed too.
            if n or self.risk.by_class:
                trials = n * int(passes[label])
                classes.append(ClassCount(label, n, self._rounded_up(errors[label], trials, ERROR), trials))
        return tuple(classes)

    def _by_class(self, values: NDArray[np.float64] | float, outputs: int) -> NDArray[np.float64]:
        """For each class, the sum over the units of their mean value on their rows of that class."""
        labels = self.targets
        weighted = values * shares(among(self.groups, self.rows), len(labels), labels)
        is_known = labels >= 0
        totals = np.bincount(labels[is_known], weighted[is_known], minlength=max(2, outputs))
        return np.asarray(totals, np.float64)

    def _rounded_up(self, total: float, trials: int, risk: Risk) -> float:
        """A count of mistakes is exact. Any other sum is raised to cover its rounding."""
        lowest = trials * risk.minimum
        highest = trials * risk.maximum
        adds_whole_numbers = self.groups is None and self.risk.classifies
        if adds_whole_numbers and float(total).is_integer() and abs(total) < _MAX_EXACT:
            return min(int(total), highest)
        # Negative terms may cancel others, so the allowance is for the sum of their sizes.
        return min(float(total) * _UP + 2 * max(-lowest, 0) * (_UP - 1), highest)


def balanced_rate(classes: Sequence[ClassCount]) -> float:
    """The mean of the classes' errors. One that has no examples counts as always wrong."""
    return math.fsum(each.errors / each.trials if each.trials else 1 for each in classes) / len(classes)


def pooled(counts: Sequence[Count]) -> Count:
    """Add up several networks' counts on one sample."""
    classes = []
    for members in zip(*(count.classes for count in counts), strict=True):
        errors = sum(each.errors for each in members)
        trials = sum(each.trials for each in members)
        classes.append(members[0]._replace(errors=errors, trials=trials))
    capped = [count.capped for count in counts if count.capped is not None]
    return Count(
        errors=sum(count.errors for count in counts),
        trials=sum(count.trials for count in counts),
        classes=tuple(classes),
        capped=sum(capped) / len(capped) if capped else None,
    )
