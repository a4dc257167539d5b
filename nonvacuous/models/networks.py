"""The paper's fully connected network, and a small convolutional one."""

import dataclasses
import numbers
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from nonvacuous.core.errors import InputError, check_choice, check_count, check_flag, checked_amount
from nonvacuous.models.images import with_channels

_POOLINGS = ("average", "max")

STORED_IF_SET = {"optional": True}
"""Marks a model's setting that its description leaves out while it has the default."""


class MLP(nn.Module):
    """A ReLU network, initialised as in Dziugaite and Roy (2017). Examples of any shape are flattened.

    Weights are normal with scale 0.04, cut at two standard deviations. The first layer's biases are 0.1 and
    the others 0.

    Attributes:
        hidden: The width of each hidden layer.
        outputs: 1 for a quantity, or for two classes told apart by its sign; otherwise the number of classes.
        bias: Whether the layers have biases.
        centre: Is added to the outputs, so that a quantity keeps its own units. It must be known beforehand.
        scale: Multiplies the last layer's outputs first. `Prior.learn` needs neither this nor `centre`.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> model = nv.MLP(hidden=(8,), outputs=10)
    >>> jax.eval_shape(model.init_with_output, jax.random.key(0), np.ones((2, 28, 28)))[0].shape
    (2, 10)
    """

    hidden: tuple[int, ...] = (600,)
    outputs: int = 1
    bias: bool = True
    centre: float = dataclasses.field(default=0.0, kw_only=True, metadata=STORED_IF_SET)
    scale: float = dataclasses.field(default=1.0, kw_only=True, metadata=STORED_IF_SET)

    def __post_init__(self) -> None:
        self.hidden = _checked_widths("hidden", self.hidden)
        check_count("A layer's width", self.outputs)
        self.outputs = int(self.outputs)
        check_flag("bias", self.bias)
        if not (isinstance(self.centre, numbers.Real) and abs(self.centre) <= 1e30):
            raise InputError(f"centre must be a finite number, not {self.centre!r}.")
        self.centre = float(self.centre)
        self.scale = checked_amount("scale", self.scale)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(x.shape[0], -1)
        for depth, width in enumerate((*self.hidden, self.outputs)):
            if depth > 0:
                x = nn.relu(x)
            bias_init = nn.initializers.constant(0.1 if depth == 0 else 0.0)
            x = nn.Dense(width, use_bias=self.bias, kernel_init=_kernel_init, bias_init=bias_init)(x)
        if self.centre == 0 and self.scale == 1:
            return x
        return self.centre + self.scale * x


def _kernel_init(key: jax.Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> jax.Array:
    return 0.04 * jax.random.truncated_normal(key, -2, 2, shape, dtype)


def _checked_widths(name: str, widths: Any) -> tuple[int, ...]:
    if not isinstance(widths, tuple | list):
        raise InputError(f"{name} must list the layers' widths, such as (600,), not {widths!r}.")
    for width in widths:
        check_count("A layer's width", width)
    return tuple(map(int, widths))


class CNN(nn.Module):
    """Convolutions without padding, each with a ReLU and pooling, then dense layers.

    An example is an image of shape (height, width) or (height, width, channels).

    The defaults were tuned on MNIST. On MNIST, give the prior `candidates=2**64`.

    Attributes:
        filters: How many each convolution has.
        hidden: The width of each hidden dense layer.
        outputs: 1 for two classes, told apart by its sign; otherwise the number of classes.
        size: The side of a filter.
        stride: The distance between its positions.
        pool: The side of the squares that are pooled; 1 for none. Rows and columns left over are dropped.
        pooling: "average" or "max".

    >>> import jax, numpy as np, nonvacuous as nv
    >>> model = nv.CNN(outputs=10)
    >>> jax.eval_shape(model.init_with_output, jax.random.key(0), np.ones((2, 28, 28)))[0].shape
    (2, 10)
    """

    filters: tuple[int, ...] = (12,)
    hidden: tuple[int, ...] = (32,)
    outputs: int = 1
    size: int = 6
    stride: int = 2
    pool: int = 3
    pooling: str = "average"

    def __post_init__(self) -> None:
        self.filters = _checked_widths("filters", self.filters)
        self.hidden = _checked_widths("hidden", self.hidden)
        for name in ("outputs", "size", "stride", "pool"):
            check_count(name, getattr(self, name))
            setattr(self, name, int(getattr(self, name)))
        check_choice("pooling", self.pooling, _POOLINGS)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = with_channels(x)
        for depth, filters in enumerate(self.filters):
            if min(x.shape[1:3]) < self.size + (self.pool - 1) * self.stride:
                raise InputError(f"The image is too small: Conv_{depth} would get {x.shape[1:3]} pixels.")
            x = nn.Conv(filters, (self.size, self.size), strides=self.stride, padding="VALID")(x)
            x = self._pooled(nn.relu(x))
        x = x.reshape(x.shape[0], -1)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.outputs)(x)

    def _pooled(self, x: jax.Array) -> jax.Array:
        # On a CPU, a reduction over reshaped axes has a far quicker gradient than one over windows.
        height, width = (side // self.pool for side in x.shape[1:3])
        cropped = x[:, : height * self.pool, : width * self.pool]
        squares = cropped.reshape(x.shape[0], height, self.pool, width, self.pool, -1)
        return squares.max(axis=(2, 4)) if self.pooling == "max" else squares.mean(axis=(2, 4))
