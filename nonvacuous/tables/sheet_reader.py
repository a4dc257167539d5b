"""A program that writes one sheet of a workbook to standard output, within a limit on its memory.

A workbook does not say how much memory it needs, and calamine ends a process that has too little. So
`workbook.py` runs this file in a process of its own. It imports nothing of the package, to start quickly.
"""

import contextlib
import pickle
import sys
from typing import Any

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum


def read_sheet(path: str, name: str, count_hidden: bool) -> dict[str, Any]:
    """The sheets' `names`; and the `name`, `rows` and `merged` ranges of the named or the first one."""
    book = CalamineWorkbook.from_path(path)
    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    names = [each.name for each in sheets]
    shown = [each.name for each in sheets if count_hidden or each.visible == SheetVisibleEnum.Visible]
    name = name or next(iter(shown), "")
    if name not in names:
        return {"names": names}
    sheet = book.get_sheet_by_name(name)
    rows = []
    if sheet.start is not None:
        # The rows start at the sheet's top, but not at its left edge.
        margin = [""] * sheet.start[1]
        for line, cells in enumerate(sheet.iter_rows(), 1):
            if cells.count("") < len(cells) and any(str(cell).strip() for cell in cells):
                rows.append((line, [*margin, *cells]))
    return {"names": names, "name": name, "rows": rows, "merged": sheet.merged_cell_ranges or []}


def main(path: str, name: str, count_hidden: str, limit: str) -> None:
    # Only Linux is sure to grant such a limit.
    with contextlib.suppress(ImportError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (int(limit), int(limit)))
    pickle.dump(read_sheet(path, name, count_hidden == "True"), sys.stdout.buffer)


if __name__ == "__main__":
    main(*sys.argv[1:])
