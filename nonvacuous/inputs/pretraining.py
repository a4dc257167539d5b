"""The pretrained checkpoint that a model or its features come from."""

import re
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from nonvacuous.core.errors import InputError, check_choice, check_count

Pooling = Literal["mean", "cls", "max"]


@dataclass(frozen=True)
class Crop:
    """Resize an image with Pillow, and keep the square at its centre.

    Attributes:
        resized: The pixels of its shorter side after resizing.
        side: The pixels of the square's side.
        keeps_aspect: Whether the longer side is resized in proportion, and not to `resized` too.
        resample: Pillow's number for the filter: 2 is bilinear, and 3 bicubic.
    """

    resized: int
    side: int
    keeps_aspect: bool = True
    resample: int = 3

    def __post_init__(self) -> None:
        check_count("The resized side", self.resized)
        check_count("The cropped side", self.side, maximum=self.resized)
        check_count("resample", self.resample, 0, 5)


@dataclass(frozen=True)
class Preparation:
    """How an encoder reads an example. The defaults serve a checkpoint that declares nothing.

    Attributes:
        pooling: A text's vector is the "mean" or the "max" of its tokens', or the first token's, "cls".
        prefix: What is put before each text, such as "query: ".
        lower_case: Whether texts are put in lower case before the tokenizer reads them.
        padding: The token that pads a text, if it is not the one in `config.json`.
        crop: How an image is made square. With None, all of it is resized.
        mean, std: What standardises each channel, for pixels from 0 to 1. By default ImageNet's.
    """

    pooling: Pooling = "mean"
    prefix: str = ""
    lower_case: bool = False
    padding: int | None = None
    crop: Crop | None = None
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        check_choice("pooling", self.pooling, get_args(Pooling))
        if self.padding is not None:
            check_count("padding", self.padding, minimum=0)
        if not (isinstance(self.prefix, str) and isinstance(self.crop, Crop | None)):
            raise InputError("prefix must be a string, and crop a Crop or None.")
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if not (len(self.mean) == len(self.std) == 3 and min(self.std) > 0):
            raise InputError("mean and std need three numbers each, and those of std must be positive.")


@dataclass(frozen=True)
class Pretraining:
    """The checkpoint that a model or its features come from. The certificate names it, as an assumption.

    Attributes:
        name: What its publisher calls it.
        sha256: The hash of its file of weights, as `sha256sum` prints it.
        preparation: How the encoder reads an example.
        size: If it comes from features: their images' pixels a side, or their texts' number of tokens.
    """

    name: str
    sha256: str
    preparation: Preparation = field(default=Preparation(), repr=False)
    size: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and re.fullmatch("[0-9a-f]{64}", str(self.sha256))):
            raise InputError("A checkpoint needs a name, and a SHA-256 of 64 lower-case hexadecimal digits.")

    @property
    def assumption(self) -> str:
        return f"The pretraining of {self.name} (SHA-256 {self.sha256}) did not see these examples."


def check_same_encoder(certified: Pretraining | None, *given: Any) -> None:
    """Refuse models, features or pairs (features, labels) whose `pretraining` is not the prior's."""
    if certified is None:
        return
    for each in given:
        carrier = each[0] if isinstance(each, tuple | list) and each else each
        used = getattr(carrier, "pretraining", None)
        if isinstance(used, Pretraining):
            _check_same_pretraining(certified, used)


def _check_same_pretraining(certified: Pretraining, used: Pretraining) -> None:
    if used.sha256 != certified.sha256:
        raise InputError(
            f"The prior is for the checkpoint {certified.name} (SHA-256 {certified.sha256}), but this is "
            f"from {used.name} (SHA-256 {used.sha256})."
        )
    if certified.size not in (None, used.size):
        raise InputError(
            f"The prior is for examples of the size or length {certified.size}, not {used.size}."
        )
    expected = certified.preparation
    if certified.size is None and used.preparation.crop is None:
        # The prior names an encoder and no size, and `size=` replaces the encoder's crop.
        expected = replace(expected, crop=None)
    for setting in fields(Preparation):
        wanted = getattr(expected, setting.name)
        found = getattr(used.preparation, setting.name)
        if wanted != found:
            raise InputError(
                f"The prior is for examples prepared with {setting.name}={wanted!r}, not {found!r}. Load the "
                "encoder with nonvacuous.pretrained.load(…, preparation=prior.pretrained.preparation)."
            )
