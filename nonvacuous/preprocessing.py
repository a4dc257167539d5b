"""Steps of scikit-learn around a certified estimator. Whatever learns must not see the bound's rows.

So a step of the user's is fitted on the prior's rows, and a caller that fitted one on all rows is refused.
"""

import inspect
import traceback
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import _safe_indexing, get_tags

from nonvacuous.core.errors import InputError
from nonvacuous.core.examples import Rows

_PROBED_ROWS = 8


def fitted_preprocessor(preprocessor: Any, x: Any, y: Any, rows: Rows) -> Any:
    """Fit a copy of a transformer, or of a list of them, on these rows alone."""
    steps = make_pipeline(*preprocessor) if isinstance(preprocessor, list | tuple) else preprocessor
    if not hasattr(steps, "transform"):
        raise InputError(
            f"preprocessor must transform rows, which a {type(steps).__name__} does not. In place of "
            "resampling a rare class, certify risk='balanced-error'."
        )
    return clone(steps).fit(_safe_indexing(x, rows), y[rows])


def preprocessed(preprocessor: Any, x: Any) -> pd.DataFrame:
    """Apply a fitted preprocessor.

    The columns get names of their own, so that a saved run never takes a raw file for preprocessed rows.
    """
    features = preprocessor.transform(x)
    if issparse(features):
        features = features.toarray()
    frame = features if isinstance(features, pd.DataFrame) else pd.DataFrame(np.asarray(features))
    names = [f"preprocessed {place}" for place in range(frame.shape[1])]
    return frame.infer_objects().set_axis(names, axis=1).reset_index(drop=True)


def check_row_by_row(preprocessor: Any, x: Any, features: pd.DataFrame) -> None:
    """Refuse a preprocessor that gives a few rows other `features` alone than among all the rows."""
    alone = preprocessed(preprocessor, _safe_indexing(x, np.arange(_PROBED_ROWS)))
    try:
        pd.testing.assert_frame_equal(
            alone, features[:_PROBED_ROWS], check_dtype=False, check_categorical=False, rtol=1e-3, atol=1e-4
        )
    except AssertionError:
        raise InputError(
            "The preprocessor's result for a row depends on the other rows, or on chance, so it would let "
            "the prior see the bound's rows. Use a step that learns in fit, such as StandardScaler."
        ) from None


def refuse_leaking_callers(estimator: Any, *, has_groups: bool) -> None:
    """Refuse to fit inside a caller that has let something else learn from all the rows.

    scikit-learn tells an estimator nothing of what surrounds it, so only the call stack can.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_globals.get("__name__", "").startswith(("sklearn.", "imblearn.")):
            continue
        variables = frame.f_locals
        if cause := _leak_in(variables.get("self"), estimator):
            raise InputError(f"This {type(estimator).__name__} cannot be certified here. {cause}")
        keeps_certificates = frame.f_code.co_name == "cross_validate" and variables["return_estimator"]
        if keeps_certificates and variables["groups"] is not None and not has_groups:
            raise InputError(
                "cross_validate gives its groups= to the splitter alone, so the certificates would count "
                "dependent rows. Pass params={'groups': groups} too."
            )


def _leak_in(caller: Any, estimator: Any) -> str | None:
    """What a caller of `fit` has shown the bound's rows to, and what to do instead."""
    if isinstance(caller, Pipeline):
        for name, step in caller.steps[:-1]:
            if _learns(step):
                return (
                    f"The Pipeline's step {name!r} was fitted on all the rows, the bound's among them. Pass "
                    "the steps as preprocessor=, which is fitted on the prior's rows alone."
                )
    if isinstance(caller, TransformedTargetRegressor) and _learns(caller.transformer):
        return "The target was scaled with the help of the bound's rows. It needs no scaling: pass it raw."
    if _is_refitting(caller):
        return (
            "The search chose its settings by all the rows, the bound's among them. To report the best of K "
            "settings, fit each with delta=0.035/K; or search on other rows, with refit=False."
        )
    if getattr(caller, "final_estimator_", None) is estimator:
        return "Its features come from the stack's other estimators, which learnt from the bound's rows."
    return None


def _learns(step: Any) -> bool:
    if step in (None, "passthrough") or isinstance(step, FrozenEstimator):
        return False
    if isinstance(step, Pipeline):
        return any(_learns(each) for _, each in step.steps)
    # A resampler changes the rows, whether or not it learns.
    declares_itself = hasattr(step, "__sklearn_tags__") and not hasattr(step, "fit_resample")
    return not declares_itself or bool(get_tags(step).requires_fit)


def _is_refitting(caller: Any) -> bool:
    """Whether it is a search that has chosen, and now fits its choice."""
    return hasattr(caller, "best_params_") and hasattr(caller, "best_estimator_")
