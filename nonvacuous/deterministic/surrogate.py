"""Any trained network, by how often it differs from a certified surrogate on inputs without labels."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.inequality import BINOMIAL, Inequality, Setting
from nonvacuous.bounds.rounding import BOUND_DECIMALS, UP
from nonvacuous.checks.figures import validated
from nonvacuous.checks.rechecks import Check, agreement, tolerance
from nonvacuous.core.chunks import even_share, rows_at_once
from nonvacuous.core.devices import Devices
from nonvacuous.core.errors import InputError
from nonvacuous.core.hashing import versions
from nonvacuous.core.randomness import stream
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.description import describe_example, in_words
from nonvacuous.inputs.examples import NO_CLASS, Examples
from nonvacuous.inputs.features import Features, checked_inputs, example_of
from nonvacuous.inputs.frames import in_order
from nonvacuous.proof.certificate import Figures
from nonvacuous.proof.counts import Count, Sample
from nonvacuous.proof.kind import Evaluation, Kind, Measurement, Networks, Subject
from nonvacuous.proof.network import batch_logits, trace_checked
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import Sampler
from nonvacuous.proof.trials import chunks, count_errors, plain_count
from nonvacuous.risks.zero_one import ERROR, mistakes
from nonvacuous.wording.summary import figure

OVERLAP = (
    "{:,} of the {:,} unlabelled inputs occur among the surrogate's examples, far more than chance "
    "explains, so a bound on them is void."
)
_SURROGATE_KINDS = ("stochastic", "single-draw", "occam", "margin", "holdout")
# A stated count may lie so many standard deviations, and as many inputs more, from the mean of fresh passes.
_PASSES, _DEVIATIONS = 40, 6


class Surrogate(NamedTuple):
    """A certified predictor: its model, what its certificate is about, and that certificate."""

    model: Model
    subject: Subject
    stated: Figures


@dataclass(frozen=True)
class Disagreement(Kind):
    """See `nonvacuous.deterministic.disagreement`. The network is the prior's mean, as in a holdout."""

    surrogate: Surrogate | None = field(default=None, repr=False, compare=False)

    name, stored_as, labelled = "disagreement", "prior", False
    inequalities = {BINOMIAL.name: BINOMIAL}
    assumptions = (
        "The unlabelled inputs are independent draws from the distribution that the network will meet, which "
        "is that of the surrogate's examples.",
        "Neither the network nor its surrogate was trained or chosen on those inputs, and the key and both "
        "deltas were fixed beforehand, apart from the choices that were charged.",
        "The surrogate was run with the model that it was certified with.",
    )

    def measure(self, on: Evaluation) -> Measurement:
        assert self.surrogate is not None
        check_surrogate(self.surrogate.stated, on.setting.delta)
        (count,) = self._counts(on, passes=1, same_program=True)
        figures = {"surrogate": _as_json(self.surrogate.stated), "unlabelled": count.trials}
        subject = Networks(on.prior, (on.prior.mean,))
        return Measurement(subject, count, 0.0, figures=figures | {"disagreements": count.errors})

    def _counts(self, on: Evaluation, passes: int, same_program: bool = False) -> list[Count]:
        """Each pass's disagreements. A stochastic surrogate draws fresh weights for each input of each."""
        assert self.surrogate is not None
        model, subject, stated = self.surrogate
        x, rows = shaped_as(on.sample.examples.x, stated.example), on.sample.rows
        params = subject.networks[0] if isinstance(subject, Networks) else subject.probe()
        network = trace_checked(model, subject.prior, params, (x, on.sample.examples.y))[0]
        # Other libraries trace one model to another program. `verify` measures its error again instead.
        comparable = same_program and stated.program and versions().items() <= stated.environment.items()
        if comparable and network.identity.digest != stated.program:
            raise InputError(
                "The surrogate was certified with another model. Pass that very model as surrogate_model=."
            )
        if (theirs := max(2, network.outputs)) != (ours := max(2, on.network.outputs)):
            raise InputError(f"The network has {ours} classes, but its surrogate has {theirs}.")
        sample = Sample(Examples(x, _answers(on)), rows, ERROR)
        if isinstance(subject, Networks):
            counts = [plain_count(network, params, sample)]
        else:
            sampler, devices = Sampler.of("auto", network, subject.prior), Devices.of(on.devices)
            keys = jax.random.split(stream(on.key, "disagreement"), passes)
            counts = [count_errors(sampler, subject, sample, key, len(rows), devices) for key in keys]
        return [Count(each.errors, each.trials) for each in counts]

    def selection_cost(self, prior: Prior, grid_index: None, details: Mapping[str, Any]) -> float:
        return math.log(prior.candidates)

    def check_figures(self, stated: Figures) -> None:
        super().check_figures(stated)
        check_surrogate(_surrogate_of(stated), stated.delta)
        if (stated.unlabelled, stated.disagreements) != (stated.n, stated.errors):
            raise InputError("The unlabelled inputs and the disagreements must be n and the errors.")

    def bound(self, stated: Figures, inequality: Inequality) -> float:
        """The surrogate's bound plus the binomial limit, added as whole millionths to round nothing down."""
        surrogate, scale = _surrogate_of(stated), 10**BOUND_DECIMALS
        left = Setting(stated.n, (stated.delta - surrogate.delta * UP) / UP)
        limit = inequality.bound(self.error_bound(stated), stated.selection_cost, left)
        return float(min(1, (round(min(1, surrogate.bound) * scale) + round(limit * scale)) / scale))

    def check_kl(self, stated: Figures, subject: Networks) -> list[Check]:
        return [agreement("KL", 0.0, stated.kl)]

    def check_error(self, stated: Figures, subject: Networks, on: Evaluation) -> Check:
        if self.surrogate is None:
            return Check("Disagreements", None, "not recounted, as that needs the surrogate and its model")
        counts = [each.errors for each in self._counts(on, _PASSES)]
        allowed = tolerance(stated, stated.n)
        allowed += _DEVIATIONS * (float(np.std(counts, ddof=1)) + 1) if len(counts) > 1 else 0
        mean = float(np.mean(counts))
        detail = (
            f"{mean:,.1f} in a fresh pass, against {stated.errors:,} stated; the tolerance is {allowed:.0f}"
        )
        return Check("Disagreements", abs(mean - stated.errors) <= allowed, detail)

    def summary(self, stated: Figures) -> dict[str, str]:
        surrogate = _surrogate_of(stated)
        return {
            "Examples": f"{stated.n:,} inputs without labels, and the surrogate's {surrogate.n:,}",
            "Surrogate": f"{surrogate.kind}, with the bound {figure(stated, surrogate.bound, upper=True)}",
            "Disagreements": f"{stated.errors:,}, or {stated.empirical_error:.5f} of the inputs",
            "Delta": f"{stated.delta}, of which {surrogate.delta} is the surrogate's",
        }

    def terms(self, stated: Figures) -> dict[str, float]:
        own = min(_surrogate_of(stated).bound, 1)
        seen = min(stated.empirical_error, max(stated.bound - own, 0))
        slack = max(stated.bound - own - seen, 0)
        return {"The surrogate's bound": own, "Disagreement on the inputs": seen, "Sampling slack": slack}

    def advice(self, stated: Figures, inequality: Inequality) -> list[str]:
        own, seen, slack = self.terms(stated).values()
        if slack > max(own, seen):
            step = "More unlabelled inputs would cut the slack: four times as many halve it."
        elif own > seen:
            step = "Tighten the surrogate. It may have any architecture, or a learnt prior."
        else:
            step = "Train the surrogate to imitate the network, as with start=, or lower the network's error."
        return [
            "What to try next:",
            f"  - {step}",
            "  - With labels for these inputs, deterministic.holdout is tighter.",
            "  - K tries on these inputs need candidates=K. With K surrogates, so does each one's prior.",
        ]


def check_surrogate(stated: Figures, delta: float) -> None:
    if (stated.bounded, stated.unit) != (ERROR, "example"):
        raise InputError(
            "A surrogate must be certified for the plain error on independent rows. Disagreement says "
            "nothing about another risk, or about groups."
        )
    if stated.kind not in _SURROGATE_KINDS:
        raise InputError(
            f"A surrogate's kind must be one of {', '.join(_SURROGATE_KINDS)}, not {stated.kind}."
        )
    if not stated.delta * UP < delta:
        raise InputError(
            f"The surrogate was certified at delta={stated.delta}, which leaves none of {delta} for the "
            "disagreement. Certify it at a smaller one, such as 0.025 of 0.035."
        )


def builds_on(stated: Figures, surrogate: Figures | None) -> bool:
    """Whether this is the certificate that `stated` has as its surrogate, or it has none and this is None."""
    if stated.surrogate is None or surrogate is None:
        return stated.surrogate is None and surrogate is None
    return _as_json(_surrogate_of(stated)) == _as_json(surrogate)


def _as_json(stated: Figures) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dataclasses.asdict(stated))))


def checked_unlabelled(unlabelled: Any, stated: Figures) -> Features:
    if isinstance(unlabelled, tuple) and len(unlabelled) == 2 and "shape" in stated.example:
        raise InputError("unlabelled must be the inputs alone, without labels, such as test.x.")
    return checked_inputs(in_order(unlabelled, stated.columns), None)


def shaped_as(x: Features, example: Mapping[str, Any]) -> Features:
    """The inputs, flattened or unflattened to the example that a certificate describes.

    No other reshaping is done, as it would scramble an image whose channels come first.
    """
    if isinstance(x, np.ndarray | jax.Array) and "shape" in example:
        ours, theirs = ([side for side in shape if side > 1] for shape in (x.shape[1:], example["shape"]))
        if ours in (theirs, [math.prod(theirs)]) or theirs == [math.prod(ours)]:
            x = x.reshape(len(x), *example["shape"])
    if describe_example(example_of(x)) != example:
        raise InputError(
            f"An unlabelled input is {in_words(example_of(x))}, but the run's are {dict(example)}."
        )
    return x


def _surrogate_of(stated: Figures) -> Figures:
    surrogate: Figures = validated(stated.surrogate, Figures, "surrogate")
    return surrogate


def _answers(on: Evaluation) -> NDArray[np.int32]:
    """The network's class for each input. A tie, or an output that is not finite, has none."""
    leaves, rows, answers = jax.device_put(jax.tree.leaves(on.prior.mean)), on.sample.rows, []
    size = even_share(len(rows), rows_at_once(on.network, jax.default_backend()))
    for x, _, real in chunks(on.sample.examples, rows, size):
        classes = ERROR.predictions(logits := batch_logits(on.network, leaves, x))
        answers.append(np.asarray(jnp.where(mistakes(logits, classes), NO_CLASS, classes), np.int32)[:real])
    return np.concatenate(answers)
