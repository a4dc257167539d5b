"""Any trained network, by how often it disagrees with a certified surrogate on inputs without labels.

The bound is the surrogate's, plus a binomial limit on that rate.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.fixed_network import BINOMIAL
from nonvacuous.bounds.inequality import DEFAULT_DELTA, Inequality, Setting
from nonvacuous.bounds.rounding import BOUND_DECIMALS, UP
from nonvacuous.checks.figures import validated
from nonvacuous.checks.independence import signs_of_dependence
from nonvacuous.checks.overlap import RowHashes, overlap_beyond_chance, row_hashes
from nonvacuous.checks.rechecks import INDEPENDENCE, Check, agreement, tolerance
from nonvacuous.core.chunks import even_share, rows_at_once
from nonvacuous.core.devices import Devices
from nonvacuous.core.errors import InputError, check_probability
from nonvacuous.core.hashing import versions
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params, check_weights
from nonvacuous.inputs.adapters import Model, module_of
from nonvacuous.inputs.description import describe_example, describe_model, in_words
from nonvacuous.inputs.examples import NO_CLASS, Data, Examples
from nonvacuous.inputs.features import Features, checked_inputs, example_of, row_count
from nonvacuous.inputs.frames import column_names, data_in_order, in_order
from nonvacuous.inputs.parameters import checked_variables
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.models.registry import rebuild
from nonvacuous.proof.certificate import Certificate, Figures
from nonvacuous.proof.certify import certify_as
from nonvacuous.proof.counts import Count, Sample
from nonvacuous.proof.kind import Evaluation, Kind, Measurement, Networks
from nonvacuous.proof.network import Network, batch_logits, trace, trace_checked, trace_on
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import Sampler
from nonvacuous.proof.trials import chunks, count_errors, plain_count
from nonvacuous.risks.zero_one import ERROR, mistakes
from nonvacuous.run import Run, is_about_its_subject
from nonvacuous.wording.summary import figure

_SURROGATE_KINDS = ("stochastic", "single-draw", "occam", "margin", "holdout")
_FRESH_PASSES = 40
# A stated count may lie so many standard deviations, and as many inputs more, from the fresh passes' mean.
_MAX_DEVIATIONS = 6


def disagreement(
    model: Model,
    params: Params,
    run: Run,
    unlabelled: Any,
    *,
    key: jax.Array,
    delta: float = DEFAULT_DELTA,
    surrogate_model: Model | None = None,
    data: Data | None = None,
    candidates: int = 1,
    independent: bool = False,
) -> Run:
    """Certify a network that was trained in any way, unchanged, by its disagreement with a certified one.

    Wherever the network f errs, a draw h from the surrogate Q errs too or differs from f. So
    L(f) ≤ L(Q) + P(f(x) ≠ h(x)). The last term is bounded by the Clopper–Pearson limit at δ − δ₁, from one
    pass over inputs that need no labels. A tie, or an output that is not finite, disagrees.

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)`.
        params: Its parameters. They may have been trained on the surrogate's examples.
        run: The surrogate: a stochastic or a single network, certified for the plain error on independent
            rows at a δ₁ below `delta`, such as 0.025.
        unlabelled: Inputs that neither network has seen. An array is flattened or unflattened for each model.
        key: Gives the surrogate's fresh weights for each input. Fix it beforehand.
        delta: δ, the total probability that the certificate is false.
        surrogate_model: The model that `run` was certified with. By default it is rebuilt if it is a
            built-in one, and is otherwise `model`.
        data: The surrogate's examples. The inputs are refused if more occur in them than chance explains.
            Only a surrogate that was loaded or unpickled needs them, since it has no hashes of its rows.
        candidates: How many pairs of a network and a surrogate may be tried on these inputs. It divides
            δ − δ₁ alone, so to choose among K surrogates, give each one's prior `candidates=K` too.
        independent: Your word that the inputs are independent. Without it, inputs that are seen to be
            dependent are refused. It does not excuse those that the surrogate has seen.

    Returns:
        The run. Its `params` are the network's, and its `surrogate` is `run`. Its `prior` only holds those
        trained weights, so no other certificate accepts it.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data = (x, x[:, 0] > x[:, 1])
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
    >>> surrogate = nv.Run(nv.certify(model, prior, posterior, data, key=key, delta=0.025), posterior)
    >>> fresh = np.random.default_rng(1).uniform(-1, 1, (1000, 4))
    >>> run = nv.deterministic.disagreement(model, posterior.mean, surrogate, fresh, key=key)
    >>> surrogate.certificate.bound < run.certificate.bound < 0.3
    True
    """
    check_weights("params", params)
    check_probability("delta", delta)
    _check_can_be_built_on(run, delta)
    theirs = run.certificate
    # Both networks read the surrogate's features.
    check_same_encoder(run.prior.pretrained, unlabelled, data)
    weights, frozen = checked_variables(params, ())
    prior = Prior.sealed(
        weights,
        key=None,
        grid=None,
        origin="trained",
        candidates=candidates,
        frozen=frozen,
        pretrained=run.prior.pretrained,
    )
    x = _shaped_for(model, prior, _checked_inputs(unlabelled, theirs), theirs.example)

    surrogate_model = _model_of(run, model, surrogate_model)
    surrogate = Surrogate(run, surrogate_model, _rows_seen_by(run, surrogate_model, data))
    overlap = surrogate.overlap(x)
    if overlap is not None:
        raise InputError(f"{overlap} Use inputs that neither network has seen.")

    certificate, network = certify_as(
        Disagreement(surrogate),
        model,
        prior,
        _without_labels(x),
        key=key,
        delta=delta,
        independent=independent,
    )
    certificate = replace(
        certificate,
        assumptions=certificate.assumptions + inherited(theirs.assumptions),
        warnings=certificate.warnings + inherited(theirs.warnings),
        columns=theirs.columns or column_names((unlabelled, None)),
        guessing_errors=None,
        # The certificate keeps nothing of either set of rows.
        row_hashes=None,
        parts=certificate.parts._replace(kind=Disagreement()),
    )
    return Run(certificate, network, surrogate=run)


class Surrogate(NamedTuple):
    """A certified predictor: its run, its model, and the hashes of its examples if those are known."""

    run: Run
    model: Model
    seen: RowHashes | None

    def overlap(self, x: Features) -> str | None:
        """A sentence on how many of these inputs it has seen, if those are more than chance explains."""
        count = 0 if self.seen is None else overlap_beyond_chance(row_hashes(x), self.seen)
        if not count:
            return None
        return (
            f"{count:,} of the {row_count(x):,} unlabelled inputs occur among the surrogate's examples, far "
            "more than chance explains, so a bound on them is void."
        )

    def traced(self, on: Evaluation) -> tuple[Network, Sample]:
        """Its network, and the inputs with the other network's answers for labels."""
        subject = self.run.subject
        x = _shaped_as(on.sample.examples.x, self.run.certificate.example)
        params = subject.networks[0] if isinstance(subject, Networks) else subject.probe()
        network, _ = trace_checked(self.model, subject.prior, params, _without_labels(x))
        ours = max(2, on.network.outputs)
        theirs = max(2, network.outputs)
        if ours != theirs:
            raise InputError(f"The network has {ours} classes, but its surrogate has {theirs}.")
        return network, Sample(Examples(x, _answers(on)), on.sample.rows, ERROR)

    def disagreements(self, network: Network, sample: Sample, on: Evaluation, passes: int) -> list[float]:
        """Its mistakes in each pass. A stochastic network draws afresh each time, and any other needs one."""
        subject = self.run.subject
        if isinstance(subject, Networks):
            return [plain_count(network, subject.networks[0], sample).errors]
        sampler = Sampler.of("auto", network, subject.prior)
        devices = Devices.of(on.devices)
        keys = jax.random.split(stream(on.key, "disagreement"), passes)
        return [count_errors(sampler, subject, sample, key, sample.n, devices).errors for key in keys]


@dataclass(frozen=True)
class Disagreement(Kind):
    """The network at the prior's mean, compared with a surrogate.

    Attributes:
        surrogate: It is needed only to count the disagreements. The bound follows from the stated figures.
    """

    surrogate: Surrogate | None = field(default=None, repr=False, compare=False)

    name = "disagreement"
    inequalities = {BINOMIAL.name: BINOMIAL}
    stored_as = "prior"
    labelled = False
    assumptions = (
        "The unlabelled inputs are independent draws from the distribution that the network will meet, which "
        "is that of the surrogate's examples.",
        "Neither the network nor its surrogate was trained or chosen on those inputs, and the key and both "
        "deltas were fixed beforehand, apart from the choices that were charged.",
        "The surrogate was run with the model that it was certified with.",
    )

    def measure(self, on: Evaluation) -> Measurement:
        assert self.surrogate is not None
        theirs = self.surrogate.run.certificate
        network, sample = self.surrogate.traced(on)
        # Other versions trace one model to another program. `verify` then measures the surrogate's error.
        comparable = theirs.program is not None and versions().items() <= theirs.environment.items()
        if comparable and network.identity.digest != theirs.program:
            raise InputError(
                "The surrogate was certified with another model. Pass that very model as surrogate_model=."
            )
        (count,) = self.surrogate.disagreements(network, sample, on, passes=1)
        return Measurement(
            subject=Networks(on.prior, (on.prior.mean,)),
            count=Count(count, sample.n),
            kl=0.0,
            figures={"surrogate": _as_json(theirs), "unlabelled": sample.n, "disagreements": count},
        )

    def selection_cost(self, prior: Prior, grid_index: None, details: Mapping[str, Any]) -> float:
        return math.log(prior.candidates)

    def bound(self, stated: Figures, inequality: Inequality) -> float:
        """The surrogate's bound, plus the binomial limit at the δ that it left."""
        surrogate = _surrogate_of(stated)
        delta_left = (stated.delta - surrogate.delta * UP) / UP
        limit = inequality.bound(
            self.error_bound(stated), stated.selection_cost, Setting(stated.n, delta_left)
        )
        # Each is a whole number of millionths, so integers add them without rounding.
        scale = 10**BOUND_DECIMALS
        total = round(min(1, surrogate.bound) * scale) + round(limit * scale)
        return float(min(1, total / scale))

    def check_figures(self, stated: Figures) -> None:
        super().check_figures(stated)
        _check_theorem_applies(_surrogate_of(stated), stated.delta)
        if (stated.unlabelled, stated.disagreements) != (stated.n, stated.errors):
            raise InputError("The unlabelled inputs and the disagreements must be n and the errors.")

    def check_kl(self, stated: Figures, subject: Networks) -> list[Check]:
        return [agreement("KL", 0.0, stated.kl)]

    def check_error(self, stated: Figures, subject: Networks, on: Evaluation) -> Iterator[Check]:
        if self.surrogate is None:
            yield Check("Disagreements", None, "not recounted, as that needs the surrogate and its model")
            return
        counts = self.surrogate.disagreements(*self.surrogate.traced(on), on, _FRESH_PASSES)
        mean = float(np.mean(counts))
        allowed = tolerance(stated, stated.n)
        if len(counts) > 1:
            allowed += _MAX_DEVIATIONS * (float(np.std(counts, ddof=1)) + 1)
        detail = f"{mean:,.1f} in a fresh pass, against {stated.errors:,} stated"
        agree = abs(mean - stated.errors) <= allowed
        yield Check("Disagreements", agree, f"{detail}; the tolerance is {allowed:.0f}")
        overlap = self.surrogate.overlap(on.sample.examples.x)
        if overlap is not None:
            yield Check(INDEPENDENCE, None, overlap)

    def summary(self, stated: Figures) -> dict[str, str]:
        surrogate = _surrogate_of(stated)
        return {
            "Examples": f"{stated.n:,} inputs without labels, and the surrogate's {surrogate.n:,}",
            "Surrogate": f"{surrogate.kind}, with the bound {figure(stated, surrogate.bound, upper=True)}",
            "Disagreements": f"{stated.errors:,}, or {stated.empirical_error:.5f} of the inputs",
            "Delta": f"{stated.delta}, of which {surrogate.delta} is the surrogate's",
        }

    def terms(self, stated: Figures) -> dict[str, float]:
        theirs = min(_surrogate_of(stated).bound, 1)
        seen = min(stated.empirical_error, max(stated.bound - theirs, 0))
        slack = max(stated.bound - theirs - seen, 0)
        return {"The surrogate's bound": theirs, "Disagreement on the inputs": seen, "Sampling slack": slack}

    def advice(self, stated: Figures, inequality: Inequality) -> list[str]:
        theirs, seen, slack = self.terms(stated).values()
        if slack > max(theirs, seen):
            step = "More unlabelled inputs would cut the slack: four times as many halve it."
        elif theirs > seen:
            step = "Tighten the surrogate. It may have any architecture, or a learnt prior."
        else:
            step = "Train the surrogate to imitate the network, as with start=, or lower the network's error."
        return [
            "What to try next:",
            f"  - {step}",
            "  - With labels for these inputs, deterministic.holdout is tighter.",
            "  - K tries on these inputs need candidates=K. With K surrogates, so does each one's prior.",
        ]


def _answers(on: Evaluation) -> NDArray[np.int32]:
    """The network's class for each input. A tie, or an output that is not finite, has none."""
    leaves = jax.device_put(jax.tree.leaves(on.prior.mean))
    rows = on.sample.rows
    size = even_share(len(rows), rows_at_once(on.network, jax.default_backend()))
    answers = []
    for x, _, real in chunks(on.sample.examples, rows, size):
        logits = batch_logits(on.network, leaves, x)
        classes = ERROR.predictions(logits)
        answers.append(np.asarray(jnp.where(mistakes(logits, classes), NO_CLASS, classes), np.int32)[:real])
    return np.concatenate(answers)


# The surrogate


def builds_on(stated: Figures, surrogate: Figures | None) -> bool:
    """Whether this is the certificate that `stated` has as its surrogate, or it has none and this is None."""
    if stated.surrogate is None or surrogate is None:
        return stated.surrogate is None and surrogate is None
    return _as_json(_surrogate_of(stated)) == _as_json(surrogate)


def inherited(sentences: Sequence[str]) -> tuple[str, ...]:
    """Mark a surrogate's assumptions or warnings, for the certificate that builds on it."""
    return tuple(f"For the surrogate: {each}" for each in sentences)


def _surrogate_of(stated: Figures) -> Figures:
    surrogate: Figures = validated(stated.surrogate, Figures, "surrogate")
    return surrogate


def _as_json(stated: Figures) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dataclasses.asdict(stated))))


def _check_can_be_built_on(run: Run, delta: float) -> None:
    if not isinstance(run, Run) or not isinstance(run.certificate, Certificate):
        raise InputError(f"run must be an nv.Run with one certificate, not a {type(run).__name__}.")
    stated = run.certificate
    _check_theorem_applies(stated, delta)
    if not is_about_its_subject(run) or stated.bound != stated.implied_bound():
        raise InputError("The surrogate's certificate is not that of its posterior or network.")
    if run.encoding is not None:
        raise InputError(
            "The surrogate was certified on a table, whose columns it encodes in a way of its own. Certify "
            "one with nv.certify, on the very features that your network reads."
        )
    if stated.void:
        raise InputError(f"The surrogate cannot be built on. {stated.guarantee}")


def _check_theorem_applies(surrogate: Figures, delta: float) -> None:
    if (surrogate.bounded, surrogate.unit) != (ERROR, "example"):
        raise InputError(
            "A surrogate must be certified for the plain error on independent rows. Disagreement says "
            "nothing about another risk, or about groups."
        )
    if surrogate.kind not in _SURROGATE_KINDS:
        raise InputError(
            f"A surrogate's kind must be one of {', '.join(_SURROGATE_KINDS)}, not {surrogate.kind}."
        )
    if not surrogate.delta * UP < delta:
        raise InputError(
            f"The surrogate was certified at delta={surrogate.delta}, which leaves none of {delta} for the "
            "disagreement. Certify it at a smaller one, such as 0.025 of 0.035."
        )


def _model_of(run: Run, model: Model, given: Model | None) -> Model:
    """The surrogate's model. One of the user's own is checked later, by its traced program."""
    stated = run.certificate
    if given is None and stated.model is not None:
        return rebuild(stated.model, stated.example.get("shape", ()), run.prior.mean)
    chosen = model if given is None else given
    if describe_model(module_of(chosen)) != stated.model:
        raise InputError(
            f"The surrogate was certified with {stated.model or 'a model of your own'}. "
            "Pass that very model as surrogate_model=."
        )
    return chosen


def _rows_seen_by(run: Run, model: Model, data: Data | None) -> RowHashes:
    """The hashes of the surrogate's examples."""
    stated = run.certificate
    if data is None:
        if stated.row_hashes is None:
            raise InputError(
                "A surrogate that was loaded does not know its own rows, so the inputs cannot be shown to be "
                "fresh. Pass the examples that it was certified on as data=."
            )
        return stated.row_hashes
    _, examples = trace_on(model, run.prior.mean, data_in_order(data, stated.columns), exact=True)
    if examples.fingerprint() != stated.hashes["data"]:
        raise InputError("data is not the surrogate's examples: its hash differs.")
    signs = () if stated.independent else signs_of_dependence(examples, None, ERROR)
    if signs:
        raise InputError(
            "The surrogate's examples do not seem to be independent, so its bound is void. "
            f"{signs[0].seen} If they are independent, certify it again with independent=True."
        )
    return row_hashes(examples.x)


# The inputs


def as_certified(unlabelled: Any, stated: Figures) -> Data:
    """The inputs of a certificate by disagreement, in the form in which it hashed them."""
    return _without_labels(_shaped_as(_checked_inputs(unlabelled, stated), stated.example))


def _without_labels(x: Features) -> Data:
    """Inputs as examples, all of the class 0."""
    return x, np.zeros(row_count(x), np.int32)


def _checked_inputs(unlabelled: Any, stated: Figures) -> Features:
    if isinstance(unlabelled, tuple) and len(unlabelled) == 2 and "shape" in stated.example:
        raise InputError("unlabelled must be the inputs alone, without labels, such as test.x.")
    return checked_inputs(in_order(unlabelled, stated.columns), None)


def _shaped_as(x: Features, example: Mapping[str, Any]) -> Features:
    """The inputs, flattened or unflattened to the example that a certificate describes.

    No other reshaping is done, as it would scramble an image whose channels come first.
    """
    if isinstance(x, np.ndarray | jax.Array) and "shape" in example:
        ours = [side for side in x.shape[1:] if side > 1]
        theirs = [side for side in example["shape"] if side > 1]
        if ours == theirs or ours == [math.prod(theirs)] or theirs == [math.prod(ours)]:
            x = x.reshape(len(x), *example["shape"])
    if describe_example(example_of(x)) != example:
        raise InputError(
            f"An unlabelled input is {in_words(example_of(x))}, but the run's are {dict(example)}."
        )
    return x


def _shaped_for(model: Model, prior: Prior, x: Features, surrogates_example: Mapping[str, Any]) -> Features:
    """The inputs as given, as the surrogate takes them, or flat: the first of these that the model takes."""
    forms = [x, _shaped_as(x, surrogates_example)]
    if isinstance(x, np.ndarray | jax.Array):
        forms.append(x.reshape(len(x), -1))
    for form in forms:
        with contextlib.suppress(InputError):
            trace(model, prior.mean, example_of(form), prior.frozen, exact=False)
            return form
    return x
