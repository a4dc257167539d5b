"""Comparing a later table with the certified one, of which a run keeps a few figures for each column."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from nonvacuous.checks.figures import validated
from nonvacuous.core.errors import InputError
from nonvacuous.runs.schema import Categories, Field, Numbers, Scaled, Schema, Times
from nonvacuous.tables import cells
from nonvacuous.tables.doubts import sentinel_in
from nonvacuous.tables.examples import Values, targets_of
from nonvacuous.tables.labels import class_numbers, counted, labels_of, rows_with, words_for_nothing
from nonvacuous.tables.ranges import Range, range_around
from nonvacuous.tables.sources import Source
from nonvacuous.tables.table import Column, Table

# In standard deviations of the prior's rows. By Chebyshev's inequality, at most 1/25 of them lay beyond.
_FAR = 5
_CHANCE = 1e-4
_MAX_LISTED = 10
_MAX_IMAGES = 1000


class Drift(NamedTuple):
    """How a column differs from the certified one, and whether that is `plainly` more than chance."""

    column: str
    how: str
    plainly: bool

    def __str__(self) -> str:
        return f"Column {self.column!r} {self.how}."


def drifts(schema: Schema, notes: Mapping[str, Any], source: Source, values: Values) -> list[Drift]:
    """Find missing values, unknown categories, and numbers unlike the certified ones, worst first."""
    ranges = validated(notes.get("ranges", {}), dict[str, Range], "ranges")
    found: list[Drift] = []
    for field, each in zip(schema.columns, values, strict=True):
        column = source.column(field.name) if isinstance(source, Table) else None
        if column is not None:
            found += _unknown(field, column, each)
        if isinstance(field, Scaled):
            found += _outside(field, ranges.get(field.name) or range_around(field), each, source.lines)
            some = (each[:_MAX_IMAGES] if each.ndim > 1 else each).astype(np.float64)
            present = some[~np.isnan(some)]
            found += _later(field, present) if isinstance(field, Times) else _moved(field, present)
        if isinstance(field, Numbers) and column is not None:
            found += _gained_percent(field, column)
            # Only a run with ranges is known to have been asked about such codes.
            found += _gained_code(field, each) if ranges else ()
    return sorted(found, key=lambda drift: not drift.plainly)


def refuse_drift(source: Source, found: list[Drift], way_out: str) -> None:
    """Refuse a table that the certificate plainly does not cover."""
    if plain := [str(drift) for drift in found if drift.plainly]:
        raise InputError(
            f"{source.path} is not like the certified table, so the certificate does not cover it. "
            f"{' '.join(plain[:_MAX_LISTED])} Mend it, or go on with {way_out}."
        )


def _unknown(field: Field, column: Column, values: NDArray[Any]) -> Iterator[Drift]:
    """Report more rows without a known value than the prior's rows had."""
    if isinstance(field, Categories):
        absent, assumed = values < 0, 0.25
        what = f"has unknown values, {counted(column.taken(absent))},"
    else:
        absent, assumed = np.isnan(values), 0.25 if field.flag else 0
        what = "is missing or unreadable"
    before = assumed if field.absent is None else field.absent
    count, rows = int(absent.sum()), len(absent)
    if count and (before == 0 or bdtrc(count - 1, rows, before) < _CHANCE):
        against = "" if field.absent is None else f", against {before:.1%} in the certified file"
        plainly = count / rows > (1 + before) / 2 and bdtrc(count - 1, rows, max(before, 0.05)) < _CHANCE
        yield Drift(field.name, f"{what} in {count:,} of {rows:,} rows{against}", plainly)


def _later(field: Times, days: NDArray[np.float64]) -> Iterator[Drift]:
    away = (days - field.centre) / field.scale
    if len(days) and (np.median(away) > 1.5 or (np.abs(away) > _FAR).any()):
        yield Drift(
            field.name, "has dates outside the certified period, which the bound does not cover", False
        )


def _outside(field: Scaled, allowed: Range, values: NDArray[Any], lines: NDArray[Any]) -> Iterator[Drift]:
    is_outside = allowed.excludes(values).reshape(len(lines), -1)
    if count := int(is_outside.any(axis=1).sum()):
        row, place = np.unravel_index(is_outside.argmax(), is_outside.shape)
        value = values.reshape(len(lines), -1)[row, place]
        how = f"is far outside the certified range in {count:,} of {len(lines):,} rows"
        how += f", first in row {lines[row]}"
        if not isinstance(field, Times):
            how += f": {value:.6g}, against {field.centre:.4g} ± {field.scale:.3g}"
        yield Drift(field.name, how, True)


def _moved(field: Scaled, values: NDArray[np.float64]) -> Iterator[Drift]:
    """Report numbers that are unlike the certified ones as a whole."""
    if not (rows := len(values)):
        return
    away = (values - field.centre) / field.scale
    far = int(np.sum(np.abs(away) > _FAR))
    shift = abs(float(away.mean()))
    # Numbers in a far smaller unit do not lie far out: they huddle near 0.
    shrunk = (
        rows >= 10 and shift > 0.5 and 0 < np.abs(values).max() < max(abs(field.centre), field.scale) / 10
    )
    sizes = f"its mean is {values.mean():.4g} ± {values.std():.3g}, "
    sizes += f"against {field.centre:.4g} ± {field.scale:.3g} in the certified file"
    if shrunk or (2 * far > rows and bdtrc(far - 1, rows, _FAR**-2) < _CHANCE):
        yield Drift(field.name, f"seems to have another unit: {sizes}", True)
    elif far > rows / _FAR**2:
        yield Drift(
            field.name, f"is over {_FAR} standard deviations out in {far:,} of {rows:,} rows: {sizes}", False
        )
    elif shift > 0.3 + 4 / rows**0.5:
        yield Drift(field.name, f"has moved: {sizes}", False)


def _gained_code(field: Numbers, values: NDArray[np.float64]) -> Iterator[Drift]:
    sentinel = None if "none" in field.missing else sentinel_in(values)
    if sentinel is not None and (sentinel < 0 or sentinel > field.centre + _FAR * field.scale):
        yield Drift(field.name, f"has {cells.text_of(sentinel)}, which may stand for no value", True)


def _gained_percent(field: Numbers, column: Column) -> Iterator[Drift]:
    if field.unit != "%" and field.absent is not None and any("%" in str(cell) for cell in column.sample):
        # 51% stands for 51 or for 0.51. Only the size of the certified numbers can tell.
        were_fractions = abs(field.centre) + field.scale < 1.5
        how = "has % signs, which the certified file lacked. 51% is read as 51, and not as 0.51"
        yield Drift(field.name, how, were_fractions)


def measured_on(schema: Schema, source: Source, predicted: NDArray[Any]) -> Iterator[str]:
    """Sentences on how the predictions compare with the file's labels, if it has any."""
    if (labels := labels_of(source, schema.label)) is None:
        return
    rows = len(predicted)
    if rows_with(labels, words_for_nothing(labels, schema.classes) | set(schema.dropped_labels)).any():
        yield "Some rows have no label, so the error is not reported."
    elif schema.classes:
        numbers, said = _matched_labels(schema, labels)
        wrong = int(np.sum(predicted != numbers))
        yield from said
        yield f"Wrong on {wrong:,} of these {rows:,} rows ({wrong / rows:.2%})."
    else:
        try:
            miss = np.abs(predicted - targets_of(schema, source)).mean()
            yield f"The mean absolute error on these {rows:,} rows is {miss:.4g}, without a cap."
        except InputError as error:
            yield f"The error is not reported. {error}"


def _matched_labels(schema: Schema, labels: Column) -> tuple[NDArray[np.int32], list[str]]:
    """A later file's class numbers, with sentences on the labels that were matched loosely, or not at all."""
    numbers = class_numbers(labels, schema.matching, schema.classes)
    places = {_loosely(name): place for place, name in enumerate(schema.classes)}
    said = []
    if schema.matching != "exact" and len(places.keys() - cells.MISSING) == len(schema.classes):
        texts, codes = labels.texts()
        again = np.array([places.get(_loosely(text), -1) for text in texts], np.int32)[codes]
        if (matched := (numbers < 0) & (again >= 0)).any():
            said.append(
                f"These labels are matched without their punctuation: {counted(labels.taken(matched))}."
            )
            numbers = np.where(matched, again, numbers)
    if (unknown := numbers < 0).any():
        said.append(
            f"These labels are no certified class, and count as errors: {counted(labels.taken(unknown))}."
        )
    return numbers, said


def _loosely(label: str) -> str:
    return cells.by_value(cells.folded(label).rstrip(".,;:!'\" ").lstrip("'\" "))
