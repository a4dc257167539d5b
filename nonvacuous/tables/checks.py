"""Checks of a table's named columns: signs of dependent rows, and remarks on what limits the bound's use."""

import functools
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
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
from nonvacuous.runs.schema import Categories, Numbers, Schema, Times
from nonvacuous.tables.cells import caseless, is_missing
from nonvacuous.tables.disclosure import words_in
from nonvacuous.tables.doubts import date_forms
from nonvacuous.tables.examples import Values
from nonvacuous.tables.inference import type_of
from nonvacuous.tables.table import Source, Table, TableColumn
from nonvacuous.tables.values import readable_numbers, values_of

_MAX_TESTED_COLUMNS = 20
_MIN_RECURRING_VALUES = 8
_MAX_PAIRS = 20_000
_MAX_LEAKS_NAMED = 3
# Independent rows give no match, where so many are expected, about once in e²⁰ tries.
_MIN_EXPECTED_MATCHES = 20
_SUBJECT = re.compile(
    r"id|uid|uuid|guid|(.* )?(mrn|ssn)|(id )?(patient|subject|subj|customer|client|user|person|participant"
    r"|speaker|donor|household|account|student|employee)( ?(id|no|nr|number|code|key|name))?"
)
_ANY_ID = re.compile(r".* (id|uid|uuid|guid)|id .*")
_NO_FEATURES = slice(0)


class Observed(NamedTuple):
    """A named column, other than the label and the group. One that is no feature may still identify someone.

    Attributes:
        name: Its name in the header.
        values: One for each row. For numbers and times (in any unit), float64, with NaN where one is missing.
            For text, integer codes from 0, one for each different value, with −1 where it is missing.
        is_time: Whether they are points in time.
        features: The columns of the network's input that encode it, which may be none.
    """

    name: str
    values: NDArray[Any]
    is_time: bool = False
    features: slice = _NO_FEATURES

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "i"

    @property
    def is_feature(self) -> bool:
        return self.features != _NO_FEATURES

    def filled(self, rows: Rows) -> Rows:
        """Those of the rows that have a value."""
        values = self.values[rows]
        has_value = values >= 0 if self.is_text else np.isfinite(values)
        return np.asarray(rows[has_value])

    def sorted(self, rows: Rows) -> Rows:
        """The rows in the order of their values."""
        return np.asarray(rows[np.argsort(self.values[rows], kind="stable")])


def observed_columns(source: Source, schema: Schema, values: Values) -> Iterator[Observed]:
    """Read the columns one at a time, given the `values` of those in the schema. Arrays have none."""
    if not isinstance(source, Table):
        return
    in_schema = {}
    start = 0
    for field, field_values in zip(schema.columns, values, strict=True):
        if isinstance(field, Categories):
            # The schema's categories lack the rare values, which are those that name subjects.
            field_values = _text_codes(source.column(field.name))
        features = slice(start, start + field.width)
        in_schema[field.name] = Observed(field.name, field_values, isinstance(field, Times), features)
        start += field.width

    group = source.find(schema.group or "")
    for column in source.columns:
        if column.name in in_schema:
            yield in_schema[column.name]
        elif column.name not in ("", schema.label) and column is not group and not column.is_unread:
            yield _observe_left_out(column)


def _observe_left_out(column: TableColumn) -> Observed:
    """Read a column that is no feature, without asking about its notation."""
    field = type_of(column)
    if isinstance(field, Times):
        forms = [] if column.storage == "time" else date_forms(column)
        days = values_of(column, Times(column.name, form=forms[0] if forms else "iso"))
        return Observed(column.name, days, is_time=True)
    codes = _text_codes(column)
    if isinstance(field, Numbers):
        numbers = readable_numbers(column, None)
        # An ID such as A17 among numbers must not pass for missing, nor two long ones for equal.
        if len(np.unique(numbers)) >= len(np.unique(codes)) and not np.isinf(numbers).any():
            return Observed(column.name, numbers)
    return Observed(column.name, codes)


def _text_codes(column: TableColumn) -> NDArray[np.int32]:
    texts, codes = column.texts()
    keys = np.array([None if is_missing(text) else caseless(text) for text in texts], object)
    key_codes, _ = pd.factorize(keys)
    return np.asarray(key_codes[codes], np.int32)


class Findings(NamedTuple):
    """What the checks saw in a table.

    Attributes:
        signs: Evidence against independence, which stops a run. There is some whenever `certify` finds any.
        remarks: Sentences on what limits the bound's use, but voids nothing.
    """

    signs: tuple[Sign, ...]
    remarks: tuple[str, ...]


class _Recurring(NamedTuple):
    """A column that could name each row's subject: it holds text or whole numbers, and many values recur.

    Attributes:
        column: The column.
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
    labels = Labels.of(examples.y, classifies=risk.classifies, by_class=risk.trained.by_class)
    rows = representatives(groups, len(examples.y))
    search = _Search(columns, examples, labels, rows, noun="rows" if groups is None else "groups")
    signs = signs_of_dependence(examples, groups, risk)

    # A sign that names a column tells the user what to group by, so it replaces the general ones.
    named = search.named_subject()
    if not (named or any(sign.is_copies for sign in signs)):
        named = search.shared_value() or search.panel() or search.close_times() or search.serial()
    remarks = (*_remarks_on_dates(search.features), *_remarks_on_leaks(search.features, labels, rows))
    return Findings((named,) if named else signs, remarks)


@dataclass(frozen=True, eq=False)
class _Search:
    """The ways in which a column can show that rows are related. Each gives a sign, or None.

    Attributes:
        columns: The table's named columns.
        examples: All its rows.
        labels: Their labels, as the tests of neighbours take them.
        rows: Those that must be independent: one for each group.
        noun: What messages call them.
    """

    columns: Sequence[Observed]
    examples: Examples
    labels: Labels
    rows: Rows
    noun: str

    @property
    def features(self) -> list[Observed]:
        return [column for column in self.columns if column.is_feature]

    @functools.cached_property
    def recurring(self) -> list[_Recurring]:
        """The columns that could name each row's subject, the likeliest first."""
        found = filter(None, (_as_recurring(column, self.rows) for column in self.columns))
        return sorted(found, key=_likeliest_subject_first)

    def named_subject(self) -> Sign | None:
        """Find a recurring column with a name like `patient`, or like `store_id` if it has many values."""
        for recurring in self.recurring:
            name = recurring.column.name
            words = words_in(name)
            if _SUBJECT.fullmatch(words) or (_ANY_ID.fullmatch(words) and recurring.has_many_values):
                shared = f"{len(recurring.rows):,} {self.noun} share its {recurring.distinct:,} values"
                return Sign(f"Column {name!r} is named like a subject's ID, and {shared}.", name)
        return None

    def shared_value(self) -> Sign | None:
        """Find the recurring column whose rows are most surely related."""
        found = {}
        for recurring in self.recurring[:_MAX_TESTED_COLUMNS]:
            column = recurring.column
            errors = errors_within(
                self.examples.x, self.labels, recurring.rows, column.values, column.features
            )
            # A feature with few values is usually a category, whose rows are alike for that reason alone.
            is_category = column.is_feature and not recurring.has_many_values
            if errors.show_dependence(LARGE_RISE if is_category else MIN_RISE):
                found[column.name] = errors
        if not found:
            return None
        name = max(found, key=lambda name: found[name].standard_errors)
        return Sign(
            f"The {self.noun} that share a value of {name!r} are related: {consequence(found[name])}", name
        )

    def panel(self) -> Sign | None:
        """Find a column whose rows never agree in another, as a subject's visits never do in their number.

        Independent rows that share one value are at least as likely to share another as any two rows are.
        """
        for column, rows, _ in self.recurring[:_MAX_TESTED_COLUMNS]:
            together = column.sorted(np.random.default_rng(0).permutation(rows))
            pair_starts = np.flatnonzero(np.diff(column.values[together]) == 0)[:_MAX_PAIRS]
            firsts = together[pair_starts]
            relatives = together[pair_starts + 1]
            strangers = np.random.default_rng(0).permutation(relatives)
            for other in self.columns:
                matches = np.count_nonzero(other.values[firsts] == other.values[relatives])
                expected = np.count_nonzero(other.values[firsts] == other.values[strangers])
                if expected >= _MIN_EXPECTED_MATCHES and matches < expected / 50:
                    seen = (
                        f"The {self.noun} that share a value of {column.name!r} hardly ever share one of "
                        f"{other.name!r}, as when each subject is measured several times."
                    )
                    return Sign(seen, column.name)
        return None

    def close_times(self) -> Sign | None:
        """Find a column of times in which neighbours are related."""
        times = [column for column in self.columns if column.is_time]
        for column in times[:_MAX_TESTED_COLUMNS]:
            in_order = column.sorted(column.filled(self.rows))
            errors = errors_along(self.examples.x, self.labels, in_order, column.features)
            if errors.show_dependence():
                seen = f"The {self.noun} that are close in {column.name!r} are related, as in a time series"
                return Sign(f"{seen}: {consequence(errors)}")
        return None

    def serial(self) -> Sign | None:
        """Find a feature of whole numbers that numbers the rows, in any order, and tells the label."""
        for column in self.features:
            if column.is_text or column.is_time or np.any(column.values[:MIN_ROWS] % 1 > 0):
                continue
            filled = column.filled(self.rows)
            if is_telling_serial(column.values[filled], self.labels.classes[filled]):
                advice = f"Give --ignore {shlex.quote(column.name)} (in Python, leave that column out)."
                return serial_sign(f"Column {column.name!r}", self.noun, advice)
        return None


def _as_recurring(column: Observed, rows: Rows) -> _Recurring | None:
    filled = column.filled(rows)
    values = column.values[filled]
    if not column.is_time and np.any(values % 1):
        return None
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) < _MIN_RECURRING_VALUES:
        return None
    # A value that is far commoner than any other, such as 0 or "guest", stands for none.
    counts[counts > 4 * np.sort(counts)[-2]] = 0
    if counts[counts > 1].sum() < max(10, len(rows) / 20):
        return None
    return _Recurring(column, filled[counts[levels] > 0], int(np.count_nonzero(counts)))


def _likeliest_subject_first(recurring: _Recurring) -> tuple[int, ...]:
    column = recurring.column
    return column.is_time, not column.is_text, column.is_feature, -recurring.distinct


def _remarks_on_dates(features: Sequence[Observed]) -> Iterator[str]:
    names = [repr(column.name) for column in features if column.is_time]
    if names:
        yield (
            f"Column {abridged(names, 3)} holds dates. The bound is about new rows from the same period: "
            "later dates are not covered, until the model is certified again on recent rows."
        )


def _remarks_on_leaks(features: Sequence[Observed], labels: Labels, rows: Rows) -> Iterator[str]:
    if len(rows) < MIN_ROWS:
        return
    shuffled = np.random.default_rng(0).permutation(rows)[:_MAX_PAIRS]
    names = [column.name for column in features if _gives_label(column, labels, shuffled)]
    for name in names[:_MAX_LEAKS_NAMED]:
        yield (
            f"Column {name!r} alone gives the label, in nearly every row. If it is not known when a "
            f"prediction is needed, the bound says nothing about that use. Then use --ignore {name!r}."
        )


def _gives_label(column: Observed, labels: Labels, shuffled: Rows) -> bool:
    """Whether sorting by the column makes neighbours' labels differ under 3% as much as they did."""
    _, levels = np.unique(column.values[shuffled], return_inverse=True)
    order = np.argsort(levels, kind="stable")
    is_tied = np.diff(levels[order]) == 0
    # Where values are shared, only neighbours with the same one are compared.
    is_compared = is_tied if column.is_text or is_tied.mean() > 0.5 else np.ones_like(is_tied)
    if is_compared.mean() <= 0.5:
        return False
    by_chance = _label_steps(labels, shuffled)[is_compared].sum()
    when_sorted = _label_steps(labels, shuffled[order])[is_compared].sum()
    return bool(by_chance >= 10 and when_sorted < 0.03 * by_chance)


def _label_steps(labels: Labels, rows: Rows) -> NDArray[Any]:
    """How much each row's label differs from the next one's, from 0 to 1."""
    if labels.ranks is None:
        return np.asarray(np.diff(labels.classes[rows]) != 0)
    return np.asarray(np.abs(np.diff(labels.ranks[rows])))
