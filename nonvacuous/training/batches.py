"""Which rows each step of training reads."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.chunks import divided_up
from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.randomness import seed_bytes

# Tuning trains many times on the same few rows, for thousands of epochs, so short shuffles are all kept.
_MAX_SHORT_SHUFFLE = 2048


class Epoch(NamedTuple):
    """The `number` of an epoch, counted from 1, and the steps from `first` up to `end` that start in it."""

    number: int
    first: int
    end: int


@dataclass(frozen=True)
class Batches:
    """Equal batches cut from one shuffle after another.

    A batch may span two shuffles, so every example weighs the same whether or not the size divides n.
    """

    n: int
    size: int
    steps: int

    @classmethod
    def plan(cls, n: int, size: int, *, epochs: int | None = None, steps: int | None = None) -> Self:
        """Batches of `size` from n examples. Exactly one of `epochs` and `steps` says how many."""
        check_count("batch_size", size)
        size = min(int(size), n)
        if epochs is not None and steps is None:
            check_count("epochs", epochs, minimum=0)
            return cls(n, size, divided_up(int(epochs) * n, size))
        if steps is not None and epochs is None:
            check_count("steps", steps, minimum=0, maximum=2**31 - 1)
            return cls(n, size, int(steps))
        raise InputError("Give either epochs or steps, not both.")

    @property
    def longest_epoch(self) -> int:
        """The most steps that start in one epoch."""
        return divided_up(self.n, self.size)

    def epoch_of(self, step: int) -> Epoch:
        """The epoch in which a step starts."""
        finished = step * self.size // self.n
        first = divided_up(finished * self.n, self.size)
        end = divided_up((finished + 1) * self.n, self.size)
        return Epoch(finished + 1, first, min(end, self.steps))

    def opens_an_epoch(self, step: int, count: int) -> NDArray[np.bool_]:
        """Which of `count` steps from `step` on are the first of their epoch."""
        return np.arange(step, step + count, dtype=np.int64) * self.size % self.n < self.size

    def rows(self, seed: tuple[int, ...], step: int, count: int) -> NDArray[np.int32]:
        """The row numbers of `count` batches from `step` on, for a seed from `shuffle_seed`."""
        shuffle = _short_shuffle if self.n <= _MAX_SHORT_SHUFFLE else _long_shuffle
        epoch, offset = divmod(step * self.size, self.n)
        stop = offset + count * self.size
        parts = [
            shuffle(seed, epoch + ahead, self.n)[max(0, offset - start) : stop - start]
            for ahead, start in enumerate(range(0, stop, self.n))
        ]
        return np.concatenate(parts).reshape(count, self.size)


def shuffle_seed(key: jax.Array) -> tuple[int, ...]:
    """The seed of the shuffles that go with a key."""
    return tuple(np.frombuffer(seed_bytes(key, "shuffle"), "<u4").tolist())


def _shuffle(seed: tuple[int, ...], epoch: int, n: int) -> NDArray[np.int32]:
    # JAX shuffles by sorting, which on a CPU takes longer than a small network's epoch.
    return np.random.default_rng([*seed, epoch]).permutation(n).astype(np.int32)


_short_shuffle = functools.lru_cache(maxsize=2048)(_shuffle)
_long_shuffle = functools.lru_cache(maxsize=3)(_shuffle)
