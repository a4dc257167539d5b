"""What the classifier and the regressor share: from the user's X to a certified run, and to its outputs."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self, cast, get_args

import jax
import numpy as np
import pandas as pd
from msgspec import structs
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from nonvacuous.core.errors import InputError, check_choice
from nonvacuous.deterministic.drawn import DEFAULT_DRAWS
from nonvacuous.inputs.groups import Groups, checked_groups
from nonvacuous.models.registry import rebuild
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.split import prior_rows
from nonvacuous.run import Run
from nonvacuous.runs.schema import Schema
from nonvacuous.sklearn.callers import Callers, callers_of_a_copy, refuse_leaking_callers
from nonvacuous.sklearn.preprocessing import Preprocessing, fit_preprocessing
from nonvacuous.sklearn.raw_columns import as_pandas
from nonvacuous.tables.cells import folded
from nonvacuous.tables.certifying import trained_run
from nonvacuous.tables.doubts import Doubt
from nonvacuous.tables.drift import drifts, refuse_drift
from nonvacuous.tables.examples import column_values, features_of, in_notation_of
from nonvacuous.tables.options import Options
from nonvacuous.tables.parsing import describe_left_out
from nonvacuous.tables.preparation import Prepared, prepare
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import table_of_frame

Method = Literal["holdout", "single-draw"]
_UNSEEN = (
    "Nothing, such as a scaler or a selector, was fitted to these rows before they were given to this "
    "estimator, and its settings were not chosen by them."
)
_PREPROCESSED = (
    "The features come from a preprocessor, which was fitted on the prior's rows and is not stored."
)


class DriftWarning(UserWarning):
    """New rows are unlike the certified ones, so the certificate does not cover them."""


class Target(NamedTuple):
    """What an estimator learns to predict.

    Attributes:
        given: The user's y, as an array. A preprocessor is fitted with it.
        numbers: Each row's class number, or its quantity.
        name: The name that y had, if any.
    """

    given: NDArray[Any]
    numbers: NDArray[Any]
    name: object


class CertifiedEstimator(BaseEstimator):  # type: ignore[misc]
    """The base of both estimators, whose docstrings describe these parameters and attributes."""

    hidden: tuple[int, ...] | None
    method: Method
    delta: float
    prior_share: float
    random_state: int
    independent: bool
    preprocessor: Any
    missing: tuple[Any, ...]
    allow_drift: bool
    certificate_: Certificate
    run_: Run
    _preprocessing: Preprocessing | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def __sklearn_clone__(self) -> Self:
        copy: Self = super().__sklearn_clone__()
        copy.__dict__.update(self._told_to_a_copy())
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **self._told_to_a_copy()}

    def _told_to_a_copy(self) -> dict[str, Callers]:
        """A copy may be fitted in a worker, which cannot see the callers."""
        callers = callers_of_a_copy(self, self.__dict__.get("_callers", Callers()))
        return {} if callers == Callers() else {"_callers": callers}

    def _fit(self, x: Any, target: Target, groups: Any, risk: str) -> None:
        """Train and certify, for a risk that is written as `nonvacuous certify` takes it."""
        inherited_callers = self.__dict__.pop("_callers", Callers())
        refuse_leaking_callers(self, inherited_callers, has_groups=groups is not None)
        options = self._options(risk)
        check_consistent_length(x, target.numbers)
        numbered_groups = checked_groups(groups, len(target.numbers))
        self._fit_preprocessor(x, target, numbered_groups, options)

        label_column = self._unused_name(target.name, "label")
        frame = self._features(x).assign(**{label_column: target.numbers})
        group_column = None
        if groups is not None:
            group_column = self._unused_name(getattr(groups, "name", None), "group")
            frame[group_column] = numbered_groups
        missing = self._missing_cells()
        raw_columns: tuple[str, ...] = ()
        if self._preprocessing is not None:
            # The cells that `missing` names are raw ones, and are NaN by now.
            missing = tuple(cell for cell in missing if cell == "none")
            if hasattr(self, "feature_names_in_"):
                # A raw column that is no feature may still show that the rows are dependent.
                raw = as_pandas(x).reset_index(drop=True)
                raw_columns = tuple(raw.columns)
                frame = pd.concat([frame, raw], axis=1)
        # The labels are class numbers by now, so missing=[0] must not touch them.
        reading = Reading(
            label_column, ignore=raw_columns, group=group_column, missing=missing, missing_labels="keep"
        )
        with _asking_in_python():
            table = prepare(table_of_frame(frame, "X"), reading, options)
            table = _without_raw_columns(table, raw_columns)
            run = trained_run(table, options)

        assumptions = (_UNSEEN,) if self._preprocessing is None else (_UNSEEN, _PREPROCESSED)
        self.certificate_ = replace(
            run.certificate,
            assumptions=(*run.certificate.assumptions, *assumptions),
            warnings=(
                *run.certificate.warnings,
                *describe_left_out(table.schema.left_out, table.schema.withheld_names),
            ),
        )
        self.run_ = replace(run, certificate=self.certificate_, notes={**run.notes, "file": "DATA.csv"})

    def _options(self, risk: str) -> Options:
        check_choice("method", self.method, get_args(Method))
        return Options(
            hidden=None if self.hidden is None else tuple(self.hidden),
            prior_share=self.prior_share,
            seed=self.random_state,
            delta=self.delta,
            draws=DEFAULT_DRAWS if self.method == "single-draw" else 0,
            risk=risk,
            holdout=self.method == "holdout",
            independent=self.independent,
        )

    def _missing_cells(self) -> tuple[str, ...]:
        """`missing` as text. It may be one cell, or several."""
        return tuple(str(cell) for cell in np.atleast_1d(np.array(self.missing, object)))

    def _fit_preprocessor(self, x: Any, target: Target, groups: Groups, options: Options) -> None:
        """Fit a copy of the preprocessor, if there is one, on the rows that the prior will learn from."""
        self._preprocessing = None
        self.preprocessor_ = None
        if self.preprocessor is not None:
            rows = prior_rows(options.key, len(target.numbers), options.share, groups)
            reading = Reading(missing=self._missing_cells())
            self._preprocessing = fit_preprocessing(self.preprocessor, x, target.given, rows, groups, reading)
            self.preprocessor_ = self._preprocessing.steps

    def _checked(self, x: Any, *, reset: bool) -> Any:
        """Check the features. A frame of any library must have the fitted columns, in their order."""
        frame = as_pandas(x)
        if frame is None and self.preprocessor is None:
            x = check_array(x, dtype=None, ensure_all_finite=False, input_name="X", estimator=self)
        validate_data(self, x if frame is None else frame, reset=reset, skip_check_array=True)
        # scikit-learn compares only the names that are text.
        columns = None if frame is None else list(frame.columns)
        if reset:
            self._columns = columns
        elif columns and self._columns and columns != self._columns:
            raise InputError(f"X has the columns {columns[:10]}, but fit was given {self._columns[:10]}.")
        return x if frame is None or self.preprocessor is not None else frame

    def _features(self, x: Any) -> pd.DataFrame:
        """The columns that the schema reads: the preprocessor's, or else the user's own."""
        if self._preprocessing is not None:
            return self._preprocessing.features(x)
        return pd.DataFrame(x).set_axis(self._feature_names(), axis=1)

    def _feature_names(self) -> list[str]:
        """The names of X's columns, or their positions. A list of texts has no columns."""
        positions = range(getattr(self, "n_features_in_", 0))
        return [str(name) for name in getattr(self, "feature_names_in_", positions)]

    def _unused_name(self, given: object, default: str) -> str:
        """A name for a further column, under which `nonvacuous verify` will look for it."""
        taken = {folded(name) for name in self._feature_names()}
        for name in (given, default):
            if isinstance(name, str) and name and folded(name) not in taken:
                return name
        name = f"({default})"
        while folded(name) in taken:
            name = f"({name})"
        return name

    def _outputs(self, x: Any) -> NDArray[np.float32]:
        """The certified network's outputs, for rows that are like the certified ones."""
        check_is_fitted(self)
        x = self._checked(x, reset=False)
        table = table_of_frame(self._features(x), "X")
        with _asking_in_python():
            schema = in_notation_of(cast(Schema, self.run_.encoding), table, Reading())
        values = column_values(schema, table)

        changes = drifts(schema, self.run_.notes, table, values)
        if self._preprocessing is not None:
            changes = self._preprocessing.drifts(x) + changes
        if not self.allow_drift:
            refuse_drift(table, changes, "allow_drift=True")
        plain_changes = [str(change) for change in changes if change.plainly]
        if plain_changes:
            warnings.warn(" ".join(plain_changes), DriftWarning, stacklevel=3)

        params = self.run_.params
        model = rebuild(self.certificate_.model or {}, self.certificate_.example["shape"], params)
        with jax.default_matmul_precision("highest"):
            return np.asarray(model.apply(params, features_of(schema, values)))


def _without_raw_columns(table: Prepared, raw_columns: tuple[str, ...]) -> Prepared:
    """Store no name of a preprocessor's raw columns. After one-hot encoding, they may be people's."""
    raw_names = {name.strip() for name in raw_columns}
    left_out = table.schema.left_out
    raw = {name: reason for name, reason in left_out.items() if name in raw_names}
    others = {name: reason for name, reason in left_out.items() if name not in raw_names}
    about_raw = set(describe_left_out(raw))
    reading = [sentence for sentence in table.notes["reading"] if sentence not in about_raw]
    schema = structs.replace(table.schema, left_out=others)
    return table._replace(schema=schema, notes={**table.notes, "reading": reading})


@contextlib.contextmanager
def _asking_in_python() -> Iterator[None]:
    """Give the way out of a doubt that a frame has, in place of the command's option."""
    try:
        yield
    except Doubt as doubt:
        raise InputError(f"{doubt.question} {doubt.in_python}") from None
