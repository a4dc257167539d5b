"""What a family of priors and posteriors must provide. The defaults are those of the isotropic Gaussian."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax

from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.taper import Layer, Taper

if TYPE_CHECKING:
    from nonvacuous.proof.posterior import Block

DEFAULT_GRID = VarianceGrid()

ONE_FAMILY = (
    "A prior may be structured, implicit or have dropout, but only one of them. "
    "One that was learnt for a regression has scales, as an implicit one does."
)

Leaves = dict[int, jax.Array]
"""Some leaves of the parameters, by their positions."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Family:
    """The priors N(w₀, λI), and the Gaussian posteriors measured from them. Other families override parts.

    Attributes:
        default_grid: The variances, unless the user names others.
        gaussian: The weights have a Gaussian density. Local reparameterisation and single draws need that.
        takes_a_basis: A posterior may be diagonal in another basis than the weights' own.
        tapered: Some directions have next to no variance, so a posterior's mean cannot move along them.
        learnt: It holds arrays that no seed gives.
    """

    default_grid: ClassVar[VarianceGrid] = DEFAULT_GRID
    gaussian: ClassVar[bool] = True
    takes_a_basis: ClassVar[bool] = True
    tapered: ClassVar[bool] = False
    learnt: ClassVar[bool] = False

    # What is drawn

    @property
    def variances(self) -> tuple[int, ...]:
        """The shape of ln λ."""
        return ()

    def log_variance_of(self, position: int, log_variance: jax.Array) -> jax.Array:
        """The entry of ln λ that a leaf has."""
        return log_variance

    def layer_of(self, position: int, free: Sequence[int]) -> Layer:
        """The leaves that share a variance and a taper with this one, among those that are `free`."""
        return Layer("", tuple(free), Taper())

    def stretched(self, block: Block) -> Block:
        """The block of s ⊙ z, where s is each weight's own factor on √λ."""
        return block

    def noise_shape(self, block: Block) -> tuple[int, ...]:
        """The shape of the standard normal noise that one draw of the block takes."""
        return block.noise_shape

    def weights(self, block: Block, noise: jax.Array, gaussian: Callable[[jax.Array], Leaves]) -> Leaves:
        """Draw the block's leaves, given the function that draws them from their Gaussian."""
        return gaussian(noise)

    def allows(self, block: Block) -> bool:
        """Whether a posterior may have this block's basis."""
        return self.takes_a_basis or block.basis is None

    # What is paid for

    def kl_share(self, shift: jax.Array) -> float:
        """The factor on the Gaussian KL of the block that has this shift."""
        return 1.0

    @property
    def costs(self) -> list[float]:
        """The nats charged for each choice that the family allows, besides the variances."""
        return []

    def check(self, leaves: Sequence[Any], free: Sequence[int]) -> None:
        """Refuse parameters that the family does not fit."""

    def hashed(self) -> list[Any]:
        """The arrays that it adds to the prior's hash. They must determine it."""
        return []

    # Training, describing and storing. No bound rests on these.

    @property
    def bases(self) -> Mapping[Any, jax.Array]:
        """The bases that a posterior must have, by their slots."""
        return {}

    def unstretched(self, position: int, distance: jax.Array) -> jax.Array:
        """A leaf's distance from the prior's mean, divided by the factors s of `stretched`."""
        return distance

    @property
    def assumptions(self) -> list[str]:
        """What a certificate must say about it."""
        return []

    def describe(self) -> dict[str, Any]:
        """Its keys in the prior's stored description."""
        return {"layers": None, "dropout": 0.0}

    def arrays(self, names: Sequence[str]) -> dict[str, jax.Array]:
        """The arrays to store for it, given the leaves' names."""
        return {}

    @classmethod
    def stored(cls, description: Mapping[str, Any], arrays: Mapping[str, Any]) -> Self | None:
        """The inverse of `describe` and `arrays`; or None if the stored prior is not of this family."""
        return None
