"""How the commands print results and messages, and the status that they end with."""

import contextlib
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from nonvacuous.core.errors import InputError, printable

BAD_INPUT = 2
"""The exit status for bad input, or too few resources."""


@dataclass
class Verdict(Exception):
    """Ends `verify` with this exit status. Nothing else may end with 1."""

    status: int


def say(text: object) -> None:
    """Print a result, without control codes. On a terminal, long lines break between words."""
    lines = [printable(line) for line in str(text).split("\n")]
    if sys.stdout.isatty():
        lines = [_wrapped(line) for line in lines]
    write("\n".join(lines) + "\n", sys.stdout)


def _wrapped(line: str) -> str:
    return textwrap.fill(
        line,
        shutil.get_terminal_size().columns,
        subsequent_indent="    " if line.startswith(" ") else "",
        break_long_words=False,
        break_on_hyphens=False,
    )


def suggest(words: str, *arguments: object) -> None:
    """Print a command on one line, ready to be copied."""
    command = shlex.join(["nonvacuous", *map(str, arguments)])
    write(f"{words} {printable(command)}\n", sys.stdout)


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print named rows of figures, with the bound's row in bold."""
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(header[0], no_wrap=True)
    for title in header[1:]:
        table.add_column(title.replace(" ", "\n", 1), justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row, style="bold" if "bound" in row[0] else None)
    # A narrow terminal may wrap the lines, but must never cut a figure short.
    console = Console(markup=False, highlight=False, width=10_000)
    with console.capture() as captured:
        console.print(table)
    write(captured.get(), sys.stdout)


def remark(text: str) -> None:
    """Print a message to standard error, without control codes."""
    write("".join(f"{printable(line)}\n" for line in text.split("\n")), sys.stderr)


def complain(error: object) -> None:
    remark(f"Error: {error}")


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    """Say after a Ctrl-C that the work is not lost."""
    try:
        yield
    except KeyboardInterrupt:
        remark("\nInterrupted. The same command goes on from the last checkpoint.")
        raise


def write(text: str, stream: TextIO) -> None:
    """Write to standard output or standard error, which may be a full disk or a closed pipe."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        # What is left in the buffer would fail again as Python ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # A reader such as `head` has seen enough. That must not change the exit status, which is a verdict.
        if not isinstance(error, BrokenPipeError) and stream is sys.stdout:
            raise InputError(f"Cannot write the output: {error.strerror}.") from error
