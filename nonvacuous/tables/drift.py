"""Comparing a later table with the certified one, of which a run keeps a few figures for each column.

Those are the schema's mean and deviation, and a range, which is wide and round so as to hold no one's value.
The range only decides when to refuse a prediction, and never what is predicted. So all rows may set it.
"""

import math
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
from nonvacuous.tables.table import Source, Table, TableColumn
from nonvacuous.tables.values import Floats

# The certified range is extended by this many times its width on either side.
_MARGIN_IN_WIDTHS = 5
# A heavy tail may reach further, but by no more than this factor.
_MAX_TAIL_FACTOR = 50
# Positive numbers keep clear of 0 if n times their lowest is over this many medians. Numbers that are spread
# evenly down to 0 do that once in a thousand columns.
_CLEAR_OF_ZERO = 14
# The range of a run that stores none, in standard deviations.
_DEFAULT_RANGE = 50
# In standard deviations of the prior's rows. By Chebyshev's inequality, at most 1/25 of them lay beyond.
_FAR = 5
_SHARE_FAR = _FAR**-2
_SIGNIFICANCE = 1e-4
# The share of rows without a known value, for a run that does not record it.
_DEFAULT_ABSENT = 0.25
_MAX_LISTED = 10
_MAX_IMAGES = 1000


class Range(NamedTuple):
    """From `low` to `high`, without the numbers other than 0 whose size is under `smallest`."""

    low: float
    high: float
    smallest: float = 0.0

    def excludes(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        is_tiny = (np.abs(values) < self.smallest) & (values != 0)
        return np.asarray((values < self.low) | (values > self.high) | is_tiny)


def ranges_of(schema: Schema, values: Values) -> dict[str, Range]:
    """The range that each column of numbers, times or durations may have in a later file."""
    pairs = zip(schema.columns, values, strict=True)
    return {field.name: _range(field, column) for field, column in pairs if isinstance(field, Scaled)}


def _range(field: Scaled, values: NDArray[Any]) -> Range:
    lowest = float(np.nanmin(values))
    highest = float(np.nanmax(values))
    width = (highest - lowest) or abs(highest) or 1
    margin = _MARGIN_IN_WIDTHS * width
    low = lowest - margin
    high = highest + margin
    if isinstance(field, Times):
        # The origin of time is arbitrary, so a time's size means nothing.
        return Range(_round_down(low, margin), _round_up(high, margin))

    # A tail that has reached k times the typical size may well reach k times further.
    typical = _typical_size(values)
    if lowest < 0:
        low = min(low, lowest * min(-lowest / typical, _MAX_TAIL_FACTOR))
    if highest > 0:
        high = max(high, highest * min(highest / typical, _MAX_TAIL_FACTOR))
    smallest = 0.0
    if lowest / typical > _CLEAR_OF_ZERO / np.count_nonzero(~np.isnan(values)):
        smallest = lowest * min(0.1, lowest / typical)
    if smallest:
        smallest = _round_down(smallest, smallest)
    # The further a limit reaches, the rounder it is, or dividing it by the factor would give the extreme.
    low = _round_down(low, max(margin, lowest - low))
    high = _round_up(high, max(margin, high - highest))
    return Range(low, high, smallest)


def _typical_size(values: NDArray[Any]) -> float:
    sizes = np.abs(values[:: max(1, len(values) // 10_000)].astype(np.float64))
    positive = sizes[sizes > 0]
    return float(np.median(positive)) if len(positive) else 1.0


def _round_down(value: float, size: float) -> float:
    """Round down to a multiple of the power of ten that is next below `size`."""
    step = 10.0 ** max(math.floor(math.log10(size)), -300)
    return float(f"{math.floor(value / step) * step:.15g}")


def _round_up(value: float, size: float) -> float:
    return -_round_down(-value, size)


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
    for field, field_values in zip(schema.columns, values, strict=True):
        column = source.column(field.name) if isinstance(source, Table) else None
        if column is not None:
            found += _more_unknown(field, column, field_values)
        if isinstance(field, Scaled):
            found += _outside_range(field, ranges.get(field.name), field_values, source.lines)
            present = _present(field_values)
            found += _other_period(field, present) if isinstance(field, Times) else _moved(field, present)
        if isinstance(field, Numbers) and column is not None:
            found += _gained_percent(field, column)
            # Only a run with ranges is known to have been asked about sentinels.
            if ranges:
                found += _gained_sentinel(field, field_values)
    return sorted(found, key=lambda drift: not drift.plainly)


def refuse_drift(source: Source, found: list[Drift], way_out: str) -> None:
    """Refuse a table that the certificate plainly does not cover."""
    plain = [str(drift) for drift in found if drift.plainly]
    if plain:
        raise InputError(
            f"{source.path} is not like the certified table, so the certificate does not cover it. "
            f"{' '.join(plain[:_MAX_LISTED])} Mend it, or go on with {way_out}."
        )


def _present(values: NDArray[Any]) -> Floats:
    """A column's values that are not missing, or the pixels of the first images."""
    some = values[:_MAX_IMAGES] if values.ndim > 1 else values
    return np.asarray(some[~np.isnan(some)], np.float64)


def _is_significant(count: int, rows: int, share: float) -> bool:
    """Whether so many of the rows are far more than this share explains."""
    return bool(bdtrc(count - 1, rows, share) < _SIGNIFICANCE)


def _more_unknown(field: Field, column: TableColumn, values: NDArray[Any]) -> Iterator[Drift]:
    """Report more rows without a known value than the prior's rows had."""
    if isinstance(field, Categories):
        is_absent = values < 0
        how = f"has unknown values, {counted(column.taken(is_absent))},"
    else:
        is_absent = np.isnan(values)
        how = "is missing or unreadable"
    count = int(is_absent.sum())
    rows = len(is_absent)
    how += f" in {count:,} of {rows:,} rows"

    if field.absent is not None:
        share_before = field.absent
        how += f", against {share_before:.1%} in the certified file"
    elif isinstance(field, Categories) or field.flag:
        share_before = _DEFAULT_ABSENT
    else:
        share_before = 0
    if count and (share_before == 0 or _is_significant(count, rows, share_before)):
        lost_most_values = count / rows > (1 + share_before) / 2
        yield Drift(
            field.name, how, lost_most_values and _is_significant(count, rows, max(share_before, 0.05))
        )


def _outside_range(
    field: Scaled, allowed: Range | None, values: NDArray[Any], lines: NDArray[Any]
) -> Iterator[Drift]:
    if allowed is None:
        reach = _DEFAULT_RANGE * field.scale
        allowed = Range(field.centre - reach, field.centre + reach)
    by_row = values.reshape(len(lines), -1)
    is_outside = allowed.excludes(by_row)
    count = int(is_outside.any(axis=1).sum())
    if not count:
        return
    row, index = np.unravel_index(is_outside.argmax(), is_outside.shape)
    how = f"is far outside the certified range in {count:,} of {len(lines):,} rows, first in row {lines[row]}"
    if not isinstance(field, Times):
        how += f": {by_row[row, index]:.6g}, against {field.centre:.4g} ± {field.scale:.3g}"
    yield Drift(field.name, how, plainly=True)


def _other_period(field: Times, days: Floats) -> Iterator[Drift]:
    deviations = (days - field.centre) / field.scale
    if len(days) and (np.median(deviations) > 1.5 or (np.abs(deviations) > _FAR).any()):
        how = "has dates outside the certified period, which the bound does not cover"
        yield Drift(field.name, how, plainly=False)


def _moved(field: Scaled, values: Floats) -> Iterator[Drift]:
    """Report numbers that are unlike the certified ones as a whole."""
    rows = len(values)
    if not rows:
        return
    deviations = (values - field.centre) / field.scale
    far_count = int(np.sum(np.abs(deviations) > _FAR))
    shift = abs(float(deviations.mean()))
    is_mostly_far = far_count > rows / 2 and _is_significant(far_count, rows, _SHARE_FAR)
    # Numbers in a far smaller unit do not lie far out: they huddle near 0.
    certified_size = max(abs(field.centre), field.scale)
    has_shrunk = rows >= 10 and shift > 0.5 and 0 < np.abs(values).max() < certified_size / 10

    comparison = (
        f"its mean is {values.mean():.4g} ± {values.std():.3g}, "
        f"against {field.centre:.4g} ± {field.scale:.3g} in the certified file"
    )
    if has_shrunk or is_mostly_far:
        yield Drift(field.name, f"seems to have another unit: {comparison}", plainly=True)
    elif far_count > rows / _FAR**2:
        how = f"is over {_FAR} standard deviations out in {far_count:,} of {rows:,} rows: {comparison}"
        yield Drift(field.name, how, plainly=False)
    elif shift > 0.3 + 4 / rows**0.5:
        yield Drift(field.name, f"has moved: {comparison}", plainly=False)


def _gained_sentinel(field: Numbers, values: Floats) -> Iterator[Drift]:
    if "none" in field.missing:
        return
    sentinel = sentinel_in(values)
    if sentinel is not None and (sentinel < 0 or sentinel > field.centre + _FAR * field.scale):
        yield Drift(field.name, f"has {cells.text_of(sentinel)}, which may stand for no value", plainly=True)


def _gained_percent(field: Numbers, column: TableColumn) -> Iterator[Drift]:
    # A run that does not record `absent` does not record units either.
    had_no_percent = field.unit != "%" and field.absent is not None
    if had_no_percent and any("%" in str(cell) for cell in column.sample):
        # 51% stands for 51 or for 0.51. Only the size of the certified numbers can tell.
        were_fractions = abs(field.centre) + field.scale < 1.5
        how = "has % signs, which the certified file lacked. 51% is read as 51, and not as 0.51"
        yield Drift(field.name, how, plainly=were_fractions)


def measured_on(schema: Schema, source: Source, predicted: NDArray[Any]) -> Iterator[str]:
    """Sentences on how the predictions compare with the file's labels, if it has any."""
    labels = labels_of(source, schema.label)
    if labels is None:
        return
    no_labels = words_for_nothing(labels, kept=schema.classes) | set(schema.dropped_labels)
    if rows_with(labels, no_labels).any():
        yield "Some rows have no label, so the error is not reported."
    elif schema.classes:
        yield from _measured_error_rate(schema, labels, predicted)
    else:
        try:
            miss = np.abs(predicted - targets_of(schema, source)).mean()
            yield f"The mean absolute error on these {len(predicted):,} rows is {miss:.4g}, without a cap."
        except InputError as error:
            yield f"The error is not reported. {error}"


def _measured_error_rate(schema: Schema, labels: TableColumn, predicted: NDArray[Any]) -> Iterator[str]:
    numbers = class_numbers(labels, schema.matching, schema.classes)
    loose_numbers = _loose_class_numbers(schema, labels)
    is_loose = (numbers < 0) & (loose_numbers >= 0)
    if is_loose.any():
        yield f"These labels are matched without their punctuation: {counted(labels.taken(is_loose))}."
        numbers = np.where(is_loose, loose_numbers, numbers)
    is_unknown = numbers < 0
    if is_unknown.any():
        unknown = counted(labels.taken(is_unknown))
        yield f"These labels are no certified class, and count as errors: {unknown}."
    wrong = int(np.sum(predicted != numbers))
    yield f"Wrong on {wrong:,} of these {len(predicted):,} rows ({wrong / len(predicted):.2%})."


def _loose_class_numbers(schema: Schema, labels: TableColumn) -> NDArray[np.int32]:
    """Each row's class without regard to punctuation, or −1. All are −1 if classes differ only in it."""
    numbers = {_without_punctuation(name): number for number, name in enumerate(schema.classes)}
    stay_apart = len(numbers.keys() - cells.MISSING) == len(schema.classes)
    if schema.matching == "exact" or not stay_apart:
        numbers = {}
    texts, codes = labels.texts()
    return np.array([numbers.get(_without_punctuation(text), -1) for text in texts], np.int32)[codes]


def _without_punctuation(label: str) -> str:
    return cells.by_value(cells.folded(label).rstrip(".,;:!'\" ").lstrip("'\" "))
