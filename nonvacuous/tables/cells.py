"""What one cell means: a name, a missing value, a number with its unit, a point in time or a duration."""

import contextlib
import datetime
import numbers
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from nonvacuous.runs.schema import FIRST_YEAR, Mark, Matching

SPREADSHEET_ERRORS = frozenset({"#n/a", "#ref!", "#div/0!", "#value!", "#name?", "#num!", "#null!"})
MISSING = SPREADSHEET_ERRORS | {"", "?", "-", ".", "na", "n/a", "<na>", "nan", "null", "none", "\\n"}
"""The folded cells that stand for no number."""

DATE_FORMS = (
    *("iso", "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
)
SECONDS_A_DAY = 86_400

_TO_ASCII = str.maketrans("−－．０１２３４５６７８９", "--.0123456789")
# With "," as the decimal mark, the two marks are swapped before the patterns for numbers apply.
_SWAP_MARKS = str.maketrans(".,", ",.")
_PLAIN = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.ASCII)
_WHOLE_AND_FRACTION = re.compile(r"\+?(-?\d+)(?:[.,](\d*?)0*)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(([, '’]\d{3})+|(,\d\d)+,\d{3})(\.\d*)?", re.ASCII)
# As accountants write a negative number. Without decimals, it could as well be a grade or a footnote.
_DEBIT = re.compile(r"\((.*[.,]\d+)\)|(.*[.,]\d+)-")
_CURRENCY = (
    r"[A-Z]{0,3}[$¢-¥฿\u20a0-\u20c0]|Rs\.?|USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|NZD|BRL|MXN|KRW|RUB|SEK|NOK|DKK|"
    r"PLN|CZK|HUF|TRY|ZAR|SGD|HKD|AED|SAR|IDR|NGN"
)
_SIGN = re.compile(rf"%|{_CURRENCY}")
_SIGNED = re.compile(rf"(?:^|(?<=^[-−+(]))({_CURRENCY})\s?|\s?(%|{_CURRENCY})(?=[-)]?$)")
_MEASURE = re.compile(r"(.*\d)(?:\s*([^\W\d_][^\s\d]{0,11}|°\w?)|\s+([^\W\d_]\S{0,11}))")
_TIME_OF_DAY = re.compile(r"[ ,T]+(\d\d?):(\d\d)(?::(\d\d))? ?([ap]m)?$", re.IGNORECASE)
_DURATION = re.compile(r"(?:(-?\d{1,9}) days?,? \+?)?(\d{1,9}):([0-5]\d):([0-5]\d(?:\.\d+)?)", re.ASCII)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
# No measurement or date is longer, and the patterns are slow on long texts.
_MAX_LENGTH = 50


def text_of(cell: Any) -> str:
    """A cell as a name for a category or a column. None, which stands for an empty cell, has no text."""
    if isinstance(cell, float | np.floating):
        return str(cell).removesuffix(".0")
    return "" if cell is None else str(cell)


def caseless(text: str) -> str:
    """Normalise a text, so that outer spaces, letter case and the way Unicode composes it do not matter."""
    return unicodedata.normalize("NFC", text).casefold().strip()


def folded(text: str) -> str:
    """Normalise a text as `caseless` does, and each run of spaces in it.

    >>> from nonvacuous.tables.cells import folded
    >>> folded("  Iris\u00a0 SETOSA ")
    'iris setosa'
    """
    return " ".join(caseless(text).split())


def by_value(text: str) -> str:
    """Normalise a text as `folded` does, with one spelling for each number.

    >>> from nonvacuous.tables.cells import by_value
    >>> by_value("1.0"), by_value("+1"), by_value("2,50"), by_value("Ab")
    ('1', '1', '2.5', 'ab')
    """
    text = folded(text)
    decimal = _WHOLE_AND_FRACTION.fullmatch(text)
    if decimal:
        whole, fraction = decimal.groups()
        return f"{whole}.{fraction}" if fraction else whole
    # numpy.savetxt writes a class as 1.000000000000000000e+00.
    if "e" in text and re.search("[.+]", text):
        value = number(text, ".")
        if value is not None and value.is_integer() and abs(value) < 1e6:
            return str(int(value))
    return text


KEYS: dict[Matching, Callable[[str], str]] = {"exact": str.strip, "text": caseless, "value": by_value}
"""Each gives one text for all the cells that are the same class or category."""


def is_missing(text: str) -> bool:
    """Whether a text stands for no number. Most cells are plain numbers, which are quicker to recognise."""
    return not _PLAIN.fullmatch(text) and folded(text) in MISSING


def number(text: str, mark: Mark) -> float | None:
    """The number that a text without a unit stands for under this decimal mark, if any.

    >>> from nonvacuous.tables.cells import number
    >>> number("1.234,5", ","), number("1,234", "."), number("1,234", ","), number("1,23", ".")
    (1234.5, 1234.0, 1.234, None)
    >>> number("(633.5)", "."), number("633.5-", "."), number("１２", ".")
    (-633.5, -633.5, 12.0)
    """
    text = folded(text).translate(_TO_ASCII)
    debit = _DEBIT.fullmatch(text) if text.endswith((")", "-")) else None
    if debit:
        text = f"-{debit[1] or debit[2]}"
    if mark == ",":
        text = text.translate(_SWAP_MARKS)
    if _PLAIN.fullmatch(text):
        return float(text)
    if _GROUPED.fullmatch(text):
        return float(re.sub("[, '’]", "", text))
    return None


def marks_that_fit(text: str) -> list[Mark]:
    """The decimal marks under which a text without a unit is a number."""
    marks: tuple[Mark, Mark] = (".", ",")
    return [mark for mark in marks if number(text, mark) is not None]


def unit_split(text: str) -> tuple[str, str | None]:
    """Split a measurement or an amount of money into its number and its unit. Any other text has no unit.

    >>> from nonvacuous.tables.cells import unit_split
    >>> unit_split("70.5 kg"), unit_split("-R$ 1,200"), unit_split("45%"), unit_split("B7")
    (('70.5', 'kg'), ('-1,200', 'R$'), ('45', '%'), ('B7', None))
    >>> unit_split("0_no")
    ('0_no', None)
    """
    text = text.strip()
    if len(text) >= _MAX_LENGTH or _PLAIN.fullmatch(text):
        return text, None
    sign = _SIGNED.search(text)
    measure = _MEASURE.fullmatch(text)
    if sign:
        bare = text[: sign.start()] + text[sign.end() :]
        unit = sign[1] or sign[2]
    elif measure:
        bare = measure[1]
        unit = measure[2] or measure[3]
    else:
        return text, None
    return (bare, unit) if marks_that_fit(bare) else (text, None)


def is_sign(unit: str | None) -> bool:
    """Whether a unit is % or a currency. Unlike letters, that leaves no doubt that the cell is a number."""
    return unit is not None and _SIGN.fullmatch(unit) is not None


def is_number(text: str) -> bool:
    """Whether a text is a number, a percentage or an amount of money."""
    if _PLAIN.fullmatch(text):
        return True
    bare, unit = unit_split(text)
    return bool(marks_that_fit(bare)) if unit is None else is_sign(unit)


def is_typed_number(cell: Any) -> bool:
    """Whether a cell is a number already, as a workbook's or a frame's may be."""
    return isinstance(cell, numbers.Real | Decimal) and not isinstance(cell, bool | np.timedelta64)


def holds_number(cell: Any) -> bool:
    """Whether a cell is a number, typed or written."""
    return is_number(cell) if isinstance(cell, str) else is_typed_number(cell)


def days(cell: Any, form: str, first_year: int = FIRST_YEAR) -> float | None:
    """The days from 1970 to a date, or to a text in ISO 8601 or in this form. Without a zone it is UTC.

    >>> from nonvacuous.tables.cells import days
    >>> days("1970-01-02 12:00 UTC", "iso"), days("2/1/1970 6:00 pm", "%d/%m/%Y"), days("19700102", "iso")
    (1.5, 1.75, None)
    """
    hours = 0.0
    if isinstance(cell, datetime.datetime):
        moment = cell
    elif isinstance(cell, datetime.date):
        moment = datetime.datetime(cell.year, cell.month, cell.day)
    else:
        try:
            moment, hours = _written_moment(text_of(cell).strip(), form, first_year)
        except (ValueError, re.error):
            return None
    since = moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH
    return since.total_seconds() / SECONDS_A_DAY + hours / 24


def _written_moment(text: str, form: str, first_year: int) -> tuple[datetime.datetime, float]:
    """The moment that a text names, and any hours that are still to be added to it."""
    text = text.removesuffix(" UTC").removesuffix(" GMT")
    if re.match(r"\d{4}-\d\d-\d\d", text):
        # Spreadsheets follow such a date with 9:30 or 09:30 PM, which is not ISO 8601.
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(text), 0.0
    hours = 0.0
    time = _TIME_OF_DAY.search(text[:_MAX_LENGTH])
    if time:
        hours = _hours_since_midnight(*time.groups())
        text = text[: time.start()]
    moment = datetime.datetime.strptime(text, form)
    if "%y" in form:
        moment = moment.replace(year=first_year + (moment.year - first_year) % 100)
    return moment, hours


def _hours_since_midnight(hour: str, minute: str, second: str | None, am_or_pm: str | None) -> float:
    hours = int(hour)
    if am_or_pm:
        hours %= 12
        if am_or_pm.lower() == "pm":
            hours += 12
    return hours + int(minute) / 60 + int(second or 0) / 3600


def seconds(cell: Any) -> float | None:
    """The seconds in a duration, or from midnight to a time of day, whether typed or written.

    >>> from nonvacuous.tables.cells import seconds
    >>> seconds("1:02:03"), seconds("2 days 00:00:01.5"), seconds("1:02")
    (3723.0, 172801.5, None)
    """
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        return float(pd.Timedelta(cell).total_seconds())
    if isinstance(cell, datetime.time):
        return 3600 * cell.hour + 60 * cell.minute + cell.second + cell.microsecond / 1e6
    duration = _DURATION.fullmatch(text_of(cell).strip())
    if duration is None:
        return None
    whole_days, hours, minutes, rest = duration.groups("0")
    return SECONDS_A_DAY * int(whole_days) + 3600 * int(hours) + 60 * int(minutes) + float(rest)
