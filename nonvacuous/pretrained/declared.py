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
        return _of_text(folder, config) if config.model_type == "bert" else _of_images(folder)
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


def _of_text(folder: Path, config: Config) -> Preparation:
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
    token = _read(folder / "tokenizer_config.json", dict).get("pad_token")
    text = token["content"] if isinstance(token, dict) else token
    return next((each["id"] for each in tokenizer.added_tokens if each["content"] == text), None)


def _pooling(folder: Path, prefix: str) -> Any:
    modules = _read(folder / "modules.json", list[_Module])
    paths = {each.type.rpartition(".")[2]: each.path for each in modules}
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(f"it has a module {min(others)}, which is not computed here")
    settings = _read(folder / paths.get("Pooling", "1_Pooling") / "config.json", dict)
    # Sentence Transformers names the mode, or has a switch for each.
    switches = [name for name, is_on in settings.items() if name.startswith("pooling_mode_") and is_on]
    mode = settings.get("pooling_mode") or " and ".join(switches).replace("pooling_mode_", "") or "mean"
    if prefix and mode not in ("cls", "cls_token") and not settings.get("include_prompt", True):
        raise ValueError("its pooling leaves out the prefix")
    return _POOLINGS.get(str(mode), mode)


def _of_images(folder: Path) -> Preparation:
    declared = _read(folder / "preprocessor_config.json", _ImageProcessor)
    mean = declared.image_mean if declared.do_normalize else (0, 0, 0)
    std = declared.image_std if declared.do_normalize else (1, 1, 1)
    # Its figures are for rescaled bytes, and ours for pixels from 0 to 1.
    white = 255 * declared.rescale_factor if declared.do_rescale else 255
    unit = 1 if math.isclose(white, 1) else white
    return Preparation(
        crop=_crop(declared),
        mean=tuple(each / unit for each in mean),
        std=tuple(each / unit for each in std),
    )


def _crop(declared: _ImageProcessor) -> Crop | None:
    if not declared.do_resize:
        raise ValueError("it does not resize images")
    if not declared.size:
        return None
    shortest = declared.size.get("shortest_edge")
    resized = shortest or _side(declared.size)
    # Without a crop, only a resize to a square gives the square that the encoder needs.
    side = _side(declared.crop_size if declared.do_center_crop and declared.crop_size else declared.size)
    return Crop(resized, side, keeps_aspect=bool(shortest), resample=declared.resample)


def _side(size: dict[str, int | None]) -> int:
    height = size.get("height")
    if height is None or height != size.get("width"):
        raise ValueError(f"images of the size {size} are not square")
    return height
