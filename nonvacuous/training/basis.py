"""The directions along which a kernel's posterior may differ from the prior."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from numpy.typing import NDArray

from nonvacuous.core.errors import check_choice, check_count
from nonvacuous.families.taper import Layer, Taper
from nonvacuous.inputs.equinox import is_equinox
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.features import Batch, row_bytes, row_count, taken
from nonvacuous.proof.dense import DenseLayer
from nonvacuous.proof.network import Network
from nonvacuous.proof.posterior import Slot, as_matrix
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import layers_under

_MAX_ROWS = 16_384
_MAX_BYTES = 1 << 26
_ROWS_AT_ONCE = 2048
# The second moment of more inputs than this takes too long to diagonalise.
_MAX_INPUTS = 4097
# A shared kernel's basis is measured from the gradients of so many batches of so many rows.
_GRADIENTS = 128
_ROWS_PER_GRADIENT = 16
_LOOKUPS = ("gather", "dynamic_slice")


@dataclass(frozen=True)
class Eigenbasis:
    """A posterior that is diagonal in the eigenvectors of a layer's input second moment.

    Inputs vary little along most of those, so the weights there can keep the prior's noise at no cost.
    Layers with over 4,096 inputs, and all other parameters, stay diagonal in their own axes.

    Attributes:
        directions: How many of the leading eigenvectors are trained; None for all of them.
        layers: "first" rotates the dense layers that read the example, and "all" every dense layer that is
            applied to one vector. "kernels" adds those that are shared over positions or time, and
            convolutions; `fit` then measures the bases again as training changes the layers' inputs.

    >>> import nonvacuous as nv
    >>> nv.Eigenbasis(None, "all")
    Eigenbasis(directions=None, layers='all')
    """

    directions: int | None = 100
    layers: Literal["first", "all", "kernels"] = "first"

    def __post_init__(self) -> None:
        check_choice("layers", self.layers, ("first", "all", "kernels"))
        if self.directions is not None:
            check_count("directions", self.directions)

    def dense_layers(self, network: Network, prior: Prior) -> list[DenseLayer]:
        """The dense layers that get a basis."""
        leaves = jax.tree.leaves(prior.mean)
        wanted = (layer for layer in layers_under(prior, network) if layer.first or self.layers != "first")
        return [layer for layer in wanted if layer.slot.shape(leaves)[0] <= _MAX_INPUTS]

    def shared_kernels(self, network: Network, prior: Prior) -> list[Slot]:
        """The other kernels that get one."""
        if self.layers != "kernels":
            return []
        leaves = jax.tree.leaves(prior.mean)
        kernels = _other_kernels(network, prior)
        return [slot for slot in kernels if 1 < math.prod(slot.shape(leaves)[:-1]) <= _MAX_INPUTS]

    def of_dense_layer(
        self, network: Network, layer: DenseLayer, prior: Prior, leaves: Sequence[jax.Array], rows: Batch
    ) -> jax.Array:
        """Measure a basis from the layer's whitened inputs, when the network has the given weights."""
        taper = prior.layer_of(layer.slot.weights).taper
        inputs = layer.slot.shape(leaves)[0]
        moment = np.zeros((inputs, inputs), np.float64)
        for start in range(0, row_count(rows), _ROWS_AT_ONCE):
            x = taken(rows, slice(start, start + _ROWS_AT_ONCE))
            moment += np.asarray(_second_moment(network, layer, taper, leaves, x))
        return self._leading_eigenvectors(moment)

    def of_shared_kernels(
        self, network: Network, slots: Sequence[Slot], prior: Prior, leaves: Sequence[jax.Array], rows: Batch
    ) -> list[jax.Array]:
        """Measure each kernel's basis from the gradients G of random sums of logits.

        G is a sum of outer products with the kernel's inputs, wherever the kernel is used. So GGᵀ has the
        mean of their second moment, weighted by how much each use moves the logits.
        """
        if not slots:
            return []
        layers = tuple(prior.layer_of(slot.weights) for slot in slots)
        generator = np.random.default_rng(0)
        moments = [np.zeros(())] * len(slots)
        for _ in range(_GRADIENTS):
            x = taken(rows, generator.integers(row_count(rows), size=_ROWS_PER_GRADIENT))
            factors = generator.standard_normal((_ROWS_PER_GRADIENT, network.outputs), np.float32)
            added = _gradient_moments(network, tuple(slots), layers, leaves, x, factors)
            moments = [moment + np.asarray(each) for moment, each in zip(moments, added, strict=True)]
        return [self._leading_eigenvectors(moment) for moment in moments]

    def _leading_eigenvectors(self, moment: NDArray[Any]) -> jax.Array:
        _, vectors = np.linalg.eigh(np.nan_to_num(moment.astype(np.float64), posinf=0, neginf=0))
        leading = vectors[:, ::-1][:, : self.directions]
        return jnp.asarray(leading.astype(np.float32))


def _other_kernels(network: Network, prior: Prior) -> list[Slot]:
    """The free matrices and filters that belong to no dense layer, apart from embeddings.

    An embedding's rows are looked up, and a rare token's would lie outside any few directions.
    """
    dense = {leaf for layer in network.layers for leaf in layer.slot.leaves}
    # Equinox stores a kernel with its outputs first, and Flax with them last.
    transposed = is_equinox(prior.mean)
    jaxpr = network.program.jaxpr
    looked_up = _looked_up(jaxpr)
    leaves = jax.tree.leaves(prior.mean)
    others = [at for at in prior.free if at not in dense and at not in looked_up]
    return [Slot(at, transposed=transposed) for at in others if leaves[at].ndim > 1 and leaves[at].size]


def _looked_up(jaxpr: Jaxpr) -> set[int]:
    """The positions of the arguments whose rows are looked up, perhaps in another type or inside a loop."""
    # A constant among the operands cannot be hashed, so variables are known by their ids.
    tables: set[int] = set()
    for equation in reversed(jaxpr.eqns):
        name = equation.primitive.name
        if name in _LOOKUPS or (name == "convert_element_type" and id(equation.outvars[0]) in tables):
            tables.add(id(equation.invars[0]))
        for inner in _nested_in(equation):
            # A loop, a branch or a call hands its last operands to the program inside it.
            operands = equation.invars[len(equation.invars) - len(inner.invars) :]
            if len(operands) == len(inner.invars):
                tables.update(id(operands[position]) for position in _looked_up(inner))
    return {position for position, argument in enumerate(jaxpr.invars) if id(argument) in tables}


def _nested_in(equation: JaxprEqn) -> list[Jaxpr]:
    programs = (each for each in jax.tree.leaves(list(equation.params.values())) if hasattr(each, "eqns"))
    return [getattr(each, "jaxpr", each) for each in programs]


def sampled_examples(examples: Examples, max_rows: int = _MAX_ROWS) -> Examples:
    """A fixed random choice of rows, enough for a basis. Data is often sorted, so not the first."""
    n = len(examples.y)
    wanted = min(n, max_rows, max(1, _MAX_BYTES // row_bytes(examples.x)))
    rows = np.random.default_rng(0).choice(n, wanted, replace=False)
    return examples.take(np.sort(rows))


@functools.partial(jax.jit, static_argnums=(0, 1))
def layer_inputs(network: Network, layer: DenseLayer, leaves: Sequence[jax.Array], x: Batch) -> jax.Array:
    """A dense layer's input vector for each row of a batch, when the network has the given weights."""

    def of(example: Any) -> jax.Array:
        seen: dict[int, jax.Array] = {}

        def note(each: DenseLayer, inputs: jax.Array) -> None:
            seen[each.equation] = inputs

        network.logits(leaves, example, note)
        return seen[layer.equation]

    return jax.vmap(of)(x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _second_moment(
    network: Network, layer: DenseLayer, taper: Taper, leaves: Sequence[jax.Array], x: Batch
) -> jax.Array:
    """Σ uuᵀ over a batch, where u is the direction of the layer's whitened input."""
    inputs = jax.vmap(taper.whitened_input)(layer_inputs(network, layer, leaves, x))
    if layer.slot.bias is not None:
        inputs = jnp.pad(inputs, ((0, 0), (0, 1)), constant_values=1)
    # A ReLU network's decision hardly depends on an input's length, so only its direction counts.
    lengths = jnp.linalg.norm(inputs, axis=1, keepdims=True)
    unit = inputs / jnp.where(lengths > 0, lengths, 1)
    return unit.T @ unit


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _gradient_moments(
    network: Network,
    slots: tuple[Slot, ...],
    layers: tuple[Layer, ...],
    leaves: Sequence[jax.Array],
    x: Batch,
    factors: jax.Array,
) -> list[jax.Array]:
    """GGᵀ for each slot, where G is the direction of the gradient of Σ factors·logits in whitened weights."""

    def weighted_logits(moves: list[jax.Array]) -> jax.Array:
        moved = list(leaves)
        for slot, layer, move in zip(slots, layers, moves, strict=True):
            moved[slot.weights] += layer.coloured(slot.scatter(move, leaves)[slot.weights])
        return jnp.sum(factors * jax.vmap(network.logits, (None, 0))(moved, x))

    at_rest = [as_matrix(jnp.zeros(slot.shape(leaves), jnp.float32)) for slot in slots]
    gradients = jax.grad(weighted_logits)(at_rest)
    return [each @ each.T / jnp.maximum(jnp.sum(each**2), 1e-30) for each in gradients]
