"""The one place for doubt: where a file can be read in two ways that give different results, stop and ask.

Each question names a cell, and the option that settles it. Any row may show how the file is written. A file
has one notation, and rows that contradict it are refused, so the bound's rows choose nothing.
What its columns are is learnt elsewhere, from the prior's rows alone.
"""

import datetime
import functools
import itertools
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs

from nonvacuous.core.errors import InputError
from nonvacuous.runs.schema import Mark, Numbers, Times
from nonvacuous.tables import cells
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.table import Column, Table
from nonvacuous.tables.values import Floats, holds_number, readable_numbers

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
NEARLY_ALL = 0.9

# Fewer rows show no pattern for one of them to break.
_MIN_ROWS = 9
_COMPARED_COLUMNS = 8
_SUMMARY_ROWS = 8
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|avg|mean|mittelwert|moyenne)[.:]?")
_SUBTOTALS = ["Subtotal", "subtotal", "SUBTOTAL", "Sub-total", "Sub total", "Zwischensumme"]
_CODE_FOR_MISSING = re.compile(r"-?(9{2,}[0-8]?|8{3,}|7{3,})(\.9+)?")
_LAST_DAY = "9999-12-31"
_SWAP_DAY_AND_MONTH = str.maketrans("dm", "md")
_DATES_TRIED = 5000
_DROP_IT = "Drop that row."


class Doubt(InputError):
    """A question about how to read a table, with its answer on the command line and for a frame in Python."""

    def __init__(self, question: str, option: str = "", in_python: str = "Give the column its type.") -> None:
        super().__init__(f"{question} {option}".strip())
        self.question = question
        self.in_python = in_python


def check_delimiter(path: Path, rows: list[list[str]], delimiter: str) -> None:
    """Ask if a title would be the header under another delimiter, as `a,b` is above `0|1,1|1`."""
    for other in sorted(DELIMITERS.keys() - {delimiter, " "}):
        counts = {"".join(row).count(other) for row in rows}
        if len(counts) == 1 and counts != {0}:
            raise Doubt(
                f"{path} could have {DELIMITERS[other]} or {DELIMITERS[delimiter]} between its cells.",
                "Name the delimiter with --delimiter.",
            )


def is_header(path: Path, line: int, first: list[str], below: list[list[str]]) -> bool:
    """Whether the first row names the columns."""
    below = [row for row in below if len(row) == len(first)]
    filled = [(cell, [row[place] for row in below]) for place, cell in enumerate(first) if cell.strip()]
    numbers = [cell.strip() for cell, _ in filled if cells.is_number(cell)]
    words = [(cell, rest) for cell, rest in filled if not cells.is_number(cell)]
    if any(not cells.is_missing(word) and _share_of_numbers(rest) > 0.5 for word, rest in words):
        return True
    # This is how pandas names columns that have no names.
    countings = [[str(start + step) for step in range(len(numbers))] for start in (0, 1)]
    if len(numbers) > 2 and numbers in countings:
        return True
    recurs = [cells.folded(word) in map(cells.folded, rest) for word, rest in words]
    if all(recurs):
        return False
    if not numbers and not any(recurs):
        return True
    example = (numbers or [word for word, _ in itertools.compress(words, recurs)])[0]
    raise Doubt(
        f"{path}, row {line}: is this row, which holds {example[:40]!r}, a header or an example?",
        "Say so with --header or --no-header.",
    )


def check_rows(table: Table) -> None:
    """Ask about a first or last row that seems to be no example."""
    layout, count = table.layout, len(table.lines)
    if count < _MIN_ROWS:
        return
    numeric = (each for each in table.columns if _share_of_numbers(each.sample) > NEARLY_ALL)
    compared = [
        readable_numbers(each, _mark_shown(each.sample))
        for each in itertools.islice(numeric, _COMPARED_COLUMNS)
    ]
    if layout.header_rows is None and layout.header:
        way_out = "Leave it out with --header-rows 2, or keep it with --header-rows 1."
        if column := _second_header(table):
            raise Doubt(
                f"{column.place(0)} seems to belong to a second header row.",
                f"{way_out} If the row above it is a title, give --skip.",
                _DROP_IT,
            )
        if column := _summary(table, compared, 0, slice(1, None)):
            raise Doubt(
                f"{column.place(0)} is in a row that seems to hold totals or averages.", way_out, _DROP_IT
            )
    if layout.skip_last is not None:
        return
    for column in table.columns:
        is_text = column.declared != "category" and pd.api.types.is_string_dtype(column.cells.dtype)
        if is_text and (found := np.flatnonzero(column.cells.isin(_SUBTOTALS))).size:
            raise Doubt(
                f"{column.place(int(found[0]))} is in a row that seems to hold totals.",
                "Delete such rows, or keep them with --skip-last 0.",
                "Drop such rows, or make the column categorical.",
            )
    for row in range(max(count - _SUMMARY_ROWS, _MIN_ROWS - 1), count):
        if column := _summary(table, compared, row, slice(row)):
            raise Doubt(
                f"{column.place(row)} is in a row that seems to hold totals or averages.",
                f"Leave it out with --skip-last {count - row}, or keep it with --skip-last 0.",
                _DROP_IT,
            )


def _second_header(table: Table) -> Column | None:
    """A column that shows the first row to describe the others: most of its cells are unlike those below."""
    above_numbers, above_categories = {}, {}
    for column in table.taken(slice(200)).columns:
        if not column.taken(slice(1)).sample:
            continue
        first, *rest = column.sample
        if _share_of_numbers(rest) > NEARLY_ALL:
            above_numbers[column] = not holds_number(first)
        elif 0 < 10 * len(set(rest)) <= len(rest):
            above_categories[column] = first not in rest
    if 2 * sum(above_numbers.values()) > len(above_numbers):
        return next(column for column, is_unlike in above_numbers.items() if is_unlike)
    if not above_numbers and len(above_categories) > 1 and all(above_categories.values()):
        return next(iter(above_categories))
    return None


def _summary(table: Table, compared: list[Floats], row: int, others: slice) -> Column | None:
    """A column that shows a row to hold the others' totals or averages, by its numbers or by its name."""
    sums, means, near = [], [], False
    for values in compared:
        value, rest = values[row], values[others]
        rest = rest[np.abs(rest) < np.finfo(np.float32).max]
        if abs(value) < np.finfo(np.float32).max and len(rest) and rest.min() < rest.max():
            is_sum = abs(rest.sum() - value) <= 1e-3 * abs(value)
            from_mean = abs(rest.mean() - value) / rest.std()
            # An ordinary row is rarely larger than all others, or has a value of its own just at the mean.
            sums.append(is_sum and abs(value) > 2 * np.abs(rest).max())
            means.append(from_mean < 0.005 and value not in rest)
            near = near or is_sum or from_mean < 0.05
    texts = {column: column.taken(slice(row, row + 1)).texts()[0][0] for column in table.columns}
    for column, text in texts.items():
        is_called = _SUMMARY.fullmatch(cells.folded(text)) and (column.cells == text).sum() == 1
        if is_called and (near or not all(texts.values())):
            return column
    mostly_sums = any(sums) and 2 * sum(sums) >= len(sums)
    mostly_means = sum(means) >= 2 and 2 * sum(means) > len(means)
    if mostly_sums or mostly_means:
        return next(column for column, text in texts.items() if cells.is_number(text))
    return None


def sentinel_in(values: Floats) -> float | None:
    """A lowest or highest number such as −999, if it stands far from the ordinary ones or alone below 0."""
    present = values[~np.isnan(values)]
    for extreme in (present.min(), present.max()) if len(present) else ():
        if not _is_code(extreme):
            continue
        # Codes such as 998 and 999 come in families.
        ordinary = [value for value in np.unique(present) if not _is_code(value)]
        if len(ordinary) < 2:
            continue
        least, most = ordinary[0], ordinary[-1]
        if max(least - extreme, extreme - most) > 3 * (most - least) or extreme < 0 <= least:
            return float(extreme)
    return None


def _is_code(value: float) -> bool:
    return _CODE_FOR_MISSING.fullmatch(cells.text_of(value)) is not None


def check_sentinel(column: Column, field: Numbers | Times, values: Floats) -> None:
    """Ask about a number or a date that may stand for no value."""
    if "none" in field.missing:
        return
    if isinstance(field, Times):
        text, rows = _LAST_DAY, np.floor(values) == cells.days(_LAST_DAY, "iso")
    elif (sentinel := sentinel_in(values)) is not None:
        text, rows = cells.text_of(sentinel), values == sentinel
    else:
        return
    if rows.any():
        missing, real = (shlex.quote(f"{column.name}={value}") for value in (text, "none"))
        raise Doubt(
            f"{column.place(int(rows.argmax()))} is far from the column's other values.",
            f"If it stands for no value, give --missing {missing}. If it is real, give --missing {real}.",
            f"If it stands for no value, pass missing=[{text!r}]. If it is real, pass missing=['none'].",
        )


@dataclass(frozen=True, eq=False)
class Notation:
    """Finds out how a table's text writes numbers and dates."""

    table: Table
    reading: Reading

    def of_numbers(self, column: Column, field: Numbers, *, is_feature: bool = False) -> Numbers:
        """Set a column's decimal mark and its cells for no value. Any in `field` are the certified file's.

        `is_feature` says that it is yet to be standardised, so that a factor in all its cells does no harm.
        """
        field = structs.replace(field, missing=self._missing(field))
        if column.kind in "iufm":
            return field
        shown = self.reading.decimal or _mark_shown(column.sample)
        return structs.replace(field, mark=shown or self._mark(column, field, is_feature))

    def of_times(self, column: Column, field: Times) -> Times:
        """Set the form of a column's dates, and their century. Those of `field` are the certified file's."""
        first_year = self.reading.first_year or field.first_year
        field = structs.replace(field, first_year=first_year, missing=self._missing(field))
        forms = [] if column.kind == "M" else date_forms(column)
        if self.reading.day_first is not None:
            forms = [form for form in forms if form.startswith("%d") == self.reading.day_first] or forms
        if not forms or field.form in forms:
            # Nothing speaks against the form that it has.
            return field
        distinct, codes = column.distinct()
        days, swapped = (
            np.array([cells.days(cell, form) for cell in distinct], np.float64)
            for form in (forms[0], forms[0].translate(_SWAP_DAY_AND_MONTH) if "%m" in forms[0] else forms[0])
        )
        # Either every date fits both forms, or some fit only the one and some only the other.
        doubtful = np.abs(days - swapped) > 0 if len(forms) > 1 else np.isnan(days) & ~np.isnan(swapped)
        if doubtful.any() and self.reading.day_first is None:
            raise Doubt(
                f"{column.place(int(doubtful[codes].argmax()))} could have the day or the month first.",
                "Say which with --day-first or --month-first.",
            )
        if "%y" in forms[0] and self.reading.first_year is None and _spans_centuries(days):
            raise Doubt(
                f"{column.place(int(np.nanargmax(days[codes])))} could lie in either century.",
                "Give the earliest year that the file can mean, as in --first-year 1930.",
            )
        return structs.replace(field, form=forms[0])

    def _missing(self, field: Numbers | Times) -> tuple[str, ...]:
        return tuple(sorted({*field.missing, *self.reading.missing_in(field.name)}))

    def _mark(self, column: Column, field: Numbers, is_feature: bool) -> Mark | None:
        distinct, codes = column.distinct()
        if shown := _mark_shown(distinct):
            return shown
        fits_both = np.array([len(_marks_in(cell)) == 2 for cell in distinct])
        if not fits_both.any():
            return field.mark
        doubtful = [cells.unit_split(text)[0] for text in itertools.compress(distinct, fits_both)]
        has_whole_numbers = bool((np.abs(readable_numbers(column.taken(~fits_both[codes]), ".")) > 0).any())
        if mark := self._implied_mark(field, doubtful, has_whole_numbers, is_feature):
            return mark
        raise Doubt(
            f"{column.place(int(fits_both[codes].argmax()))} could be a decimal or have thousands.",
            "Name the decimal mark with --decimal . or --decimal ,",
        )

    def _implied_mark(
        self, field: Numbers, doubtful: list[str], has_whole_numbers: bool, is_feature: bool
    ) -> Mark | None:
        """The decimal mark of numbers such as 250.000, if something outside their column leaves no doubt."""
        written: Mark = "," if "," in doubtful[0] else "."
        elsewhere, delimiter = self._mark_elsewhere, self.table.delimiter
        if field.mark:
            # A later file is written as the certified one was, unless its other columns are not.
            return field.mark if elsewhere in (None, field.mark) else None
        if elsewhere not in (None, written):
            # This file writes its decimals otherwise, so these are thousands.
            return elsewhere
        if is_feature and not has_whole_numbers and (written == "." or delimiter == ";"):
            # The two readings give the same features.
            return written
        is_money = cells.is_sign(field.unit) and field.unit != "%"
        if is_money or 2 * sum(text.endswith("00") for text in doubtful) > len(doubtful):
            # Prices are round, and seldom have three decimals.
            return None
        is_usual = written == "." and delimiter == ","
        return written if is_usual or (is_feature and elsewhere == written) else None

    @functools.cached_property
    def _mark_elsewhere(self) -> Mark | None:
        """The decimal mark that the table's columns agree on, if any. A note such as "1,2" says nothing."""
        samples = (column.sample for column in self.table.columns)
        marks = {_mark_shown(sample) for sample in samples if _share_of_numbers(sample) > NEARLY_ALL} - {None}
        return marks.pop() if len(marks) == 1 else None


def date_forms(column: Column) -> list[str]:
    """The forms that read the most of a column's cells as dates, if that is nearly all. 1/2/2024 has two."""
    sample = column.sample
    probes = sample[:: max(1, len(sample) // 5)]
    forms = [form for form in cells.DATE_FORMS if _count_dates(probes, form)]
    forms = [form for form in forms if _count_dates(sample, form) > NEARLY_ALL * len(sample)]
    if len(forms) > 1:
        # One day past the twelfth, anywhere in the column, tells the day from the month.
        distinct = column.distinct()[0]
        counts = [_count_dates(distinct[:: max(1, len(distinct) // _DATES_TRIED)], form) for form in forms]
        forms = [form for form, count in zip(forms, counts, strict=True) if count == max(counts)]
    # Every form reads ISO 8601 too.
    return ["iso"] if "iso" in forms else forms


def _count_dates(some_cells: Iterable[Any], form: str) -> int:
    return sum(cells.days(cell, form) is not None for cell in some_cells)


def _spans_centuries(days: Floats) -> bool:
    """Whether dates, read as lying from 1969 to 2068, reach from long ago into the future."""
    today = (datetime.date.today() - datetime.date(1970, 1, 1)).days
    return bool(np.nanmax(days) > today and np.nanmax(days) - np.nanmin(days) > 30 * 365)


def _marks_in(cell: Any) -> list[Mark]:
    """The decimal marks that fit a text with a point or a comma in it."""
    has_mark = isinstance(cell, str) and ("." in cell or "," in cell)
    bare = cells.unit_split(cell)[0] if has_mark else ""
    return cells.marks_that_fit(bare) if "." in bare or "," in bare else []


def _mark_shown(some_cells: Iterable[Any]) -> Mark | None:
    """The decimal mark of the first cell that is a number under only one."""
    return next((marks[0] for marks in map(_marks_in, some_cells) if len(marks) == 1), None)


def _share_of_numbers(some_cells: Sequence[Any]) -> float:
    present = [cell for cell in some_cells if not (isinstance(cell, str) and cells.is_missing(cell))]
    return sum(map(holds_number, present)) / max(1, len(present))
