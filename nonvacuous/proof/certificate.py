"""The record: every figure that a bound rests on, and the bound that those figures give.

A certificate's bound is a function of its other fields, `Certificate.implied_bound`. `certify` fills in the
fields and calls that function. `verify` calls the same function on the fields that were stored.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from msgspec import Meta

from nonvacuous.bounds.fixed_network import BINOMIAL, CHERNOFF
from nonvacuous.bounds.inequality import MIN_EXAMPLES, Constants, Inequality, Setting
from nonvacuous.bounds.rounding import mean_bound
from nonvacuous.checks.figures import check_possible, validated
from nonvacuous.checks.overlap import RowHashes
from nonvacuous.checks.ranges import (
    Amount,
    BernsteinFigures,
    ClassFigures,
    ExampleFigures,
    Loss,
    MemberFigures,
    Positive,
    Share,
    Signed,
    Total,
    Whole,
)
from nonvacuous.core.errors import NAME
from nonvacuous.inputs.frames import ColumnNames
from nonvacuous.inputs.groups import Unit
from nonvacuous.proof.counts import ClassCount, Count
from nonvacuous.proof.kind import Kind
from nonvacuous.proof.prior import GridIndex, Prior
from nonvacuous.risks.registry import stored_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.wording.assumptions import assumptions_of
from nonvacuous.wording.explanation import explained
from nonvacuous.wording.summary import VOID, guarantee_of, in_a_notebook, printed


@dataclass(frozen=True)
class Figures:
    """A certificate's fields, which `Certificate` describes. `msgspec.convert` holds them to these types."""

    kind: Annotated[str, Meta(pattern=NAME)]
    inequality: Annotated[str, Meta(pattern=NAME)]
    bound: Signed
    delta: float
    delta_monte_carlo: float
    n: Positive
    empirical_error: Loss
    errors: Total
    trials: Positive
    kl: Signed
    selection_cost: Amount
    candidates: int
    assumptions: tuple[str, ...] = field(repr=False)
    constants: Constants
    sampler: str
    hashes: Mapping[str, str] = field(repr=False)
    model: Mapping[str, Any] | None = field(repr=False)
    example: ExampleFigures = field(repr=False)
    environment: Mapping[str, str] = field(repr=False)
    kl_by_layer: Mapping[str, Amount] = field(default_factory=dict, repr=False)
    guessing_errors: Total | None = field(default=None, repr=False)
    holdout_errors: Total | None = field(default=None, repr=False)
    details: Mapping[str, Any] = field(default_factory=dict, repr=False)
    risk: Mapping[str, Any] = field(default_factory=ERROR.describe)
    unit: Unit = "example"
    warnings: tuple[str, ...] = field(default=(), repr=False)
    classes: list[ClassFigures] = field(default_factory=list, repr=False)
    capped: Share | None = field(default=None, repr=False)
    beta: Annotated[float, Meta(ge=1e-15, le=1e15)] | None = field(default=None, repr=False)
    program: str | None = field(default=None, repr=False, compare=False)
    member: MemberFigures | None = field(default=None, repr=False)
    surrogate: Mapping[str, Any] | None = field(default=None, repr=False)
    unlabelled: Positive | None = field(default=None, repr=False)
    disagreements: Whole | None = field(default=None, repr=False)
    independent: bool = field(default=False, repr=False)
    void: bool = field(default=False, repr=False)
    columns: ColumnNames = field(default=(), repr=False)
    sketch: tuple[float, ...] | None = field(default=None, repr=False, compare=False)
    means: tuple[Share, ...] = field(default=(), repr=False)
    bernstein: BernsteinFigures | None = field(default=None, repr=False)
    reference_loss: Loss | None = field(default=None, repr=False)
    distribution: Annotated[str, Meta(pattern=NAME)] | None = field(default=None, repr=False)

    @property
    def bounded(self) -> Risk:
        """The risk that `risk` describes."""
        return stored_risk(self.risk)

    @property
    def maximum(self) -> float:
        """The largest loss."""
        return float(self.risk["maximum"])

    @property
    def minimum(self) -> float:
        """The least loss."""
        return float(self.risk.get("minimum", 0))

    @property
    def width(self) -> float:
        return self.maximum - self.minimum

    @property
    def nats(self) -> float:
        """KL and the selection cost."""
        return self.kl + self.selection_cost

    @property
    def count(self) -> Count:
        classes = [
            ClassCount(each["label"], each["n"], each["errors"], each["trials"]) for each in self.classes
        ]
        return Count(self.errors, self.trials, tuple(classes), self.capped, self.means)

    @property
    def setting(self) -> Setting:
        """What the inequality is applied with: n, and the part of δ that Monte Carlo left."""
        return Setting(self.n, self.delta - self.delta_monte_carlo, self.constants)

    @property
    def strata(self) -> list["Figures"]:
        """The figures of each part of the sample that is bounded apart.

        A balanced error over k classes has k parts, at δ/k each. Every other risk has one.
        """
        if not self.bounded.by_class:
            return [self]
        # A class's figures are no certificate, and so must not be checked as one.
        whole = Figures(**{each.name: getattr(self, each.name) for each in dataclasses.fields(Figures)})
        return [
            dataclasses.replace(
                whole,
                delta=self.delta / len(self.classes),
                delta_monte_carlo=self.delta_monte_carlo / len(self.classes),
                n=each["n"],
                errors=each["errors"],
                trials=each["trials"],
                holdout_errors=each["holdout_errors"],
            )
            for each in self.classes
        ]

    def mean_over_strata(self, bound: Callable[["Figures"], float]) -> float:
        """Turn a bound on each stratum's loss in [0, 1] into one on the risk, in its units and rounded up."""
        bounds = [bound(stratum) if stratum.n >= MIN_EXAMPLES else 1 for stratum in self.strata]
        return mean_bound(bounds, self.maximum, self.minimum)

    @property
    def guessing_error(self) -> float | None:
        """What the best constant answer scores on the n examples: for the error, their commonest class."""
        return None if self.guessing_errors is None else self.guessing_errors / self.n

    @property
    def holdout_bound(self) -> float | None:
        """For comparison, the holdout bound on a learnt prior's own network.

        It is the exact binomial limit for mistakes on independent rows, and otherwise kl⁻¹(L̂, ln(1/δ)/n).
        Decide beforehand whether to report it or `bound`. To report the lower one, halve `delta`.
        """
        if self.holdout_errors is None:
            return None
        inequality = holdout_inequality(self.bounded, self.unit)

        def bound(stratum: Figures) -> float:
            error = max((stratum.holdout_errors or 0) / stratum.n - self.minimum, 0) / self.width
            return inequality.bound(error, 0, Setting(stratum.n, stratum.delta / self.candidates))

        return self.mean_over_strata(bound)


def holdout_inequality(risk: Risk, unit: Unit) -> Inequality:
    """The tightest bound on one fixed network. The binomial law needs each unit to lose 0 or 1."""
    return BINOMIAL if risk.zero_one and unit == "example" else CHERNOFF


class Parts(NamedTuple):
    """The objects that a certificate names. Its JSON has only their names and settings."""

    kind: Kind
    inequality: Inequality
    risk: Risk
    unit: Unit

    @property
    def has_own_inequality(self) -> bool:
        """Whether the inequality is neither one of the library's theorems nor one that the kind brings."""
        return not (self.inequality.is_theorem or self.inequality in self.kind.inequalities.values())

    def selection_cost(self, prior: Prior, grid_index: GridIndex | None, details: Mapping[str, Any]) -> float:
        """All the nats that the union bound charges."""
        return float(self.kind.selection_cost(prior, grid_index, details) + self.inequality.cost)

    def assumptions(
        self, prior: Prior, holds_arrays: bool, independent: bool = False, distribution: str | None = None
    ) -> tuple[str, ...]:
        """What the guarantee depends on."""
        return assumptions_of(self, prior, holds_arrays, independent, distribution)

    def bernstein(self, means: Sequence[float], nats: float, setting: Setting) -> Any:
        """The record of Bernstein's inequality, if that is the one."""
        return self.inequality.record(means, nats, setting, self.risk.minimum, self.risk.maximum)


@dataclass(frozen=True)
class Certificate(Figures):
    """With probability at least 1 − `delta`, the true risk of what is certified is at most `bound`.

    Attributes:
        kind: What is certified. "stochastic" is the network that draws fresh weights for each prediction.
            "single-draw", "vote", "occam", "margin", "holdout" and "disagreement" come from
            `nonvacuous.deterministic`.
        inequality: What gave the bound. "kl" inverts the Bernoulli KL divergence, and never exceeds 1.
        bound: The certified risk, in its own units and rounded up.
        delta: The total probability of failure, over the examples and the Monte Carlo run.
        delta_monte_carlo: The part of it spent on Monte Carlo. Only a stochastic network needs any.
        n: The examples or groups that the risk is taken over.
        empirical_error: `errors` over `trials`.
        errors: The sum of the trials' losses: for the error, how many were wrong. For the balanced error they
            are weighted, so that each class counts alike.
        trials: Independent trials: whole passes over the examples or groups, with fresh weights for each row.
            An ordinary network makes one pass, and a vote one for each member.
        kl: KL(posterior‖prior), in nats; or a draw's log density ratio, or a file's length.
        selection_cost: The nats charged for choosing the prior, a draw or an inequality's parameter.
        candidates: The K of the prior's `candidates`. Its logarithm is in `selection_cost`, and each
            candidate's Monte Carlo run gets one Kth of `delta_monte_carlo`.
        assumptions: What the guarantee depends on, and no test on the data can prove.
        constants: Whose form of the inequalities: "maurer" or "dziugaite-roy".
        sampler: "local", "weights" or "mixed": how the trials drew the weights; or "none".
        hashes: SHA-256 of the "data" and the "prior", and of any "posterior" and ordinary "network".
        model: The description of a built-in model, or None.
        example: The "shape" and "dtype" of one example's features; or for a pytree, those of its "leaves".
        environment: The versions and the device that made it.
        kl_by_layer: Where `kl` is spent.
        guessing_errors: n times what the best constant answer scores on them.
        holdout_errors: n times what a learnt prior's own network, without noise, scores.
        details: The figures that only its kind has.
        risk: What is bounded: its "name", its "maximum", any "minimum" other than 0, and its settings.
        unit: What is independent: each "example", or each "group".
        warnings: Sentences on what in the data speaks against the assumptions.
        classes: For a classifier, each class's "label", "n", "errors", "trials" and "holdout_errors".
        capped: For any other model, the share of the rows whose loss reached the maximum.
        beta: Catoni's β, if it was fixed beforehand.
        program: The hash of the model's traced program, which depends on the `environment`.
        member: If the candidates are a `SearchSpace`: its name ("of"), and the "index" and "settings" chosen.
        surrogate: For the kind "disagreement", the fields of the certificate that it builds on.
        unlabelled, disagreements: Likewise, its `n` inputs, and its `errors` against the surrogate.
        independent: Whether its author declared the examples independent. What the checks saw all the same is
            among the `warnings`.
        void: Whether it was stored although its rows were seen to be dependent. It then guarantees nothing.
        columns: If the features were a frame, its path in their pytree and the names of its columns.
        sketch: For a pretrained encoder's features, a few sums by which `verify` knows them despite rounding.
        means: If the inequality has functions of the rescaled loss, the measured mean of each.
        bernstein: Under that inequality, in the risk's units: the "limit" b, the "centre" m, "u", the
            "sample_mean" of g, and for a stochastic network the "lower" limit that losses were raised to.
        reference_loss: For an excess, the reference's own mean loss on the n examples.
        distribution: The name of the posterior's distribution, if that is its author's own.
        parts: The `kind`, `inequality` and `risk` themselves. Unlike the fields, they are not stored.
        row_hashes: Those of the examples, by which `disagreement` knows fresh inputs. They are never stored
            or pickled, so a loaded certificate has None.
    """

    # As an `InitVar`, a value survives `replace` but stays out of `asdict`, whose result must fit in JSON.
    if TYPE_CHECKING:
        parts: Parts = field(kw_only=True)
        row_hashes: RowHashes | None = field(default=None, kw_only=True)
    else:
        parts: InitVar[Parts] = None
        row_hashes: InitVar[RowHashes | None] = None

    def __post_init__(self, *unstored: Any) -> None:
        parts, row_hashes = unstored
        object.__setattr__(self, "parts", parts)
        object.__setattr__(self, "row_hashes", row_hashes)
        validated(vars(self), Figures, "figures")
        check_possible(self)

    def __getstate__(self) -> dict[str, Any]:
        # Whoever has the rows' hashes can test whether a given person is among the examples.
        return vars(self) | {"row_hashes": None}

    def implied_bound(self) -> float:
        """The bound that the other figures give."""
        kind, inequality, _, _ = self.parts
        return self.mean_over_strata(lambda stratum: kind.bound(stratum, inequality))

    @property
    def empirical_error_bound(self) -> float:
        """An upper bound on the error on the n examples: by Monte Carlo, unless that error is exact."""
        return self.parts.kind.loss_bound(self)

    @property
    def guarantee(self) -> str:
        """The guarantee in one sentence."""
        return guarantee_of(self)

    def explain(self) -> str:
        """Say what the bound is made of, how it compares with guessing, and what to try next.

        Returns:
            Lines of text.

        >>> import jax, numpy as np, nonvacuous as nv
        >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
        >>> data, model, key = (x, x[:, 0] > x[:, 1]), nv.MLP(hidden=(8,)), jax.random.key(0)
        >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
        >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
        >>> print(nv.certify(model, prior, posterior, data, key=key).explain().splitlines()[0])
        The bound is the sum of:
        """
        return explained(self)

    def __str__(self) -> str:
        return printed(self)

    def __repr__(self) -> str:
        return f"<Certificate: {VOID}>" if self.void else super().__repr__()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What IPython shows at a prompt."""
        printer.text(str(self))

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return in_a_notebook(self)
