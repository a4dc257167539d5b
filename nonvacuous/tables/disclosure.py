"""What keeps a column out of a run, which is made to be passed on and must disclose no one.

Each function sees the prior's rows alone. `units` numbers their groups, or without groups the rows.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nonvacuous.tables.table import Codes
from nonvacuous.tables.values import Floats

MIN_UNITS = 5
"""A run holds no category, and no statistic, that fewer of the prior's rows or groups stand behind."""

IDENTIFIES = "its name says that it identifies someone"
NUMBERS_ROWS = "it only numbers the rows"
TOO_FEW = "too few of the prior's rows or groups fill it in, or differ in it"
"""A reason to leave a column out. Its name may then be someone's, as after one-hot encoding."""

Units = NDArray[Any]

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


def shared_by_enough(codes: Codes, units: Units) -> NDArray[np.bool_]:
    """For each code, whether enough units have it."""
    count = int(codes.max()) + 1
    pairs = pd.unique(units.astype(np.int64) * count + codes)
    return np.bincount(pairs % count, minlength=count) >= MIN_UNITS


def too_few(is_chosen: NDArray[np.bool_], units: Units) -> bool:
    return len(pd.unique(units[is_chosen])) < MIN_UNITS


def hardly_varies(values: NDArray[Any], units: Units) -> bool:
    """Whether too few units differ from the commonest value, which may be NaN."""
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    return too_few(codes != np.bincount(codes).argmax(), units)


def would_disclose(values: Floats, units: Units) -> bool:
    """Whether a column's mean would give away the values of a few units, or it has nothing to learn from."""
    filled = ~np.isnan(values)
    if too_few(filled, units):
        return True
    # A box that is ticked or blank varies only in being filled.
    is_constant = np.ptp(values[filled]) == 0
    return too_few(~filled, units) if is_constant else hardly_varies(values[filled], units[filled])


def without_rare_names(left_out: dict[str, str]) -> dict[str, str]:
    """The columns that are left out, with those that too few have counted and not named."""
    named = {name: reason for name, reason in left_out.items() if reason != TOO_FEW}
    count = len(left_out) - len(named)
    return named | {f"({count} not named here)": TOO_FEW} if count else named


def is_named_as_identifier(name: str, distinct_values: int) -> bool:
    """Whether a column of texts or whole numbers is called a person's name, address or number."""
    return distinct_values >= _MIN_IDENTIFIERS and _NAMES_SOMEONE.fullmatch(_words(name)) is not None


def as_identifier(name: str, values: Floats, rows: NDArray[Any], units: Units) -> str | None:
    """The reason to leave out a column of numbers, if they are whole and name people or number the rows."""
    filled = np.isfinite(values)
    values, rows, units = values[filled], rows[filled], units[filled]
    if (values % 1).any():
        return None
    if is_named_as_identifier(name, len(pd.unique(values))):
        return IDENTIFIES
    return NUMBERS_ROWS if is_numbering(name, values, rows, units) else None


def _words(name: str) -> str:
    """Cut a name such as patientID or order_no into words."""
    return " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def is_numbering(name: str, values: Floats, places: NDArray[Any], units: Units) -> bool:
    """Whether whole numbers only tell the rows, or the groups, apart. `places` are the rows' in the file."""
    firsts = np.unique(units, return_index=True)[1]
    distinct = len(pd.unique(values))
    if distinct not in (len(values), len(firsts)) or distinct < MIN_UNITS:
        return False
    if distinct < len(values) and len(np.unique(np.column_stack([units, values]), axis=0)) > distinct:
        return False
    order = np.argsort(places)
    steps = np.diff(values[order]) / np.diff(places[order])
    # Measurements in so narrow a range would repeat about this often.
    expected_repeats = distinct**2 / (2 * (np.ptp(values) + 1))
    is_called_id = _SERIAL.fullmatch(_words(name)) is not None
    return bool(np.ptp(steps) == 0 or expected_repeats > 9 or is_called_id)
