"""The recipes for the table of Dziugaite and Roy (2017), as data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import jax
import msgspec
import optax

from nonvacuous.bounds.inequality import DEFAULT_DELTA
from nonvacuous.core.errors import InputError, check_choice, check_count, check_probability
from nonvacuous.core.trees import Params
from nonvacuous.deterministic.drawn import MAX_DRAWS
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.structured import STRUCTURED_GRID, Structure
from nonvacuous.families.taper import Taper
from nonvacuous.proof.certify import DEFAULT_TRIALS
from nonvacuous.recipes.columns import Column
from nonvacuous.training.basis import Eigenbasis
from nonvacuous.training.fit import cosine_adam
from nonvacuous.training.method import Method
from nonvacuous.training.sgd import PAPER_BATCH_SIZE, PAPER_MOMENTUM, PAPER_SGD

Optimizer = Literal["adam", "rmsprop", "rmsprop-early", "rmsprop-constant"]

# The thousandths of training after which RMSprop's rate is cut tenfold.
_CUT_AFTER = {"rmsprop": 750, "rmsprop-early": 251, "rmsprop-constant": 1000}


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
        trials: The minimum number of Monte Carlo trials.
        delta: The total.
        sgd_epochs: The length of the first stage.
        tapers: Those of a structured prior's hidden layers, in order. Training then starts afresh, since the
            SGD solution uses every unit.
        draws: If not 0, the best of so many drawn networks is certified, in place of the stochastic one.
        start_deviation: Each weight's standard deviation starts at this times its size. With neither start,
            the variance starts at the prior's.
        sgd_rate: If given, the first stage's rate falls from this along a cosine. The paper's stays at 0.01.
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
    sgd_rate: float | None = None

    def __post_init__(self) -> None:
        check_probability("delta", self.delta)
        check_choice("optimizer", self.optimizer, get_args(Optimizer))
        check_count("steps", self.steps, 0, 10**9)
        check_count("sgd_epochs", self.sgd_epochs, 0, 10**6)
        check_count("trials", self.trials, 1, 10**11)
        check_count("draws", self.draws, 0, MAX_DRAWS)
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"The learning rate must be a positive number, not {self.learning_rate}.")

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Recipe:
        """The recipe that a run's notes describe."""
        basis = stored["method"]["basis"]
        method = {**stored["method"], "basis": None if basis is None else Eigenbasis(**basis)}
        parts = {
            "grid": VarianceGrid(**stored["grid"]),
            "method": Method(**method),
            "tapers": msgspec.convert(stored.get("tapers"), tuple[Taper, ...] | None),
        }
        return cls(**{**stored, **parts})

    @property
    def delta_monte_carlo(self) -> float:
        """δ′, without the product's rounding error in its last digits."""
        return float(f"{self.delta * self.monte_carlo_share:.12g}")

    def for_column(self, column: Column) -> Recipe:
        """The recipe with its changes for a shallow or narrow network, and for random labels."""
        recipe = self
        if self.name == "tight" and len(column.hidden) == 1:
            # No noise is then left in the gradient but the batch's.
            recipe = replace(recipe, learning_rate=0.1, steps=4000)
            if not column.random_labels:
                # This takes a fifth of the time of the paper's first stage, and is a better start.
                recipe = replace(recipe, sgd_epochs=4, sgd_rate=0.1)
        elif self.name == "tight" and max(column.hidden) < 600:
            # A narrow network's steps are cheap, and its bound is still falling after 8,000.
            recipe = replace(recipe, steps=12_000)
        if column.random_labels:
            recipe = replace(recipe, sgd_epochs=120)
        if column.random_labels and self.name == "paper":
            recipe = replace(
                recipe, optimizer="rmsprop-constant", learning_rate=1e-4, steps=500_000, start_deviation=0.1
            )
        return recipe

    def structure(self, hidden_layers: int) -> Structure | None:
        """The prior's `structure=` for an MLP with so many hidden layers."""
        if self.tapers is None:
            return None
        return {f"Dense_{depth}": taper for depth, taper in enumerate(self.tapers[:hidden_layers])}

    def first_variance(self, weights: Params) -> Params | None:
        """`fit`'s `variance=`, given the SGD solution."""
        if self.start_deviation is not None:
            return jax.tree.map(lambda weight: (self.start_deviation * weight) ** 2, weights)
        if self.start_variance is not None:
            return jax.tree.map(lambda weight: self.start_variance * abs(weight), weights)
        return None

    def first_stage(self, rows: int) -> optax.GradientTransformation:
        """`train`'s `optimizer=`, for so many examples."""
        if self.sgd_rate is None:
            return PAPER_SGD
        steps = max(1, self.sgd_epochs * rows // PAPER_BATCH_SIZE)
        return optax.sgd(optax.cosine_decay_schedule(self.sgd_rate, steps), momentum=PAPER_MOMENTUM)

    def transformation(self) -> optax.GradientTransformation:
        """`fit`'s `optimizer=`."""
        if self.optimizer == "adam":
            return cosine_adam(self.steps, self.learning_rate)
        cut_at = self.steps * _CUT_AFTER[self.optimizer] // 1000
        schedule = optax.piecewise_constant_schedule(self.learning_rate, {cut_at: 0.1})
        # TensorFlow's ε and first mean square, as in the paper's code. Optax's ε would damp the KL term.
        return optax.rmsprop(schedule, decay=0.9, eps=1e-10, initial_scale=1.0)


PAPER = Recipe(
    name="paper",
    # λⱼ = 0.1·exp(−j/100). The paper's j has no end; training stays far from this one.
    grid=VarianceGrid(top=math.log(0.1), step=0.01, size=3000, weights="inverse-square", start=-6),
    candidates=1,
    method=Method(
        loss="logistic",
        inequality="sqrt",
        basis=None,
        sampler="weights",
        coordinates="raw",
        delta=0.025,
        constants="dziugaite-roy",
    ),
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
