"""GPT-2 (Radford et al. 2019) as pure functions of its weights, and its weights from a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError
from nonvacuous.core.trees import Params

# The logits of so many words, for a batch of tokens, stay in a processor's cache.
_WORDS_AT_ONCE = 512

Past = list[jax.Array]
"""For each layer, the keys and values of earlier tokens, in the shape (2, heads, places, head's width)."""


class Config(msgspec.Struct, frozen=True):
    """What is read of a checkpoint's `config.json`. Its literals are all that these functions compute."""

    model_type: Literal["gpt2"]
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    n_positions: int = 1024
    vocab_size: int = 50257
    bos_token_id: int = 50256
    eos_token_id: int = 50256
    layer_norm_epsilon: float = 1e-5
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False
    tie_word_embeddings: Literal[True] = True

    def __post_init__(self) -> None:
        has_its_tokens = all(0 <= token < self.vocab_size for token in (self.bos_token_id, self.eos_token_id))
        if not (has_its_tokens and min(self.n_head, self.n_layer) > 0 and self.n_embd % self.n_head == 0):
            raise ValueError("its sizes or its special tokens do not fit together")

    def no_past(self, places: int) -> Past:
        """Room for the keys and values of so many tokens."""
        return [jnp.zeros((2, self.n_head, places, self.n_embd // self.n_head), jnp.float32)] * self.n_layer


def logits(config: Config, weights: Params, tokens: jax.Array) -> jax.Array:
    """For each place in one sequence, the logits of the token that follows it."""
    return continued(config, weights, tokens, config.no_past(len(tokens)), 0)[0]


def continued(
    config: Config, weights: Params, tokens: jax.Array, past: Past, start: Any
) -> tuple[jax.Array, Past]:
    """The same for tokens that begin at the place `start`, and the past with those tokens added."""
    states, following = _hidden_states(config, weights, tokens, past, start)
    return jnp.einsum("tw,vw->tv", states, weights["words"]), following


def log_probabilities(config: Config, weights: Params, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    """For each place in a batch of sequences, ln p of its label, without holding all the logits at once."""
    past = config.no_past(tokens.shape[1])
    states = jax.vmap(lambda each: _hidden_states(config, weights, each, past, 0)[0])(tokens)
    states = states.reshape(labels.size, -1)
    size = min(_WORDS_AT_ONCE, config.vocab_size)

    def of_block(start: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The label's logit if the block has it, the top logit, and the sum of exponentials below that."""
        # The last block reaches back into the one before it, whose words must not count twice.
        first = jnp.minimum(start, config.vocab_size - size)
        words = first + jnp.arange(size)[:, None]
        block = jax.lax.dynamic_slice_in_dim(weights["words"], first, size) @ states.T
        block = jnp.where(words >= start, block, -jnp.inf)
        of_label = jnp.where(words == labels.ravel(), block, -jnp.inf).max(axis=0)
        top = block.max(axis=0)
        return of_label, top, jnp.exp(block - top).sum(axis=0)

    of_label, tops, sums = jax.lax.map(of_block, jnp.arange(0, config.vocab_size, size))
    top = tops.max(axis=0)
    total = (sums * jnp.exp(tops - top)).sum(axis=0)
    return jnp.reshape(of_label.max(axis=0) - top - jnp.log(total), labels.shape)


def _hidden_states(
    config: Config, weights: Params, tokens: jax.Array, past: Past, start: Any
) -> tuple[jax.Array, Past]:
    places = start + jnp.arange(len(tokens))
    is_visible = jnp.arange(past[0].shape[2]) <= places[:, None]
    x = weights["words"][tokens] + weights["positions"][places] + (places == 0)[:, None] * weights["start"]
    following = []
    for layer, earlier in zip(weights["layers"], past, strict=True):
        projected = _dense(layer["attention"], _norm(config, layer["first_norm"], x))
        by_head = projected.reshape(len(x), 3, config.n_head, -1).transpose(1, 2, 0, 3)
        following.append(jax.lax.dynamic_update_slice_in_dim(earlier, by_head[1:], start, axis=2))
        x += _dense(layer["mixed"], _attended(by_head[0], following[-1], is_visible))
        inner = _dense(layer["widened"], _norm(config, layer["second_norm"], x))
        x += _dense(layer["narrowed"], jax.nn.gelu(inner, approximate=True))
    return _norm(config, weights["norm"], x), following


def _attended(queries: jax.Array, keys_and_values: jax.Array, is_visible: jax.Array) -> Any:
    keys, values = keys_and_values
    scores = queries @ keys.swapaxes(1, 2) / math.sqrt(queries.shape[2])
    attended = jax.nn.softmax(jnp.where(is_visible, scores, -1e30)) @ values
    return attended.swapaxes(0, 1).reshape(queries.shape[1], -1)


def _dense(weights: Mapping[str, jax.Array], x: jax.Array) -> jax.Array:
    return x @ weights["weight"] + weights["bias"]


def _norm(config: Config, weights: Mapping[str, jax.Array], x: jax.Array) -> jax.Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = jnp.mean(centred**2, axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + config.layer_norm_epsilon) * weights["weight"] + weights["bias"]


def weights_from_checkpoint(config: Config, stored: Mapping[str, NDArray[Any]]) -> Params:
    """The weights that `logits` takes, from a checkpoint's arrays under Transformers' names."""
    arrays = {name.removeprefix("transformer."): array for name, array in stored.items()}

    def array(name: str, *shape: int) -> jax.Array:
        if name not in arrays:
            raise InputError(f"it lacks the weights {name!r}")
        if arrays[name].shape != shape:
            raise InputError("they are not the shapes that config.json gives")
        return jnp.asarray(np.asarray(arrays[name], np.float32))

    def part(name: str, *shape: int) -> dict[str, jax.Array]:
        return {"weight": array(f"{name}.weight", *shape), "bias": array(f"{name}.bias", shape[-1])}

    width = config.n_embd
    inner = config.n_inner or 4 * width
    layers = [
        {
            "first_norm": part(f"h.{depth}.ln_1", width),
            "attention": part(f"h.{depth}.attn.c_attn", width, 3 * width),
            "mixed": part(f"h.{depth}.attn.c_proj", width, width),
            "second_norm": part(f"h.{depth}.ln_2", width),
            "widened": part(f"h.{depth}.mlp.c_fc", width, inner),
            "narrowed": part(f"h.{depth}.mlp.c_proj", inner, width),
        }
        for depth in range(config.n_layer)
    ]
    return {
        "words": array("wte.weight", config.vocab_size, width),
        "positions": array("wpe.weight", config.n_positions, width),
        # It is added to the first place alone. Adapting it spares a copy of all the positions for each draw.
        "start": jnp.zeros(width, jnp.float32),
        "layers": layers,
        "norm": part("ln_f", width),
    }
