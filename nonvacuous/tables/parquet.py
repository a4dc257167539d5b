"""Reading Parquet: one file, or a folder of parts as Spark writes it."""

import base64
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
from msgspec import structs

from nonvacuous.storage.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.table import Column, Declared, Table

_BYTES_IN_A_CELL = 8
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BYTES_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def read_parquet(path: Path, layout: Layout, _: Sequence[str]) -> Table:
    stored = _dataset(path, [])
    rows = _checked_rows(path, stored)
    index = _index_names(stored)
    categories = _category_names(stored)
    fields = sorted(stored.schema, key=lambda field: field.name not in index)
    flat = [field.name for field in fields if not pa.types.is_nested(field.type)]
    # As dictionaries, texts that recur take their memory only once.
    texts = [field.name for field in fields if field.type in _TEXT_TYPES + _BYTES_TYPES]
    read = _dataset(path, texts).to_table(flat, use_threads=False)
    lines = np.arange(rows) + 1
    columns = []
    for field in fields:
        cells, declared = _cells(read[field.name], field.type) if field.name in flat else (None, "lists")
        if field.name in categories and declared is None:
            declared = "category"
        # This is how pandas stores an index without a name.
        name = re.sub(r"^__index_level_\d+__$", "", field.name).strip()
        columns.append(Column(path, name, pd.Series(cells, pd.RangeIndex(rows)), lines, declared))
    return Table(path, tuple(columns), structs.replace(layout, header=True))


def _dataset(path: Path, as_dictionaries: list[str]) -> pyarrow.dataset.FileSystemDataset:
    parquet = pyarrow.dataset.ParquetFileFormat(dictionary_columns=as_dictionaries)
    return pyarrow.dataset.dataset(path, format=parquet, partitioning="hive" if path.is_dir() else None)


def _checked_rows(path: Path, stored: pyarrow.dataset.FileSystemDataset) -> int:
    """Count the rows, and check the limits, from what the parts say of themselves."""
    parts = [fragment.metadata for fragment in stored.get_fragments()]
    rows: int = sum(part.num_rows for part in parts)
    limits.check_table(path, rows, len(stored.schema))
    pages = sum(part.row_group(n).total_byte_size for part in parts for n in range(part.num_row_groups))
    packed = sum(Path(file).stat().st_size for file in stored.files)
    limits.check_unpacked(path, packed, max(pages, _BYTES_IN_A_CELL * rows * len(stored.schema)))
    return rows


def _index_names(stored: pyarrow.dataset.FileSystemDataset) -> set[str]:
    """The columns of a frame's index, and those that name folders. They are stored last, but stand first."""
    index = (stored.schema.pandas_metadata or {}).get("index_columns", [])
    in_files = next(stored.get_fragments()).physical_schema.names
    return {name for name in stored.schema.names if name in index or name not in in_files}


def _category_names(stored: pyarrow.dataset.FileSystemDataset) -> set[str]:
    """The columns that were written as categories. Arrow itself gives back only those of text as such."""
    written = (next(stored.get_fragments()).metadata.metadata or {}).get(b"ARROW:schema")
    fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written))) if written else []
    return {field.name for field in fields if pa.types.is_dictionary(field.type)}


def _cells(cells: pa.ChunkedArray, stored_as: pa.DataType) -> tuple[pd.Series | None, Declared | None]:
    if pa.types.is_dictionary(stored_as):
        return cells.to_pandas(), "category"
    if stored_as in _TEXT_TYPES + _BYTES_TYPES:
        # Some programs write text as bytes.
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.dictionary(pa.int32(), pa.string())).to_pandas(), "text"
        return None, "bytes"
    if pa.types.is_fixed_size_binary(stored_as) or isinstance(stored_as, pa.BaseExtensionType):
        return None, "bytes"
    return cells.to_pandas(types_mapper=pd.ArrowDtype), None
