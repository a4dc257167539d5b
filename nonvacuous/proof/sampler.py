"""A network's logits under weights that are drawn afresh from the posterior for each example and pass.

Most dense layers are sampled by local reparameterisation: given the input, their outputs are independent
Gaussians, and drawing those is the same as drawing the weights. Every other weight is really drawn.
Training has a sampler of its own, so none of its approximations can reach the trials.
"""

import functools
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import jax

from nonvacuous.core.convolutions import drawn_convolutions
from nonvacuous.core.errors import InputError, check_choice
from nonvacuous.core.randomness import normals
from nonvacuous.inputs.features import Batch, row_count
from nonvacuous.proof.dense import DenseLayer, Graph
from nonvacuous.proof.network import Network
from nonvacuous.proof.posterior import Block, Posterior
from nonvacuous.proof.prior import Prior

SamplerName = Literal["auto", "weights"]


@dataclass(frozen=True)
class Sampler:
    """Samples a network: the layers in `local` by local reparameterisation, the rest by weight draws."""

    network: Network
    local: tuple[DenseLayer, ...]

    @classmethod
    def of(cls, name: SamplerName, network: Network, prior: Prior) -> Self:
        """The sampler for "auto", which samples outputs wherever that is exact, or for "weights"."""
        check_choice("sampler", name, get_args(SamplerName))
        return cls(network, layers_under(prior, network) if name == "auto" else ())

    def independent(self, posterior: Posterior, x: Batch, key: jax.Array, passes: int) -> jax.Array:
        """Logits of shape (passes, examples, outputs), each from a fresh draw of all the weights."""
        shapes = [(passes, row_count(x), *shape) for shape in self.noise_shapes(posterior)]
        noise = normals(key, shapes)
        over_examples = jax.vmap(functools.partial(self._logits, posterior))
        # Mapping over the noise alone lets the first layer's mean and variance serve every pass.
        over_passes = jax.vmap(over_examples, in_axes=(None, 0))
        with jax.default_matmul_precision("highest"):
            return over_passes(x, noise)

    def _logits(self, posterior: Posterior, example: Any, noise: list[jax.Array]) -> jax.Array:
        """One trial: one example's logits, given standard normal noise for each block."""
        local = {}
        whole = []
        for block, standard in zip(posterior.blocks, noise, strict=True):
            layer = self.layer_of(block)
            if layer is None:
                whole.append((block, standard))
            else:
                local[layer.equation] = (block, standard)

        # A local layer runs at the prior's mean w₀, and this adds x·(w − w₀).
        def perturbation(layer: DenseLayer, inputs: jax.Array) -> jax.Array | None:
            if layer.equation not in local:
                return None
            block, standard = local[layer.equation]
            taper = posterior.prior.layer_of(block.slot.weights).taper
            scale = posterior.scale(block)
            mean, deviation = posterior.prior.family.stretched(block).moments(taper.whitened_input(inputs))
            if taper.units is not None:
                scale = scale * taper.profile(len(mean))
            return scale * (mean + deviation * standard)

        jaxpr = self.network.program.jaxpr
        convolutions = drawn_convolutions(jaxpr, Graph(jaxpr, posterior.prior.free).random)
        return self.network.logits(posterior.leaves_with(whole), example, perturbation, convolutions)

    def layer_of(self, block: Block) -> DenseLayer | None:
        """The layer whose outputs stand in for this block's weights, if the block covers just that layer."""
        return next((layer for layer in self.local if layer.slot == block.slot), None)

    def noise_shapes(self, posterior: Posterior) -> list[tuple[int, ...]]:
        """The shape of one trial's noise for each block: that of a layer's outputs, or of its weights."""
        return [
            block.noise_shape[1:] if self.layer_of(block) else posterior.prior.family.noise_shape(block)
            for block in posterior.blocks
        ]

    def arranged(self, posterior: Posterior) -> Posterior:
        """The posterior with its blocks laid out so that as many as possible are local."""
        return posterior.regrouped(layer.slot for layer in self.local)

    def description(self, posterior: Posterior) -> str:
        """How it draws the blocks: "local", "weights" or "mixed"."""
        is_local = [self.layer_of(block) is not None for block in self.arranged(posterior).blocks]
        if not any(is_local):
            return "weights"
        return "local" if all(is_local) else "mixed"


def layers_under(prior: Prior, network: Network) -> tuple[DenseLayer, ...]:
    """The dense layers whose outputs are Gaussian under the prior. A bias with another λ is left out."""
    if not prior.family.gaussian:
        return ()
    layers = []
    for layer in network.layers:
        in_prior = prior.layer_of(layer.slot.weights)
        slot = layer.slot if in_prior.holds(layer.slot) else layer.slot._replace(bias=None)
        if not in_prior.holds(slot):
            row = "output" if slot.transposed else "input"
            raise InputError(
                f"The kernel of {in_prior.name} has a row for each {row}. "
                f"Give its taper transposed={slot.transposed}."
            )
        layers.append(layer._replace(slot=slot))
    return tuple(layers)
