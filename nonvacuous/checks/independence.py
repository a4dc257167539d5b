"""The check that stands before every certificate and every learnt prior: are the examples independent?"""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nonvacuous.checks.near_copies import near_copy_share
from nonvacuous.checks.neighbours import Errors, Indices, Labels, errors_along
from nonvacuous.checks.repeats import copy_count, first_of_each, running_hashes
from nonvacuous.checks.serials import telling_serial
from nonvacuous.core.errors import InputError, check_flag
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.groups import Groups
from nonvacuous.risks.risk import Risk


class Sign(NamedTuple):
    """Evidence against independence.

    Attributes:
        seen: What was seen, in plain words. A run may store it, so it quotes no cell.
        column: The column that names each row's group, if one is known.
        is_copies: Whether exact copies were seen. They agree in every column, so they point to none.
        advice: What to do, where naming groups would not help.
    """

    seen: str
    column: str | None = None
    is_copies: bool = False
    advice: str | None = None


def check_independence(examples: Examples, groups: Groups, risk: Risk, independent: bool) -> tuple[Sign, ...]:
    """Refuse rows that are seen to be dependent, unless the user declares them `independent`.

    Returns the signs that this declaration overrules, which the certificate prints.
    """
    check_flag("independent", independent)
    signs = signs_of_dependence(examples, groups, risk)
    if not independent:
        refuse_dependence(signs)
    return signs


def signs_of_dependence(examples: Examples, groups: Groups, risk: Risk) -> tuple[Sign, ...]:
    """Look for copies, near copies, a telling order and serial numbers, among the rows or their groups."""
    labels = Labels.of(examples.y, classifies=risk.classifies, by_class=risk.trained.by_class)
    running = running_hashes(examples.x)
    total = len(examples.y)
    copies = copy_count(examples.x, labels, groups, running)
    if copies:
        where = "" if groups is None else " in another group"
        seen = (
            f"{copies:,} of the {total:,} rows repeat the features of an earlier row{where}, far more than "
            "chance explains, as after oversampling."
        )
        return (Sign(seen, is_copies=True),)

    rows = representatives(groups, total)
    units = "rows" if groups is None else "groups"
    distinct_rows = first_of_each(running[:, -1], rows)
    share = near_copy_share(examples.x, labels, distinct_rows)
    if share:
        seen = (
            f"About {share:.0%} of the {units} have near copies, far nearer than chance explains, as after "
            "augmentation or when one subject gives several."
        )
        return (Sign(seen),)

    errors = errors_along(examples.x, labels, rows)
    if errors.show_dependence():
        seen = f"Neighbouring {units} are related, as in a time series or when one subject gives several"
        return (Sign(f"{seen}: {consequence(errors)}"),)

    place = telling_serial(examples.x, labels, rows)
    if place is not None:
        return (serial_sign(f"Feature {place} (counting from 0)", units, "Leave that feature out."),)
    return ()


def serial_sign(feature: str, units: str, advice: str) -> Sign:
    """Say that a feature is a serial number that tells the label."""
    seen = (
        f"{feature} numbers the {units}: its values are too evenly spaced for independent draws. It tells "
        "the label, as when a file was sorted before it was numbered."
    )
    return Sign(seen, advice=advice)


def representatives(groups: Groups, total: int) -> Indices:
    """The rows that must be independent. A group's rows may be alike, so its first stands for it."""
    rows = np.arange(total)
    return rows if groups is None else first_of_each(groups, rows)


def consequence(errors: Errors) -> str:
    """Say what hiding a row's relatives does."""
    return (
        f"guessing a row's label from the most similar row goes wrong {errors.without_strangers:.0%} of the "
        f"time, but {errors.without_relatives:.0%} without these relatives."
    )


def refuse_dependence(signs: Sequence[Sign]) -> None:
    """Stop the run if there is any sign, and say how to go on."""
    if not signs:
        return
    column = next((sign.column for sign in signs if sign.column), None)
    if column:
        advice = f"Give --group {shlex.quote(column)} (in Python, that column as groups=)."
    elif signs[0].advice:
        advice = signs[0].advice
    else:
        advice = (
            "Certify the data as it was collected, and give --group NAME (in Python, groups=) a column that "
            "names each row's subject or independent block."
        )
    raise InputError(
        "The rows do not seem to be independent, so a bound on them would be void. "
        f"{' '.join(sign.seen for sign in signs)} {advice} "
        "If you know that they are independent, give --independent (independent=True)."
    )
