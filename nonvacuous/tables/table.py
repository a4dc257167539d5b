"""The typed frame that every file, and every frame of another library, is read into."""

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
from nonvacuous.tables import limits
from nonvacuous.tables.cells import folded, is_missing, text_of

Codes = NDArray[np.intp]
"""For each row, its place in a list of distinct cells."""

Declared = Literal["category", "text", "bytes", "lists"]

_SAMPLE_CELLS = 1000
_SEARCHED_CELLS = 20_000
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True, eq=False)
class Column:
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
    def kind(self) -> str:
        """NumPy's letter for its type."""
        return str(self.cells.dtype.kind)

    def taken(self, rows: NDArray[Any] | slice) -> "Column":
        return replace(self, cells=self.cells.iloc[rows], lines=self.lines[rows])

    def distinct(self) -> tuple[list[Any], Codes]:
        """The different cells in the order that they first occur, with None for an empty one."""
        codes, cells = pd.factorize(self.cells, use_na_sentinel=False)
        empty = pd.isna(cells)
        return [None if gap else cell for cell, gap in zip(cells.tolist(), empty, strict=True)], codes

    def texts(self) -> tuple[list[str], Codes]:
        """The different cells as names, such as those of classes."""
        if self.kind != "U" and isinstance(self.cells.dtype, pd.ArrowDtype):
            # Arrow names its own types. Python would widen a float32, and give it further digits.
            texts = pd.arrays.ArrowExtensionArray(pa.array(self.cells).cast(pa.string()))
            return replace(self, cells=pd.Series(texts)).texts()
        cells, codes = self.distinct()
        return list(map(text_of, cells)), codes

    @functools.cached_property
    def sample(self) -> list[Any]:
        """Up to about a thousand cells that are not missing, from all over the column."""
        filled = self.cells.iloc[:: max(1, len(self.cells) // _SEARCHED_CELLS)].dropna()
        filled = filled[filled != ""] if self.kind in "OU" else filled
        spread = filled.iloc[:: max(1, len(filled) // _SAMPLE_CELLS)]
        return [cell for cell in spread.tolist() if not (isinstance(cell, str) and is_missing(cell))]

    def place(self, row: int) -> str:
        """Name a cell, and quote it."""
        cell = self.cells.iloc[row]
        text = "" if pd.isna(cell) else text_of(cell)
        shown = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
        column = f", column {self.name!r}" if self.name else ""
        return f"{self.path}, row {self.lines[row]}{column}: {shown!r}"


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of equal length.

    Attributes:
        layout: How it lay in its file, with what was recognised there.
        delimiter: What separated the cells, if it was delimited text.
        notices: What was skipped or recognised, for the user to see. They quote no cell.
    """

    path: Path
    columns: tuple[Column, ...]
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
    def _by_name(self) -> dict[str, Column]:
        first = self.columns[0]
        return {uncommented(first.name): first} | {folded(column.name): column for column in self.columns}

    def find(self, name: str) -> Column | None:
        """The column of that name, whatever its spaces and letter case."""
        return self._by_name.get(folded(name)) or self._by_name.get(uncommented(name))

    def select(self, names: Sequence[str]) -> list[Column]:
        """Find columns that must be there."""
        if absent := [repr(name) for name in names if self.find(name) is None]:
            present = abridged(list(map(repr, self.names)), 20)
            raise InputError(f"{self.path} has no column {abridged(absent, 5)}. It has {present}.")
        return list(filter(None, map(self.find, names)))

    def column(self, name: str) -> Column:
        return self.select([name])[0]

    def taken(self, rows: NDArray[Any] | slice) -> "Table":
        lines = self.lines[rows]
        columns = (replace(each, cells=each.cells.iloc[rows], lines=lines) for each in self.columns)
        return replace(self, columns=tuple(columns))


def uncommented(name: str) -> str:
    """Fold a column's name, without the mark that `numpy.savetxt` puts before a header."""
    return folded(name).removeprefix("# ")


def table_of_frame(frame: pd.DataFrame, name: str) -> Table:
    """Take a pandas DataFrame as a table. Its rows are counted from 0, and its index is no column."""
    limits.check_table(name, *frame.shape)
    lines = np.arange(len(frame))
    columns = []
    for title, cells in frame.items():
        cells = _plainly_stored(cells)
        declared = _declared(cells)
        readable = pd.Series(np.nan, cells.index) if declared in ("bytes", "lists") else cells
        columns.append(Column(Path(name), str(title).strip(), readable, lines, declared))
    return Table(Path(name), tuple(columns), Layout(header=True))


def _plainly_stored(cells: pd.Series) -> pd.Series:
    """The same values, in a kind of storage that every operation of pandas and Arrow takes."""
    dtype = cells.dtype
    if isinstance(dtype, pd.SparseDtype):
        return cells.sparse.to_dense()
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        return cells.astype(dtype.newbyteorder())
    if isinstance(dtype, pd.ArrowDtype) and (
        pa.types.is_dictionary(dtype.pyarrow_dtype) or dtype.pyarrow_dtype == pa.string_view()
    ):
        return pa.array(cells.array).to_pandas()
    return cells


def _declared(cells: pd.Series) -> Declared | None:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "category"
    if cells.dtype.kind not in "OU":
        return None
    if not all(map(pd.api.types.is_scalar, cells.tolist())):
        return "lists"
    found: dict[str, Declared] = {"string": "text", "bytes": "bytes"}
    return found.get(pd.api.types.infer_dtype(cells))
