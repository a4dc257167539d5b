"""The arguments and options that several commands take, and their checks."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from nonvacuous.core.errors import InputError, check_count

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
SingleDraw = Annotated[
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
TRIALS = "The minimum number of Monte Carlo trials."
STEPS = "Steps of PAC-Bayes training."


def draws_wanted(single_draw: bool, draws: int | None) -> int | None:
    """How many networks to draw, or None if the stochastic network is to be certified."""
    if not single_draw:
        if draws is not None:
            raise InputError("--draws needs --single-draw.")
        return None
    from nonvacuous.deterministic.drawn import DEFAULT_DRAWS

    draws = DEFAULT_DRAWS if draws is None else draws
    check_count("--draws", draws)
    return draws


def decimal_mark(text: str | None) -> Literal[".", ","] | None:
    match text:
        case None | "." | ",":
            return text
    raise InputError(f"--decimal must be . or , and not {text!r}.")


def delimiter_mark(text: str | None) -> str | None:
    mark = "\t" if text in ("tab", "\\t") else text
    if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
        raise InputError(f"--delimiter must be one character, or tab, and not {text!r}.")
    return mark


def given(**options: object) -> dict[str, Any]:
    """The options that the user gave, to be put in place of their defaults."""
    return {name: value for name, value in options.items() if value is not None}


def run_files(folder: Path) -> list[Path]:
    """The files that a command may read from a run folder."""
    named = [folder / name for name in ("certificate.json", "history.json", "network.bin")]
    return [*named, *folder.glob("*.safetensors")]


def check_output(out: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Refuse to replace a file unasked, or ever to replace one that is being read."""
    if out.exists() and any(each.exists() and out.samefile(each) for each in inputs):
        raise InputError(f"{out} is an input of this command, and is never replaced. Choose another file.")
    if os.path.lexists(out) and not (overwrite and out.is_file()):
        raise InputError(f"{out} is already there. Choose another file, or replace it with --overwrite.")
