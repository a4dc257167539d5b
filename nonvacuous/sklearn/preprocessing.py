"""A user's steps of scikit-learn before a certified estimator.

They are fitted on the prior's rows alone. They also hide the raw columns from the schema, so those are
checked here: for identifiers, for cells that stand for no number, and later for far values.
"""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.utils import _safe_indexing

from nonvacuous.core.errors import InputError
from nonvacuous.inputs.examples import Rows
from nonvacuous.inputs.groups import Groups
from nonvacuous.runs.schema import Numbers, Schema
from nonvacuous.sklearn.callers import learns, parts_of
from nonvacuous.sklearn.raw_columns import (
    holds_numbers,
    missing_cells,
    numbers_in,
    raw_table,
    with_cells_replaced,
    with_gaps,
)
from nonvacuous.tables import disclosure
from nonvacuous.tables.drift import Drift, Range, drifts, ranges_of
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.table import TableColumn
from nonvacuous.tables.values import Floats

_PROBED_ROWS = 8
_MAX_DRIFTS = 10


@dataclass(frozen=True)
class Preprocessing:
    """Fitted steps, with what is known of the raw columns of numbers. A run stores none of it.

    Attributes:
        steps: The fitted copy of the user's preprocessor.
        missing: For each column that has any, the cells that stand for no number.
        numbers: The raw columns of numbers, with their centres and scales.
        ranges: The values that each of those had. Later rows are compared with both.
    """

    steps: Any
    missing: Mapping[str, tuple[str, ...]]
    numbers: Schema
    ranges: Mapping[str, Range]

    def features(self, x: Any) -> pd.DataFrame:
        """The rows as the fitted steps transform them."""
        return _transformed(self.steps, with_gaps(x, self.missing))

    def drifts(self, x: Any) -> list[Drift]:
        """The first raw columns that are plainly unlike the certified ones, of those that the steps read."""
        x = with_gaps(x, self.missing)
        table = raw_table(x) if self.numbers.columns else None
        if table is None:
            return []
        values = [numbers_in(table.column(field.name)) for field in self.numbers.columns]
        found = drifts(self.numbers, {"ranges": self.ranges}, table, values)
        relevant = (each for each in found if each.plainly and self._reads(x, table.column(each.column)))
        return list(itertools.islice(relevant, _MAX_DRIFTS))

    def _reads(self, x: Any, column: TableColumn) -> bool:
        """Whether the features change when the column is set to either end of its range."""
        allowed = self.ranges[column.name]
        ends = (pd.Series(end, column.cells.index) for end in (allowed.low, allowed.high))
        return any(_changes_features(self.steps, x, column, cells) for cells in ends)


def fit_preprocessing(
    preprocessor: Any, x: Any, y: Any, rows: Rows, groups: Groups, reading: Reading
) -> Preprocessing:
    """Fit a copy of a transformer, or of a list of them, on these rows alone, and check what it reads."""
    steps = _unfitted_copy(preprocessor)
    missing = missing_cells(raw_table(x), reading)
    x = with_gaps(x, missing)
    steps.fit(_safe_indexing(x, rows), y[rows])
    _check_row_by_row(steps, x)

    table = raw_table(x)
    units = rows if groups is None else groups[rows]
    columns = () if table is None else table.columns
    fields = []
    values = []
    for column in columns:
        numbers = numbers_in(column)
        if _is_identifier(column, numbers, rows, units):
            _refuse_if_read(steps, x, column)
        elif holds_numbers(column, numbers) and not disclosure.would_disclose(numbers[rows], units):
            fields.append(_field(column.name, numbers))
            values.append(numbers)
    schema = Schema(label=None, classes=(), matching="value", columns=tuple(fields))
    return Preprocessing(steps, missing, schema, ranges_of(schema, values))


def _unfitted_copy(preprocessor: Any) -> Any:
    """The steps as one transformer, which has learnt nothing yet."""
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


def _is_identifier(column: TableColumn, numbers: Floats, rows: Rows, units: disclosure.Subjects) -> bool:
    """Whether the schema would leave the column out, since it names people or numbers the rows."""
    if column.cells.dtype.kind in "bMm" or column.declared in ("bytes", "lists"):
        return False
    if not holds_numbers(column, numbers):
        return disclosure.is_named_as_identifier(column.name, column.cells.iloc[rows].nunique())
    return disclosure.as_identifier(column.name, numbers[rows], rows, units) is not None


def _refuse_if_read(steps: Any, x: Any, identifier: TableColumn) -> None:
    shuffled = identifier.cells.sample(frac=1, random_state=0)
    if _changes_features(steps, x, identifier, shuffled):
        raise InputError(
            f"The preprocessor reads column {identifier.name!r}, which numbers the rows or identifies "
            "someone. The network could learn the rows' order from it, which new rows do not share. Drop it, "
            "from X or in a ColumnTransformer. If it is a measurement, rename it or shuffle the rows."
        )


def _changes_features(steps: Any, x: Any, column: TableColumn, cells: pd.Series) -> bool:
    """Whether other cells in a column give other features."""
    # Both are copied alike, since the layout in memory can change how a step rounds.
    given = with_cells_replaced(x, {column.name: column.cells})
    changed = with_cells_replaced(x, {column.name: cells})
    # A step may warn of cells that the user never gave, or refuse them, which shows that it reads them.
    with warnings.catch_warnings(action="ignore"):
        try:
            return not _transformed(steps, changed).equals(_transformed(steps, given))
        except (ValueError, TypeError):
            return True


def _field(name: str, numbers: Floats) -> Numbers:
    absent = float(np.isnan(numbers).mean())
    centre = float(np.nanmean(numbers))
    scale = float(np.nanstd(numbers)) or 1.0
    return Numbers(name, centre=centre, scale=scale, flag=absent > 0, absent=absent)
