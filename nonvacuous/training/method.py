"""The choices that define the PAC-Bayes objective. None of them can make a certificate false."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from nonvacuous.bounds.choice import InequalityChoice, as_inequality
from nonvacuous.bounds.inequality import DEFAULT_DELTA, Constants, Inequality, Setting
from nonvacuous.bounds.relaxations import INEQUALITIES
from nonvacuous.core.errors import InputError, check_choice, check_count
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.smoothing import Outputs, cross_entropy_in_bits, on_known_classes
from nonvacuous.training.basis import Eigenbasis
from nonvacuous.training.coordinates import Coordinates
from nonvacuous.training.forward import TrainingSampler

LossName = Literal["smoothed", "logistic", "cross-entropy"]
Loss = Callable[[jax.Array, jax.Array], jax.Array]
"""(logits, labels) → each example's loss, in the risk's units."""
Trains = Literal["both", "mean", "variance"]

DEFAULT_BASIS = Eigenbasis()
DEFAULT_TEMPERING_STEPS = 1000
_MIN_TEMPER = 0.02


@dataclass(frozen=True)
class Method:
    """The choices of `nonvacuous.objective`, which describes them, checked and held as one value."""

    loss: LossName | Loss = "smoothed"
    inequality: InequalityChoice = "kl"
    basis: Eigenbasis | None = DEFAULT_BASIS
    sampler: TrainingSampler = "auto"
    coordinates: Coordinates = "whitened"
    delta: float = DEFAULT_DELTA
    constants: Constants = "maurer"
    tempering_steps: int = DEFAULT_TEMPERING_STEPS
    trains: Trains = "both"

    def __post_init__(self) -> None:
        if not callable(self.loss):
            check_choice("loss", self.loss, get_args(LossName))
        # Any objective gives a valid posterior, so an inequality is probed only when it certifies.
        as_inequality(self.inequality, INEQUALITIES)
        if not isinstance(self.basis, Eigenbasis | None):
            raise InputError(f"basis must be an Eigenbasis or None, not {self.basis!r}.")
        check_choice("coordinates", self.coordinates, get_args(Coordinates))
        check_count("tempering_steps", self.tempering_steps, minimum=0)
        check_choice("trains", self.trains, get_args(Trains))

    def check_risk(self, risk: Risk) -> None:
        """Refuse a classifier's loss for a risk that has no classes."""
        if risk.alone != risk and self.loss != "smoothed":
            raise InputError("An excess is trained on its own smooth form. Leave out loss=.")
        if not (risk.classifies or self.loss == "smoothed" or callable(self.loss)):
            raise InputError(
                f"The loss {self.loss!r} is a classifier's, and does not fit the risk {risk.name!r}."
            )

    @property
    def untrained(self) -> str | None:
        """The field of `Trainable` that stays at its start, if there is one."""
        return {"mean": "spread", "variance": "location"}.get(self.trains)

    @property
    def beta(self) -> float | None:
        """Catoni's β, if the inequality is his at one that was fixed beforehand."""
        return as_inequality(self.inequality, INEQUALITIES).fixed_beta

    @property
    def functions(self) -> Sequence[Callable[[jax.Array], Any]]:
        """The functions of the rescaled loss whose means the inequality takes, if it has any."""
        return as_inequality(self.inequality, INEQUALITIES).functions

    def values(self, rescaled: jax.Array) -> jax.Array:
        """What the inequality takes the mean of: each example's rescaled loss, or its functions' values."""
        if not self.functions:
            return rescaled
        return jnp.stack([jax.vmap(function)(rescaled) for function in self.functions], dtype=jnp.float32)

    def bound(self, error: jax.Array, nats: jax.Array, setting: Setting) -> jax.Array:
        """The chosen inequality, where `nats` is KL plus the prior's selection cost."""
        inequality = as_inequality(self.inequality, INEQUALITIES)
        return jnp.asarray(inequality.estimate(error, nats + inequality.cost, setting), jnp.float32)

    def losses(self, risk: Risk, outputs: Outputs, targets: jax.Array, step: jax.Array) -> jax.Array:
        """Each example's loss at a step of training, in the risk's units."""
        if self.loss == "smoothed":
            return risk.smoothed_losses(outputs, targets, self._temper(step))
        if callable(self.loss):
            own = functools.partial(self.loss, outputs.logits)
            return on_known_classes(own, targets) if risk.classifies else own(targets)
        in_bits = functools.partial(cross_entropy_in_bits, outputs.logits)
        return risk.maximum * on_known_classes(in_bits, targets)

    def _temper(self, step: jax.Array) -> jax.Array | None:
        if not self.tempering_steps:
            return None
        return jnp.clip(step.astype(jnp.float32) / self.tempering_steps, _MIN_TEMPER, 1)

    def settings(self) -> dict[str, object]:
        """The choices as a checkpoint stores them. A user's own function is told apart by its trace."""
        settings: dict[str, object] = {}
        for name, value in vars(self).items():
            is_own = callable(value) or isinstance(value, Inequality)
            settings[name] = "custom" if is_own else repr(value)
        if self.beta is not None:
            settings["beta"] = self.beta
        return settings
