"""The posterior: a Gaussian over all of a model's weights, how it is drawn, and its KL divergence.

It is a list of independent blocks, written in the prior's whitened coordinates. A block's weights are
w₀ + √λ·z. Under the prior z is standard normal. Under the posterior,

    z = R(u + exp(ρ/2) ⊙ ε),   ε ~ N(0, I),   KL = ½ Σ (u² + expm1(ρ) − ρ),

for an orthogonal R, which may depend on the data. Only the columns V of R where u or ρ is not zero are
stored. The other directions keep the prior's noise.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import InputError
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.randomness import normals, stream
from nonvacuous.core.trees import NotWeights, Params, paths
from nonvacuous.families.family import Leaves
from nonvacuous.inputs.frames import ColumnNames
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.split import Split
from nonvacuous.variances import marginal_variances

# Within this, exp(ρ) and its products are normal float32 numbers, so the sampler draws what KL was paid for.
LOG_RATIO_LIMIT = 60.0
# A basis stored in float32 is orthonormal to about 1e-7.
_ORTHOGONALITY = 1e-6
# The largest factor by which `moments` rescales its inputs. It and its reciprocal are normal float32 numbers.
_MAX_SCALE = 2.0**120


class Slot(NamedTuple):
    """Which leaves of the parameters a block covers, by their position in `jax.tree.leaves`.

    A dense layer is one matrix with a row for each input, and its bias as a last row. `transposed` says that
    the model stores the kernel with a row for each output.
    """

    weights: int
    bias: int | None = None
    transposed: bool = False

    @property
    def leaves(self) -> tuple[int, ...]:
        return (self.weights,) if self.bias is None else (self.weights, self.bias)

    def shape(self, leaves: Sequence[Any]) -> tuple[int, ...]:
        """The shape of what `gather` gives."""
        shape = tuple(leaves[self.weights].shape)
        if self.transposed:
            shape = shape[::-1]
        return shape if self.bias is None else (shape[0] + 1, *shape[1:])

    def gather(self, leaves: Sequence[jax.Array] | Mapping[int, jax.Array]) -> jax.Array:
        """The slot's leaves as one matrix."""
        weights = leaves[self.weights].T if self.transposed else leaves[self.weights]
        return weights if self.bias is None else jnp.vstack([weights, leaves[self.bias].reshape(1, -1)])

    def scatter(self, values: Any, leaves: Sequence[jax.Array]) -> Leaves:
        """The inverse of `gather`, in the shapes that `leaves` have. It takes `as_matrix` of it too."""
        weights = values if self.bias is None else values[:-1]
        shape = leaves[self.weights].shape
        parts = {self.weights: weights.reshape(shape[::-1]).T if self.transposed else weights.reshape(shape)}
        if self.bias is not None:
            parts[self.bias] = values[-1].reshape(leaves[self.bias].shape)
        return parts


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Block:
    """A Gaussian that is diagonal in the given basis.

    Attributes:
        shift: u, the mean in units of the prior's standard deviation.
        log_ratio: ρ, the logarithm of the variance over the prior's.
        basis: V, orthonormal columns over a kernel's inputs, which are all its axes but the last; None for
            the weights' own axes.
        slot: The leaves that it covers.
    """

    shift: jax.Array = field(repr=False)
    log_ratio: jax.Array = field(repr=False)
    basis: jax.Array | None = field(repr=False)
    slot: Slot = field(metadata={"static": True})

    def kl(self) -> float:
        """KL in float64, rounded up."""
        shift = np.asarray(self.shift, np.float64)
        log_ratio = np.asarray(self.log_ratio, np.float64)
        of_means = np.sum(shift**2)
        of_variances = np.sum(np.maximum(np.expm1(log_ratio) - log_ratio, 0))
        # The factor covers the rounding of the sums. The last term covers cancellation in expm1(ρ) − ρ.
        return float((of_means + of_variances) / 2 * (1 + 1e-13) + 1e-15 * np.sum(np.abs(log_ratio)))

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape of z, with the directions that are not stored."""
        return self.shift.shape if self.basis is None else (len(self.basis), self.shift.shape[1])

    def whitened(self, noise: jax.Array) -> jax.Array:
        """Turn standard normal noise of shape `noise_shape` into a draw of z."""
        if self.basis is None:
            return self.shift + jnp.exp(self.log_ratio / 2) * noise
        along = self.basis.T @ noise
        return noise + self.basis @ (self.shift + jnp.expm1(self.log_ratio / 2) * along)

    def moments(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and standard deviation of x @ z, whose entries are independent: local reparameterisation.

        x is `inputs`, followed by a 1 if the block has a bias. Appending that 1 would cost a copy.
        Output j has the mean Σᵢ uᵢⱼ (vᵢ·x), and the variance Σᵢ exp(ρᵢⱼ)(vᵢ·x)² + ‖x − VVᵀx‖².
        """
        has_bias = self.slot.bias is not None
        # Scaling keeps the squares of very small or large inputs from vanishing or overflowing.
        largest = jnp.maximum(jnp.max(jnp.abs(inputs)), jnp.float32(has_bias))
        size = jnp.clip(largest, 1 / _MAX_SCALE, _MAX_SCALE)
        inputs = inputs * (1 / size)
        one = jnp.float32(has_bias) / size

        def times(matrix: jax.Array, power: int = 1) -> jax.Array:
            """x, with each entry raised to the power, times the matrix."""
            product = inputs**power @ matrix[: len(inputs)]
            return product + one**power * matrix[-1] if has_bias else product

        if self.basis is None:
            mean = times(self.shift)
            variance = times(jnp.exp(self.log_ratio), power=2)
        else:
            along = times(self.basis)
            # Subtracting squared lengths would lose a small remainder.
            outside = jnp.sum((inputs - self.basis[: len(inputs)] @ along) ** 2)
            if has_bias:
                outside += (one - self.basis[-1] @ along) ** 2
            mean = along @ self.shift
            variance = along**2 @ jnp.exp(self.log_ratio) + outside
        return size * mean, size * root(variance)

    def check(self, leaves: Sequence[Any], name: str) -> None:
        """Refuse a block for which `kl` would not be the divergence of what the samplers draw."""
        weights = leaves[self.slot.weights]
        if self.slot.bias is not None and weights.ndim != 2:
            raise InputError(f"The posterior treats {name} as a dense layer, but it is not a matrix.")
        if not self._fits(leaves):
            raise InputError(f"The posterior's arrays for {name} do not fit its shape {weights.shape}.")
        for array in jax.tree.leaves(self):
            if array.dtype != np.float32 or not np.isfinite(np.asarray(array)).all():
                raise InputError(
                    f"The posterior of {name} holds something other than finite float32 numbers."
                )
        if np.abs(np.asarray(self.log_ratio)).max(initial=0) > LOG_RATIO_LIMIT:
            raise InputError(f"A log-variance of {name} is more than {LOG_RATIO_LIMIT:g} from the prior's.")
        if self.basis is not None:
            basis = np.asarray(self.basis, np.float64)
            if np.linalg.norm(basis.T @ basis - np.eye(basis.shape[1]), 2) > _ORTHOGONALITY:
                raise InputError(f"The posterior's basis for {name} is not orthonormal.")

    def _fits(self, leaves: Sequence[Any]) -> bool:
        shape = self.slot.shape(leaves)
        if self.slot.bias is not None and leaves[self.slot.bias].size != shape[1]:
            return False
        if self.basis is not None:
            if len(shape) < 2 or self.basis.ndim != 2 or len(self.basis) != math.prod(shape[:-1]):
                return False
            shape = (self.basis.shape[1], shape[-1])
        return self.shift.shape == self.log_ratio.shape == shape


def as_matrix(kernel: Any) -> Any:
    """A kernel with a column for each entry of its last axis, as a block with a basis sees it."""
    return kernel.reshape(-1, kernel.shape[-1])


def root(variance: jax.Array) -> jax.Array:
    """The square root, with a finite gradient at 0."""
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), variance)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Posterior(NotWeights):
    """A distribution over a model's weights. `fit` and `Objective.posterior` make one.

    Attributes:
        prior: What it is measured from.
        prior_log_variance: ln λ, which picks one of the prior's variances: one number, or one for each layer
            of a structured prior. It must lie on the grid to be certified.
        blocks: Its independent factors.
        grouped: Whether it was trained on rows that come in groups. It is then not certified without them.
        columns: The names of the columns that it was trained on, if the features were a frame.
        seen: If it was trained on a share of the rows, which they are. `next_prior` reads it.
    """

    prior: Prior
    prior_log_variance: jax.Array
    blocks: tuple[Block, ...] = field(repr=False)
    grouped: bool = field(default=False, repr=False, metadata={"static": True})
    columns: ColumnNames = field(default=(), repr=False, metadata={"static": True})
    seen: Split | None = field(default=None, repr=False)

    @property
    def distribution_name(self) -> str | None:
        """The name of its distribution, if that is a user's own."""
        return None

    # What it costs

    def kl(self) -> float:
        """Compute KL(posterior‖prior) = ½ Σ (u² + expm1(ρ) − ρ), in float64.

        Returns:
            The nats, rounded up.

        >>> import jax, numpy as np, nonvacuous as nv
        >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
        >>> data, model, key = (x, x[:, 0] > x[:, 1]), nv.MLP(hidden=(8,)), jax.random.key(0)
        >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
        >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
        >>> 0 < posterior.kl() < 200
        True
        >>> sorted(posterior.kl_by_layer())
        ['Dense_0', 'Dense_1']
        """
        return math.fsum(self._kl_of(block) for block in self.blocks)

    def kl_by_layer(self) -> dict[str, float]:
        """Show where `kl` is spent.

        Returns:
            The nats, by the path that a layer's leaves share.
        """
        names = paths(self.prior.mean)
        layers = collections.defaultdict[str, float](float)
        for block in self.blocks:
            path = names[block.slot.weights].removeprefix("params/")
            parent, _, _ = path.rpartition("/")
            layers[parent or path or "the weights"] += self._kl_of(block)
        return dict(layers)

    def _kl_of(self, block: Block) -> float:
        return self.prior.family.kl_share(block.shift) * block.kl()

    def grid_index(self) -> Any:
        """The position of λ on the prior's grid. A λ that is not exactly on the grid is refused."""
        value = np.asarray(self.prior_log_variance)
        grid = self.prior.grid
        well_formed = value.shape == self.prior.family.variances and value.dtype == np.float32
        if well_formed and np.isfinite(value).all():
            index = grid.nearest(value)
            if np.array_equal(value, grid.log_variance(index)):
                return index
        raise InputError(f"The prior's log-variance, {value}, is not a float32 on its grid.")

    def check(self) -> None:
        """Refuse a posterior whose `kl` and selection cost would not account for all of it."""
        prior = self.prior
        prior.fingerprint()
        self.grid_index()
        keys, leaves = zip(*jax.tree.leaves_with_path(prior.mean), strict=True)
        covered = [position for block in self.blocks for position in block.slot.leaves]
        if sorted(covered) != prior.free:
            raise InputError(
                "The posterior's blocks do not cover each of the model's parameters exactly once, "
                "the frozen ones aside."
            )
        if any(leaves[position].dtype != np.float32 for position in prior.free):
            raise InputError("The prior's mean must be float32 wherever it is not frozen.")
        for block in self.blocks:
            name = f"params{jax.tree_util.keystr(keys[block.slot.weights])}"
            block.check(leaves, name)
            if not set(block.slot.leaves) <= set(prior.layer_of(block.slot.weights).leaves):
                raise InputError(f"The posterior's block for {name} spans two of the prior's layers.")
            allowed_slot = prior.family.gaussian or block.slot == Slot(block.slot.weights)
            if not (allowed_slot and prior.family.allows(block)):
                raise InputError(f"The posterior of {name} must be diagonal in this prior's own axes.")

    def fingerprint(self) -> str:
        """The hash of the blocks, their slots and ln λ."""
        slots = [
            [weights, -1 if bias is None else bias, transposed]
            for weights, bias, transposed in (block.slot for block in self.blocks)
        ]
        arrays = [np.array(slots, np.int32), self.prior_log_variance, *jax.tree.leaves(self.blocks)]
        return fingerprint(arrays)

    # How it is drawn

    @jax.jit
    def sample(self, key: jax.Array) -> Params:
        """Draw all the weights once.

        Args:
            key: Gives the noise.

        Returns:
            Parameters that the model takes.

        >>> import jax, numpy as np, nonvacuous as nv
        >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
        >>> data, model, key = (x, x[:, 0] > x[:, 1]), nv.MLP(hidden=(8,)), jax.random.key(0)
        >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
        >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
        >>> model.apply(posterior.sample(key), x).shape
        (1000, 1)
        """
        shapes = [self.prior.family.noise_shape(block) for block in self.blocks]
        return self.with_noise(normals(stream(key, "sample"), shapes))

    def probe(self) -> Params:
        """One fixed draw, at which to check a model. JAX's generator would take far longer to compile."""
        generator = np.random.default_rng(0)
        shapes = [self.prior.family.noise_shape(block) for block in self.blocks]
        noise = [generator.standard_normal(shape, np.float32) for shape in shapes]
        return jax.jit(Posterior.with_noise)(self, noise)

    def with_noise(self, noise: Iterable[Any]) -> Params:
        """The weights that this standard normal noise, an array for each block, stands for."""
        with jax.default_matmul_precision("highest"):
            leaves = self.leaves_with(zip(self.blocks, noise, strict=True))
        return jax.tree.unflatten(jax.tree.structure(self.prior.mean), leaves)

    def leaves_with(self, draws: Iterable[tuple[Block, jax.Array]]) -> list[jax.Array]:
        """The prior mean's leaves, with those of the given blocks drawn from the given standard noise."""
        drawn: Leaves = {}
        for block, noise in draws:
            drawn |= self.prior.family.weights(block, noise, functools.partial(self._gaussian, block))
        return self._centre_with(drawn)

    @property
    def mean(self) -> Params:
        """The mean weights, before any dropout. The certificate is about draws, not this one network."""
        means: Leaves = {}
        with jax.default_matmul_precision("highest"):
            for block in self.blocks:
                means |= self._gaussian(block, jnp.zeros(block.noise_shape, jnp.float32))
        return jax.tree.unflatten(jax.tree.structure(self.prior.mean), self._centre_with(means))

    @property
    def variance(self) -> Params:
        """Each weight's marginal variance under `sample`, shaped like `mean`. A frozen weight's is 0.

        It includes the variance that dropout adds. Under a basis or a spectrum, weights are correlated, so
        `mean` and `variance` do not determine the posterior.

        >>> import jax, numpy as np, nonvacuous as nv
        >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
        >>> data, model, key = (x, x[:, 0] > x[:, 1]), nv.MLP(hidden=(8,)), jax.random.key(0)
        >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
        >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
        >>> posterior.variance["params"]["Dense_0"]["kernel"].shape
        (4, 8)
        """
        return marginal_variances(self)

    def scale(self, block: Block) -> jax.Array:
        """The block's √λ."""
        return jnp.exp(self.prior.family.log_variance_of(block.slot.weights, self.prior_log_variance) / 2)

    def _gaussian(self, block: Block, noise: jax.Array) -> Leaves:
        """The block's leaves w₀ + √λ·Σ^½·z, for the z that the noise gives. By default Σ is the identity."""
        centre = jax.tree.leaves(self.prior.mean)
        layer = self.prior.layer_of(block.slot.weights)
        z = self.prior.family.stretched(block).whitened(noise)
        return {
            position: centre[position] + self.scale(block) * layer.coloured(part)
            for position, part in block.slot.scatter(z, centre).items()
        }

    def _centre_with(self, changed: Leaves) -> list[jax.Array]:
        return [changed.get(position, leaf) for position, leaf in enumerate(jax.tree.leaves(self.prior.mean))]

    def regrouped(self, slots: Iterable[Slot]) -> Posterior:
        """The same distribution, with a kernel's and its bias's diagonal blocks merged for each given slot.

        Local reparameterisation needs a dense layer to be one block.
        """
        blocks = {block.slot: block for block in self.blocks}
        for slot in slots:
            if all(Slot(leaf) in blocks and blocks[Slot(leaf)].basis is None for leaf in slot.leaves):
                parts = {leaf: blocks.pop(Slot(leaf)) for leaf in slot.leaves}
                shift = slot.gather({leaf: part.shift for leaf, part in parts.items()})
                log_ratio = slot.gather({leaf: part.log_ratio for leaf, part in parts.items()})
                blocks[slot] = Block(shift, log_ratio, None, slot)
        return replace(self, blocks=tuple(blocks.values()))

    def weights_to_pass(self) -> str:
        return "posterior.mean, or one draw, posterior.sample(key). Its variances are posterior.variance"

    def __repr__(self) -> str:
        return f"<Posterior from {self.prior!r}>"


def checked_posterior(posterior: object) -> Posterior:
    """Refuse anything but a `Posterior` that passes its `check`."""
    if not isinstance(posterior, Posterior):
        raise InputError(
            f"posterior must come from fit or objective.posterior, not be a {type(posterior).__name__}."
        )
    posterior.check()
    return posterior
