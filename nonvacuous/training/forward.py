"""A stochastic network's forward pass in training, with short cuts that the trials never take.

The examples of a batch share a few weight draws. A first layer that is diagonal in a fixed basis may read
three precomputed projections of each example. The last layer's noise is also returned as a standard
deviation, for the loss to integrate out, and so may be that of a ReLU layer which feeds a single output.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp

from nonvacuous.core.convolutions import trained_convolutions
from nonvacuous.core.errors import check_choice
from nonvacuous.core.programs import activations, convolves
from nonvacuous.inputs.features import Batch, row_count
from nonvacuous.proof.dense import DenseLayer, Graph
from nonvacuous.proof.network import Network
from nonvacuous.proof.posterior import Block, Posterior, root
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import Sampler
from nonvacuous.risks.smoothing import Outputs
from nonvacuous.training.coordinates import active_unit_count
from nonvacuous.training.noise import training_normals
from nonvacuous.training.rectifier import Rectifier, rectified_moments, rectifier_of

TrainingSampler = Literal["auto", "local", "moments", "weights", "examples"]

# The sum of so many units is close enough to a Gaussian.
_MIN_UNITS_FOR_MOMENTS = 128
_MIN_ROWS_PER_DRAW = 16
# A draw costs little if the rows that it serves have so many activations for each drawn weight.
_ACTIVATIONS_PER_DRAWN_WEIGHT = 8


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
    """Runs a network on a batch.

    Attributes:
        sampler: It says which layers have their outputs sampled. The other weights are drawn.
        rectifier: The ReLU, if any, whose layer's noise is integrated out.
        rows_per_draw: At least so many rows share a draw of the weights; or with None, the whole batch does.
    """

    sampler: Sampler
    rectifier: Rectifier | None
    rows_per_draw: int | None

    @classmethod
    def of(cls, name: TrainingSampler, network: Network, prior: Prior) -> Self:
        check_choice("sampler", name, get_args(TrainingSampler))
        sampler = Sampler.of("weights" if name == "weights" else "auto", network, prior)
        rectifier = rectifier_of(sampler, prior) if name in ("auto", "moments") else None
        if name != "auto":
            return cls(sampler, rectifier, 1 if name == "examples" else None)
        if rectifier and active_unit_count(prior, rectifier.hidden.slot) < _MIN_UNITS_FOR_MOMENTS:
            rectifier = None
        return cls(sampler, rectifier, _rows_per_draw(sampler, prior))

    @classmethod
    def by_weight_draws(cls, network: Network, prior: Prior) -> Self:
        """For a posterior whose layers' outputs are not Gaussian. It draws as often as costs little."""
        sampler = Sampler(network, ())
        return cls(sampler, None, _rows_per_draw(sampler, prior))

    def __call__(self, posterior: Posterior, x: Batch | Projected, key: jax.Array) -> Outputs:
        """Sample a batch. Its examples share weight draws, and so are not independent."""
        rows = row_count(x)
        draws = self._draws(rows)
        # With several draws, the batch gets a first axis over them.
        by_draw = (draws,) if draws > 1 else ()
        by_row = (*by_draw, rows // draws)
        shapes = []
        axes: list[int | None] = []
        for block, shape in zip(posterior.blocks, self.sampler.noise_shapes(posterior), strict=True):
            layer = self.sampler.layer_of(block)
            if layer is None:
                shapes.append((*by_draw, *shape))
                axes.append(None)
            else:
                shapes.append((*by_row, 0) if self.integrates_out(layer) else (*by_row, *shape))
                axes.append(0)

        def outputs(example: Any, noise: list[jax.Array]) -> Outputs:
            return _Pass(self, posterior, example, noise).outputs()

        under_one_draw = jax.vmap(outputs, (0, axes))
        noise = training_normals(key, shapes, [axis is None for axis in axes])
        if draws == 1:
            return under_one_draw(x, noise)
        x = jax.tree.map(lambda leaf: leaf.reshape(*by_row, *leaf.shape[1:]), x)
        results = jax.vmap(under_one_draw)(x, noise)
        joined: Outputs = jax.tree.map(lambda leaf: leaf.reshape(rows, -1), results)
        return joined

    def _draws(self, rows: int) -> int:
        """The most draws among which the rows can be shared equally."""
        most = 1 if self.rows_per_draw is None else max(1, rows // self.rows_per_draw)
        return next(draws for draws in range(most, 0, -1) if rows % draws == 0)

    def integrates_out(self, layer: DenseLayer) -> bool:
        """Whether this is the hidden layer whose noise is carried through its ReLU as a variance."""
        return self.rectifier is not None and layer == self.rectifier.hidden


def convolutions_by_patches(network: Network, prior: Prior) -> dict[int, Callable[..., jax.Array]]:
    """What the forward pass runs in place of the network's convolutions, by their positions."""
    jaxpr = network.program.jaxpr
    return trained_convolutions(jaxpr, Graph(jaxpr, prior.free).random)


def _rows_per_draw(sampler: Sampler, prior: Prior) -> int | None:
    """How few rows a draw can serve at little cost, if a kernel is drawn. More draws steady the gradient."""
    network = sampler.network
    leaves = jax.tree.leaves(prior.mean)
    local = {leaf for layer in sampler.local for leaf in layer.slot.leaves}
    drawn = [leaves[position] for position in prior.free if position not in local]
    # A convolution with a kernel for each draw is a grouped one, which is far slower.
    if convolves(network.program) or not any(leaf.ndim > 1 for leaf in drawn):
        return None
    drawn_weights = sum(leaf.size for leaf in drawn)
    affordable = math.ceil(_ACTIVATIONS_PER_DRAWN_WEIGHT * drawn_weights / activations(network.program))
    return max(_MIN_ROWS_PER_DRAW, affordable)


class _Pass:
    """One example's way through the network."""

    def __init__(
        self, forward: Forward, posterior: Posterior, example: Any, noise: Sequence[jax.Array]
    ) -> None:
        self._forward = forward
        self._posterior = posterior
        self._example = example
        self._projections = example.layers if isinstance(example, Projected) else {}
        # Each block and its standard noise: either its weights are drawn, or its layer's outputs.
        self._weight_draws: list[tuple[Block, jax.Array]] = []
        self._output_draws: dict[DenseLayer, tuple[Block, jax.Array]] = {}
        for block, standard in zip(posterior.blocks, noise, strict=True):
            layer = forward.sampler.layer_of(block)
            if layer is None:
                self._weight_draws.append((block, standard))
            else:
                self._output_draws[layer] = (block, standard)
        # The variances of the layers whose noise is held back. The program carries only their mean.
        self._variances: dict[DenseLayer, jax.Array] = {}

    def outputs(self) -> Outputs:
        network = self._forward.sampler.network
        rectifier = self._forward.rectifier
        example = self._example
        replaced = convolutions_by_patches(network, self._posterior.prior)
        for position, projection in self._projections.items():
            replaced[position] = functools.partial(_constant, projection.centre)
        if rectifier:
            replaced[rectifier.equation] = functools.partial(self._rectify, rectifier)
        if self._projections:
            # Nothing that is computed from these zeros is read, so XLA drops it.
            example = [jnp.zeros(each.aval.shape, each.aval.dtype) for each in network.inputs]
        leaves = self._posterior.leaves_with(self._weight_draws)
        mean = network.logits(leaves, example, self._perturb, replaced)

        last = next((layer for layer in self._variances if layer.last), None)
        if last is None:
            return Outputs(mean, mean, None)
        deviation = root(self._variances[last])
        _, standard = self._output_draws[last]
        return Outputs(mean + deviation * standard, mean, deviation)

    def _perturb(self, layer: DenseLayer, inputs: jax.Array) -> jax.Array | None:
        """What the posterior adds to a layer's outputs under the prior's mean, if those are sampled."""
        if layer not in self._output_draws:
            return None
        block, standard = self._output_draws[layer]
        prior = self._posterior.prior
        taper = prior.layer_of(block.slot.weights).taper
        scale = self._posterior.scale(block)
        given = self._projections.get(layer.equation) or taper.whitened_input(inputs)
        mean, variance = _moments(prior.family.stretched(block), given)
        if taper.units is not None:
            scale = scale * taper.profile(len(mean))
        if layer.last:
            inherited = self._inherited_variance(block)
            self._variances[layer] = scale**2 * variance + inherited
        elif self._forward.integrates_out(layer):
            self._variances[layer] = scale**2 * variance
        else:
            return scale * (mean + root(variance) * standard)
        return scale * mean

    def _inherited_variance(self, last: Block) -> jax.Array | int:
        """The variance that the last layer's output gets from the ReLU layer before it."""
        rectifier = self._forward.rectifier
        if rectifier is None:
            return 0
        return self._variances[rectifier.hidden] @ _mean_squares(self._posterior, last)

    def _rectify(self, rectifier: Rectifier, *operands: jax.Array) -> jax.Array:
        """Take the hidden layer's mean and variance through its ReLU."""
        before = operands[rectifier.operand]
        mean, variance = rectified_moments(before.ravel(), self._variances[rectifier.hidden])
        self._variances[rectifier.hidden] = variance
        return mean.reshape(before.shape)


def _constant(value: jax.Array, *_: jax.Array) -> jax.Array:
    return value


def _times(inputs: jax.Array, matrix: jax.Array) -> jax.Array:
    """Multiply by a matrix whose extra row, if it has one, is a bias. Appending a 1 would cost a copy."""
    product = inputs @ matrix[: len(inputs)]
    return product if len(matrix) == len(inputs) else product + matrix[-1]


def along_and_outside(basis: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An input's coordinates in the basis, and the squared length of the rest."""
    along = _times(inputs, basis)
    biases = len(basis) - len(inputs)
    return along, jax.nn.relu(jnp.sum(inputs**2) + biases - jnp.sum(along**2))


def _moments(block: Block, given: Any) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of a layer's outputs, from its whitened input or that input's `Projection`.

    It does without the guards of `Block.moments`. Units that the block lacks keep the prior's noise.
    """
    if block.basis is None:
        mean = _times(given, block.shift)
        variance = _times(given**2, jnp.exp(block.log_ratio))
        squared_length = jnp.sum(given**2) + (block.slot.bias is not None)
    else:
        along, outside = given[1:] if isinstance(given, Projection) else along_and_outside(block.basis, given)
        mean = along @ block.shift
        variance = along**2 @ jnp.exp(block.log_ratio) + outside
        squared_length = jnp.sum(along**2) + outside
    silent_units = block.noise_shape[1] - len(mean)
    if not silent_units:
        return mean, variance
    untrained = jnp.full(silent_units, jax.lax.stop_gradient(squared_length))
    return jnp.pad(mean, (0, silent_units)), jnp.concatenate([variance, untrained])


def _mean_squares(posterior: Posterior, block: Block) -> jax.Array:
    """E[w²] for each weight of a layer that has one output, its bias aside."""
    no_noise = jnp.zeros(block.noise_shape, jnp.float32)
    mean = posterior.leaves_with([(block, no_noise)])[block.slot.weights]
    log_ratio = posterior.prior.family.stretched(block).log_ratio[:, 0]
    # Each weight's variance over the prior's.
    ratio = jnp.exp(log_ratio) if block.basis is None else 1 + block.basis**2 @ jnp.expm1(log_ratio)
    return mean.ravel() ** 2 + posterior.scale(block) ** 2 * ratio[: mean.size]
