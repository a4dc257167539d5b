"""Signs that the examples are not independent. One of them stops a run."""

from collections.abc import Sequence
from typing import NamedTuple

from nonvacuous.core.errors import InputError
from nonvacuous.core.examples import Examples
from nonvacuous.core.repeats import repeat_warnings
from nonvacuous.core.units import Groups


class Sign(NamedTuple):
    """Evidence against independence.

    Attributes:
        seen: What was seen, in plain words. A run may store it, so it quotes no cell.
        column: The column that names each row's group, if one is known.
    """

    seen: str
    column: str | None = None


def signs_of_dependence(
    examples: Examples, groups: Groups, *, classifies: bool, by_class: bool
) -> tuple[Sign, ...]:
    """Look for rows, or groups, that are not independent."""
    sentences = repeat_warnings(examples.x, groups, examples.y if by_class else None)
    return tuple(Sign(each.partition(" If they")[0]) for each in sentences)


def refuse_dependence(signs: Sequence[Sign]) -> None:
    """Stop the run if there is any sign, and say how to go on."""
    if signs:
        column = next((sign.column for sign in signs if sign.column), "NAME")
        raise InputError(
            f"The rows do not seem to be independent, so a bound on them would be void. "
            f"{' '.join(sign.seen for sign in signs)} Name each row's source with --group {column} "
            "(in Python, groups=). If they are independent, give --independent (independent=True)."
        )
