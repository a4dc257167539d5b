"""A pretrained encoder of images or text: its features, and adapters inside it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.files import Folder
from nonvacuous.core.hashing import checksum, fingerprint
from nonvacuous.core.randomness import typed_key
from nonvacuous.core.trees import Params
from nonvacuous.families.search_space import Candidates
from nonvacuous.inputs.pretraining import Crop, Preparation, Pretraining
from nonvacuous.pretrained.cache import Encode, encode_in_chunks
from nonvacuous.pretrained.libraries import optional, read_tokenizer
from nonvacuous.pretrained.transformers import Adapted, Bert, Config, Dinov2
from nonvacuous.progress import Progress, check_progress, silent
from nonvacuous.proof.prior import Prior

_DEFAULT_SIZE = 224
_MAX_SIZE = 1024


class Encoded(np.ndarray[Any, np.dtype[np.float32]]):
    """Features that know their `pretraining`. Selected rows do too; what is computed from them does not."""

    pretraining: Pretraining | None

    def __array_finalize__(self, source: Any) -> None:
        self.pretraining = getattr(source, "pretraining", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array


@dataclass(frozen=True, eq=False)
class Encoder:
    """A pretrained DINOv2 or BERT, in Flax. Get one from `load`.

    Attributes:
        pretraining: The checkpoint's name, hash and preparation. Give it to a prior as `pretrained=`.
        config: Its sizes.
        params: Its weights. Give them as `backbone=` to save a run with adapters without them.
        folder: Where its files are.
    """

    pretraining: Pretraining
    config: Config = field(repr=False)
    params: Params = field(repr=False)
    folder: Path = field(repr=False)

    def features(
        self, x: Any, *, size: int | None = None, cache: Folder | None = None, progress: Progress = silent
    ) -> Encoded:
        """Encode each example alone, as a vector of length 1: an image's class token, or a text's pooling.

        Args:
            x: For DINOv2, RGB images of shape (rows, height, width, 3), with pixels from 0 to 1. For BERT,
                what `tokens` gives.
            size: Resize each whole image to so many pixels a side: a multiple of the patch's 14. By default
                images are resized and cropped as the checkpoint declares, or else resized to 224.
            cache: A folder that keeps the features as they are made, so that a second call resumes. They are
                reused only for the same examples, weights, preparation and size.
            progress: Called as the examples are encoded.

        Returns:
            The features, with one row for each example. Give their `pretraining` to a prior as `pretrained=`.
        """
        check_progress(progress)
        preparation = self.pretraining.preparation
        if self.config.reads_text:
            x = self._checked_tokens(x)
            size = x.shape[1]
        else:
            if size is None:
                size = preparation.crop.side if preparation.crop else _DEFAULT_SIZE
            else:
                preparation = replace(preparation, crop=None)
            x = self._checked_images(x, size)
        size = int(size)

        # JAX's version and the processor are left out, so that a kept cache gives `verify` the same bits.
        weights_hash = fingerprint(jax.tree.leaves(self.params))
        computation = checksum([weights_hash, msgspec.to_builtins(self.config), asdict(preparation), size])
        outputs = encode_in_chunks(self._batch_encoder(preparation, size), computation, x, cache, progress)

        lengths = np.linalg.norm(outputs, axis=1, keepdims=True)
        features = np.asarray(outputs / lengths, np.float32).view(Encoded)
        features.pretraining = replace(self.pretraining, preparation=preparation, size=size)
        return features

    def _batch_encoder(self, preparation: Preparation, size: int) -> Encode:
        reads_text = self.config.reads_text
        module = Bert(self.config, preparation) if reads_text else Dinov2(self.config, preparation, size)

        def encode(batch: NDArray[Any]) -> Any:
            if preparation.crop and not reads_text:
                batch = np.stack([_cropped(image, preparation.crop) for image in batch])
            with jax.default_matmul_precision("highest"):
                return _apply(module, self.params, batch)

        return encode

    def tokens(self, texts: Sequence[str], *, length: int = 64) -> NDArray[np.int32]:
        """Cut each text, after any prefix, into the checkpoint's own tokens.

        Args:
            texts: One for each example.
            length: Each is padded or cut to so many tokens. Fix it beforehand, not from the longest text.

        Returns:
            Whole numbers, of shape (texts, length).
        """
        self._check_text("tokens")
        check_count("length", length, 3, self.config.max_position_embeddings)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise InputError("texts must be a list of strings, one for each example, with none missing.")
        tokenizer = read_tokenizer(self.folder)
        preparation = self.pretraining.preparation
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(length=length, pad_id=self.config.padding(preparation))
        prepared = [preparation.prefix + text for text in texts]
        if preparation.lower_case:
            prepared = [text.lower() for text in prepared]
        rows = [encoding.ids for encoding in tokenizer.encode_batch(prepared)]
        return np.array(rows, np.int32).reshape(-1, length)

    def adapted(
        self, key: jax.Array, *, outputs: int = 1, rank: int = 2, layers: int = 1, candidates: Candidates = 1
    ) -> tuple[nn.Module, Prior]:
        """Put low-rank adapters (Hu et al. 2022) in a text encoder, and a dense layer over its pooling.

        Args:
            key: Initialises the adapters and the dense layer.
            outputs: 1 for two classes, told apart by its sign; otherwise the number of classes.
            rank: That of each update to a query's or a value's matrix.
            layers: How many of the last layers get adapters. The layers below them run only once.
            candidates: How many backbones, ranks and numbers of layers you may try on these examples; or this
                choice's place in a `SearchSpace`. The bound is charged for the choice.

        Returns:
            The model, which takes what `tokens` gives; and its prior, in which the encoder is frozen.
        """
        self._check_text("adapters")
        check_count("outputs", outputs)
        check_count("rank", rank, maximum=self.config.hidden_size)
        check_count("layers", layers, maximum=self.config.num_hidden_layers)
        model = Adapted(self.config, self.pretraining, int(outputs), int(rank), int(layers))

        # Compiling drops the random backbone, which is never read.
        @jax.jit
        def init_adapters_and_head(key: jax.Array) -> Params:
            params = model.init(key, jnp.ones((1, 1), jnp.int32))["params"]
            return {name: arrays for name, arrays in params.items() if name != "backbone"}

        params = {**init_adapters_and_head(typed_key(key)), "backbone": self.params}
        prior = Prior.declared(
            {"params": params},
            frozen="backbone",
            structure={},
            candidates=candidates,
            pretrained=self.pretraining,
        )
        return model, prior

    def _check_text(self, wanted: str) -> None:
        if not self.config.reads_text:
            raise InputError(f"{self.pretraining.name} encodes images, so it has no {wanted}. Use features.")

    def _checked_tokens(self, x: Any) -> NDArray[Any]:
        tokens = np.asarray(x)
        config = self.config
        if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not tokens.size:
            raise InputError(
                "A text encoder takes rows of whole numbers. Make them with encoder.tokens(texts)."
            )
        check_count("The number of tokens in a row", tokens.shape[1], maximum=config.max_position_embeddings)
        in_vocabulary = tokens.min() >= 0 and tokens.max() < config.vocab_size
        starts_with_padding = tokens[:, 0] == config.padding(self.pretraining.preparation)
        if not in_vocabulary or starts_with_padding.any():
            raise InputError(
                f"These are not {self.pretraining.name}'s tokens. Make them with encoder.tokens."
            )
        return tokens.astype(np.int32)

    def _checked_images(self, x: Any, size: int) -> NDArray[Any]:
        images = np.asarray(x)
        patch = self.config.patch_size
        check_count("size", size, patch, _MAX_SIZE)
        if size % patch:
            raise InputError(f"size must be a multiple of the patch's {patch} pixels, not {size}.")
        if images.ndim != 4 or images.shape[3] != 3 or not images.size or images.dtype.kind not in "fiub":
            raise InputError(f"Images must be numbers of shape (rows, height, width, 3), not {images.shape}.")
        if not 0 <= images.min() <= images.max() <= 1:
            raise InputError(
                f"Pixels must lie from 0 to 1, not from {images.min()} to {images.max()}. "
                "Divide bytes by 255."
            )
        return np.asarray(images, np.float32)


@functools.partial(jax.jit, static_argnums=0)
def _apply(module: nn.Module, params: Params, batch: NDArray[Any]) -> Any:
    """Run an encoder. Equal modules share one compiled program."""
    return module.apply({"params": params}, batch)


def _cropped(image: NDArray[Any], crop: Crop) -> NDArray[np.float32]:
    """Resize and crop an image as Hugging Face's image processors do, which work on bytes."""
    picture = optional("PIL.Image").fromarray(np.round(255 * image).astype(np.uint8))
    shorter = min(picture.size)
    sides = [crop.resized * side // shorter if crop.keeps_aspect else crop.resized for side in picture.size]
    resized = np.asarray(picture.resize(sides, crop.resample))
    left, top = ((side - crop.side) // 2 for side in sides)
    return np.asarray(resized[top : top + crop.side, left : left + crop.side] / 255, np.float32)
