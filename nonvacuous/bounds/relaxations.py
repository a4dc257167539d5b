"""Other PAC-Bayes inequalities than PAC-Bayes-kl. Pass one's name as `inequality=` to `fit` or `certify`.

The functions broadcast, and work under `jit`, `grad` and `vmap`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from nonvacuous.bounds.bernstein import BERNSTEIN
from nonvacuous.bounds.inequality import KL, Inequality, OfComplexity, Setting
from nonvacuous.bounds.rounding import UP, as_bound
from nonvacuous.core.errors import checked_amount

# The declared grids of the linear bound's λ and of Catoni's β.
_WEIGHTS = 0.5 + 2 ** (np.arange(64) / 4 - 6)
_BETAS = 2 ** (np.arange(64) / 4 - 9)


@jax.jit
def mcallester(error: ArrayLike, nats: ArrayLike, n: ArrayLike, delta: ArrayLike) -> jax.Array:
    """McAllester's square-root bound, L̂ + √(2(K + ln(2n/δ))/(n − 1)).

    Args:
        error: L̂, the error on the examples.
        nats: K, which is KL plus the selection cost.
        n: The number of examples.
        delta: δ, the probability that the bound is false.

    Returns:
        A bound on the true error, which may exceed 1.

    >>> from nonvacuous.bounds.relaxations import mcallester
    >>> print(f"{mcallester(0.03, 2700, 55_000, 0.035):.3f}")
    0.344
    """
    return jnp.asarray(_mcallester(jnp, error, nats, n, delta))


@jax.jit
def pinsker(error: ArrayLike, nats: ArrayLike, n: ArrayLike, delta: ArrayLike) -> jax.Array:
    """Pinsker's relaxation of PAC-Bayes-kl, L̂ + √(c/2), where c = (K + ln(2√n/δ))/n.

    Args:
        error: L̂, the error on the examples.
        nats: K, which is KL plus the selection cost.
        n: The number of examples.
        delta: δ, the probability that the bound is false.

    Returns:
        A bound on the true error, which may exceed 1.

    >>> from nonvacuous.bounds.relaxations import pinsker
    >>> print(f"{pinsker(0.03, 2700, 55_000, 0.035):.3f}")
    0.187
    """
    return jnp.asarray(_pinsker(jnp, error, nats, n, delta))


@jax.jit
def quadratic(error: ArrayLike, nats: ArrayLike, n: ArrayLike, delta: ArrayLike) -> jax.Array:
    """The quadratic relaxation, (√(L̂ + c/2) + √(c/2))², where c = (K + ln(2√n/δ))/n.

    At a small error it is close to PAC-Bayes-kl.

    Args:
        error: L̂, the error on the examples.
        nats: K, which is KL plus the selection cost.
        n: The number of examples.
        delta: δ, the probability that the bound is false.

    Returns:
        A bound on the true error, which may exceed 1.

    >>> from nonvacuous.bounds.relaxations import quadratic
    >>> print(f"{quadratic(0.03, 2700, 55_000, 0.035):.3f}")
    0.153
    """
    return jnp.asarray(_quadratic(jnp, error, nats, n, delta))


@jax.jit
def linear(
    error: ArrayLike,
    nats: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    weight: ArrayLike,
    loss_max: ArrayLike = 1.0,
) -> jax.Array:
    """The linear bound of McAllester (2013), (L̂ + λ·L_max·(K + ln(1/δ))/n)/(1 − 1/(2λ)).

    Args:
        error: L̂, the error on the examples.
        nats: K, which is KL plus the selection cost.
        n: The number of examples.
        delta: δ, the probability that the bound is false.
        weight: λ, fixed beforehand. Unless it is above ½, the result is NaN.
        loss_max: L_max, the largest loss.

    Returns:
        A bound on the true error, which may exceed 1.

    >>> from nonvacuous.bounds.relaxations import linear
    >>> print(f"{linear(0.03, 2700, 55_000, 0.035, 1.0):.3f}")
    0.158
    """
    bound = _linear(jnp, error, nats, n, delta, weight, loss_max)
    return jnp.where(jnp.asarray(weight) > 0.5, bound, jnp.nan)


@jax.jit
def catoni(error: ArrayLike, nats: ArrayLike, n: ArrayLike, delta: ArrayLike, beta: ArrayLike) -> jax.Array:
    """Catoni's bound, (1 − exp(−βL̂ − (K + ln(1/δ))/n))/(1 − exp(−β)).

    Args:
        error: L̂, the error on the examples.
        nats: K, which is KL plus the selection cost.
        n: The number of examples.
        delta: δ, the probability that the bound is false.
        beta: β, fixed beforehand. Unless it is positive, the result is NaN.

    Returns:
        A bound on the true error, which may exceed 1.

    >>> from nonvacuous.bounds.relaxations import catoni
    >>> print(f"{catoni(0.03, 2700, 55_000, 0.035, 1.5):.3f}")
    0.116
    """
    bound = _catoni(jnp, error, nats, n, delta, beta)
    return jnp.where(jnp.asarray(beta) > 0, bound, jnp.nan)


# The formulas. Training evaluates them with `jax.numpy` as `xp`, and a certificate with NumPy, in float64.


def _maurer(xp: ModuleType, nats: Any, n: Any, delta: Any) -> Any:
    return (nats + xp.log(2 * xp.sqrt(n)) - xp.log(delta)) / n


def _mcallester(xp: ModuleType, error: Any, nats: Any, n: Any, delta: Any) -> Any:
    return error + xp.sqrt(2 * (nats + xp.log(2.0 * n) - xp.log(delta)) / (n - 1))


def _pinsker(xp: ModuleType, error: Any, nats: Any, n: Any, delta: Any) -> Any:
    return error + xp.sqrt(_maurer(xp, nats, n, delta) / 2)


def _quadratic(xp: ModuleType, error: Any, nats: Any, n: Any, delta: Any) -> Any:
    half = _maurer(xp, nats, n, delta) / 2
    return (xp.sqrt(error + half) + xp.sqrt(half)) ** 2


def _linear(xp: ModuleType, error: Any, nats: Any, n: Any, delta: Any, weight: Any, loss_max: Any = 1) -> Any:
    return (error + weight * loss_max * (nats - xp.log(delta)) / n) / (1 - 1 / (2 * weight))


def _catoni(xp: ModuleType, error: Any, nats: Any, n: Any, delta: Any, beta: Any) -> Any:
    return xp.expm1(-beta * error - (nats - xp.log(delta)) / n) / xp.expm1(-beta)


class _ClosedForm(Inequality):
    """An inequality whose formula takes NumPy or `jax.numpy` as its first argument."""

    is_theorem = True

    def estimate(self, error: Any, nats: Any, setting: Setting) -> Any:
        return self.formula(jnp, error, nats, float(setting.n), setting.delta)

    def bound(self, error: float, nats: float, setting: Setting) -> float:
        return as_bound(self.formula(np, np.float64(error), nats, float(setting.n), setting.delta) * UP)


class _Catoni(_ClosedForm):
    """Catoni's bound, at the best β of a grid."""

    def at_beta(self, beta: float | None) -> Inequality:
        return self if beta is None else catoni_at(beta)


@dataclass(frozen=True)
class _FixedCatoni(_Catoni):
    """Catoni's bound at one β."""

    beta: float = 1.0

    @property
    def fixed_beta(self) -> float:
        return self.beta

    def estimate(self, error: Any, nats: Any, setting: Setting) -> Any:
        return self.formula(jnp, error, nats, float(setting.n), setting.delta, self.beta)

    def bound(self, error: float, nats: float, setting: Setting) -> float:
        value = self.formula(np, np.float64(error), nats, float(setting.n), setting.delta, self.beta)
        return as_bound(min(1, value * UP))

    def confidence_cost(self, setting: Setting) -> float:
        return -math.log(setting.delta)


def catoni_at(beta: float) -> Inequality:
    """Make Catoni's bound at one β, which pays neither for choosing β nor PAC-Bayes-kl's ln(2√n).

    Args:
        beta: β. Fix it without the bound's examples, such as on a learnt prior's rows. For an error q on n
            examples, about √(2(K + ln(1/δ))/(n·q·(1 − q))) is best.

    Returns:
        What to pass as `inequality=`. The certificate stores β.

    >>> from nonvacuous.bounds.relaxations import catoni_at
    >>> catoni_at(0.5).fixed_beta
    0.5
    """
    return _FixedCatoni("catoni", _catoni, beta=checked_amount("beta", beta))


def _best_on_grid(
    name: str, formula: Callable[..., Any], grid: NDArray[Any], form: type[Inequality] = _ClosedForm
) -> Inequality:
    """The least bound over a grid of the formula's last parameter, charged by a union bound."""
    return form(name, functools.partial(_minimum, formula, grid), cost=math.log(len(grid)))


def _minimum(
    formula: Callable[..., Any], grid: Any, xp: ModuleType, error: Any, nats: Any, n: Any, delta: Any
) -> Any:
    parameters = xp.asarray(grid, xp.result_type(error))
    return xp.min(formula(xp, error, nats, n, delta, parameters))


class _SquareRoot(OfComplexity):
    """Pinsker's relaxation with either constants. Dziugaite and Roy (2017) train on it."""

    is_theorem = True

    def bound(self, error: float, nats: float, setting: Setting) -> float:
        complexity = max(0, setting.complexity(nats))
        return as_bound((error + math.sqrt(complexity / 2)) * UP)


def _square_root(error: jax.Array, complexity: jax.Array) -> jax.Array:
    return error + jnp.sqrt(complexity / 2)


RELAXATIONS = (
    _ClosedForm("mcallester", _mcallester),
    _ClosedForm("pinsker", _pinsker),
    _ClosedForm("quadratic", _quadratic),
    _best_on_grid("linear", _linear, _WEIGHTS),
    _best_on_grid("catoni", _catoni, _BETAS, _Catoni),
)

INEQUALITIES: Mapping[str, Inequality] = {
    each.name: each for each in (KL, _SquareRoot("sqrt", _square_root), *RELAXATIONS, BERNSTEIN)
}
"""The registry: every inequality that `fit` and `certify` know by name."""
