"""The 0-1 error within one class, and its mean over the classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError
from nonvacuous.inputs.groups import Groups, Unit, shares
from nonvacuous.risks.risk import Risk, Targets, population
from nonvacuous.risks.zero_one import ZeroOneError, error_phrase


@dataclass(frozen=True)
class ClassError(ZeroOneError):
    """The error among the examples of the class `label`. For one output, −1 is another name for class 0."""

    label: Any

    name = "class-error"

    def __post_init__(self) -> None:
        label = np.asarray(self.label)
        is_number = label.shape == () and label.dtype.kind in "biuf"
        if not (is_number and -1 <= label < 2**31 and label % 1 == 0):
            raise InputError(f"The class must be given by its number, such as 1, not as {self.label!r}.")
        object.__setattr__(self, "label", int(label))

    def check_outputs(self, outputs: int) -> None:
        lowest = -1 if outputs == 1 else 0
        highest = max(2, outputs) - 1
        if not lowest <= self.label <= highest:
            raise InputError(f"There is no class {self.label}: the model has the classes 0 to {highest}.")

    def counted(self, targets: Targets) -> NDArray[np.bool_]:
        return np.asarray(targets == max(self.label, 0))

    @property
    def trained(self) -> Risk:
        # Training on this class's error alone would learn always to answer this class.
        return BalancedError()

    def phrase(self, bound: str, unit: Unit) -> str:
        return error_phrase(bound, unit, f" of class {self.label}")

    def guessing(self, loss: float, unit: Unit) -> str:
        return (
            f"Always answering class {self.label} would score 0, so read it beside the other classes' errors."
        )


class BalancedError(ZeroOneError):
    """The mean of the classes' errors, so that a rare class counts as much as a common one."""

    name = "balanced-error"
    by_class = True

    def row_weights(self, targets: Targets, groups: Groups) -> NDArray[np.float32]:
        _, classes = np.unique(targets, return_inverse=True)
        weights = shares(groups, len(targets), targets)
        weights = weights / np.bincount(classes, weights)[classes]
        return np.asarray(weights / weights.mean(), np.float32)

    def phrase(self, bound: str, unit: Unit) -> str:
        return (
            f"has a balanced error, the mean of its classes' errors, of at most {bound} on {population(unit)}"
        )

    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        return float(weights.sum() * (1 - 1 / max(2, outputs)))

    def guessing(self, loss: float, unit: Unit) -> str:
        return f"Always guessing one class has a balanced error of {loss:.2%}."
