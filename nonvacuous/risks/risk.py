"""What a risk must provide: first to be certified, then to be trained on, and last to be put into words."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.rounding import significant_up
from nonvacuous.inputs.examples import Data
from nonvacuous.inputs.groups import Groups, Unit, shares

if TYPE_CHECKING:
    from nonvacuous.risks.smoothing import Outputs

Targets = NDArray[Any]
"""Labels in the form that a risk takes them, with one example to a row."""


@dataclass(frozen=True)
class Risk(ABC):
    """The expected loss of a prediction. Make one with a function of `nonvacuous.risks`.

    Attributes:
        name: What a certificate calls it.
        maximum: The largest loss. The inequalities bound the risk after dividing it by this.
        noun: What a table of figures calls the mean loss.
        classifies: The outputs stand for classes, and the targets are their numbers.
        zero_one: A row's loss is 1 for a mistake, and otherwise 0.
        by_class: It is the mean of the classes' risks, each of which is bounded apart.
        own: Its loss is a user's code, which a run folder cannot hold.
    """

    noun: ClassVar[str] = "Loss"
    classifies: ClassVar[bool] = False
    zero_one: ClassVar[bool] = False
    by_class: ClassVar[bool] = False
    own: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def maximum(self) -> float: ...

    # What is certified

    def check_outputs(self, outputs: int) -> None:  # noqa: B027
        """Refuse a model with so many outputs, if the risk has no meaning for it."""

    @abstractmethod
    def targets(self, data: Data, rows: int, outputs: int) -> Targets:
        """Check the labels of `data`, for so many rows and outputs, and put them into one form."""

    def counted(self, targets: Targets) -> NDArray[np.bool_]:
        """Which examples the risk is taken over."""
        return np.ones(len(targets), bool)

    @abstractmethod
    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """The loss of logits of shape (examples, outputs), before it is clipped. It is never rounded down."""

    def clipped(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """The loss that is certified. It lies in [0, `maximum`], which is the loss of what is not finite."""
        losses = jnp.asarray(self.losses(logits, targets), jnp.float32)
        maximum = float32_above(self.maximum)
        is_finite = jnp.isfinite(logits).all(axis=-1) & jnp.isfinite(losses)
        return jnp.where(is_finite, jnp.clip(losses, 0, maximum), maximum)

    @abstractmethod
    def predictions(self, logits: jax.Array) -> jax.Array:
        """The answers that logits of shape (examples, outputs) stand for."""

    # Training. No bound rests on these.

    @property
    def trained(self) -> Risk:
        """The risk that training minimises in its place."""
        return self

    def row_weights(self, targets: Targets, groups: Groups) -> NDArray[np.float32]:
        """Each row's weight in the risk on all of them. Their mean is 1."""
        weights = shares(groups, len(targets))
        return np.asarray(weights / weights.mean(), np.float32)

    @abstractmethod
    def batch_targets(self, labels: jax.Array, rows: int, outputs: int) -> jax.Array:
        """The conversion of `targets` inside compiled code, where only shapes can be checked."""

    @abstractmethod
    def smoothed_losses(self, outputs: Outputs, targets: jax.Array, temper: jax.Array | None) -> jax.Array:
        """A differentiable stand-in for a stochastic network's loss. A `temper` below 1 steepens it."""

    @abstractmethod
    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        """What an ordinary network trains on, where `scale` is that of `standardisation`."""

    def standardisation(self, targets: Targets) -> tuple[float, float]:
        """A centre and a scale in which the outputs that these targets call for are about 1."""
        return 0.0, 1.0

    # Describing. No bound rests on these either.

    def describe(self) -> dict[str, Any]:
        """Its name, its maximum and its settings, as a certificate stores them."""
        return {"name": self.name, "maximum": self.maximum, **vars(self)}

    def shown(self, value: float, *, upper: bool = False) -> str:
        """Write an amount of it with four significant digits. An `upper` bound is rounded up."""
        if not upper:
            value = float(f"{value:.4g}")
        return f"{significant_up(value, 4):,f}"

    @abstractmethod
    def phrase(self, bound: str, unit: Unit) -> str:
        """What a predictor does if its risk is at most `bound`, to follow "the network" in a sentence."""

    @abstractmethod
    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        """The weighted sum of the losses of the best constant answer, for comparison."""

    def guessing(self, loss: float, unit: Unit) -> str:
        """A sentence on the best constant answer, which has this mean loss."""
        return f"The best constant answer scores {self.shown(loss)} on the bound's {unit}s."


def float32_above(values: Any) -> NDArray[np.float32]:
    """The least float32 numbers that are not below these."""
    nearest = np.asarray(values, np.float32)
    is_below = nearest < np.asarray(values, np.float64)
    return np.where(is_below, np.nextafter(nearest, np.float32(np.inf)), nearest)


def population(unit: Unit, which: str = "") -> str:
    """Name what a risk is taken over. `which` narrows it, as " of class 1" does."""
    return f"new examples{which}" if unit == "example" else f"a random row{which} of a new group"
