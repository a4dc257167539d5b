"""Finding near copies: clusters of rows that a gap parts from all others, as after augmentation.

Some rows are probed. A probe's neighbours are put in order of distance, and a gap is the ratio of one's
distance to that of the one before. The rows before the widest gap are the probe's cluster.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nonvacuous.checks.neighbours import (
    LARGE_RISE,
    MIN_ROWS,
    Columns,
    Errors,
    Indices,
    Labels,
    Mask,
    distances_from,
    random_runs,
)
from nonvacuous.inputs.features import Features

# These bound the time and the memory.
_MAX_ROWS = 200_000
_PROBES = 200
_NEIGHBOURS = 150
# A cluster that has more rows than a probe has neighbours is seen in a sample so many times smaller.
_THINNING = 16

# A column with fewer values holds categories.
_MIN_MEASUREMENT_VALUES = 12
# In fewer dimensions, gaps are common by chance.
_MIN_COLUMNS = 3
# Squared distances, in steps between a column's values. A change of category moves two one-hot columns.
_ONE_CHANGE = 2
_SEVERAL_CHANGES = 3.5

# Independent rows have a gap above the first now and then, and hardly ever many above the second.
_MIN_GAP = 1.3
_CLEAR_GAP = 2.5
_MAX_CHANCE_OF_GAP = 1e-3
# A cluster that holds more of its class is a kind of row, and no set of copies.
_MAX_SHARE_OF_CLASS = 1 / 4
# A cluster that holds more of the rows may be either.
_SMALL_SHARE = 1 / 20
_ALWAYS_SMALL = 8
# Clean data have a few near copies, so a sign takes more probes than both of these.
_MIN_PROBES = 10
_MIN_SHARE_OF_PROBES = 0.1


class Clusters(NamedTuple):
    """For each probe, its widest gap (1 if it has none), its neighbours before it, and two rows.

    Attributes:
        nearest: The probe's nearest neighbour.
        beyond: Its nearest beyond the gap.
    """

    gaps: NDArray[np.float64]
    sizes: Indices
    nearest: Indices
    beyond: Indices


def near_copy_share(x: Features, labels: Labels, rows: Indices) -> float:
    """The share of these distinct rows that have near copies, or 0 if chance explains it."""
    if len(rows) < MIN_ROWS:
        return 0
    columns = Columns.of(x, rows)
    rows = rows[random_runs(len(rows), _MAX_ROWS)]
    # In this order the first rows are the probes, and any number of first rows is a sample.
    order = labels.probes(rows, len(rows))
    classes = labels.classes[rows[order]]
    for used in _views(columns):
        points = columns.points(rows, used)[order]
        step = float(columns.step[used].max())
        for size in _sample_sizes(len(rows)):
            share = _share(points[:size], classes[:size], step)
            if share:
                return share
    return 0


def _views(columns: Columns) -> Iterator[Mask]:
    """The sets of columns to search in.

    Measurements and categories are searched apart, since a subject may keep the one while the other varies.
    """
    varies = columns.distinct > 1
    measurements = columns.distinct >= _MIN_MEASUREMENT_VALUES
    categories = varies & ~measurements
    views = [measurements, categories]
    if 0 < np.count_nonzero(measurements) < _MIN_COLUMNS:
        views = [varies, categories]
    mean_squares = 2 * columns.sample.var(axis=0) / columns.scale**2
    for used in views:
        if np.count_nonzero(used) < _MIN_COLUMNS:
            continue
        # Where even two random rows are hardly apart, as in an image's blank border, no gap can count.
        if mean_squares[used].sum() > _SEVERAL_CHANGES * columns.step[used].max() ** 2:
            yield used


def _sample_sizes(size: int) -> Iterator[int]:
    """All the rows, then ever fewer, until a probe's neighbours reach past the largest cluster."""
    smallest = int(_NEIGHBOURS / _MAX_SHARE_OF_CLASS)
    yield size
    while size > smallest:
        size = max(smallest, size // _THINNING)
        yield size


def _share(points: NDArray[np.float32], classes: Indices, step: float) -> float:
    """The share of the probes with near copies, or 0 if too few have them.

    There are three kinds of evidence, and any two make a sign: the gap is clear, the cluster is small, and
    the label is much harder to guess from beyond the gap.
    """
    gaps, sizes, nearest, beyond = _clusters(points, classes, step)
    has_gap = gaps > _MIN_GAP
    is_clear = gaps > _CLEAR_GAP
    is_small = sizes <= max(_ALWAYS_SMALL, _SMALL_SHARE * len(points))
    found = np.flatnonzero(is_clear | (has_gap & is_small))
    enough = max(_MIN_PROBES, _MIN_SHARE_OF_PROBES * len(gaps))
    if len(found) <= enough:
        return 0
    errors = Errors.of(classes, found, beyond[found], nearest[found])
    is_sign = np.count_nonzero(is_clear & is_small) > enough or errors.show_dependence(LARGE_RISE)
    return len(found) / len(gaps) if is_sign else 0


def _clusters(points: NDArray[np.float32], classes: Indices, step: float) -> Clusters:
    """Find each probe's widest gap that neither chance, rounding nor its class explains."""
    probes = np.arange(min(_PROBES, len(points)))
    count = min(_NEIGHBOURS, len(points) // 2)
    neighbours, squares = _neighbours(points, probes, count)
    # Rounding makes gaps by itself, so every distance is padded.
    distances = np.sqrt(squares + _ONE_CHANGE * step**2)
    gaps = distances[:, 1:] / distances[:, :-1]
    sizes = np.arange(1, count)
    # Among independent points in D dimensions, the gap after k neighbours exceeds g with chance g^(−kD).
    is_unlikely = gaps ** (-sizes * _dimension(distances)) < _MAX_CHANCE_OF_GAP
    is_far = squares[:, 1:] > _SEVERAL_CHANGES * step**2
    class_sizes = np.bincount(classes)[classes[probes]]
    is_no_kind = sizes <= _MAX_SHARE_OF_CLASS * class_sizes[:, None]
    gaps = np.where(is_unlikely & is_far & is_no_kind, gaps, 1)
    widest = gaps.argmax(axis=1)
    return Clusters(gaps[probes, widest], sizes[widest], neighbours[:, 0], neighbours[probes, widest + 1])


def _dimension(distances: NDArray[np.float64]) -> float:
    """Estimate D, given that three times as many neighbours reach 3^(1/D) times as far."""
    third = distances.shape[1] // 3
    growth = np.median(np.log(distances[:, -1] / distances[:, third - 1]))
    # Tied distances do not grow at all. The floor keeps D under 11.
    return math.log(3) / max(float(growth), 0.1)


def _neighbours(
    points: NDArray[np.float32], probes: Indices, count: int
) -> tuple[Indices, NDArray[np.float64]]:
    """Each probe's nearest neighbours in order, and their squared distances."""
    neighbours = np.empty((len(probes), count), np.int64)
    squares = np.empty((len(probes), count))
    head = max(count + 1, len(points) // _THINNING)
    for probe, distances in zip(probes, distances_from(points, probes), strict=True):
        # The nearest among the first rows rule out most of the others, which is quicker than ranking them.
        first = np.argpartition(distances[:head], count - 1)[:count]
        nearer = head + np.flatnonzero(distances[head:] < distances[first].max())
        close = np.concatenate([first, nearer])
        close = close[np.argpartition(distances[close], count - 1)[:count]]
        # The fast distances are too coarse for points that nearly coincide.
        exact = np.sum((points[close] - points[probe]) ** 2, axis=1)
        order = np.argsort(exact)
        neighbours[probe] = close[order]
        squares[probe] = exact[order]
    return neighbours, squares
