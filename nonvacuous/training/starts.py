"""Posteriors to start training from, and how one is carried over into other bases."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError
from nonvacuous.families.family import Leaves
from nonvacuous.proof.posterior import Block, Posterior, Slot, as_matrix, checked_posterior
from nonvacuous.proof.prior import Prior

# A quiet start has this ρ, and its ln λ lies so far above the logarithm of the initial weights' mean square.
_QUIET_LOG_RATIO = -3.0
_HEADROOM = 1.0
# The mean square that stands in for a layer whose weights start at a constant, as a normalisation's do.
_DEFAULT_MEAN_SQUARE = math.exp(-4)
# Rounding can make the share of the prior's precision that a direction keeps come out as 0 or less.
_MIN_PRECISION = 1e-20


def quiet_start(prior: Prior) -> Posterior:
    """The initialisation with little noise, under variances that suit the size of its weights.

    Under the prior's own noise a deep network's gradient is all noise, and training never leaves the prior.
    """
    leaves = jax.tree.leaves(prior.mean)
    layers = prior.layers or (prior.layer_of(prior.free[0]),)
    sizes = [_log_mean_square([leaves[position] for position in layer.leaves]) for layer in layers]
    wanted = np.reshape(sizes, prior.family.variances) + _HEADROOM
    log_variance = prior.grid.log_variance(prior.grid.nearest(wanted))
    blocks = []
    for position in prior.free:
        zeros: Any = np.zeros(leaves[position].shape, np.float32)
        blocks.append(Block(zeros, zeros + _QUIET_LOG_RATIO, None, Slot(position)))
    return Posterior(prior, log_variance, tuple(blocks))


def _log_mean_square(leaves: Sequence[Any]) -> float:
    """The median, over the kernels that are not all zero, of the logarithm of their weights' mean square."""
    kernels = [np.asarray(leaf, np.float64) for leaf in leaves if leaf.ndim > 1]
    mean_squares = [float(np.mean(kernel**2)) for kernel in kernels if kernel.any()]
    return float(np.median(np.log(mean_squares or [_DEFAULT_MEAN_SQUARE])))


def check_warm_start(prior: Prior, start: Posterior, variance: object, distribution: str | None) -> None:
    """Refuse a posterior of another prior or distribution, or one that comes with another variance."""
    if checked_posterior(start).distribution_name != distribution:
        raise InputError("start is a posterior with another distribution than the one that is trained.")
    if variance is not None:
        raise InputError("A posterior as start brings its own variances. Leave out variance=.")
    if start.prior.fingerprint() != prior.fingerprint():
        raise InputError(
            "start is a posterior of another prior. To take only its weights, pass start=posterior.mean."
        )


class _Factor(NamedTuple):
    """A block on the host: its mean, and by how much its precision exceeds the prior's, along `basis`."""

    shift: NDArray[Any]
    excess_precision: NDArray[Any]
    basis: NDArray[Any] | None

    @classmethod
    def of(cls, block: Block) -> "_Factor":
        shift = np.asarray(block.shift, np.float64)
        excess_precision = np.expm1(-np.asarray(block.log_ratio, np.float64))
        return cls(shift, excess_precision, None if block.basis is None else np.asarray(block.basis))

    def along(self, basis: NDArray[Any] | None) -> "_Factor":
        """The nearest factor that is diagonal in another basis: it keeps the mean and precision there."""
        if basis is None and self.basis is None:
            return self
        if basis is None:
            rotation = np.asarray(self.basis)
        else:
            rotation = basis.T if self.basis is None else basis.T @ self.basis
        shift = rotation @ as_matrix(self.shift)
        return _Factor(shift, rotation**2 @ as_matrix(self.excess_precision), basis)


def in_bases(posterior: Posterior, bases: Sequence[jax.Array]) -> Posterior:
    """The nearest posterior whose blocks are diagonal in these bases."""
    slots = [block.slot for block in posterior.blocks]
    carried = carried_over(posterior.blocks, slots, bases, jax.tree.leaves(posterior.prior.mean))
    parts = zip(jax.device_put(carried), bases, slots, strict=True)
    blocks = tuple(Block(shift, log_ratio, basis, slot) for (shift, log_ratio), basis, slot in parts)
    return replace(posterior, blocks=blocks)


def carried_over(
    blocks: Sequence[Block], slots: Sequence[Slot], bases: Sequence[Any], leaves: Sequence[Any]
) -> list[tuple[NDArray[np.float32], NDArray[np.float32]]]:
    """For each slot, the u and ρ along its basis that are nearest to the given blocks.

    Args:
        blocks: A posterior's, with any slots and bases.
        slots: The new slots.
        bases: Each new slot's basis, or None.
        leaves: The prior mean's leaves, for their shapes.
    """
    factors = {block.slot: _Factor.of(block) for block in blocks}
    shifts: Leaves = {}
    precisions: Leaves = {}
    for slot in factors.keys() - set(slots):
        by_weight = factors[slot].along(None)
        shifts |= slot.scatter(by_weight.shift, leaves)
        precisions |= slot.scatter(by_weight.excess_precision, leaves)

    carried = []
    for slot, basis in zip(slots, bases, strict=True):
        if slot not in factors:
            shift = np.asarray(slot.gather(shifts))
            factors[slot] = _Factor(shift, np.asarray(slot.gather(precisions)), None)
        factor = factors[slot].along(None if basis is None else np.asarray(basis))
        shape = slot.shape(leaves) if basis is None else factor.shift.shape
        log_ratio = -np.log(np.maximum(1 + factor.excess_precision, _MIN_PRECISION))
        shift = factor.shift.reshape(shape).astype(np.float32)
        carried.append((shift, log_ratio.reshape(shape).astype(np.float32)))
    return carried
