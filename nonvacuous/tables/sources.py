"""The one way in: from a path, a data set's name or a frame to a table, or to arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from nonvacuous.core.errors import InputError, check_count, first_line
from nonvacuous.core.files import Folder
from nonvacuous.datasets import mnist
from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.formats.arff import read_arff
from nonvacuous.tables.formats.arrays import read_idx_folder, read_named, read_npz
from nonvacuous.tables.formats.text import FORMATS, OPENERS, read_delimited
from nonvacuous.tables.formats.workbook import read_workbook
from nonvacuous.tables.table import Declared, Source, Table, TableColumn

_Format = Literal["text", "ARFF", "Parquet", "a workbook"]

_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_NOT_READ = (
    *(".json", ".jsonl", ".ndjson", ".html", ".htm", ".xml", ".pdf", ".libsvm", ".svm", ".zst"),
    *(".h5", ".hdf5", ".feather", ".arrow", ".npy", ".pkl", ".rds", ".rda", ".rdata", ".dta", ".sav"),
)
_DEFAULT_LAYOUT = Layout()


def read_source(
    data: Folder,
    layout: Layout = _DEFAULT_LAYOUT,
    *,
    label: str | None = None,
    folder: Folder | None = None,
    predicting: bool = False,
    known_names: Sequence[str] = (),
) -> Source:
    """Read a table, an NPZ file, a folder of IDX files, or a data set by its name.

    Args:
        data: The path, or the name.
        layout: What the user said about a table's file.
        label: The name of the labels' array in an NPZ file.
        folder: The user's own copy of a named data set.
        predicting: Labels may be absent, and a test part is preferred to a training part.
        known_names: Names that a table's header is expected to hold.
    """
    path = Path(data)
    if str(data).lower() in mnist.NAMES and (folder is not None or not path.exists()):
        return read_named(path, folder, predicting=predicting)
    if folder is not None:
        raise InputError(f"--data-dir goes with a data set's name: {' or '.join(mnist.NAMES)}.")
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is neither a file, a folder, nor one of {', '.join(mnist.NAMES)}.")
    if path.is_dir() and not _holds_parquet(path):
        return read_idx_folder(path, predicting=predicting)
    if path.suffix.lower() == ".npz":
        return read_npz(path, label, predicting=predicting)
    return _read_table(path, layout, known_names)


def _holds_parquet(folder: Path) -> bool:
    if folder.suffix.lower() in _PARQUET:
        return True
    return any(any(folder.rglob(f"*{suffix}")) for suffix in _PARQUET)


def _read_table(path: Path, layout: Layout, known_names: Sequence[str]) -> Table:
    """Read a table, and turn any library's complaint into an error that names the file."""
    check_count("--skip", layout.skip or 0, 0, limits.MAX_ROWS)
    check_count("--skip-last", layout.skip_last or 0, 0, limits.MAX_ROWS)
    if layout.header_rows is not None:
        check_count("--header-rows", layout.header_rows, 1, limits.MAX_ROWS)
    file_format = _format_of(path)
    limits.check_size(path, path.stat().st_size, limits.MAX_BYTES, "bytes")
    try:
        return _read_as(file_format, path, layout, known_names)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{path} is {file_format}, which needs: pip install 'nonvacuous[tables]'") from error
    except Exception as error:
        raise InputError(f"Cannot read {path} as {file_format}: {first_line(error).rstrip('.')}.") from error


def _format_of(path: Path) -> _Format:
    """The format that a file's name gives. Any other name stands for delimited text."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in _PARQUET:
        return "Parquet"
    if suffix in _WORKBOOKS:
        return "a workbook"
    if suffix in OPENERS:
        suffix = path.with_suffix("").suffix.lower()
    if suffix in _NOT_READ:
        raise InputError(f"{path} is a {suffix} file, which is not read. Save it as {FORMATS}.")
    return "ARFF" if suffix == ".arff" else "text"


def _read_as(file_format: _Format, path: Path, layout: Layout, known_names: Sequence[str]) -> Table:
    match file_format:
        case "text":
            return read_delimited(path, layout, known_names)
        case "ARFF":
            return _without_stated_rows(read_arff(path, layout))
        case "a workbook":
            return read_workbook(path, layout, known_names)
        case "Parquet":
            from nonvacuous.tables.formats.parquet import read_parquet

            return _without_stated_rows(read_parquet(path, layout))


def _without_stated_rows(table: Table) -> Table:
    """Apply --header-rows and --skip-last to a format whose names are no row. They count as the first."""
    start = (table.layout.header_rows or 1) - 1
    stop = len(table.lines) - (table.layout.skip_last or 0)
    return table.taken(slice(start, max(start, stop)))


def table_of_frame(frame: pd.DataFrame, name: str) -> Table:
    """Take a pandas DataFrame as a table. Its rows are counted from 0, and its index is no column."""
    limits.check_table(name, *frame.shape)
    lines = np.arange(len(frame))
    columns = []
    for title, stored in frame.items():
        cells = _plainly_stored(stored)
        declared = _declared_by(cells)
        if declared in ("bytes", "lists"):
            cells = pd.Series(np.nan, cells.index)
        columns.append(TableColumn(Path(name), str(title).strip(), cells, lines, declared))
    return Table(Path(name), tuple(columns), Layout(header=True))


def _plainly_stored(cells: pd.Series) -> pd.Series:
    """The same values, in a kind of storage that every operation of pandas and Arrow takes."""
    dtype = cells.dtype
    if isinstance(dtype, pd.SparseDtype):
        return cells.sparse.to_dense()
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        return cells.astype(dtype.newbyteorder())
    if isinstance(dtype, pd.ArrowDtype):
        arrow_type = dtype.pyarrow_dtype
        if pa.types.is_dictionary(arrow_type) or arrow_type == pa.string_view():
            return pa.array(cells.array).to_pandas()
    return cells


def _declared_by(cells: pd.Series) -> Declared | None:
    """What a frame's own types say that a column holds."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "category"
    if cells.dtype.kind not in "OU":
        return None
    if not all(map(pd.api.types.is_scalar, cells.tolist())):
        return "lists"
    by_inferred_type: dict[str, Declared] = {"string": "text", "bytes": "bytes"}
    return by_inferred_type.get(pd.api.types.infer_dtype(cells))
