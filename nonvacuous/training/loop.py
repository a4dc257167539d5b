"""The one training loop: it feeds whole epochs to compiled code, and keeps the history and the checkpoint."""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.devices import to_host, with_keys_of
from nonvacuous.core.errors import DivergenceError, InputError
from nonvacuous.core.files import Folder
from nonvacuous.core.programs import activations, convolves
from nonvacuous.inputs.examples import Rows
from nonvacuous.inputs.features import is_in_memory, row_bytes
from nonvacuous.progress import Progress, Update, check_progress
from nonvacuous.proof.posterior import Posterior
from nonvacuous.training.batches import Epoch, shuffle_seed
from nonvacuous.training.checkpoint import Checkpoint, History, Signature, Snapshot
from nonvacuous.training.job import Job, Refresh
from nonvacuous.training.step import Carry, Step, run_steps

# Features larger than this, and all but dense arrays in memory, go to the devices a piece at a time.
_MAX_RESIDENT_BYTES = 1 << 30
_PIECE_BYTES = 1 << 25
# A call of compiled code costs as much as several steps of a small network, so short epochs share one.
_MAX_SHORT_EPOCH = 16
_MAX_SMALL_NETWORK = 100_000
_STEPS_AT_ONCE = 128
# A call computes at most about so many activations, so that progress and checkpoints need not wait for hours.
_MAX_ACTIVATIONS_AT_ONCE = 1 << 32


class Trained(NamedTuple):
    """Where a job ended, and the `step` that it traced."""

    params: Any
    state: Any
    history: History
    step: Step


def minimise(job: Job, progress: Progress, folder: Folder | None, step: Step | None = None) -> Trained:
    """Run a job to its end.

    Args:
        job: What to minimise, and how.
        progress: Called at the start, and for each epoch.
        folder: Where to keep a checkpoint, and to resume from.
        step: That of an earlier job which differs only in the values of its arrays. It spares the tracing.
    """
    check_progress(progress)
    resident = _whole_batch(job, job.state)
    step = step or _traced_step(job, resident)
    totals = tuple(np.zeros(len(step.scalars), np.float32))
    fresh = Carry(job.params, job.state, step.init.run(job.params), totals)

    with _checkpoint(job, step, folder) as checkpoint:
        carry, done, history = _resume(job, fresh, checkpoint)
        progress(Update(job.stage, done, job.batches.steps, {}))
        if 0 < done < job.batches.steps or job.devices.spans_hosts:
            # The state may now hold bases that another device computed.
            resident = _whole_batch(job, to_host(carry.state))
        runner = _Runner(job, step, resident)
        # The devices now hold a copy, and this one may take a gigabyte.
        del resident
        while done < job.batches.steps:
            carry, reports = runner.advance(carry, done)
            done = reports[-1].step
            if job.refresh and done in job.refresh.steps:
                carry = _refreshed(job, job.refresh, carry)
            history.extend(report.entry() for report in reports if report.ends_its_epoch)
            if checkpoint and (checkpoint.due() or done == job.batches.steps):
                checkpoint.write(Snapshot(jax.tree.leaves(to_host(carry)), done, history))
            for report in reports:
                update = Update(job.stage, report.step, job.batches.steps, report.means)
                if job.posterior and report.step == done:
                    update.posterior = functools.partial(_current_posterior, job.posterior, carry)
                progress(update)

    # The results are ordinary arrays, which are tied to no devices.
    params, state = jax.device_put(to_host((carry.params, carry.state)))
    return Trained(params, state, history, step)


def _refreshed(job: Job, refresh: Refresh, carry: Carry) -> Carry:
    """Replace the parameters and the state. All hosts take the leader's, so they agree to the last bit."""
    arrays, structure = jax.tree.flatten(to_host(refresh.function(*to_host((carry.params, carry.state)))))
    arrays, _ = job.devices.from_leader(arrays, "")
    params, state = job.devices.replicate(jax.tree.unflatten(structure, arrays))
    return carry._replace(params=params, state=state)


def _current_posterior(posterior_of: Callable[[Any, Any], Posterior], carry: Carry) -> Posterior:
    return posterior_of(*jax.device_put(to_host((carry.params, carry.state))))


def _whole_batch(job: Job, state: Any) -> tuple[Any, ...] | None:
    """All the rows as one batch, for the devices to keep; or None, if they must be read piece by piece."""
    examples = job.data.examples
    if not is_in_memory(examples.x) or row_bytes(examples.x) * len(examples.y) > _MAX_RESIDENT_BYTES:
        return None
    features, *rest = job.data.take(slice(None))
    projections = job.project(state) if job.project else None
    return (features if projections is None else projections, *rest)


def _traced_step(job: Job, resident: tuple[Any, ...] | None) -> Step:
    first = slice(job.batches.size)
    batch = job.data.take(first) if resident is None else jax.tree.map(lambda each: each[first], resident)
    return Step.of(job.function, job.optimizer, job.params, job.state, batch, job.key)


@contextlib.contextmanager
def _checkpoint(job: Job, step: Step, folder: Folder | None) -> Iterator[Checkpoint | None]:
    """Hold the job's checkpoint, if this host keeps one. Hosts that were given different jobs are refused."""
    if folder is None and not job.devices.spans_hosts:
        yield None
        return
    signature = Signature.of(job, step)
    job.devices.check_same_on_all_hosts({**signature.settings, **signature.code})
    if folder is None or not job.devices.leads:
        yield None
        return
    checkpoint = Checkpoint(folder, job.stage, signature)
    with checkpoint.held():
        yield checkpoint


def _resume(job: Job, fresh: Carry, checkpoint: Checkpoint | None) -> tuple[Carry, int, History]:
    """Find the carry, the step and the history to start from.

    All hosts follow the leader, so even their bases agree to the last bit.
    """
    arrays, structure = jax.tree.flatten(to_host(fresh))
    stored = checkpoint.read(arrays) if checkpoint else None
    start = stored or Snapshot(arrays, 0, [])
    arrays, text = job.devices.from_leader(start.arrays, json.dumps([start.step, start.history]))
    done, history = json.loads(text)
    carry = with_keys_of(fresh, jax.tree.unflatten(structure, arrays))
    return job.devices.replicate(carry), done, history


class _Report(NamedTuple):
    """The means of an epoch up to a step: its last, or the last of a call of compiled code."""

    epoch: Epoch
    step: int
    means: dict[str, float]

    @property
    def ends_its_epoch(self) -> bool:
        return self.step == self.epoch.end

    def entry(self) -> dict[str, float]:
        """The epoch's line in the history."""
        return {"epoch": self.epoch.number, "step": self.step, **self.means}


class _Runner:
    """Cuts a job into calls of compiled code, which all have one shape."""

    def __init__(self, job: Job, step: Step, resident: tuple[Any, ...] | None) -> None:
        self._job = job
        self._step = step
        self._seed = shuffle_seed(job.key)
        self._function = job.devices.replicate(jax.tree.leaves(job.function))
        self._key = job.devices.replicate(job.key)
        self._resident = job.devices.replicate(resident)
        # Inside a compiled loop, XLA's CPU kernels for a convolution's gradient are many times slower.
        program = job.data.network.program
        self._one_step_a_call = convolves(program) and not job.by_patches and job.devices.platform == "cpu"
        affordable = _MAX_ACTIVATIONS_AT_ONCE // (max(1, activations(program)) * job.batches.size)
        self._length = min(self._steps_at_once(), max(1, affordable))

    def _steps_at_once(self) -> int:
        job = self._job
        epoch = job.batches.longest_epoch
        if self._resident is None:
            batch_bytes = row_bytes(job.data.examples.x) * job.batches.size
            return min(max(1, _PIECE_BYTES // batch_bytes), epoch)
        weights = sum(leaf.size for leaf in jax.tree.leaves(job.prior.mean))
        is_small = epoch <= _MAX_SHORT_EPOCH and weights <= _MAX_SMALL_NETWORK
        return _STEPS_AT_ONCE if is_small and not self._one_step_a_call else epoch

    def advance(self, carry: Carry, done: int) -> tuple[Carry, list[_Report]]:
        """Train from step `done` toward the end of an epoch, and report on each epoch on the way."""
        batches = self._job.batches
        # The first epochs come one by one, so that a bad start is seen, and a first checkpoint made, at once.
        ahead = min(done // 4, max(0, self._length - batches.longest_epoch))
        pauses = [step for step in self._job.refresh.steps if step > done] if self._job.refresh else []
        count = min(done + self._length, batches.epoch_of(done + ahead).end, *pauses) - done
        carry, log, finite = self._run(carry, done, count)
        reports = list(self._reports(done, log))
        for report in reports:
            if not all(map(math.isfinite, report.means.values())):
                _explain_divergence(self._job, report.epoch)
        if not finite:
            _explain_divergence(self._job, reports[-1].epoch)
        return carry, reports

    def _run(self, carry: Carry, done: int, count: int) -> tuple[Carry, NDArray[np.float32], bool]:
        """Take `count` steps, and return as `run_steps` does. It may stop early if training diverges."""
        job = self._job
        examples, rows = self._batches(done, count)
        opens = job.batches.opens_an_epoch(done, self._length)
        calls = [slice(at, at + 1) for at in range(count)] if self._one_step_a_call else [slice(None)]
        logs = []
        for call in calls:
            carry, log, finite = run_steps(
                self._step,
                job.devices,
                self._function,
                carry,
                examples,
                rows[call],
                opens[call],
                count,
                self._key,
            )
            logs.append(np.asarray(log))
            if not finite:
                break
        return carry, np.concatenate(logs)[:count], bool(finite)

    def _batches(self, done: int, count: int) -> tuple[tuple[Any, ...], NDArray[np.int32]]:
        """Examples on the devices, and each step's rows among them, padded to the length of a call."""
        job = self._job
        rows = np.resize(job.batches.rows(self._seed, done, count), (self._length, job.batches.size))
        if job.data.rows is not None:
            rows = job.data.rows[rows].astype(np.int32)
        if self._resident is not None:
            return self._resident, rows
        piece = job.devices.replicate(job.data.take(rows.ravel()))
        return piece, np.arange(rows.size, dtype=np.int32).reshape(rows.shape)

    def _reports(self, done: int, log: NDArray[np.float32]) -> Iterator[_Report]:
        """Turn the running totals of the steps from `done` on into each epoch's means."""
        names = self._step.scalars
        totals = log.tolist()
        reached = done
        while reached < done + len(log):
            epoch = self._job.batches.epoch_of(reached)
            reached = min(epoch.end, done + len(log))
            means = [total / (reached - epoch.first) for total in totals[reached - done - 1]]
            yield _Report(epoch, reached, dict(zip(names, means, strict=True)))


class _BadExampleError(InputError, DivergenceError):
    """Training's numbers were not finite, and one example is the cause."""


def _explain_divergence(job: Job, epoch: Epoch) -> NoReturn:
    """Blame the examples if some are not finite before any update, and else the learning rate."""
    culprit = _bad_rows(job)
    if culprit is not None:
        raise _BadExampleError(
            f"{job.stage} cannot start. {culprit} outputs, a loss or a gradient that is not finite, before "
            "any update. Look for a token past the vocabulary, a huge value, or the logarithm or root of 0."
        )
    raise DivergenceError(
        f"{job.stage} diverged in epoch {epoch.number}: its numbers are no longer finite. "
        "Try a lower learning rate."
    )


def _bad_rows(job: Job) -> str | None:
    """Name the first rows whose loss or gradient is not finite at the start, as a subject with its verb."""
    size = job.batches.size
    gradient = _traced_step(job, None).gradient

    def is_finite(rows: Rows) -> bool:
        batch = job.data.take(np.resize(rows, size))
        (value, _), grads = gradient.run(job.function, job.params, job.state, batch, job.key)
        return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((value, grads)))

    every = np.arange(job.batches.n) if job.data.rows is None else job.data.rows
    for batch in np.split(every, range(size, len(every), size)):
        if is_finite(batch):
            continue
        bad = [row for row in batch if not is_finite(np.array([row]))]
        if len(bad) == len(batch):
            return f"The rows from {batch[0]} to {batch[-1]} all give"
        return f"Row {bad[0]} gives" if bad else None
    return None
