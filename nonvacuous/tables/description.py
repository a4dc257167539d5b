"""Telling the user how their file was understood. A run stores this, so it quotes no rare cell."""

import collections
from collections.abc import Iterator, Mapping

from nonvacuous.core.errors import abridged
from nonvacuous.runs.schema import Categories, Durations, Numbers, Scaled, Schema, Times
from nonvacuous.tables.cells import KEYS, is_number
from nonvacuous.tables.labels import QUANTITY, counts_of
from nonvacuous.tables.sources import Source
from nonvacuous.tables.table import Column, Table

_MANY_CLASSES = 20


def describe_reading(source: Source, schema: Schema) -> Iterator[str]:
    yield from source.notices
    label, classes = f"The label {schema.label!r}" if schema.label else "The label", schema.classes
    if classes:
        yield f"{label} has {len(classes)} classes: {abridged(list(map(repr, classes)), 10)}."
    else:
        yield f"{label} is a quantity, and keeps its own units."
    if len(classes) > _MANY_CLASSES and all(map(is_number, classes)):
        yield f"Each of these numbers is a class, so a near miss is as wrong as any. {QUANTITY}"
    if not isinstance(source, Table):
        yield from describe_left_out(schema.left_out)
        return
    if classes and (merged := _merged(source.column(str(schema.label)), schema)):
        yield f"Warning: these count as one class, unless you give --exact-labels: {abridged(merged, 5)}."
    if schema.group:
        yield f"Rows with the same {schema.group!r} are one group. That column is no feature."
    yield from _describe_columns(schema)


def _describe_columns(schema: Schema) -> Iterator[str]:
    numbers = [field for field in schema.columns if isinstance(field, Numbers)]
    categories = [repr(field.name) for field in schema.columns if isinstance(field, Categories)]
    yield f"Columns of numbers: {len(numbers)}. Of categories: {abridged(categories, 9) or 0}."
    numbers += filter(None, [schema.target])
    lists = {
        "Dates are points in time, and one that cannot be read is missing:": [
            f"{field.name!r} ({field.form})" for field in schema.columns if isinstance(field, Times)
        ],
        "Durations are in seconds:": [
            repr(each.name) for each in schema.columns if isinstance(each, Durations)
        ],
        "Missing values are replaced by the mean, and flagged, in": [
            repr(field.name) for field in schema.columns if isinstance(field, Scaled) and field.flag
        ],
        "Units are dropped:": [f"{field.unit} in {field.name!r}" for field in numbers if field.unit],
        "The decimal mark is a comma in": [repr(field.name) for field in numbers if field.mark == ","],
    }
    yield from (f"{words} {abridged(names, 10)}." for words, names in lists.items() if names)
    yield from describe_left_out(schema.left_out)


def describe_left_out(left_out: Mapping[str, str]) -> Iterator[str]:
    """Name every column that is no feature, with its reason."""
    by_reason = collections.defaultdict(list)
    for name, reason in left_out.items():
        by_reason[reason].append(repr(name))
    for reason, names in by_reason.items():
        yield f"Left out, since {reason}: column {', '.join(names)}."


def _merged(labels: Column, schema: Schema) -> list[str]:
    """For each class that has several spellings, those and their counts."""
    key = KEYS[schema.matching]
    spellings = {key(name): collections.Counter[str]() for name in schema.classes}
    for text, count in counts_of(labels).items():
        if key(text) in spellings:
            spellings[key(text)][text.strip()] += count
    several = (counts for counts in spellings.values() if len(counts) > 1)
    return [" = ".join(f"{text!r} ({count:,})" for text, count in each.most_common(4)) for each in several]
