"""Minimising the PAC-Bayes objective."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from nonvacuous.bounds.choice import InequalityChoice
from nonvacuous.bounds.inequality import DEFAULT_DELTA, Constants, Inequality
from nonvacuous.core.devices import DeviceList, Devices
from nonvacuous.core.files import Folder
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.randomness import normals, stream
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data
from nonvacuous.inputs.frames import column_names
from nonvacuous.inputs.groups import checked_groups
from nonvacuous.inputs.parameters import plain
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior, check_prior
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.training.basis import Eigenbasis
from nonvacuous.training.coordinates import Coordinates, Trainable
from nonvacuous.training.features import on_precomputed_features
from nonvacuous.training.forward import TrainingSampler
from nonvacuous.training.loop import Batches, History, Job, minimise
from nonvacuous.training.objective import (
    DEFAULT_BASIS,
    DEFAULT_TEMPERING_STEPS,
    Info,
    Loss,
    LossName,
    Method,
    Trains,
    objective_of,
)
from nonvacuous.training.optimisers import checked_optimiser
from nonvacuous.training.sgd import training_weights

_EPOCHS = 40
_MIN_STEPS = 2000


def fit(
    model: Model,
    prior: Prior,
    data: Data,
    *,
    key: jax.Array,
    risk: Risk = ERROR,
    groups: Any = None,
    start: Params | None = None,
    variance: Params | None = None,
    optimizer: optax.GradientTransformation | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 250,
    checkpoint: Folder | None = None,
    devices: DeviceList = None,
    progress: Progress = silent,
    loss: LossName | Loss = "smoothed",
    inequality: InequalityChoice = "kl",
    basis: Eigenbasis | None = DEFAULT_BASIS,
    sampler: TrainingSampler = "auto",
    coordinates: Coordinates = "whitened",
    delta: float = DEFAULT_DELTA,
    constants: Constants = "maurer",
    tempering_steps: int | None = None,
    trains: Trains = "both",
) -> tuple[Posterior, History]:
    """Train a posterior by minimising the PAC-Bayes bound, which `objective` defines.

    Args:
        model, groups: As for `certify`.
        prior: From `Prior.at_init`, `Prior.declared` or `Prior.learn`.
        data: Features and labels. For a learnt prior, all that it was split from.
        key: The key given to `certify` may be the same.
        start: Trained weights, or a module or a `TrainState` that holds them. They should descend from
            `prior.mean`.
            By default the prior, or for a structured one at an initialisation, random weights near it.
        variance: The first variance: one float, or one for each weight. By default, the prior's.
        optimizer: Any optax optimiser or wrapper. By default Adam, with a short warm-up and a cosine decay
            from 0.1.
        epochs: How long to train. By default 40 epochs, but at least 2,000 steps.
        steps: How long to train, in place of `epochs`.
        batch_size: Examples in a step.
        checkpoint: A folder to keep the state in. The same call then resumes.
        devices: Those to share each batch among. By default, all of `jax.devices()`.
        progress: Called for each epoch, when it has ended. A small model's short epochs end in groups.
        risk, loss, inequality, basis, sampler, coordinates, delta, constants, trains: As for
            `objective`.
        tempering_steps: As for `objective`. By default 1,000, but at most a third of the steps.

    Returns:
        The posterior, and each epoch's estimates. They are not certificates; `certify` makes one.

    Raises:
        DivergenceError: If the numbers stop being finite.

    >>> posterior, history = nv.fit(model, prior, data, key=key, steps=300)
    >>> history[-1]["estimate"] < history[0]["estimate"]
    True
    """
    check_prior(prior)
    check_same_encoder(prior.pretrained, model, data)
    whole, given = trace_on(model, prior.mean, data, prior.frozen, risk=risk)
    numbered = checked_groups(groups, len(given.y))
    if epochs is None and steps is None:
        steps = max(Batches.plan(len(given.y), batch_size, _EPOCHS, None).steps, _MIN_STEPS)
    batches, bound = Batches.plan(len(given.y), batch_size, epochs, steps), prior.bound_rows(given, numbered)
    if tempering_steps is None:
        tempering_steps = min(DEFAULT_TEMPERING_STEPS, batches.steps // 3)
    method = Method(loss, inequality, basis, sampler, coordinates, delta, constants, tempering_steps, trains)
    network, examples = on_precomputed_features(whole, prior, given)
    objective = objective_of(network, examples, prior, method, risk, numbered, bound)
    optimizer = cosine_adam(batches.steps) if optimizer is None else checked_optimiser(optimizer)
    if objective.method.held:
        optimizer = _holding(objective.method.held, optimizer)
    # A TrainState's other collections saw the bound's rows, so the prior's are kept.
    start, variance = plain(start.params if isinstance(start, TrainState) else start), plain(variance)
    params, state = objective.init(start, variance=variance)
    untrained = prior.split is None and prior.origin != "declared" and start is None and variance is None
    free = (objective.method.coordinates, objective.method.trains) == ("whitened", "both")
    if untrained and free and prior.family.tapered:
        params = _off_the_saddle(params, stream(key, "start"))
    settings = {
        "prior's grid": repr((prior.grid, prior.candidates)),
        "start": fingerprint(jax.tree.leaves((start, variance))),
        "start given": start is not None,
        "risk": objective.risk.describe(),
    }
    for name, value in vars(objective.method).items():
        settings[name] = "custom" if callable(value) or isinstance(value, Inequality) else repr(value)
    job = Job(
        "PAC-Bayes training",
        # The loop feeds each batch its weights.
        replace(objective, weights=jnp.zeros(0)),
        Info,
        optimizer,
        examples,
        batches,
        key,
        Devices.of(devices),
        prior,
        settings,
        convolves=network.convolves,
        given=None if network is whole else (whole, given),
        weights=training_weights(risk, given.y, numbered),
        stand_in=lambda state: objective._projected(state, examples.x, batches.steps * batches.size),
        untraced={} if method.beta is None else {"beta": method.beta},
    )
    params, state, history = minimise(job, params, state, progress, checkpoint)
    return replace(objective.posterior(params, state), columns=column_names(data)), history


@jax.jit
def _off_the_saddle(params: Trainable, key: jax.Array) -> Trainable:
    """Start a structured prior's posterior at random means, with little noise.

    A structured prior's noise drowns its initial weights. From there, a deep network's gradient is all noise.
    """
    location = tuple(draw / 2 for draw in normals(key, [each.shape for each in params.location]))
    return params._replace(location=location, spread=tuple(each + math.log(0.1) for each in params.spread))


def cosine_adam(steps: int, rate: float = 0.1) -> optax.GradientTransformation:
    """Make the optimiser that `fit` uses by default: Adam, with a short warm-up and a cosine decay.

    Args:
        steps: How long training is.
        rate: The highest learning rate.

    Returns:
        An optax optimiser.

    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300, optimizer=cosine_adam(300))
    """
    warm_up = min(200, steps // 20)
    return optax.adam(optax.warmup_cosine_decay_schedule(0, rate, warm_up, max(steps, 1)))


def _holding(part: str, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wrap an optimiser so that it never updates `part`. Weight decay would, even without a gradient."""

    def without(updates: Any, _: Any) -> Any:
        return updates._replace(**{part: optax.tree.zeros_like(getattr(updates, part))})

    return optax.chain(optimizer, optax.stateless(without))
