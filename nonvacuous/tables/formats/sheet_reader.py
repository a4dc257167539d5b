"""A program that writes one sheet of a workbook to standard output, within a limit on its memory.

A workbook does not say how much memory it needs, and calamine ends a process that has too little. So
`workbook.py` runs this file in a process of its own. It imports nothing of the package, to start quickly.
"""

import contextlib
import heapq
import json
import pickle
import sys
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict
from xml.etree import ElementTree

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

Position = tuple[int, int]
"""A cell's row and column, counted from 0."""

MergedRange = tuple[Position, Position]
"""A range's top left and bottom right cells."""

_Row = tuple[int, list[Any]]

# A lone cell is no part of the table if at least so many empty columns lie between them.
_MIN_GAP = 10
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class Sheet(TypedDict):
    """One sheet of a workbook.

    Attributes:
        name: Its name.
        rows: Those that are not blank, each with its line. They are all equally long.
        merged: Its merged ranges.
        strays: Lone cells far to the right of the table, which are not among the rows.
    """

    name: str
    rows: list[_Row]
    merged: list[MergedRange]
    strays: list[Position]


def read_sheet(path: str, name: str, count_hidden: bool, sparse: bool) -> tuple[list[str], Sheet | None]:
    """The names of a workbook's sheets; and the named or the first one, if there is such a sheet."""
    book = CalamineWorkbook.from_path(path)
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets]
    shown = [sheet.name for sheet in sheets if count_hidden or sheet.visible == SheetVisibleEnum.Visible]
    name = name or next(iter(shown), "")
    if name not in names:
        return names, None

    rows, merged = _read_sparse(path, name) if sparse else _read_dense(book, path, name)
    strays = _remove_strays(rows)
    return names, Sheet(name=name, rows=_padded(rows), merged=merged, strays=strays)


def _read_dense(book: CalamineWorkbook, path: str, name: str) -> tuple[list[_Row], list[MergedRange]]:
    """Read with calamine, which is quick, but holds the whole rectangle up to the last cell in memory."""
    is_ods = path.lower().endswith(".ods")
    sheet = book.get_sheet_by_name(name, load_merged_cells=not is_ods)
    if sheet.start is None:
        return [], []
    # The rows start at the sheet's top, but not at its left edge.
    margin = [""] * sheet.start[1]
    rows = _filled_rows(margin + cells for cells in sheet.iter_rows())
    return rows, list(_merged_in_ods(path, name)) if is_ods else sheet.merged_cell_ranges


def _read_sparse(path: str, name: str) -> tuple[list[_Row], list[MergedRange]]:
    """Read XLSX with openpyxl, which is slow, but holds only the cells that exist."""
    import openpyxl

    streamed = openpyxl.load_workbook(path, read_only=True, data_only=True)[name]
    # Otherwise every row would be padded to the sheet's last column.
    streamed.reset_dimensions()
    rows = _filled_rows([_as_in_calamine(cell) for cell in cells] for cells in streamed.iter_rows())
    # A sheet that is streamed has no merged ranges.
    ranges = openpyxl.load_workbook(path, data_only=True)[name].merged_cells.ranges
    merged = [((each.min_row - 1, each.min_col - 1), (each.max_row - 1, each.max_col - 1)) for each in ranges]
    return rows, merged


def _as_in_calamine(cell: Any) -> Any:
    """The value of openpyxl's cell, which is an empty text if it has none or shows an error."""
    return "" if cell.value is None or cell.data_type == "e" else cell.value


def _filled_rows(rows: Iterable[list[Any]]) -> list[_Row]:
    """The rows that are not blank, each with its line, and without the blank cells at its end."""
    numbered = ((line, _trimmed(cells)) for line, cells in enumerate(rows, 1) if cells.count("") < len(cells))
    return [(line, cells) for line, cells in numbered if cells]


def _trimmed(cells: list[Any]) -> list[Any]:
    end = len(cells)
    while end and not str(cells[end - 1]).strip():
        end -= 1
    return cells[:end]


def _remove_strays(rows: list[_Row]) -> list[Position]:
    """Remove each last cell of a row that lies far to the right of every other cell, and say where it was."""
    strays = []
    while len(rows) > 1:
        (line, longest), (_, next_longest) = heapq.nlargest(2, rows, key=lambda row: len(row[1]))
        rest = _trimmed(longest[:-1])
        if len(longest) - max(len(rest), len(next_longest)) <= _MIN_GAP:
            break
        strays.append((line - 1, len(longest) - 1))
        longest[:] = rest
    return strays


def _padded(rows: list[_Row]) -> list[_Row]:
    width = max((len(cells) for _, cells in rows), default=0)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows if cells]


def _merged_in_ods(path: str, name: str) -> Iterator[MergedRange]:
    """The merged ranges of an ODS sheet, which calamine does not give. Each is noted on its first cell."""
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        is_wanted = False
        row = 0
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            if event == "start" and element.tag == f"{_ODS}table":
                is_wanted = element.get(f"{_ODS}name") == name
            if event == "end" and element.tag == f"{_ODS}table-row":
                if is_wanted:
                    yield from _merged_in_ods_row(element, row)
                    row += _ods_count(element, "rows-repeated")
                element.clear()


def _merged_in_ods_row(cells: ElementTree.Element, first_row: int) -> Iterator[MergedRange]:
    column = 0
    for cell in cells:
        height = _ods_count(cell, "rows-spanned")
        width = _ods_count(cell, "columns-spanned")
        if height > 1 or width > 1:
            for row in range(first_row, first_row + _ods_count(cells, "rows-repeated")):
                yield (row, column), (row + height - 1, column + width - 1)
        column += _ods_count(cell, "columns-repeated")


def _ods_count(element: ElementTree.Element, what: str) -> int:
    return int(element.get(f"{_ODS}number-{what}", 1))


def main(max_memory: int, path: str, name: str, count_hidden: bool, sparse: bool) -> None:
    # Only Linux is sure to grant such a limit.
    with contextlib.suppress(ImportError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (max_memory, max_memory))
    pickle.dump(read_sheet(path, name, count_hidden, sparse), sys.stdout.buffer)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
