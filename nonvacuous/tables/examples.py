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
from nonvacuous.tables.doubts import NEARLY_ALL, Doubt, Notation, count_dates
from nonvacuous.tables.labels import class_numbers, groups_of, refuse_unlabelled, required_labels, rows_with
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import read_source
from nonvacuous.tables.table import ArraySource, Source, Table, TableColumn
from nonvacuous.tables.values import values_of

Values = Sequence[NDArray[Any]]
"""For each of a schema's columns, its values in their own units."""

# In standard deviations. One stray value then cannot swamp the others, or overflow.
_MAX_DEVIATIONS = 30.0
_BLOCK_CELLS = 1 << 22


def column_values(schema: Schema, source: Source) -> Values:
    """Read each of the schema's columns."""
    is_for_table = schema.shape is None
    if isinstance(source, Table) != is_for_table:
        wanted = "a table" if is_for_table else "arrays"
        raise InputError(f"The network was trained on {wanted}, which {source.path} is not.")
    if isinstance(source, ArraySource):
        return _array_values(schema, source)
    columns = source.select([field.name for field in schema.columns])
    return [values_of(column, field) for column, field in zip(columns, schema.columns, strict=True)]


def _array_values(schema: Schema, source: ArraySource) -> Values:
    flat = source.x.reshape(len(source.x), -1)
    given_sides = [side for side in source.x.shape[1:] if side > 1]
    wanted_sides = [side for side in schema.shape or () if side > 1]
    # An image may come flattened, but not with other sides.
    either_is_flat = min(len(given_sides), len(wanted_sides)) <= 1
    if flat.shape[1] != schema.width or not (either_is_flat or given_sides == wanted_sides):
        raise InputError(f"{source.path} has examples of shape {source.x.shape[1:]}, not {schema.shape}.")
    if len(schema.columns) < schema.width:
        # One column serves all the pixels of an image.
        return [flat]
    pairs = zip(schema.columns, flat.T, strict=True)
    return [np.zeros_like(values) if field.name in schema.left_out else values for field, values in pairs]


def features_of(schema: Schema, values: Values) -> NDArray[np.float32]:
    """Make the network's input, a block of rows at a time to save memory."""
    rows = len(values[0])
    limits.check_size("The table", rows * schema.width, limits.MAX_FEATURES, "features in all")
    x = np.empty((rows, schema.width), np.float32)
    rows_in_a_block = max(1024, _BLOCK_CELLS // schema.width)
    for start in range(0, rows, rows_in_a_block):
        block = slice(start, start + rows_in_a_block)
        pairs = zip(schema.columns, values, strict=True)
        x[block] = np.column_stack([_features(field, column[block]) for field, column in pairs])
    return x


def _features(field: Field, values: NDArray[Any]) -> NDArray[Any]:
    if isinstance(field, Categories):
        return np.asarray(values[:, None] == np.arange(field.width))
    standardised = _standardised(field, values)
    return np.column_stack([standardised, np.isnan(values)]) if field.flag else standardised


def _standardised(field: Scaled, values: NDArray[Any]) -> NDArray[np.float32]:
    # What overflows is cut off like any other far value.
    with np.errstate(over="ignore"):
        deviations = (values.astype(np.float64) - field.centre) / field.scale
    clipped = np.clip(deviations, -_MAX_DEVIATIONS, _MAX_DEVIATIONS).astype(np.float32)
    return np.nan_to_num(clipped, copy=False)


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
    refuse_unlabelled(labels, np.isnan(quantities), are_classes=False)
    return quantities


def labelled(source: Source, label: str | None, dropped: Sequence[str]) -> Source:
    """The rows whose labels are none of those that are dropped."""
    is_dropped = rows_with(required_labels(source, label), dropped)
    if is_dropped.any() and not is_dropped.all():
        return source.taken(~is_dropped)
    return source


def examples_of(schema: Schema, source: Source) -> tuple[Examples, Groups]:
    """The examples and their groups, in a file that is written as the certified one was."""
    source = labelled(source, schema.label, schema.dropped_labels)
    x = features_of(schema, column_values(schema, source))
    return Examples(x, targets_of(schema, source)), groups_of(source, schema.group)


def known_names(schema: Schema) -> list[str]:
    """The names that the header of a file for this schema holds, if it has one."""
    if not schema.layout.header:
        return []
    return [*(field.name for field in schema.columns), schema.label or ""]


def in_notation_of(schema: Schema, source: Source, reading: Reading) -> Schema:
    """Fit a schema to a later table, which may write its numbers and dates in another way."""
    if not isinstance(source, Table) or schema.shape is not None:
        return schema
    notation = Notation(source, reading)
    columns = source.select([field.name for field in schema.columns])
    pairs = zip(columns, schema.columns, strict=True)
    fields = tuple(_field_in_notation(notation, column, field) for column, field in pairs)

    target = schema.target
    labels = source.find(schema.label or "")
    if target and labels:
        target = notation.of_numbers(labels, target)
    return structs.replace(schema, columns=fields, target=target)


def _field_in_notation(notation: Notation, column: TableColumn, field: Field) -> Field:
    if isinstance(field, Numbers):
        return notation.of_numbers(column, field)
    if not isinstance(field, Times):
        return field
    if "%y" not in field.form:
        # The certified years had four digits. Take one of two to lie within fifty years of them.
        certified_year = 1970 + round(field.centre / 365.25)
        field = structs.replace(field, first_year=min(max(certified_year - 50, 1000), 9000))
    return notation.of_times(column, field)


def read_again(schema: Schema, data: Folder) -> tuple[Examples, Groups]:
    """Read the examples and their groups from the certified file, or from a copy in another format."""
    source = read_source(data, schema.layout, label=schema.label, known_names=known_names(schema))
    # The run has answered every question about its own file, and the data's hash shows any other.
    with contextlib.suppress(Doubt):
        adapted = in_notation_of(schema, source, Reading(decimal=schema.decimal))
        pairs = zip(schema.columns, adapted.columns, strict=True)
        fields = tuple(stored if _reads_the_dates(stored, source) else other for stored, other in pairs)
        schema = structs.replace(adapted, columns=fields)
    return examples_of(schema, source)


def _reads_the_dates(field: Field, source: Source) -> bool:
    """Whether a field reads nearly all its dates. A form that read a few more would give other examples."""
    if not (isinstance(field, Times) and isinstance(source, Table)):
        return False
    sample = source.column(field.name).sample
    return count_dates(sample, field.form) > NEARLY_ALL * len(sample)
