"""Figures. Importing this module needs matplotlib, which is the extra "plot"."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nonvacuous.bounds.inequality import KL
from nonvacuous.core.errors import InputError
from nonvacuous.core.files import write_whole
from nonvacuous.proof.certificate import Certificate
from nonvacuous.run import Run, Summary
from nonvacuous.runs.files import PLOT, check_free

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, FormatStrFormatter, LogLocator, NullFormatter
except ImportError as error:
    raise InputError("Figures need matplotlib. Install it with: pip install 'nonvacuous[plot]'") from error

_PANELS = ("Bound", "Error on the examples", "KL in nats")


def training_figure(runs: Mapping[str, Run | Summary], title: str) -> Figure:
    """Draw the bound, the error and KL during training as lines, and the certified figures as dots.

    Args:
        runs: From `load` or `load_summary`, by the names to show.
        title: The figure's.

    Returns:
        A Matplotlib figure.

    >>> len(training_figure({"mine": nv.load("my-run")}, "My run").axes)
    3
    """
    for name, run in runs.items():
        if run.certificate.void:
            raise InputError(f"{name} has no bound to draw. {run.certificate.guarantee}")
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    for number, (name, run) in enumerate(runs.items()):
        certificate, epochs = run.certificate, [row for row in run.history if "kl" in row]
        steps, estimates = [row["step"] for row in epochs], [_estimates(certificate, row) for row in epochs]
        certified = (certificate.bound, certificate.empirical_error, certificate.kl)
        for position, axes in enumerate(panels):
            axes.plot(steps, [each[position] for each in estimates], f"C{number}", linewidth=1, label=name)
            axes.plot(max(steps, default=0), certified[position], f"C{number}o")
    for axes, name in zip(panels, _PANELS, strict=True):
        axes.set(title=name, xlabel="Step")
        if axes.dataLim.y0 > 0:
            axes.set_yscale("log")
            wide = axes.dataLim.y1 > 300 * axes.dataLim.y0
            axes.yaxis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 1.5, 2, 3, 5, 7)))
        axes.yaxis.set_major_formatter(EngFormatter(sep="") if "KL" in name else FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    if len(runs) > 1:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    title += ". Lines are training's estimates; only the dots are certified."
    figure.suptitle(title, parse_math=False)
    return figure


def save_training_figure(run: Run, title: str, folder: Path) -> Path:
    """Draw a saved run's training in its folder."""
    check_figure_free(folder)
    write_whole(folder, {PLOT: as_png(training_figure({title: run}, title))})
    return folder / PLOT


def check_figure_free(folder: Path) -> None:
    """Refuse a folder in which the figure would replace a file that is not its run's own."""
    check_free(folder, [PLOT], overwrite=True)


def as_png(figure: Figure) -> bytes:
    """Render a figure, without the signature in which Matplotlib would name its version and address.

    Args:
        figure: A Matplotlib figure.

    Returns:
        The bytes of a PNG file.

    >>> as_png(Figure())[1:4]
    b'PNG'
    """
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110, metadata={"Software": None})
    return image.getvalue()


def _estimates(certificate: Certificate, row: Mapping[str, Any]) -> tuple[float, float, float]:
    """An epoch's bound, error and KL. The bound is kl⁻¹, whatever the objective was."""
    error, kl = min(row["error"], 1), max(row["kl"], 0)
    return KL.bound(error, kl + certificate.selection_cost, certificate.setting), error, kl
