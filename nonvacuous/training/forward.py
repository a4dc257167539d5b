"""A stochastic network's forward pass in training, with two short cuts that the trials never take.

A first layer that is diagonal in a fixed basis needs only three projections of each example, so they can be
computed once. And where a ReLU layer feeds a single output, its noise can be integrated out.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import check_choice
from nonvacuous.core.programs import bind
from nonvacuous.core.randomness import normals
from nonvacuous.inputs.features import Batch, Features, row_count
from nonvacuous.proof.dense import DenseLayer
from nonvacuous.proof.network import Network
from nonvacuous.proof.posterior import Block, Posterior, root
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import Sampler
from nonvacuous.risks.smoothing import Outputs
from nonvacuous.training import features
from nonvacuous.training.rectifier import Rectifier, rectified_moments, rectifier_of

TrainingSampler = Literal["auto", "moments", "weights"]

# Fewer multiplications than this take less time than compiling the program that would spare them.
_MIN_SAVING = 2e10
_FLOATS_AT_ONCE = 1 << 22


class Projection(NamedTuple):
    """All that a layer with the basis V needs of its input x: x·w₀, Vᵀx̃ and ‖x̃‖² − ‖Vᵀx̃‖².

    x̃ is x whitened by the prior, and followed by a 1 if the layer has a bias.
    """

    centre: jax.Array
    along: jax.Array
    outside: jax.Array


class Projected(NamedTuple):
    """Stands in for the features: each first layer's `Projection`, by the position of its product."""

    layers: dict[int, Projection]


@dataclass(frozen=True)
class Forward:
    """Runs a network on a batch: as its `sampler` would, but for the noise that feeds any `rectifier`."""

    sampler: Sampler
    rectifier: Rectifier | None

    @classmethod
    def of(cls, name: TrainingSampler, network: Network, prior: Prior) -> Self:
        check_choice("sampler", name, get_args(TrainingSampler))
        sampler = Sampler.of("weights" if name == "weights" else "auto", network, prior)
        return cls(sampler, rectifier_of(sampler, prior) if name == "moments" else None)

    def __call__(self, posterior: Posterior, x: Batch | Projected, key: jax.Array) -> Outputs:
        """Sample a batch. It shares its weight draws, so its examples are not independent."""
        layers, rows = list(map(self.sampler.layer_of, posterior.blocks)), row_count(x)
        silent = self.rectifier and self.rectifier.hidden
        shapes = [
            shape if layer is None else (rows, 0) if layer == silent else (rows, *shape)
            for layer, shape in zip(layers, self.sampler.noise_shapes(posterior), strict=True)
        ]
        axes = [None if layer is None else 0 for layer in layers]
        return jax.vmap(functools.partial(self._outputs, posterior), (0, axes))(x, normals(key, shapes))

    def _outputs(self, posterior: Posterior, example: Any, noise: list[jax.Array]) -> Outputs:
        network, rectifier, prior = self.sampler.network, self.rectifier, posterior.prior
        draws = list(zip(posterior.blocks, noise, strict=True))
        local = {layer.equation: draw for draw in draws if (layer := self.sampler.layer_of(draw[0]))}
        known = example.layers if isinstance(example, Projected) else {}
        # For the layers whose noise is held back, so that the program carries only their outputs' mean.
        variances: dict[DenseLayer, jax.Array] = {}

        def perturb(layer: DenseLayer, inputs: jax.Array) -> jax.Array | None:
            if layer.equation not in local:
                return None
            block, standard = local[layer.equation]
            taper, scale = prior.layer_of(block.slot.weights).taper, posterior.scale(block)
            given = known.get(layer.equation) or taper.whitened_input(inputs)
            mean, variance = _moments(prior.family.stretched(block), given)
            scale = scale if taper.units is None else scale * taper.profile(len(mean))
            if layer.last:
                inherited = variances[rectifier.hidden] @ _mean_squares(posterior, block) if rectifier else 0
                variances[layer] = scale**2 * variance + inherited
            elif rectifier and layer == rectifier.hidden:
                variances[layer] = scale**2 * variance
            else:
                return scale * (mean + root(variance) * standard)
            return scale * mean

        def rectify(at: Rectifier, *operands: jax.Array) -> jax.Array:
            before = operands[at.operand]
            mean, variances[at.hidden] = rectified_moments(before.ravel(), variances[at.hidden])
            return mean.reshape(before.shape)

        replaced: dict[int, Callable[..., jax.Array]] = {
            position: functools.partial(_constant, each.centre) for position, each in known.items()
        }
        if rectifier:
            replaced[rectifier.equation] = functools.partial(rectify, rectifier)
        if known:
            # Nothing that is computed from these zeros is read, so XLA drops it.
            example = [jnp.zeros(each.aval.shape, each.aval.dtype) for each in network.inputs]
        leaves = posterior.leaves_with(draw for draw in draws if not self.sampler.layer_of(draw[0]))
        mean = network.logits(leaves, example, perturb, replaced)
        if (last := next((layer for layer in variances if layer.last), None)) is None:
            return Outputs(mean, mean, None)
        deviation = root(variances[last])
        return Outputs(mean + deviation * local[last.equation][1], mean, deviation)

    def projected(self, prior: Prior, bases: dict[int, Any], x: Features, reads: int) -> Projected | None:
        """Project all the examples, if that can replace their features, fits the budget and saves time.

        `bases` has each block's basis, by its kernel's position. Training will read so many examples in all.
        """
        network, n, leaves = self.sampler.network, row_count(x), jax.tree.leaves(prior.mean)
        layers = tuple(
            each for each in self.sampler.local if each.first and bases.get(each.slot.weights) is not None
        )
        if {layer.equation for layer in layers} != features.readers_of_the_example(network, prior.frozen):
            return None
        own = [bases[layer.slot.weights] for layer in layers]
        widths = [
            each.slot.shape(leaves)[1] + basis.shape[1] for each, basis in zip(layers, own, strict=True)
        ]
        saving = (reads - n) * np.dot(list(map(len, own)), widths)
        if saving < _MIN_SAVING or 4 * n * (sum(widths) + len(widths)) > features.MAX_PRECOMPUTED_BYTES:
            return None
        project = functools.partial(_projected, network, layers, prior, own)
        return Projected(*features.precomputed(project, x, _FLOATS_AT_ONCE // max(network.features, *widths)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _projected(
    network: Network, layers: tuple[DenseLayer, ...], prior: Prior, bases: Sequence[jax.Array], x: Batch
) -> Projected:
    def of(example: Any) -> Projected:
        found = {}

        def product(layer: DenseLayer, basis: jax.Array, *operands: jax.Array) -> Any:
            equation = network.program.jaxpr.eqns[layer.equation]
            (centre,) = bind(equation, list(operands), equation.params)
            inputs = operands[layer.operand].ravel().astype(jnp.float32)
            whitened = prior.layer_of(layer.slot.weights).taper.whitened_input(inputs)
            found[layer.equation] = Projection(centre, *_split(basis, whitened))
            return centre

        pairs = zip(layers, bases, strict=True)
        replaced = {layer.equation: functools.partial(product, layer, basis) for layer, basis in pairs}
        network.logits(jax.tree.leaves(prior.mean), example, None, replaced)
        return Projected(found)

    return jax.vmap(of)(x)


def _constant(value: jax.Array, *_: jax.Array) -> jax.Array:
    return value


def _times(inputs: jax.Array, matrix: jax.Array) -> jax.Array:
    """Multiply by a matrix whose extra row, if it has one, is a bias. Appending a 1 would cost a copy."""
    product = inputs @ matrix[: len(inputs)]
    return product if len(matrix) == len(inputs) else product + matrix[-1]


def _split(basis: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An input's coordinates in the basis, and the squared length of the rest."""
    along = _times(inputs, basis)
    return along, jax.nn.relu(jnp.sum(inputs**2) + (len(basis) - len(inputs)) - jnp.sum(along**2))


def _moments(block: Block, given: Any) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of a layer's outputs, from its whitened input or that input's `Projection`.

    It does without the guards of `Block.moments`. Units that the block lacks keep the prior's noise.
    """
    if block.basis is None:
        mean, variance = _times(given, block.shift), _times(given**2, jnp.exp(block.log_ratio))
        squared_length = jnp.sum(given**2) + (block.slot.bias is not None)
    else:
        along, outside = given[1:] if isinstance(given, Projection) else _split(block.basis, given)
        mean, variance = along @ block.shift, along**2 @ jnp.exp(block.log_ratio) + outside
        squared_length = jnp.sum(along**2) + outside
    if not (silent := block.noise_shape[1] - len(mean)):
        return mean, variance
    untrained = jnp.full(silent, jax.lax.stop_gradient(squared_length))
    return jnp.pad(mean, (0, silent)), jnp.concatenate([variance, untrained])


def _mean_squares(posterior: Posterior, block: Block) -> jax.Array:
    """E[w²] for each weight of a layer that has one output, its bias aside."""
    mean = posterior.leaves_with([(block, jnp.zeros(block.noise_shape, jnp.float32))])[block.slot.weights]
    log_ratio = posterior.prior.family.stretched(block).log_ratio[:, 0]
    ratio = jnp.exp(log_ratio) if block.basis is None else 1 + block.basis**2 @ jnp.expm1(log_ratio)
    return mean.ravel() ** 2 + posterior.scale(block) ** 2 * ratio[: mean.size]
