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
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.features import Batch, row_count, row_size, taken
from nonvacuous.inputs.frames import ColumnNames
from nonvacuous.inputs.groups import Groups

if TYPE_CHECKING:
    from nonvacuous.risks.differences import Excess
    from nonvacuous.risks.risk import Shape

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

    @property
    def sha256(self) -> str | None:
        """The hash of its checkpoint, if it is a pretrained model."""
        return None

    def check_fits(self, examples: Examples, groups: Groups, rows: Rows, columns: ColumnNames) -> None:
        """Refuse a bound on these rows, if it is known to have seen them or to read other columns."""

    def scores(self, excess: Excess, examples: Examples) -> NDArray[np.float32]:
        """Run it once on each example, and keep only what the excess needs of its outputs."""
        score = jax.jit(excess.reference_scores)
        scores = []
        seen = _Seen()
        for rows in chunked_rows(examples, excess.shape):
            x, labels = examples.take(rows)
            outputs = self._checked_outputs(x, excess, rows.start)
            if not rows.start:
                self._check_reads_rows_alone(x, outputs, excess)
            seen = seen.after(outputs)
            logits = as_one_logit(outputs, excess.shape).reshape(len(outputs), -1)
            scores.append(np.asarray(score(logits, labels)))
        if excess.classifies or excess.mixes:
            seen.check_are_logits(reads_confidence=excess.mixes)
        return np.concatenate(scores)

    def _checked_outputs(self, x: Batch, excess: Excess, first_row: int) -> NDArray[np.float32]:
        rows = row_count(x)
        shape = excess.shape
        try:
            with jax.default_matmul_precision("highest"), np.errstate(over="ignore"):
                # It gets a copy, since it may change its argument in place.
                outputs = np.asarray(self(jax.tree.map(np.array, x)), np.float32)
        except Exception as error:
            raise InputError(
                f"The reference must turn a batch of features into numbers: {first_line(error)}"
            ) from error
        if shape == (1,) and outputs.shape == (rows,):
            outputs = outputs[:, None]
        has_both_classes = excess.classifies and shape == (1,) and outputs.shape == (rows, 2)
        if outputs.shape != (rows, *shape) and not has_both_classes:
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

    def _check_reads_rows_alone(self, x: Batch, outputs: NDArray[np.float32], excess: Excess) -> None:
        for row in range(min(_TEST_ROWS, len(outputs))):
            alone = self._checked_outputs(taken(x, slice(row, row + 1)), excess, row)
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


def as_one_logit(outputs: Any, shape: Shape) -> Any:
    """Where the model has one output for two classes, take the difference of a reference's two."""
    return outputs[:, 1:] - outputs[:, :1] if shape == (1,) and outputs.shape[1:] == (2,) else outputs


class _Seen(NamedTuple):
    """The range of all the outputs so far, whether each was −1 or 1, and how many an example has."""

    lowest: float = math.inf
    highest: float = -math.inf
    are_signs: bool = True
    width: int = 0

    def after(self, outputs: NDArray[np.float32]) -> _Seen:
        are_signs = self.are_signs and bool((np.abs(outputs) == 1).all())
        return _Seen(
            min(self.lowest, outputs.min()), max(self.highest, outputs.max()), are_signs, outputs[0].size
        )

    def check_are_logits(self, reads_confidence: bool) -> None:
        """Refuse what may be something else. Read as logits, it would lose more than the reference does."""
        # A risk that reads only the class takes −1 and 1 rightly.
        if 0 <= self.lowest <= self.highest <= 1 or (self.are_signs and reads_confidence):
            raise InputError(
                "The reference's outputs look like labels or probabilities, but are read as logits, which "
                "would make it seem worse than it is. Return ln p for each class, in a column of its own."
            )
        has_one_sign = self.lowest >= 0 or self.highest <= 0
        if self.width == 1 and has_one_sign and self.lowest < self.highest:
            raise InputError(
                "The reference's one output never changes its sign, as ln p or a percentage never does, but "
                "the class is read from that sign. Return two columns: ln p of class 0, and of class 1. If "
                "it is a logit all the same, return 0 as the first column."
            )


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
