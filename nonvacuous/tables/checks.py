"""Checks of a table's named columns: signs of dependent rows, and remarks on what limits the bound's use."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nonvacuous.checks.independence import (
    Sign,
    consequence,
    representatives,
    serial_sign,
    signs_of_dependence,
)
from nonvacuous.checks.neighbours import LARGE_RISE, MIN_RISE, MIN_ROWS, Labels, errors_along, errors_within
from nonvacuous.checks.serials import is_telling_serial
from nonvacuous.core.errors import abridged
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.groups import Groups
from nonvacuous.risks.risk import Risk
from nonvacuous.tables.observed import Observed

_MAX_TESTED_COLUMNS = 20
_MIN_SUBJECTS = 8
_MAX_PAIRS = 20_000
# Independent rows give no match, where so many are expected, about once in e²⁰ tries.
_MIN_EXPECTED_MATCHES = 20
_SUBJECT = re.compile(
    r"id|uid|uuid|guid|(.* )?(mrn|ssn)|(id )?(patient|subject|subj|customer|client|user|person|participant"
    r"|speaker|donor|household|account|student|employee)( ?(id|no|nr|number|code|key|name))?"
)
_ANY_ID = re.compile(r".* (id|uid|uuid|guid)|id .*")


class Findings(NamedTuple):
    """What the checks saw in a table.

    Attributes:
        signs: Evidence against independence, which stops a run. There is some whenever `certify` finds any.
        remarks: Sentences on what limits the bound's use, but voids nothing.
    """

    signs: tuple[Sign, ...]
    remarks: tuple[str, ...]


class Recurring(NamedTuple):
    """A column that could name each row's subject: it holds text or whole numbers, and many values recur.

    Attributes:
        rows: Those that have a value.
        distinct: How many different values they have.
    """

    column: Observed
    rows: Rows
    distinct: int

    @property
    def has_many_values(self) -> bool:
        return self.distinct**2 >= len(self.rows)


def findings(observed: Iterable[Observed], examples: Examples, groups: Groups, risk: Risk) -> Findings:
    """Check a table.

    Args:
        observed: Its named columns, ignored ones too. Arrays have none.
        examples: All its rows, in the file's order, as the network sees them.
        groups: Each row's group, if the user named them.
        risk: What will be bounded.
    """
    columns = list(observed)
    rows = representatives(groups, len(examples.y))
    labels = Labels.of(examples.y, classifies=risk.classifies, by_class=risk.trained.by_class)
    units = "rows" if groups is None else "groups"
    features = [each for each in columns if each.is_feature]
    signs = signs_of_dependence(examples, groups, risk)
    recurring = sorted(_recurring(columns, rows), key=_likeliest_subject_first)
    named = _named_subject(recurring, units)
    if not (named or any(sign.is_copies for sign in signs)):
        named = _shared_value(recurring, examples, labels, units)
        named = named or _panel(recurring, columns, units)
        named = named or _close_times(columns, examples, labels, rows, units)
        named = named or _serial(features, labels, rows, units)
    remarks = (*_dates(features), *_leaks(features, labels, rows))
    return Findings((named,) if named else signs, remarks)


def _filled(column: Observed, rows: Rows) -> Rows:
    values = column.values[rows]
    return np.asarray(rows[values >= 0 if column.is_text else np.isfinite(values)])


def _recurring(columns: Sequence[Observed], rows: Rows) -> Iterator[Recurring]:
    for column in columns:
        filled = _filled(column, rows)
        values = column.values[filled]
        if not column.is_time and np.any(values % 1):
            continue
        _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(counts) < _MIN_SUBJECTS:
            continue
        # A value that is far commoner than any other, such as 0 or "guest", stands for none.
        counts[counts > 4 * np.sort(counts)[-2]] = 0
        if counts[counts > 1].sum() >= max(10, len(rows) / 20):
            yield Recurring(column, filled[counts[levels] > 0], int(np.count_nonzero(counts)))


def _likeliest_subject_first(recurring: Recurring) -> tuple[int, ...]:
    column = recurring.column
    return column.is_time, not column.is_text, column.is_feature, -recurring.distinct


def _named_subject(recurring: Sequence[Recurring], units: str) -> Sign | None:
    """Find a recurring column with a name like `patient`, or like `store_id` if it has many values."""
    for each in recurring:
        name = each.column.name
        words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
        if _SUBJECT.fullmatch(words) or (_ANY_ID.fullmatch(words) and each.has_many_values):
            shared = f"{len(each.rows):,} {units} share its {each.distinct:,} values"
            return Sign(f"Column {name!r} is named like a subject's ID, and {shared}.", name)
    return None


def _shared_value(
    recurring: Sequence[Recurring], examples: Examples, labels: Labels, units: str
) -> Sign | None:
    """Find the recurring column whose rows are most surely related."""
    found = {}
    for each in recurring[:_MAX_TESTED_COLUMNS]:
        column = each.column
        errors = errors_within(examples.x, labels, each.rows, column.values, column.features)
        # A feature with few values is usually a category, whose rows are alike for that reason alone.
        is_category = column.is_feature and not each.has_many_values
        if errors.show_dependence(LARGE_RISE if is_category else MIN_RISE):
            found[column.name] = errors
    if not found:
        return None
    name = max(found, key=lambda each: found[each].standard_errors)
    return Sign(f"The {units} that share a value of {name!r} are related: {consequence(found[name])}", name)


def _panel(recurring: Sequence[Recurring], columns: Sequence[Observed], units: str) -> Sign | None:
    """Find a column whose rows never agree in another, as a subject's visits never do in their number.

    Independent rows that share one value are at least as likely to share another as any two rows are.
    """
    for column, rows, _ in recurring[:_MAX_TESTED_COLUMNS]:
        shuffled = np.random.default_rng(0).permutation(rows)
        together = shuffled[np.argsort(column.values[shuffled], kind="stable")]
        places = np.flatnonzero(np.diff(column.values[together]) == 0)[:_MAX_PAIRS]
        first = together[places]
        second = together[places + 1]
        strangers = np.random.default_rng(0).permutation(second)
        for other in columns:
            values = other.values[first]
            expected = np.count_nonzero(values == other.values[strangers])
            if expected >= _MIN_EXPECTED_MATCHES and np.sum(values == other.values[second]) < expected / 50:
                seen = (
                    f"The {units} that share a value of {column.name!r} hardly ever share one of "
                    f"{other.name!r}, as when each subject is measured several times."
                )
                return Sign(seen, column.name)
    return None


def _close_times(
    columns: Sequence[Observed], examples: Examples, labels: Labels, rows: Rows, units: str
) -> Sign | None:
    times = [each for each in columns if each.is_time]
    for column in times[:_MAX_TESTED_COLUMNS]:
        filled = _filled(column, rows)
        in_time = filled[np.argsort(column.values[filled], kind="stable")]
        errors = errors_along(examples.x, labels, in_time, column.features)
        if errors.show_dependence():
            seen = f"The {units} that are close in {column.name!r} are related, as in a time series"
            return Sign(f"{seen}: {consequence(errors)}")
    return None


def _serial(features: Sequence[Observed], labels: Labels, rows: Rows, units: str) -> Sign | None:
    """Find a column of whole numbers that numbers the rows, in any order, and tells the label."""
    for column in features:
        if column.is_text or column.is_time or np.any(column.values[:MIN_ROWS] % 1 > 0):
            continue
        filled = _filled(column, rows)
        if is_telling_serial(column.values[filled], labels.classes[filled]):
            advice = f"Give --ignore {shlex.quote(column.name)} (in Python, leave that column out)."
            return serial_sign(f"Column {column.name!r}", units, advice)
    return None


def _dates(features: Sequence[Observed]) -> Iterator[str]:
    if dates := [repr(each.name) for each in features if each.is_time]:
        yield (
            f"Column {abridged(dates, 3)} holds dates. The bound is about new rows from the same period: "
            "later dates are not covered. Certify again on recent rows."
        )


def _leaks(features: Sequence[Observed], labels: Labels, rows: Rows) -> Iterator[str]:
    if len(rows) < MIN_ROWS:
        return
    rows = np.random.default_rng(0).permutation(rows)[:_MAX_PAIRS]
    leaks = [each.name for each in features if _gives_label(each, labels, rows)]
    for name in leaks[:3]:
        yield (
            f"Column {name!r} alone gives the label, in nearly every row. If it is not known when a "
            f"prediction is needed, the bound says nothing about that use. Then use --ignore {name!r}."
        )


def _gives_label(column: Observed, labels: Labels, shuffled: Rows) -> bool:
    """Whether sorting by the column makes neighbours' labels differ under 3% as much as they did."""
    levels = np.unique(column.values[shuffled], return_inverse=True)[1]
    order = np.argsort(levels, kind="stable")
    tied = np.diff(levels[order]) == 0
    # Where values are shared, only neighbours with the same one are compared.
    compared = tied if column.is_text or tied.mean() > 0.5 else np.ones_like(tied)
    if compared.mean() <= 0.5:
        return False
    by_chance = _label_steps(labels, shuffled)[compared].sum()
    return bool(by_chance >= 10 and _label_steps(labels, shuffled[order])[compared].sum() < 0.03 * by_chance)


def _label_steps(labels: Labels, rows: Rows) -> NDArray[Any]:
    """How much each row's label differs from the next one's, from 0 to 1."""
    if labels.ranks is None:
        return np.asarray(np.diff(labels.classes[rows]) != 0)
    return np.asarray(np.abs(np.diff(labels.ranks[rows])))
