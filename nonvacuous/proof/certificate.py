"""The certificate: a guarantee, every figure that it rests on, and what it assumes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from nonvacuous.bounds.inequality import KL, MIN_EXAMPLES, Constants, Inequality, Setting
from nonvacuous.bounds.rounding import BOUND_DECIMALS, UP, confidence_percent, rounded_up
from nonvacuous.checks.overlap import RowHashes
from nonvacuous.core.errors import InputError, abridged, check_choice, check_count, printable
from nonvacuous.core.trees import branches
from nonvacuous.families.search_space import MAX_CANDIDATES
from nonvacuous.inputs.adapters import Origin
from nonvacuous.inputs.groups import Unit
from nonvacuous.proof.figures import Figures, GridIndex, bars, validated
from nonvacuous.proof.kind import Kind
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR

_INDEPENDENT: dict[Unit, str] = {
    "example": "The examples are independent draws from the distribution that the network will meet.",
    "group": "The groups are independent draws from the distribution that the network will meet. The rows of "
    "one group need not be independent.",
}
_FIXED = (
    "The model, the preparation of its features, the prior's seed and delta were fixed without seeing these "
    "examples, apart from the choices that were charged."
)
_RISK_FIXED = (
    "The risk, with any class, cap or costs, and the way of grouping rows were fixed beforehand too."
)
DECLARED_INDEPENDENT = (
    "The author declared that the {}s are independent. That is the author's word, and overrules the checks."
)
VOID = "This run gives no guarantee: its own record says that its rows are not independent draws."
_BETA_FIXED = "Catoni's beta was fixed without seeing these examples."
_OWN_RISK = (
    "The risk {!r} is its author's own function of the outputs and the label, both in 32 bits. It "
    "does not depend on these examples."
)
CLOSED_OVER = (
    "The model holds arrays besides its parameters. They are outside KL, and do not depend on these examples."
)
_BY_ORIGIN: dict[Origin, tuple[str, ...]] = {
    "module": (),
    "zero": ("No example that the network will meet is longer than the radius, which was known beforehand.",),
    "function": ("The initialiser that gave the prior's mean does not depend on these examples.",),
    "declared": (
        "The weights that the prior was given do not depend on these examples, as its author declared.",
    ),
}
OWN_PART = "The {} {!r} is its author's own, and is valid. This library has not proved it."
_MAX_CLASSES = 20


class Parts(NamedTuple):
    """What gives a certificate's figures their meaning. The fourth part, the family, is the prior's."""

    kind: Kind
    inequality: Inequality
    risk: Risk
    unit: Unit

    def selection_cost(self, prior: Prior, grid_index: GridIndex | None, details: Mapping[str, Any]) -> float:
        """All the nats that the union bound charges."""
        return float(self.kind.selection_cost(prior, grid_index, details) + self.inequality.cost)

    def assumptions(self, prior: Prior, holds_arrays: bool, independent: bool = False) -> tuple[str, ...]:
        """What the guarantee depends on.

        Args:
            prior: What the predictor is measured from.
            holds_arrays: Whether the model closes over arrays.
            independent: Whether the user declared the examples independent.
        """
        declared = [DECLARED_INDEPENDENT.format(self.unit)] if independent else []
        if not self.kind.labelled:
            return (*self.kind.assumptions, *declared, *[CLOSED_OVER] * holds_arrays)
        sentences = [
            _INDEPENDENT[self.unit],
            *declared,
            _FIXED,
            *[_RISK_FIXED] * (self.risk != ERROR or self.unit == "group"),
        ]
        sentences += [*_BY_ORIGIN[prior.origin], *[CLOSED_OVER] * holds_arrays]
        sentences += [*self.kind.assumptions, *prior.family.assumptions]
        sentences += [prior.pretrained.assumption] if prior.pretrained else []
        sentences += [_BETA_FIXED] * (self.inequality.fixed_beta is not None)
        if prior.split is not None:
            size, parts = prior.split.size, prior.split.parts
            sentences.append(
                f"The prior learnt only from the {size:,} other {parts} that a random split set aside."
            )
        if prior.frozen:
            names = abridged(branches(prior.mean, prior.frozen), 4)
            sentences.append(
                f"The frozen arrays ({names}) are outside KL, and do not depend on these examples."
            )
        if not type(self.kind).__module__.startswith("nonvacuous."):
            sentences.append(OWN_PART.format("kind", self.kind.name))
        if self.inequality.name not in self.kind.inequalities:
            sentences.append(OWN_PART.format("inequality", self.inequality.name))
        return (*sentences, *[_OWN_RISK.format(self.risk.name)] * self.risk.own)


class _Text(str):
    """Shows as it prints, at a prompt and in a notebook too."""

    def __repr__(self) -> str:
        return str(self)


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
        risk: What is bounded: its "name", its "maximum" and its settings.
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
        parts: The `kind`, `inequality` and `risk` themselves. Unlike the fields, they are not stored.
        row_hashes: Those of the examples, by which `disagreement` knows fresh inputs. They are never stored
            or pickled, so a loaded certificate has None.
    """

    # The parts survive `replace`, but stay out of `asdict` and `vars`, whose results must fit in JSON.
    if TYPE_CHECKING:
        parts: Parts = field(kw_only=True)
        row_hashes: RowHashes | None = field(default=None, kw_only=True)
    else:
        __slots__ = ("_parts", "_row_hashes")
        parts: InitVar[Parts] = property(lambda self: self._parts)
        row_hashes: InitVar[RowHashes | None] = property(lambda self: self._row_hashes)

    def __post_init__(self, *given: Any) -> None:
        parts, hashes = given
        object.__setattr__(self, "_parts", parts)
        object.__setattr__(self, "_row_hashes", hashes if isinstance(hashes, np.ndarray) else None)
        kind, inequality, risk, unit = self.parts
        validated(vars(self), Figures, "figures")
        validated(self.details, kind.details, "details")
        check_choice("kind", self.kind, [kind.name])
        check_choice("inequality", self.inequality, [inequality.name])
        check_choice("unit", self.unit, [unit])
        if self.beta != inequality.fixed_beta:
            raise InputError(f"A certificate's beta must be its inequality's, not {self.beta}.")
        check_count("candidates", self.candidates, maximum=MAX_CANDIDATES)
        for array in self.example.get("leaves", {"": self.example}).values():
            check_choice("example dtype", array["dtype"], [*np.sctypeDict, "bfloat16"])
        if self.risk != risk.describe() or self.example.keys() not in ({"shape", "dtype"}, {"leaves"}):
            raise InputError("A certificate's risk or example is not described as it must be.")
        if self.bound < risk.maximum * 10**-BOUND_DECIMALS / UP:
            raise InputError(f"No certificate has the bound {self.bound}.")
        # One class may have too few examples, and is then bounded by the maximum.
        Setting(self.n if risk.trained == risk else MIN_EXAMPLES, self.delta, self.constants).check()
        check_constants(self.constants, inequality)
        if {each is None for each in (self.surrogate, self.unlabelled, self.disagreements)} != {
            kind.labelled
        }:
            raise InputError(
                "A surrogate, unlabelled inputs and disagreements belong to one kind, and together."
            )
        self._check_counts()
        if cast(Any, kind).check_figures(self) is not None:
            raise InputError(f"The check_figures of {kind.name!r} must raise an error, not return or yield.")
        arrays = ["posterior"] * kind.has_posterior + ["network"] * (kind.stored_as != "posterior")
        if self.hashes.keys() != {"data", "prior", *arrays}:
            raise InputError("A certificate needs the hashes of its data and of its arrays, and no others.")

    def _check_counts(self) -> None:
        risk, labels = self.parts.risk, [each["label"] for each in self.classes]
        totals = [(name, getattr(self, name), self.n) for name in ("guessing_errors", "holdout_errors")]
        for name, total, count in [("errors", self.errors, self.trials), *totals]:
            if risk.zero_one and not risk.by_class and self.unit == "example":
                check_count(name, cast(int, total or 0), 0, count)
            elif (total or 0) > count * risk.maximum * UP:
                raise InputError(f"{name} must be at most {count * risk.maximum:,}, not {total:,}.")
        possible = all(
            each["errors"] <= each["trials"] and (each["holdout_errors"] or 0) <= each["n"] <= each["trials"]
            for each in self.classes
        )
        if not possible or labels != (
            list(range(max(2, len(labels)))) if risk.by_class else sorted({*labels})
        ):
            raise InputError("A certificate's classes must be listed in order, each with possible counts.")

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return vars(self), {"_parts": self.parts, "_row_hashes": None}

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        for name, value in (state[0] | state[1]).items():
            object.__setattr__(self, name, value)

    @property
    def empirical_error_bound(self) -> float:
        """An upper bound on the error on the n examples: by Monte Carlo, unless that error is exact."""
        return self.parts.kind.loss_bound(self)

    def implied_bound(self) -> float:
        """The bound that the other figures give. `certify` and `verify` both use it."""
        return self.mean_over_strata(lambda each: self.parts.kind.bound(each, self.parts.inequality))

    @property
    def guarantee(self) -> str:
        """The guarantee in one sentence."""
        if self.void:
            return VOID
        kind, _, risk, unit = self.parts
        vacuous = ", which says nothing" * (rounded_up(self.bound / risk.maximum, 4) >= 1)
        if self.bound > risk.maximum:
            vacuous += f": the bound is {rounded_up(self.bound, 4):,}"
        phrase = risk.phrase(risk.shown(min(self.bound, risk.maximum), upper=True), unit)
        return (
            f"With probability at least {confidence_percent(self.delta)}%, {kind.predictor} "
            f"{phrase} from the same distribution{vacuous}."
        )

    def explain(self) -> str:
        """Say what the bound is made of, how it compares with guessing, and what to try next.

        Returns:
            Lines of text.

        >>> print(certificate.explain().splitlines()[0])
        The bound is the sum of:
        """
        if self.void:
            return _Text(self)
        kind, inequality, risk, unit = self.parts
        decimals = max(0, 4 - math.floor(math.log10(risk.maximum)))
        lines = ["The bound is the sum of:", *bars(kind.terms(self), f"{{:,.{decimals}f}}")]
        lines += self.class_errors()
        if (guess := self.guessing_error) is not None:
            useless = " The bound is no better than always guessing." * (
                self.bound >= guess and risk.trained == risk
            )
            lines.append(risk.guessing(guess, unit) + useless)
        return _Text("\n".join([*lines, *kind.advice(self, inequality), *cautions(self.warnings)]))

    def class_errors(self) -> list[str]:
        """Lines that give each class's measured error."""
        return ["Each class's measured error, which is not certified:", *_rows(self._class_rows())] * bool(
            self.classes
        )

    def _class_rows(self) -> dict[str, str]:
        """The classes' measured errors. Of many, the worst."""
        measured = [each for each in self.count.classes if each.trials]
        shown = sorted(sorted(measured, key=lambda each: -each.errors / each.trials)[:_MAX_CLASSES])
        rows = {
            f"Class {label}": f"{errors / trials:.2%} on {n:,} {self.unit}{'s' * (n > 1)}"
            for label, n, errors, trials in shown
        }
        return rows | (
            {"Other classes": f"{rest:,}, none worse"} if (rest := len(measured) - len(shown)) else {}
        )

    def __repr__(self) -> str:
        return f"<Certificate: {VOID}>" if self.void else super().__repr__()

    def __str__(self) -> str:
        if self.void:
            return "\n".join([VOID, *cautions(self.warnings)])
        kind, inequality, risk, unit = self.parts
        rows = {f"{unit.title()}s": f"{self.n:,}", **kind.summary(self)}
        if inequality.name != KL.name:
            rows["Inequality"] = inequality.name + (f", at beta = {self.beta:g}" if self.beta else "")
        if self.member is not None:
            index, space = self.member["index"], self.member["of"]
            rows["Candidate"] = f"index {index:,} in {space!r}, which is charged as {self.candidates:,}"
        if risk.trained.by_class:
            rows |= {name: f"measured error {text}" for name, text in self._class_rows().items()}
        if few := [each for each in self.strata if each.n < MIN_EXAMPLES]:
            which = f"{len(few)} of the classes" if risk.by_class else "the class"
            rows["Too few"] = f"with under {MIN_EXAMPLES} {unit}s, the bound on {which} is 100%"
        if self.capped is not None:
            about = f", or about {self.capped * self.n:,.0f} examples," * (unit == "example")
            rows["At the cap"] = f"{self.capped:.2%} of the rows{about} lose the most"
        if risk != ERROR and (guess := self.guessing_error) is not None:
            rows["Guessing"] = risk.guessing(guess, unit)
        if (holdout := self.holdout_bound) is not None and kind.stored_as != "prior":
            rows["For comparison"] = (
                f"the prior's own network has the holdout bound {risk.shown(holdout, upper=True)}; "
                "each bound holds alone, not the lower of the two"
            )
        return "\n".join([self.guarantee, *cautions(self.warnings), *_rows(rows), listed(self.assumptions)])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def _rows(rows: Mapping[str, str]) -> list[str]:
    return [f"  {name:<15} {value}" for name, value in rows.items()]


def cautions(warnings: Sequence[str]) -> list[str]:
    return [f"Warning: {printable(each)}" for each in warnings]


def inherited(sentences: Sequence[str]) -> tuple[str, ...]:
    """A surrogate's assumptions or warnings, as those of the certificate that builds on it."""
    return tuple(f"For the surrogate: {each}" for each in sentences)


def listed(assumptions: Sequence[str]) -> str:
    return "\n".join(["It assumes:", *(f"  - {printable(each)}" for each in assumptions)])


def check_constants(constants: Constants, inequality: Inequality) -> None:
    if constants not in inequality.constants:
        raise InputError(
            f"The constants {constants!r} belong to the inequality 'kl', not to {inequality.name!r}."
        )
