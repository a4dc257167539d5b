"""The parts of T-600 that are timed in turns."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import nonvacuous as nv
from experiments.benchmark.clock import Stopwatch, timed, timed_steps
from nonvacuous.recipes import RECIPES

PAPER = RECIPES["paper"]
# The sizes of the recipe `tight`: one epoch, and three passes of trials. Unlike it, every layer is sampled,
# as the floors count.
STEPS = 220
BATCH_SIZE = 250
DIRECTIONS = 256
TRIALS = 165_000

_BASIS = nv.Eigenbasis(DIRECTIONS)
_ADAM = RECIPES["tight"].transformation()


def _initial_prior(model: nn.Module) -> nv.Prior:
    return nv.Prior.at_init(model, jax.random.key(0), input_shape=(784,))


def sgd_solution(model: nn.Module, data: Any) -> Any:
    weights, _ = nv.train(model, _initial_prior(model), data, key=jax.random.key(0))
    return jax.device_get(weights)


def sampled_epoch(model: nv.MLP, data: Any) -> Stopwatch:
    return timed_steps(
        nv.fit,
        model,
        _initial_prior(model),
        data,
        key=jax.random.key(0),
        epochs=1,
        batch_size=BATCH_SIZE,
        optimizer=_ADAM,
        basis=_BASIS,
        sampler="local",
        tempering_steps=0,
    )


def paper_steps(data: Any, weights: Any) -> Stopwatch:
    key = jax.random.key(0)
    return timed_steps(
        nv.fit,
        nv.MLP(),
        nv.Prior.at_init(nv.MLP(), key, input_shape=(784,), grid=PAPER.grid),
        data,
        key=key,
        start=weights,
        variance=jax.tree.map(abs, weights),
        steps=STEPS,
        batch_size=PAPER.batch_size,
        optimizer=PAPER.transformation(),
        **vars(PAPER.method),
    )


def own_loop(data: Any) -> Stopwatch:
    """A user's own loop: one compiled step, called from Python on batches cut by NumPy."""
    key = jax.random.key(0)
    prior = _initial_prior(nv.MLP())
    objective = nv.objective(nv.MLP(), prior, data, basis=_BASIS, sampler="local", tempering_steps=0)

    @jax.jit
    def step(params: Any, state: Any, optimizer_state: Any, batch: Any) -> Any:
        grads, (state, _) = jax.grad(objective, has_aux=True)(params, state, batch, key)
        updates, optimizer_state = _ADAM.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), state, optimizer_state

    def epoch(params: Any, state: Any, optimizer_state: Any) -> Any:
        for rows in np.random.default_rng(0).permutation(len(data.y)).reshape(STEPS, -1):
            batch = (data.x[rows], data.y[rows])
            params, state, optimizer_state = step(params, state, optimizer_state, batch)
        return params

    params, state = objective.init()
    return timed(epoch, params, state, _ADAM.init(params))


def certificate(model: nv.MLP, data: Any, trials: int) -> Stopwatch:
    """The whole call, with its checks and hashes. Its time does not depend on the posterior's values."""
    prior = _initial_prior(model)
    objective = nv.objective(model, prior, data, basis=_BASIS)
    posterior = objective.posterior(*objective.init())
    return timed(nv.certify, model, prior, posterior, data, key=jax.random.key(0), trials=trials)


def stopwatches(data: Any, weights: Any) -> dict[str, Stopwatch]:
    model = nv.MLP()
    wide = nv.MLP((6000,))
    tenth = data.take(slice(5500))
    return {
        "certificate": certificate(model, data, TRIALS),
        "paper steps": paper_steps(data, weights),
        "sampled steps": sampled_epoch(model, data),
        "own loop": own_loop(data),
        "training, small": sampled_epoch(model, tenth),
        "training, wide": sampled_epoch(wide, tenth),
        "certifying, small": certificate(model, tenth, trials=1),
        "certifying, long": certificate(model, data, trials=1),
        "certifying, wide": certificate(wide, tenth, trials=1),
    }
