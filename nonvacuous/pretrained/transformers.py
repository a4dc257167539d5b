"""BERT and DINOv2 as Flax modules, with low-rank adapters, and where a checkpoint keeps their weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax.traverse_util import unflatten_dict
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError
from nonvacuous.core.trees import Params
from nonvacuous.inputs.pretraining import Preparation, Pretraining

Adapters = Mapping[str, Callable[[jax.Array], jax.Array]]
"""What is added to a layer's "query" and "value", as functions of its input."""
Weights = Mapping[str, NDArray[Any]]

# An adapter's output is scaled down, so that a prior's first variance, 1, hardly disturbs the encoder.
_GAIN = 0.01
# Ours, and then the names in BERT's and in DINOv2's checkpoints.
_NAMES = (
    ("query", "attention.self.query", "attention.attention.query"),
    ("key", "attention.self.key", "attention.attention.key"),
    ("value", "attention.self.value", "attention.attention.value"),
    ("mixed", "attention.output.dense", "attention.output.dense"),
    ("first_norm", "attention.output.LayerNorm", "norm1"),
    ("widened", "intermediate.dense", "mlp.fc1"),
    ("narrowed", "output.dense", "mlp.fc2"),
    ("second_norm", "output.LayerNorm", "norm2"),
)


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
    def inner_size(self) -> int:
        return self.intermediate_size if self.model_type == "bert" else self.mlp_ratio * self.hidden_size

    def padding(self, preparation: Preparation) -> int:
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
        first, second = map(self.config.norm, ("first_norm", "second_norm"))
        if self.config.model_type == "bert":
            x = first(x + self._attention(x, present, adapters))
            return jnp.asarray(second(x + self._feed_forward(x)))
        x = self._wanted(x) + self._attention(first(x), present, adapters)
        return x + self._feed_forward(second(x))

    @nn.nowrap
    def _wanted(self, x: jax.Array) -> jax.Array:
        return x[:, :1] if self.first_only else x

    @nn.nowrap
    def _attention(self, x: jax.Array, present: jax.Array | None, adapters: Adapters) -> jax.Array:
        def heads(name: str, x: jax.Array) -> jax.Array:
            projected = nn.Dense(x.shape[2], name=name)(x)
            projected = projected + adapters[name](x) if name in adapters else projected
            return projected.reshape(*x.shape[:2], self.config.num_attention_heads, -1).swapaxes(1, 2)

        query, key, value = heads("query", self._wanted(x)), heads("key", x), heads("value", x)
        scores = query / math.sqrt(query.shape[3]) @ key.swapaxes(2, 3)
        scores = scores if present is None else jnp.where(present[:, None, None], scores, -1e30)
        attended = (nn.softmax(scores) @ value).swapaxes(1, 2)
        return nn.Dense(x.shape[2], name="mixed")(attended.reshape(len(x), -1, x.shape[2]))

    @nn.nowrap
    def _feed_forward(self, x: jax.Array) -> jax.Array:
        inner = nn.Dense(self.config.inner_size, name="widened")(x)
        return nn.Dense(x.shape[2], name="narrowed")(inner * (1 + jax.lax.erf(inner / math.sqrt(2))) / 2)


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
        for depth in range(config.num_hidden_layers):
            x = _Layer(config, name=f"layer_{depth}")(x, present, (adapters or {}).get(depth, {}))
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
        config, rows, width = self.config, len(images), self.config.hidden_size
        patch, stored = config.patch_size, config.image_size // config.patch_size
        side, zeros = self.size // patch, nn.initializers.zeros
        mean, std = np.array([self.preparation.mean, self.preparation.std], np.float32)
        pixels = (jax.image.resize(images, (rows, self.size, self.size, 3), "cubic") - mean) / std
        patches = pixels.reshape(rows, side, patch, side, patch, 3).swapaxes(2, 3).reshape(rows, side**2, -1)
        stretch = _bicubic(stored, side)
        grid = self.param("positions", zeros, (stored, stored, width))
        positions = jnp.einsum("ia,jb,abw->ijw", stretch, stretch, grid).reshape(-1, width)
        first = jnp.broadcast_to(self.param("class_token", zeros, (width,)), (rows, 1, width))
        x = jnp.concatenate([first, nn.Dense(width, name="patches")(patches) + positions], axis=1)
        for depth in range(config.num_hidden_layers):
            x = _Layer(config, depth == config.num_hidden_layers - 1, name=f"layer_{depth}")(x, None, {})
        return jnp.asarray(config.norm("norm")(x[:, 0]))


def _bicubic(old: int, new: int) -> NDArray[np.float32]:
    """The matrix that resamples by Keys's kernel with a = −3/4, as PyTorch does. JAX's has a = −1/2."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    t = np.abs(taps - centres)
    weights = np.where(t <= 1, (1.25 * t - 2.25) * t**2 + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    picked = np.eye(old)[taps.clip(0, old - 1).astype(int)]
    return np.asarray(np.einsum("nk,nko->no", weights, picked), np.float32)


class _LowRank(nn.Module):
    """The update x·A·B of Hu et al. (2022). B starts at 0, so the encoder starts as it was pretrained."""

    rank: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        narrow = nn.Dense(self.rank, False, name="down")(x)
        return _GAIN * nn.Dense(x.shape[-1], False, kernel_init=nn.initializers.zeros, name="up")(narrow)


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


def converted(config: Config, stored: Weights) -> Params:
    """The parameters of `Bert` or `Dinov2`, from a checkpoint's arrays. Any task's head is left out."""
    weights = {
        name.removeprefix(f"{config.model_type}.")
        .replace(".gamma", ".weight")
        .replace(".beta", ".bias"): each
        for name, each in stored.items()
    }
    try:
        flat = _converted(config, {name: np.asarray(each, np.float32) for name, each in weights.items()})
    except KeyError as error:
        raise InputError(f"it lacks the weights {error}") from error
    params = unflatten_dict({name: jnp.asarray(each) for name, each in flat.items()}, sep="/")
    module, example = (
        (Bert(config, Preparation()), jnp.ones((1, 1), int))
        if config.model_type == "bert"
        else (Dinov2(config, Preparation(), config.patch_size), jnp.ones((1, 1, 1, 3)))
    )
    wanted = jax.eval_shape(module.init, jax.random.key(0), example)["params"]
    if jax.tree.map(jnp.shape, params) != jax.tree.map(lambda leaf: leaf.shape, wanted):
        raise InputError("they are not the shapes that config.json gives")
    return params


def _converted(config: Config, weights: Weights) -> dict[str, NDArray[Any]]:
    def part(ours: str, theirs: str) -> dict[str, NDArray[Any]]:
        kind = "scale" if ours.endswith("norm") else "kernel"
        return {f"{ours}/{kind}": weights[f"{theirs}.weight"].T, f"{ours}/bias": weights[f"{theirs}.bias"]}

    bert = config.model_type == "bert"
    flat: dict[str, NDArray[Any]] = {}
    for depth in range(config.num_hidden_layers):
        ours, theirs = f"layer_{depth}", f"encoder.layer.{depth}"
        for name, *names in _NAMES:
            flat |= part(f"{ours}/{name}", f"{theirs}.{names[not bert]}")
        # DINOv2 multiplies each branch by a learnt vector, which the branch's last dense layer can hold.
        for number, name in enumerate(() if bert else ("mixed", "narrowed"), 1):
            for leaf in (f"{ours}/{name}/kernel", f"{ours}/{name}/bias"):
                flat[leaf] = flat[leaf] * weights[f"{theirs}.layer_scale{number}.lambda1"]
    if bert:
        # One text is all of the first type.
        offset = weights["embeddings.token_type_embeddings.weight"][0]
        flat["positions"] = weights["embeddings.position_embeddings.weight"] + offset
        flat["words/embedding"] = weights["embeddings.word_embeddings.weight"]
        return flat | part("norm", "embeddings.LayerNorm")
    positions, side = weights["embeddings.position_embeddings"][0], config.image_size // config.patch_size
    flat |= part("patches", "embeddings.patch_embeddings.projection") | part("norm", "layernorm")
    flat["patches/kernel"] = flat["patches/kernel"].swapaxes(0, 1).reshape(-1, config.hidden_size)
    flat["class_token"] = weights["embeddings.cls_token"].ravel() + positions[0]
    return flat | {"positions": positions[1:].reshape(side, side, -1)}
