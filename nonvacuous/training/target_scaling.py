"""Learning a regression's prior in standard units, and then moving the target's units into its last layer."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.trees import Params
from nonvacuous.families.family import Family
from nonvacuous.families.grid import WIDEST_LOG_VARIANCE, VarianceGrid
from nonvacuous.families.scaled import WIDEST_LOG_SCALE, Scaled
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.proof.network import Network, batch_logits
from nonvacuous.proof.posterior import Slot
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk

_PROBED_ROWS = 256
_MAX_LOG_SCALE = WIDEST_LOG_SCALE - 0.01
# A start that misses by less than this part of what the target's centre does is taken to be trained.
_TRAINED_MISS = 0.8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TargetScaling:
    """A target's centre and scale, on the prior's rows.

    Attributes:
        centre: What training adds to the outputs.
        scale: What it first multiplies them by. It is also the unit of the loss.
        last: The dense layer that absorbs both after training; or None, if the outputs are left as they are.
    """

    centre: Any
    scale: Any
    last: Slot | None = field(metadata={"static": True})

    @classmethod
    def of(cls, network: Network, start: Prior, risk: Risk, examples: Examples, rows: Rows) -> Self:
        """Measure the target on these rows. A network that already predicts it is left in its units."""
        centre, scale = risk.standardisation(examples.y[rows])
        biased = (layer.slot for layer in network.layers if layer.last and layer.slot.bias is not None)
        last = next(biased, None)
        if last is None or (centre, scale) == (0, 1):
            return cls(centre, scale, None)
        x, y = examples.take(rows[:: math.ceil(len(rows) / _PROBED_ROWS)])
        outputs = np.asarray(batch_logits(network, jax.tree.leaves(start.mean), x))[:, 0]
        is_trained = np.abs(outputs - y).mean() < _TRAINED_MISS * np.abs(centre - y).mean()
        return cls(centre, scale, None if is_trained else last)

    def applied(self, outputs: jax.Array) -> jax.Array:
        """The outputs in the target's units."""
        return outputs if self.last is None else self.centre + self.scale * outputs

    def folded_into(self, prior: Prior, trained: Params) -> Prior:
        """Centre the prior on the trained weights. The last layer's noise grows with them, where it can."""
        if self.last is None:
            return prior.resealed(mean=trained)
        leaves, structure = jax.tree.flatten(trained)
        kernel, bias = self.last.leaves
        leaves[kernel] = self.scale * leaves[kernel]
        leaves[bias] = self.applied(leaves[bias])

        family = prior.family
        factor = math.exp(np.clip(math.log(self.scale), -_MAX_LOG_SCALE, _MAX_LOG_SCALE))
        if type(family) is Family:
            factors = {at: factor if at in (kernel, bias) else 1 for at in prior.free}
            family = Scaled(
                {at: jnp.full(leaves[at].shape, each, jnp.float32) for at, each in factors.items()}
            )
        remainder = self.scale / factor if type(family) is Scaled else self.scale
        mean = jax.tree.unflatten(structure, leaves)
        return prior.resealed(mean=mean, family=family, grid=_shifted_down(prior.grid, remainder))


def _shifted_down(grid: VarianceGrid, remainder: float) -> VarianceGrid:
    """Shift the variances down by the part of a tiny scale that the last layer's noise cannot take."""
    wanted = 2 * math.log(remainder)
    if wanted >= -1:
        return grid
    furthest = -WIDEST_LOG_VARIANCE - grid.lowest + 1
    shift = min(round(max(wanted, furthest), 1), 0)
    return replace(grid, top=grid.top + shift, start=grid.start + shift)
