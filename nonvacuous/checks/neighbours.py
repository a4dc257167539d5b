"""Distances between rows, and the nearest-neighbour test for relatives that give a row's label away.

It looks at a bounded sample, drawn from a fixed seed, so the same data always get the same answer.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.inputs.features import Features, row_size, taken

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

MIN_ROWS = 30

# These bound the time and the memory.
_DIMENSIONS = 32
_BLOCK_CELLS = 1 << 17
_BLOCK_PROBES = 40
_SAMPLE_ROWS = 1000
_SAMPLE_CELLS = 1 << 22
_MAX_ROWS_FOR_RELATIVES = 20_000
_RUN_LENGTH = 100
_MAX_DISTANCES = 10_000_000

_MAX_COORDINATE = 100
_MAX_TABLE_WIDTH = 200
_MIN_TOKENS = 16

_MIN_STANDARD_ERRORS = 4
# As a share of the error of copying a random row's label: 3 points for two even classes.
MIN_RISE = 0.06
# Where the other evidence is weak, and ordinary data often show a small rise.
LARGE_RISE = 0.3


class Columns(NamedTuple):
    """The features as columns of numbers, known from a sample of the rows.

    Attributes:
        x: All the features.
        sample: Random rows, in their order.
        distinct: How many values each column has in the sample.
        scale: Each column's mean distance from its median, or its mean step between values if larger.
        step: That step, in units of the scale.
    """

    x: Features
    sample: NDArray[np.float64]
    distinct: Indices
    scale: NDArray[np.float64]
    step: NDArray[np.float64]

    @classmethod
    def of(cls, x: Features, rows: Indices) -> Self:
        width = row_size(x)
        size = min(_SAMPLE_ROWS, max(MIN_ROWS, _SAMPLE_CELLS // max(width, 1)))
        sample = _flat(x, rows[_chosen(len(rows), size)]).astype(np.float64)
        rising = np.sort(sample, axis=0)
        distinct = 1 + np.count_nonzero(np.diff(rising, axis=0), axis=0)
        step = (rising[-1] - rising[0]) / np.maximum(distinct - 1, 1)
        spread = np.mean(np.abs(sample - rising[len(rising) // 2]), axis=0)
        scale = np.where(distinct > 1, np.maximum(spread, step), 1)
        if width > _MAX_TABLE_WIDTH:
            # Pixels share a unit, and scaling up a blank one would only magnify its noise.
            scale = np.maximum(scale, np.quantile(spread, 0.9))
        return cls(x, sample, distinct, scale, step / scale)

    def points(self, rows: Indices, used: Mask) -> NDArray[np.float32]:
        """These rows, standardised in the `used` columns. Many columns are projected at random onto few."""
        count = int(np.count_nonzero(used))
        directions = np.eye(min(count, _DIMENSIONS), dtype=np.float32)
        if count > _DIMENSIONS:
            normal = np.random.default_rng(0).standard_normal((count, _DIMENSIONS), np.float32)
            directions = normal / math.sqrt(_DIMENSIONS)
        projection = np.zeros((len(used), directions.shape[1]), np.float32)
        centre = self.sample.mean(axis=0).astype(np.float32)
        size = max(1, _BLOCK_CELLS // len(used))
        # An extreme value may overflow. It is clipped like any other outlier.
        with np.errstate(over="ignore", invalid="ignore"):
            projection[used] = directions / self.scale[used, None]
            blocks = np.split(rows, range(size, len(rows), size))
            points = np.concatenate([_flat(self.x, block) @ projection for block in blocks])
            points -= centre @ projection
        return np.asarray(np.nan_to_num(points.clip(-_MAX_COORDINATE, _MAX_COORDINATE), copy=False))

    def like(self, keys: Mask) -> Mask:
        """The `keys`, and every column that is correlated with one of them above 0.9."""
        centred = self.sample - self.sample.mean(axis=0)
        unit = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-300)
        correlations = unit.T @ unit[:, np.flatnonzero(keys)[:_DIMENSIONS]]
        return np.asarray(keys | (np.abs(correlations) > 0.9).any(axis=1))

    def sort_keys(self) -> Mask:
        """The columns that the rows seem to be sorted by, first or within another key."""
        steps = np.diff(self.sample, axis=0)
        ups = np.count_nonzero(steps > 0, axis=0)
        downs = np.count_nonzero(steps < 0, axis=0)
        changes = ups + downs
        one_way = np.minimum(ups, downs) < changes / 4
        # A column of few values goes down as often as up. It is a key if it changes far less than by chance.
        shuffled = np.random.default_rng(0).permutation(self.sample)
        by_chance = np.count_nonzero(np.diff(shuffled, axis=0), axis=0)
        in_runs = (self.distinct <= 4) & (changes < np.minimum(by_chance / 4, 40))
        return np.asarray(one_way | in_runs)


class Labels(NamedTuple):
    """The labels as the tests compare them.

    Attributes:
        classes: Each row's class, numbered from 0. A quantity is cut at its quartiles.
        ranks: For a quantity, each row's rank, from 0 to 1.
        by_class: Whether a rare class matters as much as a common one.
    """

    classes: Indices
    ranks: NDArray[np.float64] | None
    by_class: bool

    @classmethod
    def of(cls, y: NDArray[Any], *, classifies: bool, by_class: bool) -> Self:
        if classifies and y.ndim == 1:
            return cls(np.unique(y, return_inverse=True)[1], None, by_class)
        targets = y.reshape(len(y), -1)[:, :_DIMENSIONS]
        quantity = targets @ np.random.default_rng(0).normal(size=targets.shape[1])
        _, levels, counts = np.unique(quantity, return_inverse=True, return_counts=True)
        ranks = ((counts.cumsum() - counts / 2) / len(y))[levels]
        return cls((4 * ranks).astype(np.int64), ranks, by_class)

    def probes(self, rows: Indices, count: int) -> Indices:
        """Random places among the rows; as many from each class, if the classes matter alike."""
        places = np.random.default_rng(1).permutation(len(rows))
        if self.by_class:
            places = places[np.argsort(self.classes[rows[places]], kind="stable")]
            classes = self.classes[rows[places]]
            turns = np.arange(len(rows)) - np.searchsorted(classes, classes)
            places = places[np.argsort(turns, kind="stable")]
        return places[:count]


class Errors(NamedTuple):
    """How often a row's nearest neighbour has another class.

    Attributes:
        without_relatives: When the row's relatives are hidden.
        without_strangers: When as many strangers of the same classes are.
        standard_error: That of the difference.
        guessing: How often a random row has another class.
    """

    without_relatives: float
    without_strangers: float
    standard_error: float
    guessing: float

    @classmethod
    def of(
        cls, classes: Indices, probes: Indices, without_relatives: Indices, without_strangers: Indices
    ) -> Self:
        """Count them, from each probe's nearest neighbour in the two cases."""
        wrong = classes[without_relatives] != classes[probes]
        wrong_anyway = classes[without_strangers] != classes[probes]
        standard_error = np.std(wrong.astype(float) - wrong_anyway) / math.sqrt(len(probes))
        guessing = 1 - np.mean(np.bincount(classes)[classes[probes]]) / len(classes)
        return cls(float(wrong.mean()), float(wrong_anyway.mean()), float(standard_error), float(guessing))

    @property
    def rise(self) -> float:
        return self.without_relatives - self.without_strangers

    @property
    def standard_errors(self) -> float:
        return self.rise / max(self.standard_error, 1e-9)

    def show_dependence(self, min_rise: float = MIN_RISE) -> bool:
        """Whether the rise is beyond chance, and at least this share of the error of guessing."""
        return self.standard_errors > _MIN_STANDARD_ERRORS and self.rise > min_rise * self.guessing


_UNTESTED = Errors(0, 0, 0, 0)


def errors_within(x: Features, labels: Labels, rows: Indices, key: NDArray[Any], own: slice) -> Errors:
    """Test the rows that share a value of `key`, whose `own` columns are left out of the distance."""
    if len(rows) < MIN_ROWS:
        return _UNTESTED
    rows = rows[np.argsort(key[rows], kind="stable")]
    columns = Columns.of(x, rows)
    keys = np.zeros(len(columns.scale), bool)
    keys[own] = True
    return _errors(columns, ~columns.like(keys), labels, rows, key[rows], reach=0)


def errors_along(x: Features, labels: Labels, rows: Indices, own: slice = slice(0)) -> Errors:
    """Test the rows that are within a twentieth of one another in this sequence.

    Sorting makes neighbours alike too, so sort keys are left out of the distance, as the `own` columns are.
    """
    if len(rows) < MIN_ROWS:
        return _UNTESTED
    if labels.ranks is not None and _is_sorted_quantity(labels.ranks[rows]):
        return _UNTESTED
    columns = Columns.of(x, rows)
    keys = columns.sort_keys()
    keys[own] = True
    reach = _reach(labels.classes[rows])
    return _errors(columns, ~columns.like(keys), labels, rows, np.arange(len(rows)), reach)


def _reach(classes: Indices) -> int:
    """A twentieth of the rows. In a file sorted by its label, that is shared among the changes of label.

    Hiding most of a class would make much of the slightest dependence.
    """
    changes = int(np.count_nonzero(np.diff(classes)))
    is_sorted = 0 < changes < len(np.unique(classes))
    return len(classes) // (20 * changes if is_sorted else 20)


def _is_sorted_quantity(values: NDArray[Any]) -> bool:
    column = Columns.of(values[:, None], np.arange(len(values)))
    return bool(column.distinct[0] > 4 and column.sort_keys()[0])


def _errors(
    columns: Columns, used: Mask, labels: Labels, rows: Indices, key: NDArray[Any], reach: int
) -> Errors:
    """The test itself. `key` rises along the rows, and relatives differ in it by at most `reach`."""
    used = used & (columns.distinct > 1)
    if not used.any():
        return _UNTESTED
    kept = random_runs(len(rows), _MAX_ROWS_FOR_RELATIVES)
    rows = rows[kept]
    key = key[kept]
    classes = labels.classes[rows]
    rng = np.random.default_rng(0)
    points = columns.points(rows, used)
    # Noise breaks the ties between discrete rows, which would otherwise go by their order.
    points += 0.05 * (rng.random(points.shape, np.float32) - 0.5)
    # Each row's stand-in is a random row of its class.
    stand_ins = np.empty(len(rows), np.int64)
    stand_ins[np.argsort(classes, kind="stable")] = np.lexsort((rng.random(len(rows)), classes))

    probes = labels.probes(rows, _MAX_DISTANCES // len(rows))
    starts = np.searchsorted(key, key[probes] - reach, "left")
    ends = np.searchsorted(key, key[probes] + reach, "right")
    nearest = np.empty((2, len(probes)), np.int64)
    for place, distances in enumerate(distances_from(points, probes)):
        relatives = np.arange(starts[place], ends[place])
        nearest[0, place] = _nearest_but(distances, relatives)
        nearest[1, place] = _nearest_but(distances, stand_ins[relatives])
    return Errors.of(classes, probes, nearest[0], nearest[1])


def _nearest_but(distances: NDArray[np.float32], hidden: Indices) -> np.intp:
    visible = distances.copy()
    visible[hidden] = np.inf
    return visible.argmin()


def distances_from(points: NDArray[np.float32], probes: Indices) -> Iterator[NDArray[np.float32]]:
    """For each probe, its squared distance to every other point, less a constant."""
    lengths = np.einsum("ij,ij->i", points, points)
    for block in np.split(probes, range(_BLOCK_PROBES, len(probes), _BLOCK_PROBES)):
        distances = (-2 * points[block]) @ points.T
        distances += lengths
        distances[np.arange(len(block)), block] = np.inf
        yield from distances


def _flat(x: Features, rows: Indices) -> NDArray[np.float32]:
    leaves = [leaf.reshape(len(rows), -1) for leaf in jax.tree.leaves(taken(x, rows))]
    leaves = list(map(_as_coordinates, leaves))
    return np.hstack(leaves) if len(leaves) > 1 else leaves[0]


def _as_coordinates(leaf: NDArray[Any]) -> NDArray[np.float32]:
    # A token's number is no size, so its last byte stands for it. That leaves pixels as they are.
    is_tokens = leaf.dtype == np.int32 and leaf.shape[1] >= _MIN_TOKENS
    return np.asarray(leaf % 256 if is_tokens else leaf, np.float32)


def _chosen(total: int, count: int) -> Indices:
    """At most `count` random places, in order."""
    return np.sort(np.random.default_rng(0).choice(total, min(count, total), replace=False))


def random_runs(total: int, count: int) -> Indices:
    """About `count` places at most, in random runs, so that neighbours stay together."""
    runs = _chosen(math.ceil(total / _RUN_LENGTH), count // _RUN_LENGTH)
    places = (runs[:, None] * _RUN_LENGTH + np.arange(_RUN_LENGTH)).ravel()
    return np.asarray(places[places < total])
