"""Each weight's marginal variance under a posterior. No certificate rests on it.

A block's weights are w₀ + √λ·C·z, where C is the linear map of the layer's taper. The columns of z are
independent, and column j has the covariance V·diag(exp ρⱼ)·Vᵀ + (I − VVᵀ).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft

from nonvacuous.core.trees import Params
from nonvacuous.families.family import Leaves
from nonvacuous.families.taper import Layer

if TYPE_CHECKING:
    from nonvacuous.proof.posterior import Block, Posterior, Slot


@jax.jit
def marginal_variances(posterior: Posterior) -> Params:
    """The variance of each weight of `posterior.sample`, shaped like the parameters."""
    prior = posterior.prior
    means, structure = jax.tree.flatten(posterior.mean)
    variances = [jnp.zeros(mean.shape, jnp.float32) for mean in means]
    for block in posterior.blocks:
        layer = prior.layer_of(block.slot.weights)
        with jax.default_matmul_precision("highest"):
            ratios = _ratios(prior.family.stretched(block), layer, means)
        for position, ratio in ratios.items():
            variance = posterior.scale(block) ** 2 * ratio
            if prior.dropout and variance.ndim > 1:
                variance = (1 - prior.dropout) * (variance + prior.dropout * means[position] ** 2)
            variances[position] = variance
    return jax.tree.unflatten(structure, variances)


def _ratios(block: Block, layer: Layer, leaves: Sequence[jax.Array]) -> Leaves:
    """The variances of C·z, in the shapes of the block's leaves."""
    slot = block.slot
    if block.basis is None:
        return _coloured_variances(jnp.exp(block.log_ratio), slot, layer, leaves)
    if layer.taper.frequency is None or not layer.holds(slot):
        # Here C never adds two entries of one column, so their covariance does not matter.
        ratios = _along_directions(block.basis, block.log_ratio, under_prior=1.0)
        return _coloured_variances(ratios, slot, layer, leaves)

    # C treats all units alike but for the profile, which is 1 for the first. So one unit is enough.
    first_unit = list(leaves)
    first_unit[slot.weights] = leaves[slot.weights][:1] if slot.transposed else leaves[slot.weights][..., :1]
    if slot.bias is not None:
        first_unit[slot.bias] = leaves[slot.bias][:1]

    def coloured(direction: jax.Array) -> jax.Array:
        parts = slot.scatter(direction[:, None], first_unit)
        return slot.gather({position: layer.coloured(part) for position, part in parts.items()}).ravel()

    inputs, units = block.noise_shape
    directions = jax.vmap(coloured, in_axes=1, out_axes=1)(block.basis)
    under_prior = _coloured_variances(jnp.ones((inputs, 1), jnp.float32), slot, layer, first_unit)
    ratios = _along_directions(directions, block.log_ratio, slot.gather(under_prior).reshape(inputs, 1))
    return slot.scatter(ratios * layer.taper.profile(units) ** 2, leaves)


def _along_directions(
    directions: jax.Array, log_ratio: jax.Array, under_prior: jax.Array | float
) -> jax.Array:
    """The variances along the stored directions, plus what is left of the prior's outside them."""
    squares = directions**2
    along = squares @ jnp.exp(log_ratio)
    inputs, stored = directions.shape
    if stored == inputs:
        # Nothing is left, and the rounding of a subtraction would swamp a tiny variance.
        return along
    return along + jnp.maximum(under_prior - squares.sum(axis=1, keepdims=True), 0)


def _coloured_variances(
    variances: jax.Array, slot: Slot, layer: Layer, leaves: Sequence[jax.Array]
) -> Leaves:
    """The variances of C·z, for a z whose entries are independent and have these `variances`."""
    coloured = {}
    for position, part in slot.scatter(variances, leaves).items():
        coloured[position] = part
        if not layer.taper.is_flat:
            coloured[position] *= layer.factors(part.shape) ** 2
        if layer.taper.frequency is not None and part.ndim > 1:
            coloured[position] = _from_frequencies(coloured[position], layer)
    return coloured


def _from_frequencies(variances: jax.Array, layer: Layer) -> jax.Array:
    """A kernel's variances, from those of its independent coefficients in the cosine basis."""
    taper = layer.taper
    kernel = variances.T if taper.transposed else variances
    sides = kernel.shape[:-2] if taper.image is None else taper.image[:2]
    images = kernel.reshape(*sides, -1)
    for axis, side in enumerate(sides):
        cosines = scipy.fft.dct(np.eye(side, dtype=np.float32), norm="ortho", axis=0)
        images = jnp.moveaxis(jnp.tensordot(images, cosines**2, (axis, 0)), -1, axis)
    kernel = images.reshape(kernel.shape)
    return kernel.T if taper.transposed else kernel
