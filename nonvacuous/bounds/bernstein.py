"""The unexpected Bernstein inequality (Mhammedi, Grünwald and Guedj 2019), for a loss with a small spread.

Let the loss X be rescaled to [0, 1]. For a centre m < 1 and a u in (0, 1), put

    η = u/(1 − m),   ϑ = (−ln(1 − u) − u)/u²,   g(X) = X + ηϑ(X − m)².

Then with probability 1 − δ, for all posteriors, E[X] ≤ mean(g) + (KL + C + ln(1/δ))/(ηn).
Both m and u lie on grids, which are charged.

An ordinary network's losses are known, so its bound is the least on the grids. A stochastic network's mean
of g is estimated by Monte Carlo, so a pilot run fixes m and u before the trials.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.inequality import Inequality, Setting
from nonvacuous.bounds.rounding import as_bound

_CENTRES = np.arange(64) / 64
# The odds u/(1 − u) rise by equal factors, from u = 0.0046 to 0.95.
_US = np.round(1 / (1 + 2 ** (7.75 - 0.8 * np.arange(16))), 4)
# Adding this covers the rounding of means that enter with a negative sign, which were rounded up too.
_MARGIN = 1e-8


class Parameters(NamedTuple):
    """A centre m and a u, or arrays of them."""

    centre: Any
    u: Any

    @property
    def eta(self) -> Any:
        return self.u / (1 - self.centre)

    @property
    def curvature(self) -> Any:
        """ηϑ."""
        return self.eta * (-np.log1p(-self.u) - self.u) / self.u**2

    @property
    def lower(self) -> Any:
        """The loss in [0, 1] at which g is least."""
        return np.maximum(self.centre - 1 / (2 * self.curvature), 0)

    def g(self, loss: Any) -> Any:
        return loss + self.curvature * (loss - self.centre) ** 2

    def mean_of_g(self, xp: ModuleType, moments: Any) -> Any:
        """The mean of g, from those of X and X²."""
        first, second = moments
        spread = xp.maximum(second - 2 * self.centre * first + self.centre**2, 0)
        return first + self.curvature * (spread + _MARGIN)

    def bound(self, xp: ModuleType, mean_of_g: Any, nats: Any, n: float, delta: float) -> Any:
        return mean_of_g + xp.maximum(nats - math.log(delta), 0) / (self.eta * n)


_GRID = Parameters(*(each.ravel() for each in np.meshgrid(_CENTRES, _US)))


def _grid_point(index: Any) -> Parameters:
    return Parameters(float(_GRID.centre[index]), float(_GRID.u[index]))


def _bounds_on_the_grid(xp: ModuleType, moments: Any, nats: Any, n: float, delta: float) -> Any:
    return _GRID.bound(xp, _GRID.mean_of_g(xp, moments), nats, n, delta)


def _least_on_the_grid(moments: Any, nats: Any, n: float, delta: float) -> Any:
    return jnp.min(_bounds_on_the_grid(jnp, moments, nats, n, delta))


class Bernstein(Inequality):
    """The least bound on the grids. It reads the means of X and X², which must be exact."""

    is_theorem = True
    needs_pilot = True

    def values(self, losses: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.stack([losses, losses**2])

    def bound(self, error: Any, nats: float, setting: Setting) -> float:
        parameters, mean_of_g = self._applied(error, nats, setting)
        bound = parameters.bound(np, mean_of_g, nats, setting.n, setting.delta)
        # A stored record is in the risk's units, and converting to those rounds.
        return as_bound(min(1, bound + 1e-12))

    def _applied(self, means: Sequence[float], nats: float, setting: Setting) -> tuple[Parameters, float]:
        """The parameters that give the bound, and the mean of their g."""
        parameters = _grid_point(_bounds_on_the_grid(np, means, nats, setting.n, setting.delta).argmin())
        return parameters, float(parameters.mean_of_g(np, means))

    def after_pilot(
        self, means: Sequence[float], nats: float, setting: Setting, trials: Setting
    ) -> Inequality:
        """The form for Monte Carlo, at the m and u that promise the least bound with the trials' slack."""
        mean_of_g = _GRID.mean_of_g(np, means)
        room_below = np.maximum(mean_of_g - _GRID.g(_GRID.lower), 0)
        room_above = np.maximum(_GRID.g(1) - mean_of_g, 0)
        complexity = -math.log(trials.delta) / trials.n
        slack = np.sqrt(2 * room_below * room_above * complexity) + room_above * complexity
        bounds = _GRID.bound(np, mean_of_g + slack, nats, setting.n, setting.delta)
        return _sampled_at(_grid_point(bounds.argmin()))

    def confidence_cost(self, setting: Setting) -> float:
        return -math.log(setting.delta)

    def record(
        self, means: Sequence[float], nats: float, setting: Setting, minimum: float, maximum: float
    ) -> dict[str, float]:
        """What a certificate stores of it, in the units of a risk with this range."""
        parameters, mean_of_g = self._applied(means, nats, setting)
        amounts = {"centre": parameters.centre, "sample_mean": mean_of_g}
        if not self.needs_pilot:
            amounts["lower"] = float(parameters.lower)
        in_units = {name: minimum + (maximum - minimum) * amount for name, amount in amounts.items()}
        return {"limit": maximum, "u": parameters.u, **in_units}


@dataclass(frozen=True)
class _Sampled(Bernstein):
    """The bound at one m and u. It reads the mean of g, rescaled to [0, 1], which may be an upper bound.

    A loss below `parameters.lower` is raised to it first. That keeps the bound true, and can only lower g.
    """

    parameters: Parameters = field(kw_only=True)

    needs_pilot = False

    def values(self, losses: NDArray[np.float64]) -> NDArray[np.float64]:
        g = self.parameters.g
        lower = self.parameters.lower
        rescaled = (g(np.maximum(losses, lower)) - g(lower)) / (g(1) - g(lower))
        return np.asarray(np.minimum(rescaled + _MARGIN, 1))[None]

    def _applied(self, means: Sequence[float], nats: float, setting: Setting) -> tuple[Parameters, float]:
        g = self.parameters.g
        least = g(self.parameters.lower)
        (rescaled,) = means
        return self.parameters, float(least + (g(1) - least) * rescaled)


def _loss(loss: Any) -> Any:
    return loss


_COST = math.log(len(_GRID.u))
BERNSTEIN = Bernstein("bernstein", _least_on_the_grid, _COST, functions=(_loss, jnp.square))


def _sampled_at(parameters: Parameters) -> Inequality:
    return _Sampled(
        BERNSTEIN.name, BERNSTEIN.formula, _COST, functions=(parameters.g,), parameters=parameters
    )


def stored_bernstein(record: Mapping[str, float], minimum: float, maximum: float) -> Inequality:
    """The form that made a record. A centre or a u that is off the grids then fails to give that record."""
    if "lower" not in record:
        return BERNSTEIN
    centre = (record["centre"] - minimum) / (maximum - minimum)
    distances = np.abs(_GRID.centre - centre) + np.abs(_GRID.u - record["u"])
    return _sampled_at(_grid_point(distances.argmin()))
