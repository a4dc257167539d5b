"""A user's own loss, and a smooth form of it that asks nothing more of them."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from numpy.typing import NDArray

from nonvacuous.bounds.inequality import NAME
from nonvacuous.core.errors import InputError, checked_amount, first_line
from nonvacuous.inputs.arrays import working_dtype
from nonvacuous.inputs.examples import Data, numeric_targets
from nonvacuous.inputs.groups import Unit
from nonvacuous.risks.risk import Outputs, Risk, Targets, leaky_cap, population
from nonvacuous.risks.zero_one import smoothing

Function = Callable[[jax.Array, jax.Array], Any]
"""(one example's outputs, its label) → its loss."""

# The part of the labels' range that rounding to float32 may lose.
_COARSEST = 1e-4
_POINTS, _ANSWERS, _CERTAIN = 32, 65, 30.0


@dataclass(frozen=True)
class OwnLoss(Risk):
    """See `nonvacuous.risks.custom`. Read from a run folder, it has no `function`."""

    called: str
    most: float
    function: Function | None = field(default=None, repr=False)
    smooth: Function | None = field(default=None, repr=False)

    own = True

    def __post_init__(self) -> None:
        if not (isinstance(self.called, str) and re.match(NAME, self.called)):
            raise InputError(f"A risk needs a short, plain name, unlike {self.called!r}.")
        object.__setattr__(self, "most", checked_amount("maximum", self.most))

    @property
    def name(self) -> str:
        return self.called

    @property
    def maximum(self) -> float:
        return self.most

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "maximum": self.maximum, "own": True}

    def targets(self, data: Data, rows: int, outputs: int) -> Targets:
        given = numeric_targets(data[1], rows)
        y = given.astype(working_dtype(given))
        if given.dtype.kind == "f":
            lost, spread = np.abs(y - given).mean(axis=0), np.ptp(given, axis=0)
            if np.any((lost > _COARSEST * spread) & (spread > 0)):
                raise InputError(
                    "The labels are too large for float32 to tell them apart finely. "
                    "Subtract a constant that you knew beforehand."
                )
        jax.eval_shape(lambda *each: self.losses(*each), np.zeros((1, outputs), np.float32), y[:1])
        return y

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return jax.vmap(functools.partial(self._one, self.function))(logits, targets)

    def _one(self, function: Function | None, outputs: jax.Array, label: jax.Array) -> jax.Array:
        """Apply the function to one example, which is given a batch axis if it cannot do without."""
        if function is None:
            raise InputError(f"The risk {self.name!r} is its author's own. Pass it as risk=.")
        faults = []
        for arguments in ((outputs, label), (outputs[None], label[None])):
            try:
                with jax.default_matmul_precision("highest"):
                    return jnp.asarray(function(*arguments), jnp.float32).reshape(())
            except Exception as error:
                faults.append(error)
        raise InputError(
            f"The risk {self.name!r} must give one number, in jax.numpy, from one example's outputs of shape "
            f"{outputs.shape} and its label of shape {label.shape}: {first_line(faults[0])}"
        ) from faults[0]

    def predictions(self, logits: jax.Array) -> jax.Array:
        return logits

    def constant_loss(self, targets: Targets, weights: NDArray[np.float64], outputs: int) -> float:
        """Try the targets' quantiles, 0, and certainty of each class. A better answer may exist."""
        flat, certain = targets.reshape(len(targets), -1).astype(np.float32), np.eye(outputs)[:_ANSWERS]
        answers = [np.zeros((1, outputs)), _CERTAIN * certain, -_CERTAIN * certain]
        if flat.shape[1] in (1, outputs):
            quantiles = np.quantile(flat, np.linspace(0, 1, _ANSWERS), axis=0)
            answers.append(np.vstack([quantiles, flat.mean(axis=0)]) * np.ones(outputs))

        def total(answer: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
            return jnp.sum(weights * self.clipped(jnp.broadcast_to(answer, (len(flat), outputs)), targets))

        totals = jax.jit(lambda each, *rest: jax.lax.map(lambda one: total(one, *rest), each))
        return float(totals(np.vstack(answers).astype(np.float32), targets, weights.astype(np.float32)).min())

    def batch_targets(self, labels: jax.Array, rows: int, outputs: int) -> jax.Array:
        if (labels := jnp.asarray(labels)).shape[:1] != (rows,):
            raise InputError(f"The batch has {rows} rows of features, but labels of shape {labels.shape}.")
        return labels.astype(working_dtype(labels))

    def smoothed_losses(self, outputs: Outputs, targets: jax.Array, temper: jax.Array | None) -> jax.Array:
        """The function itself with a leaky cap; or, if it has no slope anywhere, its mean under noise."""
        one = functools.partial(self._one, self.smooth or self.function)
        if _has_slope(one, outputs.logits[0], targets[0]):
            ratios = jax.vmap(one)(outputs.logits, targets) / self.maximum
            return self.maximum * leaky_cap(jnp.maximum(ratios, 0), temper)
        deviation = smoothing(outputs.mean) if outputs.deviation is None else outputs.deviation + 1e-12
        if temper is not None:
            # Wider noise lets an example that is far on the wrong side feel the boundary.
            deviation += (1 - temper) * jax.lax.stop_gradient(jnp.abs(outputs.mean).mean())
        return jax.vmap(functools.partial(self._under_noise, one))(outputs.mean, deviation, targets)

    def _under_noise(
        self, one: Function, mean: jax.Array, deviation: jax.Array, label: jax.Array
    ) -> jax.Array:
        """The mean loss at fixed points of N(mean, deviation²). Its gradient is the score function's."""
        half = np.random.default_rng(0).normal(size=(_POINTS, len(mean))).astype(np.float32)
        points = jax.lax.stop_gradient(mean + deviation * np.vstack([half, -half]) / half.std(axis=0))
        losses = jnp.nan_to_num(jax.vmap(one, (0, None))(points, label), nan=self.maximum)
        log_density = -jnp.sum(((points - mean) / deviation) ** 2, axis=1) / 2
        weights = jax.nn.softmax(log_density - jax.lax.stop_gradient(log_density))
        return weights @ jnp.clip(losses, 0, self.maximum)

    def fitting_losses(self, logits: jax.Array, targets: jax.Array, scale: float) -> jax.Array:
        # Without noise of its own a network needs the whole leak.
        return self.smoothed_losses(Outputs(logits, logits, None), targets, jnp.float32(0)) / self.maximum

    def phrase(self, bound: str, unit: Unit) -> str:
        most = f"{self.maximum:,}".removesuffix(".0")
        return f"has a mean {self.name}, clipped to [0, {most}], of at most {bound} on {population(unit)}"

    def guessing(self, loss: float, unit: Unit) -> str:
        return f"The best constant answer that was tried scores {self.shown(loss)} on the bound's {unit}s."


def _has_slope(function: Function, outputs: jax.Array, label: jax.Array) -> bool:
    """Whether the function's derivative in the outputs can be other than 0."""

    def change(direction: jax.Array, outputs: jax.Array, label: jax.Array) -> Any:
        return jax.jvp(lambda each: function(each, label), (outputs,), (direction,))[1]

    try:
        program = jax.make_jaxpr(change)(outputs, outputs, label)
    except ValueError:
        # A callback has no derivative.
        return False
    return bool(dce_jaxpr(program.jaxpr, [True])[1][0])
