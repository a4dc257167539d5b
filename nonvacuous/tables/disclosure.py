"""What keeps a column out of a run, which is made to be passed on and must disclose no one.

Each function sees the prior's rows alone.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs
from numpy.typing import NDArray

from nonvacuous.inputs.examples import Rows
from nonvacuous.runs.schema import Schema
from nonvacuous.tables.table import Codes
from nonvacuous.tables.values import Floats

MIN_SUBJECTS = 5
"""A run holds no category, and no statistic, that fewer of the prior's rows or groups stand behind."""

IDENTIFIES = "its name says that it identifies someone"
NUMBERS_ROWS = "it only numbers the rows"
TOO_FEW = "too few of the prior's rows or groups fill it in, or differ in it"
"""A reason to leave a column out. Its name may then be someone's, as after one-hot encoding."""

Subjects = NDArray[Any]
"""For each of the prior's rows, the number of its group, or without groups its own number."""

_PERSON = "patient|subject|participant|person|respondent|customer|client|user|member|student|employee|donor"
_DOCUMENT = "account|record|card|policy|licen[cs]e|insurance|tax|pat|pt"
_CONTACT = "e ?mail|phone|tel|telephone|mobile|passport|social security|ssn|mrn|nhs|iban|ip"
_THING = (
    "city|town|county|district|state|region|country|store|team|company|department|product|item|brand|model|"
    "drug|species|class|category|type|day|month"
)
_NAMES_SOMEONE = re.compile(
    rf"{_PERSON}|id|uuid|guid|(street |home )?address"
    rf"|(.* )?({_PERSON}|{_DOCUMENT}) ?(id|no|nr|num|number|code|key)"
    rf"|(.* )?({_CONTACT})( (address|no|number))?"
    # Any name is taken for a person's, unless it is said to be a thing's.
    rf"|(?!(.* )?({_THING}) ?name$).*name"
)
_SERIAL = re.compile(r"(.* )?(id|no|nr|num|number|key|index|serial|invoice|ticket|order|receipt|row)")
# A column with fewer values, such as "phone" for yes or no, describes people but does not name them.
_MIN_IDENTIFIERS = 8


def shared_by_enough(codes: Codes, subjects: Subjects) -> NDArray[np.bool_]:
    """For each code, whether enough subjects have it."""
    count = int(codes.max()) + 1
    distinct_pairs = pd.unique(subjects.astype(np.int64) * count + codes)
    return np.bincount(distinct_pairs % count, minlength=count) >= MIN_SUBJECTS


def hardly_varies(values: NDArray[Any], subjects: Subjects) -> bool:
    """Whether too few subjects differ from the commonest value, which may be NaN."""
    codes, _ = pd.factorize(values, use_na_sentinel=False)
    return _too_few(subjects[codes != np.bincount(codes).argmax()])


def would_disclose(values: Floats, subjects: Subjects) -> bool:
    """Whether a column's mean would give away a few subjects' values, or it has nothing to learn from."""
    is_filled = ~np.isnan(values)
    if _too_few(subjects[is_filled]):
        return True
    if np.ptp(values[is_filled]) == 0:
        # A box that is ticked or blank varies only in being filled.
        return _too_few(subjects[~is_filled])
    return hardly_varies(values[is_filled], subjects[is_filled])


def _too_few(subjects: Subjects) -> bool:
    return len(pd.unique(subjects)) < MIN_SUBJECTS


def without_rare_names(schema: Schema) -> Schema:
    """Count the columns that too few subjects have, in place of naming them."""
    named = {name: reason for name, reason in schema.left_out.items() if reason != TOO_FEW}
    return structs.replace(schema, left_out=named, withheld_names=len(schema.left_out) - len(named))


def is_named_as_identifier(name: str, distinct_values: int) -> bool:
    """Whether a column of texts or whole numbers is called a person's name, address or number."""
    return distinct_values >= _MIN_IDENTIFIERS and _NAMES_SOMEONE.fullmatch(words_in(name)) is not None


def as_identifier(name: str, values: Floats, rows: Rows, subjects: Subjects) -> str | None:
    """The reason to leave out a column of numbers, if they are whole and name people or number the rows."""
    is_filled = np.isfinite(values)
    numbers = values[is_filled]
    if (numbers % 1).any():
        return None
    if is_named_as_identifier(name, len(pd.unique(numbers))):
        return IDENTIFIES
    if is_numbering(name, numbers, rows[is_filled], subjects[is_filled]):
        return NUMBERS_ROWS
    return None


def is_numbering(name: str, values: Floats, rows: Rows, subjects: Subjects) -> bool:
    """Whether whole numbers only tell the rows, or the groups, apart. `rows` are their places in the file."""
    distinct = len(pd.unique(values))
    if distinct < MIN_SUBJECTS:
        return False
    if distinct < len(values) and not _one_for_each(subjects, values):
        return False
    order = np.argsort(rows)
    steps = np.diff(values[order]) / np.diff(rows[order])
    is_evenly_spaced = np.ptp(steps) == 0
    # Measurements in so narrow a range would repeat about this often.
    expected_repeats = distinct**2 / (2 * (np.ptp(values) + 1))
    is_called_serial = _SERIAL.fullmatch(words_in(name)) is not None
    return bool(is_evenly_spaced or expected_repeats > 9 or is_called_serial)


def _one_for_each(subjects: Subjects, values: Floats) -> bool:
    """Whether each subject has one value, which no other has."""
    if len(pd.unique(subjects)) != len(pd.unique(values)):
        return False
    pairs = np.unique(np.column_stack([subjects, values]), axis=0)
    return len(pairs) == len(pd.unique(values))


def words_in(name: str) -> str:
    """Cut a column's name into words in lower case.

    >>> from nonvacuous.tables.disclosure import words_in
    >>> words_in("patientID"), words_in("order_no")
    ('patient id', 'order no')
    """
    return " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
