"""One column of the table of Dziugaite and Roy (2017), from the prior to the certificate."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

import jax

from nonvacuous.bounds.capacity import vc_dimension
from nonvacuous.bounds.inequality import monte_carlo_bound
from nonvacuous.core.errors import check_choice, check_count
from nonvacuous.core.files import Folder, reading
from nonvacuous.datasets.mnist import binary_mnist
from nonvacuous.deterministic.drawn import SingleDraw, single_draw
from nonvacuous.inputs.examples import Examples
from nonvacuous.models.networks import MLP
from nonvacuous.pipeline import check_one_host, count_test_errors
from nonvacuous.predictions import error_rate
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.certify import Stochastic, certify
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.recipes.columns import Column, column_named
from nonvacuous.recipes.paper import RECIPES, Optimizer, Recipe
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.run import Run
from nonvacuous.runs.resuming import resumable_run, stored_settings
from nonvacuous.training.fit import fit
from nonvacuous.training.sgd import train


class Changes(TypedDict, total=False):
    """The fields of a `Recipe` that a user may change."""

    delta: float
    draws: int
    learning_rate: float
    optimizer: Optimizer
    sgd_epochs: int
    steps: int
    trials: int


LONGER_SCHEDULE = Changes(optimizer="rmsprop-early", steps=550_000)
"""The command in the authors' README: 1,000 epochs, the first 251 at the higher rate."""

_CHANGEABLE = tuple(Changes.__annotations__)


def reproduce(
    column: str = "T-600",
    recipe: str = "tight",
    *,
    seed: int = 0,
    out: Folder | None = None,
    overwrite: bool = False,
    data_dir: Folder | None = None,
    progress: Progress = silent,
    **changes: Unpack[Changes],
) -> Run:
    """Train and certify one column of the table of Dziugaite and Roy (2017).

    Args:
        column: T-600, T-1200, T-300x2, T-600x2, T-1200x2, T-600x3 or R-600.
        recipe: "tight"; "structured", which has a better prior; or the paper's own protocol, "paper".
        seed: Gives the initialisation and all other randomness. Fix it beforehand.
        out: The run folder to write. Checkpoints go there meanwhile, so the same call resumes.
            If that call has finished, its run is returned. A run goes on under the settings that it stores.
        overwrite: Replace a finished run in `out`, or an unfinished one with other settings.
        data_dir: A folder with your own copy of MNIST.
        progress: Called as each stage advances.
        **changes: Other values for the recipe's `delta`, `learning_rate`, `optimizer`, `sgd_epochs`, `steps`
            or `trials`. `draws=K` certifies the best of K drawn networks, in place of the stochastic one.

    Returns:
        The run. Its notes hold the settings, and the table's rows that the certificate does not.

    >>> import nonvacuous as nv
    >>> run = nv.reproduce("T-600", "tight", out="runs/T-600")  # doctest: +SKIP
    """
    settings = run_settings(column, recipe, seed=seed, out=out, overwrite=overwrite, **changes)
    task = column_named(column)
    data, test = binary_mnist(data_dir, random_labels=task.random_labels)

    def train_and_certify(checkpoint: Path | None) -> Run:
        chosen = Recipe.from_json(settings["recipe"])
        run = _run_column(MLP(task.hidden), chosen, data, test, jax.random.key(seed), checkpoint, progress)
        return replace(run, notes={**settings, "changed": changed_settings(settings), **run.notes})

    if out is None:
        return train_and_certify(None)
    check_one_host()
    kind = SingleDraw() if settings["recipe"]["draws"] else Stochastic()
    return resumable_run(out, settings, train_and_certify, overwrite=overwrite, kind=kind)


def _run_column(
    model: MLP,
    recipe: Recipe,
    data: Examples,
    test: Examples,
    key: jax.Array,
    checkpoint: Path | None,
    progress: Progress,
) -> Run:
    """The paper's steps in order: a prior, SGD, PAC-Bayes training, and the certificate."""
    prior = Prior.at_init(
        model,
        key,
        input_shape=data.x.shape[1:],
        structure=recipe.structure(len(model.hidden)),
        grid=recipe.grid,
        candidates=recipe.candidates,
    )
    # MNIST is known by its checksum, so the check for dependent rows can wait for the certificate.
    weights, sgd_history = train(
        model,
        prior,
        data,
        key=key,
        optimizer=recipe.first_stage(len(data.y)),
        epochs=recipe.sgd_epochs,
        checkpoint=checkpoint,
        progress=progress,
    )
    posterior, history = fit(
        model,
        prior,
        data,
        key=key,
        start=weights if recipe.tapers is None else None,
        variance=recipe.first_variance(weights),
        optimizer=recipe.transformation(),
        steps=recipe.steps,
        batch_size=recipe.batch_size,
        checkpoint=checkpoint,
        progress=progress,
        **vars(recipe.method),
    )
    run = _certified(model, recipe, posterior, data, key, progress)
    # The test set is read only now, when nothing is left to choose.
    table_rows = {
        "train_error": error_rate(model, weights, data),
        "test_error": error_rate(model, weights, test),
        "snn_test_error": _certified_network_test_error(model, recipe, run, test, key),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(weights)),
        "vc_dimension": vc_dimension((data.x.shape[1], *model.hidden, 1)),
    }
    epochs = [{"stage": "sgd", **epoch} for epoch in sgd_history]
    epochs += [{"stage": "pac-bayes", **epoch} for epoch in history]
    return replace(run, history=epochs, notes=table_rows)


def _certified(
    model: MLP, recipe: Recipe, posterior: Posterior, data: Examples, key: jax.Array, progress: Progress
) -> Run:
    prior = posterior.prior
    if recipe.draws:
        return single_draw(
            model, prior, posterior, data, key=key, draws=recipe.draws, delta=recipe.delta, progress=progress
        )
    certificate = certify(
        model,
        prior,
        posterior,
        data,
        key=key,
        delta=recipe.delta,
        delta_monte_carlo=recipe.delta_monte_carlo,
        trials=recipe.trials,
        constants=recipe.method.constants,
        progress=progress,
    )
    return Run(certificate, posterior)


def _certified_network_test_error(
    model: MLP, recipe: Recipe, run: Run, test: Examples, key: jax.Array
) -> float:
    """A drawn network's test error; or, as in the paper, a Monte Carlo bound on the stochastic network's."""
    if recipe.draws:
        return error_rate(model, run.params, test)
    count = count_test_errors(model, run.posterior, test, ERROR, key)
    return monte_carlo_bound(count.errors, count.trials, recipe.delta_monte_carlo, recipe.method.constants)


def run_settings(
    column: str,
    recipe: str,
    *,
    seed: int = 0,
    out: Folder | None = None,
    overwrite: bool = False,
    **changes: Unpack[Changes],
) -> dict[str, Any]:
    """Give the settings that `nonvacuous.reproduce` would run under, without training.

    Args:
        column: The name of one of `COLUMNS`.
        recipe: The name of one of `RECIPES`.
        seed: The run's seed.
        out: The run folder. A run that has begun there goes on under the settings that it stores.
        overwrite: Whether a finished run in `out` is to be replaced, so that its settings do not count.
        **changes: Other values for the recipe's `delta`, `draws`, `learning_rate`, `optimizer`,
            `sgd_epochs`, `steps` or `trials`.

    Returns:
        The "column", the "seed" and the fields of the "recipe", which `nonvacuous.is_finished` takes.

    >>> from nonvacuous.recipes import run_settings
    >>> run_settings("T-600", "paper")["recipe"]["steps"]
    200000
    """
    task = column_named(column)
    check_choice("recipe", recipe, RECIPES)
    check_count("seed", seed, minimum=0, maximum=2**32 - 1)
    for name in changes:
        check_choice("setting", name, _CHANGEABLE)
    chosen = replace(RECIPES[recipe].for_column(task), **changes)
    begun = None if out is None else _recipe_begun_in(Path(out), task, recipe, overwrite)
    # If the two differ only in what a user can change, the stored run is another one, and will be refused.
    if begun is not None and not set(_differences(begun, chosen)) <= set(_CHANGEABLE):
        chosen = replace(begun, **changes)
    return {"column": task.name, "seed": int(seed), "recipe": dataclasses.asdict(chosen)}


def changed_settings(notes: Mapping[str, Any]) -> list[str]:
    """Name the settings of a column's run that are not those of its recipe in `RECIPES`.

    Args:
        notes: Those of a run from `nonvacuous.reproduce`, or what `run_settings` gives.

    Returns:
        The names of the recipe's fields that differ, in alphabetical order.

    >>> from nonvacuous.recipes import changed_settings, run_settings
    >>> changed_settings(run_settings("T-600", "tight", steps=10))
    ['steps']
    """
    stored = Recipe.from_json(notes["recipe"])
    return _differences(stored, RECIPES[stored.name].for_column(column_named(notes["column"])))


def _recipe_begun_in(folder: Path, column: Column, name: str, overwrite: bool) -> Recipe | None:
    """The recipe of the run that the folder would keep or resume, if it has this column and name."""
    stored = stored_settings(folder, overwrite=overwrite)
    with reading(folder):
        if stored.get("column") != column.name or stored["recipe"]["name"] != name:
            return None
        return Recipe.from_json(stored["recipe"])


def _differences(first: Recipe, second: Recipe) -> list[str]:
    return sorted(name for name, value in vars(first).items() if value != getattr(second, name))
