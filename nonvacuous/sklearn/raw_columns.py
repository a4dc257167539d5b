"""Reading and editing the columns of X, whichever library's frame or array holds them."""

from collections.abc import Iterator, Mapping
from typing import Any

import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import issparse

from nonvacuous.core.errors import InputError
from nonvacuous.tables.cells import by_value
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import table_of_frame
from nonvacuous.tables.table import Table, TableColumn
from nonvacuous.tables.values import Floats


def as_pandas(x: Any) -> Any:
    """A frame of any library as one of pandas, with its types. For anything else, None."""
    if isinstance(x, pd.DataFrame):
        return x
    frame = narwhals.from_native(x, eager_only=True, pass_through=True)
    if not isinstance(frame, narwhals.DataFrame):
        return None
    try:
        return frame.to_pandas()
    except pa.ArrowException:
        name = next(_unconvertible(frame))
        raise InputError(
            f"X has column {name!r} of type {frame.schema[name]}, which pandas cannot hold. "
            "Cast it to another type, such as Int64, Float64 or String, or drop it."
        ) from None


def _unconvertible(frame: "narwhals.DataFrame[Any]") -> Iterator[str]:
    for name in frame.columns:
        try:
            frame.select(name).to_pandas()
        except pa.ArrowException:
            yield name


def _raw_frame(x: Any) -> pd.DataFrame | None:
    """The raw columns. Texts, images and sparse matrices have none."""
    frame = as_pandas(x)
    if frame is not None or issparse(x):
        return frame
    is_list_of_rows = isinstance(x, list | tuple) and len(x) > 0 and np.ndim(x[0]) == 1
    array = np.array(x, object) if is_list_of_rows else x
    if isinstance(array, np.ndarray) and array.ndim == 2:
        return pd.DataFrame(array).infer_objects()
    return None


def raw_table(x: Any) -> Table | None:
    """The raw columns as a typed table, or None if X has no columns."""
    frame = _raw_frame(x)
    return None if frame is None else table_of_frame(frame, "X")


def numbers_in(column: TableColumn) -> Floats:
    """A column as a step would take it for numbers, with NaN for any cell that is no finite number."""
    if column.cells.dtype.kind in "bcMm":
        return np.full(len(column.cells), np.nan)
    cells = column.cells if column.cells.dtype.kind in "iuf" else column.cells.astype(object)
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def holds_numbers(column: TableColumn, numbers: Floats) -> bool:
    """Whether most of the cells that are filled are numbers."""
    return bool(2 * np.count_nonzero(~np.isnan(numbers)) > column.cells.count())


def missing_cells(table: Table | None, reading: Reading) -> dict[str, tuple[str, ...]]:
    """For each column that holds numbers but for them, the cells that the user says stand for none."""
    if table is None:
        if set(reading.missing) - {"none"}:
            raise InputError("missing= needs X to be a frame, or a dense array of rows and columns.")
        return {}
    # This refuses the name of a column that X lacks.
    table.select(reading.named_columns)
    missing = {}
    for column in table.columns:
        cells = tuple(cell for cell in reading.missing_in(column.name) if cell != "none")
        if not cells:
            continue
        rest = column.taken(~_is_among(column, cells))
        if holds_numbers(rest, numbers_in(rest)):
            missing[column.name] = cells
    return missing


def with_gaps(x: Any, missing: Mapping[str, tuple[str, ...]]) -> Any:
    """Put NaN for the cells that stand for no number."""
    table = raw_table(x) if missing else None
    if table is None:
        return x
    columns = table.select(list(missing))
    gaps = {each.name: each.cells.mask(_is_among(each, missing[each.name])) for each in columns}
    return with_cells_replaced(x, gaps)


def _is_among(column: TableColumn, cells: tuple[str, ...]) -> Any:
    texts, codes = column.texts()
    return np.array([by_value(text) in cells for text in texts])[codes]


def with_cells_replaced(x: Any, replacements: Mapping[str, pd.Series]) -> Any:
    """A copy with other cells in these columns, in a frame of the same library or else in an array."""
    frame = pd.DataFrame(_raw_frame(x), copy=True)
    for place, name in enumerate(frame.columns):
        cells = replacements.get(str(name).strip())
        if cells is not None:
            frame.isetitem(place, cells.array)
    if isinstance(x, pd.DataFrame):
        return frame
    original = narwhals.from_native(x, eager_only=True, pass_through=True)
    if not isinstance(original, narwhals.DataFrame):
        return frame.to_numpy()
    changed = frame[[name for name in frame.columns if name.strip() in replacements]]
    converted = narwhals.from_arrow(pa.table(changed), backend=original.implementation)
    return original.with_columns(*converted.iter_columns()).to_native()
