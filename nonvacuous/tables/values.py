"""Reading a whole column as its entry in the schema says: as numbers, times, durations or categories."""

import contextlib
import decimal
import math
import numbers as numeric_types
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError
from nonvacuous.runs.schema import Categories, Durations, Field, Mark, Matching, Numbers, Times
from nonvacuous.tables import cells
from nonvacuous.tables.table import Column

Floats = NDArray[np.float64]
"""One value for each row, with NaN where it is missing."""

_MICROSECONDS = 1e6


def values_of(column: Column, field: Field) -> NDArray[Any]:
    """Each row's value: a float, or for categories the place among them, which is −1 for any other."""
    if column.declared in ("bytes", "lists"):
        raise InputError(
            f"{column.path}, column {column.name!r}: it holds {column.declared}, not single values."
        )
    match field:
        case Numbers():
            return _numbers(column, field)
        case Times():
            days = _times(column, field)
            stand_ins = np.array([cells.days(text.upper(), field.form) for text in field.missing], np.float64)
            return np.where(np.isin(np.floor(days), np.floor(stand_ins)), np.nan, days)
        case Durations():
            return _durations(column)
        case Categories():
            return places_among(column, field.matching, field.values, -1)


def places_among(
    column: Column, matching: Matching, keys: Sequence[str], otherwise: int
) -> NDArray[np.int32]:
    """Each row's place among the keys of some categories or classes."""
    places = {key: place for place, key in enumerate(keys)}
    key_of = cells.KEYS[matching]
    texts, codes = column.texts()
    return np.array([places.get(key_of(text), otherwise) for text in texts], np.int32)[codes]


def is_typed_number(cell: Any) -> bool:
    return isinstance(cell, numeric_types.Real | decimal.Decimal) and not isinstance(
        cell, bool | np.timedelta64
    )


def holds_number(cell: Any) -> bool:
    return is_typed_number(cell) or (isinstance(cell, str) and cells.is_number(cell))


def readable_numbers(column: Column, mark: Mark | None) -> Floats:
    """A column's numbers, whatever their units. Any other cell counts as missing."""
    values, others = _plain_numbers(column, mark)
    distinct, codes = column.taken(others).distinct()
    values[others] = np.array([_amount(cell, mark)[0] for cell in distinct], np.float64)[codes]
    return values


def _numbers(column: Column, field: Numbers) -> Floats:
    """A column's numbers. A cell that is neither a number in the column's unit, nor missing, is refused."""
    values, others = _plain_numbers(column, field.mark)
    rest = column.taken(others)
    distinct, codes = rest.distinct()
    amounts = []
    for code, cell in enumerate(distinct):
        value, unit = _amount(cell, field.mark)
        if value is None and cells.by_value(cells.text_of(cell)) in field.missing:
            value, unit = math.nan, None
        if cause := _cause_to_refuse(cell, value, unit, field):
            raise InputError(f"{rest.place(int(np.argmax(codes == code)))} {cause}")
        amounts.append((value, unit == "%"))
    is_percentage = np.zeros(len(values), bool)
    values[others], is_percentage[others] = np.array(amounts, np.float64).reshape(-1, 2)[codes].T
    stand_ins = [cells.number(text, ".") for text in field.missing]
    values[np.isin(values, np.array(stand_ins, np.float64))] = np.nan
    _refuse_rows(column, np.abs(values) > np.finfo(np.float32).max, "is not a finite float32.")
    if is_percentage.any():
        _refuse_rows(
            column, ~is_percentage & (np.abs(values) > 0), "lacks the % that others in its column have."
        )
    return values


def _plain_numbers(column: Column, mark: Mark | None) -> tuple[Floats, NDArray[np.intp]]:
    """Read at once the numbers that are typed or plainly written. Also give the other cells' rows."""
    if column.kind in "iufm":
        return _widened(pa.array(column.cells)), np.zeros(0, np.intp)
    if not isinstance(column.cells.array, pd.arrays.ArrowExtensionArray) or column.kind in "Mb":
        return np.full(len(column.cells), np.nan), np.arange(len(column.cells))
    texts = pc.cast(pa.array(column.cells), pa.string())
    if mark != ",":
        # Most columns hold nothing else, and this is three times as quick.
        with contextlib.suppress(pa.ArrowInvalid):
            return _widened(texts), np.zeros(0, np.intp)
    is_plain = pc.match_substring_regex(texts, rf"^-?\d+([{mark or '.'}]\d+)?([eE][-+]?\d+)?$")
    plain = pc.if_else(is_plain, texts, None)
    if mark == ",":
        plain = pc.replace_substring(plain, ",", ".")
    return _widened(plain), np.flatnonzero(~np.asarray(is_plain.fill_null(False)))


def _widened(array: pa.Array) -> Floats:
    if array.type == pa.float32() or pa.types.is_decimal(array.type):
        # It stands for the decimal that it prints as, so that its CSV gives the same features.
        array = array.cast(pa.string())
    elif pa.types.is_duration(array.type):
        array = array.cast(pa.int64())
    return np.array(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _amount(cell: Any, mark: Mark | None) -> tuple[float | None, str | None]:
    """A cell's number and its unit. The number is NaN if it is missing, and None if it is unreadable."""
    if is_typed_number(cell):
        return float(cell), None
    if cells.is_missing(text := cells.text_of(cell)):
        return math.nan, None
    bare, unit = cells.unit_split(text)
    return cells.number(bare, mark or "."), unit


def _cause_to_refuse(cell: Any, value: float | None, unit: str | None, field: Numbers) -> str | None:
    fits_unit = unit in (None, field.unit) or (field.unit is None and cells.is_sign(unit))
    if value is not None and fits_unit:
        return None
    if unit is not None and field.unit is not None and not fits_unit:
        return (
            f"is not in {field.unit}, as this column is. If these are categories, give --text {field.name!r}."
        )
    if fits_unit and cells.marks_that_fit(cells.unit_split(cells.text_of(cell))[0]):
        return f"does not fit this column's decimal mark, {field.mark or '.'!r}."
    return (
        "is not a number, as most of this column is. Mend it, name it with --missing if it stands for no "
        f"value, or read the column as categories with --text {field.name!r}."
    )


def _times(column: Column, field: Times) -> Floats:
    """The days since 1970. A cell that is no date counts as missing."""
    if column.kind == "M":
        moments = pa.array(column.cells).cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return _widened(moments) / _MICROSECONDS / cells.SECONDS_A_DAY
    distinct, codes = column.distinct()
    return np.array([cells.days(cell, field.form, field.first_year) for cell in distinct], np.float64)[codes]


def _durations(column: Column) -> Floats:
    if column.kind == "m":
        return _widened(pa.array(column.cells).cast(pa.duration("us"), safe=False)) / _MICROSECONDS
    distinct, codes = column.distinct()
    values = np.array(list(map(cells.seconds, distinct)), np.float64)
    is_filled = np.array([not cells.is_missing(cells.text_of(cell)) for cell in distinct])
    _refuse_rows(column, (np.isnan(values) & is_filled)[codes], "is not a duration, such as 1:30:00.")
    return values[codes]


def _refuse_rows(column: Column, is_bad: NDArray[np.bool_], cause: str) -> None:
    if is_bad.any():
        raise InputError(f"{column.place(int(is_bad.argmax()))} {cause}")
