"""Finding a feature that numbers the rows, and tells the label because they were sorted before numbering.

Sorted independent draws are spaced irregularly, whatever their distribution: of two neighbouring steps, the
first takes a uniformly random share. A serial number's steps are more even than that.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc

from nonvacuous.checks.neighbours import MIN_ROWS, Indices, Labels
from nonvacuous.inputs.features import Batch, Features, blocks, taken

# These bound the time and the memory.
_SAMPLE_ROWS = 100
_MAX_COLUMNS = 8

# A serial number may have been given twice here and there.
_MIN_DISTINCT_SHARE = 0.9
_MIN_STANDARD_ERRORS = 5
_STRETCHES = 8
_FALSE_ALARM = 1e-4


def telling_serial(x: Features, labels: Labels, rows: Indices) -> int | None:
    """The place, among the flattened features, of a serial number that tells the label."""
    for place, values in _candidates(x, rows):
        if is_telling_serial(values[rows], labels.classes[rows]):
            return place
    return None


def is_telling_serial(values: NDArray[Any], classes: Indices) -> bool:
    """Whether the values are too evenly spaced for independent draws, and the classes vary along them."""
    if len(values) < MIN_ROWS or not _is_evenly_spaced(np.sort(values)):
        return False
    return _varies_along(classes[np.argsort(values)])


def _candidates(x: Features, rows: Indices) -> Iterator[tuple[int, NDArray[np.float64]]]:
    """The columns that hardly repeat and are whole numbers or, as after scaling, sorted."""
    spread = np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLE_ROWS), dtype=np.int64)
    sample = _matrix(taken(x, rows[spread])).astype(np.float64)
    distinct = 1 + np.count_nonzero(np.diff(np.sort(sample, axis=0), axis=0), axis=0)
    steps = np.diff(sample, axis=0)
    is_sorted = (steps.min(axis=0, initial=0) == 0) | (steps.max(axis=0, initial=0) == 0)
    is_whole = (sample == sample.round()).all(axis=0)
    places = np.flatnonzero((distinct > _MIN_DISTINCT_SHARE * len(sample)) & (is_whole | is_sorted))
    places = places[np.argsort(~is_sorted[places], kind="stable")][:_MAX_COLUMNS]
    if len(places):
        columns = np.concatenate([_matrix(block)[:, places] for block in blocks(x)])
        for place, column in zip(places, columns.T, strict=True):
            yield int(place), column.astype(np.float64)


def _matrix(block: Batch) -> NDArray[Any]:
    return np.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(block)])


def _is_evenly_spaced(rising: NDArray[Any]) -> bool:
    steps = np.diff(rising)
    totals = steps[1:] + steps[:-1]
    # For independent draws this is uniform from 0 to 1. Rounding makes ties, which count as 1.
    unevenness = np.divide(np.abs(np.diff(steps)), totals, out=np.ones(len(totals)), where=totals > 0)
    # A uniform's variance is 1/12. Neighbouring pairs share a step, which adds about a third.
    standard_error = math.sqrt(4 / 3 / 12 / len(totals))
    return bool(unevenness.mean() < 0.5 - _MIN_STANDARD_ERRORS * standard_error)


def _varies_along(classes: Indices) -> bool:
    """Pearson's χ² test of whether equal stretches of the rows have the same mix of classes."""
    levels = np.unique(classes, return_inverse=True)[1]
    counts = np.array(
        [np.bincount(each, minlength=levels.max() + 1) for each in np.array_split(levels, _STRETCHES)]
    )
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(classes)
    statistic = np.sum((counts - expected) ** 2 / expected)
    freedom = (_STRETCHES - 1) * levels.max()
    return bool(freedom and chdtrc(freedom, statistic) < _FALSE_ALARM)
