"""Fill the table of Dziugaite and Roy (2017), and write it beside the published one.

python experiments/table.py --recipe tight --recipe paper --out runs/table

Each run goes to OUT/RECIPE/COLUMN/. A finished run is kept, an interrupted one resumes, and one that fails
stops no other. The tables and figures in OUT are written anew from all the certificates there.
"""

import argparse
from pathlib import Path

from ablations import T_600_ABLATION
from harness import as_script, ensure_all, remark, whole_number, write
from record_rows import tasks
from row_tables import ablation_section, read_results
from table_formats import as_csv, as_latex, as_markdown, folder_of, read_entries, task_of

import nonvacuous as nv
from nonvacuous.recipes import COLUMNS, RECIPES


def report(out: Path) -> bool:
    """Write the tables and figures, and say whether every run there could be read."""
    entries, whole = read_entries(out)
    rungs, intact = read_results(out / "ablation", T_600_ABLATION)
    markdown = as_markdown(entries, ablation_section("of T-600, in shorter runs", rungs))
    texts = {"table.csv": as_csv(entries), "table.tex": as_latex(entries), "table.md": markdown}
    write(out, texts)
    print(texts["table.md"], end="", flush=True)
    try:
        from table_figures import as_images
    except (ImportError, nv.InputError):
        remark("No figures were drawn. They need: pip install 'nonvacuous[plot]'")
    else:
        write(out, as_images(entries))
    return whole and intact


def main(
    columns: list[str],
    recipes: list[str] | None,
    seed: int,
    seeds: int,
    ablation: bool,
    out: Path,
    train: bool,
) -> bool:
    plans = [
        nv.recipes.Plan.of(column, recipe, each)
        for recipe in recipes or ["tight"]
        for column in columns or [column.name for column in COLUMNS]
        for each in range(seed, seed + seeds)
    ]
    folders = {
        folder_of(out, plan.recipe.name, plan.column, None if plan.seed == seed else plan.seed): plan
        for plan in plans
    }
    wanted = [task_of(plan, folder) for folder, plan in folders.items()]
    wanted += tasks(T_600_ABLATION if ablation else (), out / "ablation", seed)
    made = ensure_all(wanted if train else [])
    return report(out) and made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("columns", nargs="*", metavar="COLUMN", help="default: all seven")
    parser.add_argument("--recipe", action="append", dest="recipes", choices=RECIPES, help="default: tight")
    parser.add_argument("--seed", type=int, default=0, help="the table's seed; default: 0")
    parser.add_argument(
        "--seeds", type=whole_number(1, 1000), default=1, help="run so many seeds, to show their spread"
    )
    parser.add_argument("--ablation", action="store_true", help="run the ablation of T-600 too")
    parser.add_argument("--out", type=Path, default=Path("runs/table"), help="default: runs/table")
    parser.add_argument("--no-training", action="store_false", dest="train", help="only write the tables")
    as_script(lambda: main(**vars(parser.parse_args())))
