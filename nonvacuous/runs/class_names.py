"""A run's text for someone who knows its classes by their labels, and not by their numbers."""

import re

from nonvacuous.runs.schema import Schema


def with_labels(text: object, encoding: Schema | None) -> str:
    """Replace "class 1" by "class 'yes'" in what a certificate or a verification prints."""
    classes = encoding.classes if encoding else ()

    def named(match: re.Match[str]) -> str:
        if int(match[2]) >= len(classes):
            return match[0]
        words = f"{match[1]} {classes[int(match[2])]!r}"
        # In a table, the next column stays where it was.
        return f"{words} ".ljust(len(match[0])) if len(match[3]) > 1 else words + match[3]

    # A warning quotes the user's names, and has no class numbers.
    lines = str(text).splitlines()
    return "\n".join(
        line if line.startswith("Warning:") else re.sub(r"\b([Cc]lass) (\d{1,9})\b( *)", named, line)
        for line in lines
    )
