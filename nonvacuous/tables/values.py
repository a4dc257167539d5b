"""Reading a whole column as its entry in the schema says: as numbers, times, durations or categories."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError
from nonvacuous.runs.schema import Categories, Durations, Field, Mark, Matching, Numbers, Times
from nonvacuous.tables import cells
from nonvacuous.tables.table import TableColumn

Floats = NDArray[np.float64]
"""One value for each row, with NaN where it is missing."""

_MICROSECONDS_A_SECOND = 1e6
_NO_ROWS = np.zeros(0, np.intp)


class _Amount(NamedTuple):
    """A cell's number and its unit. The number is NaN if it is missing, and None if it is unreadable."""

    value: float | None
    unit: str | None = None


def values_of(column: TableColumn, field: Field) -> NDArray[Any]:
    """Each row's value: a float, or for categories the index among them, which is −1 for any other."""
    if column.is_unread:
        raise InputError(
            f"{column.path}, column {column.name!r}: it holds {column.declared}, not single values."
        )
    match field:
        case Numbers():
            return _numbers(column, field)
        case Times():
            return _times(column, field)
        case Durations():
            return _durations(column)
        case Categories():
            return indices_among(column, field.matching, field.values, otherwise=-1)


def indices_among(
    column: TableColumn, matching: Matching, keys: Sequence[str], otherwise: int
) -> NDArray[np.int32]:
    """Each row's index among the keys of some categories or classes."""
    indices = {key: index for index, key in enumerate(keys)}
    key_of = cells.KEYS[matching]
    texts, codes = column.texts()
    return np.array([indices.get(key_of(text), otherwise) for text in texts], np.int32)[codes]


def readable_numbers(column: TableColumn, mark: Mark | None) -> Floats:
    """A column's numbers, whatever their units. Any other cell counts as missing."""
    values, other_rows = _plain_numbers(column, mark)
    distinct, codes = column.taken(other_rows).distinct()
    values[other_rows] = np.array([_amount(cell, mark).value for cell in distinct], np.float64)[codes]
    return values


def _numbers(column: TableColumn, field: Numbers) -> Floats:
    """A column's numbers. A cell that is neither a number in the column's unit, nor missing, is refused."""
    values, other_rows = _plain_numbers(column, field.mark)
    amounts, codes = _checked_amounts(column.taken(other_rows), field)
    values[other_rows] = np.array([amount.value for amount in amounts], np.float64)[codes]

    codes_for_missing = np.array([cells.number(text, ".") for text in field.missing], np.float64)
    values[np.isin(values, codes_for_missing)] = np.nan
    _refuse_rows(column, np.abs(values) > np.finfo(np.float32).max, "is not a finite float32.")

    is_percentage = np.zeros(len(values), bool)
    is_percentage[other_rows] = np.array([amount.unit == "%" for amount in amounts], bool)[codes]
    if is_percentage.any():
        _refuse_rows(
            column, ~is_percentage & (np.abs(values) > 0), "lacks the % that others in its column have."
        )
    return values


def _plain_numbers(column: TableColumn, mark: Mark | None) -> tuple[Floats, NDArray[np.intp]]:
    """Read at once the numbers that are typed or plainly written. Also give the other cells' rows."""
    if column.storage in ("number", "duration"):
        return _as_floats(pa.array(column.cells)), _NO_ROWS
    is_arrow = isinstance(column.cells.array, pd.arrays.ArrowExtensionArray)
    if not is_arrow or column.storage in ("time", "boolean"):
        return np.full(len(column.cells), np.nan), np.arange(len(column.cells))

    texts = pc.cast(pa.array(column.cells), pa.string())
    if mark != ",":
        # Most columns hold nothing else, and this is three times as quick.
        with contextlib.suppress(pa.ArrowInvalid):
            return _as_floats(texts), _NO_ROWS
    is_plain = pc.match_substring_regex(texts, rf"^-?\d+([{mark or '.'}]\d+)?([eE][-+]?\d+)?$")
    plain = pc.if_else(is_plain, texts, None)
    if mark == ",":
        plain = pc.replace_substring(plain, ",", ".")
    return _as_floats(plain), np.flatnonzero(~np.asarray(is_plain.fill_null(False)))


def _as_floats(array: pa.Array) -> Floats:
    if array.type == pa.float32() or pa.types.is_decimal(array.type):
        # Such a number stands for the decimal that it prints as, so that its CSV gives the same features.
        array = array.cast(pa.string())
    elif pa.types.is_duration(array.type):
        array = array.cast(pa.int64())
    return np.array(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _checked_amounts(column: TableColumn, field: Numbers) -> tuple[list[_Amount], NDArray[np.intp]]:
    """The amounts in the different cells, and each row's index among them."""
    distinct, codes = column.distinct()
    amounts = []
    for code, cell in enumerate(distinct):
        amount = _amount(cell, field.mark)
        if amount.value is None and cells.by_value(cells.text_of(cell)) in field.missing:
            amount = _Amount(math.nan)
        fault = _fault_in(cell, amount, field)
        if fault:
            raise InputError(f"{column.cite_first(codes == code)} {fault}")
        amounts.append(amount)
    return amounts, codes


def _amount(cell: Any, mark: Mark | None) -> _Amount:
    if cells.is_typed_number(cell):
        return _Amount(float(cell))
    text = cells.text_of(cell)
    if cells.is_missing(text):
        return _Amount(math.nan)
    bare, unit = cells.unit_split(text)
    return _Amount(cells.number(bare, mark or "."), unit)


def _fault_in(cell: Any, amount: _Amount, field: Numbers) -> str | None:
    """Why a cell is no number of this column, as the end of a sentence. None if it is one."""
    fits_unit = amount.unit in (None, field.unit) or (field.unit is None and cells.is_sign(amount.unit))
    if fits_unit and amount.value is not None:
        return None
    if not fits_unit and field.unit is not None:
        return (
            f"is not in {field.unit}, as this column is. If these are categories, give --text {field.name!r}."
        )
    bare, _ = cells.unit_split(cells.text_of(cell))
    if fits_unit and cells.marks_that_fit(bare):
        return f"does not fit this column's decimal mark, {field.mark or '.'!r}."
    return (
        "is not a number, as most of this column is. Mend it, name it with --missing if it stands for no "
        f"value, or read the column as categories with --text {field.name!r}."
    )


def _times(column: TableColumn, field: Times) -> Floats:
    """The days since 1970. A cell that is no date counts as missing."""
    if column.storage == "time":
        microseconds = pa.array(column.cells).cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        days = _as_floats(microseconds) / _MICROSECONDS_A_SECOND / cells.SECONDS_A_DAY
    else:
        distinct, codes = column.distinct()
        days = np.array([cells.days(cell, field.form, field.first_year) for cell in distinct], np.float64)[
            codes
        ]
    days_for_missing = np.array([cells.days(text.upper(), field.form) for text in field.missing], np.float64)
    return np.where(np.isin(np.floor(days), np.floor(days_for_missing)), np.nan, days)


def _durations(column: TableColumn) -> Floats:
    """The seconds. A cell that is neither a duration nor missing is refused."""
    if column.storage == "duration":
        microseconds = pa.array(column.cells).cast(pa.duration("us"), safe=False)
        return _as_floats(microseconds) / _MICROSECONDS_A_SECOND
    distinct, codes = column.distinct()
    seconds = np.array([cells.seconds(cell) for cell in distinct], np.float64)
    is_filled = np.array([not cells.is_missing(cells.text_of(cell)) for cell in distinct])
    _refuse_rows(column, (np.isnan(seconds) & is_filled)[codes], "is not a duration, such as 1:30:00.")
    return seconds[codes]


def _refuse_rows(column: TableColumn, is_bad: NDArray[np.bool_], fault: str) -> None:
    if is_bad.any():
        raise InputError(f"{column.cite_first(is_bad)} {fault}")
