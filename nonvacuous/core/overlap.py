"""Finding out whether inputs that should be fresh were among the rows that a network was certified on."""

import math

import jax
import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr

from nonvacuous.core.features import Batch, Features, blocks, example_of
from nonvacuous.core.randomness import hashed_words

RowHashes = NDArray[np.uint64]
"""One hash for each row. They are never stored, since they would tell a reader who is in the data."""

_FALSE_ALARM = 1e-6


def row_hashes(x: Features) -> RowHashes:
    """Hash each row's features, whatever their shape, as a random linear function of their bits."""
    width = sum(leaf.size for leaf in jax.tree.leaves(example_of(x)))
    factors = hashed_words(b"overlap", width) | np.uint64(1)
    return np.concatenate([_bits(block) @ factors for block in blocks(x)])


def _bits(block: Batch) -> NDArray[np.uint32]:
    # Adding 0 turns −0 into 0.
    leaves = [
        leaf.reshape(len(leaf), -1).astype(np.float32) + np.float32(0) for leaf in jax.tree.leaves(block)
    ]
    return np.hstack(leaves).view(np.uint32)


def overlap_beyond_chance(inputs: RowHashes, known: RowHashes) -> int:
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
