"""Finding out whether inputs that should be fresh were among the rows that a network was certified on."""

import math

import jax
import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr

from nonvacuous.checks.repeats import hash_factors, row_bits
from nonvacuous.inputs.features import Batch, Features, blocks

RowHashes = NDArray[np.uint64]
"""One hash for each row. They are never stored, since they would tell a reader who is in the data.

The upper half hashes the row rounded to about two digits, which a copy that lost some decimals still shares.
"""

_FALSE_ALARM = 5e-7
_HALF = np.uint64(32)
# Of the 23 bits in a float32's fraction.
_ROUNDED_BITS = 18


def row_hashes(x: Features) -> RowHashes:
    """Hash each row's features, whatever their shape and type."""
    factors = hash_factors(x)
    return np.concatenate([_hashes(block, factors) for block in blocks(x)])


def _hashes(block: Batch, factors: NDArray[np.uint64]) -> RowHashes:
    bits = row_bits(jax.tree.map(lambda leaf: leaf.astype(np.float32, copy=False), block))
    rounded = (bits + (1 << (_ROUNDED_BITS - 1))) >> _ROUNDED_BITS
    upper = np.einsum("ij,j->i", rounded, factors) << _HALF
    lower = np.einsum("ij,j->i", bits, factors) >> _HALF
    return np.asarray(upper | lower, np.uint64)


def overlap_beyond_chance(inputs: RowHashes, known: RowHashes) -> int:
    """Count the inputs that occur among the known rows, exactly or rounded; or 0, if chance explains them."""
    return _overlap(inputs, known) or _overlap(inputs >> _HALF, known >> _HALF)


def _overlap(inputs: RowHashes, known: RowHashes) -> int:
    """Count the inputs that occur among the known rows; or give 0, if chance explains that many.

    Discrete rows coincide by chance. But if both sets are draws from one distribution, the copies of a row
    fall on either side at random. So this is a permutation test on the number of rows that both sides have.
    """
    _, copies = np.unique(np.concatenate([inputs, known]), return_counts=True)
    copies = copies[copies > 1]
    if not len(copies):
        return 0
    share = len(inputs) / (len(inputs) + len(known))
    expected = np.mean(1 - share**copies - (1 - share) ** copies)
    observed = len(np.intersect1d(inputs, known)) / len(copies)
    # This is the exponent of the Chernoff–Hoeffding bound.
    surprise = len(copies) * (rel_entr(observed, expected) + rel_entr(1 - observed, 1 - expected))
    if observed <= expected or surprise < -math.log(_FALSE_ALARM):
        return 0
    return int(np.isin(inputs, known).sum())
