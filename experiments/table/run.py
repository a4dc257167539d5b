"""Fill the table of Dziugaite and Roy (2017), and write it beside the published one.

    python experiments/table.py --recipe tight --recipe paper

Each run goes to OUT/RECIPE/COLUMN/. A finished run is kept, an interrupted one resumes, and one that fails
stops no other. The tables and figures in OUT are written anew from all the certificates there.
"""

import contextlib
import functools
import importlib.util
import itertools
from pathlib import Path
from typing import Any

import nonvacuous as nv
from experiments import shared
from experiments.records import steps
from experiments.records.page import ablation_section, read_results
from experiments.records.tasks import Folders
from experiments.table import formats
from experiments.table.ablation import ABLATION
from nonvacuous.progress import Progress
from nonvacuous.recipes import COLUMNS, RECIPES, column_named, run_settings

# The schedule of `nonvacuous reproduce --longer`.
_LONGER = {"optimizer": "rmsprop-early", "steps": 550_000}


def save_column(
    column: str, recipe: str, seed: int, folder: Path, progress: Progress, **changes: Any
) -> None:
    nv.reproduce(column, recipe, seed=seed, out=folder, progress=progress, **changes)


def job(column: str, recipe: str, seed: int, folder: Path, **changes: Any) -> shared.LongJob:
    settings = run_settings(column, recipe, seed=seed, **changes)
    # A run goes on under the settings that it stores. A damaged one is reported when its turn comes.
    with contextlib.suppress(nv.NonvacuousError):
        settings = run_settings(column, recipe, seed=seed, out=folder, **changes)
    make = functools.partial(save_column, column, recipe, seed, **changes)
    return shared.LongJob(f"{column}, recipe {recipe}, seed {seed}", folder, settings, make)


def write_tables(out: Path) -> bool:
    """Write the tables and figures, and return whether every run in `out` could be read."""
    entries, columns_read = formats.read_entries(out)
    ablation, ablation_read = read_results(out / "ablation", ABLATION)
    shared.write(out, {"table.csv": formats.as_csv(entries), "table.tex": formats.as_latex(entries)})
    section = [
        *formats.longer_section(out, entries),
        *ablation_section("of T-600, in shorter runs", ablation),
    ]
    shared.write_page(out / "table.md", formats.page(entries, section))
    if importlib.util.find_spec("matplotlib"):
        from experiments.table.figures import as_images

        shared.write(out, as_images(entries))
    else:
        shared.remark("No figures were drawn. They need: pip install 'nonvacuous[plot]'")
    return columns_read and ablation_read


def main() -> int:
    parser = shared.argument_parser("table", __doc__)
    parser.add_argument("columns", nargs="*", metavar="COLUMN", help="default: all seven")
    parser.add_argument("--recipe", action="append", dest="recipes", choices=RECIPES, help="default: tight")
    shared.add_seed(parser)
    parser.add_argument(
        "--seeds",
        type=shared.whole_number(1, 1000),
        default=1,
        help="run so many seeds, to show their spread",
    )
    parser.add_argument("--ablation", action="store_true", help="run the ablation of T-600 too")
    parser.add_argument(
        "--longer",
        action="append",
        default=[],
        metavar="COLUMN",
        help="run it under paper's longer schedule too",
    )
    parser.add_argument("--no-training", action="store_true", help="only write the tables")
    options = parser.parse_args()

    columns = [column_named(name) for name in options.columns] or COLUMNS
    seeds = range(options.seed, options.seed + options.seeds)
    jobs = []
    for recipe, column, seed in itertools.product(options.recipes or ["tight"], columns, seeds):
        folder = options.out / recipe / column.name
        if seed != options.seed:
            folder /= f"seed-{seed}"
        jobs.append(job(column.name, recipe, seed, folder))
    for column in map(column_named, options.longer):
        jobs.append(job(column.name, "paper", options.seed, options.out / "longer" / column.name, **_LONGER))
    if options.ablation:
        jobs += steps.jobs(ABLATION, options.out / "ablation", options.seed, Folders())

    all_made = options.no_training or shared.finish_long_jobs(jobs)
    all_read = write_tables(options.out)
    return 0 if all_made and all_read else 2


if __name__ == "__main__":
    shared.run_script(main)
