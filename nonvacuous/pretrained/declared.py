"""Reading how a checkpoint's own files say that its inputs are prepared and its tokens pooled."""

import math
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.inputs.pretraining import Crop, Preparation
from nonvacuous.pretrained.transformers import Config

TOKENIZER = "tokenizer.json"
DECLARING_FILES = ("*config.json", "config_sentence_transformers.json", "modules.json", TOKENIZER)
"""Patterns for all the files of a checkpoint that are read here."""

_Contents = TypeVar("_Contents")
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean", "max_tokens": "max"}


class _Tokenizer(msgspec.Struct):
    padding: dict[str, Any] | None = None
    added_tokens: list[dict[str, Any]] = []


class _Prompts(msgspec.Struct):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None


class _Module(msgspec.Struct):
    path: str
    type: str


class _ImageProcessor(msgspec.Struct):
    do_resize: bool = True
    size: dict[str, int | None] = {}
    resample: int = 3
    do_center_crop: bool = True
    crop_size: dict[str, int | None] | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, ...] = Preparation.mean
    image_std: tuple[float, ...] = Preparation.std


def declared_preparation(folder: Path, config: Config) -> Preparation:
    """What the checkpoint in this folder declares. Whatever cannot be followed is refused."""
    try:
        return _text_preparation(folder, config) if config.reads_text else _image_preparation(folder)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"Cannot prepare examples as {folder} declares: {first_line(error)}. "
            "Say how with preparation=nonvacuous.pretrained.Preparation(…)."
        ) from error


def _read(file: Path, form: type[_Contents]) -> _Contents:
    """A JSON file's contents. One that is absent declares nothing."""
    if not file.exists():
        return form()
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=form)
    except msgspec.MsgspecError as error:
        raise ValueError(f"in {file.name}, {error}") from error


def _text_preparation(folder: Path, config: Config) -> Preparation:
    prompts = _read(folder / "config_sentence_transformers.json", _Prompts)
    prefix = prompts.prompts[prompts.default_prompt_name] if prompts.default_prompt_name else ""
    lower_case = _read(folder / "sentence_bert_config.json", dict).get("do_lower_case", False)
    padding = _padding(folder)
    return Preparation(
        pooling=_pooling(folder, prefix),
        prefix=prefix,
        lower_case=bool(lower_case),
        padding=None if padding == config.pad_token_id else padding,
    )


def _padding(folder: Path) -> int | None:
    """The token that the tokenizer pads with. Some checkpoints' `config.json` names another."""
    tokenizer = _read(folder / TOKENIZER, _Tokenizer)
    if tokenizer.padding:
        return int(tokenizer.padding["pad_id"])
    pad_token = _read(folder / "tokenizer_config.json", dict).get("pad_token")
    text = pad_token["content"] if isinstance(pad_token, dict) else pad_token
    return next((token["id"] for token in tokenizer.added_tokens if token["content"] == text), None)


def _pooling(folder: Path, prefix: str) -> Any:
    """How a text's tokens become one vector. `Preparation` refuses a mode that is not computed here."""
    modules = _read(folder / "modules.json", list[_Module])
    paths = {module.type.rpartition(".")[2]: module.path for module in modules}
    unknown = paths.keys() - {"Transformer", "Pooling", "Normalize"}
    if unknown:
        raise ValueError(f"it has a module {min(unknown)}, which is not computed here")
    settings = _read(folder / paths.get("Pooling", "1_Pooling") / "config.json", dict)
    # Sentence Transformers names the mode, or has a switch for each.
    switches = [name for name, is_on in settings.items() if name.startswith("pooling_mode_") and is_on]
    switched_on = " and ".join(name.removeprefix("pooling_mode_") for name in switches)
    mode = settings.get("pooling_mode") or switched_on or "mean"
    pooling = _POOLINGS.get(str(mode), mode)
    if prefix and pooling != "cls" and not settings.get("include_prompt", True):
        raise ValueError("its pooling leaves out the prefix")
    return pooling


def _image_preparation(folder: Path) -> Preparation:
    declared = _read(folder / "preprocessor_config.json", _ImageProcessor)
    mean = declared.image_mean if declared.do_normalize else (0, 0, 0)
    std = declared.image_std if declared.do_normalize else (1, 1, 1)
    # The checkpoint's figures are for rescaled bytes, and a preparation's for pixels from 0 to 1.
    white = 255 * declared.rescale_factor if declared.do_rescale else 255
    if math.isclose(white, 1):
        white = 1
    return Preparation(
        crop=_crop(declared),
        mean=tuple(channel / white for channel in mean),
        std=tuple(channel / white for channel in std),
    )


def _crop(declared: _ImageProcessor) -> Crop | None:
    if not declared.do_resize:
        raise ValueError("it does not resize images")
    if not declared.size:
        return None
    shortest = declared.size.get("shortest_edge")
    resized = shortest or _side(declared.size)
    # Without a crop, only a resize to a square gives the square that the encoder needs.
    crop_size = declared.crop_size if declared.do_center_crop else None
    side = _side(crop_size or declared.size)
    return Crop(resized, side, keeps_aspect=bool(shortest), resample=declared.resample)


def _side(size: dict[str, int | None]) -> int:
    height = size.get("height")
    if height is None or height != size.get("width"):
        raise ValueError(f"images of the size {size} are not square")
    return height
