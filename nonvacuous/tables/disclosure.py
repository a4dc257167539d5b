"""What keeps a column out of a run, which is made to be passed on and must disclose no one.

Each function sees the prior's rows alone. `units` numbers their groups, or without groups the rows.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonvacuous.tables.table import Codes
from nonvacuous.tables.values import Floats

MIN_UNITS = 5
"""A run holds no category, and no statistic, that fewer of the prior's rows or groups stand behind."""

Units = NDArray[Any]

_PERSON = "patient|subject|participant|person|respondent|customer|client|user|member|student|employee|donor"
_NAMES_SOMEONE = re.compile(
    rf"(({_PERSON}|account|pat|pt) ?(id|no|nr|num|number|code|name|key)?)"
    r"|((first|last|full|given|family|middle|sur|fore) ?)?name"
    r"|(.* )?(e ?mail|phone|telephone|mobile|passport|social security|ssn|mrn|nhs|iban|ip)"
    r"( (address|no|number))?"
    r"|(street |home )?address|id|uuid|guid"
)
# A column with fewer values, such as "phone" for yes or no, describes people but does not name them.
_MIN_IDENTIFIERS = 8


def shared_by_enough(codes: Codes, units: Units) -> NDArray[np.bool_]:
    """For each code, whether enough units have it."""
    count = int(codes.max()) + 1
    pairs = np.unique(units.astype(np.int64) * count + codes)
    return np.bincount(pairs % count, minlength=count) >= MIN_UNITS


def too_few(is_chosen: NDArray[np.bool_], units: Units) -> bool:
    return len(np.unique(units[is_chosen])) < MIN_UNITS


def hardly_varies(values: NDArray[Any], units: Units) -> bool:
    """Whether some units, but too few, differ from the rest. The mean would then give their values away."""
    distinct, counts = np.unique(values, return_counts=True)
    differs = values != distinct[counts.argmax()]
    return bool(differs.any()) and too_few(differs, units)


def is_named_as_identifier(name: str, distinct_values: int) -> bool:
    """Whether a column of texts or whole numbers is called a person's name, address or number."""
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    return distinct_values >= _MIN_IDENTIFIERS and _NAMES_SOMEONE.fullmatch(words) is not None


def is_numbering(name: str, values: Floats, places: NDArray[Any], units: Units) -> bool:
    """Whether whole numbers only tell the rows, or the groups, apart. `places` are the rows' in the file."""
    firsts = np.unique(units, return_index=True)[1]
    distinct = len(np.unique(values))
    if distinct not in (len(values), len(firsts)) or distinct < MIN_UNITS:
        return False
    if distinct < len(values) and len(np.unique(np.column_stack([units, values]), axis=0)) > distinct:
        return False
    order = np.argsort(places)
    steps = np.diff(values[order]) / np.diff(places[order])
    # Measurements in so narrow a range would repeat about this often.
    expected_repeats = distinct**2 / (2 * (np.ptp(values) + 1))
    is_called_id = re.search(r"(?i:(^|[\W_])(id|no|nr|key|index))\W*$|[a-z]I[dD]$", name) is not None
    return bool(np.ptp(steps) == 0 or expected_repeats > 9 or is_called_id)
