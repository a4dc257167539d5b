"""The program `nonvacuous`: its commands, and how their errors become messages and exit statuses."""

import atexit
import contextlib
import gc
import io
import os
import sys
import traceback
from typing import Annotated, Any, NoReturn

import typer
from typer import Option
from typer.core import TyperCommand, TyperGroup

import nonvacuous as nv
from nonvacuous.cli.cache import keep_compiled_programs
from nonvacuous.cli.certify import certify
from nonvacuous.cli.output import BAD_INPUT, Verdict, complain, remark, say, write
from nonvacuous.cli.predict import predict
from nonvacuous.cli.report import report
from nonvacuous.cli.reproduce import reproduce
from nonvacuous.cli.verify import verify
from nonvacuous.core.errors import NonvacuousError, is_out_of_memory


class _PlainSwitches:
    """Help in which an option that takes no value, `--help` included, is not offered a `<bool>`."""

    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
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


for command in (reproduce, certify, predict, verify, report):
    app.command(cls=_Command)(command)


def main() -> None:
    """Run the command line, and end the process with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A finished run must not fail over a character that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Arrow's own allocator takes a fifth more for a table's text. Arrow reads this on import.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Importing and tracing make millions of objects and little garbage. Searching them for cycles as often as
    # Python does by default, and again as it ends, would take much of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="nonvacuous")
    except Verdict as verdict:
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
    """Flush the streams now, since a failure to do so as Python ends would change the status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(NonvacuousError):
            write("", stream)
    sys.exit(status)
