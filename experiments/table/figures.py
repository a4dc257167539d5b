"""What each bound is made of, and how it came down in training."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.table.formats import Entry, by_recipe
from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.plots import as_png, training_figure

_PARTS = {"Error on the examples": "#1f4e79", "Monte Carlo slack": "#e69f00", "Complexity": "#9dc3e6"}


def as_images(entries: Sequence[Entry]) -> dict[str, bytes]:
    images = {}
    for recipe, group in by_recipe(entries).items():
        runs = {entry.column.name: entry.summary for entry in group}
        images[f"bounds-{recipe}.png"] = as_png(bounds_figure(group, f"Recipe {recipe}"))
        images[f"training-{recipe}.png"] = as_png(training_figure(runs, f"Recipe {recipe}"))
    return images


def bounds_figure(group: Sequence[Entry], title: str) -> Figure:
    """Random labels get axes of their own, or they would flatten the rest."""
    true_labels = [entry for entry in group if not entry.column.random_labels]
    random_labels = [entry for entry in group if entry.column.random_labels]
    panels = [panel for panel in (true_labels, random_labels) if panel]
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    widths = [len(panel) + 0.4 for panel in panels]
    (row,) = figure.subplots(1, len(panels), squeeze=False, width_ratios=widths)
    for axes, panel in zip(row, panels, strict=True):
        _bars(axes, panel)
    row[0].set_ylabel("Error of the stochastic network")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(f"{title}: what each certified bound is made of")
    return figure


def _bars(axes: Axes, panel: Sequence[Entry]) -> None:
    names = [entry.column.name for entry in panel]
    certificates = [entry.summary.certificate for entry in panel]
    levels = np.array([(0, c.empirical_error, c.empirical_error_bound, c.bound) for c in certificates]).T
    for (part, colour), low, high in zip(_PARTS.items(), levels, levels[1:], strict=False):
        bars = axes.bar(names, high - low, 0.6, bottom=low, color=colour, label=part)
    axes.bar_label(bars, [str(rounded_up(each.bound, 4)) for each in certificates], padding=4)
    published = [entry.column.published.bound for entry in panel]
    axes.scatter(names, published, 700, "black", marker="_", label="Published bound", zorder=3)
    tested = [entry.figures.snn_test_error for entry in panel]
    axes.scatter(names, tested, 40, "white", edgecolors="#c00000", label="SNN test error", zorder=3)
    axes.set(xlim=(-0.6, len(panel) - 0.4), ylim=(0, 1.08 * max(*published, *levels[-1])))
    axes.spines[["top", "right"]].set_visible(False)
