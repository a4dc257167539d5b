"""A table's columns as the checks for dependent rows see them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nonvacuous.runs.schema import Categories, Numbers, Schema, Times
from nonvacuous.tables.cells import caseless, is_missing
from nonvacuous.tables.doubts import date_forms
from nonvacuous.tables.examples import Values
from nonvacuous.tables.inference import type_of
from nonvacuous.tables.sources import Source
from nonvacuous.tables.table import Column, Table
from nonvacuous.tables.values import readable_numbers, values_of


class Observed(NamedTuple):
    """A named column, other than the label and the group. One that is no feature may still identify someone.

    Attributes:
        values: One for each row. For numbers and times (in any unit), float64, with NaN where one is missing.
            For text, integer codes from 0, one for each different value, with −1 where it is missing.
        is_time: Whether they are points in time.
        features: The columns of the network's input that encode it: `slice(0)` if it is left out.
    """

    name: str
    values: NDArray[Any]
    is_time: bool
    features: slice

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "i"

    @property
    def is_feature(self) -> bool:
        return bool(self.features.stop > (self.features.start or 0))


def observed_columns(source: Source, schema: Schema, values: Values) -> Iterator[Observed]:
    """Read the columns one at a time, given the `values` of those in the schema. Arrays have none."""
    if not isinstance(source, Table):
        return
    used, start = {}, 0
    for field, each in zip(schema.columns, values, strict=True):
        used[field.name] = field, each, slice(start, start + field.width)
        start += field.width
    for column in source.columns:
        if column.name in ("", schema.label) or column is source.find(schema.group or ""):
            continue
        if column.name in used:
            field, each, features = used[column.name]
            each = _codes(column) if isinstance(field, Categories) else each
            yield Observed(column.name, each, isinstance(field, Times), features)
        elif column.declared not in ("bytes", "lists"):
            yield _left_out(column)


def _left_out(column: Column) -> Observed:
    """Read a column that is no feature, without asking about its notation."""
    field = type_of(column)
    if isinstance(field, Times):
        form = "iso" if column.kind == "M" else next(iter(date_forms(column)), "iso")
        return Observed(column.name, values_of(column, Times(column.name, form=form)), True, slice(0))
    if isinstance(field, Numbers):
        numbers = readable_numbers(column, None)
        # An ID such as A17 among numbers must not pass for missing, nor two long ones for equal.
        if len(np.unique(numbers)) >= len(np.unique(_codes(column))) and not np.isinf(numbers).any():
            return Observed(column.name, numbers, False, slice(0))
    return Observed(column.name, _codes(column), False, slice(0))


def _codes(column: Column) -> NDArray[np.int32]:
    texts, places = column.texts()
    keys = np.array([None if is_missing(text) else caseless(text) for text in texts], object)
    return np.asarray(pd.factorize(keys)[0][places], np.int32)
