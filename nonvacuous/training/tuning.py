"""Fixing the model's size, the prior's variance and Catoni's β on the prior's rows, so that none is charged.

The functions here are given those rows alone, and the number of the bound's units.
"""

import functools
import itertools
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
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.groups import Groups, among, checked_groups, shares, unit_count
from nonvacuous.models.networks import MLP
from nonvacuous.progress import Progress, Update
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk

_DECAYS = (1.0, 0.1, 10.0)
_LOG_VARIANCES = np.arange(-16.0, -2.0)
_BETAS = 2 ** (np.arange(64) / 4 - 10)
_TRAINED_SHARE = 0.7
# With more rows the decay matters little, and the trial runs would take as long as the real one.
_FEW_ROWS, _MAX_ROWS, _PROBED_ROWS, _DRAWS = 5000, 20_000, 2000, 8
# The prior's noise may add this part of the sampling error to the loss.
_NOISE_ALLOWED = 0.1


class Choices(NamedTuple):
    """The hidden layers, the pull of `Prior.learn`, the prior's log-variance, and Catoni's β."""

    hidden: tuple[int, ...]
    decay: float
    log_variance: float
    beta: float

    @property
    def grid(self) -> VarianceGrid:
        return _only(self.log_variance)


def _only(log_variance: float) -> VarianceGrid:
    return VarianceGrid(top=log_variance + 1, step=1, size=1)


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
    """Train each candidate on a part of the prior's rows, and keep the one that does best on the rest.

    Args:
        examples, groups: The prior's rows.
        outputs, sizes: The MLP's outputs, and the hidden layers to choose among.
        n, delta: The number of the bound's units, and the δ that its inequality gets.
    """
    n, outputs, sizes = bound_units, models[0].outputs, [model.hidden for model in models]
    units, key = unit_count(groups, np.arange(len(examples.y))), stream(key, "tuning")
    if units * (1 - _TRAINED_SHARE) < MIN_EXAMPLES:
        return Choices(sizes[0], _DECAYS[0], _LOG_VARIANCES[0], _best_beta([(1, 2, n)], delta))
    rows = _sampled(groups, len(examples.y), _MAX_ROWS)
    examples, groups = (
        Examples(examples.x[rows], examples.y[rows]),
        checked_groups(among(groups, rows), len(rows)),
    )
    y = risk.targets(examples, len(rows), outputs)
    candidates = list(itertools.product(sizes, _DECAYS[: 1 if len(rows) >= _FEW_ROWS else None]))
    training: dict[str, Any] = {
        "key": key,
        "risk": risk,
        "groups": groups,
        "share": _TRAINED_SHARE,
        "grid": _only(0),
        # The whole table has been checked.
        "independent": True,
    }
    trials: list[tuple[float, int, MLP, Prior, NDArray[Any]]] = []
    for hidden, decay in candidates:
        model = MLP(hidden, outputs)
        prior = Prior.learn(model, examples, decay=decay, **training)
        held = prior.bound_rows(examples, groups)
        fitting, losses = map(
            np.asarray,
            _losses(model, risk, risk.standardisation(y)[1], prior.mean, examples.x[held], y[held]),
        )
        score = np.mean(fitting * risk.trained.row_weights(y[held], among(groups, held)))
        trials.append((np.nan_to_num(score, nan=np.inf), len(trials), model, prior, losses / risk.maximum))
        progress(Update("Choosing the model", len(trials), len(candidates), {}))
    _, best, model, prior, losses = min(trials)
    strata = _strata(risk, outputs, losses, y, groups, held, n)
    error, least = (
        np.mean([(lost + 1) / (seen + 2) for lost, seen, _ in strata]),
        min(size for *_, size in strata),
    )
    allowed = _NOISE_ALLOWED * math.sqrt(error * (1 - error) / least)
    probed = _sampled(None, len(y), _PROBED_ROWS)
    log_variance = _widest_variance(model, risk, prior, Examples(examples.x[probed], y[probed]), allowed, key)
    return Choices(*candidates[best], log_variance, _best_beta(strata, delta / len(strata)))


def _sampled(groups: Groups, rows: int, most: int) -> Rows:
    """About `most` of the rows, in whole groups."""
    units = np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    places = np.random.default_rng(0).permutation(units.max() + 1)
    return np.flatnonzero(places[units] < max(len(places) * most / rows, 10 * MIN_EXAMPLES))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _losses(model: MLP, risk: Risk, scale: float, params: Any, x: Any, y: Any) -> tuple[jax.Array, jax.Array]:
    """Each row's smooth loss, by which few rows tell networks apart better, and its certified loss."""
    outputs = jnp.asarray(model.apply(params, x))
    return risk.trained.fitting_losses(outputs, y, scale), risk.clipped(outputs, y)


def _strata(
    risk: Risk, outputs: int, losses: NDArray[Any], y: NDArray[Any], groups: Groups, held: Rows, n: int
) -> list[tuple[float, float, float]]:
    """For each part that is bounded apart: the held-out loss and units, and the bound's expected units."""
    parts = [y == label for label in range(max(2, outputs))] if risk.by_class else [risk.counted(y)]
    strata, units = [], unit_count(groups, np.arange(len(y)))
    for part in parts:
        weights = shares(among(groups, held[part[held]]), int(part[held].sum()))
        expected = max(MIN_EXAMPLES, n * unit_count(groups, np.flatnonzero(part)) / units)
        strata.append((float(weights @ np.minimum(losses[part[held]], 1)), float(weights.sum()), expected))
    return strata


def _best_beta(strata: Sequence[tuple[float, float, float]], delta: float) -> float:
    """The β with the least mean bound, over the errors that the held-out losses leave likely."""
    total = np.zeros(len(_BETAS))
    for lost, seen, n in strata:
        errors = betaincinv(lost + 0.5, max(seen - lost, 0) + 0.5, np.linspace(0.05, 0.95, 10))[:, None]
        total += np.mean(np.expm1(-_BETAS * errors + math.log(delta) / n) / np.expm1(-_BETAS), axis=0)
    return float(f"{_BETAS[total.argmin()]:.3g}")


def _widest_variance(
    model: MLP, risk: Risk, prior: Prior, examples: Examples, allowed: float, key: jax.Array
) -> float:
    """The largest log-variance whose noise adds little loss. A wider prior lets a posterior move further."""
    leaves, structure = jax.tree.flatten(prior.mean)
    # A regression's prior has its target's units in its scales and its grid.
    scales = [
        math.exp(prior.grid.highest / 2) * np.asarray((prior.scales or {}).get(at, 1))
        for at in range(len(leaves))
    ]
    weights = risk.trained.row_weights(examples.y, None) / len(examples.y) / risk.maximum
    losses = np.asarray(
        _noisy_losses(model, risk, prior.mean, jax.tree.unflatten(structure, scales), *examples, weights, key)
    )
    harmless = np.cumprod(losses <= losses[0] + allowed)
    return float(_LOG_VARIANCES[max(harmless.sum() - 1, 0)])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _noisy_losses(
    model: MLP, risk: Risk, mean: Any, scales: Any, x: Any, y: Any, weights: Any, key: jax.Array
) -> jax.Array:
    """For each variance, the mean loss of the same few draws, in pairs of opposite sign."""
    flat, rebuilt = ravel_pytree(mean)
    spread = ravel_pytree(jax.tree.map(lambda leaf, scale: jnp.ones_like(leaf) * scale, mean, scales))[0]

    def loss(trial: tuple[jax.Array, jax.Array]) -> jax.Array:
        deviation, draw = trial
        noise = jax.random.normal(jax.random.fold_in(key, draw // 2), flat.shape, flat.dtype)
        params = rebuilt(flat + (-1) ** draw * deviation * spread * noise)
        return jnp.dot(weights, risk.clipped(jnp.asarray(model.apply(params, x)), y))

    deviations = np.repeat(np.exp(_LOG_VARIANCES / 2), _DRAWS).astype(np.float32)
    draws = np.tile(np.arange(_DRAWS, dtype=np.int32), len(_LOG_VARIANCES))
    return jnp.mean(jax.lax.map(loss, (deviations, draws)).reshape(-1, _DRAWS), axis=1)
