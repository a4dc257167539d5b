"""The steps from a table to its schema and values, and the sentences that tell the user how it was read."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import pandas as pd
import pyarrow
from msgspec import structs
from numpy.typing import NDArray

from nonvacuous.core.errors import abridged
from nonvacuous.inputs.examples import Rows
from nonvacuous.inputs.groups import Groups
from nonvacuous.proof.split import prior_rows
from nonvacuous.runs.schema import Categories, Durations, Numbers, Scaled, Schema, Times
from nonvacuous.tables.cells import KEYS, is_number
from nonvacuous.tables.checks import Observed, observed_columns
from nonvacuous.tables.disclosure import TOO_FEW, without_rare_names
from nonvacuous.tables.doubts import check_rows, check_sentinel
from nonvacuous.tables.examples import Values, column_values, labelled, targets_of
from nonvacuous.tables.inference import learn_schema
from nonvacuous.tables.labels import (
    QUANTITY_ADVICE,
    counts_of,
    dropped_labels,
    groups_of,
    label_name,
    required_labels,
)
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.table import Source, Table, TableColumn
from nonvacuous.tables.values import values_of

# A shorter column's memory is not worth a call to the system.
_MANY_ROWS = 100_000
_MANY_CLASSES = 20


class Parsed(NamedTuple):
    """A table's values under the schema that its prior's rows gave.

    Attributes:
        schema: What a run stores.
        prior_rows: The rows that it was learnt on.
        groups: Each row's group, if the user named them.
        values: Those of the schema's columns.
        observed: Every named column, for the checks.
        labels: The labels as they were written.
        targets: The labels as class numbers or quantities.
        unlabelled: How many rows were dropped for want of a label.
        reading: Sentences on how the file was understood. A run stores them, so they quote no rare cell.
        in_full: The same for the file's owner, with the columns' names that a run must not store.
    """

    schema: Schema
    prior_rows: Rows
    groups: Groups
    values: Values
    observed: list[Observed]
    labels: TableColumn
    targets: NDArray[Any]
    unlabelled: int
    reading: list[str]
    in_full: list[str]


def parse(source: Source, reading: Reading, key: jax.Array, share: float) -> Parsed:
    """Give a `share` of the rows to the prior, learn the schema on those, and apply it to all.

    A table's text is the largest thing in memory. If the caller keeps no hold on it, it is freed on the way.
    """
    if isinstance(source, Table):
        check_rows(source)
    row_count = len(source.lines)
    label = label_name(source, reading)
    dropped = dropped_labels(required_labels(source, label), reading)
    source = labelled(source, label, dropped)

    groups = groups_of(source, reading.group)
    rows = prior_rows(key, len(source.lines), share, groups)
    learnt = structs.replace(learn_schema(source, rows, groups, reading), dropped_labels=dropped)

    if isinstance(source, Table):
        # Make the table let go of its columns, so that each one's text is freed as its numbers are read.
        columns = list(source.columns)
        source = replace(source, columns=(required_labels(source, label),))
        _replace_text_by_numbers(columns, learnt)
        source = replace(source, columns=tuple(columns))
    values = column_values(learnt, source)
    schema = learnt
    if isinstance(source, Table):
        _check_sentinels(source, learnt, values)
        schema = without_rare_names(learnt)

    description = list(describe_reading(source, schema))
    return Parsed(
        schema,
        rows,
        groups,
        values,
        observed=list(observed_columns(source, schema, values)),
        labels=required_labels(source, label),
        targets=targets_of(schema, source),
        unlabelled=row_count - len(source.lines),
        reading=[*description, *describe_left_out(schema.left_out, schema.withheld_names)],
        in_full=[*description, *describe_left_out(learnt.left_out)],
    )


def _replace_text_by_numbers(columns: list[TableColumn], schema: Schema) -> None:
    """Read the columns of numbers in place, so that their text and their numbers are not both held."""
    fields = {field.name: field for field in schema.columns if isinstance(field, Numbers)}
    for index, column in enumerate(columns):
        if column.name in fields and column.storage == "text":
            numbers = values_of(column, fields[column.name])
            columns[index] = replace(column, cells=pd.Series(numbers, copy=False))
            if len(numbers) >= _MANY_ROWS:
                pyarrow.default_memory_pool().release_unused()


def _check_sentinels(table: Table, schema: Schema, values: Values) -> None:
    for field, field_values in zip(schema.columns, values, strict=True):
        if isinstance(field, Numbers | Times):
            check_sentinel(table.column(field.name), field, field_values)


def describe_reading(source: Source, schema: Schema) -> Iterator[str]:
    """Say what was recognised in the file, and what its label and its features are.

    Any advice on options is a last sentence of its own, which the report for a reviewer leaves out.
    """
    yield from source.notices
    label = f"The label {schema.label!r}" if schema.label else "The label"
    classes = schema.classes
    if classes:
        yield f"{label} has {len(classes)} classes: {abridged([repr(name) for name in classes], 10)}."
    else:
        yield f"{label} is a quantity, and keeps its own units."
    if len(classes) > _MANY_CLASSES and all(map(is_number, classes)):
        yield f"Each of these numbers is a class, so a near miss is as wrong as any. {QUANTITY_ADVICE}"
    if not isinstance(source, Table):
        return

    merged = _merged_spellings(source.column(str(schema.label)), schema) if classes else []
    if merged:
        listed = abridged(merged, 5)
        yield f"Warning: these count as one class: {listed}. To keep them apart, give --exact-labels."
    if schema.group:
        yield f"Rows with the same {schema.group!r} are one group. That column is no feature."
    yield from _describe_features(schema)


def _merged_spellings(labels: TableColumn, schema: Schema) -> list[str]:
    """For each class that has several spellings, those and their counts."""
    key_of = KEYS[schema.matching]
    spellings = {key_of(name): collections.Counter[str]() for name in schema.classes}
    for text, count in counts_of(labels).items():
        if key_of(text) in spellings:
            spellings[key_of(text)][text.strip()] += count
    return [
        " = ".join(f"{text!r} ({count:,})" for text, count in counts.most_common(4))
        for counts in spellings.values()
        if len(counts) > 1
    ]


def _describe_features(schema: Schema) -> Iterator[str]:
    numbers = [field for field in schema.columns if isinstance(field, Numbers)]
    categories = [repr(field.name) for field in schema.columns if isinstance(field, Categories)]
    yield f"Columns of numbers: {len(numbers)}. Of categories: {abridged(categories, 9) or 0}."

    if schema.target:
        numbers.append(schema.target)
    dates = [f"{field.name!r} ({field.form})" for field in schema.columns if isinstance(field, Times)]
    durations = [repr(field.name) for field in schema.columns if isinstance(field, Durations)]
    flagged = [repr(field.name) for field in schema.columns if isinstance(field, Scaled) and field.flag]
    units = [f"{field.unit} in {field.name!r}" for field in numbers if field.unit]
    commas = [repr(field.name) for field in numbers if field.mark == ","]
    lists = {
        "Dates are points in time, and one that cannot be read is missing:": dates,
        "Durations are in seconds:": durations,
        "Missing values are replaced by the mean, and flagged, in": flagged,
        "Units are dropped:": units,
        "The decimal mark is a comma in": commas,
    }
    for opening, names in lists.items():
        if names:
            yield f"{opening} {abridged(names, 10)}."


def describe_left_out(left_out: Mapping[str, str], withheld_names: int = 0) -> Iterator[str]:
    """Name every column that is no feature with its reason, and count those whose names are withheld."""
    names_by_reason = collections.defaultdict(list)
    for name, reason in left_out.items():
        names_by_reason[reason].append(repr(name))
    for reason, names in names_by_reason.items():
        yield f"Left out, since {reason}: column {', '.join(names)}."
    if withheld_names:
        columns = "1 column" if withheld_names == 1 else f"{withheld_names:,} columns"
        yield f"Left out, since {TOO_FEW}: {columns}. Such names may be people's, and are not stored."
