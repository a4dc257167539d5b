"""The one training loop: it feeds whole epochs to compiled code, and keeps the history and the checkpoint."""

import contextlib
import functools
import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from nonvacuous.core.devices import Devices, to_host, with_keys_of
from nonvacuous.core.errors import DivergenceError, InputError, check_count
from nonvacuous.core.files import Folder
from nonvacuous.core.hashing import checksum, fingerprint, sketch
from nonvacuous.core.identity import Identity, Keyed, run_compiled
from nonvacuous.core.randomness import stream, typed_key
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.features import is_in_memory, row_bytes
from nonvacuous.progress import Progress, Update, check_progress
from nonvacuous.proof.network import Network
from nonvacuous.proof.prior import Prior
from nonvacuous.training.checkpoint import Checkpoint, Signature, Stored, check_repeated
from nonvacuous.training.optimisers import check_step, checked_optimiser, update

History = list[dict[str, float]]
"""For each epoch: its number, the steps done by its end, and the means of the estimates during it."""

# Features larger than this, and all but dense arrays in memory, go to the devices a piece at a time.
_MAX_RESIDENT_BYTES = 1 << 30
_PIECE_BYTES = 1 << 25
# A call of compiled code costs as much as several steps of a small network, so short epochs share one.
_SHORT_EPOCH, _FEW_WEIGHTS, _STEPS_AT_ONCE = 16, 100_000, 128
_LOSS, _OPTIMISER = "model or loss", "optimiser"


@dataclass(frozen=True)
class Batches:
    """Equal batches cut from one shuffle after another.

    A batch may span two shuffles, so every example weighs the same whether or not the size divides n.
    """

    n: int
    size: int
    steps: int

    @classmethod
    def plan(cls, n: int, size: int, epochs: int | None, steps: int | None) -> "Batches":
        """Batches of `size` from n examples. Exactly one of `epochs` and `steps` says how many."""
        check_count("batch_size", size)
        size = min(int(size), n)
        if epochs is not None and steps is None:
            check_count("epochs", epochs, minimum=0)
            return cls(n, size, -(-int(epochs) * n // size))
        if steps is not None and epochs is None:
            check_count("steps", steps, minimum=0, maximum=2**31 - 1)
            return cls(n, size, int(steps))
        raise InputError("Give either epochs or steps, not both.")

    @property
    def longest_epoch(self) -> int:
        return -(-self.n // self.size)

    def epoch_of(self, step: int) -> tuple[int, int, int]:
        """The epoch in which a step starts, counted from 0, its first step, and the first step after it."""
        epoch = step * self.size // self.n
        return epoch, -(-epoch * self.n // self.size), min(self.steps, -(-(epoch + 1) * self.n // self.size))

    def opens_an_epoch(self, step: int, count: int) -> NDArray[np.bool_]:
        """Which of `count` steps from `step` on are the first of their epoch."""
        return np.arange(step, step + count, dtype=np.int64) * self.size % self.n < self.size

    def rows(self, key: jax.Array, step: int, count: int) -> NDArray[np.int32]:
        """The row numbers of `count` batches from `step` on."""
        epoch, offset = divmod(step * self.size, self.n)
        stop, seed = offset + count * self.size, tuple(np.asarray(_seed(key)).tolist())
        parts = [
            _shuffle(seed, epoch + ahead, self.n)[max(0, offset - start) : stop - start]
            for ahead, start in enumerate(range(0, stop, self.n))
        ]
        return np.concatenate(parts).reshape(count, self.size)


@jax.jit
def _seed(key: jax.Array) -> jax.Array:
    return jax.random.key_data(stream(key, "shuffle"))


@functools.lru_cache(maxsize=3)
def _shuffle(seed: tuple[int, ...], epoch: int, n: int) -> NDArray[np.int32]:
    # JAX shuffles by sorting, which on a CPU takes longer than a small network's epoch.
    return np.random.default_rng([*seed, epoch]).permutation(n).astype(np.int32)


class Carry(NamedTuple):
    """What one step hands to the next. `totals` sums the steps' info since the epoch began."""

    params: Any
    state: Any
    optimizer_state: Any
    totals: Any


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def run_steps(
    cache_key: Hashable,
    optimizer: optax.GradientTransformation,
    devices: Devices,
    function: Any,
    carry: Carry,
    examples: tuple[Any, ...],
    rows: jax.Array,
    opens: jax.Array,
    count: int,
    key: jax.Array,
) -> tuple[Carry, jax.Array, jax.Array]:
    """Train on the first `count` batches of `rows`, where `opens` marks those that begin an epoch.

    The count is not static, so a short epoch compiles nothing anew. `cache_key` stands for what `function`
    and its gradient compute: JAX would tell a user's loss by its address, and miss a change in what it reads.

    Returns:
        The last carry, the totals after each step, and whether the parameters are still finite.
    """

    def step(index: jax.Array | int, reached: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        carry, log = reached
        batch = tuple(jax.tree.map(lambda array: devices.split(array[devices.split(rows[index])]), examples))

        def evaluate(params: Any) -> Any:
            return function(params, carry.state, batch, key)

        (value, (state, info)), grads = jax.value_and_grad(evaluate, has_aux=True)(carry.params)
        before = (carry.params, carry.optimizer_state)
        params, optimizer_state = update(optimizer, *before, value, grads, lambda params: evaluate(params)[0])
        totals = jnp.where(opens[index], 0, jnp.stack(carry.totals)) + jnp.stack(info).astype(jnp.float32)
        return Carry(params, state, optimizer_state, type(carry.totals)(*totals)), log.at[index].set(totals)

    start = carry, jnp.zeros((len(rows), len(carry.totals)), jnp.float32)
    carry, log = devices.whole(step(0, start) if len(rows) == 1 else jax.lax.fori_loop(0, count, step, start))
    return carry, log, jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(carry.params)]).all()


class Job(NamedTuple):
    """What to minimise, and how.

    Attributes:
        stage: Its name in messages, and its checkpoint's.
        function: (params, state, batch, key) → (value, (state, info)). It is a pytree, so an equal job
            compiles nothing anew.
        info: The named tuple of scalars that it reports.
        prior: The prior that training starts from, or is measured from.
        settings: Whatever else the result depends on, by name.
        rows: The only rows to train on, if not all.
        convolves: Whether the model has a convolution.
        given: The user's own model and examples, if `function` and `examples` take precomputed features.
        weights: Each row's weight in the loss, if they differ. It is a batch's third part.
        stand_in: Given the state, what `function` may take in place of all the features; or None.
        untraced: Numbers that define the loss, but that its trace takes as arguments and so does not show.
    """

    stage: str
    function: Any
    info: Any
    optimizer: optax.GradientTransformation
    examples: Examples
    batches: Batches
    key: jax.Array
    devices: Devices
    prior: Prior
    settings: Mapping[str, object]
    rows: Rows | None = None
    convolves: bool = False
    given: tuple[Network, Examples] | None = None
    weights: NDArray[np.float32] | None = None
    stand_in: Callable[[Any], Any] = lambda state: None
    untraced: Mapping[str, float] = {}

    def take(self, rows: slice | NDArray[np.integer]) -> tuple[Any, ...]:
        """Read a batch."""
        return (*self.examples.take(rows), *([] if self.weights is None else [self.weights[rows]]))


class _BadExampleError(InputError, DivergenceError):
    """Training's numbers were not finite, and one example is the cause."""


class _Report(NamedTuple):
    """The means of an epoch up to a step: its last, or the last of a call of compiled code."""

    step: int
    means: dict[str, float]
    finished_epoch: int | None


_Code = Mapping[str, Identity]
_Stepper = Callable[[Carry, int], tuple[Carry, NDArray[np.float32], bool]]


def minimise(
    job: Job, params: Any, state: Any, progress: Progress, folder: Folder | None
) -> tuple[Any, Any, History]:
    """Train, resuming from a checkpoint in the folder. Returns the parameters, the state and the history."""
    check_progress(progress)
    job, devices = (
        job._replace(key=typed_key(job.key), optimizer=checked_optimiser(job.optimizer)),
        job.devices,
    )
    check_step(job.optimizer, params)
    fresh = Carry(params, state, run_compiled(job.optimizer.init, params), _zeros(job))
    code, checkpoint = _code(job, fresh), None
    if folder is not None or devices.spans_hosts:
        signature = _signature(job, code)
        devices.check_same_on_all_hosts({**signature.settings, **signature.code})
        if folder is not None and devices.leads:
            checkpoint = Checkpoint(
                Path(folder, f"{job.stage.lower().replace(' ', '-')}.safetensors"), signature
            )
    with checkpoint.held() if checkpoint else contextlib.nullcontext():
        start, reached, history = _resume(job, fresh, code, checkpoint)
        progress(Update(job.stage, reached, job.batches.steps, {}))
        carry = start
        for carry, reports in _calls(job, code, fresh, start, reached):
            history += [{"epoch": epoch, "step": step, **means} for step, means, epoch in reports if epoch]
            reached = reports[-1].step
            if checkpoint and (checkpoint.due() or reached == job.batches.steps):
                checkpoint.write(jax.tree.leaves(to_host(carry)), {"step": reached, "history": history})
            for step, means, _ in reports:
                progress(Update(job.stage, step, job.batches.steps, means))
    # As ordinary arrays, which are tied to no devices.
    params, state = jax.device_put(to_host((carry.params, carry.state)))
    return params, state, history


def _calls(
    job: Job, code: _Code, fresh: Carry, carry: Carry, step: int
) -> Iterator[tuple[Carry, list[_Report]]]:
    """Train from a step to the end, and give what each call of compiled code came to."""
    if step >= job.batches.steps:
        return
    advance = _stepper(job, code, carry.state)
    while step < job.batches.steps:
        carry, log, finite = advance(carry, step)
        began, reached, reports = step, step + len(log), []
        while step < reached:
            epoch, first, end = job.batches.epoch_of(step)
            step = min(end, reached)
            if not np.isfinite(totals := log[step - began - 1]).all() or (step == reached and not finite):
                _blame_the_start(job, fresh)
                raise DivergenceError(
                    f"{job.stage} diverged in epoch {epoch + 1}: its numbers are no longer finite. "
                    "Try a lower learning rate."
                )
            means = job.info(*(float(total) / (step - first) for total in totals))._asdict()
            reports.append(_Report(step, means, epoch + 1 if step == end else None))
        yield carry, reports


def _blame_the_start(job: Job, fresh: Carry) -> None:
    """Name an example whose loss or gradient is not finite before any update, whatever the learning rate."""

    @jax.jit
    def finite_on(function: Any, params: Any, state: Any, batch: Any) -> jax.Array:
        (value, _), grads = jax.value_and_grad(function, has_aux=True)(params, state, batch, job.key)
        return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((value, grads))]).all()

    def finite(rows: Rows) -> bool:
        batch = job.take(np.resize(rows, job.batches.size))
        return bool(finite_on(job.function, fresh.params, fresh.state, batch))

    every = np.arange(len(job.examples.y)) if job.rows is None else job.rows
    batches = np.split(every, range(job.batches.size, len(every), job.batches.size))
    if (bad := next((rows for rows in batches if not finite(rows)), None)) is None:
        return
    alone = [finite(bad[place : place + 1]) for place in range(len(bad))]
    if all(alone):
        return
    cause = (
        f"Row {bad[alone.index(False)]} gives"
        if any(alone)
        else f"The rows from {bad[0]} to {bad[-1]} all give"
    )
    raise _BadExampleError(
        f"{job.stage} cannot start. {cause} outputs, a loss or a gradient that is not finite, before any "
        "update. Look for a token past the vocabulary, a huge value, or the logarithm or root of 0."
    )


def _zeros(job: Job) -> Any:
    return job.info(*np.zeros(len(job.info._fields), np.float32))


def _stepper(job: Job, code: _Code, state: Any) -> _Stepper:
    """A function that trains from a step toward the end of an epoch, and returns as `run_steps` does."""
    devices, batches, examples = job.devices, job.batches, job.examples
    cache_key = code[_LOSS].cache_key()
    rule = Keyed(optax.with_extra_args_support(job.optimizer).update, code[_OPTIMISER].cache_key())
    optimizer = optax.GradientTransformationExtraArgs(None, rule)
    function, key = devices.replicate((job.function, job.key))
    size = row_bytes(examples.x)
    streamed = not is_in_memory(examples.x) or size * len(examples.y) > _MAX_RESIDENT_BYTES
    resident = None
    if not streamed:
        # A resumed state may hold bases from another device, so what stands in must come from it.
        x, *rest = job.take(slice(None))
        resident = devices.replicate((job.stand_in(to_host(state)) or x, *rest))
    piece = max(1, _PIECE_BYTES // (size * batches.size))
    length = min(piece, batches.longest_epoch) if streamed else batches.longest_epoch
    # Inside a compiled loop, XLA's CPU kernels for a convolution's gradient are many times slower.
    singly = job.convolves and devices.platform == "cpu"
    weights = sum(leaf.size for leaf in jax.tree.leaves(job.prior.mean))
    shared = length <= _SHORT_EPOCH and weights <= _FEW_WEIGHTS and not (streamed or singly)
    length = _STEPS_AT_ONCE if shared else length
    train = functools.partial(run_steps, cache_key, optimizer, devices, function)

    def advance(carry: Carry, step: int) -> tuple[Carry, NDArray[np.float32], bool]:
        # The first epochs come one by one, so that a bad start is seen, and a first checkpoint made, at once.
        ahead = min(step // 4, length - batches.longest_epoch) if shared else 0
        count = min(length, batches.epoch_of(step + ahead)[2] - step)
        rows, data = np.resize(batches.rows(job.key, step, count), (length, batches.size)), resident
        rows = rows if job.rows is None else job.rows[rows].astype(np.int32)
        if data is None:
            data = devices.replicate(job.take(rows.ravel()))
            rows = np.arange(rows.size, dtype=np.int32).reshape(rows.shape)
        opens, logs = batches.opens_an_epoch(step, length), []
        for part in [slice(at, at + 1) for at in range(count)] if singly else [slice(None)]:
            carry, log, finite = train(carry, data, rows[part], opens[part], count, key)
            logs.append(np.asarray(log))
            if not finite:
                break
        return carry, np.concatenate(logs)[:count], bool(finite)

    return advance


def _code(job: Job, carry: Carry) -> dict[str, Identity]:
    """Trace the model, the loss and the optimiser. Only their traces show what is inside their closures."""

    def descend(function: Any, carry: Carry, batch: Any, key: jax.Array) -> Any:
        return jax.value_and_grad(function, has_aux=True)(carry.params, carry.state, batch, key)

    def move(carry: Carry, value: jax.Array) -> Any:
        return update(
            job.optimizer, carry.params, carry.optimizer_state, value, carry.params, lambda params: value
        )

    batch = job.take(slice(job.batches.size))
    return {
        **({} if job.given is None else {"model": job.given[0].identity}),
        # The loss's trace shows the shapes of the optimiser's state, so the optimiser is compared first.
        _OPTIMISER: Identity.at(move, carry, np.float32(0)),
        # An optimiser may keep its rate in its state, as `optax.inject_hyperparams` does.
        "optimiser's first state": Identity.at(job.optimizer.init, carry.params),
        _LOSS: Identity.at(descend, job.function, carry, batch, job.key),
        **{name: Identity(repr(value), opaque=False) for name, value in job.untraced.items()},
    }


def _signature(job: Job, code: _Code) -> Signature:
    """Hash what the user gave, and nothing that a device computed, so that a run resumes on another."""
    prior, examples = job.prior, job.examples if job.given is None else job.given[1]
    # The prior is what `Prior.learn` starts from.
    name = "prior" if job.rows is None else "start"
    settings = {
        "data": examples.fingerprint(),
        "rows' weights": job.weights is not None and fingerprint([job.weights]),
        "key": fingerprint([to_host(job.key)]),
        "batch size": job.batches.size,
        "number of steps": job.batches.steps,
        name: prior.fingerprint(),
        "prior's structure": checksum(repr((prior.frozen, prior.layers, prior.dropout))),
        **job.settings,
    }
    drawn = prior.origin in ("module", "function") and prior.split is None
    sketches = {name: sketch(jax.tree.leaves(prior.mean))} if drawn else {}
    features = None if job.given is None else job.examples
    return Signature(settings, code, sketches, job.devices.description, features)


def _resume(job: Job, fresh: Carry, code: _Code, checkpoint: Checkpoint | None) -> tuple[Carry, int, History]:
    """Find where to start. All hosts follow the leader, so even their bases agree to the last bit."""
    devices, (first, structure) = job.devices, jax.tree.flatten(to_host(fresh))

    def placed(arrays: list[Any]) -> Carry:
        return devices.replicate(with_keys_of(fresh, jax.tree.unflatten(structure, arrays)))

    stored = checkpoint.read(first) if checkpoint else None
    # A checkpoint that is in doubt, and has no whole epoch to be known by, is quicker to make again.
    if stored is None or (stored.tolerance is not None and not stored.progress["history"]):
        stored = Stored(first, {"step": 0, "history": []}, None)
    message = [stored.progress, stored.tolerance, checkpoint and str(checkpoint.path)]
    arrays, text = devices.from_leader(stored.arrays, json.dumps(message))
    reached, tolerance, path = json.loads(text)
    if tolerance is not None:
        calls = _calls(job, code, fresh, placed(devices.from_leader(first, "first")[0]), 0)
        repeated = next(each.means for _, reports in calls for each in reports if each.finished_epoch)
        check_repeated(path, reached["history"][0], repeated, tolerance)
    return placed(arrays), reached["step"], reached["history"]
