"""The independent units: single examples, or groups of rows."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError
from nonvacuous.inputs.examples import Rows

Unit = Literal["example", "group"]

Groups = NDArray[np.int32] | None
"""Each row's group, numbered in the order that they first occur; or None if the rows are independent."""


def checked_groups(groups: Any, rows: int) -> Groups:
    """Number the groups. Their names play no other part."""
    if groups is None:
        return None
    if np.ma.is_masked(groups):
        raise InputError(f"Row {np.argmax(groups.mask)} has no group: it is masked.")
    # NumPy would turn a NaN among texts into the name "nan".
    names = np.asarray(groups, object if isinstance(groups, list | tuple) else None)
    if names.shape not in ((rows,), (rows, 1)):
        raise InputError(f"groups must name each of the {rows:,} rows' group, but has shape {names.shape}.")
    numbers: dict[Any, int] = {}
    try:
        numbered = [numbers.setdefault(name, len(numbers)) for name in names.ravel().tolist()]
    except TypeError as error:
        raise InputError(f"groups must hold names or numbers: {error}.") from error
    for name, number in numbers.items():
        if _is_missing(name):
            raise InputError(f"Row {numbered.index(number)} has no group: it is {name}.")
    return np.array(numbered, np.int32)


def _is_missing(name: Any) -> bool:
    """Whether it is None, NaN, which differs from itself, or pandas' NA, which compares as NA."""
    equals_itself = name == name
    return name is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def unit_of(groups: Groups) -> Unit:
    """What n counts."""
    return "example" if groups is None else "group"


def among(groups: Groups, rows: NDArray[Any]) -> Groups:
    """The groups of these rows."""
    return None if groups is None else groups[rows]


def shares(groups: Groups, rows: int, classes: NDArray[np.int32] | None = None) -> NDArray[np.float64]:
    """Each row's part in the mean over its group, or over its group's rows of its class.

    So a unit's shares add up to 1, and all of them to the number of units.
    """
    if groups is None:
        return np.ones(rows)
    # One number for each pair of a group and a class.
    cells = groups if classes is None else (groups.astype(np.int64) << 32) + classes.astype(np.uint32)
    _, places, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    return np.asarray(1 / sizes[places])


def unit_count(groups: Groups, rows: Rows) -> int:
    """How many units these rows belong to."""
    return len(rows if groups is None else np.unique(groups[rows]))
