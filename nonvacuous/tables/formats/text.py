"""Reading delimited text, perhaps compressed.

Python's `csv` cuts the cells, since it alone knows each row's line and shows a row that is too short.
"""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import lzma
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec import structs

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.doubts import DELIMITERS
from nonvacuous.tables.formats.grid import SAMPLE_ROWS, Grid, Row, count_known, table_in
from nonvacuous.tables.table import Table

FORMATS = "CSV, TSV, Parquet, Excel, ARFF or NPZ"

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_WESTERN = ("cp1252",)
_OTHER_SCRIPTS = ("cp1251", "cp932", "gb18030", "cp949")
# Without such a word, chardet would take the é of café for Cyrillic, and °C for Korean.
_WORD_IN_ANOTHER_SCRIPT = re.compile(rb"[\x80-\xff]{3}|(?:[\x81-\x9f].){3}")
_SAMPLE_BYTES = 1 << 16
# From what "surrogateescape" makes of a byte that is not UTF-8, to its character in Windows-1252.
_STRAY_BYTES = {0xDC00 + n: bytes([n]).decode("cp1252", "backslashreplace") for n in range(128, 256)}


@contextlib.contextmanager
def _open_only_member(path: Path, _mode: str) -> Iterator[Any]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"^__MACOSX|/$", name)]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names):,} files, and not one table. Unpack it.")
        with archive.open(names[0]) as file:
            yield file


OPENERS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_only_member,
}


def _open_bytes(path: Path) -> Any:
    opener = OPENERS.get(path.suffix.lower(), open)
    return opener(path, "rb")


@dataclass(frozen=True)
class TextFile:
    """A text file within the limits, its encoding, and about how many lines it has."""

    path: Path
    layout: Layout
    charset: str
    line_count: int

    @property
    def notice(self) -> str:
        notice = f"The text is read as {self.charset}."
        is_sure = self.charset.startswith("utf") or self.layout.charset
        return notice if is_sure else f"{notice} If names look wrong, give --encoding."

    @property
    def found_layout(self) -> Layout:
        """The layout, with the encoding that later files are expected to have if they are not Unicode."""
        if self.charset in _UNICODE:
            return self.layout
        return structs.replace(self.layout, found_charset=self.charset)

    def lines(self) -> Iterator[str]:
        """The lines below those that are skipped."""
        try:
            yield from itertools.islice(self._all_lines(), self.layout.skip, None)
        except LookupError:
            raise InputError(f"--encoding takes a name such as shift_jis, not {self.charset!r}.") from None
        except UnicodeError as error:
            raise InputError(
                f"{self.path} cannot be decoded as {self.charset}. Name its encoding with --encoding."
            ) from error

    def _all_lines(self) -> Iterator[str]:
        errors = "surrogateescape" if self.layout.stray_bytes else "strict"
        with _open_bytes(self.path) as file:
            decoded = io.TextIOWrapper(file, self.charset, errors, newline="")
            first_line = decoded.readline().removeprefix("\ufeff")
            for line in itertools.chain([first_line], decoded):
                if self.layout.stray_bytes:
                    line = line.translate(_STRAY_BYTES)
                # DOS ends a file with Ctrl-Z.
                yield line.rstrip("\x1a")


def open_text(path: Path, layout: Layout) -> TextFile:
    """Count a file's bytes and lines without keeping them, and detect its encoding."""
    size = 0
    line_count = 0
    with _open_bytes(path) as file:
        start = _read_whole_lines(file, _SAMPLE_BYTES)
        # Only the lines that are not ASCII tell one encoding from another.
        telling = b"" if start.isascii() else start
        file.seek(0)
        while block := _read_whole_lines(file, limits.MAX_LINE_LENGTH):
            line_breaks = max(block.count(b"\n"), block.count(b"\r"))
            size += len(block)
            line_count += line_breaks
            limits.check_unpacked(path, path.stat().st_size, size)
            limits.check_size(path, line_count, limits.MAX_ROWS, "lines or more")
            limits.check_size(
                path, len(block) // (line_breaks + 1), limits.MAX_LINE_LENGTH, "bytes in a line"
            )
            if not telling and not block.isascii():
                telling = b"\n".join(line for line in block.splitlines() if not line.isascii())
    if size < 4:
        raise InputError(f"{path} is empty.")
    charset = layout.charset or _detect_charset(path, telling or start, layout)
    return TextFile(path, layout, charset, line_count)


def _read_whole_lines(file: IO[bytes], size: int) -> bytes:
    """Read so many bytes, and up to as many more to finish the line."""
    return file.read(size) + file.readline(size)


def _detect_charset(path: Path, sample: bytes, layout: Layout) -> str:
    # Nearly every file is UTF-8, and needs no detector, which is slow to start.
    if b"\0" not in sample and sample.decode("utf-8", "ignore").encode() == sample:
        return "utf-8"

    import chardet

    if layout.stray_bytes or sample.isascii():
        others: tuple[str, ...] = ("utf-8",)
    elif layout.found_charset:
        others = (layout.found_charset,)
    elif _WORD_IN_ANOTHER_SCRIPT.search(sample):
        others = _WESTERN + _OTHER_SCRIPTS
    else:
        others = _WESTERN
    found = chardet.detect(
        sample, include_encodings=_UNICODE + others, no_match_encoding=others[0], compat_names=False
    )
    if found["encoding"] is None and b"\0" in sample:
        raise InputError(
            f"{path} is not a text file, but {found['mime_type']}. Save it as {FORMATS}, "
            "under a name that ends accordingly, or give --encoding."
        )
    return found["encoding"] or "utf-8"


def read_delimited(path: Path, layout: Layout, known_names: Sequence[str]) -> Table:
    """Read a table. `known_names` are those of a certified file's columns, and show the delimiter."""
    text = open_text(path, layout)
    delimiter = layout.delimiter or _detect_delimiter(text, known_names)
    joined_lines: list[int] = []
    grid = Grid(path, _rows(text, delimiter, joined_lines), text.line_count, _as_columns, delimiter)
    table = table_in(grid, text.found_layout, known_names)

    notices = [text.notice, f"It has {DELIMITERS.get(delimiter, repr(delimiter))} between the cells."]
    if joined_lines:
        listed = abridged([str(line) for line in joined_lines], 5)
        notices.append(f"Quotation marks join several lines into row {listed}.")
    return replace(table, notices=(*notices, *table.notices))


def _detect_delimiter(text: TextFile, known_names: Sequence[str]) -> str:
    """What separates the cells: whatever gives the known names, if there are any. One column has tabs."""
    lines = [line.strip("\r\n") for line in itertools.islice(text.lines(), SAMPLE_ROWS) if line.strip()]

    def names_found(delimiter: str) -> int:
        rows = (next(_csv_reader([line], delimiter, strict=False)) for line in lines)
        return max((count_known(cells, known_names) for cells in rows), default=0)

    if known_names:
        best = max(DELIMITERS, key=names_found)
        if names_found(best):
            return best
    # Most files are so plain that they need no detector, which is slow to start.
    if _is_plainly_comma_separated(lines):
        return ","

    import clevercsv

    dialect = clevercsv.Detector().detect("\n".join(lines)[:_SAMPLE_BYTES], list(DELIMITERS))
    return dialect.delimiter if dialect and dialect.delimiter else "\t"


def _is_plainly_comma_separated(lines: list[str]) -> bool:
    """Whether commas cut every line into as many cells, and no other delimiter could."""
    if re.search(r"[\t;|]", "".join(lines)) or all(" " in line for line in lines):
        return False
    widths = {len(cells) for cells in _csv_reader(lines, ",", strict=False)}
    return len(widths) == 1 and min(widths) > 1


def _csv_reader(lines: Iterable[str], delimiter: str, *, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_LENGTH))
    if delimiter == " ":
        lines = (line.strip(" \r\n") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _rows(text: TextFile, delimiter: str, joined_lines: list[int]) -> Iterator[Row]:
    """The rows that are not blank. The first line of each that spans several is added to `joined_lines`."""
    # Between tabs, many programs write a text that starts with a quotation as it is.
    reader = _csv_reader(text.lines(), delimiter, strict=delimiter != "\t")
    skipped = text.layout.skip or 0
    line = skipped + 1
    try:
        for cells in reader:
            last_line = skipped + reader.line_num
            if last_line > line:
                joined_lines.append(line)
                _check_nothing_swallowed(text.path, Row(line, cells), last_line, delimiter)
            if any(map(str.strip, cells)):
                yield Row(line, cells)
            line = last_line + 1
    except csv.Error as error:
        raise InputError(f"{text.path}, row {line}: {error}. Is a quotation mark astray?") from error


def _check_nothing_swallowed(path: Path, row: Row, last_line: int, delimiter: str) -> None:
    """Refuse a quoted cell that holds as many delimiters as the lines in it would have as rows."""
    # In two columns, an ordinary note could have one comma in each line.
    if len(row.cells) <= 2 and delimiter != "\t":
        return
    inside_cells = "".join(row.cells).count(delimiter)
    if_swallowed = (last_line - row.line) * (len(row.cells) - 1)
    if inside_cells and inside_cells == if_swallowed:
        raise InputError(
            f"{path}, row {row.line}: a stray quotation mark swallows the rows from here to {last_line}."
        )


def _as_columns(blocks: Iterator[list[str]], width: int) -> list[pd.Series]:
    """Store the cells as Arrow's strings, which take a fraction of the memory of Python's."""
    chunks_by_column: list[list[pa.Array]] = [[] for _ in range(width)]
    for block in blocks:
        rows = len(block) // width
        column_major = np.arange(len(block)).reshape(rows, width).T.ravel()
        cells = pa.array(block, pa.string()).take(column_major)
        for index, chunks in enumerate(chunks_by_column):
            # A slice would keep the whole block alive, so it is copied.
            chunks.append(pa.concat_arrays([cells.slice(index * rows, rows)]))
    arrays = (pa.chunked_array(chunks, pa.string()) for chunks in chunks_by_column)
    return [pd.Series(pd.arrays.ArrowExtensionArray(array), copy=False) for array in arrays]
