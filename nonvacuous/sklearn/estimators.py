"""The classifier and the regressor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self, cast

import jax
import numpy as np
import pandas as pd
from msgspec import structs
from numpy.typing import NDArray
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    column_or_1d,
)

from nonvacuous.bounds.inequality import DEFAULT_DELTA
from nonvacuous.core.errors import InputError, check_choice, checked_amount
from nonvacuous.inputs.groups import checked_groups
from nonvacuous.proof.split import prior_rows
from nonvacuous.runs.schema import Schema
from nonvacuous.sklearn.base import CertifiedEstimator, Method, Target
from nonvacuous.tables.options import Options


class CertifiedClassifier(ClassifierMixin, CertifiedEstimator):  # type: ignore[misc]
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

    >>> import numpy as np
    >>> from nonvacuous.sklearn import CertifiedClassifier
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> CertifiedClassifier(hidden=()).fit(x, x[:, 0] > 0).certificate_.bound < 0.1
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
        self.risk = risk
        self.label = label
        self.hidden = hidden
        self.method = method
        self.delta = delta
        self.prior_share = prior_share
        self.random_state = random_state
        self.independent = independent
        self.preprocessor = preprocessor
        self.missing = missing
        self.allow_drift = allow_drift

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train and certify. `groups` names each row's patient, or other independent source."""
        check_choice("risk", self.risk, ("error", "balanced-error", "class-error"))
        X = self._checked(X, reset=True)
        labels = _checked_targets(y, None)
        check_classification_targets(labels)
        classes, numbers = np.unique(labels, return_inverse=True)
        target = Target(labels, numbers, getattr(y, "name", None))
        self._fit(X, target, groups, self._risk_option(classes.tolist()))

        # The schema has the classes' numbers for names. One that the prior's rows lack is never predicted.
        schema = cast(Schema, self.run_.encoding)
        self.classes_ = classes
        self._known = np.array(schema.classes, int)
        names = tuple(str(label) for label in classes[self._known])
        self.run_ = replace(self.run_, encoding=structs.replace(schema, classes=names, matching="exact"))
        return self

    def _risk_option(self, classes: list[Any]) -> str:
        """The risk as `nonvacuous certify` takes it, with a class given by its number."""
        if self.risk != "class-error" and self.label is None:
            return self.risk
        if self.risk != "class-error" or self.label not in classes:
            raise InputError(f"risk='class-error' and label= go together, with a label among {classes[:10]}.")
        return f"class-error={classes.index(self.label)}"

    def predict(self, X: Any) -> NDArray[Any]:
        """Give each row's label. This is the predictor that is certified."""
        outputs = jax.device_put(self._outputs(X))
        predicted = np.asarray(self.certificate_.parts.risk.predictions(outputs))
        return np.asarray(self.classes_[self._known[predicted]])

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Give each class's probability by the network's own account. These are **not certified**."""
        outputs = self._outputs(X).astype(np.float64)
        probabilities = np.zeros((len(outputs), len(self.classes_)))
        if outputs.shape[1] == 1:
            probabilities[:, self._known] = expit(np.hstack([-outputs, outputs]))
        else:
            probabilities[:, self._known] = softmax(outputs, axis=1)
        return probabilities


class CertifiedRegressor(RegressorMixin, CertifiedEstimator):  # type: ignore[misc]
    """An MLP whose `fit` also proves a bound on its capped error on new rows, in the target's units.

    Args:
        risk: "absolute" or "squared".
        cap: The largest loss that counts. By default, the loss of a miss by three standard deviations of the
            prior's targets.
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
        certificate_: The guarantee on `predict`, with any `warnings`.
        run_: The certificate with its network, to save or to report.

    >>> import numpy as np
    >>> from nonvacuous.sklearn import CertifiedRegressor
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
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
        self.risk = risk
        self.cap = cap
        self.hidden = hidden
        self.method = method
        self.delta = delta
        self.prior_share = prior_share
        self.random_state = random_state
        self.independent = independent
        self.preprocessor = preprocessor
        self.missing = missing
        self.allow_drift = allow_drift

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train and certify. `groups` names each row's patient, or other independent source."""
        check_choice("risk", self.risk, ("absolute", "squared"))
        X = self._checked(X, reset=True)
        quantities = _checked_targets(y, np.float64)
        cap = self._default_cap(quantities, groups) if self.cap is None else checked_amount("cap", self.cap)
        target = Target(quantities, quantities, getattr(y, "name", None))
        self._fit(X, target, groups, f"{self.risk}={cap!r}")
        return self

    def _default_cap(self, y: NDArray[np.float64], groups: Any) -> float:
        """The loss of a miss by three standard deviations of the prior's targets, to two digits."""
        split = Options(seed=self.random_state, prior_share=self.prior_share)
        rows = prior_rows(split.key, len(y), split.share, checked_groups(groups, len(y)))
        miss = 3 * y[rows].std() or 1
        loss = miss**2 if self.risk == "squared" else miss
        return float(f"{loss:.2g}")

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Give each row's quantity. This is the predictor that is certified."""
        return self._outputs(X)[:, 0].astype(np.float64)


def _checked_targets(y: Any, dtype: Any) -> NDArray[Any]:
    if y is None:
        raise InputError("The estimator requires y to be passed, but the target y is None.")
    y = column_or_1d(y, warn=True)
    absent = pd.isna(y)
    if absent.any():
        raise InputError(f"Input y contains NaN: row {absent.argmax()} has no label.")
    return np.asarray(check_array(y, dtype=dtype, ensure_2d=False, input_name="y"))
