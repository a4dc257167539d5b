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
from nonvacuous.tables.table import Table, TableColumn, uncommented

SAMPLE_ROWS = 200

_BLOCK_CELLS = 1 << 18
_SHORT_ROW_ADVICE = "Fill it in. Notes above or below the table are left out by --skip N or --skip-last N."
_LONG_ROW_ADVICE = (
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
        path: The file.
        rows: Those that are not blank.
        row_count: About how many there are.
        as_columns: Makes so many columns from blocks of cells, each of which holds whole rows end to end.
        delimiter: What separates the cells, if it is delimited text.
    """

    path: Path
    rows: Iterator[Row]
    row_count: int
    as_columns: Callable[[Iterator[list[Any]], int], list[pd.Series]]
    delimiter: str | None = None


def table_in(grid: Grid, layout: Layout, known_names: Sequence[str]) -> Table:
    """Make a table of rows. `known_names` are those of a certified file's columns, and show the header."""
    first_rows = list(itertools.islice(grid.rows, SAMPLE_ROWS))
    if not first_rows:
        raise InputError(f"{grid.path} is empty.")
    sample = [[text_of(cell) for cell in row.cells] for row in first_rows]

    titles = _count_titles(grid, sample, layout, known_names)
    notices = [f"Row {row.line} is a title, not an example." for row in first_rows[:titles]]
    top = Row(first_rows[titles].line, _top_cells(sample[titles:], grid.delimiter, layout))
    width = len(top.cells)
    limits.check_table(grid.path, grid.row_count, width)

    has_header = _has_header(grid.path, top, sample[titles + 1 :], layout)
    if has_header:
        start = titles + (layout.header_rows or 1)
        names = _names(top.cells, further_rows=sample[titles + 1 : start])
        if layout.header is None and any(map(is_number, top.cells)):
            notices.append(f"Row {top.line} is taken for the header. If it is an example, say --no-header.")
    else:
        start = titles
        names = [str(number) for number in range(1, width + 1)]
        notices.append(f"There is no header, so the columns are named 1 to {width}.")

    examples = itertools.islice(itertools.chain(first_rows, grid.rows), start, None)
    # The rows at the end need not fit the header, so they are dropped before it is compared with them.
    examples_grid = grid._replace(rows=_without_last(examples, layout.skip_last or 0))
    columns = _columns(examples_grid, top, names)
    return Table(
        grid.path, columns, structs.replace(layout, header=has_header), grid.delimiter, tuple(notices)
    )


def count_known(cells: Sequence[str], known_names: Sequence[str]) -> int:
    """How many of the known names a row holds."""
    return len(set(map(uncommented, cells)) & set(map(uncommented, known_names)))


def _count_titles(grid: Grid, sample: list[list[str]], layout: Layout, known_names: Sequence[str]) -> int:
    """How many rows come before the table."""
    if layout.skip is not None:
        return 0
    # The known names show which row is the header only if it is one row.
    expects_names = bool(known_names) and (layout.header_rows or 1) == 1
    if expects_names:
        counts = [count_known(cells, known_names) for cells in sample]
        if any(counts):
            return counts.index(max(counts))

    # Margins and trailing delimiters are no part of the table's width.
    used = {index for cells in sample for index, cell in enumerate(cells) if cell.strip()}
    cropped = [[cell for index, cell in enumerate(cells) if index in used] for cells in sample]
    width = max(statistics.multimode(map(len, cropped)))
    titles = next((count for count, cells in enumerate(cropped) if not _is_title(cells, width)), 0)
    if titles and grid.delimiter and layout.delimiter is None and not expects_names:
        doubts.check_delimiter(grid.path, sample[titles - 1 :], grid.delimiter)
    return titles


def _is_title(cells: list[str], width: int) -> bool:
    """Whether a row fills at most half of the table's width, or lacks many of its cells."""
    filled = [cell for cell in cells if cell.strip()]
    if len(filled) == 1 and width > 1:
        # Of two columns, the header may name only the second, and an example may lack the first.
        if len(cells) == width == 2 and not cells[0].strip():
            return False
        return len(cells) == 1 or not is_number(filled[0])
    is_sparse = len(filled) <= min(width / 2, 3)
    # R leaves its column of row names out of the header, so one cell less is no title.
    is_short = len(cells) < width - 1
    return (is_sparse or is_short) and not is_number(filled[0])


def _top_cells(sample: list[list[str]], delimiter: str | None, layout: Layout) -> list[str]:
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


def _has_header(path: Path, top: Row, below: list[list[str]], layout: Layout) -> bool:
    if layout.header is not None:
        return layout.header
    return layout.header_rows is not None or doubts.is_header(path, top.line, top.cells, below)


def _names(first_row: list[str], further_rows: list[list[str]]) -> list[str]:
    """A header's names: those of its first row, unless that only has headings above some of the last's."""
    upper = [cell.strip() for cell in first_row]
    if not further_rows or len(further_rows[-1]) != len(upper):
        return upper
    lower = [cell.strip() for cell in further_rows[-1]]
    pairs = list(zip(upper, lower, strict=True))
    # A gap in the first column shows no heading, since an index has no name either.
    has_gaps = any(below and not above for above, below in pairs[1:])
    headings = [cell for cell in upper if cell]
    if has_gaps or len(set(headings)) < len(headings):
        return [below or above for above, below in pairs]
    return upper


def _without_last(rows: Iterator[Row], count: int) -> Iterator[Row]:
    ahead, behind = itertools.tee(rows)
    return (row for _, row in zip(itertools.islice(ahead, count, None), behind, strict=False))


def _columns(grid: Grid, top: Row, names: list[str]) -> tuple[TableColumn, ...]:
    """Gather the cells a block at a time, so that they are never all held as Python objects."""
    width = len(names)
    rows_in_a_block = max(1024, _BLOCK_CELLS // width)
    lines: list[int] = []

    def next_block() -> list[Any]:
        block: list[Any] = []
        for row in itertools.islice(grid.rows, rows_in_a_block):
            lines.append(row.line)
            block += row.cells if len(row.cells) == width else _evened(grid.path, row, top)
        return block

    columns = grid.as_columns(iter(next_block, []), width)
    if not lines:
        raise InputError(f"{grid.path} has no rows below its header.")
    shared_lines = np.array(lines)
    pairs = zip(names, columns, strict=True)
    return tuple(TableColumn(grid.path, name, cells, shared_lines) for name, cells in pairs)


def _evened(path: Path, row: Row, top: Row) -> list[str]:
    """Pad or cut a row to the header's width. Some programs end only one of the two with a delimiter."""
    count = len(row.cells)
    width = len(top.cells)
    unmatched = row.cells[width:] + top.cells[count:]
    if any(cell.strip() for cell in unmatched):
        cells = "1 cell" if count == 1 else f"{count} cells"
        advice = _LONG_ROW_ADVICE if count > width else _SHORT_ROW_ADVICE
        raise InputError(f"{path}, row {row.line}: it has {cells}, but row {top.line} has {width}. {advice}")
    return row.cells[:width] + [""] * (width - count)
