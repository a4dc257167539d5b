"""What a file or a frame is read into: a table of typed columns, or arrays."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.runs.schema import Layout
from nonvacuous.tables.cells import folded, is_missing, text_of

Codes = NDArray[np.intp]
"""For each row, its index in a list of distinct cells."""

Declared = Literal["category", "text", "bytes", "lists"]
Storage = Literal["number", "time", "duration", "boolean", "text", "other"]

# By NumPy's letter for a type. Python objects count as text, since each must be looked at alone.
_STORAGE: dict[str, Storage] = {
    "i": "number",
    "u": "number",
    "f": "number",
    "M": "time",
    "m": "duration",
    "b": "boolean",
    "U": "text",
    "O": "text",
}
_SAMPLE_CELLS = 1000
_SEARCHED_CELLS = 20_000
_QUOTED_CHARACTERS = 40


@dataclass(frozen=True, eq=False)
class TableColumn:
    """One column of a table.

    Attributes:
        path: The file.
        name: Its cell of the header, which may be empty.
        cells: Numbers, times and durations have their type where the file gives one. A workbook's column
            has the type `object`, since each of its cells has a type of its own.
        lines: For each row, its line in the file.
        declared: What the file says that it holds, where that is not a number, a time or a duration.
            Bytes and lists are not read, so their cells are empty.
    """

    path: Path
    name: str
    cells: pd.Series
    lines: NDArray[np.int64]
    declared: Declared | None = None

    @property
    def storage(self) -> Storage:
        """The type that the cells have in memory. Text may still turn out to mean numbers or dates."""
        return _STORAGE.get(self.cells.dtype.kind, "other")

    @property
    def is_unread(self) -> bool:
        """Whether it holds bytes or lists, which cannot be a feature."""
        return self.declared in ("bytes", "lists")

    @functools.cached_property
    def sample(self) -> list[Any]:
        """Up to about a thousand cells that are not missing, from all over the column."""
        filled = _thinned(self.cells, _SEARCHED_CELLS).dropna()
        if self.storage == "text":
            filled = filled[filled != ""]
        cells = _thinned(filled, _SAMPLE_CELLS).tolist()
        return [cell for cell in cells if not (isinstance(cell, str) and is_missing(cell))]

    def taken(self, rows: NDArray[Any] | slice) -> "TableColumn":
        return replace(self, cells=self.cells.iloc[rows], lines=self.lines[rows])

    def distinct(self) -> tuple[list[Any], Codes]:
        """The different cells in the order that they first occur, with None for an empty one."""
        codes, cells = pd.factorize(self.cells, use_na_sentinel=False)
        pairs = zip(cells.tolist(), pd.isna(cells), strict=True)
        return [None if is_empty else cell for cell, is_empty in pairs], codes

    def texts(self) -> tuple[list[str], Codes]:
        """The different cells as names, such as those of classes."""
        dtype = self.cells.dtype
        if isinstance(dtype, pd.ArrowDtype) and dtype.kind != "U":
            # Let Arrow write its own types. Python would widen a float32, and give it further digits.
            texts = pd.arrays.ArrowExtensionArray(pa.array(self.cells).cast(pa.string()))
            return replace(self, cells=pd.Series(texts)).texts()
        cells, codes = self.distinct()
        return [text_of(cell) for cell in cells], codes

    def text_at(self, row: int) -> str:
        """One cell as text, which is empty if the cell is."""
        cell = self.cells.iloc[row]
        return "" if pd.isna(cell) else text_of(cell)

    def cite(self, row: int) -> str:
        """Name a cell's file, row and column, and quote it, to begin a message."""
        text = self.text_at(row)
        if len(text) > _QUOTED_CHARACTERS:
            text = f"{text[:_QUOTED_CHARACTERS]}…"
        column = f", column {self.name!r}" if self.name else ""
        return f"{self.path}, row {self.lines[row]}{column}: {text!r}"

    def cite_first(self, is_chosen: NDArray[np.bool_]) -> str:
        """Cite the first of some rows."""
        return self.cite(int(is_chosen.argmax()))


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of equal length.

    Attributes:
        path: The file.
        columns: In the file's order.
        layout: How it lay in its file, with what was recognised there.
        delimiter: What separated the cells, if it was delimited text.
        notices: What was skipped or recognised, for the user to see. They quote no cell.
    """

    path: Path
    columns: tuple[TableColumn, ...]
    layout: Layout
    delimiter: str | None = None
    notices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.columns or not len(self.lines):
            raise InputError(f"{self.path} has no rows.")
        for name, count in collections.Counter(map(folded, self.names)).items():
            if name and count > 1:
                raise InputError(f"{self.path}: {count} columns are named {name!r}. Rename them.")

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def lines(self) -> NDArray[np.int64]:
        return self.columns[0].lines

    @functools.cached_property
    def _by_name(self) -> dict[str, TableColumn]:
        first = self.columns[0]
        by_name = {folded(column.name): column for column in self.columns}
        by_name.setdefault(uncommented(first.name), first)
        return by_name

    def find(self, name: str) -> TableColumn | None:
        """The column of that name, whatever its spaces and letter case."""
        return self._by_name.get(folded(name)) or self._by_name.get(uncommented(name))

    def select(self, names: Sequence[str]) -> list[TableColumn]:
        """Find columns that must be there."""
        found = [self.find(name) for name in names]
        absent = [repr(name) for name, column in zip(names, found, strict=True) if column is None]
        if absent:
            present = abridged([repr(name) for name in self.names], 20)
            raise InputError(f"{self.path} has no column {abridged(absent, 5)}. It has {present}.")
        return [column for column in found if column is not None]

    def column(self, name: str) -> TableColumn:
        """Find one column that must be there."""
        return self.select([name])[0]

    def taken(self, rows: NDArray[Any] | slice) -> "Table":
        # The columns share one array of lines, to save memory.
        lines = self.lines[rows]
        columns = (replace(column, cells=column.cells.iloc[rows], lines=lines) for column in self.columns)
        return replace(self, columns=tuple(columns))


@dataclass(frozen=True, eq=False)
class ArraySource:
    """Features that are numbers already, and have no names.

    Attributes:
        path: Where they came from.
        x: The features, which are all finite.
        labels: One for each row, if there are labels.
        label: The name of the labels' array in an archive.
        notices: What was chosen, for the user to see.
    """

    path: Path
    x: NDArray[Any]
    labels: NDArray[Any] | None
    label: str | None
    notices: tuple[str, ...]

    @property
    def lines(self) -> NDArray[np.int64]:
        """The rows' numbers."""
        return np.arange(len(self.x))

    def taken(self, rows: NDArray[Any]) -> "ArraySource":
        labels = None if self.labels is None else self.labels[rows]
        return replace(self, x=self.x[rows], labels=labels)


Source = Table | ArraySource
"""What has been read from a user's file or frame."""


def uncommented(name: str) -> str:
    """Fold a column's name, without the mark that `numpy.savetxt` puts before a header."""
    return folded(name).removeprefix("# ")


def _thinned(cells: pd.Series, count: int) -> pd.Series:
    """At least `count` evenly spaced cells, and fewer than twice as many; or all, if there are too few."""
    return cells.iloc[:: max(1, len(cells) // count)]
