"""Refusing to fit inside a caller from scikit-learn that has let something else learn from the bound's rows.

scikit-learn tells an estimator nothing of what surrounds it, so only the call stack can. With `n_jobs`, a
worker has a stack of its own. So an estimator also looks when it is copied, and tells its copy.
"""

import inspect
import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple

from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from nonvacuous.core.errors import InputError

_FITTING = ("fit", "_fit", "cross_validate")


class Callers(NamedTuple):
    """What speaks against an estimator's callers.

    Attributes:
        leak: What one has shown the bound's rows to, and what to do instead.
        need_groups: Whether one splits by groups, and keeps the certificates.
    """

    leak: str | None = None
    need_groups: bool = False


def refuse_leaking_callers(estimator: Any, inherited: Callers, *, has_groups: bool) -> None:
    """Refuse to fit under this thread's callers, or under those that the estimator was copied for."""
    callers = _with_calls(inherited, _fitting_calls(inspect.currentframe()), estimator)
    if callers.leak:
        raise InputError(f"This {type(estimator).__name__} cannot be certified here. {callers.leak}")
    if callers.need_groups and not has_groups:
        raise InputError(
            "cross_validate gives its groups= to the splitter alone, so the certificates would count "
            "dependent rows. Pass params={'groups': groups} too."
        )


def callers_of_a_copy(estimator: Any, inherited: Callers) -> Callers:
    """Add the callers in any thread that is fitting something of which the estimator is a part.

    joblib clones and pickles in threads of its own, while the caller's thread waits.
    """
    callers = inherited
    for innermost in sys._current_frames().values():
        calls = _fitting_calls(innermost)
        if any(part is estimator for call in calls for part in parts_of(_subject(call))):
            callers = _with_calls(callers, calls, estimator)
    return callers


def parts_of(model: Any) -> list[Any]:
    """A model with its parameters at every depth, among which are its steps."""
    return [model, *model.get_params().values()] if isinstance(model, BaseEstimator) else [model]


def learns(step: Any) -> bool:
    """Whether fitting a step may change what it does."""
    if step in (None, "passthrough") or isinstance(step, FrozenEstimator):
        return False
    if isinstance(step, Pipeline):
        return any(learns(each) for _, each in step.steps)
    # A resampler changes the rows, whether or not it learns.
    declares_itself = hasattr(step, "__sklearn_tags__") and not hasattr(step, "fit_resample")
    return not declares_itself or bool(get_tags(step).requires_fit)


def _fitting_calls(innermost: FrameType | None) -> list[FrameType]:
    """The frames of a stack in which scikit-learn or imbalanced-learn fits something, innermost first."""
    return [
        frame
        for frame, _ in traceback.walk_stack(innermost)
        if frame.f_globals.get("__name__", "").startswith(("sklearn.", "imblearn."))
        and frame.f_code.co_name.startswith(_FITTING)
    ]


def _subject(call: FrameType) -> Any:
    """The model that a call fits."""
    return call.f_locals.get("self", call.f_locals.get("estimator"))


def _with_calls(callers: Callers, calls: list[FrameType], estimator: Any) -> Callers:
    """Add what these calls show to what is known of the callers."""
    being_fitted = [estimator, *map(_subject, calls)]
    leaks = [_leak_in(call.f_locals.get("self"), being_fitted) for call in calls]
    innermost_leak = next((leak for leak in leaks if leak is not None), callers.leak)
    need_groups = callers.need_groups or any(_keeps_grouped_folds(call) for call in calls)
    return Callers(innermost_leak, need_groups)


def _keeps_grouped_folds(call: FrameType) -> bool:
    """Whether it is a `cross_validate` that splits by groups, and returns the fitted estimators."""
    if call.f_code.co_name != "cross_validate":
        return False
    return bool(call.f_locals["return_estimator"]) and call.f_locals["groups"] is not None


def _leak_in(caller: Any, being_fitted: list[Any]) -> str | None:
    """What a caller of `fit` has shown the bound's rows to, and what to do instead."""
    if isinstance(caller, Pipeline):
        for name, step in caller.steps[:-1]:
            if learns(step):
                return (
                    f"The Pipeline's step {name!r} was fitted on all the rows, the bound's among them. Pass "
                    "the steps as preprocessor=, which is fitted on the prior's rows alone."
                )
    if isinstance(caller, TransformedTargetRegressor) and learns(caller.transformer):
        return "The target was scaled with the help of the bound's rows. It needs no scaling: pass it raw."
    if hasattr(caller, "best_params_") and _is_fitting(caller, "best_estimator_", being_fitted):
        return (
            "The search chose its settings by all the rows, the bound's among them. To report the best of K "
            "settings, fit each with delta=0.035/K; or search on other rows, with refit=False."
        )
    if _is_fitting(caller, "final_estimator_", being_fitted):
        return "Its features come from the stack's other estimators, which learnt from the bound's rows."
    return None


def _is_fitting(caller: Any, attribute: str, being_fitted: list[Any]) -> bool:
    """Whether the estimator that a caller keeps under this attribute is being fitted now."""
    part = getattr(caller, attribute, None)
    return part is not None and any(part is each for each in being_fitted)
