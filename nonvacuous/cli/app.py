"""The commands, and what they have in common."""

import contextlib
import io
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option
from typer.core import TyperCommand, TyperGroup

import nonvacuous as nv
from nonvacuous.cli.cache import keep_compiled_programs
from nonvacuous.cli.certify import certify
from nonvacuous.cli.common import BAD_INPUT, complain, remark, say, write
from nonvacuous.cli.predict import predict
from nonvacuous.cli.report import report
from nonvacuous.cli.reproduce import reproduce
from nonvacuous.core.errors import NonvacuousError, is_out_of_memory
from nonvacuous.progress import display

_STATUS = {"verified": 0, "failed": 1, "partial": 3}


@dataclass
class _Verdict(Exception):
    """Ends `verify` with this exit status. Nothing else may end with 1."""

    status: int


class _PlainSwitches:
    """Help in which an option that takes no value, `--help` included, is not offered a `<bool>`."""

    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for each in parameters:
            if getattr(each, "is_flag", False):
                each.metavar = ""
        return parameters


class _Command(_PlainSwitches, TyperCommand):
    pass


class _Group(_PlainSwitches, TyperGroup):
    pass


app = typer.Typer(cls=_Group, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _version(asked: bool) -> None:
    if asked:
        say(f"nonvacuous {nv.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Prove how well a neural network generalises, with a PAC-Bayes certificate.

    Exit status: 0 done, 1 verification failed, 2 bad input or no resources, 3 verified only in part.
    """
    keep_compiled_programs()


def verify(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder, which holds certificate.json.")],
    data: Annotated[
        Path | None,
        Option(
            "--data",
            "--data-dir",
            metavar="DATA",
            help="What was given to certify, an NPZ file, or a folder with MNIST, Fashion-MNIST or CIFAR-10.",
        ),
    ] = None,
    unlabelled: Annotated[
        Path | None,
        Option(metavar="FILE", help="For a run by disagreement, an NPZ or NPY file of its inputs."),
    ] = None,
) -> None:
    """Recompute a run's hashes, KL, error and bound from its stored arrays."""
    with display(f"Verifying {folder}") as progress:
        verification = nv.verify(folder, data=data, unlabelled=unlabelled, progress=progress)
    from nonvacuous.runs.class_names import with_labels
    from nonvacuous.runs.record import stored_encoding

    say(with_labels(verification, stored_encoding(folder) if verification else None))
    raise _Verdict(_STATUS[verification.status])


for command in (reproduce, certify, predict, verify, report):
    app.command(cls=_Command)(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A finished run must not fail over a character that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Arrow's own allocator takes a fifth more for a table's text. Arrow reads this on import.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    try:
        app(prog_name="nonvacuous")
    except _Verdict as verdict:
        _leave(verdict.status)
    except SystemExit as ended:
        # Typer and Rich end with 1 when a pipe closes, but here that status means a failed verification.
        _leave(BAD_INPUT if ended.code == 1 else ended.code)
    except Exception as error:
        if is_out_of_memory(error):
            complain("There is too little memory. Try fewer rows or columns, or a smaller --hidden.")
        elif isinstance(error, NonvacuousError | OSError):
            complain(error)
        else:
            remark(traceback.format_exc())
    _leave(BAD_INPUT)


def _leave(status: str | int | None) -> NoReturn:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(NonvacuousError):
            write("", stream)
    sys.exit(status)
