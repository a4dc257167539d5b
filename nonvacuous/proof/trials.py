"""Scoring a network on the bound's rows: a stochastic one by Monte Carlo, and an ordinary one in one pass.

Monte Carlo makes whole passes over the rows, with fresh weights for each row of each pass. Their number
is fixed before any draw. The rows go through in chunks, so memory does not grow with the trials.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.chunks import chunk_shape, divided_up, even_share, rows_at_once
from nonvacuous.core.devices import Devices
from nonvacuous.core.errors import check_count
from nonvacuous.core.identity import Identity, Keyed
from nonvacuous.core.trees import Params
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.features import Batch
from nonvacuous.progress import Progress, Update, check_progress, silent
from nonvacuous.proof.counts import Count, Sample, Sums
from nonvacuous.proof.network import Network
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.sampler import Sampler
from nonvacuous.risks.reference import labels_of
from nonvacuous.risks.risk import Risk, Targets, float32_above
from nonvacuous.risks.zero_one import ERROR, mistakes

# When one class's error is certified, the other classes' errors are only displayed. They share these trials.
_UNCERTIFIED_TRIALS = 20_000
_PROGRESS_STAGE = "Monte Carlo"


class Scores(NamedTuple):
    """A chunk's losses, its mistakes, and how often the loss reached its maximum.

    Each array has one column for each example. The host sums the columns.
    """

    losses: jax.Array
    mistakes: jax.Array
    capped: jax.Array


Scorer = Callable[[jax.Array, jax.Array, jax.Array], Scores]
"""(logits for several passes, targets, which passes are real and not padding) → their scores."""


def count_errors(
    sampler: Sampler,
    posterior: Posterior,
    sample: Sample,
    key: jax.Array,
    trials: int,
    devices: Devices,
    progress: Progress = silent,
) -> Count:
    """Measure a stochastic network by whole passes, which make at least `trials` Monte Carlo trials."""
    check_count("trials", trials)
    check_progress(progress)
    outputs = sampler.network.outputs
    passes = _planned_passes(sample, int(trials), outputs)
    calls = _calls(sampler, sampler.arranged(posterior), sample, passes, key, devices)

    sums = np.zeros((len(Scores._fields) + len(sample.inequality.functions), len(sample.rows)))
    total = int(passes.sum())
    done = 0
    total_loss = 0.0
    progress(Update(_PROGRESS_STAGE, done, total, {}))
    for call in _prefetched(calls):
        added = _on_host(call.scores, sample, call.passes, len(call.positions))
        sums[:, call.positions] += added
        done += call.passes * len(call.positions)
        total_loss += float(added[0].sum())
        progress(Update(_PROGRESS_STAGE, done, total, {"error": total_loss / done}))
    losses, wrong, capped, *values = sums
    return sample.added_up(Sums(losses, wrong, capped, passes, values), outputs)


def _planned_passes(sample: Sample, trials: int, outputs: int) -> NDArray[np.int64]:
    """How often each row is scored. It follows from the labels and groups, before any draw."""
    if sample.risk.by_class:
        sizes = np.maximum(sample.class_sizes(outputs), 1)
        needed = np.ceil(trials / (sizes * len(sizes)))
        # Classes with equal passes share their compiled code, so those are rounded up to a power of two.
        by_class = 2 ** np.ceil(np.log2(needed)).astype(np.int64)
        return np.asarray(by_class[np.maximum(sample.targets, 0)])
    passes = divided_up(trials, sample.n)
    is_counted = sample.risk.counted(sample.targets)
    other_rows = max(1, int(np.sum(~is_counted)))
    other_passes = min(passes, divided_up(_UNCERTIFIED_TRIALS, other_rows))
    return np.where(is_counted, passes, other_passes)


class _Call(NamedTuple):
    """What one compiled call scored: a number of `passes` over the rows `sample.rows[positions]`."""

    positions: Rows
    passes: int
    scores: Scores


def _calls(
    sampler: Sampler,
    posterior: Posterior,
    sample: Sample,
    planned: NDArray[np.int64],
    key: jax.Array,
    devices: Devices,
) -> Iterator[_Call]:
    """Score each row as often as was planned.

    Each call's key has its stage, its call number and its chunk number folded in, so no two share noise.
    """
    score = scorer(sample, sampler.network.outputs)
    posterior = devices.replicate(posterior)
    # The rows that get equally many passes are a stage. Most risks have just one.
    for stage, passes in enumerate(np.unique(planned).tolist()):
        positions = np.flatnonzero(planned == passes)
        # Stages count down from 2³², and calls up from 0, so a stage's key is never a call's.
        stage_key = jax.random.fold_in(key, np.uint32(2**32 - stage)) if stage else key
        stage_key = devices.replicate(stage_key)
        rows_per_device = divided_up(len(positions), devices.count)
        passes_at_once, max_rows = chunk_shape(sampler, posterior, passes, devices.platform, rows_per_device)
        size = devices.count * even_share(rows_per_device, max_rows)

        for chunk_number, chunk in enumerate(chunks(sample.for_the_loss, sample.rows[positions], size)):
            x, y = devices.shard((chunk.x, chunk.y))
            chunk_positions = positions[chunk_number * size :][: chunk.real]
            for call_number, first_pass in enumerate(range(0, passes, passes_at_once)):
                # The last call is padded with passes that do not count, so that all calls have one shape.
                is_real = np.arange(first_pass, first_pass + passes_at_once) < passes
                call_id = (call_number, chunk_number)
                scores = chunk_scores(sampler, score, devices, posterior, x, y, is_real, stage_key, call_id)
                yield _Call(chunk_positions, int(is_real.sum()), scores)


def _prefetched(calls: Iterator[_Call]) -> Iterator[_Call]:
    """Yield each call once the next has started, which keeps the device busy while the host adds up."""
    for call, _ in itertools.pairwise(itertools.chain(calls, [None])):
        assert call is not None
        yield call


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def chunk_scores(
    sampler: Sampler,
    score: Scorer,
    devices: Devices,
    posterior: Posterior,
    x: Batch,
    y: jax.Array,
    is_real: jax.Array,
    key: jax.Array,
    call_id: tuple[int, int],
) -> Scores:
    """Make one pass for each entry of `is_real`, and score the real ones. Each `call_id` has fresh noise."""
    for number in call_id:
        key = jax.random.fold_in(key, number)
    logits = sampler.independent(posterior, x, key, len(is_real))
    return devices.whole(score(logits, y, is_real))


def plain_count(network: Network, params: Params, sample: Sample, progress: Progress = silent) -> Count:
    """Measure one ordinary network, in one pass."""
    leaves = jax.device_put(jax.tree.leaves(params))
    score = scorer(sample, network.outputs)
    size = even_share(len(sample.rows), rows_at_once(network, jax.default_backend()))
    by_chunk = []
    for number, chunk in enumerate(chunks(sample.for_the_loss, sample.rows, size)):
        by_chunk.append(
            _on_host(_plain_scores(network, score, leaves, chunk.x, chunk.y), sample, 1, chunk.real)
        )
        progress(Update("Scoring", number * size + chunk.real, len(sample.rows), {}))
    losses, wrong, capped, *values = np.hstack(by_chunk)
    passes = np.ones(len(sample.rows), np.int64)
    return sample.added_up(Sums(losses, wrong, capped, passes, values), network.outputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _plain_scores(
    network: Network, score: Scorer, leaves: Sequence[jax.Array], x: Batch, y: jax.Array
) -> Scores:
    logits = jax.vmap(network.logits, (None, 0))(leaves, x)
    return score(logits[None], y, jnp.ones(1, bool))


def scorer(sample: Sample, outputs: int) -> Scorer:
    """The sample's scoring function. Two share compiled code only if they certainly compute the same."""
    risk = ERROR if sample.risk.zero_one else sample.risk
    only_counts = risk.zero_one and not sample.inequality.functions
    if not risk.own:
        return Keyed(functools.partial(_scores, risk, only_counts, False), (risk, only_counts))
    # A user's function may read something that has changed since it was last compiled.
    identity = Identity.at(risk.clipped, np.zeros((1, outputs), np.float32), sample.for_the_loss.y[:1])
    # Under `vmap`, a callback in it may be handed all the rows at once.
    return Keyed(
        functools.partial(_scores, risk, False, identity.opaque), (identity.cache_key(), risk.classifies)
    )


def _scores(
    risk: Risk, only_counts: bool, row_by_row: bool, logits: jax.Array, targets: jax.Array, is_real: jax.Array
) -> Scores:
    """Score logits of shape (passes, examples, outputs).

    Counts are summed over the passes here, as integers. Other losses are left for the host to sum in float64.
    """

    def how_often(events: jax.Array) -> jax.Array:
        return jnp.sum(events & is_real[:, None], axis=0, dtype=jnp.int32, keepdims=True)

    def of_row(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        outputs, target = row
        return risk.clipped(outputs[None], target[None])[0]

    never = jnp.zeros((1, len(targets)), jnp.int32)
    wrong = how_often(mistakes(logits, labels_of(targets))) if risk.classifies else never
    if only_counts:
        return Scores(wrong, wrong, never)
    if row_by_row:
        losses = jax.lax.map(lambda of_pass: jax.lax.map(of_row, (of_pass, targets)), logits)
    else:
        losses = jax.vmap(risk.clipped, (0, None))(logits, targets)
    at_cap = how_often(losses == float32_above(risk.maximum))
    return Scores(jnp.where(is_real[:, None], losses, 0), wrong, at_cap)


def _on_host(scores: Scores, sample: Sample, passes: int, rows: int) -> NDArray[np.float64]:
    """Each real row's sums over the real passes, in float64: its three scores, and then any functions'."""
    terms = [np.asarray(each, np.float64)[:passes, :rows] for each in scores]
    if sample.inequality.functions:
        terms.extend(sample.inequality.values(sample.risk.rescaled(terms[0]).clip(0, 1)))
    return np.array([each.sum(axis=0) for each in terms])


class Chunk(NamedTuple):
    """Examples, padded to one shape. Only the first `real` rows count."""

    x: Batch
    y: Targets
    real: int


def chunks(examples: Examples, rows: Rows, size: int) -> Iterator[Chunk]:
    """Cut the rows into chunks of one size, so that one compiled program serves all."""
    for start in range(0, len(rows), size):
        real = rows[start : start + size]
        if len(real) == size and real[-1] - real[0] == size - 1:
            # A slice spares the copy.
            x, y = examples.take(slice(real[0], real[-1] + 1))
        else:
            x, y = examples.take(np.pad(real, (0, size - len(real)), mode="edge"))
        yield Chunk(x, y, len(real))
