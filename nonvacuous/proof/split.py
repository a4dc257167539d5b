"""The random split of the examples, or of their groups, between a learnt prior and its bound.

The split follows from a seed and the number of units, so nobody chose it. It keeps the hash of the examples,
since on other examples, or the same in another order, the prior's rows could not be told from the bound's.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self, get_args

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.inequality import MIN_EXAMPLES
from nonvacuous.core.errors import InputError, check_choice, check_count, check_probability
from nonvacuous.core.randomness import hashed_words, seed_bytes
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.groups import Groups, Unit, unit_count, unit_of

_PLURALS = {"example": "rows", "group": "groups"}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Split:
    """Which rows or groups a prior learnt from.

    Attributes:
        seed: Bytes that put the units in a random order.
        data: The SHA-256 of all the examples and their groups, as bytes.
        total: How many units there are.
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
        """Give the prior a random `share` of the examples, or of their groups."""
        total = unit_count(groups, np.arange(len(examples.y)))
        size = _prior_size(total, share, unit_of(groups))
        return cls.stored(
            seed_bytes(key, "split").hex(), _hash(examples, groups), total, size, unit_of(groups)
        )

    def rows(self, examples: Examples, groups: Groups = None) -> tuple[Rows, Rows]:
        """The prior's rows and the bound's, if these are the examples and the groups that were split."""
        if self.unit == "group" and groups is None:
            raise InputError(
                "The prior was split by groups. Pass the same groups= here, as its bound is about them."
            )
        if self.unit == "example" and groups is not None:
            raise InputError(
                "The prior was split by rows, so it has seen the bound's groups. Learn it with groups=."
            )
        total = unit_count(groups, np.arange(len(examples.y)))
        if total != self.total or not self.is_of(examples, groups):
            raise InputError(
                f"The prior was learnt on a part of other data than these {total:,} {self.unit}s. Pass "
                f"all the {self.total:,} that it was split from, unchanged and in the same order, or "
                f"the prior's {self.parts} cannot be told from the bound's."
            )
        is_priors = _is_priors(np.asarray(self.seed).tobytes(), self.total, self.size, groups)
        return np.flatnonzero(is_priors), np.flatnonzero(~is_priors)

    def is_of(self, examples: Examples, groups: Groups) -> bool:
        """Whether these are the examples and the groups that were split."""
        return _hash(examples, groups) == _as_hex(self.data)

    @property
    def parts(self) -> str:
        """What was split: "rows" or "groups"."""
        return _PLURALS[self.unit]

    def carried_to(self, examples: Examples, groups: Groups) -> Self:
        """The same split, for the same examples rounded differently. Only a partial `verify` uses it."""
        return replace(self, data=_from_hex(_hash(examples, groups)))

    def describe(self) -> dict[str, Any]:
        """The split as JSON: the arguments of `stored`."""
        return vars(self) | {"seed": _as_hex(self.seed), "data": _as_hex(self.data)}

    @classmethod
    def stored(cls, seed: str, data: str, total: int, size: int, unit: Unit = "example") -> Self:
        """The inverse of `describe`."""
        check_count("The split's total", total)
        check_count("The split's size", size, MIN_EXAMPLES, total - MIN_EXAMPLES)
        check_choice("unit", unit, get_args(Unit))
        return cls(_from_hex(seed), _from_hex(data), total, size, unit)


def prior_rows(key: jax.Array, rows: int, share: float, groups: Groups = None) -> Rows:
    """The rows that `Split.of` gives the prior. They are known before the examples are."""
    total = unit_count(groups, np.arange(rows))
    size = _prior_size(total, share, unit_of(groups))
    return np.flatnonzero(_is_priors(seed_bytes(key, "split"), total, size, groups))


def _is_priors(seed: bytes, total: int, size: int, groups: Groups) -> NDArray[np.bool_]:
    """For each row, whether its unit is among the first `size` in the seed's random order."""
    order = np.argsort(hashed_words(seed, total), kind="stable")
    chosen = np.zeros(total, bool)
    chosen[order[:size]] = True
    return chosen if groups is None else chosen[groups]


def _prior_size(total: int, share: float, unit: Unit) -> int:
    check_probability("The prior's share of the rows", share)
    size = int(total * share)
    if min(size, total - size) < MIN_EXAMPLES:
        raise InputError(
            f"Of {total:,} {_PLURALS[unit]}, the prior would get {size:,} and the bound {total - size:,}. "
            f"Each needs at least {MIN_EXAMPLES}."
        )
    return size


def _hash(examples: Examples, groups: Groups) -> str:
    """Hash the examples with their labels in one form, so that one prior serves any risk."""
    y = examples.y
    is_one_hot = y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()
    if is_one_hot:
        y = y.argmax(axis=1)
    if np.isin(y, (-1, 1)).all():
        y = y > 0
    with np.errstate(invalid="ignore"):
        whole = y.astype(np.int32)
        y = whole if (whole == y).all() else y.astype(np.float32)
    if y.size == len(y):
        y = y.ravel()
    return Examples(examples.x, y).fingerprint(groups)


# A pytree's leaves must be arrays, and JSON needs text.
def _from_hex(text: str) -> NDArray[np.uint8]:
    return np.frombuffer(bytes.fromhex(text), np.uint8)


def _as_hex(array: Any) -> str:
    return np.asarray(array).tobytes().hex()
