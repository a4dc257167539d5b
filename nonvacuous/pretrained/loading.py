"""Loading a checkpoint, from a folder or from the Hugging Face Hub. No code is ever imported from it."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import safetensors.numpy

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.files import Folder
from nonvacuous.core.trees import Params
from nonvacuous.inputs.pretraining import Preparation, Pretraining
from nonvacuous.pretrained import gpt2, transformers
from nonvacuous.pretrained.declared import DECLARING_FILES, declared_preparation
from nonvacuous.pretrained.encoder import Encoder
from nonvacuous.pretrained.language_model import LanguageModel
from nonvacuous.pretrained.libraries import optional
from nonvacuous.pretrained.weights import params_from_checkpoint

_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"


def load(checkpoint: Folder, *, preparation: Preparation | None = None) -> Any:
    """Load a pretrained DINOv2, BERT or GPT-2. No code is ever imported from it.

    Args:
        checkpoint: A name on the Hugging Face Hub, such as "facebook/dinov2-small"; or a folder with
            `config.json`, `model.safetensors` and, for text, `tokenizer.json`.
        preparation: How an encoder reads an example. By default as the checkpoint's own files declare. For a
            stored run, give `run.prior.pretrained.preparation`.

    Returns:
        An `Encoder`, without any task's head; or for GPT-2's family, a `LanguageModel`.

    >>> import nonvacuous as nv
    >>> encoder = nv.pretrained.load("intfloat/e5-small-v2")  # doctest: +SKIP
    >>> encoder.features(encoder.tokens(["A warm soup."])).shape  # doctest: +SKIP
    (1, 384)
    """
    if not isinstance(preparation, Preparation | None):
        raise InputError(f"preparation must be a nonvacuous.pretrained.Preparation, not {preparation!r}.")
    is_local = isinstance(checkpoint, os.PathLike) or Path(checkpoint).exists()
    folder = Path(checkpoint) if is_local else _fetched(str(checkpoint), DECLARING_FILES)
    name = folder.resolve().name if is_local else str(checkpoint)
    config = _config(checkpoint, folder)

    def read_weights(convert: Callable[[Mapping[str, Any]], Params]) -> tuple[str, Params]:
        """The file's hash, and its weights. They are large, so they are fetched last."""
        if not is_local:
            _fetched(name, [_WEIGHTS_FILE], revision=folder.name)
        try:
            with (folder / _WEIGHTS_FILE).open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            return sha256, convert(safetensors.numpy.load_file(folder / _WEIGHTS_FILE))
        except Exception as error:
            raise InputError(f"Cannot read the weights of {checkpoint}: {first_line(error)}.") from error

    if isinstance(config, gpt2.Config):
        if preparation not in (None, Preparation()):
            raise InputError(f"{checkpoint} is a language model, which takes no preparation.")
        sha256, weights = read_weights(functools.partial(gpt2.weights_from_checkpoint, config))
        return LanguageModel(Pretraining(name, sha256), config, weights, folder)
    preparation = preparation or declared_preparation(folder, config)
    sha256, params = read_weights(functools.partial(params_from_checkpoint, config))
    return Encoder(Pretraining(name, sha256, preparation), config, params, folder)


class _Architecture(msgspec.Struct):
    model_type: str


def _config(checkpoint: Folder, folder: Path) -> gpt2.Config | transformers.Config:
    try:
        text = (folder / _CONFIG_FILE).read_text("utf-8-sig")
        if msgspec.json.decode(text, type=_Architecture).model_type == "gpt2":
            return msgspec.json.decode(text, type=gpt2.Config)
        return msgspec.json.decode(text, type=transformers.Config)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise InputError(
            f"{checkpoint} is not a DINOv2, a BERT or a GPT-2 that can be run: {first_line(error)}."
        ) from error


def _fetched(name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The folder in the Hub's cache that has those of a checkpoint's files which match the patterns."""
    hub = optional("huggingface_hub")

    class Silent(optional("tqdm").tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    try:
        return Path(
            hub.snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=Silent)
        )
    except Exception as error:
        raise InputError(
            f"{name} is no folder, and cannot be fetched from the Hugging Face Hub: {first_line(error)}"
        ) from error
