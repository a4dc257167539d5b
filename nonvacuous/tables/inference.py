"""Learning a schema from the prior's rows alone: the classes, and each column's type, scale or categories."""

import collections
import datetime
import math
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
from nonvacuous.runs.schema import Categories, Durations, Field, Matching, Measured, Numbers, Schema, Times
from nonvacuous.tables import cells, disclosure
from nonvacuous.tables.doubts import NEARLY_ALL, Notation, check_sentinel, date_forms
from nonvacuous.tables.labels import classes_in, has_fractions, label_name, required_labels
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.table import Source, Table, TableColumn
from nonvacuous.tables.values import values_of

Reason = str
"""Why a column is left out, as the end of a sentence."""

_Measured = TypeVar("_Measured", bound=Measured)

_MAX_CATEGORIES = 100
_MAX_IMAGE_ROWS = 10_000
_FIELD_FOR_STORAGE: dict[str, type[Measured]] = {"number": Numbers, "time": Times, "duration": Durations}


def learn_schema(source: Source, rows: Rows, groups: Groups, reading: Reading) -> Schema:
    """Learn the classes, and how each column becomes features, from these rows alone."""
    subjects = rows if groups is None else groups[rows]
    label = label_name(source, reading)
    labels = required_labels(source, label).taken(rows)
    matching = _label_matching(source, labels, reading)
    classes = () if reading.quantity else classes_in(labels, matching, subjects)
    if not isinstance(source, Table):
        array_fields, left_out = _array_fields(source.x, rows, subjects)
        return Schema(label, classes, matching, array_fields, shape=source.x.shape[1:], left_out=left_out)

    learner = _Learner(Notation(source, reading), rows, subjects)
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


def _label_matching(source: Source, labels: TableColumn, reading: Reading) -> Matching:
    # Arrays are written by programs, which do not vary their spelling.
    if reading.exact_labels or not isinstance(source, Table):
        return "exact"
    if reading.quantity:
        return "value"
    texts, _ = labels.texts()
    return "text" if has_fractions(texts) else "value"


def type_of(column: TableColumn, missing: Collection[str] = ()) -> Measured | None:
    """What a column's cells are, with any unit but no statistics; or None for categories."""
    if column.declared == "category" or column.is_unread or column.storage == "boolean":
        return None
    if column.storage in _FIELD_FOR_STORAGE:
        return _FIELD_FOR_STORAGE[column.storage](column.name)

    sample = column.sample
    if missing:
        sample = [cell for cell in sample if cells.by_value(cells.text_of(cell)) not in missing]
    texts = [cells.text_of(cell) for cell in sample]
    units = collections.Counter(cells.unit_split(text)[1] for text in texts)

    def share(is_one: Callable[[Any], bool]) -> float:
        return sum(map(is_one, sample)) / max(1, len(sample))

    if share(cells.holds_number) > 0.5 and not _are_codes(texts):
        signs = (unit for unit, _ in units.most_common() if cells.is_sign(unit))
        return Numbers(column.name, unit=next(signs, None))
    if len(units) == 1 and None not in units:
        return Numbers(column.name, unit=next(iter(units)))
    if share(lambda cell: isinstance(cell, datetime.date)) > NEARLY_ALL or date_forms(column):
        return Times(column.name)
    if share(lambda cell: cells.seconds(cell) is not None) == 1:
        return Durations(column.name)
    return None


def _are_codes(texts: list[str]) -> bool:
    """Whether whole numbers stand among many texts such as B/7 3003, as a ticket's codes do."""
    others = {text for text in texts if not text.strip().isdecimal()}
    codes = [text for text in others if re.match(r"\s*[^\W\d]", text) and not cells.is_number(text)]
    are_many = len(codes) >= max(3, len(texts) / 50, 0.8 * len(others))
    return are_many and any(character.isdigit() for character in "".join(codes))


@dataclass(frozen=True, eq=False)
class _Learner:
    """Learns a column's field from the prior's rows. Only the notation is found from all the rows."""

    notation: Notation
    rows: Rows
    subjects: disclosure.Subjects

    def field(self, column: TableColumn, *, as_text: bool) -> Field | Reason:
        if column.declared == "lists":
            raise InputError(
                f"{column.path} has lists or records in column {column.name!r}. "
                "Give each of their numbers a column, or leave it out with --ignore."
            )
        if column.declared == "bytes":
            return "it holds bytes"
        prior_cells = column.taken(self.rows)
        field = None if as_text else type_of(prior_cells, self.notation.reading.missing_in(column.name))
        if field is None:
            return self._categories(prior_cells)
        if isinstance(field, Numbers) and column.declared == "text":
            # Digits that are declared as text are codes, unless they recur too rarely to be learnt so.
            codes = self._categories(prior_cells)
            if isinstance(codes, Categories) and (codes.absent or 0) < 1 - NEARLY_ALL:
                return codes
        if isinstance(field, Numbers):
            field = self.notation.of_numbers(column, field, is_feature=True)
        if isinstance(field, Times):
            field = self.notation.of_times(column, field)
        return self._measured(prior_cells, field)

    def target(self, column: TableColumn) -> Numbers:
        field = type_of(column.taken(self.rows))
        if not isinstance(field, Numbers):
            raise InputError(
                f"The label {column.name!r} does not hold numbers, which this risk needs. Is --label right?"
            )
        target = self.notation.of_numbers(column, field)
        check_sentinel(column, target, values_of(column, target))
        return target

    def _categories(self, prior_cells: TableColumn) -> Categories | Reason:
        texts, text_codes = prior_cells.texts()
        matching = _category_matching(texts)
        text_keys = np.array([cells.KEYS[matching](text) for text in texts], object)
        key_codes, keys = pd.factorize(text_keys, sort=True)
        codes = key_codes[text_codes]
        if disclosure.is_named_as_identifier(prior_cells.name, len(keys)):
            return disclosure.IDENTIFIES
        if disclosure.hardly_varies(codes, self.subjects):
            return disclosure.TOO_FEW

        counts = np.where(disclosure.shared_by_enough(codes, self.subjects), np.bincount(codes), 0)
        commonest = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
        kept = sorted(code for code in commonest if counts[code])
        if not kept:
            return f"none of its values is shared by {disclosure.MIN_SUBJECTS} of the prior's rows or groups"
        absent = 1 - int(counts[kept].sum()) / len(codes)
        return Categories(prior_cells.name, tuple(keys[kept]), matching, absent)

    def _measured(self, prior_cells: TableColumn, field: Measured) -> Measured | Reason:
        values = values_of(prior_cells, field)
        if isinstance(field, Numbers) and field.unit is None:
            reason = disclosure.as_identifier(field.name, values, self.rows, self.subjects)
            if reason:
                return reason
        if disclosure.would_disclose(values, self.subjects):
            return disclosure.TOO_FEW
        return _with_statistics(field, values)


def _category_matching(texts: list[str]) -> Matching:
    """If no number is spelt in two ways, 1.0 in a later file can only mean 1."""
    names = set(map(cells.caseless, texts))
    has_one_spelling = len(set(map(cells.by_value, names))) == len(names)
    return "value" if has_one_spelling and not has_fractions(names) else "text"


def _table_fields(table: Table, learner: _Learner, label: str) -> tuple[tuple[Field, ...], dict[str, Reason]]:
    """A field for each column that is a feature, and a reason for each that is not."""
    reading = learner.notation.reading
    # This refuses an option that names no column.
    table.select(reading.named_columns)
    label_column = table.column(label)
    group_column = table.column(reading.group) if reading.group else None
    if label_column is group_column:
        raise InputError(f"The column {label!r} cannot be both the label and the group.")
    ignored = set(table.select(reading.ignore))
    as_text = set(table.select(reading.text))

    learnt: dict[str, Field | Reason] = {}
    for number, column in enumerate(table.columns, 1):
        if column in (label_column, group_column):
            continue
        # pandas writes "Unnamed: 0" above an index that has no name.
        has_name = column.name and not column.name.startswith("Unnamed: ")
        if column in ignored:
            learnt[column.name] = "it was to be ignored"
        elif has_name:
            learnt[column.name] = learner.field(column, as_text=column in as_text)
        elif column.name or column.sample:
            learnt[column.name or f"number {number}"] = "it has no name"

    fields = tuple(field for field in learnt.values() if not isinstance(field, Reason))
    left_out = {name: reason for name, reason in learnt.items() if isinstance(reason, Reason)}
    if not fields:
        reasons = abridged([f"{name!r} is left out, since {reason}" for name, reason in left_out.items()], 5)
        advice = reasons or "If its cells were not told apart, name the delimiter with --delimiter"
        raise InputError(f"{table.path} has no column to learn from, besides the label {label!r}. {advice}.")
    return fields, left_out


def _array_fields(
    x: NDArray[Any], rows: Rows, subjects: disclosure.Subjects
) -> tuple[tuple[Numbers, ...], dict[str, Reason]]:
    """A field for each feature. One that is left out keeps its place, and is always 0."""
    if x.ndim > 2 or x.dtype == np.uint8:
        # Pixels share one scale, or those that are nearly always blank would be blown up.
        some_rows = rows[:: math.ceil(len(rows) / _MAX_IMAGE_ROWS)]
        return (_with_statistics(Numbers("all"), x[some_rows]),), {}

    fields = []
    left_out = {}
    for index, feature in enumerate(x.reshape(len(x), -1).T):
        field = Numbers(str(index))
        values = feature[rows]
        if disclosure.hardly_varies(values, subjects):
            reason: Reason | None = disclosure.TOO_FEW
        else:
            reason = disclosure.as_identifier("", values.astype(np.float64), rows, subjects)
        if reason:
            left_out[field.name] = reason
        else:
            field = _with_statistics(field, values)
        fields.append(field)
    return tuple(fields), left_out


def _with_statistics(field: _Measured, values: NDArray[Any]) -> _Measured:
    """Give a field the values' mean and standard deviation. A constant gets the scale 1."""
    is_absent = np.isnan(values)
    present = values[~is_absent] if is_absent.any() else values
    deviation = float(np.std(present, dtype=np.float64))
    # Rounding can give a constant a deviation above 0.
    varies = deviation > 0 and present.min() < present.max()
    return structs.replace(
        field,
        centre=float(np.mean(present, dtype=np.float64)),
        scale=deviation if varies else 1.0,
        flag=bool(is_absent.any()),
        absent=float(is_absent.mean()),
    )
