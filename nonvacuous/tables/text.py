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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec import structs

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.doubts import DELIMITERS
from nonvacuous.tables.grid import SAMPLE_ROWS, Grid, Row, count_known, table_in
from nonvacuous.tables.table import Table

FORMATS = "CSV, TSV, Parquet, Excel, ARFF or NPZ"
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_WESTERN = ("cp1252",)
_OTHER_SCRIPTS = ("cp1251", "cp932", "gb18030", "cp949")
# Without such a word, chardet would take the é of café for Cyrillic, and °C for Korean.
_WORD_IN_ANOTHER_SCRIPT = re.compile(rb"[\x80-\xff]{3}|(?:[\x81-\x9f].){3}")
_SAMPLE_BYTES = 1 << 16
_STRAY_BYTES = {0xDC00 + n: bytes([n]).decode("cp1252", "backslashreplace") for n in range(128, 256)}


@contextlib.contextmanager
def _only_member(path: Path, _: str) -> Iterator[Any]:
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
    ".zip": _only_member,
}


@dataclass(frozen=True)
class Text:
    """A text file within the limits, its encoding, and about how many lines it has."""

    path: Path
    layout: Layout
    charset: str
    line_count: int

    @property
    def notice(self) -> str:
        is_sure = self.charset.startswith("utf") or self.layout.charset
        advice = "" if is_sure else " If names look wrong, give --encoding."
        return f"The text is read as {self.charset}.{advice}"

    def lines(self) -> Iterator[str]:
        """The lines below those that are skipped."""
        errors = "surrogateescape" if self.layout.stray_bytes else "strict"
        with _opened(self.path) as file:
            try:
                decoded = io.TextIOWrapper(file, self.charset, errors, newline="")
                lines = itertools.chain([decoded.readline().removeprefix("\ufeff")], decoded)
                for line in itertools.islice(lines, self.layout.skip, None):
                    # DOS ends a file with Ctrl-Z.
                    yield (line.translate(_STRAY_BYTES) if self.layout.stray_bytes else line).rstrip("\x1a")
            except LookupError:
                raise InputError(
                    f"--encoding takes a name such as shift_jis, not {self.charset!r}."
                ) from None
            except UnicodeError as error:
                raise InputError(
                    f"{self.path} cannot be decoded as {self.charset}. Name its encoding with --encoding."
                ) from error


def open_text(path: Path, layout: Layout) -> Text:
    """Count a file's bytes and lines without keeping them, and detect its encoding."""
    size = line_count = 0
    with _opened(path) as file:
        start = file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES)
        sample = b"" if start.isascii() else start
        file.seek(0)
        while block := file.read(limits.MAX_LINE_LENGTH):
            rest_of_line = file.readline(limits.MAX_LINE_LENGTH)
            block += rest_of_line
            size += len(block)
            breaks = max(block.count(b"\n"), block.count(b"\r"))
            line_count += breaks
            limits.check_unpacked(path, path.stat().st_size, size)
            limits.check_size(path, line_count, limits.MAX_ROWS, "lines or more")
            limits.check_size(path, len(block) // (breaks + 1), limits.MAX_LINE_LENGTH, "bytes in a line")
            if not sample and not block.isascii():
                sample = b"\n".join(line for line in block.splitlines() if not line.isascii())
    if size < 4:
        raise InputError(f"{path} is empty.")
    return Text(path, layout, layout.charset or _charset(path, sample or start, layout), line_count)


def read_delimited(path: Path, layout: Layout, known_names: Sequence[str]) -> Table:
    text = open_text(path, layout)
    delimiter = layout.delimiter or _delimiter(text, known_names)
    joined: list[int] = []
    grid = Grid(path, _rows(text, delimiter, joined), text.line_count, _packed, delimiter)
    table = table_in(grid, with_charset(text), known_names)
    notices = [text.notice, f"It has {DELIMITERS.get(delimiter, repr(delimiter))} between the cells."]
    if joined:
        notices.append(f"Quotation marks join several lines into row {abridged(list(map(str, joined)), 5)}.")
    return replace(table, notices=(*notices, *table.notices))


def with_charset(text: Text) -> Layout:
    """The layout, with the encoding that later files are expected to have if they are not Unicode."""
    return (
        text.layout if text.charset in _UNICODE else structs.replace(text.layout, found_charset=text.charset)
    )


def _opened(path: Path) -> Any:
    return OPENERS.get(path.suffix.lower(), open)(path, "rb")


def _charset(path: Path, sample: bytes, layout: Layout) -> str:
    # Nearly every file is UTF-8, and needs no detector, which is slow to start.
    if b"\0" not in sample and sample.decode("utf-8", "ignore").encode() == sample:
        return "utf-8"

    import chardet

    if layout.stray_bytes or sample.isascii():
        others: tuple[str, ...] = ("utf-8",)
    elif layout.found_charset:
        others = (layout.found_charset,)
    else:
        others = _WESTERN + _OTHER_SCRIPTS if _WORD_IN_ANOTHER_SCRIPT.search(sample) else _WESTERN
    found = chardet.detect(
        sample, include_encodings=_UNICODE + others, no_match_encoding=others[0], compat_names=False
    )
    if found["encoding"] is None and b"\0" in sample:
        raise InputError(
            f"{path} is not a text file, but {found['mime_type']}. Save it as {FORMATS}, "
            "under a name that ends accordingly, or give --encoding."
        )
    return found["encoding"] or "utf-8"


def _delimiter(text: Text, known_names: Sequence[str]) -> str:
    """What separates the cells: whatever gives the known names, if there are any. One column has tabs."""
    lines = [line.strip("\r\n") for line in itertools.islice(text.lines(), SAMPLE_ROWS) if line.strip()]

    def names_found(delimiter: str) -> int:
        rows = (next(_reader([line], delimiter, strict=False)) for line in lines)
        return max((count_known(cells, known_names) for cells in rows), default=0)

    if known_names and names_found(best := max(DELIMITERS, key=names_found)):
        return best
    if _is_plainly_comma_separated(lines):
        return ","

    import clevercsv

    dialect = clevercsv.Detector().detect("\n".join(lines)[:_SAMPLE_BYTES], list(DELIMITERS))
    return dialect.delimiter if dialect and dialect.delimiter else "\t"


def _is_plainly_comma_separated(lines: list[str]) -> bool:
    """Whether commas cut every line into as many cells, and no other delimiter could."""
    if not lines or re.search(r"[\t;|]", "".join(lines)):
        return False
    widths = {len(cells) for cells in _reader(lines, ",", strict=False)}
    return len(widths) == 1 and min(widths) > 1 and not all(" " in line for line in lines)


def _reader(lines: Iterator[str] | list[str], delimiter: str, *, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_LENGTH))
    trimmed = (line.strip(" \r\n") for line in lines) if delimiter == " " else lines
    return csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _rows(text: Text, delimiter: str, joined: list[int]) -> Iterator[Row]:
    """The rows that are not blank. The lines of those that span several are added to `joined`."""
    # Between tabs, many programs write a text that starts with a quotation as it is.
    reader = _reader(text.lines(), delimiter, strict=delimiter != "\t")
    skipped = text.layout.skip or 0
    line = skipped + 1
    try:
        for cells in reader:
            last_line = skipped + reader.line_num
            if last_line > line:
                joined.append(line)
                _check_nothing_swallowed(text.path, Row(line, cells), last_line, delimiter)
            if any(map(str.strip, cells)):
                yield Row(line, cells)
            line = last_line + 1
    except csv.Error as error:
        raise InputError(f"{text.path}, row {line}: {error}. Is a quotation mark astray?") from error


def _check_nothing_swallowed(path: Path, row: Row, last_line: int, delimiter: str) -> None:
    """Refuse a quoted cell that holds as many delimiters as the lines in it would have as rows."""
    inside = "".join(row.cells).count(delimiter)
    if (len(row.cells) > 2 or delimiter == "\t") and 0 < inside == (last_line - row.line) * (
        len(row.cells) - 1
    ):
        raise InputError(
            f"{path}, row {row.line}: a stray quotation mark swallows the rows from here to {last_line}."
        )


def _packed(blocks: Iterator[list[str]], width: int) -> list[pd.Series]:
    pieces: list[list[pa.Array]] = [[] for _ in range(width)]
    for block in blocks:
        rows = len(block) // width
        by_column = pa.array(block, pa.string()).take(np.arange(len(block)).reshape(rows, width).T.ravel())
        for place, parts in enumerate(pieces):
            # A copy has no room to spare.
            parts.append(pa.concat_arrays([by_column.slice(place * rows, rows)]))
    columns = (pd.arrays.ArrowExtensionArray(pa.chunked_array(parts, pa.string())) for parts in pieces)
    return [pd.Series(column, copy=False) for column in columns]
