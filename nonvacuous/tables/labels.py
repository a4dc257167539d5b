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
from nonvacuous.tables.sources import Source
from nonvacuous.tables.table import Column, Table, uncommented
from nonvacuous.tables.values import places_among

QUANTITY = "For a quantity, give --risk absolute=CAP or --risk squared=CAP."
_USUAL_NAMES = ("label", "target", "class", "y")
_NEVER_NAMES = cells.SPREADSHEET_ERRORS | {"", "?", "nan", "<na>"}
# Unless the classes are numbers, "None" may well be one, and "-" the opposite of "+".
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
    return (usual or names[-1:] or [""])[0]


def labels_of(source: Source, name: str | None) -> Column | None:
    """The labels, if the source has them."""
    if isinstance(source, Table):
        return source.find(name or "")
    if source.labels is None:
        return None
    return Column(source.path, "", pd.Series(_as_text(source.labels), dtype=object), source.lines)


def required_labels(source: Source, name: str | None) -> Column:
    if (labels := labels_of(source, name)) is None:
        wanted = f"the labels {name!r}" if name else "the labels"
        raise InputError(f"{source.path} lacks {wanted}.")
    return labels


def words_for_nothing(column: Column, kept: Collection[str] = ()) -> set[str]:
    """The folded cells of a column of labels or groups that name nothing. Those `kept` may be names."""
    texts = column.texts()[0]
    words = {cells.folded(text) for text in texts if cells.is_missing(text)}
    names = [text.strip() for text in texts if not cells.is_missing(text)]
    doubtful = cells.MISSING if len(names) > 1 and all(map(cells.is_number, names)) else _RARELY_NAMES
    # Among codes such as DE and FR, NA is Namibia or North America.
    if len(names) > 1 and all(re.fullmatch("[A-Za-z]{2}", name) and name.isupper() for name in names):
        doubtful -= {"na"}
    return words & (_NEVER_NAMES | (doubtful - set(map(cells.folded, kept))))


def rows_with(column: Column, words: Collection[str]) -> NDArray[np.bool_]:
    if not words:
        return np.zeros(len(column.lines), bool)
    texts, codes = column.texts()
    return np.array([cells.by_value(text) in words for text in texts], bool)[codes]


def dropped_labels(labels: Column, reading: Reading) -> tuple[str, ...]:
    """The cells that stand for no label. Their rows are refused, unless the user said to drop them."""
    kept = cells.MISSING if reading.missing_labels == "keep" else ()
    # What is dropped decides the split, so one odd label among country codes must not change it.
    always = _RARELY_NAMES if reading.missing_labels == "drop" else frozenset()
    words = words_for_nothing(labels, kept) | always | (set(reading.missing_in(labels.name)) - {"none"})
    absent = rows_with(labels, words)
    if reading.missing_labels != "drop" or absent.all():
        refuse_unlabelled(labels, absent)
    return tuple(sorted(words))


def refuse_unlabelled(labels: Column, absent: NDArray[np.bool_]) -> None:
    if not absent.any():
        return
    first = labels.taken(absent).texts()[0][0]
    others = list(map(str, labels.lines[absent][1:].tolist()))
    sentences = [f"{labels.place(int(absent.argmax()))} is no label."]
    if others:
        sentences.append(f"Nor is there one in row {abridged(others, 8)}.")
    sentences.append("Fill it in, or leave such rows out with --missing-labels drop.")
    if cells.folded(first) in cells.MISSING - _NEVER_NAMES:
        sentences.append("If it is a class, give --missing-labels keep.")
    raise InputError(" ".join(sentences))


def groups_of(source: Source, name: str | None) -> Groups:
    """Number the groups that a column names. Spellings of one name are one group."""
    if name is None:
        return None
    if not isinstance(source, Table):
        raise InputError("--group is for tables only. In Python, groups= goes with arrays.")
    column = source.column(name)
    absent = rows_with(column, words_for_nothing(column, cells.MISSING - _RARELY_NAMES))
    if absent.any():
        raise InputError(f"{column.place(int(absent.argmax()))} is no group. Fill it in.")
    texts, codes = column.texts()
    # Programs turn 007 into 7, and 7 into 7.0. But 1.1 and 1.10 may be two patients.
    keys = np.array([cells.folded(text).lstrip("0").removesuffix(".0") for text in texts], object)
    return checked_groups(pd.factorize(keys)[0][codes], len(codes))


def counts_of(column: Column) -> collections.Counter[str]:
    """How many rows have each cell."""
    texts, codes = column.texts()
    counts = collections.Counter[str]()
    for text, count in zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True):
        counts[text] += count
    return counts


def has_fractions(texts: Collection[str]) -> bool:
    """Whether some are such as 512.1. Those may be codes, of which 512.10 is another."""
    return any(re.fullmatch(r"-?\d+\.\d+", cells.by_value(text)) for text in texts)


def classes_in(labels: Column, matching: Matching, units: disclosure.Units) -> tuple[str, ...]:
    """List the classes of the prior's rows, each in its commonest spelling: numbers first, by value."""
    key = cells.KEYS[matching]
    spelt: dict[str, str] = {}
    for text, _ in counts_of(labels).most_common():
        # As numpy.savetxt writes it, a number is too long to read.
        spelt.setdefault(key(text), key(text) if "e+" in text and cells.is_number(text) else text.strip())
    subject = f"In the prior's {len(labels.lines):,} rows, the label {labels.name!r}".removesuffix(" ''")
    if len(spelt) < 2:
        raise InputError(f"{subject} is always {next(iter(spelt.values()))!r}: one class.")
    if len(spelt) > min(MAX_CLASSES, max(10, len(pd.unique(units)) // 2)):
        raise InputError(
            f"{subject} has {len(spelt):,} different values, but the error is about at most "
            f"{MAX_CLASSES:,} classes that recur. Is --label right? {QUANTITY}"
        )
    # A rare label may be a note about someone. A number is none, and the two commonest are the question.
    is_common = disclosure.shared_by_enough(
        class_numbers(labels, matching, list(spelt.values())).astype(np.intp), units
    )
    kept = [name for rank, name in enumerate(spelt) if rank < 2 or is_common[rank] or cells.is_number(name)]

    def order(name: str) -> tuple[bool, float, str]:
        value = cells.number(cells.unit_split(name)[0], ".") if cells.is_number(name) else None
        return value is None, value or 0, name

    return tuple(spelt[name] for name in sorted(kept, key=order))


def class_numbers(labels: Column, matching: Matching, classes: Sequence[str]) -> NDArray[np.int32]:
    return places_among(labels, matching, list(map(cells.KEYS[matching], classes)), NO_CLASS)


def counted(column: Column) -> str:
    """List the commonest cells, with their numbers of rows. This is for the terminal, and is never stored."""
    return abridged([f"{text!r} ({count:,})" for text, count in counts_of(column).most_common()], 5)


def _as_text(labels: NDArray[Any]) -> NDArray[Any]:
    if labels.dtype.kind == "S":
        labels = np.strings.decode(labels, "utf-8", "backslashreplace")
    if labels.dtype.kind == "f" and (np.abs(labels) < 2.0**15).all() and (labels % 1 == 0).all():
        labels = labels.astype(np.int32)
    return labels.astype(np.dtypes.StringDType()).astype(object)
