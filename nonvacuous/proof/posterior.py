"""The Gaussian over all of a model's weights that a certificate is about."""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import InputError
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.randomness import normals, stream
from nonvacuous.core.trees import Params, paths
from nonvacuous.families.family import Leaves
from nonvacuous.inputs.frames import ColumnNames
from nonvacuous.proof.blocks import Block, Slot
from nonvacuous.proof.prior import Prior


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Posterior:
    """A distribution over a model's weights: independent blocks, measured from one member of a prior.

    Attributes:
        prior: The family that it is measured from.
        prior_log_variance: ln λ, which picks the member: one number, or one for each layer of a structured
            prior. It must lie on the grid to be certified.
        blocks: The factors.
        grouped: Whether it was trained on rows that come in groups. It is then not certified without them.
        columns: The names of the columns that it was trained on, if the features were a frame.
    """

    prior: Prior
    prior_log_variance: jax.Array
    blocks: tuple[Block, ...] = field(repr=False)
    grouped: bool = field(default=False, repr=False, metadata={"static": True})
    columns: ColumnNames = field(default=(), repr=False, metadata={"static": True})

    def scale(self, block: Block) -> jax.Array:
        """The block's √λ."""
        return jnp.exp(self.prior.family.log_variance_of(block.slot.weights, self.prior_log_variance) / 2)

    @property
    def mean(self) -> Params:
        """The mean weights, before any dropout. The certificate is about draws, not this one network."""
        leaves, structure = jax.tree.flatten(self.prior.mean)
        with jax.default_matmul_precision("highest"):
            means = [
                self._gaussian(block, jnp.zeros(block.noise_shape, jnp.float32)) for block in self.blocks
            ]
        return jax.tree.unflatten(structure, _updated(leaves, means))

    @jax.jit
    def sample(self, key: jax.Array) -> Params:
        """Draw all the weights once.

        Args:
            key: Gives the noise.

        Returns:
            Parameters that the model takes.

        >>> model.apply(posterior.sample(key), x).shape
        (1000, 1)
        """
        shapes = [self.prior.family.noise_shape(block) for block in self.blocks]
        return self.with_noise(normals(stream(key, "sample"), shapes))

    def probe(self) -> Params:
        """One fixed draw, at which to check a model. JAX's generator would take far longer to compile."""
        draw, shape = np.random.default_rng(0).standard_normal, self.prior.family.noise_shape
        return jax.jit(Posterior.with_noise)(self, [draw(shape(block), np.float32) for block in self.blocks])

    def with_noise(self, noise: Iterable[Any]) -> Params:
        """The weights that this standard normal noise, an array for each block, stands for."""
        with jax.default_matmul_precision("highest"):
            leaves = self.leaves_with(zip(self.blocks, noise, strict=True))
        return jax.tree.unflatten(jax.tree.structure(self.prior.mean), leaves)

    def leaves_with(self, draws: Iterable[tuple[Block, jax.Array]]) -> list[jax.Array]:
        """The prior mean's leaves, with those of the given blocks drawn from the given standard noise."""
        weights = self.prior.family.weights
        drawn = [weights(block, noise, functools.partial(self._gaussian, block)) for block, noise in draws]
        return _updated(jax.tree.leaves(self.prior.mean), drawn)

    def _gaussian(self, block: Block, noise: jax.Array) -> Leaves:
        """The block's leaves w₀ + √λ·Σ^½·z, for the z that the noise gives."""
        centre, layer = jax.tree.leaves(self.prior.mean), self.prior.layer_of(block.slot.weights)
        parts = block.slot.scatter(self.prior.family.stretched(block).whitened(noise), centre)
        return {at: centre[at] + self.scale(block) * layer.coloured(part) for at, part in parts.items()}

    def regrouped(self, slots: Iterable[Slot]) -> "Posterior":
        """The same distribution, with one block for each slot whose leaves now have a diagonal block each."""
        blocks = {block.slot: block for block in self.blocks}
        for slot in slots:
            apart = {leaf: blocks.get(Slot(leaf)) for leaf in slot.leaves}
            parts = {leaf: block for leaf, block in apart.items() if block and block.basis is None}
            if len(parts) == len(apart):
                for block in parts.values():
                    del blocks[block.slot]
                shift = slot.gather({leaf: block.shift for leaf, block in parts.items()})
                log_ratio = slot.gather({leaf: block.log_ratio for leaf, block in parts.items()})
                blocks[slot] = Block(shift, log_ratio, None, slot)
        return replace(self, blocks=tuple(blocks.values()))

    def kl(self) -> float:
        """Compute KL(posterior‖prior) = ½ Σ (u² + expm1(ρ) − ρ), in float64.

        Returns:
            The nats, rounded up.

        >>> 0 < posterior.kl() < 200
        True
        """
        return math.fsum(map(self._kl_of, self.blocks))

    def kl_by_layer(self) -> dict[str, float]:
        """Show where `kl` is spent.

        Returns:
            The nats, by the path that a layer's leaves share.

        >>> sorted(posterior.kl_by_layer())
        ['Dense_0', 'Dense_1']
        """
        names, layers = paths(self.prior.mean), collections.defaultdict[str, float](float)
        for block in self.blocks:
            path = names[block.slot.weights].removeprefix("params/")
            layers[path.rpartition("/")[0] or path or "the weights"] += self._kl_of(block)
        return dict(layers)

    def grid_index(self) -> Any:
        """The j of its variance on the prior's grid; for a structured prior, a list of the layers'."""
        value, grid = np.asarray(self.prior_log_variance), self.prior.grid
        if (
            value.shape == self.prior.family.variances
            and value.dtype == np.float32
            and np.isfinite(value).all()
        ):
            index = grid.nearest(value)
            if np.array_equal(value, grid.log_variance(index)):
                return index
        raise InputError(f"The prior's log-variance, {value}, is not a float32 on its grid.")

    def fingerprint(self) -> str:
        """The hash of the blocks, their slots and ln λ."""
        slots = [
            [b.slot.weights, -1 if b.slot.bias is None else b.slot.bias, b.slot.transposed]
            for b in self.blocks
        ]
        return fingerprint(
            [np.array(slots, np.int32), self.prior_log_variance, *jax.tree.leaves(self.blocks)]
        )

    def check(self) -> None:
        """Refuse a posterior whose `kl` and selection cost would not account for all of it."""
        self.prior.fingerprint()
        self.grid_index()
        keys, leaves = zip(*jax.tree.leaves_with_path(self.prior.mean), strict=True)
        if sorted(leaf for block in self.blocks for leaf in block.slot.leaves) != self.prior.free:
            raise InputError(
                "The posterior's blocks do not cover each of the model's parameters exactly once, "
                "the frozen ones aside."
            )
        if any(leaves[position].dtype != np.float32 for position in self.prior.free):
            raise InputError("The prior's mean must be float32 wherever it is not frozen.")
        for block in self.blocks:
            name = f"params{jax.tree_util.keystr(keys[block.slot.weights])}"
            block.check(leaves, name)
            if not set(block.slot.leaves) <= set(self.prior.layer_of(block.slot.weights).leaves):
                raise InputError(f"The posterior's block for {name} spans two of the prior's layers.")
            alone = block.slot == Slot(block.slot.weights) or self.prior.family.gaussian
            if not alone or (block.basis is not None and not self.prior.family.takes_a_basis):
                raise InputError(
                    f"Under this prior, the posterior of {name} must be diagonal in its weights."
                )

    def _kl_of(self, block: Block) -> float:
        return self.prior.family.kl_share(block.shift) * block.kl()


def _updated(leaves: Sequence[jax.Array], changes: Iterable[Leaves]) -> list[jax.Array]:
    changed = collections.ChainMap(*changes)
    return [changed.get(position, leaf) for position, leaf in enumerate(leaves)]


def checked_posterior(posterior: object) -> Posterior:
    if not isinstance(posterior, Posterior):
        raise InputError(
            f"posterior must come from fit or objective.posterior, not be a {type(posterior).__name__}."
        )
    posterior.check()
    return posterior
