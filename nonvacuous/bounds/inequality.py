"""The two inequalities behind a default certificate, and then what any other inequality must provide.

`monte_carlo_bound` leads from the trials to the error on the examples, and `pac_bayes_kl` from that to the
true error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.differentiable import unsaturated_kl_inverse
from nonvacuous.bounds.inversion import kl_inverse_on_host
from nonvacuous.bounds.rounding import UP, as_bound
from nonvacuous.core.errors import InputError, check_choice, check_probability, first_line, is_plain_name

Constants = Literal["maurer", "dziugaite-roy"]
Nats = TypeVar("Nats", float, jax.Array)

# The total in Dziugaite and Roy (2017), which later work kept.
DEFAULT_DELTA = 0.035
# Maurer's theorem holds from this sample size on.
MIN_EXAMPLES = 8


class Setting(NamedTuple):
    """The number of examples, the probability of failure, and whose constants the complexity has."""

    n: int
    delta: float
    constants: Constants = "maurer"

    def check(self) -> None:
        """Refuse what the theorem does not cover."""
        check_probability("delta", self.delta)
        check_choice("constants", self.constants, get_args(Constants))
        if self.n < MIN_EXAMPLES:
            raise InputError(f"The bound needs at least {MIN_EXAMPLES} examples, but there are {self.n}.")

    def complexity(self, nats: Nats) -> Nats:
        """The right side of kl(L̂‖L) ≤ c, where `nats` is KL plus the selection cost.

        Maurer (2004) has c = (nats + ln(2√n/δ))/n. Dziugaite and Roy (2017) use the slightly larger
        (nats + ln(n/δ))/(n − 1).
        """
        if self.constants == "dziugaite-roy":
            return (nats + (math.log(self.n) - math.log(self.delta))) / (self.n - 1)
        return (nats + (math.log(2 * math.sqrt(self.n)) - math.log(self.delta))) / self.n


def monte_carlo_bound(
    errors: float, trials: int, delta: float, constants: Constants = "maurer", runs: int = 1
) -> float:
    """Bound the mean of T trials from above by kl⁻¹(errors/T, ln(K/δ)/T), in any of K `runs`.

    This is the Chernoff–Hoeffding bound, for T independent trials that need not be alike. Dziugaite and Roy
    use the two-sided form, with 2K.
    """
    events = 2 * runs if constants == "dziugaite-roy" else runs
    rate = errors / trials
    complexity = (math.log(events) - math.log(delta)) / trials
    return kl_inverse_on_host(min(1, rate * UP), complexity * UP)


def pac_bayes_kl(error: float, nats: float, setting: Setting) -> float:
    """L ≤ kl⁻¹(L̂, c) (Langford and Seeger 2001; Maurer 2004), rounded up."""
    # A single draw's nats can be negative. The sum in c may then cancel, and `UP` would not cover that.
    complexity = setting.complexity(nats + 1e-14 * max(0, -nats))
    return as_bound(kl_inverse_on_host(min(1, error * UP), max(0, complexity) * UP))


@dataclass(frozen=True)
class Inequality:
    """A PAC-Bayes inequality, to pass as `inequality=` to `fit`, `objective`, `certify` and `verify`.

    The library cannot prove one of your own, so the certificate prints it as an assumption. It does try it
    at some points, and refuses one that breaks the rules below, or is under the exact binomial limit.

    Attributes:
        name: What the certificate calls it: letters, digits, spaces, dots and dashes.
        formula: (error, nats, n, delta) → a bound on the true error that holds with probability 1 − delta,
            for all posteriors at once. `nats` is KL plus the selection cost. Write it in `jax.numpy`, which
            training differentiates and a certificate evaluates in float64. It must rise with `error`, and
            adding C to `nats` must raise it at least as much as dividing `delta` by exp(C).
        cost: Nats to add to the selection cost, such as ln K if the formula takes the least of K bounds.
        functions: Functions from a loss in [0, 1] to [0, 1], in `jax.numpy`. With them, the formula's `error`
            is the vector of their means, and it must rise with each. They share Monte Carlo's δ equally.

    Every loss is rescaled to [0, 1] first, and the bound is scaled back. A group's value of a function is
    the mean of its rows' values.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> def hoeffding(error, nats, n, delta):  # Hoeffding's lemma, at λ = √n
    ...     return error + (nats - jax.numpy.log(delta) + 1 / 8) / n**0.5
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data = (x, x[:, 0] > x[:, 1])
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
    >>> mine = nv.Inequality("mine", hoeffding)
    >>> nv.certify(model, prior, posterior, data, key=key, inequality=mine).inequality
    'mine'
    """

    name: str
    formula: Callable[..., Any] = field(repr=False)
    cost: float = 0.0
    functions: Sequence[Callable[[jax.Array], Any]] = field(default=(), repr=False, kw_only=True)

    constants: ClassVar[tuple[Constants, ...]] = ("maurer",)
    # The library's own theorems set this, and are not probed as a user's formula is.
    is_theorem: ClassVar[bool] = False
    # It has parameters that must be fixed before any Monte Carlo trials, by `after_pilot`.
    needs_pilot: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not (is_plain_name(self.name) and callable(self.formula)):
            raise InputError(f"An inequality needs a short, plain name and a function, unlike {self.name!r}.")
        if not (isinstance(self.cost, int | float) and 0 <= self.cost < math.inf):
            raise InputError(f"An inequality's cost must be a number of at least 0, not {self.cost!r}.")
        if not (isinstance(self.functions, list | tuple) and all(map(callable, self.functions))):
            raise InputError(
                f"An inequality's functions must be a list of functions, not {self.functions!r}."
            )
        object.__setattr__(self, "functions", tuple(self.functions))

    def values(self, losses: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each of the `functions` at each of the losses, in float64. The first axis is over the functions."""
        return _own_functions_in_float64(self, losses)

    def after_pilot(
        self, means: Sequence[float], nats: float, setting: Setting, trials: Setting
    ) -> Inequality:
        """The form to run the `trials` for, given a pilot run's means of the functions."""
        return self

    def record(
        self, means: Sequence[float], nats: float, setting: Setting, minimum: float, maximum: float
    ) -> dict[str, float] | None:
        """What a certificate stores as `bernstein`. Only that inequality has any."""
        return None

    def bound(self, error: Any, nats: float, setting: Setting) -> float:
        """The certified form: in float64, and rounded up. `nats` includes `cost`."""
        return _own_formula_in_float64(self, error, nats, setting)

    def estimate(self, error: Any, nats: Any, setting: Setting) -> Any:
        """The differentiable form, for training. `nats` includes `cost`."""
        return self.formula(error, nats, float(setting.n), setting.delta)

    def confidence_cost(self, setting: Setting) -> float | None:
        """The nats that it adds to KL and the selection cost, if it is of that form. `explain` shows them."""
        return None

    @property
    def fixed_beta(self) -> float | None:
        """Catoni's β, if this is his bound at a β that was fixed beforehand."""
        return None

    def at_beta(self, beta: float | None) -> Inequality:
        """The same inequality with β fixed. Only Catoni's has one."""
        if beta is not None:
            raise InputError(f"The inequality {self.name!r} has no beta.")
        return self


class OfComplexity(Inequality):
    """An inequality whose formula is (error, c) → a bound, for the complexity c of PAC-Bayes-kl."""

    constants = get_args(Constants)

    def estimate(self, error: Any, nats: Any, setting: Setting) -> Any:
        return self.formula(error, setting.complexity(nats))


class _PacBayesKL(OfComplexity):
    """The default. It certifies by `pac_bayes_kl`, and its formula serves training alone."""

    is_theorem = True

    def bound(self, error: float, nats: float, setting: Setting) -> float:
        return pac_bayes_kl(error, nats, setting)

    def confidence_cost(self, setting: Setting) -> float:
        return setting.complexity(0.0) * setting.n


KL: Inequality = _PacBayesKL("kl", unsaturated_kl_inverse)


# Only a user's own inequality runs the rest.


def _own_formula_in_float64(inequality: Inequality, error: Any, nats: float, setting: Setting) -> float:
    name = inequality.name
    try:
        with jax.enable_x64(True), jax.default_device(_cpu_if_any()):
            raised = np.minimum(np.multiply(error, UP), 1) if inequality.functions else error * UP
            value = np.asarray(inequality.estimate(jnp.float64(raised), jnp.float64(nats * UP), setting))
        # The formula's rounding is unknown, so allow for far more than a short one has.
        bound = float(value.item()) * (1 + 1024 * float(np.finfo(value.dtype).eps))
    except Exception as fault:
        raise InputError(f"The inequality {name!r} gives no number: {first_line(fault)}") from fault
    if not (0 if inequality.functions else error) <= bound < math.inf:
        at = f"the means {error}" if inequality.functions else f"an error of {error:g}"
        raise InputError(f"The inequality {name!r} gives {bound:g} at {at}: no bound.")
    # That allowance must not lift a value of 1 above 1.
    return as_bound(min(bound, 1) if value <= 1 else bound)


def _own_functions_in_float64(inequality: Inequality, losses: NDArray[np.float64]) -> NDArray[np.float64]:
    subject = f"Each function of the inequality {inequality.name!r}"
    try:
        with jax.enable_x64(True), jax.default_device(_cpu_if_any()):
            results = [jax.vmap(function)(jnp.asarray(losses.ravel())) for function in inequality.functions]
        values = np.array(results, np.float64).reshape(len(results), *losses.shape)
    except Exception as fault:
        raise InputError(f"{subject} must turn one loss into one number: {first_line(fault)}") from fault
    if not ((values >= -1e-12) & (values <= 1 + 1e-12)).all():
        raise InputError(
            f"{subject} must lie in [0, 1], but they reach {values.min():g} and {values.max():g}."
        )
    return values.clip(0, 1)


def _cpu_if_any() -> Any:
    """A CPU device, as a TPU only emulates float64. Under `JAX_PLATFORMS=cuda` there is none."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None
