"""How many rows and passes one compiled call takes. This affects time and memory, and no distribution."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import jax

from nonvacuous.core.programs import activations, equations

if TYPE_CHECKING:
    from nonvacuous.proof.network import Network
    from nonvacuous.proof.posterior import Posterior
    from nonvacuous.proof.sampler import Sampler

# How many numbers one compiled call may hold on each device.
CPU_FLOATS = 1 << 23
ACCELERATOR_FLOATS = 1 << 27
_MAX_PASSES_AT_ONCE = 32
# A frozen part is slow to run for a few trials, so a model that is mostly one may hold so many times more.
_FROZEN_BUDGETS = 8
# A chunk's activations may always take this many times the memory of the weights.
_ACTIVATIONS_PER_WEIGHT = 3


class ChunkShape(NamedTuple):
    """How many passes one compiled call makes, and over how many rows at most."""

    passes: int
    max_rows: int


def chunk_shape(
    sampler: Sampler, posterior: Posterior, passes: int, platform: str, rows: int = 1
) -> ChunkShape:
    """The largest chunk of so many passes over so many rows that fits the platform's budget."""
    network = sampler.network
    prior = posterior.prior
    budget = _budget(platform)
    noise = sum(math.prod(shape) for shape in sampler.noise_shapes(posterior))
    floats = activations(network.program) + 2 * noise
    # What no drawn weight affects is computed once for a row, and serves all its passes.
    per_row = activations(network.fixed_part(prior.free))
    per_trial = floats - per_row

    leaves = jax.tree.leaves(prior.mean)
    frozen_weights = sum(leaves[position].size for position in prior.frozen)
    if per_row + frozen_weights > per_trial + 2 * network.features:
        budget *= _FROZEN_BUDGETS
        together = even_share(passes, max(1, budget // per_trial))
        return ChunkShape(together, max(1, budget // (per_row + together * per_trial)))

    trials = max(1, budget // floats)
    max_passes = min(trials, _MAX_PASSES_AT_ONCE)
    if any(each.primitive.name == "scan" for each in equations(network.program)):
        # Where passes share a row, XLA rearranges their kernels at every turn of a loop. So rows come first.
        max_passes = min(max_passes, divided_up(trials, rows))
    together = even_share(passes, max_passes)
    return ChunkShape(together, min(trials // together, rows_at_once(network, platform)))


def rows_at_once(network: Network, platform: str) -> int:
    """How many examples' features and activations fit the platform's budget."""
    return rows_within(network, _budget(platform))


def rows_within(network: Network, floats: int) -> int:
    """How many examples to run at once, if their activations may take `floats` numbers.

    A large network gets more than that, or it would spend its time reading its weights.
    """
    weights = sum(each.aval.size for each in network.program.jaxpr.invars[: network.parameters])
    budget = max(floats, _ACTIVATIONS_PER_WEIGHT * weights)
    return max(1, budget // max(1, activations(network.program), network.features))


def even_share(total: int, maximum: int) -> int:
    """The least size that cuts `total` into as few pieces as the size `maximum` does."""
    return divided_up(total, divided_up(total, maximum))


def divided_up(total: int, size: int) -> int:
    """How many pieces of this size it takes to hold `total`."""
    return -(-total // size)


def _budget(platform: str) -> int:
    return CPU_FLOATS if platform == "cpu" else ACCELERATOR_FLOATS
