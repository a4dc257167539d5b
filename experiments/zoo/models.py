"""Ordinary Flax models for images of 28 × 28 pixels in ten classes, written as a user would write them."""

import flax.linen as nn
import jax

CLASSES = 10


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in (256, 128):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(CLASSES)(x)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x[..., None]
        for filters in (8, 16):
            x = nn.relu(nn.Conv(filters, (5, 5), padding="VALID")(x))
            x = nn.avg_pool(x, (2, 2), (2, 2))
        last = nn.Dense(CLASSES)
        return last(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


class Recurrent(nn.Module):
    """A GRU that reads two rows of pixels at a time."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        last = nn.Dense(CLASSES)
        states = nn.RNN(nn.GRUCell(48))(x.reshape(len(x), 14, 56))
        return last(states[:, -1])  # type: ignore[call-overload]


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(32)(_patches(x))
        x += self.param("positions", nn.initializers.normal(0.02), (16, 32))
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            x += _feed_forward(nn.LayerNorm()(x), 64)
        return nn.Dense(CLASSES)(nn.LayerNorm()(x).mean(axis=1))


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(128)(x.reshape(len(x), -1))
        for _ in range(3):
            x += _feed_forward(nn.LayerNorm()(x), 128)
        return nn.Dense(CLASSES)(nn.LayerNorm()(x))


class Mixer(nn.Module):
    """Dense layers that mix the patches and their channels in turns."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(32)(_patches(x))
        for _ in range(2):
            x += _feed_forward(nn.LayerNorm()(x).swapaxes(1, 2), 32).swapaxes(1, 2)
            x += _feed_forward(nn.LayerNorm()(x), 64)
        return nn.Dense(CLASSES)(nn.LayerNorm()(x).mean(axis=1))


def _patches(images: jax.Array) -> jax.Array:
    """Cut each image into 16 squares of 49 pixels."""
    return images.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49)


def _feed_forward(x: jax.Array, width: int) -> jax.Array:
    back = nn.Dense(x.shape[-1])
    return back(nn.gelu(nn.Dense(width)(x)))


MODELS = {
    model.__name__: model for model in (Perceptron, Convolutional, Recurrent, Transformer, Residual, Mixer)
}
