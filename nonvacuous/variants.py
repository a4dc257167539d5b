"""Other posteriors and priors for the one pipeline. `certify` takes them as it takes any."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nonvacuous.checks.independence import check_independence
from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params
from nonvacuous.families.dropout import DROPOUT_RATES, Dropout
from nonvacuous.families.family import Family
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.scaled import WIDEST_LOG_SCALE, Scaled
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data, Rows
from nonvacuous.inputs.groups import Groups, checked_groups
from nonvacuous.models.images import Distortion
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior, check_prior
from nonvacuous.proof.split import Split
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.training.basis import Eigenbasis
from nonvacuous.training.fit import fit
from nonvacuous.training.loop import History
from nonvacuous.training.sgd import train

__all__ = ["Distortion", "decay_toward", "fit_fixed_mean", "fit_l2", "implicit_prior", "with_dropout"]


def fit_l2(model: Model, prior: Prior, data: Data, **options: Any) -> tuple[Posterior, History]:
    """Train the posterior N(w, λI), which has the prior's variance, so that KL = ‖w − w₀‖²/(2λ).

    Args:
        model, prior, data: As for `fit`.
        **options: Those of `fit`. Only w and λ are trained.

    Returns:
        The posterior and the history.

    >>> posterior, _ = fit_l2(model, prior, data, key=key, steps=20)
    """
    _refuse(options, "fit_l2", "variance", "coordinates", "trains")
    return fit(model, prior, data, trains="mean", **options)


def fit_fixed_mean(
    model: Model, prior: Prior, weights: Params, data: Data, **options: Any
) -> tuple[Posterior, History]:
    """Train a posterior whose mean stays where it is. Only its variances and λ are trained.

    Args:
        model, prior, data: As for `fit`. The prior must be isotropic.
        weights: The mean.
        **options: Those of `fit`. A `basis` must keep all its directions.

    Returns:
        The posterior and the history.

    >>> weights, _ = nv.train(model, prior, data, key=key)
    >>> around, _ = fit_fixed_mean(model, prior, weights, data, key=key, steps=20)
    """
    _refuse(options, "fit_fixed_mean", "start", "coordinates", "trains")
    check_prior(prior)
    basis = options.pop("basis", Eigenbasis(None))
    if prior.family.tapered or getattr(basis, "directions", None) is not None:
        raise InputError("A structured prior, or a basis without all directions, would move the mean.")
    options |= {"start": weights, "basis": basis, "coordinates": "raw"}
    return fit(model, prior, data, trains="variance", **options)


def with_dropout(prior: Prior, rate: float) -> Prior:
    """Give a prior dropout: under it and its posteriors, each weight of a kernel is 0 with probability α.

    The certificate is about the masked network, with a fresh mask for each prediction, not one scaled by
    1 − α. With `fit_l2`, a kernel's KL is (1 − α)·‖w − w₀‖²/(2λ) (McAllester 2013). Biases are never dropped.

    Args:
        prior: An isotropic prior.
        rate: α. It is rounded to a twentieth, and that choice is charged.

    Returns:
        The new prior.

    >>> with_dropout(prior, 0.12).dropout
    0.1
    """
    check_prior(prior)
    if not (isinstance(rate, numbers.Real) and 0.025 < float(rate) < 0.975):
        raise InputError(f"The dropout rate must be from 0.05 to 0.95, not {rate!r}.")
    nearest = min(DROPOUT_RATES, key=lambda each: abs(each - float(rate)))
    return prior.resealed(family=Dropout(nearest))


def decay_toward(centre: Prior | Params, strength: float) -> optax.GradientTransformation:
    """Make an optax transformation that adds γ·(w − w₀) to the gradient: the L2 bound's own training rule.

    Args:
        centre: w₀. A prior stands for the leaves of its mean that are not frozen, which `train` updates.
        strength: γ.

    Returns:
        The transformation, to chain before an optimiser.

    >>> rule = optax.chain(decay_toward(1.0, 0.5), optax.sgd(0.1))
    >>> print(f"{rule.update(0.0, rule.init(3.0), 3.0)[0]:.2f}")
    -0.10
    """
    if not (isinstance(strength, numbers.Real) and 0 <= float(strength) < math.inf):
        raise InputError(f"strength must be a number of at least 0, not {strength!r}.")
    centres = jax.tree.leaves(centre.mean if isinstance(centre, Prior) else centre)
    if isinstance(centre, Prior):
        centres = [centres[position] for position in centre.free]

    def pull(updates: Params, params: Params | None) -> Params:
        # By leaves, since `train` hands its optimiser a plain list of them.
        leaves, structure = jax.tree.flatten(params)
        if list(map(jax.numpy.shape, leaves)) != list(map(jax.numpy.shape, centres)):
            raise InputError(
                "decay_toward needs update(…, params=), with parameters shaped like its centre. "
                "If some are frozen, give it the prior as its centre."
            )
        distance = optax.tree.sub(params, jax.tree.unflatten(structure, centres))
        return jax.tree.map(lambda update, each: update + strength * each, updates, distance)

    return optax.stateless(pull)


def _refuse(options: dict[str, Any], function: str, *names: str) -> None:
    for name in names:
        if name in options:
            raise InputError(f"{function} sets {name}= itself.")


def implicit_prior(
    model: Model,
    start: Prior,
    data: Data,
    *,
    key: jax.Array,
    risk: Risk = ERROR,
    groups: Any = None,
    runs: int = 4,
    share: float = 0.5,
    sgd_epochs: int = 5,
    independent: bool = False,
    **options: Any,
) -> Prior:
    """Learn a prior: the diagonal Gaussian nearest to the average of posteriors found on rows set aside.

    Its mean is the mean of their means, and each weight's variance is its mean variance plus the variance
    of its means. λ then scales all the variances together. Use it as one from `Prior.learn`.

    Args:
        model, data, key, risk, groups, independent: As for `Prior.learn`.
        start: An isotropic prior that has seen no rows. Every run starts from its mean.
        runs: How many. Each draws its own sample from the prior's rows or groups, with replacement.
        share: The part of the rows that is set aside.
        sgd_epochs: Each run is `train` for so many epochs, then `fit`.
        **options: For each run's `fit`.

    Returns:
        The prior.

    >>> implicit_prior(model, prior, data, key=key, runs=2, steps=20).split.size
    500
    """
    check_prior(start, "start")
    check_count("runs", runs, minimum=2)
    if start.split is not None or type(start.family) is not Family:
        raise InputError("start must be an isotropic prior that has not learnt from any rows.")
    if options.keys() & {"checkpoint", "start"}:
        raise InputError("The runs of an implicit prior take neither checkpoint= nor start=.")
    examples = trace_on(model, start.mean, data, risk=risk)[1]
    split = Split.of(examples, key, share, numbered := checked_groups(groups, len(examples.y)))
    check_independence(examples, numbered, risk, independent)
    rows, moments = split.rows(examples, numbered)[0], []
    for own in jax.random.split(stream(key, "implicit"), runs):
        drawn, regrouped = _resampled(rows, numbered, own)
        sample, task = examples.take(drawn), {"key": own, "risk": risk, "groups": regrouped}
        weights, _ = train(model, start, sample, epochs=sgd_epochs, **task)
        posterior, _ = fit(model, start, sample, start=weights, **task, **options)
        moments.append((jax.tree.leaves(posterior.mean), _variances(posterior)))

    leaves, structure = jax.tree.flatten(start.mean)
    logs = {}
    for position in start.free:
        means, spreads = (np.array([run[which][position] for run in moments], np.float64) for which in (0, 1))
        leaves[position] = jnp.asarray(means.mean(axis=0), jnp.float32)
        logs[position] = np.log(spreads.mean(axis=0) + means.var(axis=0) + 1e-20)
    # The scales take up the rest, and priors with equal grids share their compiled code.
    centre = round(np.mean(np.concatenate([each.ravel() for each in logs.values()])))
    limit = WIDEST_LOG_SCALE - 0.01
    scales = {
        at: jnp.asarray(np.exp(np.clip((each - centre) / 2, -limit, limit)), jnp.float32)
        for at, each in logs.items()
    }
    grid = VarianceGrid(top=centre + 2, step=0.5, size=28, start=centre)
    mean = jax.tree.unflatten(structure, leaves)
    return start.resealed(mean=mean, family=Scaled(scales), grid=grid, split=split)


def _resampled(rows: Rows, groups: Groups, key: jax.Array) -> tuple[Rows, Any]:
    """Draw as many rows, or whole groups, with replacement. A group that is drawn twice becomes two."""
    if groups is None:
        return rows[np.asarray(jax.random.randint(key, rows.shape, 0, len(rows)))], None
    ordered = rows[np.argsort(groups[rows], kind="stable")]
    members = np.split(ordered, np.flatnonzero(np.diff(groups[ordered])) + 1)
    drawn = [members[place] for place in jax.random.randint(key, (len(members),), 0, len(members)).tolist()]
    return np.concatenate(drawn), np.repeat(np.arange(len(drawn)), list(map(len, drawn)))


def _variances(posterior: Posterior) -> dict[int, jax.Array]:
    """Each weight's variance under a posterior of an isotropic prior, by the position of its leaf."""
    found: dict[int, jax.Array] = {}
    for block in posterior.blocks:
        ratios = jnp.exp(block.log_ratio)
        ratios = ratios if block.basis is None else 1 + block.basis**2 @ jnp.expm1(block.log_ratio)
        variance = posterior.scale(block) ** 2 * jnp.maximum(ratios, 0)
        found |= block.slot.scatter(variance, jax.tree.leaves(posterior.prior.mean))
    return found
