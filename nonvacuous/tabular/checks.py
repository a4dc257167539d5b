"""Checks of a table's named columns: signs of dependent rows, and remarks on what limits the bound's use."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.dependence import Sign
from nonvacuous.core.errors import abridged
from nonvacuous.core.examples import Examples, Rows
from nonvacuous.core.units import Groups
from nonvacuous.risks.independence import signs_for
from nonvacuous.risks.risk import Risk
from nonvacuous.tabular.observed import Observed

# These keep the time in proportion to the table.
_MOST_COMPARED, _MOST_PAIRS, _PROBES, _NEIGHBOURS = 40, 20_000, 400, 60
_FEWEST_ROWS, _FEWEST_SPELLS = 30, 25
# In standard errors. Many columns are tried, so chance must be ruled out firmly.
_SURE = 5
_NAMES_SOMEONE = re.compile(
    r"(.* )?(id|uid|uuid|guid|mrn|ssn)|id .*|(patient|subject|customer|client|user|person|participant|speaker"
    r"|household|account|student|employee)( ?(id|no|nr|number|code|key|name))?"
)

Pairs = tuple[Rows, Rows]


class Column(NamedTuple):
    """A column, as the checks see it.

    Attributes:
        levels: Each row's place among the different values, which are in order if they are numbers.
        ranks: For numbers, each row's rank, from 0 to 1. Equal values share one.
        is_feature: Whether the network sees it.
        has_fractions: Whether it holds other numbers than whole ones, and so names nobody.
    """

    name: str
    levels: NDArray[np.int32]
    ranks: NDArray[np.float32] | None
    is_feature: bool = True
    has_fractions: bool = False

    def distances(self, pairs: Pairs) -> NDArray[Any]:
        if self.ranks is None:
            return np.asarray(self.levels[pairs[0]] != self.levels[pairs[1]], np.float32)
        return np.asarray(np.abs(self.ranks[pairs[0]] - self.ranks[pairs[1]]))

    def is_closer(self, near: Pairs, far: Pairs, ratio: float) -> bool:
        """Whether the `near` pairs are surely more alike than the `far` ones, and by this much."""
        ours, theirs = self.distances(near), self.distances(far)
        gain = theirs - ours
        return (
            len(gain) > 8
            and ours.mean() < ratio * theirs.mean()
            and gain.mean() * len(gain) ** 0.5 > _SURE * gain.std()
        )


class Findings(NamedTuple):
    """What the checks saw in a table.

    Attributes:
        signs: Evidence against independence, which stops a run. It includes all that `certify` would find.
        remarks: Sentences on what limits the bound's use, but voids nothing.
    """

    signs: tuple[Sign, ...]
    remarks: tuple[str, ...]


def findings(observed: Iterable[Observed], examples: Examples, groups: Groups, risk: Risk) -> Findings:
    """Check a table.

    Args:
        observed: Its named columns, ignored ones too. Arrays have none.
        examples: All its rows, in the file's order, as the network sees them.
        groups: Each row's group, if the user named them.
        risk: What will be bounded.
    """
    observed = list(observed)
    signs = list(signs_for(examples, groups, risk))
    remarks = []
    if dates := [repr(each.name) for each in observed if each.is_time and each.is_feature]:
        remarks.append(
            f"Column {abridged(dates, 3)} holds dates. The bound is about new rows from the same period: "
            "later dates are not covered. Certify again on recent rows."
        )
    columns = list(map(_column, observed))
    features = [each for each in columns if each.is_feature]
    # A group's rows may be alike, so its first row stands for it.
    rows = np.arange(len(examples.y)) if groups is None else np.unique(groups, return_index=True)[1]
    if len(rows) < _FEWEST_ROWS or not features:
        return Findings(tuple(signs), tuple(remarks))
    rng = np.random.default_rng(0)
    label = _of_values("the label", examples.y, ordered=not risk.classifies)
    compared, unit = _spread(features), "rows" if groups is None else "groups"
    once = rows[np.unique(_matrix([*compared, label], rows), axis=0, return_index=True)[1]]
    if found := _identifier(columns, [*compared, label], rows, once, rng):
        signs.insert(0, Sign(found[1], found[0].name))
        once = once[np.unique(found[0].levels[once], return_index=True)[1]]
    else:
        signs += map(Sign, _near_copies(compared, once, unit, rng))
        signs += map(Sign, _neighbours(compared, label, rows, unit))
    # Any feature gives the label of a copy. But a few discrete features have few different rows.
    remarks += _leaks(features, label, once if found or len(once) >= 100 else rows, rng)
    return Findings(tuple(signs), tuple(remarks))


def _column(observed: Observed) -> Column:
    column = _of_values(observed.name, observed.values, ordered=not observed.is_text)
    has_fractions = bool(np.any(np.nan_to_num(observed.values) % 1))
    return column._replace(is_feature=observed.is_feature, has_fractions=has_fractions)


def _of_values(name: str, values: NDArray[Any], *, ordered: bool = True) -> Column:
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = np.asarray((counts.cumsum() - counts / 2) / len(values), np.float32)
    return Column(name, levels.astype(np.int32), ranks[levels] if ordered else None)


def _spread(columns: Sequence[Column]) -> list[Column]:
    return list(columns[:: -(-len(columns) // _MOST_COMPARED)])


def _matrix(columns: Sequence[Column], rows: Rows | slice) -> NDArray[np.int32]:
    return np.column_stack([each.levels[rows] for each in columns])


def _leaks(features: Sequence[Column], label: Column, rows: Rows, rng: np.random.Generator) -> Iterator[str]:
    """Find features by which rows can be sorted so that neighbours nearly always share their label."""
    rows, found = rng.permutation(rows)[:_MOST_PAIRS], []
    for column in features:
        order = rows[np.argsort(column.levels[rows], kind="stable")]
        same = np.diff(column.levels[order]) == 0
        kept = same if column.ranks is None or same.mean() > 0.5 else np.ones_like(same)
        near, far = (order[:-1][kept], order[1:][kept]), (order[:-1][kept], rows[1:][kept])
        if kept.mean() > 0.5 and label.is_closer(near, far, 0.03):
            found.append(column.name)
    for name in found[:3]:
        yield (
            f"Column {name!r} alone gives the label, in nearly every row. If it is not known when a "
            f"prediction is needed, the bound says nothing about that use. Then use --ignore {name!r}."
        )


def _identifier(
    columns: Sequence[Column], compared: Sequence[Column], rows: Rows, once: Rows, rng: np.random.Generator
) -> tuple[Column, str] | None:
    """Find a column whose values recur, and whose name or whose rows show that each stands for someone."""
    found, once = [], rng.permutation(once)
    recurring = [each for each in columns if not each.has_fractions and _recurs(each.levels[rows])]
    for column in sorted(recurring, key=lambda each: (not _is_named_id(each), each.ranks is not None))[
        :_MOST_COMPARED
    ]:
        alike = list(_alike_within(column, compared, once))
        if _is_named_id(column) or compared[-1].name in alike or len(alike) >= max(2, len(compared) / 4):
            found.append((_is_named_id(column), column.ranks is None, len(alike), column, alike))
    if not found:
        return None
    *_, column, alike = max(found, key=lambda each: each[:3])
    shown = [name if name == compared[-1].name else repr(name) for name in alike]
    seen = f"{len(np.unique(column.levels)):,} values are shared by the {len(column.levels):,} rows"
    seen += f", and rows with one value are alike in {abridged(shown, 3)}" * bool(alike)
    return column, (
        f"Column {column.name!r} seems to identify someone: {seen}. Such rows are not independent, and the "
        f"bound is then void. Use --group {_argument(column.name)}."
    )


def _recurs(levels: NDArray[np.int32]) -> bool:
    """Whether there are many values, of which a good part recur. The commonest may stand for none."""
    counts = np.sort(np.bincount(levels))[:-1]
    return bool(np.count_nonzero(counts) >= 8 and counts[counts > 1].sum() >= max(10, len(levels) / 20))


def _is_named_id(column: Column) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column.name)
    return bool(_NAMES_SOMEONE.fullmatch(" ".join(words).lower()))


def _alike_within(column: Column, compared: Sequence[Column], rows: Rows) -> Iterator[str]:
    """The columns in which rows with one value are far more alike than rows with the next.

    Age 40 is much like age 41, but patient 40 is not like patient 41. A few large categories are features.
    """
    order = rows[np.argsort(column.levels[rows], kind="stable")]
    starts = np.flatnonzero(np.diff(column.levels[order], prepend=-1))
    if len(starts) ** 2 >= len(rows):
        several = np.flatnonzero(np.diff(starts) > 1)[:_MOST_PAIRS]
        first, second, following = (
            order[starts[several]],
            order[starts[several] + 1],
            order[starts[several + 1]],
        )
        for other in compared:
            if (
                other is not column
                and other.is_closer((first, second), (first, following), 0.6)
                and not _recodes(other, column)
            ):
                yield other.name


def _recodes(first: Column, second: Column) -> bool:
    """Whether two columns of numbers are in one order, as a length and its square are."""
    if first.ranks is None or second.ranks is None or not (first.levels.any() and second.levels.any()):
        return False
    return bool(abs(np.corrcoef(first.ranks, second.ranks)[0, 1]) > 0.95)


def _near_copies(
    features: Sequence[Column], rows: Rows, unit: str, rng: np.random.Generator
) -> Iterator[str]:
    """Find rows whose nearest neighbours are far nearer than the next ones.

    Among independent points in D dimensions, the kth neighbour is under r times as far as the next with
    probability r^(kD). D is estimated from the farther neighbours. Only measurements count: categories and
    rounding make such gaps by themselves.
    """
    counts = [np.bincount(each.levels[rows]) for each in features]
    measured = [
        (each.ranks[rows], float(np.sum((count / len(rows)) ** 2)))
        for each, count in zip(features, counts, strict=True)
        if each.ranks is not None and count.max() < 0.2 * len(rows)
    ]
    if len(measured) < 3 or len(rows) <= 2 * _NEIGHBOURS:
        return
    points, rounding = np.column_stack([ranks for ranks, _ in measured]), sum(step**2 for _, step in measured)
    lengths, nearest = np.sum(points**2, axis=1), []
    for row in rng.permutation(len(rows))[:_PROBES]:
        close = np.argpartition(lengths - 2 * (points @ points[row]), _NEIGHBOURS)[: _NEIGHBOURS + 1]
        nearest.append(np.sort(np.sum((points[close] - points[row]) ** 2, axis=1))[1:])
    logs = np.log(np.array(nearest) + rounding) / 2
    dimension = math.log(3) / max(np.median(logs[:, -1] - logs[:, _NEIGHBOURS // 3 - 1]), 0.1)
    gaps, places = np.diff(logs, axis=1), np.arange(1, _NEIGHBOURS)
    share = float(np.mean(((gaps > math.log(2.5)) & (gaps * places * dimension > 7)).any(axis=1)))
    if share > max(0.05, 10 / len(logs)):
        yield (
            f"About {share:.0%} of the {unit} have near copies, far nearer than chance explains. If they "
            "come from one subject or from oversampling, they are not independent, and the bound is void. "
            "Certify the data as it was collected, or give --group a column that names each row's source."
        )


def _neighbours(features: Sequence[Column], label: Column, rows: Rows, unit: str) -> Iterator[str]:
    """Find columns in which a row is more like the next than like one a little further on.

    Sorting a table makes both pairs alike, in all but the column that it is sorted by.
    """
    lag = min(len(rows) // 10, 50)
    starts = np.arange(0, len(rows) - lag, 2 + len(rows) // _MOST_PAIRS)
    near, far = (rows[starts], rows[starts + 1]), (rows[starts], rows[starts + lag])
    # A table may be sorted by its label, or joined from a few parts that are.
    spells = np.count_nonzero(np.diff(label.levels[rows])) >= _FEWEST_SPELLS and not _is_sorted(label, rows)
    alike = [label] if spells and label.is_closer(near, far, 0.5) else []
    if label.ranks is None and not alike:
        kept = label.distances(near) + label.distances(far) == 0
        near, far = ((first[kept], second[kept]) for first, second in (near, far))
    keys = [each for each in features if _is_sorted(each, rows)]
    unsorted = [each for each in features if not any(each is key or _recodes(each, key) for key in keys)]
    close = [each for each in unsorted if each.is_closer(near, far, 0.75)]
    if alike or len(close) >= max(min(2, len(features)), len(features) / 4):
        alike += close
        names = [each.name if each is label else repr(each.name) for each in alike]
        yield (
            f"Neighbouring {unit} are alike, in {abridged(names, 3)}, as in a time series or where one "
            "source gave several. If so they are not independent, and the bound is void. Give --group a "
            "column that names independent blocks of rows."
        )


def _is_sorted(column: Column, rows: Rows) -> bool:
    """Whether each category is in one run, or numbers go one way but for a few fresh starts."""
    steps = np.diff(column.levels[rows])
    if column.ranks is None:
        return bool(np.count_nonzero(steps) < 3 * len(np.unique(column.levels[rows])) < len(rows))
    return bool(min(np.sum(steps > 0), np.sum(steps < 0)) <= 0.05 * np.count_nonzero(steps))


def _argument(name: str) -> str:
    return name if re.fullmatch(r"\w+", name) else repr(name)
