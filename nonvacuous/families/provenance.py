"""Where a prior's model came from: a declared list of candidates, and a pretrained checkpoint."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args

from nonvacuous.core.errors import InputError, check_choice, check_count

MOST_CANDIDATES = 2**256
_MOST_VALUES = 10_000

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
        check_count("The cropped side", self.side, most=self.resized)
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
            check_count("padding", self.padding, least=0)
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
    for each in given:
        carrier = each[0] if isinstance(each, tuple | list) and each else each
        used = getattr(carrier, "pretraining", None)
        if certified is not None and isinstance(used, Pretraining):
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
    for name in (each.name for each in fields(Preparation)):
        if getattr(expected, name) != getattr(used.preparation, name):
            raise InputError(
                f"The prior is for examples prepared with {name}={getattr(expected, name)!r}, not "
                f"{getattr(used.preparation, name)!r}. Load the encoder with "
                "nonvacuous.pretrained.load(…, preparation=prior.pretrained.preparation)."
            )


@dataclass(frozen=True)
class Member:
    """One of the candidates of a `SearchSpace`. Give it to a prior as `candidates=`.

    Attributes:
        space: The declaration.
        index: Its place among all the combinations of the choices, with the last choice changing fastest.
    """

    space: "SearchSpace"
    index: int

    def __post_init__(self) -> None:
        check_count("A member's index", self.index, 0, self.space.size - 1)

    @property
    def settings(self) -> dict[str, Any]:
        """The value of each choice."""
        index, chosen = self.index, {}
        for name, values in reversed(list(self.space.choices.items())):
            index, place = divmod(index, len(values))
            chosen[name] = values[place]
        return dict(reversed(chosen.items()))

    def summary(self) -> dict[str, Any]:
        """What a certificate says of it."""
        return dict(
            json.loads(json.dumps({"of": self.space.name, "index": self.index, "settings": self.settings}))
        )

    def describe(self) -> dict[str, Any]:
        # A list of pairs keeps the choices' order, which the index depends on, under any JSON tool.
        choices = [[name, list(values)] for name, values in self.space.choices.items()]
        return {"name": self.space.name, "choices": choices, "least": self.space.least, "index": self.index}

    @classmethod
    def stored(cls, name: str, choices: Sequence[Any], least: int, index: int) -> Self:
        return cls(SearchSpace(name, dict(choices), least), index)


@dataclass(frozen=True)
class SearchSpace:
    """A family of models, declared with its values before any is tried. Each member costs ln(`candidates`).

    The certificate stores the declaration and the member's index, and `verify` counts the family again.

    Attributes:
        name: What the certificate calls it.
        choices: For each setting, all the values that it may take: numbers, text, or lists of them.
        least: It is charged as at least so many candidates, to cover what was tried before it was written.

    >>> space = SearchSpace("widths", {"hidden": [8, 16, 32], "seed": range(4)})
    >>> space.candidates, space.member(hidden=16, seed=0).index
    (12, 4)
    """

    name: str
    choices: Mapping[str, Sequence[Any]] = field(hash=False, repr=False)
    least: int = 1

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and isinstance(self.choices, Mapping)):
            raise InputError("A search space needs a name, and a dict of each setting's values.")
        object.__setattr__(
            self, "choices", {name: _values(name, each) for name, each in self.choices.items()}
        )
        check_count("least", self.least, most=MOST_CANDIDATES)
        check_count("The number of candidates", self.size, most=MOST_CANDIDATES)

    @property
    def size(self) -> int:
        """How many combinations the choices have."""
        return math.prod(map(len, self.choices.values()))

    @property
    def candidates(self) -> int:
        """How many are charged."""
        return max(self.size, int(self.least))

    def member(self, **settings: Any) -> Member:
        """Find a candidate. One that was not declared is refused.

        Args:
            **settings: A value for every choice.

        Returns:
            The member, whose `settings` are these.

        >>> SearchSpace("widths", {"hidden": [8, 16]}).member(hidden=16).settings
        {'hidden': 16}
        """
        if settings.keys() != self.choices.keys():
            raise InputError(
                f"A member of {self.name!r} needs exactly these settings: {', '.join(self.choices)}."
            )
        index = 0
        for name, values in self.choices.items():
            if (value := _values(name, [settings[name]])[0]) not in values:
                raise InputError(f"{name}={settings[name]!r} was not declared in {self.name!r}.")
            index = index * len(values) + values.index(value)
        return Member(self, index)


Candidates = int | Member
"""How many candidates a prior was picked among; or its place in a declared family, which counts them."""


def _values(name: str, values: Sequence[Any]) -> tuple[Any, ...]:
    """The values as JSON gives them back, with tuples for lists, so that storing changes no space."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    try:
        if not isinstance(name, str) or isinstance(values, str | set | Mapping):
            raise TypeError
        check_count(f"The number of values of {name}", len(values), most=_MOST_VALUES)
        found = frozen(
            json.loads(json.dumps(list(values), allow_nan=False, default=lambda each: each.tolist()))
        )
        if len(set(found)) < len(found):
            raise InputError(f"The values of {name} are not all different.")
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The choice {name!r} needs a list of finite numbers, text, or lists of them."
        ) from error
    return tuple(found)
