"""What a risk must provide: first to be certified, then to be trained on, and last to be put into words."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.rounding import significant_up
from nonvacuous.inputs.examples import Data, Examples, Rows
from nonvacuous.inputs.features import Batch
from nonvacuous.inputs.frames import ColumnNames
from nonvacuous.inputs.groups import Groups, Unit, shares

if TYPE_CHECKING:
    from nonvacuous.risks.smoothing import Outputs

Targets = NDArray[Any]
"""Labels in the form that a risk takes them, with one example to a row."""

Shape = tuple[int, ...]
"""That of one example's outputs: (outputs,), or (tokens, vocabulary)."""


@dataclass(frozen=True)
class Risk(ABC):
    """The expected loss of a prediction. Make one with a function of `nonvacuous.risks`.

    Attributes:
        name: What a certificate calls it.
        minimum, maximum: The range of the loss. The inequalities bound it after rescaling that to [0, 1].
        noun: What a table of figures calls the mean loss.
        classifies: The outputs stand for classes, and the targets are their numbers.
        reads_sequences: It takes outputs of the shape (tokens, vocabulary) too.
        zero_one: A row's loss is 1 for a mistake, and otherwise 0.
        by_class: It is the mean of the classes' risks, each of which is bounded apart.
        own: Its loss rests on a user's code, which a run folder cannot hold.
        suits_bernstein: Its losses usually lie far closer together than the ends of their range.
    """

    zero_one: ClassVar[bool] = False
    by_class: ClassVar[bool] = False
    own: ClassVar[bool] = False
    suits_bernstein: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def maximum(self) -> float: ...

    @property
    def minimum(self) -> float:
        return 0.0

    @property
    def width(self) -> float:
        return self.maximum - self.minimum

    @property
    def classifies(self) -> bool:
        return False

    @property
    def reads_sequences(self) -> bool:
        return False

    def rescaled(self, loss: Any) -> Any:
        """Take a loss from its range to [0, 1]."""
        return (loss - self.minimum) / self.width

    def in_units(self, rescaled: Any) -> Any:
        """The inverse of `rescaled`."""
        return self.minimum + self.width * rescaled

    # What is certified

    def sized(self, shape: Shape) -> Risk:
        """The risk for a model whose outputs have this shape. The range of the log-loss depends on that."""
        return self

    @property
    def shape(self) -> Shape:
        """The shape that it was `sized` for, if it keeps that."""
        return ()

    def like(self, stored: Risk) -> Risk:
        """The risk with what a stored one knows besides its settings, so that the two can be compared."""
        return self.sized(stored.shape)

    def check_outputs(self, outputs: int) -> None:  # noqa: B027
        """Refuse a model with so many outputs, if the risk has no meaning for it."""

    @abstractmethod
    def targets(self, data: Data, rows: int, outputs: int) -> Targets:
        """Check the labels of `data`, for so many rows and outputs, and put them into one form."""

    def check_reference(self, examples: Examples, groups: Groups, rows: Rows, columns: ColumnNames) -> None:  # noqa: B027
        """Refuse a bound on these rows of the examples, if its reference is seen not to fit them."""

    def loss_targets(self, examples: Examples) -> Any:
        """What the loss reads for each example: its label, and for an excess the reference's score too."""
        return examples.y

    def counted(self, targets: Targets) -> NDArray[np.bool_]:
        """Which examples the risk is taken over."""
        return np.ones(len(targets), bool)

    @abstractmethod
    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """The loss of logits of shape (examples, outputs), before it is clipped. It is never rounded down."""

    def clipped(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """The loss that is certified. It lies in the range, and what is not finite loses the `maximum`."""
        losses = jnp.asarray(self.losses(logits, targets), jnp.float32)
        return self.within_range(jnp.where(jnp.isfinite(logits).all(axis=-1), losses, jnp.inf))

    def within_range(self, losses: jax.Array) -> jax.Array:
        """Clip losses to the range. One that is not finite becomes the `maximum`."""
        maximum = float32_above(self.maximum)
        return jnp.where(
            jnp.isfinite(losses), jnp.clip(losses, float32_above(self.minimum), maximum), maximum
        )

    def lower_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """`clipped` for a reference's finite logits: never rounded up, or a gain over it could be false."""
        losses = jnp.asarray(self.losses(logits, targets), jnp.float32)
        return self.within_range_below(losses)

    def within_range_below(self, losses: jax.Array) -> jax.Array:
        """Clip losses to the range, rounding down. One that is not a number becomes the `minimum`."""
        minimum = -float32_above(-self.minimum)
        return jnp.where(jnp.isnan(losses), minimum, jnp.clip(losses, minimum, -float32_above(-self.maximum)))

    @abstractmethod
    def predictions(self, logits: jax.Array) -> jax.Array:
        """The answers that logits of shape (examples, outputs) stand for."""

    def answers(self, logits: jax.Array, x: Batch) -> jax.Array:
        """The certified predictor's answers to the features x, on which the model gives these logits."""
        return self.predictions(logits)

    # Training. No bound rests on these.

    @property
    def alone(self) -> Risk:
        """The risk without any reference, which an ordinary network is trained for."""
        return self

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

    def batch_loss_targets(self, x: Batch, labels: Any, rows: int, outputs: int) -> Any:
        """Likewise for `loss_targets`."""
        return self.batch_targets(labels, rows, outputs)

    @abstractmethod
    def smoothed_losses(self, outputs: Outputs, targets: jax.Array, temper: jax.Array | None) -> jax.Array:
        """A differentiable stand-in for a stochastic network's loss. A `temper` below 1 steepens it."""

    def smoothed_values(
        self, function: Callable[..., jax.Array], losses: jax.Array, targets: Any
    ) -> jax.Array:
        """A stand-in for a function of the loss, given that for the loss. Past the range, it is a tangent."""
        inside = jnp.clip(losses, self.minimum, self.maximum)
        value, rise = jax.jvp(function, (inside,), (losses - inside,))
        return jnp.asarray(value + rise)

    @abstractmethod
    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        """What an ordinary network trains on, where `scale` is that of `standardisation`."""

    def standardisation(self, targets: Targets) -> tuple[float, float]:
        """A centre and a scale in which the outputs that these targets call for are about 1."""
        return 0.0, 1.0

    # Describing. No bound rests on these either.

    @property
    def noun(self) -> str:
        return "Loss"

    @property
    def measure(self) -> str:
        """What a sentence calls the mean loss, with its article."""
        return f"a mean {self.name}"

    @property
    def assumptions(self) -> list[str]:
        """What a certificate must say about it."""
        return []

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

    def reference_losses(self, targets: Any) -> Any:
        """Each example's loss under the reference, if there is one."""
        return None

    def guessing(self, loss: float, unit: Unit) -> str:
        """A sentence on the best constant answer, which has this mean loss."""
        return f"The best constant answer scores {self.shown(loss)} on the bound's {unit}s."


def float32_above(values: Any) -> NDArray[np.float32]:
    """The least float32 numbers that are not below these."""
    nearest = np.asarray(values, np.float32)
    is_below = nearest < np.asarray(values, np.float64)
    return np.where(is_below, np.nextafter(nearest, np.float32(np.inf)), nearest)


def exactly(value: float) -> str:
    """Write a setting, such as a cap, with all its digits."""
    return f"{value:,}".removesuffix(".0")


def population(unit: Unit, which: str = "") -> str:
    """Name what a risk is taken over. `which` narrows it, as " of class 1" does."""
    return f"new examples{which}" if unit == "example" else f"a random row{which} of a new group"
