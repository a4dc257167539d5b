"""Finding the table among the rows of a text file or a sheet: its titles, its header and its examples."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from msgspec import structs

from nonvacuous.core.errors import InputError
from nonvacuous.runs.schema import Layout
from nonvacuous.tables import doubts, limits
from nonvacuous.tables.cells import is_number, text_of
from nonvacuous.tables.table import Column, Table, uncommented

SAMPLE_ROWS = 200
_BLOCK_CELLS = 1 << 18
_SHORT_ROW = "Fill it in, or delete it if it is a note."
_LONG_ROW = (
    "Every column needs a name, and a cell that holds the delimiter needs quotation marks. "
    "--skip N leaves out N lines of titles, and --delimiter names the delimiter."
)


class Row(NamedTuple):
    """A row that is not blank, and the line of the file that it starts on."""

    line: int
    cells: list[Any]


class Grid(NamedTuple):
    """A file's rows.

    Attributes:
        row_count: About how many there are.
        packed: Makes so many columns from blocks of cells, each of which holds whole rows end to end.
        delimiter: What separates the cells, if it is delimited text.
    """

    path: Path
    rows: Iterator[Row]
    row_count: int
    packed: Callable[[Iterator[list[Any]], int], list[pd.Series]]
    delimiter: str | None = None


def table_in(grid: Grid, layout: Layout, known_names: Sequence[str]) -> Table:
    """Make a table of rows. `known_names` are those of a certified file's columns, and show the header."""
    start = list(itertools.islice(grid.rows, SAMPLE_ROWS))
    if not start:
        raise InputError(f"{grid.path} is empty.")
    sample = [list(map(text_of, row.cells)) for row in start]
    header_rows = layout.header_rows or 1
    # The names show which row is the header only if it is one row.
    known_names = known_names if header_rows == 1 else ()
    titles = _count_titles(sample, known_names) if layout.skip is None else 0
    notices = [f"Row {row.line} is a title, not an example." for row in start[:titles]]
    if titles and grid.delimiter and layout.delimiter is None and not known_names:
        doubts.check_delimiter(grid.path, sample[titles - 1 :], grid.delimiter)

    top = Row(start[titles].line, _one_for_each_column(sample[titles:], grid.delimiter, layout))
    width = len(top.cells)
    limits.check_table(grid.path, grid.row_count, width)
    has_header = layout.header
    if has_header is None:
        has_header = bool(layout.header_rows) or doubts.is_header(grid.path, *top, sample[titles + 1 :])
    if not has_header:
        notices.append(f"There is no header, so the columns are named 1 to {width}.")
    elif layout.header is None and any(map(is_number, top.cells)):
        notices.append(f"Row {top.line} is taken for the header. If it is an example, say --no-header.")

    above = titles + (header_rows if has_header else 0)
    examples = itertools.islice(itertools.chain(start, grid.rows), above, None)
    names = (
        _names(top.cells, sample[titles + 1 : above]) if has_header else [str(n + 1) for n in range(width)]
    )
    columns = _columns(grid._replace(rows=examples), top, names, layout.skip_last or 0)
    layout = structs.replace(layout, header=has_header)
    return Table(grid.path, columns, layout, grid.delimiter, tuple(notices))


def count_known(cells: Sequence[str], known_names: Sequence[str]) -> int:
    """How many of the known names a row holds."""
    return len(set(map(uncommented, cells)) & set(map(uncommented, known_names))) if known_names else 0


def _count_titles(sample: list[list[str]], known_names: Sequence[str]) -> int:
    """How many rows come before the table. They fill at most half of its width, or lack many of its cells."""
    known = [count_known(cells, known_names) for cells in sample]
    if any(known):
        return known.index(max(known))
    # Margins and trailing delimiters are no part of the table's width.
    used = {place for cells in sample for place, cell in enumerate(cells) if cell.strip()}
    sample = [[cell for place, cell in enumerate(cells) if place in used] for cells in sample]
    width = max(statistics.multimode(map(len, sample)))

    def is_title(cells: list[str]) -> bool:
        filled = [cell for cell in cells if cell.strip()]
        if len(filled) == 1 and width > 1:
            # Of two columns, the header may name only the second, and an example may lack the first.
            if len(cells) == width == 2 and not cells[0].strip():
                return False
            return len(cells) == 1 or not is_number(filled[0])
        sparse = 2 * len(filled) <= width and len(filled) <= 3
        # R leaves its column of row names out of the header, so one cell less is no title.
        return (sparse or len(cells) < width - 1) and not is_number(filled[0])

    return next((place for place, cells in enumerate(sample) if not is_title(cells)), 0)


def _names(first: list[str], further: list[list[str]]) -> list[str]:
    """A header's names: those of its first row, unless that only has headings above some of the last's."""
    upper = [cell.strip() for cell in first]
    last = further[-1] if further and len(further[-1]) == len(first) else first
    pairs = list(zip(upper, map(str.strip, last), strict=True))
    has_gaps = any(below and not above for above, below in pairs)
    return [below or above for above, below in pairs] if has_gaps else upper


def _one_for_each_column(sample: list[list[str]], delimiter: str | None, layout: Layout) -> list[str]:
    """The first row, without the # that NumPy puts before it, and with a cell for R's row names."""
    first, *below = sample
    if delimiter == " " and first[0] == "#" and all(len(cells) < len(first) for cells in below):
        return first[1:]
    row_names = {cells[0] for cells in below}
    has_row_names = (
        layout.header is not False
        and len(row_names) == len(below) > 1
        and all(len(cells) == len(first) + 1 for cells in below)
        and any(cells[-1].strip() for cells in below)
        and all(name.isdecimal() or not is_number(name) for name in row_names)
    )
    return ["", *first] if has_row_names else first


def _columns(grid: Grid, top: Row, names: list[str], skip_last: int) -> tuple[Column, ...]:
    """Gather the cells a block at a time, so that they are never all held as Python objects."""
    ahead, rows = itertools.tee(grid.rows)
    # The rows at the end need not fit the header, so they are dropped first.
    rows = (row for _, row in zip(itertools.islice(ahead, skip_last, None), rows, strict=False))
    lines: list[int] = []

    def next_block() -> list[Any]:
        block: list[Any] = []
        for row in itertools.islice(rows, max(1024, _BLOCK_CELLS // len(names))):
            lines.append(row.line)
            block += row.cells if len(row.cells) == len(names) else _evened(grid.path, row, top)
        return block

    columns = grid.packed(iter(next_block, []), len(names))
    if not lines:
        raise InputError(f"{grid.path} has no rows below its header.")
    numbered = np.array(lines)
    return tuple(Column(grid.path, name, cells, numbered) for name, cells in zip(names, columns, strict=True))


def _evened(path: Path, row: Row, top: Row) -> list[str]:
    """Pad or cut a row to the header's width. Some programs end only one of the two with a delimiter."""
    count, width = len(row.cells), len(top.cells)
    if any(map(str.strip, [*row.cells[width:], *top.cells[count:]])):
        cells = "1 cell" if count == 1 else f"{count} cells"
        way_out = _LONG_ROW if count > width else _SHORT_ROW
        raise InputError(f"{path}, row {row.line}: it has {cells}, but row {top.line} has {width}. {way_out}")
    return [*row.cells, *[""] * width][:width]
