"""The one way in: from `DATA` on the command line to a table, or to arrays."""

from collections.abc import Callable, Sequence
from pathlib import Path

from nonvacuous.core.errors import InputError, check_count, first_line
from nonvacuous.core.files import Folder
from nonvacuous.datasets import mnist
from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.arff import read_arff
from nonvacuous.tables.arrays import ArraySource, read_idx_folder, read_named, read_npz
from nonvacuous.tables.table import Table
from nonvacuous.tables.text import FORMATS, OPENERS, read_delimited
from nonvacuous.tables.workbook import read_workbook

Source = Table | ArraySource

_Reader = Callable[[Path, Layout, Sequence[str]], Table]
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_NOT_READ = (
    *(".json", ".jsonl", ".ndjson", ".html", ".htm", ".xml", ".pdf", ".libsvm", ".svm", ".zst"),
    *(".h5", ".hdf5", ".feather", ".arrow", ".npy", ".pkl", ".rds", ".rda", ".rdata", ".dta", ".sav"),
)
_RECOGNISED = Layout()


def read_source(
    data: Folder,
    layout: Layout = _RECOGNISED,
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
    return folder.suffix.lower() in _PARQUET or any(any(folder.rglob(f"*{suffix}")) for suffix in _PARQUET)


def _read_table(path: Path, layout: Layout, known_names: Sequence[str]) -> Table:
    check_count("--skip", layout.skip or 0, 0, limits.MAX_ROWS)
    check_count("--skip-last", layout.skip_last or 0, 0, limits.MAX_ROWS)
    check_count("--header-rows", 1 if layout.header_rows is None else layout.header_rows, 1, limits.MAX_ROWS)
    reader, kind = _reader_for(path)
    limits.check_size(path, path.stat().st_size, limits.MAX_BYTES, "bytes")
    try:
        return reader(path, layout, known_names)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{path} is {kind}, which needs: pip install 'nonvacuous[tables]'") from error
    except Exception as error:
        raise InputError(f"Cannot read {path} as {kind}: {first_line(error).rstrip('.')}.") from error


def _reader_for(path: Path) -> tuple[_Reader, str]:
    """The reader for the format that a file's name gives. Any other name stands for delimited text."""
    suffix = path.suffix.lower()
    inner = path.with_suffix("").suffix.lower() if suffix in OPENERS else suffix
    if path.is_dir() or suffix in _PARQUET:
        from nonvacuous.tables.parquet import read_parquet

        return read_parquet, "Parquet"
    if suffix in _WORKBOOKS:
        return read_workbook, "a workbook"
    if inner in _NOT_READ:
        raise InputError(f"{path} is a {inner} file, which is not read. Save it as {FORMATS}.")
    return (read_arff, "ARFF") if inner == ".arff" else (read_delimited, "text")
