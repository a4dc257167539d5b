"""Diagonal Gaussian priors with a learnt scale for each weight, such as the implicit prior."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import InputError
from nonvacuous.families.family import Family, Leaves

if TYPE_CHECKING:
    from nonvacuous.proof.posterior import Block

# Within this, a scale and a log-variance together stay inside float32.
WIDEST_LOG_SCALE = 10


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Scaled(Family):
    """The priors N(w₀, λ·diag(s²)). `scales` holds s, for each leaf that is not frozen."""

    scales: Leaves = field(repr=False)

    takes_a_basis = False
    learnt = True

    def stretched(self, block: Block) -> Block:
        scales = block.slot.gather(self.scales)
        return replace(block, shift=scales * block.shift, log_ratio=block.log_ratio + 2 * jnp.log(scales))

    def unstretched(self, position: int, distance: jax.Array) -> jax.Array:
        return distance / self.scales[position]

    def check(self, leaves: Sequence[Any], free: Sequence[int]) -> None:
        wanted = {position: (leaves[position].shape, np.dtype("float32")) for position in free}
        found = {position: (scale.shape, scale.dtype) for position, scale in self.scales.items()}
        limit = math.exp(WIDEST_LOG_SCALE)
        in_range = all(((1 / limit <= scale) & (scale <= limit)).all() for scale in self.scales.values())
        if found != wanted or not in_range:
            raise InputError("The prior's scales do not fit its parameters, or are out of range.")

    def hashed(self) -> list[Any]:
        return jax.tree.leaves(self.scales)

    def arrays(self, names: Sequence[str]) -> dict[str, jax.Array]:
        return {f"scale/{names[position]}": each for position, each in self.scales.items()}

    @classmethod
    def stored(cls, description: Mapping[str, Any], arrays: Mapping[str, Any]) -> Self | None:
        names = enumerate(f"scale/{name}" for name in description["leaves"])
        scales = {position: jax.device_put(arrays[name]) for position, name in names if name in arrays}
        return cls(scales) if scales else None
