"""One independent factor of a posterior, in the prior's whitened coordinates.

A block's weights are w₀ + √λ·z. Under the prior z is standard normal. Under the posterior,

    z = R(u + exp(ρ/2) ⊙ ε),   ε ~ N(0, I),   KL = ½ Σ (u² + expm1(ρ) − ρ),

for an orthogonal R, which may depend on the data. Only the columns V of R where u or ρ is not zero are
stored. The other directions keep the prior's noise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import InputError

# Within this, exp(ρ) and its products are normal float32 numbers, so the sampler draws what KL was paid for.
LOG_RATIO_LIMIT = 60.0
# A basis stored in float32 is orthonormal to about 1e-7.
_ORTHOGONALITY = 1e-6
# Both it and its reciprocal are normal float32 numbers.
_WIDEST_SCALE = 2.0**120


class Slot(NamedTuple):
    """Which leaves of the parameters a block covers, by their position in `jax.tree.leaves`.

    A dense layer is one matrix with a row for each input, and its bias as a last row.
    """

    weights: int
    bias: int | None = None
    transposed: bool = False

    @property
    def leaves(self) -> tuple[int, ...]:
        return (self.weights,) if self.bias is None else (self.weights, self.bias)

    def shape(self, leaves: Sequence[Any]) -> tuple[int, ...]:
        shape = tuple(leaves[self.weights].shape)[:: -1 if self.transposed else 1]
        return shape if self.bias is None else (shape[0] + 1, *shape[1:])

    def gather(self, leaves: Sequence[jax.Array] | Mapping[int, jax.Array]) -> jax.Array:
        """The slot's leaves as one matrix."""
        weights = leaves[self.weights].T if self.transposed else leaves[self.weights]
        return weights if self.bias is None else jnp.vstack([weights, leaves[self.bias].reshape(1, -1)])

    def scatter(self, values: jax.Array, leaves: Sequence[jax.Array]) -> dict[int, jax.Array]:
        """The inverse of `gather`, by leaf."""
        weights = values if self.bias is None else values[:-1]
        parts = {self.weights: weights.T if self.transposed else weights}
        return (
            parts if self.bias is None else parts | {self.bias: values[-1].reshape(leaves[self.bias].shape)}
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Block:
    """A Gaussian that is diagonal in the given basis.

    Attributes:
        shift: u, the mean in units of the prior's standard deviation.
        log_ratio: ρ, the logarithm of the variance over the prior's.
        basis: V, orthonormal columns over a dense layer's inputs; None for the weights' own axes.
        slot: The leaves that it covers.
    """

    shift: jax.Array = field(repr=False)
    log_ratio: jax.Array = field(repr=False)
    basis: jax.Array | None = field(repr=False)
    slot: Slot = field(metadata={"static": True})

    @property
    def noise_shape(self) -> tuple[int, ...]:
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
        """
        one = jnp.float32(self.slot.bias is not None)
        # Scaling keeps the squares of very small or large inputs from vanishing or overflowing.
        size = jnp.clip(jnp.maximum(jnp.max(jnp.abs(inputs)), one), 1 / _WIDEST_SCALE, _WIDEST_SCALE)
        inputs, one = inputs * (1 / size), one / size

        def times(matrix: jax.Array, power: int = 1) -> jax.Array:
            product = inputs**power @ matrix[: len(inputs)]
            return product if self.slot.bias is None else product + one**power * matrix[-1]

        if self.basis is None:
            return size * times(self.shift), size * root(times(jnp.exp(self.log_ratio), 2))
        along = times(self.basis)
        # Subtracting squared lengths would lose a small remainder.
        outside = jnp.sum((inputs - self.basis[: len(inputs)] @ along) ** 2)
        outside += 0 if self.slot.bias is None else (one - self.basis[-1] @ along) ** 2
        return size * (along @ self.shift), size * root(along**2 @ jnp.exp(self.log_ratio) + outside)

    def kl(self) -> float:
        """KL in float64, rounded up."""
        shift, log_ratio = np.asarray(self.shift, np.float64), np.asarray(self.log_ratio, np.float64)
        total = np.sum(shift**2) + np.sum(np.maximum(np.expm1(log_ratio) - log_ratio, 0))
        return float(total / 2 * (1 + 1e-13) + 1e-15 * np.sum(np.abs(log_ratio)))

    def check(self, leaves: Sequence[Any], name: str) -> None:
        """Refuse a block for which `kl` would not be the divergence of what the samplers draw."""
        weights, bias = leaves[self.slot.weights], self.slot.bias
        dense = bias is not None or self.slot.transposed or self.basis is not None
        if dense and weights.ndim != 2:
            raise InputError(f"The posterior treats {name} as a dense layer, but it is not a matrix.")
        shape = self.slot.shape(leaves)
        if self.basis is not None:
            shape = (self.basis.shape[-1] if self.basis.ndim else 0, shape[1])
        fits = self.shift.shape == self.log_ratio.shape == shape
        fits &= self.basis is None or self.basis.shape == (self.slot.shape(leaves)[0], shape[0])
        if not fits or (bias is not None and leaves[bias].size != shape[1]):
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
            if np.linalg.norm(basis.T @ basis - np.eye(shape[0]), 2) > _ORTHOGONALITY:
                raise InputError(f"The posterior's basis for {name} is not orthonormal.")


def root(variance: jax.Array) -> jax.Array:
    """The square root, with a finite gradient for an input of zeros."""
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), variance)
