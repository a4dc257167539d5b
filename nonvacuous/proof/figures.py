"""The figures that a certificate states: their types, how δ and the sample are divided, and their print."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta

from nonvacuous.bounds.inequality import (
    BINOMIAL,
    CHERNOFF,
    MIN_EXAMPLES,
    NAME,
    Constants,
    Inequality,
    Setting,
)
from nonvacuous.bounds.rounding import mean_bound, rounded_up
from nonvacuous.core.errors import InputError
from nonvacuous.inputs.frames import ColumnNames
from nonvacuous.inputs.groups import Unit
from nonvacuous.proof.counts import ClassCount, Count
from nonvacuous.risks.registry import stored_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR

# Above all that float32 weights can give, but low enough that no arithmetic on a figure overflows.
LARGEST = 1e300

Whole = Annotated[int, Meta(ge=0, le=2**53)]
Positive = Annotated[int, Meta(ge=1, le=2**53)]
Signed = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
_Nats = Annotated[float, Meta(ge=0, le=1e100)]
Total = Whole | _Nats
"""A sum of losses."""
_BAR = 30

GridIndex = int | list[int]


class _Array(TypedDict):
    shape: Annotated[list[Positive], Meta(max_length=32)]
    dtype: str


class _Example(TypedDict, total=False):
    shape: Annotated[list[Positive], Meta(max_length=32)]
    dtype: str
    leaves: dict[str, _Array]


class _ClassFigures(TypedDict):
    label: Whole
    n: Whole
    errors: Total
    trials: Whole
    holdout_errors: Total | None


class _Member(TypedDict):
    of: str
    index: Annotated[int, Meta(ge=0)]
    settings: dict[str, Any]


@dataclass(frozen=True)
class Figures:
    """A certificate's fields, which `Certificate` describes. `msgspec.convert` holds them to these types."""

    kind: Annotated[str, Meta(pattern=NAME)]
    inequality: Annotated[str, Meta(pattern=NAME)]
    bound: Annotated[float, Meta(gt=0, le=LARGEST)]
    delta: float
    delta_monte_carlo: float
    n: Positive
    empirical_error: _Nats
    errors: Total
    trials: Positive
    kl: Signed
    selection_cost: _Nats
    candidates: int
    assumptions: tuple[str, ...] = field(repr=False)
    constants: Constants
    sampler: str
    hashes: Mapping[str, str] = field(repr=False)
    model: Mapping[str, Any] | None = field(repr=False)
    example: _Example = field(repr=False)
    environment: Mapping[str, str] = field(repr=False)
    kl_by_layer: Mapping[str, _Nats] = field(default_factory=dict, repr=False)
    guessing_errors: Total | None = field(default=None, repr=False)
    holdout_errors: Total | None = field(default=None, repr=False)
    details: Mapping[str, Any] = field(default_factory=dict, repr=False)
    risk: Mapping[str, Any] = field(default_factory=ERROR.describe)
    unit: Unit = "example"
    warnings: tuple[str, ...] = field(default=(), repr=False)
    classes: list[_ClassFigures] = field(default_factory=list, repr=False)
    capped: Annotated[float, Meta(ge=0, le=1)] | None = field(default=None, repr=False)
    beta: Annotated[float, Meta(ge=1e-15, le=1e15)] | None = field(default=None, repr=False)
    program: str | None = field(default=None, repr=False, compare=False)
    member: _Member | None = field(default=None, repr=False)
    surrogate: Mapping[str, Any] | None = field(default=None, repr=False)
    unlabelled: Positive | None = field(default=None, repr=False)
    disagreements: Whole | None = field(default=None, repr=False)
    independent: bool = field(default=False, repr=False)
    void: bool = field(default=False, repr=False)
    columns: ColumnNames = field(default=(), repr=False)
    sketch: tuple[float, ...] | None = field(default=None, repr=False, compare=False)

    @property
    def bounded(self) -> Risk:
        """The risk that `risk` describes."""
        return stored_risk(self.risk)

    @property
    def maximum(self) -> float:
        """The largest loss."""
        return float(self.risk["maximum"])

    @property
    def count(self) -> Count:
        classes = (
            ClassCount(each["label"], each["n"], each["errors"], each["trials"]) for each in self.classes
        )
        return Count(self.errors, self.trials, tuple(classes), self.capped)

    def mean_over_strata(self, bound: Callable[["Figures"], float]) -> float:
        """Turn a bound on a loss in [0, 1] into one on the risk, in its own units and rounded up.

        A balanced error is bounded class by class, at δ/k each. With too few examples the bound is 1.
        """
        return mean_bound([1 if each.n < MIN_EXAMPLES else bound(each) for each in self.strata], self.maximum)

    @property
    def strata(self) -> list["Figures"]:
        """The figures of each part of the sample that is bounded apart."""
        if not self.bounded.by_class:
            return [self]
        shared: dict[str, Any] = {
            name: getattr(self, name) / len(self.classes) for name in ("delta", "delta_monte_carlo")
        }
        counts: Iterable[Any] = (
            {name: value for name, value in each.items() if name != "label"} for each in self.classes
        )
        return [Figures(**{**vars(self), **shared, **each}) for each in counts]

    @property
    def setting(self) -> Setting:
        """What the inequality is applied with. This is the one place where the total δ is split."""
        return Setting(self.n, self.delta - self.delta_monte_carlo, self.constants)

    @property
    def guessing_error(self) -> float | None:
        """What the best constant answer scores on the n examples: for the error, their commonest class."""
        return None if self.guessing_errors is None else self.guessing_errors / self.n

    @property
    def holdout_bound(self) -> float | None:
        """For comparison, the holdout bound on a learnt prior's own network.

        It is the exact binomial limit for mistakes on independent rows, and otherwise kl⁻¹(L̂, ln(1/δ)/n).
        It holds with probability 1 − `delta` on its own. To rely on the lower of the two, halve `delta`.
        """
        if self.holdout_errors is None:
            return None
        limit = holdout_inequality(self.bounded, self.unit)

        def bound(each: Figures) -> float:
            error = (each.holdout_errors or 0) / each.n / self.maximum
            return limit.bound(error, 0, Setting(each.n, each.delta / self.candidates))

        return self.mean_over_strata(bound)


def holdout_inequality(risk: Risk, unit: Unit) -> Inequality:
    """The tightest bound on one fixed network. The binomial law needs each unit to lose 0 or 1."""
    return BINOMIAL if risk.zero_one and unit == "example" else CHERNOFF


def validated(values: object, schema: Any, name: str) -> Any:
    """Convert JSON values to a typed object, or say which of them is impossible."""
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        raise InputError(f"Impossible {name}: {error}.") from error


def figure(stated: Figures, value: float, *, upper: bool = False) -> str:
    """Write a mean loss for a table: an error to five decimals, and any other in its risk's way."""
    if not stated.bounded.zero_one:
        return stated.bounded.shown(value, upper=upper)
    return str(rounded_up(value, 5)) if upper else f"{value:.5f}"


def nats_in_words(stated: Figures, choice: str) -> str:
    kl, cost = rounded_up(stated.kl, 1), rounded_up(stated.selection_cost, 1)
    return f"{kl:,} nats, and {cost} for choosing {choice}"


def bars(parts: dict[str, float], form: str) -> list[str]:
    """Draw named amounts as lines of text, each with a bar."""
    total, texts = sum(parts.values()), [form.format(value) for value in parts.values()]
    names, figures = max(map(len, parts)), max(map(len, texts))
    return [
        f"  {name:<{names}}  {text:>{figures}}  {'#' * round(_BAR * value / total)}".rstrip()
        for (name, value), text in zip(parts.items(), texts, strict=True)
    ]
