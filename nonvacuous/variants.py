"""Other posteriors and priors for the one pipeline. `certify` takes them as it takes any."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nonvacuous.checks.independence import check_independence
from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params, check_weights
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
from nonvacuous.training.checkpoint import History
from nonvacuous.training.fit import fit
from nonvacuous.training.sgd import separated, train

__all__ = ["Distortion", "decay_toward", "fit_fixed_mean", "fit_l2", "implicit_prior", "with_dropout"]

_ALL_DIRECTIONS = Eigenbasis(None)


def fit_l2(model: Model, prior: Prior, data: Data, **options: Any) -> tuple[Posterior, History]:
    """Train the posterior N(w, λI), which has the prior's variance, so that KL = ‖w − w₀‖²/(2λ).

    Only w and λ are trained.

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)` that returns logits.
        prior: From `Prior.at_init`, `Prior.declared`, `Prior.learn` or `with_dropout`.
        data: Features and labels.
        **options: Passed on to `fit`: its `key`, and any others but `variance`, `coordinates` and `trains`.

    Returns:
        The posterior and the history.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> data = x, x[:, 0] > 0
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, history = nv.variants.fit_l2(model, prior, data, key=key, steps=300)
    """
    _refuse(options, "fit_l2", "variance", "coordinates", "trains")
    return fit(model, prior, data, trains="mean", **options)


def fit_fixed_mean(
    model: Model,
    prior: Prior,
    weights: Params,
    data: Data,
    *,
    basis: Eigenbasis | None = _ALL_DIRECTIONS,
    **options: Any,
) -> tuple[Posterior, History]:
    """Train a posterior whose mean stays where it is. Only its variances and λ are trained.

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)` that returns logits.
        prior: An isotropic prior.
        weights: The mean.
        data: Features and labels.
        basis: Where the posterior is diagonal. It must keep all its directions, or be None.
        **options: Passed on to `fit`: its `key`, and any others but `start`, `coordinates` and `trains`.

    Returns:
        The posterior and the history.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> data = x, x[:, 0] > 0
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> weights, _ = nv.train(model, prior, data, key=key)
    >>> around, history = nv.variants.fit_fixed_mean(model, prior, weights, data, key=key, steps=300)
    """
    _refuse(options, "fit_fixed_mean", "start", "coordinates", "trains")
    check_prior(prior)
    check_weights("weights", weights)
    drops_directions = isinstance(basis, Eigenbasis) and basis.directions is not None
    if prior.family.tapered or drops_directions:
        raise InputError("A structured prior, or a basis without all directions, would move the mean.")
    return fit(
        model, prior, data, start=weights, basis=basis, coordinates="raw", trains="variance", **options
    )


def _refuse(options: dict[str, Any], function: str, *names: str) -> None:
    for name in names:
        if name in options:
            raise InputError(f"{function} sets {name}= itself.")


def with_dropout(prior: Prior, rate: float) -> Prior:
    """Give a prior dropout: under it and its posteriors, each weight of a kernel is 0 with probability α.

    The certificate is about the masked network, with a fresh mask for each prediction, not one scaled by
    1 − α. With `fit_l2`, a kernel's KL is (1 − α)·‖w − w₀‖²/(2λ) (McAllester 2013). Biases are never dropped.

    Args:
        prior: An isotropic prior.
        rate: α. It is rounded to a twentieth, and that choice is charged.

    Returns:
        The new prior.

    >>> import jax, nonvacuous as nv
    >>> prior = nv.Prior.at_init(nv.MLP(hidden=(8,)), jax.random.key(0), input_shape=(4,))
    >>> nv.variants.with_dropout(prior, 0.12).dropout
    0.1
    """
    check_prior(prior)
    if not (isinstance(rate, numbers.Real) and 0.025 < float(rate) < 0.975):
        raise InputError(f"The dropout rate must be from 0.05 to 0.95, not {rate!r}.")
    nearest = min(DROPOUT_RATES, key=lambda each: abs(each - float(rate)))
    return prior.resealed(family=Dropout(nearest))


def decay_toward(centre: Prior | Params, strength: float) -> optax.GradientTransformation:
    """Make weight decay toward w₀, which adds γ·(w − w₀) to the gradient: the L2 bound's own training rule.

    Args:
        centre: w₀. A prior stands for the leaves of its mean that are not frozen, which `train` updates.
        strength: γ.

    Returns:
        An optax transformation, to chain before an optimiser.

    >>> import optax, nonvacuous as nv
    >>> rule = optax.chain(nv.variants.decay_toward(1.0, 0.5), optax.sgd(0.1))
    >>> update, _ = rule.update(0.0, rule.init(3.0), 3.0)
    >>> print(f"{update:.2f}")
    -0.10
    """
    if not (isinstance(strength, numbers.Real) and 0 <= float(strength) < math.inf):
        raise InputError(f"strength must be a number of at least 0, not {strength!r}.")
    if isinstance(centre, Prior):
        centres, _ = separated(centre, centre.mean)
    else:
        check_weights("centre", centre)
        centres = jax.tree.leaves(centre)

    def add_decay(updates: Params, params: Params | None) -> Params:
        # The centre is matched leaf by leaf, since `train` hands its optimiser a plain list of them.
        leaves, structure = jax.tree.flatten(params)
        if list(map(jnp.shape, leaves)) != list(map(jnp.shape, centres)):
            raise InputError(
                "decay_toward needs update(…, params=), with parameters shaped like its centre. "
                "If some are frozen, give it the prior as its centre."
            )
        distance = optax.tree.sub(params, jax.tree.unflatten(structure, centres))
        return jax.tree.map(lambda update, each: update + strength * each, updates, distance)

    return optax.stateless(add_decay)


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
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)` that returns logits.
        start: An isotropic prior that has seen no rows. Every run starts from its mean.
        data: All the features and labels.
        key: Gives the split, and all other randomness.
        risk: What the runs train for.
        groups: Each row's group. Whole groups are then split, and `fit` and `certify` need the same ones.
        runs: How many. Each draws its own sample from the prior's rows or groups, with replacement.
        share: The part of the rows, or of the groups, that is set aside.
        sgd_epochs: Each run is `train` for so many epochs, then `fit`.
        independent: Your word that the examples are independent, which `certify` needs too. Without it,
            rows that are seen to be dependent are refused before training.
        **options: Passed on to each run's `fit`: any of its options but `checkpoint` and `start`.

    Returns:
        The prior.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> data = x, x[:, 0] > 0
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> nv.variants.implicit_prior(model, prior, data, key=key, runs=2, steps=300).split.size
    500
    """
    check_prior(start, "start")
    check_count("runs", runs, minimum=2)
    if start.split is not None or type(start.family) is not Family:
        raise InputError("start must be an isotropic prior that has not learnt from any rows.")
    if options.keys() & {"checkpoint", "start"}:
        raise InputError("The runs of an implicit prior take neither checkpoint= nor start=.")
    _, examples = trace_on(model, start.mean, data, risk=risk)
    numbered = checked_groups(groups, len(examples.y))
    split = Split.of(examples, key, share, numbered)
    check_independence(examples, numbered, risk, independent)
    rows, _ = split.rows(examples, numbered)

    found = []
    for run_key in jax.random.split(stream(key, "implicit"), runs):
        drawn, regrouped = _resampled(rows, numbered, run_key)
        sample = examples.take(drawn)
        weights, _ = train(model, start, sample, key=run_key, risk=risk, groups=regrouped, epochs=sgd_epochs)
        posterior, _ = fit(
            model, start, sample, key=run_key, risk=risk, groups=regrouped, start=weights, **options
        )
        found.append(_Moments(jax.tree.leaves(posterior.mean), jax.tree.leaves(posterior.variance)))
    return _nearest_gaussian(start, found, split)


class _Moments(NamedTuple):
    """Each weight's mean and variance under a posterior, by the position of its leaf."""

    means: list[jax.Array]
    variances: list[jax.Array]


def _resampled(rows: Rows, groups: Groups, key: jax.Array) -> tuple[Rows, Any]:
    """Draw as many rows, or whole groups, with replacement. A group that is drawn twice becomes two."""
    if groups is None:
        return rows[np.asarray(jax.random.randint(key, rows.shape, 0, len(rows)))], None
    ordered = rows[np.argsort(groups[rows], kind="stable")]
    members = np.split(ordered, np.flatnonzero(np.diff(groups[ordered])) + 1)
    chosen = jax.random.randint(key, (len(members),), 0, len(members)).tolist()
    drawn = [members[group] for group in chosen]
    return np.concatenate(drawn), np.repeat(np.arange(len(drawn)), [len(each) for each in drawn])


def _nearest_gaussian(start: Prior, runs: list[_Moments], split: Split) -> Prior:
    """The prior whose weights have the means and the variances of the runs' mixture."""
    leaves, structure = jax.tree.flatten(start.mean)
    log_variances = {}
    for position in start.free:
        means = np.array([run.means[position] for run in runs], np.float64)
        variances = np.array([run.variances[position] for run in runs], np.float64)
        leaves[position] = jnp.asarray(means.mean(axis=0), jnp.float32)
        log_variances[position] = np.log(variances.mean(axis=0) + means.var(axis=0) + 1e-20)

    # The grid is centred on a whole number, since priors with equal grids share their compiled code.
    centre = round(np.mean(np.concatenate([each.ravel() for each in log_variances.values()])))
    grid = VarianceGrid(top=centre + 2, step=0.5, size=28, start=centre)
    limit = WIDEST_LOG_SCALE - 0.01
    scales = {}
    for position, log_variance in log_variances.items():
        log_scale = np.clip((log_variance - centre) / 2, -limit, limit)
        scales[position] = jnp.asarray(np.exp(log_scale), jnp.float32)
    mean = jax.tree.unflatten(structure, leaves)
    return start.resealed(mean=mean, family=Scaled(scales), grid=grid, split=split)
