"""The check that stands before every certificate and every learnt prior: are the examples independent?"""

from nonvacuous.checks.dependence import Sign, refuse_dependence, signs_of_dependence
from nonvacuous.core.errors import InputError
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.groups import Groups
from nonvacuous.risks.risk import Risk


def signs_for(examples: Examples, groups: Groups, risk: Risk) -> tuple[Sign, ...]:
    """The signs of dependence that bear on a bound on this risk."""
    return signs_of_dependence(examples, groups, classifies=risk.classifies, by_class=risk.trained.by_class)


def checked_independence(
    examples: Examples, groups: Groups, risk: Risk, independent: bool
) -> tuple[Sign, ...]:
    """Refuse dependent rows, unless they are declared `independent`. Returns the overruled signs."""
    check_word(independent)
    signs = signs_for(examples, groups, risk)
    if not independent:
        refuse_dependence(signs)
    return signs


def check_independence(examples: Examples, groups: Groups, risk: Risk, independent: bool) -> None:
    """Refuse likewise before training, where the signs that the user overrules are of no use."""
    check_word(independent)
    if not independent:
        refuse_dependence(signs_for(examples, groups, risk))


def check_word(independent: object) -> None:
    """Text such as "no" is true in Python, and must not pass for the user's word."""
    if not isinstance(independent, bool):
        raise InputError(f"independent must be True or False, not {independent!r}.")
