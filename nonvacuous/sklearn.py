"""Estimators for scikit-learn that certify themselves. Importing this module needs the extra "sklearn".

They run the pipeline of `nonvacuous certify`, and certify one ordinary network, so `predict` is repeatable
and is what was certified. The bound needs rows that nothing has seen, so they refuse to follow a fitted step
of a Pipeline, and take such steps as `preprocessor=`.
"""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, Self, cast

import jax
import numpy as np
import pandas as pd
from msgspec import structs
from numpy.typing import NDArray

from nonvacuous.bounds.inequality import DEFAULT_DELTA
from nonvacuous.core.errors import InputError, check_choice, checked_amount
from nonvacuous.deterministic.drawn import DEFAULT_DRAWS
from nonvacuous.inputs.groups import checked_groups
from nonvacuous.models.registry import rebuild
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.split import prior_rows
from nonvacuous.runs.folder import Run
from nonvacuous.runs.schema import Schema
from nonvacuous.tables.cells import folded
from nonvacuous.tables.certifying import trained_run
from nonvacuous.tables.description import describe_left_out
from nonvacuous.tables.doubts import Doubt
from nonvacuous.tables.drift import drifts, refuse_drift
from nonvacuous.tables.examples import column_values, features_of, in_notation_of
from nonvacuous.tables.options import Options
from nonvacuous.tables.preparation import Prepared, prepare
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.table import table_of_frame

try:
    from scipy.special import expit, softmax
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import (
        check_array,
        check_consistent_length,
        check_is_fitted,
        column_or_1d,
        validate_data,
    )

    from nonvacuous.callers import Callers, callers_of_a_copy, refuse_leaking_callers
    from nonvacuous.preprocessing import Preprocessing, as_pandas, fit_preprocessing
except ImportError as error:
    raise InputError("These estimators need scikit-learn: pip install 'nonvacuous[sklearn]'") from error

__all__ = ["CertifiedClassifier", "CertifiedRegressor", "DriftWarning"]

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


class _Certified(BaseEstimator):  # type: ignore[misc]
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
        tags.input_tags.allow_nan = tags.input_tags.string = True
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

    def _fit(self, x: Any, y: Any, labels: NDArray[Any], groups: Any, risk: str, label: object) -> None:
        """Train and certify. `y` is the target as the user gave it, and `labels` its numbers."""
        refuse_leaking_callers(self, self.__dict__.pop("_callers", Callers()), has_groups=groups is not None)
        check_choice("method", self.method, ("holdout", "single-draw"))
        holdout, hidden = self.method == "holdout", None if self.hidden is None else tuple(self.hidden)
        settings = Options(hidden, "learnt", self.prior_share, self.random_state, self.delta)
        settings = replace(
            settings,
            risk=risk,
            independent=self.independent,
            holdout=holdout,
            draws=DEFAULT_DRAWS * (not holdout),
        )
        label, group = self._unused(label, "label"), self._unused(getattr(groups, "name", None), "group")
        check_consistent_length(x, labels)
        numbered = checked_groups(groups, len(labels))
        added = {label: labels} if numbered is None else {label: labels, group: numbered}
        missing = tuple(map(str, np.atleast_1d(np.array(self.missing, object))))
        self._preprocessing = self.preprocessor_ = None
        ignored: tuple[str, ...] = ()
        assumptions = [_UNSEEN]
        if self.preprocessor is None:
            frame = self._frame(x)
        else:
            rows = prior_rows(settings.key, len(labels), settings.share, numbered)
            raw_reading = Reading(missing=missing)
            self._preprocessing = fit_preprocessing(self.preprocessor, x, y, rows, numbered, raw_reading)
            self.preprocessor_ = self._preprocessing.steps
            frame = self._frame(x)
            assumptions.append(_PREPROCESSED)
            # The cells that it names are raw ones, and are NaN by now.
            missing = tuple(each for each in missing if each == "none")
            if hasattr(self, "feature_names_in_"):
                # A raw column that is no feature may still show that the rows are dependent.
                raw = as_pandas(x).reset_index(drop=True)
                frame, ignored = pd.concat([frame, raw], axis=1), tuple(raw.columns)
        table = table_of_frame(frame.assign(**added), "X")
        reading = Reading(label, ignored, group=None if groups is None else group, missing=missing)
        with _asking_in_python():
            prepared = _without_ignored(prepare(table, reading, settings), ignored)
            run = trained_run(prepared, settings)
        unused = describe_left_out(prepared.schema.left_out)
        self.certificate_ = replace(
            run.certificate,
            assumptions=(*run.certificate.assumptions, *assumptions),
            warnings=(*run.certificate.warnings, *unused),
        )
        self.run_ = replace(run, certificate=self.certificate_, notes={**run.notes, "file": "DATA.csv"})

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

    def _frame(self, x: Any) -> pd.DataFrame:
        if self._preprocessing is not None:
            return self._preprocessing.features(x)
        return pd.DataFrame(x).set_axis(self._names(), axis=1)

    def _names(self) -> list[str]:
        return list(map(str, getattr(self, "feature_names_in_", range(getattr(self, "n_features_in_", 0)))))

    def _unused(self, name: object, otherwise: str) -> str:
        """A name for a further column, under which `nonvacuous verify` will look for it."""
        taken = set(map(folded, self._names()))
        return next(
            each
            for each in (name, otherwise, f"({otherwise})")
            if isinstance(each, str) and each and folded(each) not in taken
        )

    def _outputs(self, x: Any) -> NDArray[np.float32]:
        check_is_fitted(self)
        x = self._checked(x, reset=False)
        table = table_of_frame(self._frame(x), "X")
        run, stated = self.run_, self.certificate_
        with _asking_in_python():
            schema = in_notation_of(cast(Schema, run.encoding), table, Reading())
        values = column_values(schema, table)
        changes = drifts(schema, run.notes, table, values)
        if self._preprocessing is not None:
            changes = self._preprocessing.drifts(x) + changes
        if not self.allow_drift:
            refuse_drift(table, changes, "allow_drift=True")
        if plain := [str(each) for each in changes if each.plainly]:
            warnings.warn(" ".join(plain), DriftWarning, stacklevel=3)
        model = rebuild(stated.model or {}, stated.example["shape"], run.params)
        with jax.default_matmul_precision("highest"):
            return np.asarray(model.apply(run.params, features_of(schema, values)))


class CertifiedClassifier(ClassifierMixin, _Certified):  # type: ignore[misc]
    """An MLP whose `fit` also proves a bound on its error on new rows.

    Give it the raw table, with its text and gaps: it scales and encodes on the prior's rows alone. A fitted
    step before it in a Pipeline, or a search around it, has seen the bound's rows, and is refused.

    Args:
        risk: "error", "balanced-error", or "class-error" for the error on one class.
        label: That class.
        hidden: The hidden layers. By default none or (64, 64), chosen on the prior's rows.
        method: "holdout" certifies the network that the prior's rows gave, and is usually tightest.
            "single-draw" trains on all rows, and certifies one draw from the posterior.
        delta: The probability that the certificate is false.
        prior_share: The part of the rows, or of the groups, that is outside the bound.
        random_state: A whole number, which gives all randomness. Fix it beforehand.
        independent: Your word that the rows, or the groups, are independent. Without it, `fit` refuses those
            that are seen not to be.
        preprocessor: A transformer, a Pipeline of them, or a list. A copy is fitted on the prior's rows.
        missing: Cells that stand for no number, such as -999 or "age=99". With "none", such numbers are real.
        allow_drift: Predict rows that are plainly unlike the certified ones, with a `DriftWarning`.

    Attributes:
        preprocessor_: That copy, or None.
        classes_: The labels. The certificate numbers those that the prior's rows have, in this order.
        certificate_: The guarantee on `predict`, with any `warnings`.
        run_: The certificate with its network, to save or to report.

    >>> CertifiedClassifier(hidden=()).fit(*data).certificate_.bound < 0.1
    True
    """

    def __init__(
        self,
        risk: str = "error",
        *,
        label: Any = None,
        hidden: tuple[int, ...] | None = None,
        method: Method = "holdout",
        delta: float = DEFAULT_DELTA,
        prior_share: float = 0.5,
        random_state: int = 0,
        independent: bool = False,
        preprocessor: Any = None,
        missing: tuple[Any, ...] = (),
        allow_drift: bool = False,
    ) -> None:
        self.risk, self.label, self.hidden, self.method = risk, label, hidden, method
        self.delta, self.prior_share, self.random_state = delta, prior_share, random_state
        self.independent = independent
        self.preprocessor = preprocessor
        self.missing = missing
        self.allow_drift = allow_drift

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train and certify. `groups` names each row's patient, or other independent source."""
        check_choice("risk", self.risk, ("error", "balanced-error", "class-error"))
        X, y, name = self._checked(X, reset=True), _checked_targets(y, None), getattr(y, "name", None)
        check_classification_targets(y)
        classes, numbers = np.unique(y, return_inverse=True)
        risk = self.risk
        if risk == "class-error" or self.label is not None:
            if risk != "class-error" or self.label not in classes.tolist():
                raise InputError(
                    f"risk='class-error' and label= go together, with a label among {classes.tolist()[:10]}."
                )
            risk += f"={classes.tolist().index(self.label)}"
        self._fit(X, y, numbers, groups, risk, name)
        schema = cast(Schema, self.run_.encoding)
        # A class that the prior's rows lack is never predicted.
        self.classes_, self._known = classes, np.array(schema.classes, int)
        names = tuple(map(str, classes[self._known]))
        self.run_ = replace(self.run_, encoding=structs.replace(schema, classes=names, matching="exact"))
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Give each row's label. This is the predictor that is certified."""
        outputs = jax.device_put(self._outputs(X))
        return np.asarray(
            self.classes_[self._known[np.asarray(self.certificate_.parts.risk.predictions(outputs))]]
        )

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Give each class's probability by the network's own account. These are **not certified**."""
        outputs = self._outputs(X).astype(np.float64)
        probabilities = np.zeros((len(outputs), len(self.classes_)))
        binary = outputs.shape[1] == 1
        probabilities[:, self._known] = (
            expit(np.hstack([-outputs, outputs])) if binary else softmax(outputs, axis=1)
        )
        return probabilities


class CertifiedRegressor(RegressorMixin, _Certified):  # type: ignore[misc]
    """An MLP whose `fit` also proves a bound on its capped error on new rows, in the target's units.

    Args:
        risk: "absolute" or "squared".
        cap: The largest loss that counts. By default, the loss of a miss by three standard deviations of the
            prior's targets.
        hidden, method, delta, prior_share, random_state, independent, preprocessor, missing, allow_drift: As
            for `CertifiedClassifier`.

    Attributes:
        certificate_, run_, preprocessor_: As for `CertifiedClassifier`.

    >>> CertifiedRegressor(cap=1, hidden=()).fit(x, x.sum(axis=1)).certificate_.bound < 0.1
    True
    """

    def __init__(
        self,
        risk: str = "absolute",
        *,
        cap: float | None = None,
        hidden: tuple[int, ...] | None = None,
        method: Method = "holdout",
        delta: float = DEFAULT_DELTA,
        prior_share: float = 0.5,
        random_state: int = 0,
        independent: bool = False,
        preprocessor: Any = None,
        missing: tuple[Any, ...] = (),
        allow_drift: bool = False,
    ) -> None:
        self.risk, self.cap, self.hidden, self.method = risk, cap, hidden, method
        self.delta, self.prior_share, self.random_state = delta, prior_share, random_state
        self.independent = independent
        self.preprocessor = preprocessor
        self.missing = missing
        self.allow_drift = allow_drift

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train and certify. `groups` names each row's patient, or other independent source."""
        check_choice("risk", self.risk, ("absolute", "squared"))
        cap, name = self.cap, getattr(y, "name", None)
        X, y = self._checked(X, reset=True), _checked_targets(y, np.float64)
        if cap is None:
            split = Options(seed=self.random_state, prior_share=self.prior_share)
            rows = prior_rows(split.key, len(y), split.share, checked_groups(groups, len(y)))
            cap = float(f"{(3 * y[rows].std() or 1) ** (1 + (self.risk == 'squared')):.2g}")
        self._fit(X, y, y, groups, f"{self.risk}={checked_amount('cap', cap)!r}", name)
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Give each row's quantity. This is the predictor that is certified."""
        return self._outputs(X)[:, 0].astype(np.float64)


def _without_ignored(prepared: Prepared, ignored: tuple[str, ...]) -> Prepared:
    """Store no name of a preprocessor's raw columns. After one-hot encoding, they may be people's."""
    left_out = prepared.schema.left_out
    raw = {name.strip() for name in ignored}
    sentences = set(describe_left_out({name: why for name, why in left_out.items() if name in raw}))
    kept = {name: why for name, why in left_out.items() if name not in raw}
    reading = [each for each in prepared.notes["reading"] if each not in sentences]
    schema = structs.replace(prepared.schema, left_out=kept)
    return prepared._replace(schema=schema, notes=prepared.notes | {"reading": reading})


@contextlib.contextmanager
def _asking_in_python() -> Iterator[None]:
    """Give the way out of a doubt that a frame has, in place of the command's option."""
    try:
        yield
    except Doubt as doubt:
        raise InputError(f"{doubt.question} {doubt.in_python}") from None


def _checked_targets(y: Any, dtype: Any) -> NDArray[Any]:
    if y is None:
        raise InputError("The estimator requires y to be passed, but the target y is None.")
    y = column_or_1d(y, warn=True)
    if (absent := pd.isna(y)).any():
        raise InputError(f"Input y contains NaN: row {absent.argmax()} has no label.")
    return np.asarray(check_array(y, dtype=dtype, ensure_2d=False, input_name="y"))
