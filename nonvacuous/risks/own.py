"""A user's own loss, and a smooth form of it that asks nothing more of them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, checked_amount, first_line, is_plain_name
from nonvacuous.core.tracing import depends_on_first_argument
from nonvacuous.inputs.arrays import working_dtype
from nonvacuous.inputs.examples import Data, numeric_targets
from nonvacuous.inputs.groups import Unit
from nonvacuous.risks.risk import Risk, Shape, Targets, exactly, population
from nonvacuous.risks.smoothing import Outputs, leaky_cap, smoothing_deviation

LossFunction = Callable[[jax.Array, jax.Array], Any]
"""(one example's outputs, its label) → its loss."""

# The share of the labels' range that rounding to float32 may lose.
_MAX_ROUNDING = 1e-4
# The least width of a loss's range, as a share of its distance from 0. Float32 could not resolve less.
_MIN_WIDTH = 0.01
# A loss without a slope is averaged over so many pairs of opposite points.
_NOISE_PAIRS = 32
# The constant answers that are tried: so many quantiles, and so many classes with this logit.
_CONSTANT_ANSWERS = 65
_CERTAIN_LOGIT = 30.0
_MAX_CONSTANT_FLOATS = 1 << 24


@dataclass(frozen=True)
class OwnLoss(Risk):
    """The mean of a user's function, clipped to [`minimum`, `maximum`]. A stored one has no function."""

    given_name: str
    given_maximum: float
    function: LossFunction | None = field(default=None, repr=False)
    smooth: LossFunction | None = field(default=None, repr=False)
    given_minimum: float = 0.0
    outputs: Shape = field(default=(), repr=False, compare=False)

    own = True
    reads_sequences = True

    def __post_init__(self) -> None:
        if not is_plain_name(self.given_name):
            raise InputError(f"A risk needs a short, plain name, unlike {self.given_name!r}.")
        minimum = _checked_number("minimum", self.given_minimum)
        if minimum == 0:
            maximum = checked_amount("maximum", self.given_maximum)
        else:
            maximum = _checked_number("maximum", self.given_maximum)
            if not maximum - minimum >= max(_MIN_WIDTH * abs(minimum), 1e-15):
                raise InputError(f"maximum, {maximum}, must lie clearly above minimum, {minimum}.")
        object.__setattr__(self, "given_minimum", minimum)
        object.__setattr__(self, "given_maximum", maximum)

    @property
    def name(self) -> str:
        return self.given_name

    @property
    def maximum(self) -> float:
        return self.given_maximum

    @property
    def minimum(self) -> float:
        return self.given_minimum

    def sized(self, shape: Shape) -> Risk:
        return replace(self, outputs=shape) if len(shape) > 1 else self

    def targets(self, data: Data, rows: int, outputs: int) -> Targets:
        given = numeric_targets(data[1], rows)
        y = given.astype(working_dtype(given))
        if given.dtype.kind == "f":
            rounding = np.abs(y - given).mean(axis=0)
            spread = np.ptp(given, axis=0)
            if np.any((rounding > _MAX_ROUNDING * spread) & (spread > 0)):
                raise InputError(
                    "The labels are too large for float32 to tell them apart finely. "
                    "Subtract a constant that you knew beforehand."
                )
        # Trace the function now, to refuse a faulty one before any work. The lambda avoids JAX's cache.
        jax.eval_shape(lambda *each: self.losses(*each), np.zeros((1, outputs), np.float32), y[:1])
        return y

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return jax.vmap(functools.partial(self._of_one_example, self.function))(logits, targets)

    def _of_one_example(
        self, function: LossFunction | None, outputs: jax.Array, label: jax.Array
    ) -> jax.Array:
        if function is None:
            raise InputError(f"The risk {self.name!r} is its author's own. Pass it as risk=.")
        outputs = outputs.reshape(self.outputs or -1)
        try:
            with jax.default_matmul_precision("highest"):
                return jnp.asarray(function(outputs, label), jnp.float32).reshape(())
        except Exception as error:
            raise InputError(
                f"The risk {self.name!r} must give one number, in jax.numpy, from one example's outputs of "
                f"shape {outputs.shape} and its label of shape {label.shape}: {first_line(error)}"
            ) from error

    def predictions(self, logits: jax.Array) -> jax.Array:
        return logits.reshape(-1, *self.outputs) if self.outputs else logits

    # Training

    def batch_targets(self, labels: jax.Array, rows: int, outputs: int) -> jax.Array:
        labels = jnp.asarray(labels)
        if labels.shape[:1] != (rows,):
            raise InputError(f"The batch has {rows} rows of features, but labels of shape {labels.shape}.")
        return labels.astype(working_dtype(labels))

    def smoothed_losses(self, outputs: Outputs, targets: jax.Array, temper: jax.Array | None) -> jax.Array:
        """The function itself with a leaky cap; or, if it has no slope anywhere, its mean under noise."""
        loss = functools.partial(self._of_one_example, self.smooth or self.function)
        if _has_slope(loss, outputs.logits[0], targets[0]):
            ratios = self.rescaled(jax.vmap(loss)(outputs.logits, targets))
            return jnp.asarray(self.in_units(leaky_cap(jnp.maximum(ratios, 0), temper)))
        deviation = smoothing_deviation(outputs) if outputs.deviation is None else outputs.deviation + 1e-12
        if temper is not None:
            # Wider noise gives a gradient to an example that is far on the wrong side of the boundary.
            deviation += (1 - temper) * jax.lax.stop_gradient(jnp.abs(outputs.mean).mean())
        return jax.vmap(functools.partial(self._under_noise, loss))(outputs.mean, deviation, targets)

    def _under_noise(
        self, loss: LossFunction, mean: jax.Array, deviation: jax.Array, label: jax.Array
    ) -> jax.Array:
        """The mean loss at fixed points of N(mean, deviation²). Its gradient is the score function's."""
        half = np.random.default_rng(0).normal(size=(_NOISE_PAIRS, len(mean))).astype(np.float32)
        points = jax.lax.stop_gradient(mean + deviation * np.vstack([half, -half]) / half.std(axis=0))
        losses = jnp.nan_to_num(jax.vmap(loss, (0, None))(points, label), nan=self.maximum)
        log_density = -jnp.sum(((points - mean) / deviation) ** 2, axis=1) / 2
        # These weights are all equal, but carry the density's gradient.
        weights = jax.nn.softmax(log_density - jax.lax.stop_gradient(log_density))
        return weights @ jnp.clip(losses, self.minimum, self.maximum)

    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        # A network without noise needs the steepest slope beyond the cap, which a temper of 0 gives.
        losses = self.smoothed_losses(Outputs(logits, logits, None), targets, jnp.float32(0))
        return jnp.asarray(self.rescaled(losses))

    # Describing

    def describe(self) -> dict[str, Any]:
        minimum = {"minimum": self.minimum} if self.minimum else {}
        return {"name": self.name, "maximum": self.maximum, **minimum, "own": True}

    @property
    def assumptions(self) -> list[str]:
        return [
            f"The risk {self.name!r} is its author's own function of the outputs and the label, both in 32 "
            "bits. It does not depend on these examples."
        ]

    @property
    def measure(self) -> str:
        return f"a mean {self.name}, clipped to [{exactly(self.minimum)}, {exactly(self.maximum)}],"

    def phrase(self, bound: str, unit: Unit) -> str:
        return f"has {self.measure} of at most {bound} on {population(unit)}"

    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        """The least total among the answers that are tried. A better answer may exist."""
        answers = np.zeros((1, outputs), np.float32) if self.outputs else _constant_answers(targets, outputs)

        @jax.jit
        def totals(answers: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
            def total(answer: jax.Array) -> jax.Array:
                def loss(target: jax.Array) -> jax.Array:
                    return self.clipped(answer[None], target[None])[0]

                rows_at_once = max(1, _MAX_CONSTANT_FLOATS // outputs)
                return jnp.sum(weights * jax.lax.map(loss, targets, batch_size=rows_at_once))

            return jnp.asarray(jax.lax.map(total, answers))

        return float(totals(answers, targets, weights.astype(np.float32)).min())

    def guessing(self, loss: float, unit: Unit) -> str:
        return f"The best constant answer that was tried scores {self.shown(loss)} on the bound's {unit}s."


def _checked_number(name: str, value: Any) -> float:
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not (isinstance(number, int | float) and abs(number) <= 1e15):
        raise InputError(f"{name} must be a number from −1e15 to 1e15, not {value!r}.")
    return float(number)


def _constant_answers(targets: Targets, outputs: int) -> NDArray[np.float32]:
    """Rows of outputs to try: 0, certainty for or against each class, and the targets' quantiles and mean."""
    certain = _CERTAIN_LOGIT * np.eye(min(outputs, _CONSTANT_ANSWERS), outputs)
    answers = [np.zeros((1, outputs)), certain, -certain]
    flat = targets.reshape(len(targets), -1).astype(np.float32)
    if flat.shape[1] in (1, outputs):
        quantiles = np.quantile(flat, np.linspace(0, 1, _CONSTANT_ANSWERS), axis=0)
        answers.append(np.vstack([quantiles, flat.mean(axis=0)]) * np.ones(outputs))
    return np.vstack(answers).astype(np.float32)


def _has_slope(loss: LossFunction, outputs: jax.Array, label: jax.Array) -> bool:
    """Whether the loss's derivative in the outputs can be other than 0."""

    def derivative(direction: jax.Array, outputs: jax.Array, label: jax.Array) -> Any:
        return jax.jvp(lambda each: loss(each, label), (outputs,), (direction,))[1]

    try:
        return depends_on_first_argument(derivative, outputs, outputs, label)
    except ValueError:
        # A callback has no derivative.
        return False
