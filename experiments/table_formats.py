"""The paper's table from the runs in a folder, as Markdown, CSV and LaTeX."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness import Task, cost_of, markdown, reading, report_error
from tabulate import tabulate

import nonvacuous as nv
from nonvacuous.bounds.rounding import confidence_percent, rounded_up
from nonvacuous.progress import Progress
from nonvacuous.recipes import COLUMNS, RECIPES, Column, TableFigures

_NOT_RUN, _CHANGED = "not run", "*"
_ROWS = list(COLUMNS[0].published.as_text())
_STRUCTURED = "the same networks but another prior: structured, still data-free"


class Entry(NamedTuple):
    """One finished run. A `further` seed only shows the spread, and stays out of the table."""

    recipe: str
    column: Column
    seed: int
    further: bool
    changed: bool
    certificate: nv.Certificate
    figures: TableFigures
    summary: Any
    cost: str


def folder_of(out: Path, recipe: str, column: Column, further_seed: int | None = None) -> Path:
    folder = out / recipe / column.name
    return folder if further_seed is None else folder / f"seed-{further_seed}"


def read_entries(out: Path) -> tuple[list[Entry], bool]:
    """The finished runs, and whether all could be read. One that is damaged is named, and left out."""
    entries, whole = [], True
    for recipe, column in ((recipe, column) for recipe in RECIPES for column in COLUMNS):
        main = folder_of(out, recipe, column)
        for folder in (main, *sorted(main.glob("seed-*"), key=lambda path: (len(path.name), path))):
            try:
                if (folder / "certificate.json").exists():
                    entries.append(_entry(folder, recipe, column, folder != main))
            except nv.NonvacuousError as error:
                report_error(error)
                whole = False
    return entries, whole


def _entry(folder: Path, recipe: str, column: Column, further: bool) -> Entry:
    (certificate, _, notes), cost = (summary := nv.load_summary(folder)), cost_of(folder)
    with reading(folder / "certificate.json"):
        if (notes["recipe"]["name"], notes["column"]) != (recipe, column.name):
            raise ValueError(f"it is not a run of {column.name} under the recipe {recipe}")
        ours = TableFigures.of(certificate, notes)
        seed = int(notes["seed"])
        begun = nv.recipes.Plan.of(column.name, recipe, seed).as_begun_in(folder, overwrite=False)
        changed = bool(notes["changed"] or begun.notes["changed"])
        return Entry(recipe, column, seed, further, changed, certificate, ours, summary, cost)


def task_of(plan: nv.recipes.Plan, folder: Path) -> Task:
    # A damaged run is reported when its task is taken up, so that it stops no other.
    with contextlib.suppress(nv.NonvacuousError):
        plan = plan.as_begun_in(folder, overwrite=False)
    return Task(plan.title, plan.notes, folder, make, (plan.column.name, plan.recipe.name, plan.seed))


def make(folder: Path, progress: Progress, column: str, recipe: str, seed: int) -> None:
    nv.reproduce(column, recipe, seed=seed, out=folder, progress=progress)


def by_recipe(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """The runs that belong in the table."""
    mine = (entry for entry in entries if not entry.further)
    return {recipe: list(group) for recipe, group in itertools.groupby(mine, lambda entry: entry.recipe)}


def as_markdown(entries: Sequence[Entry], ablation: Sequence[str]) -> str:
    parts = ["# The table of Dziugaite and Roy (2017)", "Written by `experiments/table.py`."]
    for recipe, group in by_recipe(entries).items():
        parts += [f"## Recipe `{recipe}`", _caption(group), markdown(_cells(group))]
    for (recipe, column), runs in itertools.groupby(entries, lambda entry: (entry.recipe, entry.column)):
        if len(group := list(runs)) > 1:
            parts += [
                f"## {column.name}, recipe `{recipe}`, by seed",
                "Each certificate holds alone. The best of several does not, so the table has the first.",
                markdown(_by_seed(group)),
            ]
    costs = [[entry.column.name, entry.recipe, entry.cost] for entry in entries if not entry.further]
    parts += [
        *ablation,
        "## Wall time and peak memory",
        markdown([["Column", "Recipe", "The whole run"], *costs]),
    ]
    return "\n\n".join(parts) + "\n"


def as_csv(entries: Sequence[Entry]) -> str:
    """A row for each run, its figures rounded up to eight decimals, then one for each published column."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["column", "source", "seed", "changed", "delta", *TableFigures._fields])
    for column in COLUMNS:
        for entry in (entry for entry in entries if entry.column == column):
            run = (entry.recipe, entry.seed, str(entry.changed).lower(), entry.certificate.delta)
            writer.writerow([column.name, *run, *_plain(entry.figures)])
        writer.writerow([column.name, "published", "", "", 0.035, *_plain(column.published)])
    return text.getvalue()


def as_latex(entries: Sequence[Entry]) -> str:
    lines = [r"% Written by experiments/table.py. It needs \usepackage{booktabs,graphicx}."]
    for recipe, group in by_recipe(entries).items():
        caption = _caption(group).replace("%", r"\%")
        header, *rows = _cells(group)
        sides = ["left"] + ["right"] * len(COLUMNS)
        tabular = tabulate(rows, header, "latex_booktabs", disable_numparse=True, colalign=sides)
        lines += [
            r"\begin{table*}",
            rf"\caption{{Recipe \texttt{{{recipe}}}. {caption}}}",
            rf"\label{{tab:{recipe}}}",
            r"\smallskip",
            r"\resizebox{\linewidth}{!}{%",
            re.sub(r"x(\d)", r"$^\1$", tabular) + "}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _caption(group: Sequence[Entry]) -> str:
    confidence = confidence_percent(max(entry.certificate.delta for entry in group))
    changed = f" A column marked {_CHANGED} was run with other settings than the recipe's."
    prior = "the paper's kind of prior: isotropic" if RECIPES[group[0].recipe].tapers is None else _STRUCTURED
    return (
        f"Our figures, with the published ones in brackets. Ours have {prior}, and centred on the "
        "initialisation. With probability at least "
        f"{confidence}%, a column's stochastic network (SNN) errs no more often than our bound says."
    ) + changed * any(entry.changed for entry in group)


def _cells(group: Sequence[Entry]) -> list[list[str]]:
    found, columns = {entry.column: entry for entry in group}, [["", *_ROWS]]
    for column in COLUMNS:
        entry = found.get(column)
        ours = entry.figures.as_text().values() if entry else [_NOT_RUN] * len(_ROWS)
        pairs = zip(ours, column.published.as_text(published=True).values(), strict=True)
        columns.append([column.name + _mark(entry), *(f"{mine} ({theirs})" for mine, theirs in pairs)])
    return [list(row) for row in zip(*columns, strict=True)]


def _by_seed(group: Sequence[Entry]) -> list[list[str]]:
    # The last two rows depend on the architecture alone.
    rows = [[f"{entry.seed}{_mark(entry)}", *list(entry.figures.as_text().values())[:-2]] for entry in group]
    return [["Seed", *_ROWS[:-2]], *rows]


def _mark(entry: Entry | None) -> str:
    return _CHANGED * entry.changed if entry else ""


def _plain(figures: TableFigures) -> Iterator[float]:
    # A Monte Carlo bound is computed anew, and its last bits depend on the processor.
    return (int(value) if float(value).is_integer() else float(rounded_up(value, 8)) for value in figures)
