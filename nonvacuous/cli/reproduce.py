"""`nonvacuous reproduce`."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import nonvacuous as nv
from nonvacuous.cli import common
from nonvacuous.cli.common import BAD_INPUT, complain, resumable, say, show_table, suggest
from nonvacuous.core.errors import DivergenceError, InputError
from nonvacuous.progress import display
from nonvacuous.recipes.columns import COLUMNS, TableFigures, column_named

_change = functools.partial(Option, rich_help_panel="Changes to the recipe")


def reproduce(
    columns: Annotated[
        list[str] | None,
        Argument(metavar="COLUMN", help=", ".join(column.name for column in COLUMNS), show_default="T-600"),
    ] = None,
    recipe: Annotated[
        str,
        Option(metavar="NAME", help="tight; structured, with a better prior; or paper, which is far slower."),
    ] = "tight",
    seed: common.Seed = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Each run goes to DIR/COLUMN/.", show_default="runs/RECIPE")
    ] = None,
    overwrite: common.Overwrite = False,
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Your own copy of MNIST's four files.")
    ] = None,
    plot: common.Plot = False,
    single_draw: common.OneDraw = False,
    draws: common.Draws = None,
    delta: Annotated[float | None, _change(help=common.DELTA)] = None,
    trials: Annotated[int | None, _change(help=common.TRIALS)] = None,
    steps: Annotated[int | None, _change(help=common.STEPS)] = None,
    learning_rate: Annotated[float | None, _change(help="Its highest learning rate.")] = None,
    sgd_epochs: Annotated[int | None, _change(help="Epochs of the first stage.")] = None,
    longer: Annotated[
        bool, _change("--longer", help="For paper: the 1,000 epochs of the authors' README, in place of 364.")
    ] = False,
) -> None:
    """Train and certify columns of the table of Dziugaite and Roy (2017), on MNIST.

    An interrupted run resumes when the same command is given again.
    """
    names = list(dict.fromkeys(column_named(name).name for name in columns or ["T-600"]))
    given = {"delta": delta, "draws": common.draws_wanted(single_draw, draws), "trials": trials}
    given |= {"steps": steps, "learning_rate": learning_rate, "sgd_epochs": sgd_epochs}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if longer and (recipe != "paper" or any(column_named(name).random_labels for name in names)):
        raise InputError("--longer is a schedule of --recipe paper, for the T columns.")

    from nonvacuous.recipes.reproducing import LONGER_SCHEDULE, run_settings

    changes = LONGER_SCHEDULE | changes if longer else changes
    if plot:
        # Without matplotlib this fails now, and not after training.
        from nonvacuous.plots import check_figure_free, save_training_figure

    out, status = Path("runs", recipe) if out is None else out, 0
    plans = {
        out / name: run_settings(name, recipe, seed=seed, out=out / name, overwrite=overwrite, **changes)
        for name in names
    }
    kept = [folder for folder, plan in plans.items() if nv.is_finished(folder, plan, overwrite=overwrite)]
    for folder in plans if plot else ():
        check_figure_free(folder)
    changes |= {"seed": seed, "overwrite": overwrite, "data_dir": data_dir}
    for folder, plan in plans.items():
        title = f"{plan['column']}, recipe {recipe}, seed {seed}"
        note = ": already finished, and kept (--overwrite runs it again)" if folder in kept else ""
        try:
            with resumable(), display(title + note) as progress:
                run = nv.reproduce(plan["column"], recipe, out=folder, progress=progress, **changes)
        except DivergenceError as error:
            complain(f"{error} Nothing was saved for {plan['column']}.")
            status = BAD_INPUT
        else:
            show_table(_beside_the_published(plan, run))
            say(run.certificate)
            if plot:
                say(f"\nIts training is drawn in {save_training_figure(run, title, folder)}")
            say("")
            suggest("Check it with:", "verify", folder)
    raise typer.Exit(status)


def _beside_the_published(plan: Any, run: "nv.Run") -> list[list[str]]:
    name, changed = plan["column"], nv.recipes.changed_settings(plan)
    label = plan["recipe"]["name"] + (" (one draw)" if changed == ["draws"] else " (changed)" * bool(changed))
    ours, theirs = (
        TableFigures.of(run.certificate, run.notes).as_text(),
        column_named(name).published.as_text(published=True),
    )
    header = ["", f"{name} {label}", f"{name} published"]
    return [header, *([row, ours[row], theirs[row]] for row in ours)]
