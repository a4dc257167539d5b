"""The random split of the examples, or of their groups, between a learnt prior and its bound."""

from dataclasses import dataclass, field, replace
from typing import Any, Self, get_args

import jax
import numpy as np

from nonvacuous.bounds.inequality import MIN_EXAMPLES
from nonvacuous.core.errors import InputError, check_choice, check_count, check_probability
from nonvacuous.core.randomness import hashed_words, seed_bytes
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.groups import Groups, Unit, unit_count, unit_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Split:
    """Which rows or groups a prior learnt from. They follow from a seed, so nobody chose them.

    Attributes:
        seed: Bytes that order them.
        data: The SHA-256 of all the examples and their groups, as bytes.
        total: How many there are.
        size: How many of them are the prior's. The rest are the bound's.
        unit: Whether each is an "example" or a "group".
    """

    seed: Any = field(repr=False)
    data: Any = field(repr=False)
    total: int = field(metadata={"static": True})
    size: int = field(metadata={"static": True})
    unit: Unit = field(default="example", metadata={"static": True})

    @classmethod
    def of(cls, examples: Examples, key: jax.Array, share: float, groups: Groups = None) -> Self:
        total, unit = unit_count(groups, np.arange(len(examples.y))), unit_of(groups)
        size = _size(total, share, unit)
        return cls.stored(seed_bytes(key, "split").hex(), _hash(examples, groups), total, size, unit)

    @classmethod
    def stored(cls, seed: str, data: str, total: int, size: int, unit: Unit = "example") -> Self:
        check_count("The split's total", total)
        check_count("The split's size", size, MIN_EXAMPLES, total - MIN_EXAMPLES)
        check_choice("unit", unit, get_args(Unit))
        seed_bytes, digest = (np.frombuffer(bytes.fromhex(text), np.uint8) for text in (seed, data))
        return cls(seed_bytes, digest, total, size, unit)

    def describe(self) -> dict[str, Any]:
        """The arguments of `stored`."""
        seed, data = (np.asarray(each).tobytes().hex() for each in (self.seed, self.data))
        return {"seed": seed, "data": data, "total": self.total, "size": self.size, "unit": self.unit}

    @property
    def parts(self) -> str:
        """What was split, as a plural."""
        return _PLURALS[self.unit]

    def carried_to(self, examples: Examples, groups: Groups) -> Self:
        """The same split, of a copy of its examples that has another hash, as rounding gives it."""
        return replace(self, data=np.frombuffer(bytes.fromhex(_hash(examples, groups)), np.uint8))

    def rows(self, examples: Examples, groups: Groups = None) -> tuple[Rows, Rows]:
        """The prior's rows and the bound's, if these are the examples and the groups that were split."""
        if self.unit != unit_of(groups):
            raise InputError(
                "The prior was split by groups. Pass the same groups= here, as its bound is about them."
                if groups is None
                else "The prior was split by rows, so it has seen the bound's groups. Learn it with groups=."
            )
        total = unit_count(groups, np.arange(len(examples.y)))
        if total != self.total or _hash(examples, groups) != self.describe()["data"]:
            raise InputError(
                f"The prior was learnt on a part of other data than these {total:,} {self.unit}s. Pass "
                f"all the {self.total:,} that Prior.learn was given, unchanged and in the same order, or "
                f"the prior's {self.parts} cannot be told from the bound's."
            )
        return _parts(np.asarray(self.seed).tobytes(), self.total, self.size, groups)


_PLURALS = {"example": "rows", "group": "groups"}


def _hash(examples: Examples, groups: Groups) -> str:
    """Hash the examples with their labels in one form, so that a prior serves any risk."""
    y = examples.y
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    y = y > 0 if np.isin(y, (-1, 1)).all() else y
    with np.errstate(invalid="ignore"):
        y = whole if ((whole := y.astype(np.int32)) == y).all() else y.astype(np.float32)
    return examples._replace(y=y.ravel() if y.size == len(y) else y).fingerprint(groups)


def prior_rows(key: jax.Array, rows: int, share: float, groups: Groups = None) -> Rows:
    """The rows that `Split.of` gives the prior. They are known before the examples are."""
    total = unit_count(groups, np.arange(rows))
    return _parts(seed_bytes(key, "split"), total, _size(total, share, unit_of(groups)), groups)[0]


def _size(total: int, share: float, unit: Unit) -> int:
    check_probability("The prior's share of the rows", share)
    size = int(total * share)
    if min(size, total - size) < MIN_EXAMPLES:
        raise InputError(
            f"Of {total:,} {_PLURALS[unit]}, the prior would get {size:,} and the bound {total - size:,}. "
            f"Each needs at least {MIN_EXAMPLES}."
        )
    return size


def _parts(seed: bytes, total: int, size: int, groups: Groups) -> tuple[Rows, Rows]:
    chosen = np.zeros(total, bool)
    chosen[np.argsort(hashed_words(seed, total), kind="stable")[:size]] = True
    theirs = chosen if groups is None else chosen[groups]
    return np.flatnonzero(theirs), np.flatnonzero(~theirs)
