"""The risks that a stored certificate may name."""

from collections.abc import Mapping
from typing import Any

from nonvacuous.core.errors import InputError, check_choice
from nonvacuous.risks.by_class import BalancedError, ClassError
from nonvacuous.risks.costs import Cost
from nonvacuous.risks.differences import Excess, LogLossExcess, excess_of
from nonvacuous.risks.likelihood import LogLoss
from nonvacuous.risks.own import OwnLoss
from nonvacuous.risks.quantities import AbsoluteError, SquaredError
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ZeroOneError

_BUILT_IN = (ZeroOneError, ClassError, BalancedError, Cost, AbsoluteError, SquaredError)
RISKS: Mapping[str, type[Risk]] = {str(each.name): each for each in _BUILT_IN}
"""The risks whose names a user's own may not take."""


def stored_risk(description: Mapping[str, Any]) -> Risk:
    """The inverse of `Risk.describe`. A user's own risk comes back without its function or reference."""
    settings = {name: value for name, value in description.items() if name not in ("name", "maximum")}
    if "own" in settings:
        risk: Risk = OwnLoss(
            description["name"], description["maximum"], given_minimum=settings.get("minimum", 0)
        )
    elif description["name"] == Excess.name:
        risk = excess_of(
            stored_risk(settings["of"]),
            settings["reference"],
            settings["weight"],
            None,
            settings.get("sha256"),
        )
    elif description["name"] == LogLoss.name:
        risk = LogLoss(**settings)
    else:
        check_choice("risk", description["name"], RISKS)
        risk = RISKS[description["name"]](**settings)
    if checked_risk(risk).describe() != description:
        raise InputError(f"The risk {risk.name!r} cannot have the maximum and the settings that are stated.")
    return risk


def checked_risk(risk: object) -> Risk:
    """Refuse what is no risk, or would pass for a built-in one."""
    if not (isinstance(risk, Risk) and type(risk) in (*_BUILT_IN, OwnLoss, LogLoss, Excess, LogLossExcess)):
        message = (
            "risk must be made by a function of nonvacuous.risks, as risks.balanced_error() is, "
            f"not be {risk!r}."
        )
        if isinstance(risk, list | tuple):
            message += " Only certify takes several."
        raise InputError(message)
    if risk.own and risk.name.lower() in RISKS:
        raise InputError(f"A built-in risk is named {risk.name!r}. Give yours another name.")
    return risk
