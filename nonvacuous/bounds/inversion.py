"""The inverse of the Bernoulli KL divergence: kl⁻¹(q, c) = sup{p ∈ [q, 1] : kl(q‖p) ≤ c}."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

# The result is raised by this many machine epsilons, relatively. Rounding moves the root by only a few.
_MARGIN = 48


def kl_inverse_on_host(q: float, c: float) -> float:
    """kl⁻¹(q, c) in NumPy's float64, as a certificate computes it. It is never below the true value."""
    with np.errstate(all="ignore"):
        return float(kl_inverse_by_bisection(np.float64(q), np.float64(c), np, _python_loop))


def kl_inverse_by_bisection(q: Any, c: Any, xp: ModuleType, loop: Callable[..., Any]) -> Any:
    """Find kl⁻¹(q, c) from above; or give NaN, if an argument is NaN or out of range.

    Only a point whose divergence is seen to exceed c lowers the upper end. Training runs the same steps in
    JAX, so `xp` is NumPy or `jax.numpy`, and `loop` acts as `jax.lax.fori_loop` does.
    """
    precision = np.finfo(q.dtype)
    floor = smallest_argument(q.dtype)
    is_valid = (q >= 0) & (q <= 1) & (c >= 0)
    q = xp.clip(q, floor, 1)
    c = xp.maximum(c, floor)
    complement = xp.maximum(1 - q, floor)

    def divergence(p: Any) -> Any:
        # As a sum of two terms that are never negative, kl(q‖p) does not cancel when p is close to q.
        up = (p - q) / q
        down = (q - p) / complement
        return q * (up - xp.log1p(up)) + complement * (down - xp.log1p(down))

    def halve(_: int, bracket: tuple[Any, Any]) -> tuple[Any, Any]:
        low, high = bracket
        middle = (low + high) / 2
        exceeds = divergence(middle) > c
        return xp.where(exceeds, low, middle), xp.where(exceeds, middle, high)

    # kl(q‖p) ≥ (p − q)²/2p gives an upper end within a small factor of the root, so tiny roots stay accurate.
    ceiling = xp.minimum(1, q + 2 * c + xp.sqrt(2 * q) * xp.sqrt(c))
    _, high = loop(0, precision.nmant + 4, halve, (q, ceiling))
    raised = xp.minimum(1, high * (1 + _MARGIN * float(precision.eps)))
    return xp.where(is_valid, raised, xp.nan)


def smallest_argument(dtype: Any) -> float:
    """The floor on q and c. It keeps every step clear of subnormal numbers, which XLA flushes to zero."""
    precision = np.finfo(dtype)
    return float(precision.tiny) / float(precision.eps) ** 2


def _python_loop(start: int, stop: int, body: Callable[[int, Any], Any], value: Any) -> Any:
    for index in range(start, stop):
        value = body(index, value)
    return value
