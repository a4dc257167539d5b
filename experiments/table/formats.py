"""The paper's table from the runs in a folder, as Markdown, CSV and LaTeX."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

import nonvacuous as nv
from experiments import shared
from nonvacuous.bounds.rounding import confidence_percent, rounded_up
from nonvacuous.recipes import COLUMNS, RECIPES, Column, TableFigures, changed_settings

_ROWS = list(COLUMNS[0].published.as_text())
_PUBLISHED_DELTA = 0.035


class Entry(NamedTuple):
    """One finished run.

    Attributes:
        further_seed: The run only shows the spread over seeds, and stays out of the table.
        changed: Its settings differ from those of today's recipe.
        summary: What `nv.load_summary` gives for it.
    """

    recipe: str
    column: Column
    seed: int
    further_seed: bool
    changed: bool
    figures: TableFigures
    summary: Any
    cost: str

    @property
    def mark(self) -> str:
        return "*" if self.changed else ""


def read_entries(out: Path) -> tuple[list[Entry], bool]:
    """The finished runs, and whether all could be read. One that is damaged is named, and left out."""
    entries = []
    all_read = True
    for recipe, column in itertools.product(RECIPES, COLUMNS):
        first = out / recipe / column.name
        further = sorted(first.glob("seed-*"), key=lambda path: (len(path.name), path))
        for folder in (first, *further):
            try:
                if (folder / "certificate.json").exists():
                    entries.append(_read_entry(folder, recipe, column, further_seed=folder != first))
            except nv.NonvacuousError as error:
                shared.report_error(error)
                all_read = False
    return entries, all_read


def _read_entry(folder: Path, recipe: str, column: Column, further_seed: bool) -> Entry:
    summary = nv.load_summary(folder)
    notes = summary.notes
    cost = shared.cost_of(folder)
    with shared.reading(folder / "certificate.json"):
        if notes["recipe"]["name"] != recipe or notes["column"] != column.name:
            raise ValueError(f"it is not a run of {column.name} under the recipe {recipe}")
        figures = TableFigures.of(summary.certificate, notes)
        changed = bool(changed_settings(notes))
        return Entry(recipe, column, int(notes["seed"]), further_seed, changed, figures, summary, cost)


def by_recipe(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """The runs that belong in the table."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        if not entry.further_seed:
            groups.setdefault(entry.recipe, []).append(entry)
    return groups


def page(entries: Sequence[Entry], ablation: Sequence[str]) -> list[str]:
    paragraphs = ["# The table of Dziugaite and Roy (2017)", "Written by `experiments/table.py`."]
    for recipe, group in by_recipe(entries).items():
        paragraphs += [f"## Recipe `{recipe}`", _caption(group), shared.markdown(*_table(group))]
    for (recipe, column), runs in itertools.groupby(entries, lambda entry: (entry.recipe, entry.column)):
        seeds = list(runs)
        if len(seeds) > 1:
            paragraphs += [
                f"## {column.name}, recipe `{recipe}`, by seed",
                "Each certificate holds alone. The best of several does not, so the table has the first.",
                _by_seed(seeds),
            ]
    costs = [[entry.column.name, entry.recipe, entry.cost] for entry in entries if not entry.further_seed]
    return [
        *paragraphs,
        *ablation,
        "## Wall time and peak memory",
        shared.markdown(["Column", "Recipe", "The whole run"], costs),
    ]


def longer_section(out: Path, entries: Sequence[Entry]) -> list[str]:
    """The columns that were run under the longer schedule too, beside their runs under the usual one."""
    usual = {entry.column: entry for entry in by_recipe(entries).get("paper", [])}
    header = [""]
    shown = []
    for column in COLUMNS:
        folder = out / "longer" / column.name
        if column in usual and (folder / "certificate.json").exists():
            longer = _read_entry(folder, "paper", column, further_seed=False)
            header += [f"{column.name}, 364 epochs", "1,000 epochs", "Published"]
            shown += [
                usual[column].figures.as_text(),
                longer.figures.as_text(),
                column.published.as_text(published=True),
            ]
    if not shown:
        return []
    # The other rows do not depend on the schedule.
    rows = [[name, *(figures[name] for figures in shown)] for name in _ROWS[2:-2]]
    return [
        "## Recipe `paper`, with the longer schedule of the authors' README",
        shared.markdown(header, rows),
    ]


def as_csv(entries: Sequence[Entry]) -> str:
    """A row for each run, its figures rounded up to eight decimals, then one for each published column."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["column", "source", "seed", "changed", "delta", *TableFigures._fields])
    for column in COLUMNS:
        for entry in entries:
            if entry.column == column:
                run = (entry.recipe, entry.seed, str(entry.changed).lower(), entry.summary.certificate.delta)
                writer.writerow([column.name, *run, *_rounded(entry.figures)])
        writer.writerow([column.name, "published", "", "", _PUBLISHED_DELTA, *_rounded(column.published)])
    return text.getvalue()


def as_latex(entries: Sequence[Entry]) -> str:
    lines = [r"% Written by experiments/table.py. It needs \usepackage{booktabs,graphicx}."]
    for recipe, group in by_recipe(entries).items():
        caption = _caption(group).replace("%", r"\%")
        header, rows = _table(group)
        sides = ["left"] + ["right"] * len(COLUMNS)
        tabular = tabulate(rows, header, "latex_booktabs", disable_numparse=True, colalign=sides)
        with_superscripts = re.sub(r"x(\d)", r"$^\1$", tabular)
        lines += [
            r"\begin{table*}",
            rf"\caption{{Recipe \texttt{{{recipe}}}. {caption}}}",
            rf"\label{{tab:{recipe}}}",
            r"\smallskip",
            r"\resizebox{\linewidth}{!}{%",
            with_superscripts + "}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _caption(group: Sequence[Entry]) -> str:
    if RECIPES[group[0].recipe].tapers is None:
        prior = "the paper's kind of prior: isotropic"
    else:
        prior = "the same networks but another prior: structured, still data-free"
    confidence = confidence_percent(max(entry.summary.certificate.delta for entry in group))
    caption = (
        f"Our figures, with the published ones in brackets. Ours have {prior}, and centred on the "
        f"initialisation. With probability at least {confidence}%, a column's stochastic network (SNN) errs "
        "no more often than our bound says."
    )
    if any(entry.changed for entry in group):
        caption += " A column marked * was run with other settings than the recipe's."
    return caption


def _table(group: Sequence[Entry]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of one recipe's table. Each cell has our figure and the published one."""
    entries = {entry.column: entry for entry in group}
    header = [""]
    rows = {name: [name] for name in _ROWS}
    for column in COLUMNS:
        entry = entries.get(column)
        header.append(column.name + entry.mark if entry else column.name)
        ours = entry.figures.as_text() if entry else {}
        for name, published in column.published.as_text(published=True).items():
            rows[name].append(f"{ours.get(name, 'not run')} ({published})")
    return header, list(rows.values())


def _by_seed(group: Sequence[Entry]) -> str:
    # The last two rows depend on the architecture alone.
    names = _ROWS[:-2]
    rows = []
    for entry in group:
        figures = entry.figures.as_text()
        rows.append([f"{entry.seed}{entry.mark}", *(figures[name] for name in names)])
    return shared.markdown(["Seed", *names], rows)


def _rounded(figures: TableFigures) -> list[float]:
    # A Monte Carlo bound is computed anew, and its last bits depend on the processor.
    return [int(value) if float(value).is_integer() else float(rounded_up(value, 8)) for value in figures]
