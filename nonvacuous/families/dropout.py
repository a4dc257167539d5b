"""Gaussians with dropout, for the dropout bound of McAllester (2013)."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from nonvacuous.core.errors import InputError
from nonvacuous.families.family import Family, Leaves

if TYPE_CHECKING:
    from nonvacuous.proof.posterior import Block

DROPOUT_RATES = tuple(twentieths / 20 for twentieths in range(1, 20))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Dropout(Family):
    """Under the prior and the posterior alike, each weight of a kernel is 0 with probability `dropout`."""

    dropout: float = field(metadata={"static": True})

    gaussian = False
    takes_a_basis = False

    def __post_init__(self) -> None:
        if self.dropout not in DROPOUT_RATES:
            raise InputError(f"The dropout rate {self.dropout!r} is not on its grid.")

    @property
    def costs(self) -> list[float]:
        return [math.log(len(DROPOUT_RATES))]

    @property
    def assumptions(self) -> list[str]:
        return [
            f"Each prediction drops each of a kernel's weights afresh, with probability {self.dropout:g}, "
            "and rescales nothing."
        ]

    def noise_shape(self, block: Block) -> tuple[int, ...]:
        # A second normal number for each of a kernel's weights decides whether it is kept.
        return (2, *block.noise_shape) if block.shift.ndim > 1 else block.noise_shape

    def weights(self, block: Block, noise: jax.Array, gaussian: Callable[[jax.Array], Leaves]) -> Leaves:
        if block.shift.ndim <= 1:
            return gaussian(noise)
        is_kept = noise[1] > np.float32(ndtri(self.dropout))
        return {position: jnp.where(is_kept, leaf, 0) for position, leaf in gaussian(noise[0]).items()}

    def kl_share(self, shift: jax.Array) -> float:
        # A dropped weight is 0 under the prior too. The 1e-6 covers float32 noise missing the rate.
        return 1 - self.dropout + 1e-6 if shift.ndim > 1 else 1.0

    def hashed(self) -> list[Any]:
        return [np.float64(self.dropout)]

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"dropout": self.dropout}

    @classmethod
    def stored(cls, description: Mapping[str, Any], arrays: Mapping[str, Any]) -> Self | None:
        return cls(description["dropout"]) if description.get("dropout") else None
