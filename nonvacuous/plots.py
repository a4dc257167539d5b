"""Figures. Importing this module needs matplotlib, which is the extra "plot"."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nonvacuous.bounds.inequality import KL
from nonvacuous.core.errors import InputError
from nonvacuous.core.files import write_whole
from nonvacuous.proof.certificate import Certificate
from nonvacuous.run import Run, Summary
from nonvacuous.runs.files import PLOT, check_free

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, FormatStrFormatter, Formatter, LogLocator, NullFormatter
except ImportError as error:
    raise InputError("Figures need matplotlib. Install it with: pip install 'nonvacuous[plot]'") from error


class _Figures(NamedTuple):
    """What is drawn of one epoch, or of the certificate. Each has a panel."""

    bound: float
    error: float
    kl: float


def training_figure(runs: Mapping[str, Run | Summary], title: str) -> Figure:
    """Draw the bound, the error and KL during training as lines, and the certified figures as dots.

    Args:
        runs: From `load` or `load_summary`, by the names to show.
        title: The figure's.

    Returns:
        A Matplotlib figure.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> from nonvacuous.plots import training_figure
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data = (x, x[:, 0] > x[:, 1])
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, history = nv.fit(model, prior, data, key=key, steps=300)
    >>> run = nv.Run(nv.certify(model, prior, posterior, data, key=key), posterior, history)
    >>> [axes.get_title() for axes in training_figure({"mine": run}, "My run").axes]
    ['Bound', 'Error on the examples', 'KL in nats']
    """
    for name, run in runs.items():
        if run.certificate.void:
            raise InputError(f"{name} has no bound to draw. {run.certificate.guarantee}")
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    panels = figure.subplots(1, len(_Figures._fields))
    for number, (name, run) in enumerate(runs.items()):
        _draw_run(panels, run, name, colour=f"C{number}")

    bound_panel, error_panel, kl_panel = panels
    _format_panel(bound_panel, "Bound", FormatStrFormatter("%g"))
    _format_panel(error_panel, "Error on the examples", FormatStrFormatter("%g"))
    _format_panel(kl_panel, "KL in nats", EngFormatter(sep=""))
    if len(runs) > 1:
        figure.legend(*bound_panel.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(
        f"{title}. Lines are training's estimates; only the dots are certified.", parse_math=False
    )
    return figure


def _draw_run(panels: Sequence[Axes], run: Run | Summary, name: str, colour: str) -> None:
    certificate = run.certificate
    epochs = [epoch for epoch in run.history if "kl" in epoch]
    steps = [epoch["step"] for epoch in epochs]
    estimates = [_estimated(certificate, epoch) for epoch in epochs]
    certified = _Figures(certificate.bound, certificate.empirical_error, certificate.kl)
    for index, axes in enumerate(panels):
        axes.plot(steps, [figures[index] for figures in estimates], colour, linewidth=1, label=name)
        axes.plot(max(steps, default=0), certified[index], f"{colour}o")


def _estimated(certificate: Certificate, epoch: Mapping[str, Any]) -> _Figures:
    """An epoch's figures. The bound is kl⁻¹, whatever the objective was."""
    error = min(epoch["error"], 1)
    kl = max(epoch["kl"], 0)
    bound = KL.bound(error, kl + certificate.selection_cost, certificate.setting)
    return _Figures(bound, error, kl)


def _format_panel(axes: Axes, title: str, formatter: Formatter) -> None:
    axes.set(title=title, xlabel="Step")
    lowest, highest = axes.dataLim.intervaly
    if lowest > 0:
        axes.set_yscale("log")
        ticks_in_a_decade = (1,) if highest > 300 * lowest else (1, 1.5, 2, 3, 5, 7)
        axes.yaxis.set_major_locator(LogLocator(subs=ticks_in_a_decade))
    axes.yaxis.set_major_formatter(formatter)
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)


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

    >>> from matplotlib.figure import Figure
    >>> from nonvacuous.plots import as_png
    >>> as_png(Figure())[1:4]
    b'PNG'
    """
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110, metadata={"Software": None})
    return image.getvalue()
