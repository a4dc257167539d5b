"""What an inequality must provide; PAC-Bayes-kl, the tightest; and the Monte Carlo bound that feeds it."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.bounds.inversion import binomial_limit, kl_inverse, kl_inverse_on_host
from nonvacuous.bounds.probes import Probe, check_rules
from nonvacuous.bounds.rounding import UP, as_bound
from nonvacuous.core.errors import InputError, check_choice, check_probability, first_line

Constants = Literal["maurer", "dziugaite-roy"]
Nats = TypeVar("Nats", float, jax.Array)

# The total in Dziugaite and Roy (2017), which later work kept.
DEFAULT_DELTA = 0.035
# Maurer's theorem holds from this sample size on.
MIN_EXAMPLES = 8
# The names of inequalities and kinds are stored and printed, so they hold no control characters.
NAME = r"^(?! )[\w .-]{1,60}(?<! )\Z"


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
    events = runs * (2 if constants == "dziugaite-roy" else 1)
    return kl_inverse_on_host(
        min(1, errors / trials * UP), (math.log(events) - math.log(delta)) / trials * UP
    )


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

    >>> def hoeffding(error, nats, n, delta):  # Hoeffding's lemma, at λ = √n
    ...     return error + (nats - jax.numpy.log(delta) + 1 / 8) / n**0.5
    >>> mine = Inequality("mine", hoeffding)
    >>> nv.certify(model, prior, posterior, data, key=key, inequality=mine).inequality
    'mine'
    """

    name: str
    formula: Callable[..., Any] = field(repr=False)
    cost: float = 0.0

    constants: ClassVar[tuple[Constants, ...]] = ("maurer",)
    # Whether it is one of the library's theorems, which need no probing.
    _proved: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.match(NAME, self.name) and callable(self.formula)):
            raise InputError(f"An inequality needs a short, plain name and a function, unlike {self.name!r}.")
        if not (isinstance(self.cost, int | float) and 0 <= self.cost < math.inf):
            raise InputError(f"An inequality's cost must be a number of at least 0, not {self.cost!r}.")

    def estimate(self, error: Any, nats: Any, setting: Setting) -> Any:
        """The differentiable form, for training. `nats` includes `cost`."""
        return self.formula(error, nats, float(setting.n), setting.delta)

    def bound(self, error: float, nats: float, setting: Setting) -> float:
        """The certified form: in float64, and rounded up. `nats` includes `cost`."""
        try:
            with jax.enable_x64(True), jax.default_device(_cpu_if_any()):
                value = np.asarray(self.estimate(jnp.float64(error * UP), jnp.float64(nats * UP), setting))
            # The formula's rounding is unknown, so allow for far more than a short one has.
            bound = float(value.item()) * (1 + 1024 * float(np.finfo(value.dtype).eps))
        except Exception as fault:
            raise InputError(f"The inequality {self.name!r} gives no number: {first_line(fault)}") from fault
        if not error <= bound < math.inf:
            raise InputError(
                f"The inequality {self.name!r} gives {bound:g} at an error of {error:g}: no bound."
            )
        return as_bound(min(bound, 1) if value <= 1 else bound)

    @property
    def fixed_beta(self) -> float | None:
        """Catoni's β, if this is his bound at one that was fixed beforehand."""
        return None

    def at_beta(self, beta: float | None) -> "Inequality":
        """The same inequality with β fixed. Only Catoni's has one."""
        if beta is not None:
            raise InputError(f"The inequality {self.name!r} has no beta.")
        return self

    def confidence_cost(self, setting: Setting) -> float | None:
        """The nats that it adds to KL and the selection cost, if it is of that form. `explain` shows them."""
        return None


def _cpu_if_any() -> Any:
    """A CPU device, as a TPU only emulates float64. Under `JAX_PLATFORMS=cuda` there is none."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


class OfComplexity(Inequality):
    """An inequality whose formula is (error, c) → a bound, for the complexity c of PAC-Bayes-kl."""

    constants = get_args(Constants)

    def estimate(self, error: Any, nats: Any, setting: Setting) -> Any:
        return self.formula(error, setting.complexity(nats))


class OnHost(Inequality):
    """An inequality that is never trained on. Its formula works in float64, and rounds up by itself."""

    _proved = True

    def bound(self, error: float, nats: float, setting: Setting) -> float:
        return as_bound(self.estimate(error, nats, setting))


class PacBayesKL(OfComplexity):
    """L ≤ kl⁻¹(L̂, c) (Langford and Seeger 2001; Maurer 2004)."""

    _proved = True

    def bound(self, error: float, nats: float, setting: Setting) -> float:
        # A log density ratio can be negative, and then the sum may cancel.
        budget = setting.complexity(nats + 1e-14 * max(0, -nats))
        return as_bound(kl_inverse_on_host(min(1, error * UP), max(0, budget) * UP))

    def confidence_cost(self, setting: Setting) -> float:
        return setting.complexity(0.0) * setting.n


def unsaturated_kl_inverse(error: jax.Array, complexity: jax.Array) -> jax.Array:
    """kl⁻¹(error, c), continued along its tangent once it is nine tenths of the way from the error to 1.

    kl⁻¹ itself is flat near 1, so a network that starts with a vacuous bound would never move.
    The tangent lies above it, so this is still a bound.
    """
    error = jnp.clip(error, 1e-6, 0.99)
    knee = 1 - 0.1 * (1 - error)
    at_knee = error * jnp.log(error / knee) + (1 - error) * math.log(10)
    tangent = knee + (complexity - at_knee) * knee * (1 - knee) / (knee - error)
    return jnp.where(complexity < at_knee, kl_inverse(error, complexity), tangent)


def _chernoff(error: float, nats: float, n: float, delta: float) -> float:
    """kl⁻¹(L̂, (nats + ln(1/δ))/n), for one network of a countable class."""
    return kl_inverse_on_host(min(1, error * UP), (nats - math.log(delta)) / n * UP)


def _binomial(error: float, nats: float, n: float, delta: float) -> float:
    """The Clopper–Pearson limit. The only nats are those of choosing among candidates, which divide δ."""
    return binomial_limit(round(error * n), int(n), delta * math.exp(-nats))


KL: Inequality = PacBayesKL("kl", unsaturated_kl_inverse)
CHERNOFF, BINOMIAL = OnHost("kl", _chernoff), OnHost("binomial", _binomial)

InequalityChoice = str | Inequality | Callable[[jax.Array, jax.Array], jax.Array]
"""A built-in inequality's name, an `Inequality`, or a function (error, c) of PAC-Bayes-kl's complexity."""


def chosen_inequality(choice: InequalityChoice, built_in: Mapping[str, Inequality]) -> Inequality:
    """The inequality that an argument `inequality=` stands for. A user's own must pass the probes."""
    inequality = as_inequality(choice, built_in)
    if not inequality._proved:
        check_rules(inequality.name, functools.partial(_probed, inequality))
    return inequality


def _probed(inequality: Inequality, at: Probe) -> float:
    """The bound, or NaN where `certify` would refuse it. A valid formula need not be defined everywhere."""
    try:
        return float(inequality.bound(at.error, at.nats + inequality.cost, Setting(at.n, at.delta)))
    except InputError:
        return math.nan


def as_inequality(choice: InequalityChoice, built_in: Mapping[str, Inequality]) -> Inequality:
    """`chosen_inequality` without the probes, for training."""
    if callable(choice):
        name = re.sub(r"[^\w .-]", "", getattr(choice, "__name__", type(choice).__name__))[:50]
        return OfComplexity(f"own {name}".strip(), choice)
    if not isinstance(choice, Inequality):
        check_choice("inequality", choice, built_in)
        return built_in[choice]
    namesake = built_in.get(choice.name, built_in.get(choice.name.lower()))
    if namesake is not None and namesake.at_beta(choice.fixed_beta) != choice:
        raise InputError(f"A built-in inequality is named {choice.name!r}. Give yours another name.")
    return choice
