"""Reading a sheet of a workbook. Its cells keep their types, and one that shows an error is empty."""

import importlib.util
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.grid import Grid, Row, table_in
from nonvacuous.tables.table import Table

_READER = Path(__file__).with_name("sheet_reader.py")
# The reader gets this many bytes of memory, or so many for each byte of the file.
_MIN_MEMORY = 2 << 30
_MEMORY_FOR_A_BYTE = 100

Corner = tuple[int, int]
"""A cell's row and column, counted from 0."""


def read_workbook(path: Path, layout: Layout, known_names: Sequence[str]) -> Table:
    sheet = _read_sheet(path, layout)
    if "rows" not in sheet:
        wanted = f"sheet {layout.sheet!r}" if layout.sheet else "visible sheet"
        raise InputError(f"{path} has no {wanted}. It has {abridged(list(map(repr, sheet['names'])), 10)}.")
    rows = [Row(*row) for row in sheet["rows"] if row[0] > (layout.skip or 0)]
    grid = Grid(path, iter(rows), len(rows), _packed)
    count = len(sheet["names"])
    others = f", one of {count}. --sheet names another" if count > 1 else ""
    notice = f"Reading the sheet {sheet['name']!r}{others}."
    try:
        table = table_in(grid, layout, known_names)
    except InputError as error:
        raise InputError(f"{notice} {error}") from None
    table = replace(table, notices=(notice, *table.notices))
    return table if layout.raw_cells else _unmerged(table, sheet["merged"])


def _read_sheet(path: Path, layout: Layout) -> dict[str, Any]:
    if importlib.util.find_spec("python_calamine") is None:
        raise ImportError("python_calamine")
    size = path.stat().st_size
    memory = max(_MIN_MEMORY, _MEMORY_FOR_A_BYTE * size)
    arguments = [_READER, path, layout.sheet or "", layout.raw_cells, memory]
    ended = subprocess.run([sys.executable, "-P", *map(str, arguments)], capture_output=True, check=False)
    complaint = ended.stderr.decode(errors="replace").strip()
    if re.search("memory allocation|MemoryError|limit exceeded", complaint):
        raise InputError(
            f"{path} needs more memory than the limit of {memory:,} bytes for a workbook of its size. "
            "A stray cell far from the table can cause that: delete the rows and columns beyond the table."
        )
    if ended.returncode:
        raise ValueError(complaint.rpartition("\n")[2].rpartition("Error: ")[2])
    limits.check_unpacked(path, size, len(ended.stdout))
    # Our own program wrote this, and nothing in the workbook can add to it.
    return dict(pickle.loads(ended.stdout))


def _packed(blocks: Iterator[list[Any]], width: int) -> list[pd.Series]:
    cells = [cell for block in blocks for cell in block]
    return [pd.Series(cells[place::width], dtype=object) for place in range(width)]


def _unmerged(table: Table, ranges: list[tuple[Corner, Corner]]) -> Table:
    """Give every cell of a merged range among the examples the value of its first."""
    cells = np.column_stack([column.cells for column in table.columns])
    for (top, left), (bottom, right) in ranges:
        first, stop = np.searchsorted(table.lines, [top + 1, bottom + 2])
        if first < stop and table.lines[first] == top + 1 and left < len(table.columns):
            cells[first:stop, left : right + 1] = cells[first, left]
    pairs = zip(table.columns, cells.T, strict=True)
    columns = (replace(column, cells=pd.Series(filled, dtype=object)) for column, filled in pairs)
    return replace(table, columns=tuple(columns))
