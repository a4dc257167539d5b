"""The steps from a table to its schema and values, after which its text is no longer needed."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import pandas as pd
import pyarrow
from msgspec import structs
from numpy.typing import NDArray

from nonvacuous.inputs.examples import Rows
from nonvacuous.inputs.groups import Groups
from nonvacuous.proof.split import prior_rows
from nonvacuous.runs.schema import Numbers, Schema, Times
from nonvacuous.tables.description import describe_reading
from nonvacuous.tables.disclosure import without_rare_names
from nonvacuous.tables.doubts import check_rows, check_sentinel
from nonvacuous.tables.examples import Values, column_values, labelled, targets_of
from nonvacuous.tables.inference import learn_schema
from nonvacuous.tables.labels import dropped_labels, groups_of, label_name, required_labels
from nonvacuous.tables.observed import Observed, observed_columns
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import Source
from nonvacuous.tables.table import Column, Table
from nonvacuous.tables.values import values_of

# A shorter column's memory is not worth a call to the system.
_MANY_ROWS = 100_000


class Parsed(NamedTuple):
    """A table's values under the schema that its prior's rows gave.

    Attributes:
        labels, targets: The labels as they were written, and as class numbers or quantities.
        unlabelled: How many rows were dropped for want of a label.
        reading: Sentences on how the file was understood, which a run may store.
        in_full: The same for its owner, with the columns' names that a run must not store.
    """

    schema: Schema
    prior_rows: Rows
    groups: Groups
    values: Values
    observed: list[Observed]
    labels: Column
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
    all_rows = len(source.lines)
    label = label_name(source, reading)
    dropped = dropped_labels(required_labels(source, label), reading)
    source = labelled(source, label, dropped)
    groups = groups_of(source, reading.group)
    rows = prior_rows(key, len(source.lines), share, groups)
    learnt = learn_schema(source, rows, groups, reading)
    if isinstance(source, Table):
        columns = list(source.columns)
        source = replace(source, columns=(required_labels(source, label),))
        _replace_text_by_numbers(columns, learnt)
        source = replace(source, columns=tuple(columns))
    values = column_values(learnt, source)
    left_out = learnt.left_out
    if isinstance(source, Table):
        left_out = without_rare_names(left_out)
        for field, each in zip(learnt.columns, values, strict=True):
            if isinstance(field, Numbers | Times):
                check_sentinel(source.column(field.name), field, each)
    schema = structs.replace(learnt, dropped_labels=dropped, left_out=left_out)
    return Parsed(
        schema,
        rows,
        groups,
        values,
        observed=list(observed_columns(source, schema, values)),
        labels=required_labels(source, label),
        targets=targets_of(schema, source),
        unlabelled=all_rows - len(source.lines),
        reading=list(describe_reading(source, schema)),
        in_full=list(describe_reading(source, learnt)),
    )


def _replace_text_by_numbers(columns: list[Column], schema: Schema) -> None:
    """Read the columns of numbers in place, so that their text and their numbers are not both held."""
    fields = {field.name: field for field in schema.columns if isinstance(field, Numbers)}
    for place, column in enumerate(columns):
        if column.name in fields and column.kind in "OU":
            columns[place] = replace(
                column, cells=pd.Series(values_of(column, fields[column.name]), copy=False)
            )
            if len(column.lines) >= _MANY_ROWS:
                pyarrow.default_memory_pool().release_unused()
