"""`nonvacuous report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nonvacuous.cli import arguments
from nonvacuous.cli.output import say
from nonvacuous.core.files import write_whole


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="Any run folder, with or without its arrays.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The HTML file to write.", show_default="DIR/report.html")
    ] = None,
    overwrite: arguments.Overwrite = False,
) -> None:
    """Write a run's guarantee, warnings and figures as one self-contained page, for a reviewer."""
    out = folder / "report.html" if out is None else out
    inputs = [*arguments.run_files(folder), *arguments.run_files(folder / "surrogate")]
    arguments.check_output(out, overwrite, inputs)

    from nonvacuous.report import report_page

    write_whole(out.parent, {out.name: report_page(folder).encode()})
    say(f"The report is in {out}")
