"""The tuner of learnt priors: the model's size, the weight decay, the prior's variance and Catoni's β.

It is given the prior's rows alone, and the number of the bound's units, so none of its choices is charged.
Each candidate trains on a part of those rows, and is judged on the rest.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpy.typing import NDArray
from scipy.special import betaincinv

from nonvacuous.bounds.inequality import MIN_EXAMPLES
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.groups import Groups, among, checked_groups, shares, unit_count
from nonvacuous.models.networks import MLP
from nonvacuous.progress import Progress, Update, check_progress
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk
from nonvacuous.training.learning import Learner, Training

DECAYS = (1.0, 0.1, 10.0)
"""The strengths of weight decay toward the initialisation to choose among. The first is the default."""

_LOG_VARIANCES = np.arange(-16.0, -2.0)
_BETAS = 2 ** (np.arange(64) / 4 - 10)
# With more rows the decay matters little, and the trial runs would take as long as the real one.
_FEW_ROWS = 5000
_MAX_ROWS = 20_000
_TRAINED_SHARE = 0.7
_PROBED_ROWS = 2000
_DRAWS = 8
# The prior's noise may add this part of the sampling error to the loss.
_NOISE_ALLOWED = 0.1


class Choices(NamedTuple):
    """The hidden layers, the weight decay of `Prior.learn`, the prior's log-variance, and Catoni's β."""

    hidden: tuple[int, ...]
    decay: float
    log_variance: float
    beta: float

    @property
    def grid(self) -> VarianceGrid:
        return _grid_of_one(self.log_variance)


class _Trial(NamedTuple):
    """A candidate that has been trained, and its losses on the rows that were held out from it.

    Attributes:
        score: The mean smooth loss, which tells networks apart on few rows better than the certified one.
        losses: Each held-out row's certified loss, as a part of its maximum.
    """

    model: MLP
    decay: float
    prior: Prior
    held: Rows
    score: float
    losses: NDArray[Any]


class _Stratum(NamedTuple):
    """A part of the rows that is bounded apart, such as one class under the balanced error.

    Attributes:
        lost: The total loss of its held-out units.
        held: Their number.
        n: How many of the bound's units are expected to be in it.
    """

    lost: float
    held: float
    n: float


def choose(
    models: Sequence[MLP],
    examples: Examples,
    groups: Groups,
    *,
    risk: Risk,
    bound_units: int,
    delta: float,
    key: jax.Array,
    progress: Progress,
) -> Choices:
    """Choose the model and decay with the least held-out loss, and then a variance and a β that suit it.

    Args:
        models: The candidates, which have the same outputs. The first wins a tie.
        examples: The prior's rows.
        groups: Their groups, if any.
        risk: What is to be bounded.
        bound_units: The number of the bound's rows, or of its groups.
        delta: The δ that the bound's inequality gets.
        key: Gives the tuner's split, initialisations and noise, by a stream of their own.
        progress: Called after each trial.
    """
    if unit_count(groups, np.arange(len(examples.y))) * (1 - _TRAINED_SHARE) < MIN_EXAMPLES:
        # Too few units could be held out to judge by.
        beta = _best_beta([_Stratum(lost=1, held=2, n=bound_units)], delta)
        return Choices(models[0].hidden, DECAYS[0], _LOG_VARIANCES[0], beta)
    key = stream(key, "tuning")
    outputs = models[0].outputs
    rows = _sampled(groups, len(examples.y), _MAX_ROWS)
    groups = checked_groups(among(groups, rows), len(rows))
    examples = Examples(examples.x[rows], examples.y[rows])
    targets = risk.targets(examples, len(rows), outputs)

    decays = decays_for(len(rows))
    trials: list[_Trial] = []
    for model in models:
        learner = Learner(
            model,
            examples,
            key=key,
            risk=risk,
            groups=groups,
            share=_TRAINED_SHARE,
            start=None,
            grid=_grid_of_one(0),
            # The whole table has been checked.
            independent=True,
            training=Training(),
        )
        for decay in decays:
            trials.append(_trial(model, learner.prior(decay), decay, examples, targets, groups, risk))
            progress(Update("Choosing the model", len(trials), len(models) * len(decays), {}))
    best = trials[_least([trial.score for trial in trials])]

    strata = _strata(best, targets, groups, risk, bound_units)
    probed = _sampled(None, len(rows), _PROBED_ROWS)
    allowed = _NOISE_ALLOWED * _sampling_error(strata)
    log_variance = _widest_variance(best, Examples(examples.x[probed], targets[probed]), risk, allowed, key)
    return Choices(best.model.hidden, best.decay, log_variance, _best_beta(strata, delta / len(strata)))


def choose_decay(learner: Learner, progress: Progress) -> float:
    """Choose the decay alone, for `Prior.learn`, by holding out every fifth unit of the prior's rows."""
    check_progress(progress)
    rows = learner.rows
    decays = decays_for(len(rows))
    if len(decays) == 1 or learner.steps == 0:
        return decays[0]
    held = _unit_numbers(among(learner.groups, rows), len(rows)) % 5 == 0
    losses: list[float] = []

    def report(update: Update) -> None:
        done = len(losses) * learner.steps + update.done
        progress(Update("Choosing the decay", done, len(decays) * learner.steps, {}))

    for decay in decays:
        losses.append(learner.held_out_loss(decay, held, report))
    return decays[_least(losses)]


def decays_for(rows: int) -> tuple[float, ...]:
    """The decays that are worth a trial on so many rows."""
    return DECAYS if rows < _FEW_ROWS else DECAYS[:1]


def _least(losses: Sequence[float]) -> int:
    """The position of the first least loss. NaN counts as the largest."""
    return int(np.argmin(np.nan_to_num(losses, nan=np.inf, posinf=np.inf)))


def _unit_numbers(groups: Groups, rows: int) -> Rows:
    """Each row's unit, counted from 0."""
    return np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]


def _sampled(groups: Groups, rows: int, max_rows: int) -> Rows:
    """About `max_rows` of the rows, in whole groups."""
    units = _unit_numbers(groups, rows)
    ranks = np.random.default_rng(0).permutation(units.max() + 1)
    kept_units = max(len(ranks) * max_rows / rows, 10 * MIN_EXAMPLES)
    return np.flatnonzero(ranks[units] < kept_units)


def _grid_of_one(log_variance: float) -> VarianceGrid:
    return VarianceGrid(top=log_variance + 1, step=1, size=1)


def _trial(
    model: MLP,
    prior: Prior,
    decay: float,
    examples: Examples,
    targets: NDArray[Any],
    groups: Groups,
    risk: Risk,
) -> _Trial:
    held = prior.bound_rows(examples, groups)
    target_scale = risk.standardisation(targets)[1]
    smooth, certified = _losses(model, risk, target_scale, prior.mean, examples.x[held], targets[held])
    score = np.mean(np.asarray(smooth) * risk.trained.row_weights(targets[held], among(groups, held)))
    return _Trial(model, decay, prior, held, float(score), np.asarray(certified) / risk.maximum)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _losses(
    model: MLP, risk: Risk, target_scale: float, params: Params, x: Any, y: Any
) -> tuple[jax.Array, jax.Array]:
    """Each row's smooth loss, and its certified loss."""
    outputs = jnp.asarray(model.apply(params, x))
    return risk.trained.fitting_losses(outputs, y, target_scale), risk.clipped(outputs, y)


def _strata(trial: _Trial, targets: NDArray[Any], groups: Groups, risk: Risk, n: int) -> list[_Stratum]:
    if risk.by_class:
        parts = [targets == label for label in range(max(2, trial.model.outputs))]
    else:
        parts = [risk.counted(targets)]
    units = unit_count(groups, np.arange(len(targets)))
    strata = []
    for in_part in parts:
        held_in_part = in_part[trial.held]
        weights = shares(among(groups, trial.held[held_in_part]), int(held_in_part.sum()))
        lost = weights @ np.minimum(trial.losses[held_in_part], 1)
        expected = n * unit_count(groups, np.flatnonzero(in_part)) / units
        strata.append(_Stratum(float(lost), float(weights.sum()), max(MIN_EXAMPLES, expected)))
    return strata


def _sampling_error(strata: Sequence[_Stratum]) -> float:
    """The standard error of the mean loss on the bound's smallest stratum, by Laplace's rule."""
    error = np.mean([(stratum.lost + 1) / (stratum.held + 2) for stratum in strata])
    return math.sqrt(error * (1 - error) / min(stratum.n for stratum in strata))


def _best_beta(strata: Sequence[_Stratum], delta: float) -> float:
    """The β with the least mean bound, over the errors that the held-out losses leave likely."""
    total = np.zeros(len(_BETAS))
    for lost, held, n in strata:
        # These are ten quantiles of the error's posterior under Jeffreys's prior.
        errors = betaincinv(lost + 0.5, max(held - lost, 0) + 0.5, np.linspace(0.05, 0.95, 10))
        catoni_bounds = np.expm1(-_BETAS * errors[:, None] + math.log(delta) / n) / np.expm1(-_BETAS)
        total += catoni_bounds.mean(axis=0)
    return float(f"{_BETAS[total.argmin()]:.3g}")


def _widest_variance(trial: _Trial, examples: Examples, risk: Risk, allowed: float, key: jax.Array) -> float:
    """The largest log-variance whose noise adds little loss. A wider prior lets a posterior move further."""
    prior = trial.prior
    # A regression's prior has its target's units in its scales and its grid.
    leaves, structure = jax.tree.flatten(prior.mean)
    deviation = math.exp(prior.grid.highest / 2)
    scales = [deviation * np.asarray((prior.scales or {}).get(leaf, 1)) for leaf in range(len(leaves))]
    weights = risk.trained.row_weights(examples.y, None) / len(examples.y) / risk.maximum
    scale_tree = jax.tree.unflatten(structure, scales)
    losses = np.asarray(_noisy_losses(trial.model, risk, prior.mean, scale_tree, examples, weights, key))
    # A variance counts as harmless only if all the smaller ones are too.
    harmless = np.cumprod(losses <= losses[0] + allowed).sum()
    return float(_LOG_VARIANCES[max(harmless - 1, 0)])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _noisy_losses(
    model: MLP, risk: Risk, mean: Params, scales: Params, examples: Examples, weights: Any, key: jax.Array
) -> jax.Array:
    """For each variance, the mean loss of the same few draws, in pairs of opposite sign."""
    flat_mean, unflatten = ravel_pytree(mean)
    flat_scales = ravel_pytree(jax.tree.map(lambda leaf, scale: jnp.ones_like(leaf) * scale, mean, scales))[0]

    def loss(deviation_and_draw: tuple[jax.Array, jax.Array]) -> jax.Array:
        deviation, draw = deviation_and_draw
        noise = jax.random.normal(jax.random.fold_in(key, draw // 2), flat_mean.shape, flat_mean.dtype)
        params = unflatten(flat_mean + (-1) ** draw * deviation * flat_scales * noise)
        outputs = jnp.asarray(model.apply(params, examples.x))
        return jnp.dot(weights, risk.clipped(outputs, jnp.asarray(examples.y)))

    deviations = np.repeat(np.exp(_LOG_VARIANCES / 2), _DRAWS).astype(np.float32)
    draws = np.tile(np.arange(_DRAWS, dtype=np.int32), len(_LOG_VARIANCES))
    return jnp.mean(jax.lax.map(loss, (deviations, draws)).reshape(-1, _DRAWS), axis=1)
