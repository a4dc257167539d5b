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
import pyarrow.parquet
from msgspec import structs

from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.table import Column, Declared, Table

_BYTES_IN_A_CELL = 8
_ROWS_AT_ONCE = 512
_TEXT_TYPES = (
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
)


def read_parquet(path: Path, layout: Layout, _: Sequence[str]) -> Table:
    stored = _dataset(path)
    rows = _checked_rows(path, stored)
    index = _index_names(stored)
    categories = _category_names(stored)
    fields = sorted(_fields(stored), key=lambda field: field.name not in index)
    read = _read(path, stored, [field for field in fields if not _unread(field.type)])
    lines = np.arange(rows) + 1
    columns = []
    for field in fields:
        cells, declared = (None, _unread(field.type)) if _unread(field.type) else _cells(read[field.name])
        if field.name in categories and declared in (None, "text"):
            declared = "category"
        # This is how pandas stores an index without a name.
        name = re.sub(r"^__index_level_\d+__$", "", field.name).strip()
        columns.append(Column(path, name, pd.Series(cells, pd.RangeIndex(rows)), lines, declared))
    return Table(path, tuple(columns), structs.replace(layout, header=True))


def _dataset(path: Path) -> pyarrow.dataset.FileSystemDataset:
    return pyarrow.dataset.dataset(path, format="parquet", partitioning="hive" if path.is_dir() else None)


def _fields(stored: pyarrow.dataset.FileSystemDataset) -> list[pa.Field]:
    """The columns of all the parts, since a later one may have more. A category has its values' type."""
    schemas = [stored.schema, *(fragment.physical_schema for fragment in stored.get_fragments())]
    fields = pa.unify_schemas(schemas, promote_options="permissive")
    return [
        each.with_type(each.type.value_type) if pa.types.is_dictionary(each.type) else each for each in fields
    ]


def _packed_bytes(stored: pyarrow.dataset.FileSystemDataset) -> int:
    return sum(Path(file).stat().st_size for file in stored.files)


def _checked_rows(path: Path, stored: pyarrow.dataset.FileSystemDataset) -> int:
    """Count the rows, and check the limits, from what the parts say of themselves."""
    parts = [fragment.metadata for fragment in stored.get_fragments()]
    rows: int = sum(part.num_rows for part in parts)
    limits.check_table(path, rows, len(stored.schema))
    pages = sum(part.row_group(n).total_byte_size for part in parts for n in range(part.num_row_groups))
    limits.check_unpacked(
        path, _packed_bytes(stored), max(pages, _BYTES_IN_A_CELL * rows * len(stored.schema))
    )
    return rows


def _index_names(stored: pyarrow.dataset.FileSystemDataset) -> set[str]:
    """The columns of a frame's index, and those that name folders. They are stored last, but stand first."""
    index = (stored.schema.pandas_metadata or {}).get("index_columns", [])
    in_files = next(stored.get_fragments()).physical_schema.names
    return {name for name in stored.schema.names if name in index or name not in in_files}


def _category_names(stored: pyarrow.dataset.FileSystemDataset) -> set[str]:
    """The columns that were written as categories."""
    written = (next(stored.get_fragments()).metadata.metadata or {}).get(b"ARROW:schema")
    fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written))) if written else []
    return {field.name for field in fields if pa.types.is_dictionary(field.type)}


def _read(path: Path, stored: pyarrow.dataset.FileSystemDataset, fields: list[pa.Field]) -> pa.Table:
    """Read a few rows at a time, and count their bytes: one long text in every row packs to nothing."""
    schema, packed = pa.schema(fields), _packed_bytes(stored)
    batches, size = [], 0
    for fragment in stored.get_fragments():
        file = pyarrow.parquet.ParquetFile(fragment.path)
        from_folders = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=schema.names, use_threads=False):
            arrays = [
                batch[field.name].cast(field.type)
                if field.name in batch.schema.names
                else pa.repeat(pa.scalar(from_folders.get(field.name), field.type), len(batch))
                for field in fields
            ]
            batches.append(pa.record_batch(arrays, schema))
            size += batches[-1].nbytes
            limits.check_unpacked(path, packed, size)
    return pa.Table.from_batches(batches, schema)


def _unread(stored_as: pa.DataType) -> Declared | None:
    """What a column holds, if that cannot be a feature."""
    if pa.types.is_nested(stored_as):
        return "lists"
    is_opaque = pa.types.is_fixed_size_binary(stored_as) or isinstance(stored_as, pa.BaseExtensionType)
    return "bytes" if is_opaque else None


def _cells(cells: pa.ChunkedArray) -> tuple[pd.Series | None, Declared | None]:
    if cells.type not in _TEXT_TYPES:
        return cells.to_pandas(types_mapper=pd.ArrowDtype), None
    # Some programs write text as bytes.
    with contextlib.suppress(pa.ArrowInvalid):
        return cells.cast(pa.string()).to_pandas(types_mapper=pd.ArrowDtype), "text"
    return None, "bytes"
