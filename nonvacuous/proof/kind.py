"""What a kind of certificate must provide: which predictor it is about, and how that is measured and bounded.

The default kind, the stochastic network, is in `certify.py`. `nonvacuous.kinds` has the public names.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import jax
import msgspec
import numpy as np

from nonvacuous.bounds.inequality import Inequality, Setting
from nonvacuous.checks.rechecks import Check, counted_again
from nonvacuous.core.devices import DeviceList
from nonvacuous.core.errors import InputError
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.groups import Unit
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.counts import Count, Sample
from nonvacuous.proof.network import Network
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.trials import plain_count
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.wording.explanation import ordinary_terms
from nonvacuous.wording.summary import ordinary_rows

if TYPE_CHECKING:
    from nonvacuous.proof.certificate import Figures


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
    """The posterior that a subject is, or that its networks were drawn from."""
    return subject.posterior if isinstance(subject, Networks) else subject


def hashes_of(subject: Subject) -> dict[str, str]:
    """The hashes of a subject's prior, and of any posterior and networks."""
    hashes = {"prior": subject.prior.fingerprint()}
    posterior = posterior_of(subject)
    if posterior is not None:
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
        prior: What the predictor is measured from.
        posterior: The posterior, if the kind has one.
        weights: The trained parameters, if the kind takes them.
        key: The user's key. Take a stream of your own from it.
        devices: Those to share the examples among, or None for all.
        progress: To be called as the work advances.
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

    def measured(self, params: Params, progress: Progress = silent) -> Count:
        """Measure the network with these parameters on the bound's rows."""
        return plain_count(self.network, params, self.sample, progress)


@dataclass(frozen=True)
class Measurement:
    """What a kind measured.

    Attributes:
        subject: The predictor to certify.
        count: Its losses on the bound's rows.
        kl: Its complexity in nats: KL, a log density ratio or the length of a code.
        details: The figures that only this kind has, as its `Details` list them.
        delta_monte_carlo: The part of δ that Monte Carlo spends, if the losses were sampled.
        sampler: How the weights were then drawn.
        kl_by_layer: Where `kl` is spent.
        figures: Any other fields of its `Certificate`, by name.
        inequality: The form of the inequality that a pilot run led to, if there was one.
    """

    subject: Subject
    count: Count
    kl: float
    details: Mapping[str, Any] = field(default_factory=dict)
    delta_monte_carlo: float = 0.0
    sampler: str = "none"
    kl_by_layer: Mapping[str, float] = field(default_factory=dict)
    figures: Mapping[str, Any] = field(default_factory=dict)
    inequality: Inequality | None = None


class Details(msgspec.Struct, forbid_unknown_fields=True):
    """The figures that only one kind has. A kind lists their names and types in a subclass."""


@dataclass(frozen=True)
class Kind(ABC):
    """Which predictor is certified: how it is measured, bounded, rechecked, used and described.

    A subclass sets `name` and `inequalities`, and defines `measure`, `selection_cost` and `check_kl`. Its
    fields are options for `measure` alone. Every other method reads `stated`, the figures that a certificate
    states, so that it works on a stored one too. The argument `on` holds the model and the examples.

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

    def check_origin(self, prior: Prior) -> None:
        """Refuse a prior that was made for another kind, and that this kind's theorem does not cover."""
        if prior.origin == "trained" and self.labelled:
            raise InputError(
                "The prior of a run by disagreement is its trained network, which may have seen these "
                "examples. The surrogate's is run.surrogate.prior. If the network never saw them, say so "
                "with Prior.declared(run.params)."
            )
        if self.zero_prior != (prior.origin == "zero" and prior.split is None):
            raise InputError("The margin bound needs its own prior at 0, and no other bound takes that one.")

    # The argument

    @abstractmethod
    def measure(self, on: Evaluation) -> Measurement:
        """Make the predictor, and count its errors."""

    @abstractmethod
    def selection_cost(self, prior: Prior, grid_index: Any, details: Mapping[str, Any]) -> float:
        """The nats to charge for all that was chosen. `grid_index` is the posterior's, if there is one."""

    def members(self, stated: Figures) -> int:
        """How many networks the predictor has."""
        return 1

    def error_bound(self, stated: Figures) -> float:
        """An upper bound on the predictor's mean loss on the n examples, rescaled to [0, 1]."""
        return max(stated.errors / stated.trials - stated.minimum, 0) / stated.width

    def mean_bounds(self, stated: Figures) -> list[float]:
        """Likewise for the mean of each of the inequality's functions."""
        return list(stated.means)

    def loss_bound(self, stated: Figures) -> float:
        """`error_bound` in the risk's units. For a balanced error, it is the mean of the classes'."""
        bounds = [self.error_bound(stratum) if stratum.trials else 1 for stratum in stated.strata]
        return stated.minimum + stated.width * math.fsum(bounds) / len(bounds)

    def bound(self, stated: Figures, inequality: Inequality) -> float:
        """The bound that one stratum's figures give on the risk, rescaled to [0, 1]."""
        error = self.mean_bounds(stated) if stated.means else self.error_bound(stated)
        return inequality.bound(error, stated.nats, stated.setting)

    # Checking a stored certificate

    @abstractmethod
    def check_kl(self, stated: Figures, subject: Any) -> Iterable[Check]:
        """Recompute the stated `kl` from the stored subject alone."""

    def check_figures(self, stated: Figures) -> None:
        """Refuse figures that no certificate of this kind could have."""
        if (stated.sampler, stated.delta_monte_carlo, stated.constants) != ("none", 0, "maurer"):
            raise InputError("An ordinary network's certificate has no Monte Carlo step or other constants.")
        one_pass = all(stratum.trials == stratum.n * self.members(stated) for stratum in stated.strata)
        # Only a draw's log density ratio can be negative.
        possible_kl = stated.kl >= 0 or self.has_posterior
        if not (one_pass and possible_kl):
            raise InputError(f"The trials, kl and details are not those of the kind {self.name}.")

    def check_error(self, stated: Figures, subject: Any, on: Evaluation) -> Check | Iterable[Check]:
        """Measure the stored subject again, and compare with the stated errors."""
        return counted_again(stated, [on.measured(params) for params in subject.networks])

    # Using and describing the predictor

    def decode(self, stated: Figures, prior: Prior, code: bytes) -> Params:
        """The network that a stored file stands for. Only a kind that is `stored_as` a code has one."""
        raise InputError(f"The kind {self.name} has no code.")

    def predict(self, model: Model, subject: Any, x: Any, key: Any, risk: Risk) -> Any:
        """Each example's answer from the one network, or its class by the hard vote of the networks."""
        from nonvacuous.predictions import plain_predictions

        return plain_predictions(model, subject.prior, subject.networks, x, risk)

    def summary(self, stated: Figures) -> dict[str, str]:
        """The rows that a printed certificate has, below the number of examples."""
        return ordinary_rows(stated)

    def terms(self, stated: Figures) -> dict[str, float]:
        """The amounts that add up to the bound, by name."""
        return ordinary_terms(stated)

    def advice(self, stated: Figures, inequality: Inequality) -> list[str]:
        """Further lines for `explain`."""
        return []
