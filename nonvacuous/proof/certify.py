"""Making a certificate, of any kind."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, cast, overload

import jax

from nonvacuous.bounds.inequality import (
    DEFAULT_DELTA,
    Constants,
    InequalityChoice,
    Setting,
    chosen_inequality,
)
from nonvacuous.checks.independence import check_independence
from nonvacuous.checks.overlap import RowHashes, row_hashes
from nonvacuous.core.devices import DeviceList, Devices
from nonvacuous.core.errors import InputError, check_choice, check_count, check_probability
from nonvacuous.core.hashing import versions
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model, describe_model, leaves_like, module_of
from nonvacuous.inputs.examples import Data, Examples, checked_data
from nonvacuous.inputs.features import IndexedDataset, describe_example, example_of
from nonvacuous.inputs.frames import column_names, data_in_order
from nonvacuous.inputs.groups import Unit, checked_groups, unit_count, unit_of
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.progress import Progress, check_progress, silent
from nonvacuous.proof.certificate import Certificate, Parts, check_constants
from nonvacuous.proof.counts import Count, Sample
from nonvacuous.proof.kind import Evaluation, Kind, Subject, hashes_of, posterior_of
from nonvacuous.proof.network import trace_checked
from nonvacuous.proof.posterior import Posterior, checked_posterior
from nonvacuous.proof.prior import Prior, check_prior
from nonvacuous.proof.sampler import SamplerName
from nonvacuous.proof.stochastic import DEFAULT_TRIALS, Stochastic, check_split
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR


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
    A loss in [0, M] is divided by M first, and the bound is multiplied by it.

    Fix the arguments beforehand. To report the best of K calls, give each delta/K, or give each prior
    `candidates=K`.

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)`. It returns logits, or a
            quantity.
        prior: The prior that the posterior was trained from.
        posterior: From `fit` or `objective.posterior`.
        data: The features and labels, or a source of such pairs with a length and an index. For a learnt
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
        inequality: "kl"; a name from `nonvacuous.bounds.relaxations`; or your own, as an `Inequality` or a
            function (error, c), which the certificate then prints as an assumption.
        constants: Whose form of the inequalities: "maurer", or the looser "dziugaite-roy".
        devices: Those to share the examples among. By default, all of `jax.devices()`.
        progress: Called as the trials are counted.
        independent: Your word that the examples, or their groups, are independent. Without it, copies, near
            copies and rows that are like their neighbours are refused. The certificate stores and shows it.

    Returns:
        The `Certificate`, or a list of them for a list of risks. Print it, or keep it in a `Run`.

    >>> nv.certify(model, prior, posterior, data, key=key, delta=0.035).bound < 0.2
    True
    """
    several = isinstance(risk, list | tuple)
    risks = list(map(checked_risk, risk if isinstance(risk, list | tuple) else [risk]))
    check_count("The number of risks", len(risks))
    check_probability("delta", delta)
    if delta_monte_carlo is not None:
        check_split(delta, delta_monte_carlo)
        delta_monte_carlo = delta_monte_carlo / len(risks)
    options: dict[str, Any] = {
        "posterior": posterior,
        "key": key,
        "groups": groups,
        "delta": delta / len(risks),
    }
    options |= {"inequality": inequality, "constants": constants, "devices": devices, "progress": progress}
    options["independent"] = independent
    kind = Stochastic(trials, delta_monte_carlo, sampler)
    if len(risks) > 1 and not column_names(data):
        # A source is then read and hashed once for all.
        data = checked_data(data)
    made = [certify_as(kind, model, prior, data, risk=each, **options)[0] for each in risks]
    return made if several else made[0]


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
        model, prior, data, key, groups, delta, constants, devices, progress, independent: As for `certify`.
        posterior: For a kind that has one.
        weights: Trained parameters, for a kind that takes them.
        risk: One that the kind is valid for.
        inequality: One that the kind allows. By default, its first.

    Returns:
        The certificate and what it is about, which are the first two arguments of `Run`.

    >>> kind = nv.kinds.SingleDraw(draws=3)
    >>> nv.Run(*nv.certify_as(kind, model, prior, data, posterior=posterior, key=key)).certificate.kind
    'single-draw'
    """
    parts = _parts(kind, inequality, checked_risk(risk), unit_of(groups))
    check_prior(prior)
    check_same_encoder(prior.pretrained, model, data)
    check_progress(progress)
    params, columns = prior.mean, column_names(data)
    if weights is not None and not kind.takes_weights:
        raise InputError(f"The kind {kind.name} takes no weights=. Its certificate would not be about them.")
    if weights is not None:
        params = weights = jax.tree.unflatten(
            jax.tree.structure(params), leaves_like(prior, weights, "weights")
        )
    if kind.has_posterior or posterior is not None:
        posterior = checked_posterior(posterior)
        _check_same_prior(prior, posterior.prior)
        if posterior.grouped and groups is None and not independent:
            raise InputError(
                "The posterior was trained with groups=, so its rows are not independent. Pass the same "
                "groups= here. If these examples are independent, say so with independent=True."
            )
        params = posterior.probe()
        columns = posterior.columns or columns
        data = data_in_order(data, columns)
    network, examples = trace_checked(model, prior, params, data, risk)
    sample = bound_sample(prior, examples, risk, groups)
    Setting(unit_count(sample.groups, sample.rows), delta, constants).check()
    if not sample.n:
        raise InputError(f"The bound's rows include none that the risk {risk.describe()} is taken over.")
    check_constants(constants, parts.inequality)
    signs = check_independence(examples, sample.groups, risk, independent)
    on = Evaluation(network, sample, Setting(sample.n, float(delta), constants), prior, posterior, weights)
    on = on._replace(key=key, devices=devices, progress=progress)
    # Reading the data takes one core, so it runs beside the trials.
    with ThreadPoolExecutor(1) as worker:
        reading = worker.submit(_hashes, sample)
        if isinstance(examples.x, IndexedDataset):
            # A user's source may not bear two readers at once.
            reading.result()
        measured = dict(vars(kind.measure(on)))
    data_hash, hashed_rows = reading.result()
    subject, count = measured.pop("subject"), measured.pop("count")
    measured |= {"errors": count.errors, "trials": count.trials, "capped": count.capped}
    measured |= {**measured.pop("figures"), **(comparisons(on, count) if kind.labelled else {})}
    measured = json.loads(json.dumps(measured, default=lambda array: array.tolist()))
    index = None if (drawn_from := posterior_of(subject)) is None else drawn_from.grid_index()
    figures = Certificate(
        kind=kind.name,
        inequality=parts.inequality.name,
        beta=parts.inequality.fixed_beta,
        risk=risk.describe(),
        unit=parts.unit,
        bound=risk.maximum,
        delta=float(delta),
        n=sample.n,
        empirical_error=count.rate,
        selection_cost=parts.selection_cost(prior, index, measured["details"]),
        candidates=prior.candidates,
        program=network.identity.digest,
        member=cast(Any, prior.member and prior.member.summary()),
        assumptions=parts.assumptions(prior, network.holds_arrays, independent),
        warnings=tuple(sign.seen for sign in signs),
        independent=independent,
        columns=columns,
        sketch=sample.sketch() if prior.pretrained else None,
        row_hashes=hashed_rows,
        constants=constants,
        hashes={"data": data_hash, **hashes_of(subject)},
        model=describe_model(module_of(model)),
        example=cast(Any, describe_example(example_of(examples.x))),
        environment={**versions(), "device": Devices.of(devices).description},
        parts=parts,
        **measured,
    )
    return replace(figures, bound=figures.implied_bound()), subject


def bound_sample(prior: Prior, examples: Examples, risk: Risk, groups: Any) -> Sample:
    """The rows that the prior never saw, with the user's groups."""
    numbered = checked_groups(groups, len(examples.y))
    return Sample(examples, prior.bound_rows(examples, numbered), risk, numbered)


def _hashes(sample: Sample) -> tuple[str, RowHashes | None]:
    """The hash of all the data; and that of each row, if the certificate could serve as a surrogate's."""
    serves = sample.risk == ERROR and sample.groups is None
    return sample.examples.fingerprint(sample.groups), row_hashes(sample.examples.x) if serves else None


def comparisons(on: Evaluation, count: Count) -> dict[str, Any]:
    """What guessing and a learnt prior's own network lose on the bound's rows; and each class's figures."""
    holdout = None if on.prior.split is None else on.measured(on.prior.mean)
    by_label = {each.label: each.errors for each in holdout.classes} if holdout else {}
    return {
        "guessing_errors": on.sample.constant_loss(on.network.outputs),
        "holdout_errors": holdout
        and (holdout.rate * on.setting.n if on.sample.risk.by_class else holdout.errors),
        "classes": [each._asdict() | {"holdout_errors": by_label.get(each.label)} for each in count.classes],
    }


def _parts(kind: Kind, choice: InequalityChoice | None, risk: Risk, unit: Unit) -> Parts:
    if not isinstance(kind, Kind):
        raise InputError(f"kind must be an instance of a subclass of nonvacuous.kinds.Kind, not {kind!r}.")
    valid = kind.valid_inequalities(risk, unit)
    inequality = chosen_inequality(next(iter(valid)) if choice is None else choice, valid)
    if not kind.takes_own_inequality:
        check_choice("inequality", inequality.name, valid)
    return Parts(kind, inequality, risk, unit)


def _check_same_prior(prior: Prior, other: Prior) -> None:
    # A prior's hash leaves out its grid and its candidates, which its tree structure holds.
    if len({(jax.tree.structure(each), each.fingerprint()) for each in (prior, other)}) > 1:
        raise InputError("The posterior was trained from another prior than the one given.")
