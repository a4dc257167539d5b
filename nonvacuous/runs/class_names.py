"""A run's text for someone who knows its classes by their labels, and not by their numbers."""

import re

from nonvacuous.runs.schema import Schema

_CLASS = re.compile(r"\b(?P<word>[Cc]lass) (?P<number>\d{1,9})\b(?P<gap> *)")


def with_labels(text: object, encoding: Schema | None) -> str:
    """Replace "class 1" by "class 'yes'" in what a certificate or a verification prints."""
    classes = () if encoding is None else encoding.classes

    def named(match: re.Match[str]) -> str:
        number = int(match["number"])
        if number >= len(classes):
            return match[0]
        words = f"{match['word']} {classes[number]!r}"
        if len(match["gap"]) > 1:
            # In a table, the next column stays where it was.
            return f"{words} ".ljust(len(match[0]))
        return words + match["gap"]

    # A warning quotes the user's names, and has no class numbers.
    lines = str(text).splitlines()
    return "\n".join(line if line.startswith("Warning:") else _CLASS.sub(named, line) for line in lines)
