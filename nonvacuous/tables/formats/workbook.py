"""Reading a sheet of a workbook. Its cells keep their types, and one that shows an error is empty."""

from __future__ import annotations

import importlib.util
import json
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.formats.grid import Grid, Row, table_in
from nonvacuous.tables.table import Table

if TYPE_CHECKING:
    from nonvacuous.tables.formats.sheet_reader import MergedRange, Position, Sheet

_READER = Path(__file__).with_name("sheet_reader.py")
# The reader gets this many bytes of memory, or so many for each byte of the file.
_MIN_MEMORY = 2 << 30
_MEMORY_FOR_A_BYTE = 100


def read_workbook(path: Path, layout: Layout, known_names: Sequence[str]) -> Table:
    """Read the sheet that the layout names, or the first visible one."""
    names, sheet = _read_sheet(path, layout)
    if sheet is None:
        wanted = f"sheet {layout.sheet!r}" if layout.sheet else "visible sheet"
        raise InputError(f"{path} has no {wanted}. It has {abridged([repr(name) for name in names], 10)}.")
    which_sheet = f"Reading the sheet {sheet['name']!r}."
    if len(names) > 1:
        which_sheet += f" It is one of {len(names)}. Name another with --sheet."

    rows = [Row(line, cells) for line, cells in sheet["rows"] if line > (layout.skip or 0)]
    try:
        table = table_in(Grid(path, iter(rows), len(rows), _as_columns), layout, known_names)
    except InputError as error:
        raise InputError(f"{which_sheet} {error}") from None

    notices = [which_sheet, *table.notices]
    for stray in sheet["strays"]:
        notices.append(f"Cell {_address(stray)} lies far outside the table, and is not read.")
    if not layout.raw_cells:
        table = _unmerged(table, sheet["merged"])
    return replace(table, notices=tuple(notices))


def _read_sheet(path: Path, layout: Layout) -> tuple[list[str], Sheet | None]:
    """Run `sheet_reader.read_sheet` in a process whose memory is limited."""
    _require("python_calamine")
    size = path.stat().st_size
    max_memory = max(_MIN_MEMORY, _MEMORY_FOR_A_BYTE * size)

    def run(sparse: bool) -> subprocess.CompletedProcess[bytes]:
        arguments = json.dumps([max_memory, str(path), layout.sheet or "", layout.raw_cells, sparse])
        command = [sys.executable, "-P", str(_READER), arguments]
        # openpyxl imports NumPy, whose threads would each reserve memory.
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        return subprocess.run(command, capture_output=True, check=False, env=environment)

    ended = run(sparse=False)
    if path.suffix.lower() in (".xlsx", ".xlsm") and _is_too_sparse(ended.stderr, max_memory):
        _require("openpyxl")
        ended = run(sparse=True)

    complaint = ended.stderr.decode(errors="replace").strip()
    if re.search("memory allocation|MemoryError|limit exceeded", complaint):
        raise InputError(
            f"{path} needs more memory than the limit of {max_memory:,} bytes for a workbook of its size. "
            "Stray cells far from the table can cause that: delete the rows and columns beyond the table."
        )
    if ended.returncode:
        last_line = complaint.rpartition("\n")[2]
        raise ValueError(last_line.rpartition("Error: ")[2])
    limits.check_unpacked(path, size, len(ended.stdout))
    # Our own program wrote this pickle, and nothing in the workbook can add to it.
    names, sheet = pickle.loads(ended.stdout)
    return names, sheet


def _is_too_sparse(complaint: bytes, max_memory: int) -> bool:
    """Whether calamine failed to hold the rectangle up to a far cell. Nothing else is so large at once."""
    allocation = re.search(rb"memory allocation of (\d+) bytes", complaint)
    if allocation:
        return int(allocation[1]) > max_memory / 2
    return b"Cell limit exceeded" in complaint


def _require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise ImportError(library)


def _as_columns(blocks: Iterator[list[Any]], width: int) -> list[pd.Series]:
    cells = [cell for block in blocks for cell in block]
    return [pd.Series(cells[index::width], dtype=object) for index in range(width)]


def _address(position: Position) -> str:
    """A cell's name in a spreadsheet.

    >>> from nonvacuous.tables.formats.workbook import _address
    >>> _address((0, 0)), _address((6, 26)), _address((1_048_575, 16_383))
    ('A1', 'AA7', 'XFD1048576')
    """
    row, column = position
    letters = ""
    while column >= 0:
        letters = chr(ord("A") + column % 26) + letters
        column = column // 26 - 1
    return f"{letters}{row + 1}"


def _unmerged(table: Table, ranges: list[MergedRange]) -> Table:
    """Give every cell of a merged range among the examples the value of its first."""
    cells = np.column_stack([column.cells for column in table.columns])
    for (top, left), (bottom, right) in ranges:
        start, stop = np.searchsorted(table.lines, [top + 1, bottom + 2])
        starts_among_examples = start < stop and table.lines[start] == top + 1
        if starts_among_examples and left < len(table.columns):
            cells[start:stop, left : right + 1] = cells[start, left]
    pairs = zip(table.columns, cells.T, strict=True)
    columns = (replace(column, cells=pd.Series(filled, dtype=object)) for column, filled in pairs)
    return replace(table, columns=tuple(columns))
