"""The numbers that an optimiser moves, where they start, and the posterior that they stand for."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import InputError
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.inputs.parameters import changed_frozen
from nonvacuous.proof.posterior import Block, Slot
from nonvacuous.proof.prior import Prior

Coordinates = Literal["whitened", "raw"]

# A start's distance from the prior fades out where the taper's factor is below this.
_FADES_BELOW = 0.5
# Moving a unit with a smaller factor than this costs a thousand times the KL of moving the first.
_SILENT = 0.03
# A variance of 0 would start at ln σ² = −∞.
_MIN_VARIANCE = 1e-10


class Trainable(NamedTuple):
    """The parameters that the optimiser sees. All zeros is the prior, so weight decay is safe.

    With λ₀ the grid's starting variance, and one array for each block:

    |              | "whitened"       | "raw", as Dziugaite and Roy train |
    |--------------|------------------|-----------------------------------|
    | location     | u = (w − w₀)/√λ  | w − w₀                            |
    | spread       | ρ = ln(σ²/λ)     | ½ ln(σ²/λ₀)                       |
    | prior_offset | ln(λ/λ₀)         | ½ ln(λ/λ₀)                        |
    """

    location: tuple[jax.Array, ...]
    spread: tuple[jax.Array, ...]
    prior_offset: jax.Array


def prior_log_variance(coordinates: Coordinates, grid: VarianceGrid, offset: jax.Array) -> jax.Array:
    """ln λ, which stays inside the grid whatever the offset."""
    return grid.confine(grid.start + (2 * offset if coordinates == "raw" else offset))


def prior_offset(coordinates: Coordinates, grid: VarianceGrid, log_variance: Any) -> Any:
    """The inverse of `prior_log_variance`, away from the ends of the grid."""
    offset = np.asarray(log_variance, np.float32) - np.float32(grid.start)
    return offset / 2 if coordinates == "raw" else offset


def to_whitened(
    coordinates: Coordinates,
    grid: VarianceGrid,
    location: jax.Array,
    spread: jax.Array,
    log_variance: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """A block's u and ρ, measured from the prior whose log-variance is given."""
    if coordinates == "raw":
        return location * jnp.exp(-log_variance / 2), 2 * spread + (_start(grid) - log_variance)
    return location, spread


def from_whitened(
    coordinates: Coordinates, grid: VarianceGrid, shift: Any, log_ratio: Any, log_variance: Any
) -> tuple[Any, Any]:
    """The inverse of `to_whitened`: a block's location and spread."""
    if coordinates == "raw":
        return shift * jnp.exp(log_variance / 2), (log_ratio + log_variance - _start(grid)) / 2
    return shift, log_ratio


def kl_estimate(
    coordinates: Coordinates,
    grid: VarianceGrid,
    location: jax.Array,
    spread: jax.Array,
    log_variance: jax.Array,
) -> jax.Array:
    """A block's KL in float32, for training."""
    if coordinates == "whitened":
        return jnp.sum(location**2 + (jnp.expm1(spread) - spread)) / 2
    # With λ outside the sums, its gradient needs no pass over the weights.
    # The deviations are computed as the forward pass computes them, so the two share one exponential.
    held = jax.lax.stop_gradient(log_variance)
    deviation = jnp.exp(to_whitened(coordinates, grid, location, spread, held)[1] / 2)
    # XLA would turn a plain square into a second exponential.
    variance = deviation * jax.lax.optimization_barrier(deviation)
    squares = jnp.sum(location**2) * jnp.exp(-log_variance)
    squares += jnp.sum(variance) * jnp.exp(held - log_variance)
    log_ratio = _start(grid) - log_variance
    return (squares - location.size * (1 + log_ratio)) / 2 - jnp.sum(spread)


def from_moments(
    coordinates: Coordinates, grid: VarianceGrid, distance: jax.Array, variance: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The location and spread of a block with mean w₀ + distance. Without a variance it has the prior's."""
    if variance is None:
        log_ratio = 0 * distance
    else:
        log_ratio = jnp.log(jnp.maximum(variance, _MIN_VARIANCE)) - _start(grid)
    if coordinates == "raw":
        return distance, log_ratio / 2
    return distance * jnp.exp(-_start(grid) / 2), log_ratio


def _start(grid: VarianceGrid) -> jax.Array:
    """ln λ₀."""
    return grid.confine(jnp.float32(grid.start))


def whitened_distances(prior: Prior, weights: list[jax.Array]) -> dict[int, jax.Array]:
    """Each free leaf's distance from the prior's mean, with its taper undone.

    Where the taper leaves little variance the distance fades out, since its KL would swamp all training.
    """
    distances = {}
    for position, centre in enumerate(jax.tree.leaves(prior.mean)):
        if position in prior.frozen:
            continue
        distance = weights[position] - centre
        layer = prior.layer_of(position)
        if not layer.taper.is_flat:
            factors = layer.factors(distance.shape)
            distance = layer.rotated(distance) * (factors / np.maximum(factors, _FADES_BELOW) ** 2)
        distances[position] = prior.family.unstretched(position, distance)
    return distances


def check_start(prior: Prior, start: list[jax.Array]) -> None:
    """Refuse a start that has changed what is frozen, and warn of one that comes from another prior."""
    given = [np.asarray(leaf) for leaf in start]
    centre = [np.asarray(leaf) for leaf in jax.tree.leaves(prior.mean)]
    changed = changed_frozen(prior, given)
    if changed:
        raise InputError(
            f"start differs from the prior in {changed}, which is frozen and so outside KL. Leave that "
            "out of start to use the prior's. Prior.learn can learn BatchNorm's statistics outside the bound."
        )
    # Trained weights keep most of their initialisation. Those from another are nearly orthogonal to it.
    overlap = sum(float(np.vdot(given[at], centre[at])) for at in prior.free)
    squared_length = sum(float(np.vdot(centre[at], centre[at])) for at in prior.free)
    if overlap < squared_length / 2:
        warnings.warn(
            "start does not seem to descend from prior.mean. The certificate will be true but may be loose. "
            "Give Prior.at_init the key that initialised the network.",
            stacklevel=3,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _ActiveUnits(Block):
    """The first columns of a block that is `width` wide. Only its outputs can be sampled."""

    width: int = field(metadata={"static": True})

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return (super().noise_shape[0], self.width)


def active_units(prior: Prior, slot: Slot, array: Any) -> Any:
    """A dense layer's columns for the units that its taper has not silenced. Only those are trained."""
    return array[:, : active_unit_count(prior, slot)]


def active_unit_count(prior: Prior, slot: Slot) -> int:
    """How many of a dense layer's units its taper has not silenced."""
    width = slot.shape(jax.tree.leaves(prior.mean))[1]
    return int((prior.layer_of(slot.weights).taper.profile(width) > _SILENT).sum())


def as_block(
    shift: jax.Array, log_ratio: jax.Array, basis: jax.Array | None, slot: Slot, leaves: Sequence[Any]
) -> Block:
    """A block from these arrays, which may hold only the active units."""
    width = slot.shape(leaves)[-1:]
    if shift.shape[-1:] == width:
        return Block(shift, log_ratio, basis, slot)
    return _ActiveUnits(shift, log_ratio, basis, slot, *width)


def with_silent_units(block: Block) -> Block:
    """Pad a block of active units to the layer's width. The other units stay at the prior."""
    if not isinstance(block, _ActiveUnits):
        return block
    rest = ((0, 0), (0, block.width - block.shift.shape[1]))
    return Block(jnp.pad(block.shift, rest), jnp.pad(block.log_ratio, rest), block.basis, block.slot)
