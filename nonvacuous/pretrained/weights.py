"""From a checkpoint's arrays, under PyTorch's names and layout, to the parameters of the Flax modules."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError
from nonvacuous.core.trees import Params
from nonvacuous.inputs.pretraining import Preparation
from nonvacuous.pretrained.transformers import Bert, Config, Dinov2

_Arrays = dict[str, NDArray[Any]]

# From each part of a layer to its name in a checkpoint.
_BERT_NAMES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "mixed": "attention.output.dense",
    "first_norm": "attention.output.LayerNorm",
    "widened": "intermediate.dense",
    "narrowed": "output.dense",
    "second_norm": "output.LayerNorm",
}
_DINOV2_NAMES = {
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "mixed": "attention.output.dense",
    "first_norm": "norm1",
    "widened": "mlp.fc1",
    "narrowed": "mlp.fc2",
    "second_norm": "norm2",
}


def params_from_checkpoint(config: Config, stored: Mapping[str, NDArray[Any]]) -> Params:
    """The parameters of `Bert` or `Dinov2`. Any task's head is left out."""
    weights = {_usual_name(config, name): np.asarray(array, np.float32) for name, array in stored.items()}
    try:
        flat = _bert_params(config, weights) if config.reads_text else _dinov2_params(config, weights)
    except KeyError as error:
        raise InputError(f"it lacks the weights {error}") from error
    params = unflatten_dict({name: jnp.asarray(array) for name, array in flat.items()}, sep="/")
    if jax.tree.map(jnp.shape, params) != _expected_shapes(config):
        raise InputError("they are not the shapes that config.json gives")
    return params


def _usual_name(config: Config, name: str) -> str:
    """A checkpoint with a head prefixes the encoder's names. Some call a norm's weights gamma and beta."""
    return name.removeprefix(f"{config.model_type}.").replace(".gamma", ".weight").replace(".beta", ".bias")


def _expected_shapes(config: Config) -> Any:
    module: nn.Module
    if config.reads_text:
        module = Bert(config, Preparation())
        batch = jax.ShapeDtypeStruct((1, 1), jnp.int32)
    else:
        module = Dinov2(config, Preparation(), config.patch_size)
        batch = jax.ShapeDtypeStruct((1, 1, 1, 3), jnp.float32)
    params = jax.eval_shape(module.init, jax.random.key(0), batch)["params"]
    return jax.tree.map(lambda leaf: leaf.shape, params)


def _bert_params(config: Config, weights: _Arrays) -> _Arrays:
    params = _layers(config, weights, _BERT_NAMES)
    # Every token of a single text is of the first type, so the positions can hold that type's embedding.
    first_type = weights["embeddings.token_type_embeddings.weight"][0]
    params["positions"] = weights["embeddings.position_embeddings.weight"] + first_type
    params["words/embedding"] = weights["embeddings.word_embeddings.weight"]
    params.update(_weight_and_bias(weights, "norm", "embeddings.LayerNorm"))
    return params


def _dinov2_params(config: Config, weights: _Arrays) -> _Arrays:
    params = _layers(config, weights, _DINOV2_NAMES)
    # DINOv2 multiplies each branch by a learnt vector, which the branch's last dense layer can hold.
    for depth in range(config.num_hidden_layers):
        for last_dense, layer_scale in (("mixed", "layer_scale1"), ("narrowed", "layer_scale2")):
            scale = weights[f"encoder.layer.{depth}.{layer_scale}.lambda1"]
            for leaf in ("kernel", "bias"):
                name = f"layer_{depth}/{last_dense}/{leaf}"
                params[name] = params[name] * scale

    # A convolution whose stride is its size is a dense layer over the patches.
    params.update(_weight_and_bias(weights, "patches", "embeddings.patch_embeddings.projection"))
    params["patches/kernel"] = params["patches/kernel"].swapaxes(0, 1).reshape(-1, config.hidden_size)
    params.update(_weight_and_bias(weights, "norm", "layernorm"))

    # The first position is the class token's.
    positions = weights["embeddings.position_embeddings"][0]
    side = config.image_size // config.patch_size
    params["class_token"] = weights["embeddings.cls_token"].ravel() + positions[0]
    params["positions"] = positions[1:].reshape(side, side, -1)
    return params


def _layers(config: Config, weights: _Arrays, names: dict[str, str]) -> _Arrays:
    params: _Arrays = {}
    for depth in range(config.num_hidden_layers):
        for ours, theirs in names.items():
            params.update(
                _weight_and_bias(weights, f"layer_{depth}/{ours}", f"encoder.layer.{depth}.{theirs}")
            )
    return params


def _weight_and_bias(weights: _Arrays, ours: str, theirs: str) -> _Arrays:
    """A dense layer's or a norm's two arrays. PyTorch stores a kernel transposed."""
    weight = "scale" if ours.endswith("norm") else "kernel"
    return {f"{ours}/{weight}": weights[f"{theirs}.weight"].T, f"{ours}/bias": weights[f"{theirs}.bias"]}
