"""Refusing figures that no certificate could have. `Certificate` applies this once, when it is made."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, cast

import msgspec
import numpy as np

from nonvacuous.bounds.inequality import MIN_EXAMPLES, Constants, Inequality, Setting
from nonvacuous.bounds.rounding import BOUND_DECIMALS, UP
from nonvacuous.core.errors import InputError, check_choice, check_count
from nonvacuous.families.search_space import MAX_CANDIDATES

if TYPE_CHECKING:
    from nonvacuous.proof.certificate import Certificate


def validated(values: object, schema: Any, name: str) -> Any:
    """Convert JSON values to a typed object, or say which of them is impossible."""
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        raise InputError(f"Impossible {name}: {error}.") from error


def check_possible(stated: Certificate) -> None:
    """Refuse a certificate whose fields, each of the right type, contradict one another or its parts."""
    kind, inequality, risk, _ = stated.parts
    validated(stated.details, kind.details, "details")
    _check_parts(stated)
    _check_example(stated)
    check_count("candidates", stated.candidates, maximum=MAX_CANDIDATES)
    if risk.rescaled(stated.bound) < 10**-BOUND_DECIMALS * (1 - 1e-6):
        raise InputError(f"No certificate has the bound {stated.bound}.")
    # One class may have too few examples, and is then bounded by the maximum.
    n = stated.n if risk.trained == risk else MIN_EXAMPLES
    Setting(n, stated.delta, stated.constants).check()
    check_constants(stated.constants, inequality)
    _check_totals(stated)
    _check_means(stated)
    _check_classes(stated)
    # A user's check that yields or returns its verdict would otherwise be dropped.
    if cast(Any, kind).check_figures(stated) is not None:
        raise InputError(f"The check_figures of {kind.name!r} must raise an error, not return or yield.")
    _check_hashes(stated)


def check_constants(constants: Constants, inequality: Inequality) -> None:
    """Refuse Dziugaite and Roy's constants for an inequality that does not have them."""
    if constants not in inequality.constants:
        raise InputError(
            f"The constants {constants!r} belong to the inequality 'kl', not to {inequality.name!r}."
        )


def _check_parts(stated: Certificate) -> None:
    kind, inequality, risk, unit = stated.parts
    check_choice("kind", stated.kind, [kind.name])
    check_choice("inequality", stated.inequality, [inequality.name])
    check_choice("unit", stated.unit, [unit])
    if stated.beta != inequality.fixed_beta:
        raise InputError(f"A certificate's beta must be its inequality's, not {stated.beta}.")
    if stated.risk != risk.describe():
        raise InputError("A certificate's risk is not described as it must be.")


def _check_example(stated: Certificate) -> None:
    if stated.example.keys() not in ({"shape", "dtype"}, {"leaves"}):
        raise InputError("A certificate's example is not described as it must be.")
    for array in stated.example.get("leaves", {"": stated.example}).values():
        check_choice("example dtype", array["dtype"], [*np.sctypeDict, "bfloat16"])


def _check_totals(stated: Certificate) -> None:
    """Each total loss lies in the risk's range, and a count of mistakes is a whole number."""
    risk = stated.parts.risk
    counts_mistakes = risk.zero_one and not risk.by_class and stated.unit == "example"
    for name, total, terms in (
        ("errors", stated.errors, stated.trials),
        ("empirical_error", None if counts_mistakes else stated.empirical_error, 1),
        ("guessing_errors", stated.guessing_errors, stated.n),
        ("holdout_errors", stated.holdout_errors, stated.n),
    ):
        if total is None:
            continue
        rounding = terms * max(-risk.minimum, risk.maximum) * (UP - 1)
        if counts_mistakes:
            check_count(name, cast(int, total), 0, terms)
        elif total > terms * risk.maximum + rounding:
            raise InputError(f"{name} must be at most {terms * risk.maximum:,}, not {total:,}.")
        elif total < terms * risk.minimum - (rounding if risk.minimum else 0):
            raise InputError(f"{name} must be at least {terms * risk.minimum:,}, not {total:,}.")
    if stated.empirical_error < risk.minimum and counts_mistakes:
        raise InputError(f"empirical_error must be at least 0, not {stated.empirical_error}.")
    if (stated.reference_loss is None) != (risk.alone == risk):
        raise InputError("A certificate has a reference's loss if, and only if, its risk is an excess.")


def _check_means(stated: Certificate) -> None:
    """There is a mean for each of the inequality's functions, and Bernstein's record follows from them."""
    _, inequality, risk, _ = stated.parts
    if len(stated.means) != len(inequality.functions) or (stated.means and risk.by_class):
        raise InputError("A certificate needs one mean for each of its inequality's functions.")
    if stated.means and stated.bound < stated.empirical_error:
        raise InputError(f"The inequality {inequality.name!r} gives {stated.bound}, below the measured loss.")
    ours = stated.parts.bernstein(stated.means, stated.nats, stated.setting) or {}
    theirs: Any = stated.bernstein or {}
    rounding = 1e-12 * max(-risk.minimum, risk.maximum)
    if ours.keys() != theirs.keys() or not all(
        math.isclose(ours[name], theirs[name], rel_tol=1e-12, abs_tol=0 if name == "u" else rounding)
        for name in ours
    ):
        raise InputError("A certificate's record of Bernstein's inequality is not what its figures give.")
    if ours and theirs["sample_mean"] < stated.empirical_error:
        raise InputError("The mean of Bernstein's g cannot be below the mean loss.")


def _check_classes(stated: Certificate) -> None:
    labels = [each["label"] for each in stated.classes]
    expected = list(range(max(2, len(labels)))) if stated.parts.risk.by_class else sorted(set(labels))
    possible = all(
        0 <= each["errors"] <= each["trials"]
        and 0 <= (each["holdout_errors"] or 0) <= each["n"] <= each["trials"]
        for each in stated.classes
    )
    if labels != expected or not possible:
        raise InputError("A certificate's classes must be listed in order, each with possible counts.")


def _check_hashes(stated: Certificate) -> None:
    kind = stated.parts.kind
    needed = {"data", "prior"}
    if kind.has_posterior:
        needed.add("posterior")
    if kind.stored_as != "posterior":
        needed.add("network")
    if stated.hashes.keys() != needed:
        raise InputError("A certificate needs the hashes of its data and of its arrays, and no others.")
