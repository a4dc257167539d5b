"""The directions along which a dense layer's posterior may differ from the prior."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import check_choice, check_count
from nonvacuous.families.taper import Taper
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.features import Batch, row_bytes, row_count, taken
from nonvacuous.proof.dense import DenseLayer
from nonvacuous.proof.network import Network

_MAX_ROWS = 16_384
_MAX_BYTES = 1 << 26
_ROWS_AT_ONCE = 2048
# The second moment of more inputs than this takes too long to diagonalise.
_MAX_INPUTS = 4097


@dataclass(frozen=True)
class Eigenbasis:
    """A posterior that is diagonal in the eigenvectors of a dense layer's input second moment.

    Inputs vary little along most of those, so the weights there can keep the prior's noise at no cost.
    Layers with over 4,096 inputs, and parameters outside dense layers, stay diagonal in their own axes.

    Attributes:
        directions: How many of the leading eigenvectors are trained; None for all of them.
        layers: "first" rotates the layers that read the example, and "all" every dense layer.

    >>> import nonvacuous as nv
    >>> nv.Eigenbasis(None, "all")
    Eigenbasis(directions=None, layers='all')
    """

    directions: int | None = 100
    layers: Literal["first", "all"] = "first"

    def __post_init__(self) -> None:
        check_choice("layers", self.layers, ("first", "all"))
        if self.directions is not None:
            check_count("directions", self.directions)

    def covers(self, layer: DenseLayer, leaves: Sequence[Any]) -> bool:
        """Whether this layer gets a basis."""
        return (layer.first or self.layers == "all") and layer.slot.shape(leaves)[0] <= _MAX_INPUTS

    def measure(
        self,
        network: Network,
        layer: DenseLayer,
        taper: Taper,
        leaves: Sequence[jax.Array],
        rows: Batch,
    ) -> jax.Array:
        """Orthonormal columns, from the layer's whitened inputs when the network has the given weights."""
        inputs = layer.slot.shape(leaves)[0]
        moment = np.zeros((inputs, inputs), np.float64)
        for start in range(0, row_count(rows), _ROWS_AT_ONCE):
            x = taken(rows, slice(start, start + _ROWS_AT_ONCE))
            moment += np.asarray(_second_moment(network, layer, taper, leaves, x))
        _, vectors = np.linalg.eigh(np.nan_to_num(moment, posinf=0, neginf=0))
        leading = vectors[:, ::-1][:, : self.directions]
        return jnp.asarray(leading.astype(np.float32))


def sampled_rows(examples: Examples) -> Batch:
    """A fixed random choice of rows, enough for a basis. Data is often sorted, so not the first."""
    n = len(examples.y)
    wanted = min(n, _MAX_ROWS, max(1, _MAX_BYTES // row_bytes(examples.x)))
    rows = np.random.default_rng(0).choice(n, wanted, replace=False)
    return examples.take(np.sort(rows)).x


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _second_moment(
    network: Network, layer: DenseLayer, taper: Taper, leaves: Sequence[jax.Array], x: Batch
) -> jax.Array:
    """Σ uuᵀ over a batch, where u is the direction of the layer's whitened input."""

    def inputs_of(example: Any) -> jax.Array:
        seen: dict[int, jax.Array] = {}

        def note(each: DenseLayer, inputs: jax.Array) -> None:
            seen[each.equation] = inputs

        network.logits(leaves, example, note)
        inputs = taper.whitened_input(seen[layer.equation])
        return inputs if layer.slot.bias is None else jnp.append(inputs, 1)

    inputs = jax.vmap(inputs_of)(x)
    # A ReLU network's decision hardly depends on an input's length, so only its direction counts.
    lengths = jnp.linalg.norm(inputs, axis=1, keepdims=True)
    unit = inputs / jnp.where(lengths > 0, lengths, 1)
    return unit.T @ unit
