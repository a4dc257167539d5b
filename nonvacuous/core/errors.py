"""What the library raises, and the checks on arguments that many parts share."""

import numbers
import re
from collections.abc import Collection, Sequence
from typing import Any

# The names of a user's inequalities, risks and kinds are stored and printed, so they hold no control codes.
NAME = r"^(?! )[\w .-]{1,60}(?<! )\Z"


class NonvacuousError(Exception):
    """A fault whose message names its cause."""


class InputError(NonvacuousError, ValueError):
    """An argument, a model or a file from which no true certificate can be made."""


class DamagedRunError(InputError):
    """A run folder that is not as it was written."""


class DivergenceError(NonvacuousError, ArithmeticError):
    """Training produced numbers that are not finite."""


def check_probability(name: str, value: float) -> None:
    """Refuse anything but a number strictly between 0 and 1."""
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise InputError(f"{name} must lie strictly between 0 and 1, not {value!r}.")


def check_count(name: str, value: int, minimum: int = 1, maximum: int = 2**53) -> None:
    """Refuse anything but a whole number in this range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if value > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, not {value:,}.")


def checked_amount(name: str, value: Any) -> float:
    """Convert a positive amount to a float. Within its limits, it and its square are normal in float32."""
    number = value.item() if getattr(value, "shape", None) == () else value
    is_real = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_real and 1e-15 <= float(number) <= 1e15):
        raise InputError(f"{name} must be a positive number, from 1e-15 to 1e15, not {value!r}.")
    return float(number)


def check_flag(name: str, value: object) -> None:
    """Refuse anything but a boolean. Text such as "no" is true in Python."""
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse anything but one of these names."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")


def is_plain_name(name: object) -> bool:
    """Whether it is short, and holds only letters, digits, inner spaces, dots and dashes."""
    return isinstance(name, str) and re.match(NAME, name) is not None


def name_characters(text: str) -> str:
    """The text without the characters that a plain name cannot hold."""
    return re.sub(r"[^\w .-]", "", text)


def abridged(names: Sequence[str], max_shown: int) -> str:
    """Join the first names with commas, and count the rest."""
    shown = ", ".join(names[:max_shown])
    hidden = len(names) - max_shown
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def printable(text: str) -> str:
    """Escape line breaks and a terminal's control codes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python or XLA failed to allocate."""
    if isinstance(error, RuntimeError):
        return bool(re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)))
    return isinstance(error, MemoryError)


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to quote inside one of ours.

    A lack of memory is raised as it is. It must not pass for bad input, or for a damaged run.
    """
    if is_out_of_memory(error):
        raise error
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
