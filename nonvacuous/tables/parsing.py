"""The steps from a table to its schema and values, after which its text is no longer needed."""

from typing import Any, NamedTuple

import jax
import pyarrow
from msgspec import structs
from numpy.typing import NDArray

from nonvacuous.core.examples import Rows
from nonvacuous.core.units import Groups, prior_rows
from nonvacuous.storage.schema import Numbers, Schema, Times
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


def parse(whole: Source, reading: Reading, key: jax.Array, share: float) -> Parsed:
    """Give a `share` of the rows to the prior, learn the schema on those, and apply it to all."""
    if isinstance(whole, Table):
        check_rows(whole)
    label = label_name(whole, reading)
    dropped = dropped_labels(required_labels(whole, label), reading)
    source = labelled(whole, label, dropped)
    groups = groups_of(source, reading.group)
    rows = prior_rows(key, len(source.lines), share, groups)
    learnt = learn_schema(source, rows, groups, reading)
    # The values are about to be held beside the text, which is the peak of the whole command.
    pyarrow.default_memory_pool().release_unused()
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
        unlabelled=len(whole.lines) - len(source.lines),
        reading=list(describe_reading(source, schema)),
        in_full=list(describe_reading(source, learnt)),
    )
