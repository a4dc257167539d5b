"""Learning a schema from the prior's rows alone: the classes, and each column's type, scale or categories."""

import collections
import datetime
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from msgspec import structs
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.inputs.examples import Rows
from nonvacuous.inputs.groups import Groups
from nonvacuous.runs.schema import (
    Categories,
    Durations,
    Field,
    Matching,
    Measured,
    Numbers,
    Schema,
    Times,
)
from nonvacuous.tables import cells, disclosure
from nonvacuous.tables.doubts import NEARLY_ALL, Notation, check_sentinel, date_forms
from nonvacuous.tables.labels import classes_in, has_fractions, label_name, required_labels
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import Source
from nonvacuous.tables.table import Column, Table
from nonvacuous.tables.values import holds_number, values_of

MAX_CATEGORIES = 100
_MAX_IMAGE_ROWS = 10_000

Reason = str
"""Why a column is left out."""

_Measured = TypeVar("_Measured", bound=Measured)
_TYPED: dict[str, type[Measured]] = {"M": Times, "m": Durations}


def learn_schema(source: Source, rows: Rows, groups: Groups, reading: Reading) -> Schema:
    """Learn the classes, and how each column becomes features, from these rows alone."""
    units = rows if groups is None else groups[rows]
    label = label_name(source, reading)
    labels = required_labels(source, label).taken(rows)
    matching: Matching = "text" if not reading.quantity and has_fractions(labels.texts()[0]) else "value"
    # Arrays are written by programs, which do not vary their spelling.
    if reading.exact_labels or not isinstance(source, Table):
        matching = "exact"
    classes = () if reading.quantity else classes_in(labels, matching, units)
    if not isinstance(source, Table):
        columns, unused = _array_fields(source.x, rows, units)
        return Schema(label, classes, matching, columns, shape=source.x.shape[1:], left_out=unused)
    learner = _Learner(Notation(source, reading), rows, units)
    fields, left_out = _table_fields(source, learner, str(label))
    return Schema(
        label,
        classes,
        matching,
        fields,
        left_out=left_out,
        layout=source.layout,
        decimal=reading.decimal,
        group=reading.group,
        target=learner.target(source.column(str(label))) if reading.quantity else None,
    )


def type_of(column: Column, missing: Collection[str] = ()) -> Measured | None:
    """What a column's cells are, with any unit but no statistics; or None for categories."""
    if column.declared in ("category", "bytes", "lists") or column.kind == "b":
        return None
    if column.kind in "iufMm":
        return _TYPED.get(column.kind, Numbers)(column.name)
    sample = [
        cell for cell in column.sample if not missing or cells.by_value(cells.text_of(cell)) not in missing
    ]
    texts = list(map(cells.text_of, sample))

    def share(is_one: Callable[[Any], bool]) -> float:
        return sum(map(is_one, sample)) / max(1, len(sample))

    units = collections.Counter(cells.unit_split(text)[1] for text in texts)
    if share(holds_number) > 0.5 and not _are_codes(texts):
        signs = (unit for unit, _ in units.most_common() if cells.is_sign(unit))
        return Numbers(column.name, unit=next(signs, None))
    if len(units) == 1 and None not in units:
        return Numbers(column.name, unit=next(iter(units)))
    if share(lambda cell: isinstance(cell, datetime.date)) > NEARLY_ALL or date_forms(column):
        return Times(column.name)
    return Durations(column.name) if share(lambda cell: cells.seconds(cell) is not None) == 1 else None


@dataclass(frozen=True, eq=False)
class _Learner:
    """A table's notation, the prior's rows, and the number of each one's group, or its own."""

    notation: Notation
    rows: Rows
    units: disclosure.Units

    def field(self, column: Column, *, as_text: bool) -> Field | Reason:
        if column.declared == "lists":
            raise InputError(
                f"{column.path} has lists or records in column {column.name!r}. "
                "Give each of their numbers a column, or leave it out with --ignore."
            )
        if column.declared == "bytes":
            return "it holds bytes"
        known = column.taken(self.rows)
        kind = None if as_text else type_of(known, self.notation.reading.missing_in(column.name))
        if kind is None:
            return self._categories(known)
        if isinstance(kind, Numbers) and column.declared == "text":
            # Digits that are declared as text are codes, unless they recur too rarely to be learnt so.
            codes = self._categories(known)
            if isinstance(codes, Categories) and (codes.absent or 0) < 1 - NEARLY_ALL:
                return codes
        return self._measured(column, known, kind)

    def target(self, column: Column) -> Numbers:
        kind = type_of(column.taken(self.rows))
        if not isinstance(kind, Numbers):
            raise InputError(
                f"The label {column.name!r} does not hold numbers, which this risk needs. Is --label right?"
            )
        target = self.notation.of_numbers(column, kind)
        check_sentinel(column, target, values_of(column, target))
        return target

    def _categories(self, known: Column) -> Categories | Reason:
        texts, codes = known.texts()
        names = set(map(cells.caseless, texts))
        # If no number is spelt in two ways, 1.0 in a later file can only mean 1.
        is_plain = len(set(map(cells.by_value, names))) == len(names) and not has_fractions(names)
        matching: Matching = "value" if is_plain else "text"
        merged, keys = pd.factorize(np.array(list(map(cells.KEYS[matching], texts)), object), sort=True)
        codes = merged[codes]
        if disclosure.is_named_as_identifier(known.name, len(keys)):
            return disclosure.IDENTIFIES
        if disclosure.hardly_varies(codes, self.units):
            return disclosure.TOO_FEW
        counts = np.bincount(codes) * disclosure.shared_by_enough(codes, self.units)
        kept = sorted(code for code in np.argsort(-counts, kind="stable")[:MAX_CATEGORIES] if counts[code])
        if not kept:
            return f"none of its values is shared by {disclosure.MIN_UNITS} of the prior's rows or groups"
        absent = 1 - int(counts[kept].sum()) / len(codes)
        return Categories(known.name, tuple(keys[kept]), matching, absent)

    def _measured(self, column: Column, known: Column, field: Measured) -> Measured | Reason:
        if isinstance(field, Times):
            field = self.notation.of_times(column, field)
        if isinstance(field, Numbers):
            field = self.notation.of_numbers(column, field, is_feature=True)
        values = values_of(known, field)
        is_plain = isinstance(field, Numbers) and field.unit is None
        if is_plain and (reason := disclosure.as_identifier(known.name, values, self.rows, self.units)):
            return reason
        return disclosure.TOO_FEW if disclosure.would_disclose(values, self.units) else _scaled(field, values)


def _table_fields(table: Table, learner: _Learner, label: str) -> tuple[tuple[Field, ...], dict[str, Reason]]:
    reading = learner.notation.reading
    table.select(reading.named_columns)
    spoken_for = table.select([label, *filter(None, [reading.group])])
    if len(set(spoken_for)) < len(spoken_for):
        raise InputError(f"The column {label!r} cannot be both the label and the group.")
    ignored = set(table.select(reading.ignore))
    as_text = set(table.select(reading.text))
    learnt: dict[str, Field | Reason] = {}
    for place, column in enumerate(table.columns, 1):
        if column in spoken_for:
            continue
        if column in ignored:
            learnt[column.name] = "it was to be ignored"
        # pandas gives such a name to an index that has none.
        elif column.name and not column.name.startswith("Unnamed: "):
            learnt[column.name] = learner.field(column, as_text=column in as_text)
        elif column.name or column.sample:
            learnt[column.name or f"number {place}"] = "it has no name"
    fields = tuple(each for each in learnt.values() if not isinstance(each, Reason))
    left_out = {name: each for name, each in learnt.items() if isinstance(each, Reason)}
    if not fields:
        reasons = abridged([f"{name!r} is left out, since {why}" for name, why in left_out.items()], 5)
        advice = reasons or "If its cells were not told apart, name the delimiter with --delimiter"
        raise InputError(f"{table.path} has no column to learn from, besides the label {label!r}. {advice}.")
    return fields, left_out


def _array_fields(
    x: NDArray[Any], rows: Rows, units: disclosure.Units
) -> tuple[tuple[Numbers, ...], dict[str, Reason]]:
    """A field for each feature. One that is left out keeps its place, and is always 0."""
    # Pixels share one scale, or those that are nearly always blank would be blown up.
    if x.ndim > 2 or x.dtype == np.uint8:
        return (_scaled(Numbers("all"), x[rows[:: -(-len(rows) // _MAX_IMAGE_ROWS)]]),), {}
    fields, left_out = [], {}
    for place, feature in enumerate(x.reshape(len(x), -1).T):
        field, values = Numbers(str(place)), feature[rows]
        if disclosure.hardly_varies(values, units):
            left_out[field.name] = disclosure.TOO_FEW
        elif reason := disclosure.as_identifier("", values.astype(np.float64), rows, units):
            left_out[field.name] = reason
        fields.append(field if field.name in left_out else _scaled(field, values))
    return tuple(fields), left_out


def _scaled(field: _Measured, values: NDArray[Any]) -> _Measured:
    """Give a field the values' mean and standard deviation. A constant gets the scale 1."""
    absent = np.isnan(values)
    present = values[~absent] if absent.any() else values
    centre = float(np.mean(present, dtype=np.float64))
    deviation = float(np.std(present, dtype=np.float64))
    scale = deviation if deviation > 0 and present.min() < present.max() else 1.0
    return structs.replace(
        field, centre=centre, scale=scale, flag=bool(absent.any()), absent=float(absent.mean())
    )


def _are_codes(texts: list[str]) -> bool:
    """Whether whole numbers stand among many texts such as B/7 3003, as a ticket's codes do."""
    others = {text for text in texts if not text.strip().isdecimal()}
    codes = [text for text in others if re.match(r"\s*[^\W\d]", text) and not cells.is_number(text)]
    return len(codes) >= max(3, len(texts) / 50, 0.8 * len(others)) and any(map(str.isdigit, "".join(codes)))
