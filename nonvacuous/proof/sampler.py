"""Running a network with weights drawn from a posterior."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import jax

from nonvacuous.core.errors import InputError, check_choice
from nonvacuous.core.randomness import normals
from nonvacuous.inputs.features import Batch, row_count
from nonvacuous.proof.blocks import Block
from nonvacuous.proof.convolutions import drawn_convolutions
from nonvacuous.proof.dense import DenseLayer
from nonvacuous.proof.network import Network
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior

SamplerName = Literal["auto", "weights"]


@dataclass(frozen=True)
class Sampler:
    """Samples a network: the layers in `local` by local reparameterisation, the rest by weight draws."""

    network: Network
    local: tuple[DenseLayer, ...]

    @classmethod
    def of(cls, name: SamplerName, network: Network, prior: Prior) -> "Sampler":
        """The sampler for "auto", which samples outputs wherever that is exact, or for "weights"."""
        check_choice("sampler", name, ("auto", "weights"))
        return cls(network, layers_under(prior, network) if name == "auto" else ())

    def layer_of(self, block: Block) -> DenseLayer | None:
        """The layer whose outputs stand in for this block's weights, if it covers just that layer."""
        return next((layer for layer in self.local if layer.slot == block.slot), None)

    def arranged(self, posterior: Posterior) -> Posterior:
        """The posterior with its blocks laid out so that as many as possible are local."""
        return posterior.regrouped(layer.slot for layer in self.local)

    def description(self, posterior: Posterior) -> str:
        """How it draws the blocks: "local", "weights" or "mixed"."""
        local = {self.layer_of(block) is not None for block in self.arranged(posterior).blocks}
        return "mixed" if len(local) == 2 else "local" if True in local else "weights"

    def noise_shapes(self, posterior: Posterior) -> list[tuple[int, ...]]:
        """The shape of one trial's noise, for each block."""
        return [
            b.noise_shape[1:] if self.layer_of(b) else posterior.prior.family.noise_shape(b)
            for b in posterior.blocks
        ]

    def floats_per_trial(self, posterior: Posterior) -> int:
        """About how many numbers one trial holds in memory."""
        return self.network.activations + 2 * sum(map(math.prod, self.noise_shapes(posterior)))

    def independent(self, posterior: Posterior, x: Batch, key: jax.Array, passes: int) -> jax.Array:
        """Logits of shape (passes, examples, outputs), each from a fresh draw of all the weights."""
        noise = normals(key, [(passes, row_count(x), *shape) for shape in self.noise_shapes(posterior)])
        per_example = jax.vmap(functools.partial(self._logits, posterior))
        # Mapping over the noise alone lets the first layer's mean and variance serve every pass.
        with jax.default_matmul_precision("highest"):
            return jax.vmap(per_example, in_axes=(None, 0))(x, noise)

    def _logits(self, posterior: Posterior, example: Any, noise: list[jax.Array]) -> jax.Array:
        draws = list(zip(posterior.blocks, noise, strict=True))
        local = {layer.equation: draw for draw in draws if (layer := self.layer_of(draw[0]))}

        def perturb(layer: DenseLayer, inputs: jax.Array) -> jax.Array | None:
            if layer.equation not in local:
                return None
            block, standard = local[layer.equation]
            taper, scale = posterior.prior.layer_of(block.slot.weights).taper, posterior.scale(block)
            mean, deviation = posterior.prior.family.stretched(block).moments(taper.whitened_input(inputs))
            scale = scale if taper.units is None else scale * taper.profile(len(mean))
            return scale * (mean + deviation * standard)

        # Local layers run at the prior's mean, and `perturb` adds what the posterior changes.
        leaves = posterior.leaves_with(draw for draw in draws if not self.layer_of(draw[0]))
        convolutions = drawn_convolutions(self.network.program.jaxpr, posterior.prior.free)
        return self.network.logits(leaves, example, perturb, convolutions)


def layers_under(prior: Prior, network: Network) -> tuple[DenseLayer, ...]:
    """The dense layers whose outputs are Gaussian under the prior. A bias with another λ is left out."""
    layers = []
    for layer in network.layers if prior.family.gaussian else ():
        own = prior.layer_of(layer.slot.weights)
        slot = layer.slot if own.holds(layer.slot) else layer.slot._replace(bias=None)
        if not own.holds(slot):
            raise InputError(
                f"The kernel of {own.name} has a row for each "
                f"{'output' if slot.transposed else 'input'}. Give its taper transposed={slot.transposed}."
            )
        layers.append(layer._replace(slot=slot))
    return tuple(layers)
