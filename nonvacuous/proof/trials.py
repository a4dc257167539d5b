"""Running a network over the examples and scoring it, in memory that does not grow with the trials."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.devices import Devices
from nonvacuous.core.errors import check_count
from nonvacuous.core.identity import Identity, Keyed
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data, Examples, Rows
from nonvacuous.inputs.features import Batch
from nonvacuous.inputs.groups import checked_groups
from nonvacuous.inputs.parameters import plain
from nonvacuous.progress import Progress, Update, check_progress, silent
from nonvacuous.proof.counts import Count, Sample, Sums
from nonvacuous.proof.network import Network, trace_on
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.sampler import Sampler
from nonvacuous.risks.risk import Risk, Targets, float32_above
from nonvacuous.risks.zero_one import ERROR, mistakes

# How many numbers one compiled call may hold on each device.
_BUDGET = 1 << 23
_ACCELERATOR_BUDGET = 1 << 27
_MAX_PASSES_AT_ONCE = 32
# A frozen part is slow to run for a few trials, so a model that is mostly one may hold so many times more.
_FROZEN_BUDGETS = 8
# For the rows that are only shown beside the risk.
_TRIALS_ASIDE = 20_000
_STAGE = "Monte Carlo"

Scorer = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, ...]]
"""(logits for some passes, targets, which passes count) → the losses, the mistakes and the capped losses."""


class Chunk(NamedTuple):
    """Examples, padded to one shape. Only the first `real` rows count."""

    x: Batch
    y: Targets
    real: int


def count_errors(
    sampler: Sampler,
    posterior: Posterior,
    sample: Sample,
    key: jax.Array,
    trials: int,
    devices: Devices,
    progress: Progress = silent,
) -> Count:
    """Measure a stochastic network by Monte Carlo: whole passes, with fresh weights for each row of each."""
    check_count("trials", trials)
    check_progress(progress)
    outputs, posterior = sampler.network.outputs, sampler.arranged(posterior)
    planned, score = _passes(sample, int(trials), outputs), scorer(sample, outputs)
    posterior, sums = devices.replicate(posterior), np.zeros((3, len(planned)))

    def calls() -> Iterator[tuple[Rows, int, Any]]:
        for stage, passes in enumerate(np.unique(planned).tolist()):
            places = np.flatnonzero(planned == passes)
            together, most = chunk_shape(sampler, posterior, passes, devices.platform)
            size = devices.count * even_share(-(-len(places) // devices.count), most)
            own = devices.replicate(jax.random.fold_in(key, np.uint32(2**32 - stage)) if stage else key)
            for position, (x, y, real) in enumerate(chunks(sample.examples, sample.rows[places], size)):
                sharded, done = devices.shard((x, y)), places[position * size :][:real]
                for number, first_pass in enumerate(range(0, passes, together)):
                    counted, place = np.arange(first_pass, first_pass + together) < passes, (number, position)
                    scores = chunk_scores(sampler, score, devices, posterior, *sharded, counted, own, place)
                    yield done, real * int(counted.sum()), scores

    lost, reached, total = 0.0, 0, int(planned.sum())
    progress(Update(_STAGE, 0, total, {}))
    # Reading each result one call late keeps the device busy while the host prepares the next chunk.
    for (places, number, scores), _ in itertools.pairwise(itertools.chain(calls(), [(planned, 0, ())])):
        sums[:, places] += (added := _on_host(scores, len(places)))
        lost, reached = lost + float(added[0].sum()), reached + number
        progress(Update(_STAGE, reached, total, {"error": lost / reached}))
    return sample.added_up(Sums(sums[0], sums[1], sums[2], planned), outputs)


def _passes(sample: Sample, trials: int, outputs: int) -> NDArray[np.int64]:
    """How often each row is scored. It follows from the labels and groups, before any draw."""
    if sample.risk.by_class:
        sizes = np.maximum(sample.class_sizes(outputs), 1)
        # Classes with equal passes share their compiled code, so those are rounded up to a power of two.
        each = 2 ** np.ceil(np.log2(-(-trials // (sizes * len(sizes))))).astype(np.int64)
        return np.asarray(each[np.maximum(sample.targets, 0)])
    counted, passes = sample.risk.counted(sample.targets), -(-trials // sample.n)
    return np.where(counted, passes, min(passes, -(-_TRIALS_ASIDE // max(1, int(np.sum(~counted))))))


def chunk_shape(sampler: Sampler, posterior: Posterior, passes: int, platform: str) -> tuple[int, int]:
    """How many of the passes one compiled call makes, and over how many rows at most."""
    network, prior, whole = sampler.network, posterior.prior, sampler.floats_per_trial(posterior)
    per_row, leaves = network.fixed_activations(prior.free), jax.tree.leaves(prior.mean)
    per_trial, budget = whole - per_row, _budget(platform)
    if per_row + sum(leaves[position].size for position in prior.frozen) > per_trial + 2 * network.features:
        together = even_share(passes, max(1, _FROZEN_BUDGETS * budget // per_trial))
        return together, max(1, _FROZEN_BUDGETS * budget // (per_row + together * per_trial))
    trials = max(1, budget // whole)
    together = even_share(passes, min(trials, _MAX_PASSES_AT_ONCE))
    return together, min(trials // together, rows_at_once(network, platform))


def rows_at_once(network: Network, platform: str) -> int:
    """How many examples' features and activations fit the budget."""
    return network.rows_within(_budget(platform))


def _budget(platform: str) -> int:
    return _BUDGET if platform == "cpu" else _ACCELERATOR_BUDGET


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def chunk_scores(
    sampler: Sampler,
    score: Scorer,
    devices: Devices,
    posterior: Posterior,
    x: Batch,
    y: jax.Array,
    counted: jax.Array,
    key: jax.Array,
    place: tuple[int, int],
) -> tuple[jax.Array, ...]:
    """Score the passes marked `counted`. Each `place`, a pair of numbers, has noise of its own."""
    key = jax.random.fold_in(jax.random.fold_in(key, place[0]), place[1])
    return devices.whole(score(sampler.independent(posterior, x, key, len(counted)), y, counted))


def scorer(sample: Sample, outputs: int) -> Scorer:
    """The sample's scoring function, which equals another only if the two certainly compute the same."""
    risk, y = ERROR if sample.risk.zero_one else sample.risk, sample.examples.y
    if not risk.own:
        return Keyed(functools.partial(_scores, risk, False), risk)
    # A user's function may read something that has changed since it was last compiled.
    identity = Identity.at(risk.clipped, np.zeros((1, outputs), np.float32), y[:1])
    return Keyed(functools.partial(_scores, risk, identity.opaque), identity.cache_key())


def _scores(
    risk: Risk, in_turn: bool, logits: jax.Array, targets: jax.Array, counted: jax.Array
) -> tuple[jax.Array, ...]:
    """Only whole numbers are added up here. The host adds the others, in float64."""

    def times(events: jax.Array) -> jax.Array:
        return jnp.sum(events & counted[:, None], axis=0, dtype=jnp.int32, keepdims=True)

    never = jnp.zeros((1, len(targets)), jnp.int32)
    wrong = times(mistakes(logits, targets)) if risk.classifies else never
    if risk.zero_one:
        return wrong, wrong, never
    if in_turn:
        # Under `vmap`, a callback may be handed all the rows at once.
        losses = jax.lax.map(
            lambda each: jax.lax.map(
                lambda row: risk.clipped(row[0][None], row[1][None])[0], (each, targets)
            ),
            logits,
        )
    else:
        losses = jax.vmap(risk.clipped, (0, None))(logits, targets)
    return jnp.where(counted[:, None], losses, 0), wrong, times(losses == float32_above(risk.maximum))


def _on_host(scores: Sequence[jax.Array], real: int) -> NDArray[np.float64]:
    return np.array([np.asarray(each)[:, :real].sum(axis=0, dtype=np.float64) for each in scores])


def error_rate(model: Model, params: Params, data: Data, *, risk: Risk = ERROR, groups: Any = None) -> float:
    """Measure one ordinary network's error, or another risk. This is not a certificate.

    Args:
        model, data, risk, groups: As for `certify`.
        params: Its parameters, or a module or a `TrainState` that holds them.

    Returns:
        Its mean loss. For the error, a tie for the top logit, or a logit that is not finite, is wrong.

    >>> nv.error_rate(model, posterior.mean, data) < 0.1
    True
    """
    params = plain(params)
    network, examples = trace_on(model, params, data, exact=True, risk=risk)
    rows = np.arange(len(examples.y))
    sample = Sample(examples, rows, risk, checked_groups(groups, len(rows)))
    return plain_count(network, params, sample).rate if sample.n else float("nan")


def plain_count(network: Network, params: Params, sample: Sample) -> Count:
    """Measure one ordinary network, in one pass."""
    leaves, score = jax.device_put(jax.tree.leaves(params)), scorer(sample, network.outputs)
    size = even_share(len(sample.rows), rows_at_once(network, jax.default_backend()))
    pieces = chunks(sample.examples, sample.rows, size)
    sums = np.hstack([_on_host(_plain_scores(network, score, leaves, x, y), real) for x, y, real in pieces])
    return sample.added_up(
        Sums(sums[0], sums[1], sums[2], np.ones(len(sample.rows), np.int64)), network.outputs
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _plain_scores(
    network: Network, score: Scorer, leaves: Sequence[jax.Array], x: Batch, y: jax.Array
) -> tuple[jax.Array, ...]:
    return score(jax.vmap(network.logits, (None, 0))(leaves, x)[None], y, jnp.ones(1, bool))


def chunks(examples: Examples, rows: Rows, size: int) -> Iterator[Chunk]:
    """Cut the rows into chunks of one size, so that one compiled program serves all."""
    for start in range(0, len(rows), size):
        taken, real = (
            rows[np.minimum(np.arange(start, start + size), len(rows) - 1)],
            min(size, len(rows) - start),
        )
        # A slice spares the copy.
        adjacent = real == size and taken[-1] - taken[0] == size - 1
        yield Chunk(*examples.take(slice(taken[0], taken[-1] + 1) if adjacent else taken), real)


def even_share(total: int, most: int) -> int:
    """The least size that cuts `total` into as few pieces as the size `most` does."""
    return -(-total // -(-total // most))
