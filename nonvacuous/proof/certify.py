"""From a prior, a posterior and examples to a certificate. Nothing of training is trusted.

`certify` bounds the stochastic network, by the kind `Stochastic`. `certify_as` makes the certificates of all
kinds: it finds the bound's rows, lets the kind measure its predictor on them, and records the figures.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast, overload

import jax

from nonvacuous.baselines import baselines_on
from nonvacuous.bounds.choice import InequalityChoice, chosen_inequality
from nonvacuous.bounds.inequality import DEFAULT_DELTA, Constants, Inequality, Setting, monte_carlo_bound
from nonvacuous.bounds.relaxations import INEQUALITIES
from nonvacuous.checks.figures import check_constants
from nonvacuous.checks.independence import check_independence
from nonvacuous.checks.overlap import RowHashes, row_hashes
from nonvacuous.checks.rechecks import Check, agreement, fresh_trials, sampled_again, sketch_of
from nonvacuous.core.devices import DeviceList, Devices, to_host
from nonvacuous.core.errors import InputError, check_choice, check_count, check_probability
from nonvacuous.core.hashing import versions
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model, module_of
from nonvacuous.inputs.description import describe_example, describe_model
from nonvacuous.inputs.examples import Data, Examples, checked_data
from nonvacuous.inputs.features import example_of
from nonvacuous.inputs.frames import ColumnNames, column_names, data_in_order
from nonvacuous.inputs.groups import Unit, checked_groups, unit_count, unit_of
from nonvacuous.inputs.indexed import IndexedDataset
from nonvacuous.inputs.parameters import leaves_like
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.progress import Progress, check_progress, silent
from nonvacuous.proof.certificate import Certificate, Figures, Parts
from nonvacuous.proof.counts import Sample
from nonvacuous.proof.kind import Evaluation, Kind, Measurement, Subject, hashes_of, posterior_of
from nonvacuous.proof.network import trace_checked
from nonvacuous.proof.posterior import Posterior, checked_posterior
from nonvacuous.proof.prior import GridIndex, Prior, check_prior
from nonvacuous.proof.sampler import Sampler, SamplerName
from nonvacuous.proof.trials import count_errors
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.wording.explanation import stochastic_advice, stochastic_terms
from nonvacuous.wording.summary import SAMPLERS, stochastic_rows

# The number of trials in Dziugaite and Roy (2017).
DEFAULT_TRIALS = 150_000
_PILOT_TRIALS = 5000


# fmt: off
@overload
def certify(
    model: Model, prior: Prior, posterior: Posterior, data: Data, *, key: jax.Array, risk: Risk = ...,
    groups: Any = ..., delta: float = ..., delta_monte_carlo: float | None = ..., trials: int = ...,
    sampler: SamplerName = ..., inequality: InequalityChoice = ..., constants: Constants = ...,
    devices: DeviceList = ..., progress: Progress = ..., independent: bool = ...,
) -> Certificate: ...
@overload
def certify(
    model: Model, prior: Prior, posterior: Posterior, data: Data, *, key: jax.Array, risk: Sequence[Risk],
    groups: Any = ..., delta: float = ..., delta_monte_carlo: float | None = ..., trials: int = ...,
    sampler: SamplerName = ..., inequality: InequalityChoice = ..., constants: Constants = ...,
    devices: DeviceList = ..., progress: Progress = ..., independent: bool = ...,
) -> list[Certificate]: ...
# fmt: on
def certify(
    model: Model,
    prior: Prior,
    posterior: Posterior,
    data: Data,
    *,
    key: jax.Array,
    risk: Risk | Sequence[Risk] = ERROR,
    groups: Any = None,
    delta: float = DEFAULT_DELTA,
    delta_monte_carlo: float | None = None,
    trials: int = DEFAULT_TRIALS,
    sampler: SamplerName = "auto",
    inequality: InequalityChoice = "kl",
    constants: Constants = "maurer",
    devices: DeviceList = None,
    progress: Progress = silent,
    independent: bool = False,
) -> Certificate | list[Certificate]:
    """Bound the true risk of the network that draws fresh weights from `posterior` for each prediction.

    With probability 1 − δ, L ≤ kl⁻¹(L̂, (KL + C + ln(2√n/(δ − δ′)))/n), by PAC-Bayes-kl (Maurer 2004).
    C is the selection cost, and L̂ = kl⁻¹(errors/T, ln(1/δ′)/T) comes from T Monte Carlo trials.
    Any other loss is rescaled to [0, 1] first, and the bound is scaled back.

    Fix the arguments beforehand. To report the best of K calls, give each delta/K, or give each prior
    `candidates=K`.

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)`. It returns logits, or a
            quantity.
        prior: The prior that the posterior was trained from.
        posterior: From `fit` or `objective.posterior`.
        data: The features and labels, or a dataset of such pairs with a length and an index. For a learnt
            prior, all that it was split from: its rows are left out.
        key: The key given to `fit` may be the same; certification derives a stream of its own.
        risk: What to bound, from `nonvacuous.risks`. A list of K gives K certificates that hold together,
            each at δ/K.
        groups: Each row's group, such as its patient, if only the groups are independent. n and T then count
            groups, and the bound is about a random row of a new one.
        delta: δ, the total probability that the certificate is false.
        delta_monte_carlo: δ′, the part of `delta` spent on Monte Carlo. By default, half.
        trials: The least T, which is rounded up to whole passes over the examples.
        sampler: "auto" samples dense layers' outputs wherever that is exact. "weights" draws every weight
            for every trial, which gives the same distribution far more slowly.
        inequality: "kl"; "bernstein", for a gain or a loss with a small spread; a name from
            `nonvacuous.bounds.relaxations`; or your own, as an `Inequality` or a function (error, c), which
            the certificate then prints as an assumption.
        constants: Whose form of the inequalities: "maurer", or the looser "dziugaite-roy".
        devices: Those to share the examples among. By default, all of `jax.devices()`.
        progress: Called as the trials are counted.
        independent: Your word that the examples, or their groups, are independent. Without it, copies, near
            copies and rows that are like their neighbours are refused. The certificate stores and shows it.

    Returns:
        The `Certificate`, or a list of them for a list of risks. Print it, or keep it in a `Run`.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data, model, key = (x, x[:, 0] > x[:, 1]), nv.MLP(hidden=(8,)), jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
    >>> nv.certify(model, prior, posterior, data, key=key, delta=0.035).bound < 0.2
    True
    """
    asked = risk if isinstance(risk, list | tuple) else [risk]
    risks = [checked_risk(each) for each in asked]
    check_count("The number of risks", len(risks))
    check_probability("delta", delta)
    if delta_monte_carlo is not None:
        _check_monte_carlo_share(delta, delta_monte_carlo)
        delta_monte_carlo /= len(risks)
    if len(risks) > 1 and not column_names(data):
        # An indexed dataset is then read and hashed once for all the risks.
        data = checked_data(data)

    certificates = []
    for each in risks:
        certificate, _ = certify_as(
            Stochastic(trials, delta_monte_carlo, sampler),
            model,
            prior,
            data,
            posterior=posterior,
            key=key,
            risk=each,
            groups=groups,
            delta=delta / len(risks),
            inequality=inequality,
            constants=constants,
            devices=devices,
            progress=progress,
            independent=independent,
        )
        certificates.append(certificate)
    return certificates if isinstance(risk, list | tuple) else certificates[0]


@dataclass(frozen=True)
class Stochastic(Kind):
    """The stochastic network, or Gibbs classifier, which draws fresh weights for each prediction.

    Attributes:
        trials: The least number of Monte Carlo trials, which is rounded up to whole passes.
        delta_monte_carlo: The part of δ that they spend. By default, half.
        sampler: "auto" samples dense layers' outputs wherever that is exact. "weights" draws every weight.
    """

    trials: int = DEFAULT_TRIALS
    delta_monte_carlo: float | None = None
    sampler: SamplerName = "auto"

    name = "stochastic"
    predictor = "the stochastic network"
    inequalities = INEQUALITIES
    takes_own_inequality = True
    has_posterior = True
    stored_as = "posterior"
    risks = "bounded"

    # The argument

    def measure(self, on: Evaluation) -> Measurement:
        delta_monte_carlo = self.delta_monte_carlo
        if delta_monte_carlo is None:
            delta_monte_carlo = on.setting.delta / 2
        _check_monte_carlo_share(on.setting.delta, delta_monte_carlo)
        # A stream of its own makes the trials independent of training, which may have had the same key.
        key = stream(on.key, "certify")
        sampler = Sampler.of(self.sampler, on.network, on.prior)
        devices = Devices.of(on.devices)
        if devices.spans_hosts:
            devices.check_same_on_all_hosts(self._arguments(on, key))
        sample = on.sample
        if sample.inequality.needs_pilot:
            sample = sample._replace(inequality=self._after_pilot(on, sampler, devices, delta_monte_carlo))
        return Measurement(
            subject=on.posterior,
            count=count_errors(sampler, on.posterior, sample, key, self.trials, devices, on.progress),
            inequality=sample.inequality,
            kl=on.posterior.kl(),
            delta_monte_carlo=float(delta_monte_carlo),
            sampler=sampler.description(on.posterior),
            kl_by_layer=on.posterior.kl_by_layer(),
        )

    def _after_pilot(self, on: Evaluation, sampler: Sampler, devices: Devices, spent: float) -> Inequality:
        """Fix the inequality's parameters by a short run, whose noise is independent of the trials'."""
        check_count("trials", self.trials)
        inequality = on.sample.inequality
        pilot = count_errors(
            sampler, on.posterior, on.sample, stream(on.key, "pilot"), _PILOT_TRIALS, devices
        )
        nats = on.posterior.kl() + on.prior.selection_cost(on.posterior.grid_index()) + inequality.cost
        setting = on.setting._replace(delta=on.setting.delta - spent)
        trials = Setting(max(self.trials, on.setting.n), spent / on.prior.candidates)
        return inequality.after_pilot(pilot.means, nats, setting, trials)

    def selection_cost(self, prior: Prior, grid_index: GridIndex, details: Mapping[str, Any]) -> float:
        return prior.selection_cost(grid_index)

    def error_bound(self, stated: Figures) -> float:
        """L̂ = kl⁻¹(errors/T, ln(K/δ′)/T), where each of the K candidates may have had a Monte Carlo run."""
        errors = max(stated.errors - stated.trials * stated.minimum, 0) / stated.width
        delta = stated.delta_monte_carlo
        return monte_carlo_bound(errors, stated.trials, delta, stated.constants, stated.candidates)

    def mean_bounds(self, stated: Figures) -> list[float]:
        """The same for each of the inequality's functions, which share δ′."""
        runs = stated.candidates * len(stated.means)
        totals = [mean * stated.trials for mean in stated.means]
        return [
            monte_carlo_bound(each, stated.trials, stated.delta_monte_carlo, runs=runs) for each in totals
        ]

    def _arguments(self, on: Evaluation, key: jax.Array) -> dict[str, object]:
        """What all the hosts that share the trials must agree on."""
        return {
            "data": on.sample.examples.fingerprint(on.sample.groups),
            "risk": on.sample.risk.describe(),
            "inequality": on.sample.inequality.name,
            **hashes_of(on.posterior),
            "key": to_host(key),
            **vars(self),
            "delta": on.setting.delta,
            "model": on.network.identity.digest,
        }

    # Checking a stored certificate

    def check_figures(self, stated: Figures) -> None:
        check_choice("sampler", stated.sampler, SAMPLERS)
        _check_monte_carlo_share(stated.delta, stated.delta_monte_carlo)
        if stated.kl < 0:
            raise InputError(f"A certificate's kl cannot be {stated.kl}.")
        if stated.bernstein is not None and "lower" not in stated.bernstein:
            raise InputError("A stochastic network's Bernstein bound needs a lower limit.")

    def check_kl(self, stated: Figures, subject: Posterior) -> list[Check]:
        return [agreement("KL", subject.kl(), stated.kl)]

    def check_error(self, stated: Figures, subject: Posterior, on: Evaluation) -> Check:
        """Count fresh trials, and compare them with the stated ones."""
        sampler = Sampler.of("auto", on.network, on.prior)
        key = stream(on.key, "verify")
        devices = Devices.of(on.devices)
        fresh = count_errors(sampler, subject, on.sample, key, fresh_trials(stated), devices, on.progress)
        return sampled_again(stated, fresh)

    # Using and describing the predictor

    def predict(self, model: Model, subject: Posterior, x: Any, key: Any, risk: Risk) -> Any:
        from nonvacuous.predictions import predict

        return predict(model, subject, x, key=key, risk=risk)

    def summary(self, stated: Figures) -> dict[str, str]:
        return stochastic_rows(stated, self.loss_bound(stated))

    def terms(self, stated: Figures) -> dict[str, float]:
        return stochastic_terms(stated, self.loss_bound(stated))

    def advice(self, stated: Figures, inequality: Inequality) -> list[str]:
        return stochastic_advice(stated, inequality, self.loss_bound(stated))


def certify_as(
    kind: Kind,
    model: Model,
    prior: Prior,
    data: Data,
    *,
    posterior: Posterior | None = None,
    weights: Params = None,
    key: jax.Array | None = None,
    risk: Risk = ERROR,
    groups: Any = None,
    delta: float = DEFAULT_DELTA,
    inequality: InequalityChoice | None = None,
    constants: Constants = "maurer",
    devices: DeviceList = None,
    progress: Progress = silent,
    independent: bool = False,
) -> tuple[Certificate, Subject]:
    """Make a certificate of any kind, your own included. Every certificate is made here.

    Args:
        kind: Which predictor to certify, and how.
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)`.
        prior: What the predictor is measured from.
        data: The features and labels. For a learnt prior, all that it was split from: its rows are left out.
        posterior: For a kind that has one.
        weights: Trained parameters, for a kind that takes them.
        key: For a kind that draws anything.
        risk: What to bound. The kind must be valid for it.
        groups: Each row's group, if only the groups are independent.
        delta: The total probability that the certificate is false.
        inequality: One that the kind allows. By default, its first.
        constants: Whose form of the inequalities: "maurer", or the looser "dziugaite-roy".
        devices: Those to share the examples among. By default, all of `jax.devices()`.
        progress: Called as the work advances.
        independent: Your word that the examples, or their groups, are independent. Without it, rows that
            seem dependent are refused.

    Returns:
        The certificate and what it is about, which are the first two arguments of `Run`.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data, model, key = (x, x[:, 0] > x[:, 1]), nv.MLP(hidden=(8,)), jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
    >>> kind = nv.kinds.SingleDraw(draws=3)
    >>> nv.Run(*nv.certify_as(kind, model, prior, data, posterior=posterior, key=key)).certificate.kind
    'single-draw'
    """
    # 1. The prior is as it was sealed, and the posterior is measured from it.
    parts = _checked_parts(kind, inequality, checked_risk(risk), unit_of(groups))
    check_prior(prior)
    kind.check_origin(prior)
    check_same_encoder(prior.pretrained, model, data)
    check_progress(progress)
    params = prior.mean
    columns = column_names(data)
    if weights is not None:
        weights = _checked_weights(kind, prior, weights)
        params = weights
    if kind.has_posterior or posterior is not None:
        posterior = checked_posterior(posterior)
        _check_same_prior(prior, posterior.prior)
        _check_same_unit(posterior, parts.unit, independent)
        params = posterior.probe()
        columns = posterior.columns or columns
        data = data_in_order(data, columns)

    # 2. The model is a function of the weights and one example.
    network, examples = trace_checked(model, prior, params, data, risk)
    risk = risk.sized(network.shape)
    parts = parts._replace(risk=risk)

    # 3. The bound's rows are those that the prior never saw, and show no sign of dependence.
    sample = bound_sample(prior, examples, risk, groups)
    Setting(unit_count(sample.groups, sample.rows), delta, constants).check()
    if not sample.n:
        raise InputError(f"The bound's rows include none that the risk {risk.describe()} is taken over.")
    check_constants(constants, parts.inequality)
    risk.check_reference(examples, sample.groups, sample.rows, columns)
    overruled = check_independence(examples, sample.groups, risk, independent)

    # 4. The kind measures its predictor on them. Hashing the data takes one core, so it runs alongside.
    sample = sample._replace(inequality=parts.inequality).with_reference()
    setting = Setting(sample.n, float(delta), constants)
    evaluation = Evaluation(network, sample, setting, prior, posterior, weights, key, devices, progress)
    with ThreadPoolExecutor(1) as worker:
        hashing = worker.submit(_data_hashes, sample)
        if isinstance(examples.x, IndexedDataset):
            # A user's dataset may not be thread-safe, so the hashing must end first.
            hashing.result()
        measurement = kind.measure(evaluation)
    parts = parts._replace(inequality=measurement.inequality or parts.inequality)

    # 5. The figures are recorded, and give the bound.
    provenance = _Provenance(
        model=describe_model(module_of(model)),
        columns=columns,
        data=hashing.result(),
        independent=independent,
        warnings=tuple(sign.seen for sign in overruled),
    )
    figures = _recorded(parts, evaluation, measurement, provenance)
    return replace(figures, bound=figures.implied_bound()), measurement.subject


def bound_sample(prior: Prior, examples: Examples, risk: Risk, groups: Any) -> Sample:
    """The rows that the prior never saw, with the user's groups."""
    numbered = checked_groups(groups, len(examples.y))
    return Sample(examples, prior.bound_rows(examples, numbered), risk, numbered)


class _DataHashes(NamedTuple):
    """The hash of all the data; and that of each row, if `disagreement` could build on the certificate."""

    whole: str
    rows: RowHashes | None


def _data_hashes(sample: Sample) -> _DataHashes:
    whole = sample.examples.fingerprint(sample.groups)
    may_be_a_surrogate = sample.risk == ERROR and sample.groups is None
    return _DataHashes(whole, row_hashes(sample.examples.x) if may_be_a_surrogate else None)


class _Provenance(NamedTuple):
    """What a certificate says of its model and data. None of it enters the bound."""

    model: Mapping[str, Any] | None
    columns: ColumnNames
    data: _DataHashes
    independent: bool
    warnings: tuple[str, ...]


def _recorded(parts: Parts, on: Evaluation, measured: Measurement, provenance: _Provenance) -> Certificate:
    """A certificate with all its figures. Its bound is a placeholder, which `certify_as` replaces."""
    prior = on.prior
    details = _as_json(measured.details)
    posterior = posterior_of(measured.subject)
    grid_index = None if posterior is None else posterior.grid_index()
    distribution = None if posterior is None else posterior.distribution_name
    selection_cost = parts.selection_cost(prior, grid_index, details)
    setting = on.setting._replace(delta=on.setting.delta - measured.delta_monte_carlo)
    baselines = baselines_on(on)
    classes = [
        {**each._asdict(), "holdout_errors": baselines.holdout_by_class.get(each.label)}
        for each in measured.count.classes
    ]
    return Certificate(
        parts=parts,
        # What the bound follows from
        bound=parts.risk.maximum,
        n=on.setting.n,
        delta=on.setting.delta,
        delta_monte_carlo=float(measured.delta_monte_carlo),
        errors=_as_json(measured.count.errors),
        trials=_as_json(measured.count.trials),
        classes=_as_json(classes),
        kl=float(measured.kl),
        means=measured.count.means,
        selection_cost=selection_cost,
        candidates=prior.candidates,
        constants=on.setting.constants,
        details=details,
        # What it is a bound on
        kind=parts.kind.name,
        inequality=parts.inequality.name,
        beta=parts.inequality.fixed_beta,
        bernstein=parts.bernstein(measured.count.means, float(measured.kl) + selection_cost, setting),
        distribution=distribution,
        risk=parts.risk.describe(),
        unit=parts.unit,
        assumptions=parts.assumptions(prior, on.network.holds_arrays, provenance.independent, distribution),
        independent=provenance.independent,
        warnings=provenance.warnings,
        # What `verify` knows the data, the weights and the model by
        hashes={"data": provenance.data.whole, **hashes_of(measured.subject)},
        row_hashes=provenance.data.rows,
        sketch=sketch_of(on.sample.examples, on.sample.groups) if prior.pretrained else None,
        example=cast(Any, describe_example(example_of(on.sample.examples.x))),
        columns=provenance.columns,
        model=provenance.model,
        program=on.network.identity.digest,
        member=cast(Any, prior.member and prior.member.summary()),
        environment={**versions(), "device": Devices.of(on.devices).description},
        # What is only shown
        empirical_error=float(measured.count.rate),
        capped=_as_json(measured.count.capped),
        sampler=measured.sampler,
        kl_by_layer=_as_json(measured.kl_by_layer),
        guessing_errors=_as_json(baselines.guessing_errors),
        holdout_errors=_as_json(baselines.holdout_errors),
        reference_loss=baselines.reference_loss,
        **_as_json(measured.figures),
    )


def _as_json(value: Any) -> Any:
    """The value as it will be read back from a file, so that a loaded certificate equals this one."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def _checked_parts(kind: Kind, choice: InequalityChoice | None, risk: Risk, unit: Unit) -> Parts:
    if not isinstance(kind, Kind):
        raise InputError(f"kind must be an instance of a subclass of nonvacuous.kinds.Kind, not {kind!r}.")
    valid = kind.valid_inequalities(risk, unit)
    if choice is None:
        choice = next(iter(valid))
    inequality = chosen_inequality(choice, valid)
    if not kind.takes_own_inequality:
        check_choice("inequality", inequality.name, valid)
    if inequality.functions and risk.by_class:
        raise InputError(f"The inequality {inequality.name!r} cannot bound the balanced error. Use 'kl'.")
    return Parts(kind, inequality, risk, unit)


def _checked_weights(kind: Kind, prior: Prior, weights: Params) -> Params:
    if not kind.takes_weights:
        raise InputError(f"The kind {kind.name} takes no weights=. Its certificate would not be about them.")
    return jax.tree.unflatten(jax.tree.structure(prior.mean), leaves_like(prior, weights, "weights"))


def _check_same_prior(prior: Prior, other: Prior) -> None:
    # A prior's hash leaves out its grid and its candidates, which its tree structure holds.
    structures = {jax.tree.structure(prior), jax.tree.structure(other)}
    if len(structures) > 1 or prior.fingerprint() != other.fingerprint():
        raise InputError("The posterior was trained from another prior than the one given.")


def _check_same_unit(posterior: Posterior, unit: Unit, independent: bool) -> None:
    if posterior.grouped and unit == "example" and not independent:
        raise InputError(
            "The posterior was trained with groups=, so its rows are not independent. Pass the same "
            "groups= here. If these examples are independent, say so with independent=True."
        )


def _check_monte_carlo_share(delta: float, delta_monte_carlo: float) -> None:
    check_probability("delta_monte_carlo", delta_monte_carlo)
    if delta_monte_carlo >= delta:
        raise InputError(
            f"delta_monte_carlo, {delta_monte_carlo}, must be less than the total delta, {delta}."
        )
