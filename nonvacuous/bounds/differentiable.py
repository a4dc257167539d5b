"""kl⁻¹ in JAX, with its derivative, for training. A built-in inequality's certificate never runs this."""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nonvacuous.bounds.inversion import kl_inverse_by_bisection, smallest_argument


def kl_inverse(q: ArrayLike, c: ArrayLike) -> jax.Array:
    """Invert the Bernoulli KL divergence: kl⁻¹(q, c) = sup{p ∈ [q, 1] : kl(q‖p) ≤ c}.

    The result is never below the true value, and within 1e-5 of it in float32 and 1e-12 in float64.
    It broadcasts, and works under `jit`, `grad` and `vmap`. The gradient is the implicit function's, kept
    finite at q = 0, c = 0 and p = 1.

    Args:
        q: An observed error rate, in [0, 1].
        c: The budget in nats per example, at least 0.

    Returns:
        The highest true error rate that the budget allows; NaN where an argument is NaN or out of range.

    >>> import nonvacuous as nv
    >>> print(f"{nv.kl_inverse(0.03, 0.1):.4f}")
    0.1709
    """
    q = jnp.asarray(q)
    c = jnp.asarray(c)
    dtype = jnp.promote_types(jnp.result_type(q, c, float), jnp.float32)
    return jnp.asarray(_compiled(*jnp.broadcast_arrays(q.astype(dtype), c.astype(dtype))))


def unsaturated_kl_inverse(error: jax.Array, complexity: jax.Array) -> jax.Array:
    """kl⁻¹(error, c), continued along its tangent once it is nine tenths of the way from the error to 1.

    kl⁻¹ itself is flat near 1, so a network that starts with a vacuous bound would never move.
    The tangent lies above it, so this is still a bound.
    """
    error = jnp.clip(error, 1e-6, 0.99)
    knee = 1 - 0.1 * (1 - error)
    complexity_at_knee = error * jnp.log(error / knee) + (1 - error) * math.log(10)
    tangent = knee + (complexity - complexity_at_knee) * knee * (1 - knee) / (knee - error)
    return jnp.where(complexity < complexity_at_knee, kl_inverse(error, complexity), tangent)


@jax.custom_jvp
def _differentiable(q: jax.Array, c: jax.Array) -> jax.Array:
    # On an accelerator, each turn of a loop would be a kernel of its own. A CPU compiles the loop sooner.
    in_a_loop = functools.partial(_bisect, unroll=False)
    unrolled = functools.partial(_bisect, unroll=True)
    return jnp.asarray(jax.lax.platform_dependent(q, c, cpu=in_a_loop, default=unrolled))


def _bisect(q: jax.Array, c: jax.Array, *, unroll: bool) -> jax.Array:
    loop = functools.partial(jax.lax.fori_loop, unroll=unroll)
    return jnp.asarray(kl_inverse_by_bisection(q, c, jnp, loop))


@_differentiable.defjvp
def _implicit_derivative(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """∂p/∂c = p(1 − p)/(p − q), and ∂p/∂q = ln(p(1 − q)/(q(1 − p))) · ∂p/∂c."""
    q, c = primals
    q_tangent, c_tangent = tangents
    p = _differentiable(q, c)
    eps = float(np.finfo(p.dtype).eps)
    q = jnp.maximum(q, smallest_argument(p.dtype))
    gap = jnp.maximum(p - q, eps * p)
    by_c = p * (1 - p) / gap
    by_q = (jnp.log1p(gap / q) + jnp.log1p(gap / jnp.maximum(1 - p, eps))) * by_c
    return p, by_q * q_tangent + by_c * c_tangent


_compiled = jax.jit(_differentiable)
