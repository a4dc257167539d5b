"""Reading a table as the command does, without training."""

from typing import NamedTuple

import numpy as np

from nonvacuous.runs.schema import Layout, Schema
from nonvacuous.tables.doubts import check_rows
from nonvacuous.tables.examples import examples_of, labelled
from nonvacuous.tables.inference import learn_schema
from nonvacuous.tables.labels import dropped_labels, groups_of, label_name, required_labels
from nonvacuous.tables.parsing import describe_left_out, describe_reading
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import read_source
from nonvacuous.tables.table import Table


class Read(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    schema: Schema
    said: str


def read(source, rows=None, **options):
    """Read a path or a table. The schema is learnt on the first `rows`, by default on all."""
    layout = Layout(**{name: options.pop(name) for name in Layout.__struct_fields__ if name in options})
    reading = Reading(**options)
    if not isinstance(source, Table):
        source = read_source(source, layout)
    if isinstance(source, Table):
        check_rows(source)
    label = label_name(source, reading)
    source = labelled(source, label, dropped_labels(required_labels(source, label), reading))
    schema = learn_schema(
        source, np.arange(rows or len(source.lines)), groups_of(source, reading.group), reading
    )
    examples, _ = examples_of(schema, source)
    sentences = [*describe_reading(source, schema), *describe_left_out(schema.left_out)]
    return Read(*examples, schema, " ".join(sentences))


def standardised(values):
    return (np.asarray(values, float) - np.mean(values)) / np.std(values)
