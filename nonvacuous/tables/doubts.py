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
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError
from nonvacuous.runs.schema import Mark, Numbers, Times
from nonvacuous.tables import cells
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.table import Table, TableColumn
from nonvacuous.tables.values import Floats, readable_numbers, values_of

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
NEARLY_ALL = 0.9

# Fewer rows show no pattern for one of them to break.
_MIN_ROWS = 9
_FIRST_ROWS = 200
_MAX_COMPARED_COLUMNS = 8
_MAX_SUMMARY_ROWS = 8
_MAX_DATES_TRIED = 5000
_MAX_FLOAT32 = np.finfo(np.float32).max
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|avg|mean|mittelwert|moyenne)[.:]?")
_SUBTOTAL = re.compile(r"sub[- ]?totals?|zwischensumme")
# A spreadsheet writes "North Total" below the rows of "North".
_TOTAL_OF = re.compile(r"(.+) (total|ergebnis)")
_CODE_FOR_MISSING = re.compile(r"-?(9{2,}[0-8]?|8{3,}|7{3,})(\.9+)?")
_LAST_DAY = "9999-12-31"
_SWAP_DAY_AND_MONTH = str.maketrans("dm", "md")


class Doubt(InputError):
    """A question about how to read a table, with its answer on the command line and for a frame in Python."""

    def __init__(self, question: str, option: str = "", in_python: str = "Give the column its type.") -> None:
        super().__init__(f"{question} {option}".strip())
        self.question = question
        self.in_python = in_python


# The delimiter and the header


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
    """Whether the first row, which is on this line of the file, names the columns of the rows below."""
    whole_rows = [row for row in below if len(row) == len(first)]
    numbers = []
    recurring_words = []
    has_unique_word = False
    for index, cell in enumerate(first):
        rest = [row[index] for row in whole_rows]
        if not cell.strip():
            continue
        if cells.is_number(cell):
            numbers.append(cell.strip())
        elif not cells.is_missing(cell) and _share_of_numbers(rest) > 0.5:
            return True
        elif cells.folded(cell) in map(cells.folded, rest):
            recurring_words.append(cell)
        else:
            has_unique_word = True

    # This is how pandas names columns that have no names.
    countings = [[str(start + step) for step in range(len(numbers))] for start in (0, 1)]
    if len(numbers) > 2 and numbers in countings:
        return True
    if not has_unique_word:
        return False
    like_an_example = numbers + recurring_words
    if not like_an_example:
        return True
    raise Doubt(
        f"{path}, row {line}: is this row, which holds {like_an_example[0][:40]!r}, a header or an example?",
        "Say so with --header or --no-header.",
    )


# Rows that are no examples


def check_rows(table: Table) -> None:
    """Ask about a second header row, and about rows of totals or averages."""
    if len(table.lines) < _MIN_ROWS:
        return
    numeric_columns = itertools.islice(filter(_is_numeric, table.columns), _MAX_COMPARED_COLUMNS)
    numbers = [readable_numbers(column, _mark_shown(column.sample)) for column in numeric_columns]
    if table.layout.header and table.layout.header_rows is None:
        _check_first_row(table, numbers)
    # Leaving out a grand total says nothing of the subtotals above it.
    if table.layout.skip_last != 0:
        _check_subtotals(table)
    if table.layout.skip_last is None:
        _check_last_rows(table, numbers)


def _check_first_row(table: Table, numbers: list[Floats]) -> None:
    options = "Leave it out with --header-rows 2, or keep it with --header-rows 1."
    column = _second_header_column(table)
    if column is not None:
        raise Doubt(
            f"{column.cite(0)} seems to belong to a second header row.",
            f"{options} If the row above it is a title, give --skip.",
            "Drop that row.",
        )
    _check_no_summary(table, numbers, 0, slice(1, None), options)


def _check_last_rows(table: Table, numbers: list[Floats]) -> None:
    count = len(table.lines)
    for row in range(max(count - _MAX_SUMMARY_ROWS, _MIN_ROWS - 1), count):
        options = f"Leave it out with --skip-last {count - row}, or keep it with --skip-last 0."
        _check_no_summary(table, numbers, row, slice(row), options)


def _check_subtotals(table: Table) -> None:
    for column in table.columns:
        if column.declared == "category" or column.storage != "text":
            continue
        # Among numbers such a word is refused anyway, and a search of them all would be slow.
        if _share_of_numbers(column.cells.iloc[:_FIRST_ROWS].tolist()) > NEARLY_ALL:
            continue
        is_subtotal = _subtotal_rows(column)
        if is_subtotal.any():
            raise Doubt(
                f"{column.cite_first(is_subtotal)} is in a row that seems to hold totals.",
                "Delete such rows, or keep them with --skip-last 0.",
                "Drop such rows, or make the column categorical.",
            )


def _subtotal_rows(column: TableColumn) -> NDArray[np.bool_]:
    """For each row, whether it is called a subtotal, or the total of the rows above it."""
    distinct, codes = column.distinct()
    names = np.array([cells.text_of(cell).strip().lower() for cell in distinct], object)
    is_subtotal = np.array([_SUBTOTAL.fullmatch(name) is not None for name in names])[codes]

    totalled = np.array([match and match[1] for match in map(_TOTAL_OF.fullmatch, names)], object)
    rows = np.flatnonzero(totalled.astype(bool)[codes])
    # "Bilirubin total" is a category like "Bilirubin", and follows it only now and then.
    if (totalled[codes[rows]] == names[codes[rows - 1]]).sum() > len(rows) / 2:
        is_subtotal[rows] = True
    return is_subtotal


def _second_header_column(table: Table) -> TableColumn | None:
    """A column that shows the first row to describe the others: most of its cells are unlike those below."""
    numeric = []
    categorical = []
    unlike = []
    for column in table.taken(slice(_FIRST_ROWS)).columns:
        if cells.is_missing(column.text_at(0)):
            continue
        first, *rest = column.sample
        if _share_of_numbers(rest) > NEARLY_ALL:
            numeric.append(column)
            if not cells.holds_number(first):
                unlike.append(column)
        elif 0 < len(set(rest)) <= len(rest) / 10:
            categorical.append(column)

    if numeric:
        return unlike[0] if len(unlike) > len(numeric) / 2 else None
    is_new_everywhere = all(column.sample[0] not in column.sample[1:] for column in categorical)
    return categorical[0] if len(categorical) > 1 and is_new_everywhere else None


class _Likeness(NamedTuple):
    """Whether a number is plainly the total or the mean of some others, and whether it could be either."""

    is_total: bool
    is_mean: bool
    could_be: bool


def _likeness(value: float, others: Floats) -> _Likeness | None:
    """Compare a number with the others in its column. None if they are too few or too alike to tell."""
    others = others[np.abs(others) < _MAX_FLOAT32]
    if not (abs(value) < _MAX_FLOAT32 and len(others) and others.min() < others.max()):
        return None
    equals_sum = abs(others.sum() - value) <= 1e-3 * abs(value)
    deviations_from_mean = abs(others.mean() - value) / others.std()
    # An ordinary row is rarely larger than all others, or has a value of its own just at the mean.
    return _Likeness(
        is_total=equals_sum and abs(value) > 2 * np.abs(others).max(),
        is_mean=deviations_from_mean < 0.005 and value not in others,
        could_be=equals_sum or deviations_from_mean < 0.05,
    )


def _check_no_summary(table: Table, numbers: list[Floats], row: int, others: slice, options: str) -> None:
    column = _summary_column(table, numbers, row, others)
    if column is not None:
        question = f"{column.cite(row)} is in a row that seems to hold totals or averages."
        raise Doubt(question, options, "Drop that row.")


def _summary_column(table: Table, numbers: list[Floats], row: int, others: slice) -> TableColumn | None:
    """A column that shows a row to hold the others' totals or averages, by its name or by its numbers."""
    compared = (_likeness(values[row], values[others]) for values in numbers)
    likenesses = [likeness for likeness in compared if likeness is not None]
    texts = {column: column.text_at(row) for column in table.columns}

    has_blanks = not all(texts.values())
    if has_blanks or any(likeness.could_be for likeness in likenesses):
        for column, text in texts.items():
            if _SUMMARY.fullmatch(cells.folded(text)) and (column.cells == text).sum() == 1:
                return column

    totals = sum(likeness.is_total for likeness in likenesses)
    means = sum(likeness.is_mean for likeness in likenesses)
    if totals >= max(1, len(likenesses) / 2) or means > max(1, len(likenesses) / 2):
        return next(column for column, text in texts.items() if cells.is_number(text))
    return None


# Numbers that stand for no value


def sentinel_in(values: Floats) -> float | None:
    """A lowest or highest number such as −999, if it stands far from the ordinary ones or alone below 0."""
    present = values[~np.isnan(values)]
    if not len(present):
        return None
    for extreme in filter(_is_code_for_missing, (present.min(), present.max())):
        # Codes such as 998 and 999 come in families.
        ordinary = [value for value in np.unique(present) if not _is_code_for_missing(value)]
        if len(ordinary) < 2:
            continue
        lowest = ordinary[0]
        highest = ordinary[-1]
        gap = max(lowest - extreme, extreme - highest)
        if gap > 3 * (highest - lowest) or extreme < 0 <= lowest:
            return float(extreme)
    return None


def _is_code_for_missing(value: float) -> bool:
    return _CODE_FOR_MISSING.fullmatch(cells.text_of(value)) is not None


def check_sentinel(column: TableColumn, field: Numbers | Times, values: Floats) -> None:
    """Ask about a number or a date that may stand for no value."""
    if "none" in field.missing:
        return
    if isinstance(field, Times):
        text = _LAST_DAY
        is_sentinel = np.floor(values) == cells.days(_LAST_DAY, "iso")
    else:
        sentinel = sentinel_in(values)
        if sentinel is None:
            return
        text = cells.text_of(sentinel)
        is_sentinel = values == sentinel
    if is_sentinel.any():
        as_missing = shlex.quote(f"{column.name}={text}")
        as_real = shlex.quote(f"{column.name}=none")
        raise Doubt(
            f"{column.cite_first(is_sentinel)} is far from the column's other values.",
            f"If it stands for no value, give --missing {as_missing}. "
            f"If it is real, give --missing {as_real}.",
            f"If it stands for no value, pass missing=[{text!r}]. If it is real, pass missing=['none'].",
        )


# How numbers and dates are written


@dataclass(frozen=True, eq=False)
class Notation:
    """Finds out how a table's text writes numbers and dates, where the user's `reading` does not say."""

    table: Table
    reading: Reading

    def of_numbers(self, column: TableColumn, field: Numbers, *, is_feature: bool = False) -> Numbers:
        """Set a column's decimal mark and its cells for no value. Any in `field` are the certified file's.

        `is_feature` says that it is yet to be standardised, so that a factor in all its cells does no harm.
        """
        field = structs.replace(field, missing=self._missing(field))
        if column.storage in ("number", "duration"):
            return field
        mark = self.reading.decimal or _mark_shown(column.sample) or self._mark(column, field, is_feature)
        return structs.replace(field, mark=mark)

    def of_times(self, column: TableColumn, field: Times) -> Times:
        """Set the form of a column's dates, and their century. Those of `field` are the certified file's."""
        day_first = self.reading.day_first
        first_year = self.reading.first_year or field.first_year
        field = structs.replace(field, first_year=first_year, missing=self._missing(field))
        forms = [] if column.storage == "time" else date_forms(column)
        if day_first is not None:
            forms = [form for form in forms if form.startswith("%d") == day_first] or forms
        if not forms or field.form in forms:
            # Nothing speaks against the form that the field has.
            return field

        form = forms[0]
        days = _days(column, form)
        if day_first is None:
            _check_day_or_month(column, form, days, fits_both=len(forms) > 1)
        if "%y" in form and self.reading.first_year is None:
            _check_century(column, days)
        return structs.replace(field, form=form)

    def _missing(self, field: Numbers | Times) -> tuple[str, ...]:
        return tuple(sorted({*field.missing, *self.reading.missing_in(field.name)}))

    def _mark(self, column: TableColumn, field: Numbers, is_feature: bool) -> Mark | None:
        """The decimal mark of a column whose sample does not show it."""
        distinct, codes = column.distinct()
        shown = _mark_shown(distinct)
        if shown:
            return shown
        fits_both = np.array([len(_marks_in(cell)) == 2 for cell in distinct])
        if not fits_both.any():
            return field.mark

        doubtful = [cells.unit_split(text)[0] for text in itertools.compress(distinct, fits_both)]
        whole_numbers = readable_numbers(column.taken(~fits_both[codes]), ".")
        has_whole_numbers = bool((np.abs(whole_numbers) > 0).any())
        implied = self._implied_mark(field, doubtful, has_whole_numbers, is_feature)
        if implied is None:
            raise Doubt(
                f"{column.cite_first(fits_both[codes])} could be a decimal or have thousands.",
                "Name the decimal mark with --decimal . or --decimal ,",
            )
        return implied

    def _implied_mark(
        self, field: Numbers, doubtful: list[str], has_whole_numbers: bool, is_feature: bool
    ) -> Mark | None:
        """The decimal mark of numbers such as 250.000, if something outside their column leaves no doubt."""
        written: Mark = "," if "," in doubtful[0] else "."
        elsewhere = self._mark_elsewhere
        delimiter = self.table.delimiter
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
        are_mostly_round = sum(text.endswith("00") for text in doubtful) > len(doubtful) / 2
        if is_money or are_mostly_round:
            # Prices are round, and seldom have three decimals.
            return None
        is_usual = written == "." and delimiter == ","
        return written if is_usual or (is_feature and elsewhere == written) else None

    @functools.cached_property
    def _mark_elsewhere(self) -> Mark | None:
        """The decimal mark that the table's columns agree on, if any. A note such as "1,2" says nothing."""
        marks = {_mark_shown(column.sample) for column in self.table.columns if _is_numeric(column)}
        marks.discard(None)
        return marks.pop() if len(marks) == 1 else None


def date_forms(column: TableColumn) -> list[str]:
    """The forms that read the most of a column's cells as dates, if that is nearly all. 1/2/2024 has two."""
    sample = column.sample
    # A few cells rule out most forms quickly.
    probes = sample[:: max(1, len(sample) // 5)]
    forms = [form for form in cells.DATE_FORMS if count_dates(probes, form)]
    forms = [form for form in forms if count_dates(sample, form) > NEARLY_ALL * len(sample)]
    if len(forms) > 1:
        # One day past the twelfth, anywhere in the column, tells the day from the month.
        distinct, _ = column.distinct()
        tried = distinct[:: max(1, len(distinct) // _MAX_DATES_TRIED)]
        counts = {form: count_dates(tried, form) for form in forms}
        forms = [form for form in forms if counts[form] == max(counts.values())]
    # Every form reads ISO 8601 too.
    return ["iso"] if "iso" in forms else forms


def count_dates(some_cells: Iterable[Any], form: str) -> int:
    """How many of the cells are dates in this form."""
    return sum(cells.days(cell, form) is not None for cell in some_cells)


def _days(column: TableColumn, form: str) -> Floats:
    return values_of(column, Times(column.name, form=form))


def _check_day_or_month(column: TableColumn, form: str, days: Floats, fits_both: bool) -> None:
    """Ask if the dates fit both orders and differ under them, or if some fit only the other order."""
    if "%m" not in form:
        return
    swapped = _days(column, form.translate(_SWAP_DAY_AND_MONTH))
    is_doubtful = np.abs(days - swapped) > 0 if fits_both else np.isnan(days) & ~np.isnan(swapped)
    if is_doubtful.any():
        raise Doubt(
            f"{column.cite_first(is_doubtful)} could have the day or the month first.",
            "Say which with --day-first or --month-first.",
        )


def _check_century(column: TableColumn, days: Floats) -> None:
    """Ask if the dates, read as lying from 1969 to 2068, reach from long ago into the future."""
    today = (datetime.date.today() - datetime.date(1970, 1, 1)).days
    latest = np.nanmax(days)
    if latest > today and latest - np.nanmin(days) > 30 * 365:
        raise Doubt(
            f"{column.cite_first(days == latest)} could lie in either century.",
            "Give the earliest year that the file can mean, as in --first-year 1930.",
        )


def _marks_in(cell: Any) -> list[Mark]:
    """The decimal marks that fit a text with a point or a comma in its number."""
    if not (isinstance(cell, str) and _has_mark(cell)):
        return []
    bare, _ = cells.unit_split(cell)
    return cells.marks_that_fit(bare) if _has_mark(bare) else []


def _has_mark(text: str) -> bool:
    return "." in text or "," in text


def _mark_shown(some_cells: Iterable[Any]) -> Mark | None:
    """The decimal mark of the first cell that is a number under only one."""
    return next((marks[0] for marks in map(_marks_in, some_cells) if len(marks) == 1), None)


def _is_numeric(column: TableColumn) -> bool:
    return _share_of_numbers(column.sample) > NEARLY_ALL


def _share_of_numbers(some_cells: Sequence[Any]) -> float:
    """The share of numbers among the cells that are not missing."""
    present = [cell for cell in some_cells if not (isinstance(cell, str) and cells.is_missing(cell))]
    return sum(map(cells.holds_number, present)) / max(1, len(present))
