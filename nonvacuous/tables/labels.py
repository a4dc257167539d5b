"""A file's labels and groups: which rows lack one, and what the classes are."""

import collections
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.inputs.examples import NO_CLASS
from nonvacuous.inputs.groups import Groups, checked_groups
from nonvacuous.runs.schema import Matching
from nonvacuous.tables import cells, disclosure
from nonvacuous.tables.limits import MAX_CLASSES
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.table import Source, Table, TableColumn, uncommented
from nonvacuous.tables.values import indices_among

QUANTITY_ADVICE = "For a quantity, give --risk absolute=CAP or --risk squared=CAP."

_USUAL_NAMES = ("label", "target", "class", "y")
# Folded cells that are never the name of a class or a group.
_NEVER_NAMES = cells.SPREADSHEET_ERRORS | {"", "?", "nan", "<na>"}
# These rarely are. "None" may well be a class, and "-" the opposite of "+", unless the others are numbers.
_RARELY_NAMES = frozenset({"na", "n/a", "null", "\\n"})


def label_name(source: Source, reading: Reading) -> str | None:
    """The labels' column: the one asked for, the one with a usual name, or the last."""
    if not isinstance(source, Table):
        return source.label
    if reading.label is not None:
        return source.column(reading.label).name
    group = source.column(reading.group) if reading.group else None
    names = [column.name for column in source.columns if column.name and column is not group]
    usual = [name for name in names if uncommented(name) in _USUAL_NAMES]
    # Beside another of these names, or beside "x", "y" is likely a coordinate.
    if len(usual) > 1 or source.find("x"):
        usual = [name for name in usual if uncommented(name) != "y"]
    if len(usual) > 1:
        raise InputError(f"In {source.path}, either of {usual} could be the label. Name it with --label.")
    if usual:
        return usual[0]
    return names[-1] if names else ""


def labels_of(source: Source, name: str | None) -> TableColumn | None:
    """The labels, if the source has them."""
    if isinstance(source, Table):
        return source.find(name or "")
    if source.labels is None:
        return None
    return TableColumn(source.path, "", pd.Series(_as_text(source.labels), dtype=object), source.lines)


def required_labels(source: Source, name: str | None) -> TableColumn:
    """The labels, which the source must have."""
    labels = labels_of(source, name)
    if labels is None:
        wanted = f"the labels {name!r}" if name else "the labels"
        raise InputError(f"{source.path} lacks {wanted}.")
    return labels


def _as_text(labels: NDArray[Any]) -> NDArray[Any]:
    if labels.dtype.kind == "S":
        labels = np.strings.decode(labels, "utf-8", "backslashreplace")
    if labels.dtype.kind == "f" and (np.abs(labels) < 2.0**15).all() and (labels % 1 == 0).all():
        labels = labels.astype(np.int32)
    return labels.astype(np.dtypes.StringDType()).astype(object)


def words_for_nothing(column: TableColumn, kept: Collection[str] = ()) -> set[str]:
    """The folded cells of a column of labels or groups that name nothing. Those `kept` may be names."""
    texts, _ = column.texts()
    words = {cells.folded(text) for text in texts if cells.is_missing(text)}
    names = [text.strip() for text in texts if not cells.is_missing(text)]
    doubtful = _RARELY_NAMES
    if len(names) > 1 and all(map(cells.is_number, names)):
        doubtful = cells.MISSING
    elif len(names) > 1 and all(re.fullmatch("[A-Z]{2}", name) for name in names):
        # Among codes such as DE and FR, NA is Namibia or North America.
        doubtful = _RARELY_NAMES - {"na"}
    return words & (_NEVER_NAMES | (doubtful - set(map(cells.folded, kept))))


def rows_with(column: TableColumn, words: Collection[str]) -> NDArray[np.bool_]:
    """For each row, whether its cell is one of these folded words."""
    if not words:
        return np.zeros(len(column.lines), bool)
    texts, codes = column.texts()
    return np.array([cells.by_value(text) in words for text in texts], bool)[codes]


def dropped_labels(labels: TableColumn, reading: Reading) -> tuple[str, ...]:
    """The cells that stand for no label. Their rows are refused, unless the user said to drop them."""
    if reading.missing_labels == "keep":
        words = words_for_nothing(labels, kept=cells.MISSING)
    else:
        words = words_for_nothing(labels) | (set(reading.missing_in(labels.name)) - {"none"})
    if reading.missing_labels == "drop":
        # What is dropped decides the split, so one odd label among country codes must not change it.
        words |= _RARELY_NAMES
    is_unlabelled = rows_with(labels, words)
    if reading.missing_labels != "drop" or is_unlabelled.all():
        refuse_unlabelled(labels, is_unlabelled, are_classes=not reading.quantity)
    return tuple(sorted(words))


def refuse_unlabelled(labels: TableColumn, is_unlabelled: NDArray[np.bool_], *, are_classes: bool) -> None:
    """Name the rows that lack a label, if there are any."""
    if not is_unlabelled.any():
        return
    first, *others = np.flatnonzero(is_unlabelled).tolist()
    sentences = [f"{labels.cite(first)} is no label."]
    if others:
        lines = [str(line) for line in labels.lines[others]]
        sentences.append(f"Nor is there one in row {abridged(lines, 8)}.")
    sentences.append("Fill it in, or leave such rows out with --missing-labels drop.")
    if are_classes and cells.folded(labels.text_at(first)) not in _NEVER_NAMES:
        sentences.append("If it is a class, give --missing-labels keep.")
    raise InputError(" ".join(sentences))


def groups_of(source: Source, name: str | None) -> Groups:
    """Number the groups that a column names. Spellings of one name are one group."""
    if name is None:
        return None
    if not isinstance(source, Table):
        raise InputError("--group is for tables only. In Python, groups= goes with arrays.")
    column = source.column(name)
    has_no_group = rows_with(column, words_for_nothing(column, kept=cells.MISSING - _RARELY_NAMES))
    if has_no_group.any():
        raise InputError(f"{column.cite_first(has_no_group)} is no group. Fill it in.")
    texts, codes = column.texts()
    # Programs turn 007 into 7, and 7 into 7.0. But 1.1 and 1.10 may be two patients.
    keys = np.array([cells.folded(text).lstrip("0").removesuffix(".0") for text in texts], object)
    numbers, _ = pd.factorize(keys)
    return checked_groups(numbers[codes], len(codes))


def counts_of(column: TableColumn) -> collections.Counter[str]:
    """How many rows have each cell."""
    texts, codes = column.texts()
    counts = collections.Counter[str]()
    for text, count in zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True):
        counts[text] += count
    return counts


def counted(column: TableColumn) -> str:
    """List the commonest cells, with their numbers of rows. This is for the terminal, and is never stored."""
    return abridged([f"{text!r} ({count:,})" for text, count in counts_of(column).most_common()], 5)


def has_fractions(texts: Collection[str]) -> bool:
    """Whether some are such as 512.1. Those may be codes, of which 512.10 is another."""
    return any(re.fullmatch(r"-?\d+\.\d+", cells.by_value(text)) for text in texts)


def classes_in(labels: TableColumn, matching: Matching, subjects: disclosure.Subjects) -> tuple[str, ...]:
    """List the classes of the prior's rows, each in its commonest spelling: numbers first, by value."""
    spellings = _commonest_spellings(labels, matching)
    _check_class_count(labels, list(spellings.values()), len(pd.unique(subjects)))
    numbers = class_numbers(labels, matching, list(spellings.values()))
    is_common = disclosure.shared_by_enough(numbers.astype(np.intp), subjects)
    # A rare label may be a note about someone. A number is none, and the two commonest are the question.
    kept = [key for rank, key in enumerate(spellings) if rank < 2 or is_common[rank] or cells.is_number(key)]
    return tuple(spellings[key] for key in sorted(kept, key=_numbers_first))


def _commonest_spellings(labels: TableColumn, matching: Matching) -> dict[str, str]:
    """From each class's key to its name, the commonest class first."""
    spellings: dict[str, str] = {}
    for text, _ in counts_of(labels).most_common():
        key = cells.KEYS[matching](text)
        # As numpy.savetxt writes it, a number is too long to read.
        is_long_number = "e+" in text and cells.is_number(text)
        spellings.setdefault(key, key if is_long_number else text.strip())
    return spellings


def _check_class_count(labels: TableColumn, classes: list[str], subject_count: int) -> None:
    label = f"the label {labels.name!r}" if labels.name else "the label"
    opening = f"In the prior's {len(labels.lines):,} rows, {label}"
    if len(classes) < 2:
        raise InputError(f"{opening} is always {classes[0]!r}: one class.")
    if len(classes) > min(MAX_CLASSES, max(10, subject_count // 2)):
        raise InputError(
            f"{opening} has {len(classes):,} different values, but the error is about at most "
            f"{MAX_CLASSES:,} classes that recur. Is --label right? {QUANTITY_ADVICE}"
        )


def _numbers_first(name: str) -> tuple[bool, float, str]:
    bare, _ = cells.unit_split(name)
    value = cells.number(bare, ".") if cells.is_number(name) else None
    return value is None, value or 0, name


def class_numbers(labels: TableColumn, matching: Matching, classes: Sequence[str]) -> NDArray[np.int32]:
    """Each row's index among the classes, or `NO_CLASS`."""
    keys = [cells.KEYS[matching](name) for name in classes]
    return indices_among(labels, matching, keys, otherwise=NO_CLASS)
