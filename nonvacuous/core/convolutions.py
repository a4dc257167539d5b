"""A convolution as the product of its input's patches with its kernel.

When each trial has a kernel of its own, `vmap` makes a convolution a grouped one, which is about half as fast
as a batch of matrix products. In training on a CPU, a convolution's gradient is slow too. The sums are
the same.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var

from nonvacuous.core.programs import equations

# The patches take memory that the budget for activations does not count.
_MAX_INPUTS_PER_FILTER = 16
# Training keeps all of an example's patches for the gradient. They may hold so many numbers.
_MAX_KEPT_FLOATS = 1 << 19


def drawn_convolutions(jaxpr: Jaxpr, drawn: Collection[Var]) -> dict[int, Callable[..., jax.Array]]:
    """By its position, a function to run in place of each plain float32 convolution with a `drawn` kernel."""
    return {
        position: functools.partial(_by_patches, equation.params)
        for position, equation in enumerate(jaxpr.eqns)
        if equation.primitive.name == "conv_general_dilated" and _gains_by_patches(equation, drawn)
    }


def trained_convolutions(jaxpr: Jaxpr, drawn: Collection[Var]) -> dict[int, Callable[..., jax.Array]]:
    """Like `drawn_convolutions`, for training. It replaces all or none, and only on a CPU.

    One convolution that is left would keep the steps out of a compiled loop.
    """
    by_patches = drawn_convolutions(jaxpr, drawn)
    every = [each for each in equations(jaxpr) if each.primitive.name == "conv_general_dilated"]
    if len(by_patches) < len(every) or sum(map(_patch_floats, every)) > _MAX_KEPT_FLOATS:
        return {}
    replaced: dict[int, Callable[..., jax.Array]] = {}
    for position, on_a_cpu in by_patches.items():
        equation = jaxpr.eqns[position]
        elsewhere = functools.partial(equation.primitive.bind, **equation.params)
        replaced[position] = functools.partial(jax.lax.platform_dependent, cpu=on_a_cpu, default=elsewhere)
    return replaced


def _patch_floats(equation: Any) -> int:
    kernel = equation.invars[1].aval
    filters = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
    return int(equation.outvars[0].aval.size * kernel.size // filters**2)


def _gains_by_patches(equation: Any, drawn: Collection[Var]) -> bool:
    _, kernel = equation.invars
    params = equation.params
    filters = kernel.aval.shape[params["dimension_numbers"].rhs_spec[0]]
    is_drawn = isinstance(kernel, Var) and kernel in drawn
    is_plain = params["feature_group_count"] == params["batch_group_count"] == 1 and kernel.aval.ndim > 2
    is_small = 0 < kernel.aval.size <= _MAX_INPUTS_PER_FILTER * filters**2
    is_float32 = all(each.aval.dtype == np.float32 for each in (*equation.invars, *equation.outvars))
    return is_drawn and is_plain and is_small and is_float32


def _by_patches(params: dict[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    input_axes, kernel_axes, output_axes = params["dimension_numbers"]
    batch, channel, *sides = input_axes
    filter_axis, feature_axis, *window = kernel_axes
    rank = len(sides)
    x = x.transpose(batch, *sides, channel)
    kernel = kernel.transpose(*window, feature_axis, filter_axis)

    edges = [(*edge, gap - 1) for edge, gap in zip(params["padding"], params["lhs_dilation"], strict=True)]
    x = jax.lax.pad(x, np.float32(0), [(0, 0, 0), *edges, (0, 0, 0)])

    # Along each side, a patch's entries lie at its start plus the kernel's offsets.
    offsets = [gap * np.arange(kernel.shape[axis]) for axis, gap in enumerate(params["rhs_dilation"])]
    starts = [
        np.arange(0, x.shape[1 + axis] - offsets[axis][-1], stride)
        for axis, stride in enumerate(params["window_strides"])
    ]
    grid = np.ix_(*starts, *offsets)
    patches = x[:, *(start + offset for start, offset in zip(grid[:rank], grid[rank:], strict=True))]

    rows = patches.reshape(*patches.shape[: 1 + rank], math.prod(kernel.shape[:-1]))
    product = jnp.matmul(rows, kernel.reshape(-1, kernel.shape[-1]), precision=params["precision"])
    output_batch, output_channel, *output_sides = output_axes
    return jnp.moveaxis(product, range(rank + 2), (output_batch, *output_sides, output_channel))
