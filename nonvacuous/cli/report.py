"""`nonvacuous report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nonvacuous.cli import common
from nonvacuous.core.files import write_whole


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="Any run folder, with or without its arrays.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The HTML file to write.", show_default="DIR/report.html")
    ] = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Write a run's guarantee, warnings and figures as one self-contained page, for a reviewer."""
    out = folder / "report.html" if out is None else out
    common.check_output(out, overwrite, [*common.run_files(folder), *common.run_files(folder / "surrogate")])

    from nonvacuous.report import report_page

    write_whole(out.parent, {out.name: report_page(folder).encode()})
    common.say(f"The report is in {out}")
