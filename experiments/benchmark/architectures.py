"""Training and trials of models with shared kernels, set up as `nv.prove` sets them up."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np

import nonvacuous as nv
from experiments.benchmark import floors
from experiments.benchmark.clock import Stopwatch, timed, timed_steps
from experiments.benchmark.floors import Work
from experiments.zoo.models import Convolutional, Recurrent, Transformer
from nonvacuous.core.devices import Devices
from nonvacuous.datasets.mnist import read_part
from nonvacuous.inputs.examples import Examples
from nonvacuous.proof.counts import Sample
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.sampler import Sampler
from nonvacuous.proof.trials import count_errors
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.training.batches import Batches
from nonvacuous.training.fit import quick_adam
from nonvacuous.training.forward import convolutions_by_patches
from nonvacuous.training.job import Job, TrainingSet
from nonvacuous.training.loop import minimise
from nonvacuous.training.objective import Objective
from nonvacuous.training.starts import quiet_start
from nonvacuous.training.structure import structured

MODELS = {"convolutions": Convolutional(), "attention": Transformer(), "recurrence": Recurrent()}
BATCH_SIZE = 64
STEPS = 100
# On all of MNIST, the trials take two passes.
PASSES = 2
TRIAL_ROWS = 3000

_BASIS = nv.Eigenbasis(128, "kernels")


class Row(NamedTuple):
    """A job that does this `work` so many times."""

    stopwatch: Stopwatch
    work: Work
    repeats: int


def rows() -> dict[str, Row]:
    """The jobs, by their names in the table."""
    images, digits = read_part("mnist", "train", None)
    data = Examples(np.divide(images, 255, dtype=np.float32), digits.astype(np.int32))
    epoch = data.take(slice(STEPS * BATCH_SIZE))
    found = {}
    for name, model in MODELS.items():
        objective = nv.objective(model, _chosen_prior(model, data), epoch, basis=_BASIS)
        found[f"With {name}: a step of {BATCH_SIZE} examples"] = _training(objective, epoch)
        found[f"With {name}: {PASSES * TRIAL_ROWS:,} trials"] = _trials(model, objective, epoch)
    return found


def _chosen_prior(model: nn.Module, data: Examples) -> nv.Prior:
    prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=data.x.shape[1:])
    network, examples = trace_on(model, prior.mean, data)
    return structured(prior, network, examples, len(data.y), classifies=True)


def _training(objective: Objective, data: Examples) -> Row:
    """The loop of `fit`. Measuring the bases again is left out, since a run of any length does that twice."""
    key = jax.random.key(0)
    network = objective.forward.sampler.network
    params, state = objective.init(quiet_start(objective.prior))
    job = Job(
        stage="PAC-Bayes training",
        function=objective,
        params=params,
        state=state,
        optimizer=quick_adam(STEPS),
        data=TrainingSet(network, data, network, data),
        batches=Batches.plan(len(data.y), BATCH_SIZE, steps=STEPS),
        key=key,
        devices=Devices.of(None),
        prior=objective.prior,
        settings={},
        by_patches=bool(convolutions_by_patches(network, objective.prior)),
    )
    batch = data.take(slice(BATCH_SIZE))
    gradient = jax.grad(lambda params: objective(params, state, batch, key)[0])
    # Adam reads the gradient, and reads and writes the parameters and two moments.
    traffic = floors.size_of((batch, objective.prior.mean, state.bases)) + 7 * floors.size_of(params)
    work = floors.counted(gradient, params)._replace(bytes=traffic)
    return Row(timed_steps(minimise, job, folder=None), work, STEPS)


def _trials(model: nn.Module, objective: Objective, data: Examples) -> Row:
    """The trials of `certify`, without its checks. Their time does not depend on the posterior's values."""
    key = jax.random.key(0)
    prior = objective.prior
    network, examples = trace_on(model, prior.mean, data.take(slice(TRIAL_ROWS)), exact=True)
    sampler = Sampler.of("auto", network, prior)
    posterior = sampler.arranged(objective.posterior(*objective.init()))
    sample = Sample(examples, np.arange(TRIAL_ROWS), ERROR)
    stopwatch = timed(count_errors, sampler, posterior, sample, key, PASSES * TRIAL_ROWS, Devices.of(None))
    logits = functools.partial(sampler.independent, posterior, key=key, passes=PASSES)
    work = floors.counted(logits, examples.x)._replace(bytes=floors.size_of((examples.x, posterior)))
    return Row(stopwatch, work, 1)
