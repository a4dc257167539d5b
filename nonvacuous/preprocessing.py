"""A user's steps of scikit-learn before a certified estimator.

They are fitted on the prior's rows alone. They also hide the raw columns from the schema, so those are
checked here: for identifiers, for cells that stand for no number, and later for far values.
"""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.utils import _safe_indexing

from nonvacuous.callers import learns, parts_of
from nonvacuous.core.errors import InputError
from nonvacuous.inputs.examples import Rows
from nonvacuous.inputs.groups import Groups
from nonvacuous.runs.schema import Numbers, Schema
from nonvacuous.tables import disclosure
from nonvacuous.tables.cells import by_value
from nonvacuous.tables.drift import Drift, drifts
from nonvacuous.tables.ranges import Range, ranges_of
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.table import Column, Table, table_of_frame
from nonvacuous.tables.values import Floats

_PROBED_ROWS = 8
_MAX_DRIFTS = 10


@dataclass(frozen=True)
class Preprocessing:
    """Fitted steps, with what is known of the raw columns of numbers. A run stores none of it.

    Attributes:
        steps: The fitted copy of the user's preprocessor.
        missing: For each column that has any, the cells that stand for no number.
        numbers, ranges: What later rows are compared with.
    """

    steps: Any
    missing: Mapping[str, tuple[str, ...]]
    numbers: Schema
    ranges: Mapping[str, Range]

    def features(self, x: Any) -> pd.DataFrame:
        return _transformed(self.steps, _with_gaps(x, self.missing))

    def drifts(self, x: Any) -> list[Drift]:
        """The first raw columns that are plainly unlike the certified ones, of those that the steps read."""
        x = _with_gaps(x, self.missing)
        table = _raw_table(x) if self.numbers.columns else None
        if table is None:
            return []
        values = [_numbers(table.column(field.name)) for field in self.numbers.columns]
        found = drifts(self.numbers, {"ranges": self.ranges}, table, values)
        relevant = (each for each in found if each.plainly and self._reads(x, table.column(each.column)))
        return list(itertools.islice(relevant, _MAX_DRIFTS))

    def _reads(self, x: Any, column: Column) -> bool:
        allowed = self.ranges[column.name]
        ends = (pd.Series(end, column.cells.index) for end in (allowed.low, allowed.high))
        return any(_changes_features(self.steps, x, column, cells) for cells in ends)


def fit_preprocessing(
    preprocessor: Any, x: Any, y: Any, rows: Rows, groups: Groups, reading: Reading
) -> Preprocessing:
    """Fit a copy of a transformer, or of a list of them, on these rows alone, and check what it reads."""
    steps = _unfitted_copy(preprocessor)
    missing = _missing_cells(_raw_table(x), reading)
    x = _with_gaps(x, missing)
    steps.fit(_safe_indexing(x, rows), y[rows])
    _check_row_by_row(steps, x)

    table = _raw_table(x)
    units = rows if groups is None else groups[rows]
    fields, values = [], []
    for column in () if table is None else table.columns:
        numbers = _numbers(column)
        if _is_identifier(column, numbers, rows, units):
            _refuse_if_read(steps, x, column)
        elif _holds_numbers(column, numbers) and not disclosure.would_disclose(numbers[rows], units):
            fields.append(_field(column.name, numbers))
            values.append(numbers)
    schema = Schema(None, (), "value", tuple(fields))
    return Preprocessing(steps, missing, schema, ranges_of(schema, values))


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


def _unfitted_copy(preprocessor: Any) -> Any:
    steps = make_pipeline(*preprocessor) if isinstance(preprocessor, list | tuple) else preprocessor
    if any(map(_is_fitted_for_good, parts_of(steps))):
        raise InputError(
            "The preprocessor holds a step that is fitted already, such as a FrozenEstimator, and nothing "
            "shows on which rows. Pass that step unfitted. If it has seen none of these rows, you may "
            "instead transform X with it yourself."
        )
    if not hasattr(steps, "transform"):
        raise InputError(
            f"preprocessor must transform rows, which a {type(steps).__name__} does not. In place of "
            "resampling a rare class, certify risk='balanced-error'."
        )
    return clone(steps)


def _is_fitted_for_good(part: Any) -> bool:
    """Whether `clone` keeps what it has learnt, as it also does in FunctionTransformer(fitted.transform)."""
    owner = getattr(part, "__self__", None)
    return isinstance(part, FrozenEstimator) or (isinstance(owner, BaseEstimator) and learns(owner))


def _transformed(steps: Any, x: Any) -> pd.DataFrame:
    """The columns get names of their own, so that a saved run never takes a raw file for such rows."""
    features = steps.transform(x)
    if issparse(features):
        features = features.toarray()
    frame = features if isinstance(features, pd.DataFrame) else pd.DataFrame(np.asarray(features))
    names = [f"preprocessed {place}" for place in range(frame.shape[1])]
    return frame.infer_objects().set_axis(names, axis=1).reset_index(drop=True)


def _check_row_by_row(steps: Any, x: Any) -> None:
    """Refuse steps that give a few rows other features alone than among all the rows."""
    alone = _transformed(steps, _safe_indexing(x, np.arange(_PROBED_ROWS)))
    among_all = _transformed(steps, x)[:_PROBED_ROWS]
    try:
        pd.testing.assert_frame_equal(
            alone, among_all, check_dtype=False, check_categorical=False, rtol=1e-3, atol=1e-4
        )
    except AssertionError:
        raise InputError(
            "The preprocessor's result for a row depends on the other rows, or on chance, so it would let "
            "the prior see the bound's rows. Use a step that learns in fit, such as StandardScaler."
        ) from None


def _is_identifier(column: Column, numbers: Floats, rows: Rows, units: disclosure.Units) -> bool:
    """Whether the schema would leave the column out, since it names people or numbers the rows."""
    if column.kind in "bMm" or column.declared in ("bytes", "lists"):
        return False
    if not _holds_numbers(column, numbers):
        return disclosure.is_named_as_identifier(column.name, column.cells.iloc[rows].nunique())
    return disclosure.as_identifier(column.name, numbers[rows], rows, units) is not None


def _refuse_if_read(steps: Any, x: Any, identifier: Column) -> None:
    if _changes_features(steps, x, identifier, identifier.cells.sample(frac=1, random_state=0)):
        raise InputError(
            f"The preprocessor reads column {identifier.name!r}, which numbers the rows or identifies "
            "someone. The network could learn the rows' order from it, which new rows do not share. Drop it, "
            "from X or in a ColumnTransformer. If it is a measurement, rename it or shuffle the rows."
        )


def _changes_features(steps: Any, x: Any, column: Column, cells: pd.Series) -> bool:
    """Whether other cells in a column give other features."""
    # Both are copied alike, since the layout in memory can change how a step rounds.
    given, changed = (_replaced(x, {column.name: each}) for each in (column.cells, cells))
    # A step may warn of cells that the user never gave, or refuse them, which shows that it reads them.
    with warnings.catch_warnings(action="ignore"):
        try:
            return not _transformed(steps, changed).equals(_transformed(steps, given))
        except (ValueError, TypeError):
            return True


def _missing_cells(table: Table | None, reading: Reading) -> dict[str, tuple[str, ...]]:
    """For each column that holds numbers but for them, the cells that the user says stand for none."""
    if table is None:
        if set(reading.missing) - {"none"}:
            raise InputError("missing= needs X to be a frame, or a dense array of rows and columns.")
        return {}
    table.select(reading.named_columns)
    missing = {}
    for column in table.columns:
        if cells := tuple(each for each in reading.missing_in(column.name) if each != "none"):
            rest = column.taken(~_is_among(column, cells))
            if _holds_numbers(rest, _numbers(rest)):
                missing[column.name] = cells
    return missing


def _with_gaps(x: Any, missing: Mapping[str, tuple[str, ...]]) -> Any:
    """Put NaN for the cells that stand for no number."""
    table = _raw_table(x) if missing else None
    if table is None:
        return x
    columns = table.select(list(missing))
    gaps = {each.name: each.cells.mask(_is_among(each, missing[each.name])) for each in columns}
    return _replaced(x, gaps)


def _is_among(column: Column, cells: tuple[str, ...]) -> Any:
    texts, codes = column.texts()
    return np.array([by_value(text) in cells for text in texts])[codes]


def _numbers(column: Column) -> Floats:
    """A column as a step would take it for numbers, with NaN for any cell that is no finite number."""
    if column.kind in "bcMm":
        return np.full(len(column.cells), np.nan)
    cells = column.cells if column.kind in "iuf" else column.cells.astype(object)
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _holds_numbers(column: Column, numbers: Floats) -> bool:
    return bool(2 * np.count_nonzero(~np.isnan(numbers)) > column.cells.count())


def _field(name: str, numbers: Floats) -> Numbers:
    absent = float(np.isnan(numbers).mean())
    centre = float(np.nanmean(numbers))
    scale = float(np.nanstd(numbers)) or 1.0
    return Numbers(name, centre=centre, scale=scale, flag=absent > 0, absent=absent)


def _raw_frame(x: Any) -> pd.DataFrame | None:
    """The raw columns. Texts, images and sparse matrices have none."""
    frame = as_pandas(x)
    if frame is not None or issparse(x):
        return frame
    is_list_of_rows = isinstance(x, list | tuple) and len(x) > 0 and np.ndim(x[0]) == 1
    array = np.array(x, object) if is_list_of_rows else x
    return pd.DataFrame(array).infer_objects() if isinstance(array, np.ndarray) and array.ndim == 2 else None


def _raw_table(x: Any) -> Table | None:
    frame = _raw_frame(x)
    return None if frame is None else table_of_frame(frame, "X")


def _replaced(x: Any, replacements: Mapping[str, pd.Series]) -> Any:
    """A copy with other cells in these columns, in a frame of the same library or else in an array."""
    frame = pd.DataFrame(_raw_frame(x), copy=True)
    for place, name in enumerate(frame.columns):
        if (cells := replacements.get(str(name).strip())) is not None:
            frame.isetitem(place, cells.array)
    if isinstance(x, pd.DataFrame):
        return frame
    original = narwhals.from_native(x, eager_only=True, pass_through=True)
    if not isinstance(original, narwhals.DataFrame):
        return frame.to_numpy()
    changed = frame[[name for name in frame.columns if name.strip() in replacements]]
    converted = narwhals.from_arrow(pa.table(changed), backend=original.implementation)
    return original.with_columns(*converted.iter_columns()).to_native()
