"""The functions that certify an ordinary network."""

import contextlib
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.bounds.inequality import DEFAULT_DELTA
from nonvacuous.checks.independence import signs_of_dependence
from nonvacuous.checks.overlap import RowHashes, overlap_beyond_chance, row_hashes
from nonvacuous.core.errors import InputError, check_probability
from nonvacuous.core.trees import Params
from nonvacuous.deterministic.coding import Code
from nonvacuous.deterministic.compressed import Occam
from nonvacuous.deterministic.drawn import DEFAULT_DRAWS, SingleDraw, Vote
from nonvacuous.deterministic.held_out import Holdout
from nonvacuous.deterministic.spectral_margin import Margin
from nonvacuous.deterministic.surrogate import (
    OVERLAP,
    Disagreement,
    Surrogate,
    check_surrogate,
    checked_unlabelled,
    shaped_as,
)
from nonvacuous.inputs.adapters import Model, module_of
from nonvacuous.inputs.description import describe_model
from nonvacuous.inputs.examples import Data
from nonvacuous.inputs.features import Features, example_of, row_count
from nonvacuous.inputs.frames import column_names, data_in_order, in_order
from nonvacuous.inputs.parameters import checked_variables
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.models.registry import rebuild
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.certify import certify_as
from nonvacuous.proof.kind import Networks
from nonvacuous.proof.network import trace, trace_on
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.runs.folder import Run, changed_arrays
from nonvacuous.wording.assumptions import inherited


def single_draw(
    model: Model,
    prior: Prior,
    posterior: Posterior,
    data: Data,
    *,
    key: jax.Array,
    draws: int = DEFAULT_DRAWS,
    delta: float = DEFAULT_DELTA,
    risk: Risk = ERROR,
    groups: Any = None,
    progress: Progress = silent,
    independent: bool = False,
) -> Run:
    """Draw ordinary networks from the posterior, and certify the one with the least bound.

    For one draw w, the disintegrated PAC-Bayes bound is L(w) ≤ kl⁻¹(L̂(w), (ln(dQ/dP)(w) + C + ln(2√n/δ))/n).

    Args:
        model, prior, posterior, data, delta, risk, groups, progress, independent: As for `certify`, but
            with one risk.
        key: Fix it beforehand. To choose among more networks, raise `draws`.
        draws: How many to choose among. Its logarithm is charged.

    Returns:
        The run. Its `params` are the network's, and its `certificate` is about them.

    >>> single_draw(model, prior, posterior, data, key=key).certificate.bound < 0.2
    True
    """
    options: dict[str, Any] = {"posterior": posterior, "key": key, "delta": delta, "progress": progress}
    return Run(
        *certify_as(
            SingleDraw(draws),
            model,
            prior,
            data,
            risk=risk,
            groups=groups,
            independent=independent,
            **options,
        )
    )


def vote(
    model: Model,
    prior: Prior,
    posterior: Posterior,
    data: Data,
    *,
    key: jax.Array,
    members: int = 11,
    delta: float = DEFAULT_DELTA,
    risk: Risk = ERROR,
    groups: Any = None,
    independent: bool = False,
) -> Run:
    """Draw ordinary networks from the posterior, and certify their plurality vote.

    A vote errs at most twice as often as its average member, so the bound is twice the mean of theirs,
    each at δ/`members`. It covers hard votes, as `predict` takes them, not averaged logits or probabilities.

    Args:
        model, prior, posterior, data, key, delta, groups, independent: As for `single_draw`.
        risk: One that counts mistakes: the error, one class's, or the balanced error.
        members: How many networks vote.

    Returns:
        The run. Its `networks` are the members.

    >>> len(vote(model, prior, posterior, data, key=key, members=3).networks)
    3
    """
    options: dict[str, Any] = {
        "posterior": posterior,
        "key": key,
        "delta": delta,
        "risk": risk,
        "groups": groups,
    }
    return Run(*certify_as(Vote(members), model, prior, data, independent=independent, **options))


def occam(
    model: Model,
    prior: Prior,
    weights: Params,
    data: Data,
    *,
    code: Code = "entropy",
    inequality: str = "kl",
    delta: float = DEFAULT_DELTA,
    risk: Risk = ERROR,
    groups: Any = None,
    independent: bool = False,
) -> Run:
    """Write the weights to a file, and certify the network that is decoded from it.

    For a file of b bits, L ≤ kl⁻¹(L̂, (b·ln 2 + C + ln(1/δ))/n).

    Args:
        model, data, delta, risk, groups, independent: As for `single_draw`.
        prior: The decoder knows it, so it must not have seen the bound's examples.
        weights: Any parameters of the model. They compress well if they differ from the prior's mean in few
            places, as the mean of a posterior under a structured prior does.
        code: "entropy" prunes and quantises their distance from the prior's mean, as far as lowers the bound.
            "float32" and "float16" store every weight, for the plain bound on d weights of so many bits.
            Choose it beforehand, as the choice is not charged.
        inequality: "kl", or its relaxation "linear", at the best λ.

    Returns:
        The run. Its `params` are the decoded network's, which are not `weights`. Saving it writes the file.

    >>> len(occam(model, prior, posterior.mean, data).subject.code) < 50
    True
    """
    options: dict[str, Any] = {"delta": delta, "inequality": inequality, "risk": risk, "groups": groups}
    return Run(
        *certify_as(Occam(code), model, prior, data, weights=weights, independent=independent, **options)
    )


def holdout(
    model: Model,
    prior: Prior,
    data: Data,
    *,
    delta: float = DEFAULT_DELTA,
    risk: Risk = ERROR,
    groups: Any = None,
    independent: bool = False,
) -> Run:
    """Certify the network `prior.mean` on the rows that it never saw.

    Mistakes on independent rows get the Clopper–Pearson limit. Any other loss, or a group's mean, gets
    kl⁻¹(L̂, ln(1/δ)/n).

    Args:
        model, data, delta, risk, groups, independent: As for `single_draw`.
        prior: From `Prior.learn`, with all the data that it was split from; or `Prior.declared(weights)`,
            with examples that played no part in training or choosing those weights.

    Returns:
        The run. Its `params` are `prior.mean`.

    >>> holdout(model, nv.Prior.learn(model, data, key=key, steps=100, decay=1), data).certificate.n
    500
    """
    return Run(
        *certify_as(
            Holdout(), model, prior, data, delta=delta, risk=risk, groups=groups, independent=independent
        )
    )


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
        model, params: The network. It may have been trained on the surrogate's examples.
        run: The surrogate: a stochastic or a single network, certified for the plain error on independent
            rows at a δ₁ below `delta`, such as 0.025.
        unlabelled: Inputs that neither network has seen. An array is flattened or unflattened for each model.
        key: Gives the surrogate's fresh weights for each input. Fix it beforehand.
        delta: δ, the total.
        surrogate_model: The model that `run` was certified with. By default it is rebuilt if it is a
            built-in one, and is otherwise `model`.
        data: The surrogate's examples. The inputs are refused if more occur in them than chance explains.
            Only a surrogate that was loaded or unpickled needs them, since it has no hashes of its rows.
        candidates: How many pairs of a network and a surrogate may be tried on these inputs. It divides
            δ − δ₁ alone, so to choose among K surrogates, give each one's prior `candidates=K` too.
        independent: As for `certify`, about the inputs. It does not excuse those that the surrogate has seen.

    Returns:
        The run. Its `params` are the network's, and its `surrogate` is `run`.

    >>> run = nv.Run(nv.certify(model, prior, posterior, data, key=key, delta=0.025), posterior)
    >>> weights, _ = nv.train(model, prior, data, key=key)
    >>> fresh = np.random.default_rng(1).normal(size=(900, 4))
    >>> disagreement(model, weights, run, fresh, key=key).certificate.bound < 0.3
    True
    """
    if not isinstance(run, Run) or not isinstance(theirs := run.certificate, Certificate):
        raise InputError(f"run must be an nv.Run with one certificate, not a {type(run).__name__}.")
    check_probability("delta", delta)
    check_surrogate(theirs, delta)
    if changed_arrays(theirs, run.subject) or theirs.bound != theirs.implied_bound():
        raise InputError("The surrogate's certificate is not that of its posterior or network.")
    if run.encoding is not None:
        raise InputError(
            "The surrogate was certified on a table, whose columns it encodes in a way of its own. Certify "
            "one with nv.certify, on the very features that your network reads."
        )
    if theirs.void:
        raise InputError(f"The surrogate cannot be built on. {theirs.guarantee}")
    mean, frozen = checked_variables(params, ())
    columns = theirs.columns or column_names((unlabelled, None))
    # Both networks read the surrogate's features.
    pretrained = run.prior.pretrained
    check_same_encoder(pretrained, unlabelled, data)
    x = checked_unlabelled(unlabelled, theirs)
    prior = Prior.sealed(mean, None, None, "declared", candidates, frozen, pretrained=pretrained)
    x = _in_a_shape_for(model, prior, x, shaped_as(x, theirs.example))
    theirs_model = _model_of(run, model, surrogate_model)
    if count := overlap_beyond_chance(row_hashes(x), _rows_seen_by(run, theirs_model, data)):
        raise InputError(f"{OVERLAP.format(count, row_count(x))} Use inputs that neither network has seen.")
    kind = Disagreement(Surrogate(theirs_model, run.subject, theirs))
    made, subject = certify_as(
        kind,
        model,
        prior,
        (x, np.zeros(row_count(x), np.int32)),
        key=key,
        delta=delta,
        independent=independent,
    )
    certificate = replace(
        made,
        assumptions=(*made.assumptions, *inherited(theirs.assumptions)),
        warnings=(*made.warnings, *inherited(theirs.warnings)),
        columns=columns,
        row_hashes=None,
        parts=made.parts._replace(kind=Disagreement()),
    )
    return Run(certificate, subject, surrogate=run)


def _rows_seen_by(run: Run, model: Model, data: Data | None) -> RowHashes:
    """The hashes of the surrogate's examples."""
    stated = run.certificate
    if data is not None:
        examples = trace_on(model, run.prior.mean, data_in_order(data, stated.columns), exact=True)[1]
        if examples.fingerprint() != stated.hashes["data"]:
            raise InputError("data is not the surrogate's examples: its hash differs.")
        signs = () if stated.independent else signs_of_dependence(examples, None, ERROR)
        if signs:
            raise InputError(
                "The surrogate's examples do not seem to be independent, so its bound is void. "
                f"{signs[0].seen} If they are independent, certify it again with independent=True."
            )
        return row_hashes(examples.x)
    if stated.row_hashes is None:
        raise InputError(
            "A surrogate that was loaded does not know its own rows, so the inputs cannot be shown to be "
            "fresh. Pass the examples that it was certified on as data=."
        )
    return stated.row_hashes


def _model_of(run: Run, model: Model, given: Model | None) -> Model:
    """The surrogate's model. One of the user's own is checked later, by its traced program."""
    stated = run.certificate
    if given is None and stated.model is not None:
        return rebuild(stated.model, stated.example.get("shape", ()), run.prior.mean)
    if describe_model(module_of(given := model if given is None else given)) != stated.model:
        raise InputError(
            f"The surrogate was certified with {stated.model or 'a model of your own'}. "
            "Pass that very model as surrogate_model=."
        )
    return given


def _in_a_shape_for(model: Model, prior: Prior, x: Features, as_the_surrogate: Features) -> Features:
    """The inputs as given, as the surrogate takes them, or flat: the first that the network takes."""
    flat = [x.reshape(len(x), -1)] if isinstance(x, np.ndarray | jax.Array) else []
    for each in (x, as_the_surrogate, *flat):
        with contextlib.suppress(InputError):
            trace(model, prior.mean, example_of(each), prior.frozen, exact=False)
            return each
    return x


def margin(
    model: Model,
    weights: Params,
    data: Data,
    *,
    radius: float,
    gamma: float | None = None,
    candidates: int = 1,
    delta: float = DEFAULT_DELTA,
    risk: Risk = ERROR,
    groups: Any = None,
    independent: bool = False,
) -> Run:
    """Certify a ReLU network by the spectrally normalised margin bound. Expect a value far above 1.

    L ≤ L̂_γ + 4√((KL + C + ln(6n/δ))/(n − 1)), after Neyshabur, Bhojanapalli and Srebro (2018).

    Args:
        model: Dense layers without biases, with a ReLU between them, such as `MLP(bias=False)`.
        weights: Its parameters, trained in any way.
        data, delta, risk, groups, independent: As for `vote`.
        radius: No input that the network can ever meet is longer. It must be known beforehand, and not be
            read from the examples: for 784 pixels between 0 and 1 it is 28.
        gamma: The margin γ, which is rounded to a charged grid. By default, the one with the least bound.
        candidates: Among how many models, listed beforehand, this one was picked with the help of the data.

    Returns:
        The run. Its `params` are the weights.

    >>> bare = nv.MLP((8,), bias=False)
    >>> margin(bare, bare.init(key, x), data, radius=2).certificate.bound > 1
    True
    """
    params = checked_variables(weights, ())[0]
    prior = Prior.sealed(jax.tree.map(jnp.zeros_like, params), None, None, "zero", candidates)
    options: dict[str, Any] = {"weights": params, "delta": delta, "risk": risk, "groups": groups}
    return Run(*certify_as(Margin(radius, gamma), model, prior, data, independent=independent, **options))


def predict(model: Model, run: Run, x: Any, *, risk: Risk | None = None) -> Any:
    """Predict with a run's network, or by the hard vote of its networks, under `jit` and `export` too.

    Args:
        model: The model that was certified.
        run: From a function of this module, or from `load`.
        x: Features, with one example to a row. A frame's columns are matched by name to those certified.
        risk: It says what the outputs stand for. By default, the run's own.

    Returns:
        Each example's answer, as for `nonvacuous.predict`. A tied vote goes to the lowest class.

    >>> predict(model, single_draw(model, prior, posterior, data, key=key), [[1.0, -1, 0, 0]]).tolist()
    [1]
    """
    if not isinstance(run, Run):
        raise InputError(f"run must come from nonvacuous.deterministic or from load, not be {run!r}.")
    parts = run.certificate.parts
    if risk is not None and len(run.networks) > 1 and not checked_risk(risk).classifies:
        raise InputError(f"A vote answers with a class, which the risk {risk.name!r} does not take.")
    x = in_order(x, run.certificate.columns)
    return parts.kind.predict(model, Networks(run.prior, run.networks), x, None, risk or parts.risk)
