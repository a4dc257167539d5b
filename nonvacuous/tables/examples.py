"""Applying a schema: a table or arrays into features and labels, to certify, to predict or to verify."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError
from nonvacuous.core.files import Folder
from nonvacuous.inputs.examples import Examples, numeric_targets
from nonvacuous.inputs.groups import Groups
from nonvacuous.runs.schema import Categories, Field, Numbers, Scaled, Schema, Times
from nonvacuous.tables import limits
from nonvacuous.tables.arrays import ArraySource
from nonvacuous.tables.doubts import Doubt, Notation
from nonvacuous.tables.labels import class_numbers, groups_of, refuse_unlabelled, required_labels, rows_with
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import Source, read_source
from nonvacuous.tables.table import Table
from nonvacuous.tables.values import values_of

Values = Sequence[NDArray[Any]]
"""For each of a schema's columns, its values in their own units."""

# In standard deviations. One stray value then cannot swamp the others, or overflow.
_MAX_DEVIATIONS = 30.0
_BLOCK_CELLS = 1 << 22


def column_values(schema: Schema, source: Source) -> Values:
    if isinstance(source, Table) != (schema.shape is None):
        wanted = "a table" if schema.shape is None else "arrays"
        raise InputError(f"The network was trained on {wanted}, which {source.path} is not.")
    if isinstance(source, Table):
        columns = source.select([field.name for field in schema.columns])
        return [values_of(column, field) for column, field in zip(columns, schema.columns, strict=True)]
    flat = source.x.reshape(len(source.x), -1)
    given, wanted_shape = ([n for n in shape if n > 1] for shape in (source.x.shape[1:], schema.shape or ()))
    if flat.shape[1] != schema.width or (given != wanted_shape and min(len(given), len(wanted_shape)) > 1):
        raise InputError(f"{source.path} has examples of shape {source.x.shape[1:]}, not {schema.shape}.")
    if len(schema.columns) < schema.width:
        # One column serves all the pixels of an image.
        return [flat]
    pairs = zip(schema.columns, flat.T, strict=True)
    return [np.zeros_like(each) if field.name in schema.left_out else each for field, each in pairs]


def features_of(schema: Schema, values: Values) -> NDArray[np.float32]:
    rows = len(values[0])
    limits.check_size("The table", rows * schema.width, limits.MAX_FEATURES, "features in all")
    x = np.empty((rows, schema.width), np.float32)
    step = max(1024, _BLOCK_CELLS // schema.width)
    for start in range(0, rows, step):
        block = slice(start, start + step)
        pairs = zip(schema.columns, values, strict=True)
        x[block] = np.column_stack([_features(field, each[block]) for field, each in pairs])
    return x


def targets_of(schema: Schema, source: Source) -> NDArray[Any]:
    """The class numbers, or the quantities, of a file in which every row has a label."""
    labels = required_labels(source, schema.label)
    if schema.classes:
        return class_numbers(labels, schema.matching, schema.classes)
    if isinstance(source, ArraySource):
        return numeric_targets(source.labels, len(source.x), np.float64)
    if schema.target is None:
        raise InputError(f"The network was trained on arrays, which {source.path} is not.")
    quantities = values_of(labels, schema.target)
    refuse_unlabelled(labels, np.isnan(quantities))
    return quantities


def labelled(source: Source, label: str | None, dropped: Sequence[str]) -> Source:
    """The rows whose labels are none of those that are dropped."""
    absent = rows_with(required_labels(source, label), dropped)
    return source.taken(~absent) if absent.any() and not absent.all() else source


def examples_of(schema: Schema, source: Source) -> tuple[Examples, Groups]:
    """The examples and their groups, in a file that is written as the certified one was."""
    source = labelled(source, schema.label, schema.dropped_labels)
    x = features_of(schema, column_values(schema, source))
    return Examples(x, targets_of(schema, source)), groups_of(source, schema.group)


def known_names(schema: Schema) -> list[str]:
    """The names that the header of a file for this schema holds, if it has one."""
    return [field.name for field in schema.columns] + [schema.label or ""] if schema.layout.header else []


def in_notation_of(schema: Schema, source: Source, reading: Reading) -> Schema:
    """Fit a schema to a later table, which may write its numbers and dates in another way."""
    if not isinstance(source, Table) or schema.shape is not None:
        return schema
    notation = Notation(source, reading)
    columns = source.select([field.name for field in schema.columns])
    fields: list[Field] = []
    for column, field in zip(columns, schema.columns, strict=True):
        if isinstance(field, Numbers):
            field = notation.of_numbers(column, field)
        elif isinstance(field, Times):
            # A year of two digits is within fifty of the certified ones, unless those had two themselves.
            near = min(max(1920 + round(field.centre / 365.25), 1000), 9000)
            field = notation.of_times(
                column, field if "%y" in field.form else structs.replace(field, first_year=near)
            )
        fields.append(field)
    labels = source.find(schema.label or "")
    target = notation.of_numbers(labels, schema.target) if labels and schema.target else schema.target
    return structs.replace(schema, columns=tuple(fields), target=target)


def read_again(schema: Schema, data: Folder) -> tuple[Examples, Groups]:
    """Read the examples and their groups from the certified file, or from a copy in another format."""
    source = read_source(data, schema.layout, label=schema.label, known_names=known_names(schema))
    # The run has answered every question about its own file, and the data's hash shows any other.
    with contextlib.suppress(Doubt):
        schema = in_notation_of(schema, source, Reading(decimal=schema.decimal))
    return examples_of(schema, source)


def _features(field: Field, values: NDArray[Any]) -> NDArray[Any]:
    if isinstance(field, Categories):
        return np.asarray(values[:, None] == np.arange(field.width))
    scaled = _standardised(field, values)
    return np.column_stack([scaled, np.isnan(values)]) if field.flag else scaled


def _standardised(field: Scaled, values: NDArray[Any]) -> NDArray[np.float32]:
    # What overflows is cut off like any other far value.
    with np.errstate(over="ignore"):
        scaled = (values.astype(np.float64) - field.centre) / field.scale
    return np.nan_to_num(np.clip(scaled, -_MAX_DEVIATIONS, _MAX_DEVIATIONS).astype(np.float32), copy=False)
