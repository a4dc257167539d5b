"""What a user asks of `nonvacuous certify`, or of an estimator, apart from how the table is read."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax

from nonvacuous import risks
from nonvacuous.bounds.inequality import DEFAULT_DELTA
from nonvacuous.core.errors import (
    InputError,
    abridged,
    check_choice,
    check_count,
    check_flag,
    check_probability,
)
from nonvacuous.deterministic.drawn import MAX_DRAWS, SingleDraw
from nonvacuous.deterministic.held_out import Holdout
from nonvacuous.models.networks import MLP
from nonvacuous.proof.certify import Stochastic
from nonvacuous.proof.kind import Kind
from nonvacuous.risks.risk import Risk
from nonvacuous.runs.schema import Schema
from nonvacuous.tables.cells import KEYS

_DEFAULT_SHARES = {"learnt": 0.5, "init": 0.1}
_DEFAULT_HIDDEN = (64, 64)
_CLASSIFYING_RISKS = {"error": risks.error, "balanced-error": risks.balanced_error}
_REGRESSION_RISKS = {"absolute": risks.absolute, "squared": risks.squared}


@dataclass(frozen=True)
class Options:
    """The network to train on a table, and what to certify of it.

    Attributes:
        hidden: The MLP's hidden layers. By default they are tuned, or without tuning (64, 64).
        prior: "learnt" from a share of the rows, or "init" for the initialisation.
        prior_share: The part of the rows that is outside the bound. By default 0.5, or 0.1 with "init".
        seed: Gives all randomness.
        delta: The total probability of a false certificate.
        trials: The minimum number of Monte Carlo trials.
        steps: The length of PAC-Bayes training. By default it follows from the number of rows.
        draws: If not 0, the best of so many drawn networks is certified, in place of the stochastic one.
        risk: "error", "balanced-error", "class-error=VALUE", "absolute=CAP" or "squared=CAP".
        holdout: Certify the learnt prior's own network.
        tune: Choose a learnt prior's size, weight decay and variance, and Catoni's β, on its own rows.
        independent: The user's word that the rows, or their groups, are independent.
    """

    hidden: tuple[int, ...] | None = None
    prior: str = "learnt"
    prior_share: float | None = None
    seed: int = 0
    delta: float = DEFAULT_DELTA
    trials: int = 1_000_000
    steps: int | None = None
    draws: int = 0
    risk: str = "error"
    holdout: bool = False
    tune: bool = True
    independent: bool = False

    def __post_init__(self) -> None:
        check_flag("independent", self.independent)
        # An MLP checks its widths when it is made.
        MLP(self.hidden or ())
        check_choice("prior", self.prior, _DEFAULT_SHARES)
        check_probability("The prior's share of the rows", self.share)
        check_probability("delta", self.delta)
        check_count("seed", self.seed, 0, 2**32 - 1)
        check_count("trials", self.trials, 1, 10**11)
        check_count("steps", self.steps or 0, 0, 10**9)
        check_count("draws", self.draws, 0, MAX_DRAWS)
        if self.holdout and (self.draws or self.prior == "init"):
            raise InputError(
                "--holdout certifies the learnt prior's own network: drop --single-draw and --prior init."
            )
        name, _, value = self.risk.partition("=")
        if self.is_regression:
            _regression_risk(name, value)
        elif self.risk not in _CLASSIFYING_RISKS and not (name == "class-error" and value):
            raise InputError(
                f"Unknown risk {self.risk!r}. Choose from: error, balanced-error, class-error=VALUE, "
                "absolute=CAP, squared=CAP."
            )

    @property
    def share(self) -> float:
        return _DEFAULT_SHARES[self.prior] if self.prior_share is None else self.prior_share

    @property
    def key(self) -> jax.Array:
        return jax.random.key(self.seed)

    @property
    def is_regression(self) -> bool:
        return self.risk.partition("=")[0] in _REGRESSION_RISKS

    @property
    def is_tuned(self) -> bool:
        """Whether the choices are made on the prior's rows, and not charged."""
        return self.prior == "learnt" and self.tune

    @property
    def sizes(self) -> tuple[tuple[int, ...], ...]:
        """The hidden layers to choose among, from the smallest network to the largest."""
        if self.hidden is not None:
            return (self.hidden,)
        return ((), _DEFAULT_HIDDEN) if self.is_tuned else (_DEFAULT_HIDDEN,)

    @property
    def kind(self) -> Kind:
        if self.holdout:
            return Holdout()
        if self.draws:
            return SingleDraw(self.draws)
        # Trials are cheap, and examples are not, so Monte Carlo gets only a seventh of δ.
        return Stochastic(self.trials, delta_monte_carlo=float(f"{self.delta / 7:.12g}"))

    def risk_for(self, schema: Schema) -> Risk:
        """The risk that `risk` names. A class is given by its label, and found among the schema's."""
        name, _, value = self.risk.partition("=")
        if name in _CLASSIFYING_RISKS:
            return _CLASSIFYING_RISKS[name]()
        if name in _REGRESSION_RISKS:
            return _regression_risk(name, value)
        return risks.class_error(_class_number(value, schema))

    def describe(self) -> dict[str, Any]:
        """The options that identify a run in its folder, as its notes hold them under "recipe"."""
        recipe = dataclasses.asdict(self)
        recipe["name"] = "own data"
        recipe["prior_share"] = self.share
        recipe["hidden"] = self.hidden if self.is_tuned else self.sizes[0]
        # The seed is a note of its own.
        del recipe["seed"]
        # Training does not depend on it, so a run that was begun without it resumes with it.
        del recipe["independent"]
        return recipe


def _regression_risk(name: str, cap: str) -> Risk:
    try:
        amount = float(cap)
    except ValueError:
        raise InputError(f"Give the largest loss that counts, as in --risk {name}=10, not {cap!r}.") from None
    return _REGRESSION_RISKS[name](amount)


def _class_number(label: str, schema: Schema) -> int:
    matched = KEYS[schema.matching]
    classes = [matched(name) for name in schema.classes]
    if matched(label) not in classes:
        known = abridged([repr(name) for name in schema.classes], 10)
        raise InputError(f"The prior's rows have no class {label!r}, or too few of it. They have {known}.")
    return classes.index(matched(label))
