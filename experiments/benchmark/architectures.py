"""Training and trials of models with shared kernels, as `nv.prove` runs them."""

import contextlib
import time
from typing import Any, NamedTuple

import flax.linen as nn
import jax

import nonvacuous as nv
from experiments.benchmark import floors
from experiments.benchmark.clock import Stopwatch, timed_steps
from experiments.benchmark.floors import Work
from experiments.zoo.models import Convolutional, Recurrent, Transformer
from nonvacuous.progress import Update

MODELS = {"convolutions": Convolutional(), "attention": Transformer(), "recurrence": Recurrent()}
# The batch and the basis that `prove` chooses for these models.
BATCH_SIZE = 64
BASIS = nv.Eigenbasis(128, "kernels")
STEPS = 100
# On all of MNIST, its trials take two passes.
PASSES = 2
TRIAL_ROWS = 3000


class Row(NamedTuple):
    """A job that does this `work` so many times."""

    stopwatch: Stopwatch
    work: Work
    repeats: int


class _EpochEndedError(Exception):
    """Stops `prove`."""


class _FirstEpoch:
    """Times the first epoch of `prove`, and keeps the posterior that it ends with."""

    posterior: nv.Posterior

    def __init__(self, model: nn.Module, data: Any) -> None:
        self.model = model
        self.data = data
        self._began = 0.0
        self._seconds = 0.0

    def __call__(self) -> float:
        with contextlib.suppress(_EpochEndedError):
            nv.prove(self.model, self.data, key=jax.random.key(0), progress=self._note)
        return self._seconds

    def _note(self, update: Update) -> None:
        if not update.done:
            self._began = time.perf_counter()
            return
        self._seconds = time.perf_counter() - self._began
        if update.done != STEPS or update.posterior is None:
            raise RuntimeError(f"prove no longer takes batches of {BATCH_SIZE}, which the floor counts.")
        self.posterior = update.posterior()
        raise _EpochEndedError


def rows() -> dict[str, Row]:
    """The jobs, by their names in the table. A first epoch shows which prior `prove` chooses."""
    data = nv.dataset("mnist")[0].take(slice(STEPS * BATCH_SIZE))
    found = {}
    for name, model in MODELS.items():
        epoch = _FirstEpoch(model, data)
        found[f"With {name}: a step of {BATCH_SIZE} examples"] = _training(epoch)
        found[f"With {name}: {PASSES * TRIAL_ROWS:,} trials"] = _trials(model, epoch.posterior, data)
    return found


def _training(epoch: _FirstEpoch) -> Row:
    # The count needs the prior, and so one run. That run compiled, so the stopwatch gives its time first.
    first_run = [epoch()]
    prior = epoch.posterior.prior
    objective = nv.objective(epoch.model, prior, epoch.data, basis=BASIS)
    params, state = objective.init()
    batch = epoch.data.take(slice(BATCH_SIZE))
    gradient = jax.grad(lambda params: objective(params, state, batch, jax.random.key(0))[0])
    # Adam reads the gradient, and reads and writes the parameters and two moments.
    traffic = floors.size_of((batch, prior.mean, state.bases)) + 7 * floors.size_of(params)
    work = floors.counted(gradient, params)._replace(bytes=traffic)
    return Row(lambda: first_run.pop() if first_run else epoch(), work, STEPS)


def _trials(model: nn.Module, posterior: nv.Posterior, data: Any) -> Row:
    """From the first report of `certify` to its last, which leaves out its checks."""
    key = jax.random.key(0)
    data = data.take(slice(TRIAL_ROWS))
    trials = PASSES * TRIAL_ROWS
    stopwatch = timed_steps(nv.certify, model, posterior.prior, posterior, data, key=key, trials=trials)
    # A prediction draws what a trial draws.
    one_pass = floors.counted(lambda x: nv.predict(model, posterior, x, key=key), data.x)
    work = Work(PASSES * one_pass.flops, PASSES * one_pass.normals, floors.size_of((data.x, posterior)))
    return Row(stopwatch, work, 1)
