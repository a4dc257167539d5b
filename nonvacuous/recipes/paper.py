"""The table of Dziugaite and Roy (2017): its recipes, and running one column from start to finish."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

import jax
import msgspec
import numpy as np
import optax

from nonvacuous.bounds.capacity import vc_dimension
from nonvacuous.bounds.inequality import DEFAULT_DELTA, monte_carlo_bound
from nonvacuous.core.devices import Devices
from nonvacuous.core.errors import InputError, check_choice, check_count, check_probability
from nonvacuous.core.files import Folder, reading
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params
from nonvacuous.datasets.mnist import binary_mnist
from nonvacuous.deterministic.drawn import MAX_DRAWS, SingleDraw
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.structured import STRUCTURED_GRID, Structure
from nonvacuous.families.taper import Taper
from nonvacuous.inputs.examples import Examples
from nonvacuous.models.networks import MLP
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.certify import DEFAULT_TRIALS, Stochastic
from nonvacuous.proof.counts import Sample
from nonvacuous.proof.kind import Kind
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.sampler import Sampler
from nonvacuous.proof.trials import count_errors, error_rate
from nonvacuous.recipes.columns import Column, column_named
from nonvacuous.recipes.pipeline import Pipeline, finish, stored_settings
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.runs.folder import Run
from nonvacuous.training.basis import Eigenbasis
from nonvacuous.training.fit import cosine_adam
from nonvacuous.training.objective import Method

_CHANGEABLE = ("delta", "draws", "learning_rate", "optimizer", "sgd_epochs", "steps", "trials")
# The command in the authors' README: 1,000 epochs, the first 251 at the higher rate.
LONGER_SCHEDULE = {"optimizer": "rmsprop-early", "steps": 550_000}

Optimizer = Literal["adam", "rmsprop", "rmsprop-early", "rmsprop-constant"]


@dataclass(frozen=True)
class Recipe:
    """All that turns a column into a certificate, apart from the seed.

    Attributes:
        name: "paper", "tight" or "structured".
        grid: The prior's variances.
        candidates: How many priors and models are charged for, besides the grid.
        method: The objective. Its constants are the certificate's too.
        optimizer: "adam" decays its rate along a cosine. "rmsprop" cuts it tenfold for the last quarter,
            "rmsprop-early" after 25.1% of the steps, and "rmsprop-constant" never.
        learning_rate: The highest rate.
        steps: The length of PAC-Bayes training.
        batch_size: Its batch.
        start_variance: Each weight's variance starts at this times its size.
        monte_carlo_share: The part of `delta` spent on Monte Carlo.
        trials: The least number of Monte Carlo trials.
        delta: The total.
        sgd_epochs: The length of the first stage.
        tapers: Those of a structured prior's hidden layers, in order. Training then starts afresh, since the
            SGD solution uses every unit.
        draws: If not 0, the best of so many drawn networks is certified, in place of the stochastic one.
        start_deviation: Each weight's standard deviation starts at this times its size. With neither start,
            the variance starts at the prior's.
    """

    name: str
    grid: VarianceGrid
    candidates: int
    method: Method
    optimizer: Optimizer
    learning_rate: float
    steps: int
    batch_size: int
    start_variance: float | None
    monte_carlo_share: float
    trials: int
    delta: float = DEFAULT_DELTA
    sgd_epochs: int = 20
    tapers: tuple[Taper, ...] | None = None
    draws: int = 0
    start_deviation: float | None = None

    def __post_init__(self) -> None:
        check_probability("delta", self.delta)
        check_choice("optimizer", self.optimizer, get_args(Optimizer))
        for name, limits in {"steps": (0, 10**9), "sgd_epochs": (0, 10**6), "trials": (1, 10**11)}.items():
            check_count(name, getattr(self, name), *limits)
        check_count("draws", self.draws, 0, MAX_DRAWS)
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"The learning rate must be a positive number, not {self.learning_rate}.")

    @property
    def delta_monte_carlo(self) -> float:
        return float(f"{self.delta * self.monte_carlo_share:.12g}")

    @property
    def kind(self) -> Kind:
        return SingleDraw(self.draws) if self.draws else Stochastic(self.trials, self.delta_monte_carlo)

    def pipeline(self, model: MLP) -> Pipeline:
        """The stages that these settings stand for."""

        def training(weights: Params) -> dict[str, Any]:
            start = {
                "start": weights if self.tapers is None else None,
                "variance": self.first_variance(weights),
            }
            length = {"steps": self.steps, "batch_size": self.batch_size}
            return {**start, **length, "optimizer": self.transformation(), **vars(self.method)}

        prior = {
            "structure": self.structure(len(model.hidden)),
            "grid": self.grid,
            "candidates": self.candidates,
        }
        certify = {"delta": self.delta, "constants": "maurer" if self.draws else self.method.constants}
        return Pipeline(
            model, self.kind, prior, sgd={"epochs": self.sgd_epochs}, fit=training, certify=certify
        )

    def structure(self, hidden_layers: int) -> Structure | None:
        if self.tapers is None:
            return None
        return {f"Dense_{depth}": taper for depth, taper in enumerate(self.tapers[:hidden_layers])}

    def first_variance(self, weights: Params) -> Params | None:
        if (deviation := self.start_deviation) is not None:
            return jax.tree.map(lambda weight: (deviation * weight) ** 2, weights)
        if (variance := self.start_variance) is not None:
            return jax.tree.map(lambda weight: variance * abs(weight), weights)
        return None

    def transformation(self) -> optax.GradientTransformation:
        if self.optimizer == "adam":
            return cosine_adam(self.steps, self.learning_rate)
        cut_at = self.steps * {"rmsprop": 750, "rmsprop-early": 251}.get(self.optimizer, 1000) // 1000
        schedule = optax.piecewise_constant_schedule(self.learning_rate, {cut_at: 0.1})
        # TensorFlow's ε and first mean square, as in the paper's code. Optax's ε would damp the KL term.
        return optax.rmsprop(schedule, decay=0.9, eps=1e-10, initial_scale=1.0)


PAPER = Recipe(
    name="paper",
    # λⱼ = 0.1·exp(−j/100). The paper's j has no end; training stays far from this one.
    grid=VarianceGrid(top=math.log(0.1), step=0.01, size=3000, weights="inverse-square", start=-6),
    candidates=1,
    method=Method("logistic", "sqrt", None, "weights", "raw", delta=0.025, constants="dziugaite-roy"),
    optimizer="rmsprop",
    learning_rate=1e-3,
    steps=200_000,
    batch_size=100,
    start_variance=None,
    start_deviation=2.0,
    monte_carlo_share=0.01 / DEFAULT_DELTA,
    trials=DEFAULT_TRIALS,
)

TIGHT = Recipe(
    name="tight",
    grid=VarianceGrid(),
    # Each of the table's six architectures, with this grid or the paper's.
    candidates=12,
    # The SGD solution has abandoned no class, so there is nothing to temper.
    method=Method(basis=Eigenbasis(256), sampler="moments", tempering_steps=0),
    optimizer="adam",
    learning_rate=0.07,
    steps=8000,
    batch_size=250,
    start_variance=None,
    monte_carlo_share=0.5,
    trials=1_650_000,
)

STRUCTURED = Recipe(
    name="structured",
    grid=STRUCTURED_GRID,
    # Six architectures, each with any recipe's prior, and room for the grids that were tried.
    candidates=256,
    method=Method(basis=Eigenbasis(128)),
    optimizer="adam",
    learning_rate=0.05,
    steps=11_000,
    batch_size=250,
    start_variance=None,
    monte_carlo_share=1 / 7,
    trials=880_000,
    tapers=(Taper(frequency=8, units=16, image=(28, 28), frequency_slope=4), Taper(units=4), Taper(units=2)),
)

RECIPES = {recipe.name: recipe for recipe in (TIGHT, STRUCTURED, PAPER)}


def recipe_for(name: str, column: Column) -> Recipe:
    """The named recipe, with its changes for a shallow or narrow network and for random labels."""
    check_choice("recipe", name, RECIPES)
    recipe = RECIPES[name]
    if recipe is TIGHT and len(column.hidden) == 1:
        # No noise is then left in the gradient but the batch's.
        recipe = replace(TIGHT, learning_rate=0.1, steps=4000)
    elif recipe is TIGHT and max(column.hidden) < 600:
        # A narrow network's steps are cheap, and its bound is still falling after 8,000.
        recipe = replace(TIGHT, steps=12_000)
    if not column.random_labels:
        return recipe
    if recipe is PAPER:
        recipe = replace(
            recipe, optimizer="rmsprop-constant", learning_rate=1e-4, steps=500_000, start_deviation=0.1
        )
    return replace(recipe, sgd_epochs=120)


def _stored_recipe(stored: Mapping[str, Any]) -> Recipe:
    """The recipe that a run folder's settings describe."""
    settings = {name: value for name, value in stored.items() if name not in ("column", "seed", "recipe")}
    basis = stored["method"]["basis"]
    settings["method"] = Method(**stored["method"] | {"basis": basis and Eigenbasis(**basis)})
    settings["grid"] = VarianceGrid(**stored["grid"])
    settings["tapers"] = msgspec.convert(stored["tapers"], tuple[Taper, ...] | None)
    return Recipe(name=stored["recipe"], **settings)


@dataclasses.dataclass(frozen=True)
class Plan:
    """One run of `reproduce`, with its arguments checked. `Plan.of` takes the same."""

    column: Column
    recipe: Recipe
    seed: int
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, column: str, recipe: str, seed: int, **changes: Any) -> Self:
        task = column_named(column)
        check_count("seed", seed, minimum=0, maximum=2**32 - 1)
        for name in changes:
            check_choice("setting", name, _CHANGEABLE)
        return cls(task, dataclasses.replace(recipe_for(recipe, task), **changes), int(seed), changes)

    def as_begun_in(self, folder: Path, *, overwrite: bool) -> Self:
        """The plan under the settings that are stored with the run that the folder would keep or resume.

        Stored settings that differ only in what a user can change stand for another run, and are not taken.
        """
        stored = stored_settings(folder, overwrite=overwrite)
        if (stored.get("recipe"), stored.get("column")) != (self.recipe.name, self.column.name):
            return self
        with reading(folder):
            begun = _stored_recipe(stored)
        if replace(begun, **{name: getattr(self.recipe, name) for name in _CHANGEABLE}) == self.recipe:
            return self
        return replace(self, recipe=replace(begun, **self.changes))

    @property
    def title(self) -> str:
        return f"{self.column.name}, recipe {self.recipe.name}, seed {self.seed}"

    @property
    def notes(self) -> dict[str, Any]:
        """What identifies the run in its folder."""
        recipe, standard = self.recipe, recipe_for(self.recipe.name, self.column)
        changed = sorted(name for name, value in vars(recipe).items() if value != vars(standard).get(name))
        task = {"column": self.column.name, "seed": self.seed}
        return {**task, "recipe": dataclasses.asdict(recipe), "changed": changed}


def reproduce(
    column: str = "T-600",
    recipe: str = "tight",
    *,
    seed: int = 0,
    out: Folder | None = None,
    overwrite: bool = False,
    data_dir: Folder | None = None,
    progress: Progress = silent,
    **changes: Any,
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

    >>> run = nv.reproduce("T-600", "tight", out="runs/T-600")  # doctest: +SKIP
    """
    plan = Plan.of(column, recipe, seed, **changes)
    data, test = binary_mnist(data_dir, random_labels=plan.column.random_labels)
    if out is None:
        return _run(plan, data, test, progress, None)
    if jax.process_count() > 1:
        raise InputError("On several hosts, leave out `out` and let one of them save the run.")
    plan = plan.as_begun_in(Path(out), overwrite=overwrite)
    job = functools.partial(_run, plan, data, test, progress)
    return finish(Path(out), plan.notes, job, overwrite=overwrite, kind=plan.recipe.kind)


def _run(plan: Plan, data: Examples, test: Examples, progress: Progress, checkpoint: Path | None) -> Run:
    model, recipe, key = MLP(plan.column.hidden), plan.recipe, jax.random.key(plan.seed)
    run, weights = recipe.pipeline(model).run(data, key, checkpoint, progress)
    # The test set is read only now, when nothing is left to choose.
    if recipe.draws:
        tested = error_rate(model, run.params, test)
    else:
        sampler = Sampler.of("auto", trace_on(model, weights, test, exact=True)[0], run.prior)
        sample = Sample(test, np.arange(len(test.y)), ERROR)
        count = count_errors(
            sampler, run.posterior, sample, stream(key, "test"), DEFAULT_TRIALS, Devices.of(None)
        )
        tested = monte_carlo_bound(
            count.errors, count.trials, recipe.delta_monte_carlo, recipe.method.constants
        )
    notes = plan.notes | {
        "train_error": error_rate(model, weights, data),
        "test_error": error_rate(model, weights, test),
        "snn_test_error": tested,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(weights)),
        "vc_dimension": vc_dimension((data.x.shape[1], *model.hidden, 1)),
    }
    return dataclasses.replace(run, notes=notes)
