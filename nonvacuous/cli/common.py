"""What the commands share: their arguments, and how they print results and errors."""

import contextlib
import functools
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from nonvacuous.core.errors import InputError, check_count, printable

_reading = functools.partial(Option, rich_help_panel="Reading the data")

Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A CSV, TSV, Excel, Parquet, ARFF or NPZ file, a folder of IDX files, mnist, or fashion-mnist.",
    ),
]
Seed = Annotated[
    int, Option(help="Gives all randomness. Fix it beforehand: the best of many is no certificate.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already there.")]
Plot = Annotated[bool, Option("--plot", help="Draw the training, as training.png in the run's folder.")]
OneDraw = Annotated[
    bool, Option("--single-draw", help="Certify one ordinary network, drawn from the stochastic one.")
]
Draws = Annotated[
    int | None,
    Option(metavar="K", help="With --single-draw, keep the best of K. That is charged.", show_default="10"),
]
Header = Annotated[
    bool | None, _reading(help="Whether the first row names the columns.", show_default="detected")
]
Skip = Annotated[int | None, _reading(metavar="N", help="Lines above the table.", show_default="recognised")]
Decimal = Annotated[
    str | None, _reading(metavar="MARK", help="The decimal mark: . or ,", show_default="detected")
]
Charset = Annotated[
    str | None,
    _reading("--encoding", metavar="NAME", help="Such as shift_jis.", show_default="detected"),
]
Delimiter = Annotated[
    str | None, _reading(metavar="MARK", help="One character, or tab.", show_default="detected")
]
Sheet = Annotated[
    str | None, _reading(metavar="NAME", help="A workbook's sheet.", show_default="the first visible")
]
HeaderRows = Annotated[
    int | None, _reading(metavar="N", help="The rows that the header takes.", show_default="1")
]
SkipLast = Annotated[
    int | None, _reading(metavar="N", help="Rows of totals or notes at the end.", show_default="0")
]
DayFirst = Annotated[
    bool | None,
    _reading("--day-first/--month-first", help="How to read 01/02/2026.", show_default="detected"),
]
FirstYear = Annotated[
    int | None,
    _reading(metavar="YEAR", help="The earliest year that two digits can mean.", show_default="1969"),
]
Missing = Annotated[
    list[str] | None,
    _reading(
        metavar="[NAME=]CELL", help="A cell that stands for no number, such as -999; or none. Repeatable."
    ),
]
MissingLabels = Annotated[
    str | None,
    _reading(
        metavar="WHAT", help="drop rows without a label, or keep NA as a class.", show_default="refused"
    ),
]
DataDir = Annotated[Path | None, _reading(metavar="DIR", help="Your own copy of a named data set.")]
Ignore = Annotated[list[str] | None, _reading(metavar="NAME", help="A column to leave out. Repeatable.")]
Text = Annotated[list[str] | None, _reading(metavar="NAME", help="A column of categories. Repeatable.")]
ExactLabels = Annotated[bool, _reading("--exact-labels", help="Keep labels such as a and A apart.")]

DELTA = "The total probability of a false certificate."
TRIALS = "The least number of Monte Carlo trials."
STEPS = "Steps of PAC-Bayes training."

BAD_INPUT = 2
INTERRUPTED = "Interrupted. The same command goes on from the last checkpoint."


def draws_wanted(single_draw: bool, draws: int | None) -> int | None:
    if not single_draw:
        if draws is not None:
            raise InputError("--draws needs --single-draw.")
        return None
    from nonvacuous.deterministic.drawn import DEFAULT_DRAWS

    draws = DEFAULT_DRAWS if draws is None else draws
    check_count("--draws", draws)
    return draws


def decimal_mark(text: str | None) -> Literal[".", ","] | None:
    if text not in (None, ".", ","):
        raise InputError(f"--decimal must be . or , and not {text!r}.")
    return None if text is None else "." if text == "." else ","


def delimiter_mark(text: str | None) -> str | None:
    mark = "\t" if text in ("tab", "\\t") else text
    if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
        raise InputError(f"--delimiter must be one character, or tab, and not {text!r}.")
    return mark


def say(text: object) -> None:
    """Print a result, without control codes. On a terminal, long lines break between words."""
    lines = list(map(printable, str(text).split("\n")))
    if sys.stdout.isatty():
        wrapper = textwrap.TextWrapper(
            shutil.get_terminal_size().columns, break_long_words=False, break_on_hyphens=False
        )
        for position, line in enumerate(lines):
            wrapper.subsequent_indent = " " * 4 if line.startswith(" ") else ""
            lines[position] = wrapper.fill(line)
    write("\n".join(lines) + "\n", sys.stdout)


def suggest(words: str, *arguments: object) -> None:
    """Print a command on one line, ready to be copied."""
    write(f"{words} {printable(shlex.join(['nonvacuous', *map(str, arguments)]))}\n", sys.stdout)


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


def run_files(folder: Path) -> list[Path]:
    return [
        *folder.glob("*.safetensors"),
        *(folder / name for name in ("certificate.json", "history.json", "network.bin")),
    ]


def check_output(out: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Refuse to replace a file unasked, or ever to replace one that is being read."""
    if out.exists() and any(each.exists() and out.samefile(each) for each in inputs):
        raise InputError(f"{out} is an input of this command, and is never replaced. Choose another file.")
    if os.path.lexists(out) and not (overwrite and out.is_file()):
        raise InputError(f"{out} is already there. Choose another file, or replace it with --overwrite.")


def complain(error: object) -> None:
    remark(f"Error: {error}")


def remark(text: str) -> None:
    write("".join(f"{printable(line)}\n" for line in text.split("\n")), sys.stderr)


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        remark(f"\n{INTERRUPTED}")
        raise


def show_table(cells: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for position, title in enumerate(cells[0]):
        table.add_column(title.replace(" ", "\n", 1), justify="right" if position else "left", no_wrap=True)
    for row in cells[1:]:
        table.add_row(*row, style="bold" if "bound" in row[0] else None)
    # A narrow terminal may wrap the lines, but must never cut a figure short.
    with (console := Console(markup=False, highlight=False, width=10_000)).capture() as captured:
        console.print(table)
    write(captured.get(), sys.stdout)
