"""The fixed predictor that an excess risk is measured against, and the checks on what it returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.features import Batch, row_count, row_size, taken

if TYPE_CHECKING:
    from nonvacuous.risks.differences import Excess
    from nonvacuous.risks.risk import Risk, Shape

# A chunk has at most so many rows, and its features or outputs at most so many numbers.
_MAX_ROWS = 512
_MAX_FLOATS = 1 << 25
# So many rows are given to the reference alone too.
_TEST_ROWS = 3


class Reference:
    """A predictor that never saw the bound's examples. A subclass defines `__call__`, or its own `scores`."""

    def __call__(self, x: Batch) -> Any:
        """Its outputs on a batch of features, in the shape and the meaning of the model's."""
        raise InputError("This reference is scored on all the examples at once, and not on a batch.")

    @property
    def name(self) -> str:
        """What a certificate calls it, unless the user gives it a name."""
        return "the reference"

    def scores(self, excess: Excess, examples: Examples) -> NDArray[np.float32]:
        """Run it once on each example, and keep only what the excess needs of its outputs."""
        score = jax.jit(excess.reference_scores)
        scores = []
        looks = _Looks()
        for rows in chunked_rows(examples, excess.shape):
            x, labels = examples.take(rows)
            outputs = self._checked_outputs(x, excess.shape, rows.start)
            if not rows.start:
                self._check_reads_rows_alone(x, outputs, excess.shape)
            looks = looks.after(outputs)
            scores.append(np.asarray(score(outputs.reshape(len(outputs), -1), labels)))
        looks.check(excess.risk)
        return np.concatenate(scores)

    def _checked_outputs(self, x: Batch, shape: Shape, first_row: int) -> NDArray[np.float32]:
        rows = row_count(x)
        try:
            with jax.default_matmul_precision("highest"), np.errstate(over="ignore"):
                outputs = np.asarray(self(x), np.float32)
        except Exception as error:
            raise InputError(
                f"The reference must turn a batch of features into numbers: {first_line(error)}"
            ) from error
        if shape == (1,) and outputs.shape == (rows,):
            outputs = outputs[:, None]
        if outputs.shape != (rows, *shape):
            raise InputError(
                f"For a batch of {rows}, the reference returns the shape {outputs.shape}, but the model "
                f"{(rows, *shape)}. It must return logits as the model does, or the quantity, and not labels."
            )
        is_finite = np.isfinite(outputs).reshape(rows, -1).all(axis=1)
        if not is_finite.all():
            raise InputError(
                f"The reference's output for row {first_row + is_finite.argmin()} is not finite. If it is "
                "the logarithm of a probability, keep that away from 0 and 1."
            )
        return outputs

    def _check_reads_rows_alone(self, x: Batch, outputs: NDArray[np.float32], shape: Shape) -> None:
        for row in range(min(_TEST_ROWS, len(outputs))):
            alone = self._checked_outputs(taken(x, slice(row, row + 1)), shape, row)
            scale = np.median(np.abs(outputs[:_TEST_ROWS]))
            if not np.allclose(alone[0], outputs[row], rtol=1e-3, atol=1e-3 * scale):
                raise InputError(
                    "The reference gives an example other outputs in a batch than alone, as batch statistics "
                    "or randomness of its own do. For a posterior, use nv.stochastic_network."
                )


@dataclass(frozen=True, eq=False)
class FunctionReference(Reference):
    """A reference that is a user's function."""

    function: Callable[[Batch], Any] = field(repr=False)

    def __call__(self, x: Batch) -> Any:
        return self.function(x)


def chunked_rows(examples: Examples, shape: Shape, max_rows: int = _MAX_ROWS) -> Iterator[slice]:
    """Cut the rows into chunks whose features, and outputs of this shape, take little memory."""
    floats = max(math.prod(shape), row_size(examples.x))
    size = min(max(1, _MAX_FLOATS // floats), max_rows)
    return (slice(start, start + size) for start in range(0, len(examples.y), size))


class _Looks(NamedTuple):
    """What all the outputs so far could be, other than logits. Read as logits, those would lose too much."""

    probabilities: bool = True
    signs: bool = True

    def after(self, outputs: NDArray[np.float32]) -> _Looks:
        # Asking only while it is still in doubt spares a language model most passes over its logits.
        probabilities = self.probabilities and _are_probabilities(outputs)
        signs = self.signs and bool((np.abs(outputs) == 1).all())
        return _Looks(probabilities, signs)

    def check(self, risk: Risk) -> None:
        if not (risk.classifies or risk.reads_sequences):
            return
        # A risk that reads only the class takes −1 and 1 rightly.
        if self.probabilities or (self.signs and risk.reads_sequences):
            raise InputError(
                "The reference's outputs look like labels or probabilities, but are read as logits, which "
                "would make it seem worse than it is. Return logits: ln p for each class, or with one "
                "output ln(p/(1 − p)), which is negative for class 0."
            )


def _are_probabilities(outputs: NDArray[np.float32]) -> bool:
    if not 0 <= outputs.min() <= outputs.max() <= 1:
        return False
    return outputs.shape[-1] == 1 or bool(np.allclose(outputs.sum(axis=-1), 1, atol=0.02))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Paired:
    """Labels, each with the reference's score on it. Its rows are counted and selected as an array's are."""

    labels: Any
    reference: Any

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> Paired:
        return Paired(self.labels[rows], self.reference[rows])


def labels_of(targets: Any) -> Any:
    """The labels alone, of targets that may be `Paired`."""
    return targets.labels if isinstance(targets, Paired) else targets
