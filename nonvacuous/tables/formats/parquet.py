"""Reading Parquet: one file, or a folder of parts as Spark writes it."""

import base64
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
from msgspec import structs
from pyarrow.dataset import FileSystemDataset

from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.table import Declared, Table, TableColumn

_ROWS_AT_ONCE = 512
# Some programs write text as bytes.
_TEXT_TYPES = (
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
)
# This is how pandas stores an index without a name.
_UNNAMED_INDEX = re.compile(r"^__index_level_\d+__$")


def read_parquet(path: Path, layout: Layout) -> Table:
    """Read every column, with a frame's index and the folders' names first."""
    partitioning = "hive" if path.is_dir() else None
    dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning=partitioning)
    row_count = _checked_row_count(path, dataset)
    index_names = _index_names(dataset)
    category_names = _category_names(dataset)
    fields = sorted(_fields(dataset), key=lambda field: field.name not in index_names)
    contents = _read(path, dataset, [field for field in fields if not _unreadable(field.type)])

    lines = np.arange(row_count) + 1
    columns = []
    for field in fields:
        cells, declared = _cells(contents, field)
        if field.name in category_names and declared in (None, "text"):
            declared = "category"
        name = _UNNAMED_INDEX.sub("", field.name).strip()
        columns.append(TableColumn(path, name, pd.Series(cells, pd.RangeIndex(row_count)), lines, declared))
    return Table(path, tuple(columns), structs.replace(layout, header=True))


def _checked_row_count(path: Path, dataset: FileSystemDataset) -> int:
    """Count the rows, and check the limits, from what the parts say of themselves."""
    parts = [fragment.metadata for fragment in dataset.get_fragments()]
    row_count: int = sum(part.num_rows for part in parts)
    column_count = len(dataset.schema)
    limits.check_table(path, row_count, column_count)
    page_bytes = sum(part.row_group(n).total_byte_size for part in parts for n in range(part.num_row_groups))
    cell_bytes = limits.BYTES_IN_A_CELL * row_count * column_count
    limits.check_unpacked(path, _bytes_on_disk(dataset), max(page_bytes, cell_bytes))
    return row_count


def _bytes_on_disk(dataset: FileSystemDataset) -> int:
    return sum(Path(file).stat().st_size for file in dataset.files)


def _index_names(dataset: FileSystemDataset) -> set[str]:
    """The columns of a frame's index, and those that name folders. They are stored last, but stand first."""
    index = (dataset.schema.pandas_metadata or {}).get("index_columns", [])
    in_files = next(dataset.get_fragments()).physical_schema.names
    return {name for name in dataset.schema.names if name in index or name not in in_files}


def _category_names(dataset: FileSystemDataset) -> set[str]:
    """The columns that were written as categories."""
    metadata = next(dataset.get_fragments()).metadata.metadata or {}
    encoded = metadata.get(b"ARROW:schema")
    if not encoded:
        return set()
    fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
    return {field.name for field in fields if pa.types.is_dictionary(field.type)}


def _fields(dataset: FileSystemDataset) -> list[pa.Field]:
    """The columns of all the parts, since a later one may have more. A category has its values' type."""
    schemas = [dataset.schema, *(fragment.physical_schema for fragment in dataset.get_fragments())]
    return [
        field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
        for field in pa.unify_schemas(schemas, promote_options="permissive")
    ]


def _read(path: Path, dataset: FileSystemDataset, fields: list[pa.Field]) -> pa.Table:
    """Read a few rows at a time, and count their bytes: one long text in every row packs to nothing."""
    schema = pa.schema(fields)
    packed_bytes = _bytes_on_disk(dataset)
    unpacked_bytes = 0
    batches = []
    for fragment in dataset.get_fragments():
        file = pyarrow.parquet.ParquetFile(fragment.path)
        from_folders = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
        for stored in file.iter_batches(_ROWS_AT_ONCE, columns=schema.names, use_threads=False):
            batch = pa.record_batch([_array(stored, field, from_folders) for field in fields], schema)
            unpacked_bytes += batch.nbytes
            limits.check_unpacked(path, packed_bytes, unpacked_bytes)
            batches.append(batch)
    return pa.Table.from_batches(batches, schema)


def _array(batch: pa.RecordBatch, field: pa.Field, from_folders: dict[str, Any]) -> pa.Array:
    """A batch's column. One that its part lacks has the value in the folder's name, or none."""
    if field.name in batch.schema.names:
        return batch[field.name].cast(field.type)
    return pa.repeat(pa.scalar(from_folders.get(field.name), field.type), len(batch))


def _unreadable(arrow_type: pa.DataType) -> Declared | None:
    """What a column holds, if that cannot be a feature."""
    if pa.types.is_nested(arrow_type):
        return "lists"
    is_opaque = pa.types.is_fixed_size_binary(arrow_type) or isinstance(arrow_type, pa.BaseExtensionType)
    return "bytes" if is_opaque else None


def _cells(contents: pa.Table, field: pa.Field) -> tuple[pd.Series | None, Declared | None]:
    """A column's cells if they can be read, and what its type declares."""
    if _unreadable(field.type):
        return None, _unreadable(field.type)
    cells = contents[field.name]
    if cells.type not in _TEXT_TYPES:
        return cells.to_pandas(types_mapper=pd.ArrowDtype), None
    try:
        return cells.cast(pa.string()).to_pandas(types_mapper=pd.ArrowDtype), "text"
    except pa.ArrowInvalid:
        return None, "bytes"
