"""BERT and DINOv2 as Flax modules, and low-rank adapters inside BERT."""

import math
from collections.abc import Callable, Mapping
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from numpy.typing import NDArray

from nonvacuous.inputs.pretraining import Preparation, Pretraining

Adapters = Mapping[str, Callable[[jax.Array], jax.Array]]
"""What is added to a layer's "query" and "value", as functions of its input."""

# An adapter's output is scaled down, so that a prior's first variance, 1, hardly disturbs the encoder.
_ADAPTER_GAIN = 0.01


class Config(msgspec.Struct, frozen=True):
    """What is read of a checkpoint's `config.json`. Its literals are all that these modules compute."""

    model_type: Literal["bert", "dinov2"]
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    use_swiglu_ffn: Literal[False] = False
    intermediate_size: int = 0
    mlp_ratio: int = 4
    vocab_size: int = 0
    max_position_embeddings: int = 0
    pad_token_id: int = 0
    image_size: int = 224
    patch_size: int = 14

    @property
    def reads_text(self) -> bool:
        return self.model_type == "bert"

    @property
    def inner_size(self) -> int:
        """The width of the feed-forward networks."""
        return self.intermediate_size if self.reads_text else self.mlp_ratio * self.hidden_size

    def padding(self, preparation: Preparation) -> int:
        """The token that pads a text."""
        return self.pad_token_id if preparation.padding is None else preparation.padding

    def norm(self, name: str) -> nn.LayerNorm:
        return nn.LayerNorm(self.layer_norm_eps, use_fast_variance=False, name=name)


class _Layer(nn.Module):
    """Self-attention and a feed-forward network. DINOv2 normalises before each, and BERT after."""

    config: Config
    first_only: bool = False
    """Whether only the first position's output is wanted, which saves DINOv2 most of its last layer."""

    @nn.compact
    def __call__(self, x: jax.Array, present: jax.Array | None, adapters: Adapters) -> jax.Array:
        first_norm = self.config.norm("first_norm")
        second_norm = self.config.norm("second_norm")
        if self.config.reads_text:
            x = first_norm(x + self._attention(x, present, adapters))
            return jnp.asarray(second_norm(x + self._feed_forward(x)))
        x = self._wanted(x) + self._attention(first_norm(x), present, adapters)
        return x + self._feed_forward(second_norm(x))

    @nn.nowrap
    def _wanted(self, x: jax.Array) -> jax.Array:
        return x[:, :1] if self.first_only else x

    @nn.nowrap
    def _attention(self, x: jax.Array, present: jax.Array | None, adapters: Adapters) -> jax.Array:
        """Multi-head attention over the positions that are `present`, which by default all are."""
        width = x.shape[2]

        def heads(name: str, x: jax.Array) -> jax.Array:
            projected = nn.Dense(width, name=name)(x)
            if name in adapters:
                projected += adapters[name](x)
            return projected.reshape(*x.shape[:2], self.config.num_attention_heads, -1).swapaxes(1, 2)

        query = heads("query", self._wanted(x))
        key = heads("key", x)
        value = heads("value", x)
        scores = query / math.sqrt(query.shape[3]) @ key.swapaxes(2, 3)
        if present is not None:
            scores = jnp.where(present[:, None, None], scores, -1e30)
        attended = (nn.softmax(scores) @ value).swapaxes(1, 2)
        return nn.Dense(width, name="mixed")(attended.reshape(len(x), -1, width))

    @nn.nowrap
    def _feed_forward(self, x: jax.Array) -> jax.Array:
        inner = nn.Dense(self.config.inner_size, name="widened")(x)
        gelu = inner * (1 + jax.lax.erf(inner / math.sqrt(2))) / 2
        return nn.Dense(x.shape[2], name="narrowed")(gelu)


class Bert(nn.Module):
    """Maps padded tokens to their pooled last hidden states (Devlin et al. 2019)."""

    config: Config
    preparation: Preparation

    @nn.compact
    def __call__(self, tokens: jax.Array, adapters: Mapping[int, Adapters] | None = None) -> jax.Array:
        config = self.config
        present = tokens != config.padding(self.preparation)
        positions = self.param(
            "positions", nn.initializers.zeros, (config.max_position_embeddings, config.hidden_size)
        )
        words = nn.Embed(config.vocab_size, config.hidden_size, name="words")(tokens)
        x = config.norm("norm")(words + positions[: tokens.shape[1]])
        adapters = adapters or {}
        for depth in range(config.num_hidden_layers):
            x = _Layer(config, name=f"layer_{depth}")(x, present, adapters.get(depth, {}))
        if self.preparation.pooling == "cls":
            return jnp.asarray(x[:, 0])
        if self.preparation.pooling == "max":
            return jnp.max(x, axis=1, where=present[:, :, None], initial=-jnp.inf)
        return jnp.sum(x * present[:, :, None], axis=1) / present.sum(axis=1, keepdims=True)


class Dinov2(nn.Module):
    """Maps RGB images, resized to `size` pixels a side, to their class token (Oquab et al. 2024)."""

    config: Config
    preparation: Preparation
    size: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        config = self.config
        patches = self._patches(images)
        positions = self._positions()
        class_token = self.param("class_token", nn.initializers.zeros, (config.hidden_size,))
        class_tokens = jnp.broadcast_to(class_token, (len(images), 1, config.hidden_size))
        patch_tokens = nn.Dense(config.hidden_size, name="patches")(patches) + positions
        x = jnp.concatenate([class_tokens, patch_tokens], axis=1)
        for depth in range(config.num_hidden_layers):
            is_last = depth == config.num_hidden_layers - 1
            x = _Layer(config, first_only=is_last, name=f"layer_{depth}")(x, present=None, adapters={})
        return jnp.asarray(config.norm("norm")(x[:, 0]))

    @nn.nowrap
    def _patches(self, images: jax.Array) -> jax.Array:
        """Resize, normalise and cut the images: (rows, patches, the numbers in a patch)."""
        rows = len(images)
        patch = self.config.patch_size
        side = self.size // patch
        mean, std = np.array([self.preparation.mean, self.preparation.std], np.float32)
        resized = jax.image.resize(images, (rows, self.size, self.size, 3), "cubic")
        pixels: jax.Array = (resized - mean) / std
        return pixels.reshape(rows, side, patch, side, patch, 3).swapaxes(2, 3).reshape(rows, side**2, -1)

    @nn.nowrap
    def _positions(self) -> jax.Array:
        """The position embeddings, resampled from the checkpoint's grid of patches to this size's."""
        config = self.config
        stored_side = config.image_size // config.patch_size
        stored = self.param(
            "positions", nn.initializers.zeros, (stored_side, stored_side, config.hidden_size)
        )
        resampling = _bicubic(stored_side, self.size // config.patch_size)
        return jnp.einsum("ia,jb,abw->ijw", resampling, resampling, stored).reshape(-1, config.hidden_size)


def _bicubic(old: int, new: int) -> NDArray[np.float32]:
    """The matrix that resamples by Keys's kernel with a = −3/4, as PyTorch does. JAX's has a = −1/2."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    distance = np.abs(taps - centres)
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (distance - 1) * (distance - 2) ** 2
    weights = np.where(distance <= 1, near, far)
    picked = np.eye(old)[taps.clip(0, old - 1).astype(int)]
    return np.asarray(np.einsum("nk,nko->no", weights, picked), np.float32)


class _LowRank(nn.Module):
    """The update x·A·B of Hu et al. (2022). B starts at 0, so the encoder starts as it was pretrained."""

    rank: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        down = nn.Dense(self.rank, use_bias=False, name="down")
        up = nn.Dense(x.shape[-1], use_bias=False, kernel_init=nn.initializers.zeros, name="up")
        return _ADAPTER_GAIN * up(down(x))


class Adapted(nn.Module):
    """BERT with adapters on the query and value of its last `layers`, and a dense layer over its output."""

    config: Config
    pretraining: Pretraining
    outputs: int
    rank: int
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        depths = range(self.config.num_hidden_layers)[-self.layers :]
        adapters = {
            depth: {name: _LowRank(self.rank, name=f"{name}_{depth}") for name in ("query", "value")}
            for depth in depths
        }
        backbone = Bert(self.config, self.pretraining.preparation, name="backbone")
        return nn.Dense(self.outputs, name="head")(backbone(tokens, adapters))
