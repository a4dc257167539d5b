"""What a kind of certificate must provide to measure, bound and recheck its predictor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import msgspec
import numpy as np

from nonvacuous.bounds.inequality import Inequality, Setting
from nonvacuous.core.devices import DeviceList
from nonvacuous.core.errors import InputError, printable
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.groups import Unit
from nonvacuous.predictions import plain_predictions
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.counts import Count, Sample, pooled
from nonvacuous.proof.figures import Figures, figure
from nonvacuous.proof.network import Network
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.trials import plain_count
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR


@dataclass(frozen=True, eq=False)
class Networks:
    """One ordinary network, or the members of a vote.

    Attributes:
        prior: What they are measured from.
        networks: The parameters of each.
        posterior: What they were drawn from, if they were.
        code: The file that the one network is decoded from, if there is one.
    """

    prior: Prior
    networks: tuple[Params, ...] = field(repr=False)
    posterior: Posterior | None = None
    code: bytes | None = field(default=None, repr=False)


Subject = Posterior | Networks
"""What a certificate is about."""


def posterior_of(subject: Subject) -> Posterior | None:
    return subject.posterior if isinstance(subject, Networks) else subject


def hashes_of(subject: Subject) -> dict[str, str]:
    """The hashes of a subject's prior, and of any posterior and networks."""
    hashes = {"prior": subject.prior.fingerprint()}
    if (posterior := posterior_of(subject)) is not None:
        hashes["posterior"] = posterior.fingerprint()
    if isinstance(subject, Networks):
        # Another machine may decode a file to other last bits, so it is the file that counts.
        stored = subject.networks if subject.code is None else np.frombuffer(subject.code, np.uint8)
        hashes["network"] = fingerprint(jax.tree.leaves(stored))
    return hashes


class Evaluation(NamedTuple):
    """What a kind is given, to measure a predictor or to recheck one.

    Attributes:
        network: The traced model.
        sample: The `examples`, their `groups`, the `risk`, and the `rows` that the prior never saw.
        setting: The number `n` of independent units that the risk is taken over, and the total `delta`.
        prior, posterior, weights, key, devices, progress: As given to `certify_as`.
    """

    network: Network
    sample: Sample
    setting: Setting
    prior: Prior
    posterior: Any
    weights: Params = None
    key: Any = None
    devices: DeviceList = None
    progress: Progress = silent

    def measured(self, params: Params) -> Count:
        """Measure the network with these parameters on the bound's rows."""
        return plain_count(self.network, params, self.sample)


@dataclass(frozen=True)
class Measurement:
    """What a kind measured: the `subject` to certify, its `count`, and fields of its `Certificate`.

    Those that have no attribute of their own here are in `figures`, by name.
    """

    subject: Subject
    count: Count
    kl: float
    details: Mapping[str, Any] = field(default_factory=dict)
    delta_monte_carlo: float = 0.0
    sampler: str = "none"
    kl_by_layer: Mapping[str, float] = field(default_factory=dict)
    figures: Mapping[str, Any] = field(default_factory=dict)


class Check(NamedTuple):
    """One thing that was recomputed. `passed` is None where it could not be."""

    name: str
    passed: bool | None
    detail: str

    def __str__(self) -> str:
        """Print it on one line, escaped, so that no text from a folder can pass for a verdict."""
        mark = {True: "ok", False: "FAILED", None: "skipped"}[self.passed]
        return f"{mark:<8}{self.name}: {printable(self.detail)}"


def agreement(name: str, ours: float, stated: float, tolerance: float = 1e-12) -> Check:
    """Compare a recomputed amount of nats with the stated one. Other machines' logarithms may differ."""
    agree = math.isclose(ours, stated, rel_tol=tolerance, abs_tol=tolerance)
    return Check(name, agree, f"{ours:.6f} nats" + ("" if agree else f", but it states {stated!r}"))


class Details(msgspec.Struct, forbid_unknown_fields=True):
    """The figures that only one kind has. A kind lists their names and types in a subclass."""


@dataclass(frozen=True)
class Kind(ABC):
    """Which predictor is certified: how it is measured, bounded, rechecked, used and described.

    A subclass sets `name` and `inequalities`, and defines `measure`, `selection_cost` and `check_kl`. Its
    fields are options for `measure` alone: every other method reads the stated figures.

    Attributes:
        name: What the certificate calls it.
        predictor: What the guarantee calls its predictor.
        inequalities: Those that are valid for it, by name. The first is the default.
        takes_own_inequality: Whether a user's own inequality may replace them.
        risks: Those that it is valid for: the "error" on independent rows alone; any "zero-one" risk, with
            or without groups; or any "bounded" one.
        details: The `Details` that its certificates have.
        has_posterior: Whether its subject has a posterior.
        stored_as: How its predictor is stored: as "arrays"; as a "code", which `decode` reads; or not apart,
            since it is the "posterior" or the mean of the "prior".
        zero_prior: Whether its prior is centred on 0, and not on a network.
        labelled: Whether it reads the examples' labels. If not, it builds on a surrogate's certificate.
        assumptions: What its guarantee depends on, besides what all labelled kinds do.
    """

    name: ClassVar[str]
    predictor: ClassVar[str] = "the network"
    inequalities: ClassVar[Mapping[str, Inequality]]
    takes_own_inequality: ClassVar[bool] = False
    risks: ClassVar[Literal["error", "zero-one", "bounded"]] = "error"
    details: ClassVar[type[Details]] = Details
    has_posterior: ClassVar[bool] = False
    stored_as: ClassVar[Literal["arrays", "code", "posterior", "prior"]] = "arrays"
    zero_prior: ClassVar[bool] = False
    labelled: ClassVar[bool] = True
    assumptions: ClassVar[tuple[str, ...]] = ()

    @property
    def takes_weights(self) -> bool:
        """Whether its predictor is made from trained weights, and not from a posterior or the prior."""
        return not self.has_posterior and self.stored_as != "prior"

    def valid_inequalities(self, risk: Risk, unit: Unit) -> Mapping[str, Inequality]:
        """The inequalities for this risk and unit. One that the kind cannot bound is refused."""
        if self.risks == "error" and (risk, unit) != (ERROR, "example"):
            raise InputError(f"The kind {self.name} bounds only the plain error on independent rows.")
        if self.risks == "zero-one" and not risk.zero_one:
            raise InputError(
                f"The kind {self.name} cannot bound the risk {risk.name!r}: its theorem counts mistakes, "
                "and so needs a loss of 0 or 1. The stochastic network, a single draw, occam and holdout "
                "take any risk."
            )
        return self.inequalities

    @abstractmethod
    def measure(self, on: Evaluation) -> Measurement:
        """Make the predictor, and count its errors."""

    @abstractmethod
    def selection_cost(self, prior: Prior, grid_index: Any, details: Mapping[str, Any]) -> float:
        """The nats to charge for all that was chosen. `grid_index` is the posterior's, if there is one."""

    @abstractmethod
    def check_kl(self, stated: Figures, subject: Any) -> Iterable[Check]:
        """Recompute the stated `kl` from the stored subject alone."""

    def check_figures(self, stated: Figures) -> None:
        """Refuse figures that no certificate of this kind could have."""
        if (stated.sampler, stated.delta_monte_carlo, stated.constants) != ("none", 0, "maurer"):
            raise InputError("An ordinary network's certificate has no Monte Carlo step or other constants.")
        one_pass = all(each.trials == each.n * self.members(stated) for each in stated.strata)
        if not one_pass or (stated.kl < 0 and not self.has_posterior):
            raise InputError(f"The trials, kl and details are not those of the kind {self.name}.")

    def members(self, stated: Figures) -> int:
        """How many networks the predictor has."""
        return 1

    def error_bound(self, stated: Figures) -> float:
        """An upper bound on the predictor's mean loss on the n examples, divided by the largest loss."""
        return stated.errors / stated.trials / stated.maximum

    def loss_bound(self, stated: Figures) -> float:
        """The same in the risk's units. For a balanced error, it is the mean of the classes'."""
        bounds = [self.error_bound(each) if each.trials else 1 for each in stated.strata]
        return stated.maximum * math.fsum(bounds) / len(bounds)

    def bound(self, stated: Figures, inequality: Inequality) -> float:
        """The bound that one stratum's figures give on the risk divided by its maximum."""
        return inequality.bound(self.error_bound(stated), stated.kl + stated.selection_cost, stated.setting)

    def check_error(self, stated: Figures, subject: Any, on: Evaluation) -> Check:
        """Measure the stored subject again, and compare with the stated errors."""
        return counted_again(stated, list(map(on.measured, subject.networks)))

    def decode(self, stated: Figures, prior: Prior, code: bytes) -> Params:
        """The network that a stored file stands for. Only a kind that is `stored_as` a code has one."""
        raise InputError(f"The kind {self.name} has no code.")

    def predict(self, model: Model, subject: Any, x: Any, key: Any, risk: Risk) -> Any:
        """Each example's answer from the one network, or its class by the hard vote of the networks."""
        return plain_predictions(model, subject.prior, subject.networks, x, risk)

    def summary(self, stated: Figures) -> dict[str, str]:
        """The rows that a printed certificate has, below the number of examples."""
        return {
            f"{stated.bounded.noun} on them": figure(stated, stated.empirical_error),
            "Delta": str(stated.delta),
        }

    def terms(self, stated: Figures) -> dict[str, float]:
        """The amounts that add up to the bound, by name."""
        error = stated.empirical_error
        return {
            f"{stated.bounded.noun} on the {stated.unit}s": error,
            "Complexity": max(stated.bound - error, 0),
        }

    def advice(self, stated: Figures, inequality: Inequality) -> list[str]:
        """Further lines for `explain`."""
        return []


def counted_again(stated: Figures, counts: Sequence[Count], *expected: Sequence[float]) -> Check:
    """Compare the networks' losses with the stated ones, and each network's with each `expected` list."""
    total, allowed = pooled(counts), tolerance(stated, stated.n)
    gaps = [np.abs(np.subtract([count.errors for count in counts], each)).max() for each in expected]
    agree = max([abs(total.errors - stated.errors) / len(counts), *gaps]) <= allowed and all(
        abs(ours.errors - theirs.errors) <= len(counts) * (stated.n // 10_000 + 1e-6 * ours.n)
        for ours, theirs in zip(total.classes, stated.count.classes, strict=False)
    )
    agree &= abs((total.capped or 0) - (stated.capped or 0)) <= 1e-3 + 1 / stated.n
    ours, theirs = (f"{each:,.10g}" for each in (total.errors, stated.errors))
    noun = "errors" if stated.bounded.zero_one else "lost in all"
    return Check(
        "Error", bool(agree), f"{ours} {noun}, against {theirs} stated; each may differ by {allowed:.3g}"
    )


def tolerance(stated: Figures, n: int) -> float:
    """By how much another machine's rounding may change the total loss on n units.

    It may tip an example that lies on the boundary between two classes, and it moves any other loss a little.
    """
    risk = stated.bounded
    whole = risk.zero_one and not risk.by_class and stated.unit == "example"
    return risk.maximum * (n // 10_000 + n * (0 if whole else 1e-6 if risk.classifies else 1e-4))
