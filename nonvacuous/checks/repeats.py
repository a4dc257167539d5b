"""Finding rows that repeat more often than chance explains, as they do after oversampling.

Discrete features coincide by chance, but then rows that agree in only a part of them are far commoner still.
So the features are cut into parts, and the share of equal pairs of rows is held against two estimates of
chance that come from the parts. It must far exceed both. A smaller excess counts if the copies give away
a label that the nearest different row does not.
"""

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.checks.neighbours import LARGE_RISE, MIN_ROWS, Indices, Labels, errors_within
from nonvacuous.core.randomness import hashed_words
from nonvacuous.inputs.features import Batch, Features, blocks, row_bytes, row_count, row_size, taken
from nonvacuous.inputs.groups import Groups

_PARTS = 8
_PROBED_ROWS = 256
_PROBED_BYTES = 1 << 24
# Features that depend on one another coincide several times as often as independent ones.
_TIMES_HALVES = 10
_TIMES_TREE = 50
# Clean public tables have up to about one copy in a hundred rows.
_MIN_COPIES = 3
_MIN_SHARE = 0.02
# Where more of the plausible rows than this occur, they are bound to recur.
_MAX_OCCUPANCY = 0.25
# Rows that are each rarer than this cannot together hide copies from the test by halves.
_COMMON_SHARE = 1 / _TIMES_HALVES


def running_hashes(x: Features) -> NDArray[np.uint64]:
    """For each row, a linear hash of its first part, of its first two parts, and so on."""
    starts = _starts(x)
    factors = hash_factors(x)
    parts = (np.add.reduceat(row_bits(block) * factors, starts, axis=1) for block in blocks(x))
    return np.concatenate([each.cumsum(axis=1, dtype=np.uint64) for each in parts])


def copy_count(x: Features, labels: Labels, groups: Groups, running: NDArray[np.uint64]) -> int:
    """How many rows repeat an earlier one, or 0 if chance explains them. Rows in one group may repeat."""
    hashes = running[:, -1]
    # A row of zeros stands for an example without features, of which there may well be many.
    kept = np.flatnonzero(hashes)
    if groups is not None:
        kept = first_of_each(hashes + groups.astype(np.uint64), kept)
    tested = kept
    while not _exceed_chance(x, labels, running, tested):
        # A very common row makes chance look large, which would hide the copies of all the others.
        _, values, counts = np.unique(hashes[tested], return_inverse=True, return_counts=True)
        is_common = counts[values] > _COMMON_SHARE * len(tested)
        if not is_common.any():
            return 0
        tested = tested[~is_common]
    return len(kept) - len(first_of_each(hashes, kept))


def _exceed_chance(x: Features, labels: Labels, running: NDArray[np.uint64], kept: Indices) -> bool:
    """Whether these rows repeat more often than chance explains.

    Fewer than √n copies move an error by less than its sampling noise, and are passed over.
    """
    hashes = running[:, -1]
    distinct = first_of_each(hashes, kept)
    strata = labels.classes if labels.by_class else np.zeros(len(hashes), int)
    sizes = np.bincount(strata)
    repeated = np.setdiff1d(kept, distinct, assume_unique=True)
    copies = np.bincount(strata[repeated], minlength=len(sizes))
    min_copies = np.maximum(np.sqrt(sizes), _MIN_SHARE * sizes).clip(_MIN_COPIES)
    if (copies < min_copies).all():
        return False
    by_tree = _by_tree(running[distinct])
    if _matching(hashes[kept]) >= max(_TIMES_HALVES * _by_halves(running[kept]), _TIMES_TREE * by_tree):
        return True
    if len(distinct) < MIN_ROWS or len(distinct) * by_tree > _MAX_OCCUPANCY:
        return False
    _, originals = np.unique(hashes, return_inverse=True)
    errors = errors_within(x, labels, kept, originals, slice(0))
    return errors.show_dependence(LARGE_RISE)


def first_of_each(values: NDArray[np.integer], rows: Indices) -> Indices:
    """Among these rows, the first with each value, in their order."""
    # Most data have no repeats, and a plain sort shows that far quicker than the search does.
    if np.diff(np.sort(values[rows])).all():
        return rows
    return np.sort(rows[np.unique(values[rows], return_index=True)[1]])


def hash_factors(x: Features) -> NDArray[np.uint64]:
    """A random odd number for each feature. A row's hash is the sum of its `row_bits` times these."""
    return hashed_words(b"repeats", row_size(x)) | np.uint64(1)


def row_bits(block: Batch) -> NDArray[np.unsignedinteger]:
    """Each row's features, flattened, with the bits of each as a whole number."""
    # Adding 0 turns −0 into 0.
    leaves = [(leaf + leaf.dtype.type(0)).reshape(len(leaf), -1) for leaf in jax.tree.leaves(block)]
    return np.hstack([leaf.view(f"u{leaf.dtype.itemsize}") for leaf in leaves])


def _starts(x: Features) -> NDArray[np.int64]:
    """Where to cut the columns, so that each part tells rows apart about equally well. Padding does not."""
    wanted = min(_PROBED_ROWS, max(2, _PROBED_BYTES // row_bytes(x)))
    bits = row_bits(taken(x, np.random.default_rng(0).integers(row_count(x), size=wanted)))
    information = np.log(wanted / (1 + np.sum(bits[1:] == bits[:-1], axis=0)))
    before = np.cumsum(information) - information
    return np.unique(np.floor(_PARTS * before / (information.sum() + 1e-9)), return_index=True)[1]


def _by_halves(running: NDArray[np.uint64]) -> float:
    """The chance that two rows are equal, if the two sides of some cut are independent."""
    return min(_matching(first) * _matching(running[:, -1] - first) for first in running.T)


def _by_tree(running: NDArray[np.uint64]) -> float:
    """That chance, if each part depends on one earlier part, as a column does on its own logarithm.

    The rows must be distinct, or copies would pass for such dependence.
    """
    parts = np.diff(running, axis=1, prepend=np.uint64(0)).T
    chance = 1.0
    alone = list(map(_matching, parts))
    for place, part in enumerate(parts):
        given = (_matching(part + parts[other]) / alone[other] for other in range(place) if alone[other])
        chance *= max([alone[place], *given])
    return chance


def _matching(hashes: NDArray[np.uint64]) -> float:
    """The share of the pairs of rows that are equal."""
    counts = np.unique(hashes, return_counts=True)[1].astype(np.float64)
    return float(counts @ (counts - 1)) / max(1, len(hashes) * (len(hashes) - 1))
