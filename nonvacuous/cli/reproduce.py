"""`nonvacuous reproduce`."""

import functools
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import nonvacuous as nv
from nonvacuous.cli import arguments
from nonvacuous.cli.output import BAD_INPUT, complain, resumable, say, show_table, suggest
from nonvacuous.core.errors import DivergenceError, InputError
from nonvacuous.progress import display
from nonvacuous.recipes.columns import COLUMNS, Column, TableFigures, column_named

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
    seed: arguments.Seed = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Each run goes to DIR/COLUMN/.", show_default="runs/RECIPE")
    ] = None,
    overwrite: arguments.Overwrite = False,
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Your own copy of MNIST's four files.")
    ] = None,
    plot: arguments.Plot = False,
    single_draw: arguments.SingleDraw = False,
    draws: arguments.Draws = None,
    delta: Annotated[float | None, _change(help=arguments.DELTA)] = None,
    trials: Annotated[int | None, _change(help=arguments.TRIALS)] = None,
    steps: Annotated[int | None, _change(help=arguments.STEPS)] = None,
    learning_rate: Annotated[float | None, _change(help="Its highest learning rate.")] = None,
    sgd_epochs: Annotated[int | None, _change(help="Epochs of the first stage.")] = None,
    longer: Annotated[
        bool, _change("--longer", help="For paper: the 1,000 epochs of the authors' README, in place of 364.")
    ] = False,
) -> None:
    """Train and certify columns of the table of Dziugaite and Roy (2017), on MNIST.

    An interrupted run resumes when the same command is given again.
    """
    tasks = list(dict.fromkeys(column_named(name) for name in columns or ["T-600"]))
    changes = arguments.given(
        delta=delta,
        draws=arguments.draws_wanted(single_draw, draws),
        learning_rate=learning_rate,
        sgd_epochs=sgd_epochs,
        steps=steps,
        trials=trials,
    )
    if longer:
        if recipe != "paper" or any(column.random_labels for column in tasks):
            raise InputError("--longer is a schedule of --recipe paper, for the T columns.")
        from nonvacuous.recipes.reproducing import LONGER_SCHEDULE

        changes = {**LONGER_SCHEDULE, **changes}
    if plot:
        # Without matplotlib this fails now, and not after training.
        from nonvacuous.plots import check_figure_free, save_training_figure
    if out is None:
        out = Path("runs", recipe)

    # Whatever is in the way of any column is refused before the first one trains.
    kept = set()
    for column in tasks:
        folder = out / column.name
        settings = nv.recipes.run_settings(
            column.name, recipe, seed=seed, out=folder, overwrite=overwrite, **changes
        )
        if nv.is_finished(folder, settings, overwrite=overwrite):
            kept.add(column)
        if plot:
            check_figure_free(folder)

    status = 0
    for column in tasks:
        folder = out / column.name
        title = f"{column.name}, recipe {recipe}, seed {seed}"
        note = ": already finished, and kept (--overwrite runs it again)" if column in kept else ""
        try:
            with resumable(), display(title + note) as progress:
                run = nv.reproduce(
                    column.name,
                    recipe,
                    seed=seed,
                    out=folder,
                    overwrite=overwrite,
                    data_dir=data_dir,
                    progress=progress,
                    **changes,
                )
        except DivergenceError as error:
            complain(f"{error} Nothing was saved for {column.name}.")
            status = BAD_INPUT
            continue
        _show_beside_the_published(run, column, recipe)
        say(run.certificate)
        if plot:
            say(f"\nIts training is drawn in {save_training_figure(run, title, folder)}")
        say("")
        suggest("Check it with:", "verify", folder)
    raise typer.Exit(status)


def _show_beside_the_published(run: "nv.Run", column: Column, recipe: str) -> None:
    changed = nv.recipes.changed_settings(run.notes)
    if changed == ["draws"]:
        recipe += " (one draw)"
    elif changed:
        recipe += " (changed)"
    ours = TableFigures.of(run.certificate, run.notes).as_text()
    theirs = column.published.as_text(published=True)
    header = ["", f"{column.name} {recipe}", f"{column.name} published"]
    show_table(header, [[row, ours[row], theirs[row]] for row in ours])
