"""A convolution as the product of its input's patches with its kernel.

When each trial has a kernel of its own, `vmap` makes a convolution a grouped one, which is about half as fast
as a batch of matrix products. The sums are the same.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var

from nonvacuous.proof.dense import Graph

# The patches take memory that the budget for activations does not count.
_MAX_INPUTS_PER_FILTER = 16


def drawn_convolutions(jaxpr: Jaxpr, free: Collection[int]) -> dict[int, Callable[..., jax.Array]]:
    """By its position, a function to run in place of each plain float32 convolution with a drawn kernel."""
    drawn = Graph(jaxpr, free).random
    found: dict[int, Callable[..., jax.Array]] = {}
    for position, equation in enumerate(jaxpr.eqns):
        if equation.primitive.name != "conv_general_dilated":
            continue
        values: list[Any] = [*equation.invars, *equation.outvars]
        kernel, params, types = values[1], equation.params, {each.aval.dtype for each in values}
        filters = kernel.aval.shape[params["dimension_numbers"].rhs_spec[0]]
        plain = params["feature_group_count"] == params["batch_group_count"] == 1 and kernel.aval.ndim > 2
        small = 0 < kernel.aval.size <= _MAX_INPUTS_PER_FILTER * filters**2
        if isinstance(kernel, Var) and kernel in drawn and plain and small and types == {np.dtype("float32")}:
            found[position] = functools.partial(_by_patches, params)
    return found


def _by_patches(params: dict[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    (batch, channel, *sides), (output, feature, *window), result = params["dimension_numbers"]
    x, kernel = x.transpose(batch, *sides, channel), kernel.transpose(*window, feature, output)
    edges = [(*edge, gap - 1) for edge, gap in zip(params["padding"], params["lhs_dilation"], strict=True)]
    x, rank = jax.lax.pad(x, np.float32(0), [(0, 0, 0), *edges, (0, 0, 0)]), len(sides)
    offsets = [gap * np.arange(kernel.shape[axis]) for axis, gap in enumerate(params["rhs_dilation"])]
    strides = enumerate(params["window_strides"])
    starts = [np.arange(0, x.shape[1 + axis] - offsets[axis][-1], stride) for axis, stride in strides]
    grid = np.ix_(*starts, *offsets)
    patches = x[:, *(start + offset for start, offset in zip(grid[:rank], grid[rank:], strict=True))]
    rows = patches.reshape(*patches.shape[: 1 + rank], math.prod(kernel.shape[:-1]))
    product = jnp.matmul(rows, kernel.reshape(-1, kernel.shape[-1]), precision=params["precision"])
    return jnp.moveaxis(product, range(rank + 2), (result[0], *result[2:], result[1]))
