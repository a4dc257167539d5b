"""A list of candidate priors or models, declared beforehand and charged for."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, Self

from nonvacuous.core.errors import InputError, check_count

MAX_CANDIDATES = 2**256
_MAX_VALUES = 10_000


@dataclass(frozen=True)
class Member:
    """One of the candidates of a `SearchSpace`. Give it to a prior as `candidates=`.

    Attributes:
        space: The declaration.
        index: Its place among all the combinations of the choices, with the last choice changing fastest.
    """

    space: SearchSpace
    index: int

    def __post_init__(self) -> None:
        check_count("A member's index", self.index, 0, self.space.size - 1)

    @property
    def settings(self) -> dict[str, Any]:
        """The value of each choice."""
        index = self.index
        chosen = {}
        for name, values in reversed(list(self.space.choices.items())):
            index, place = divmod(index, len(values))
            chosen[name] = values[place]
        return dict(reversed(chosen.items()))

    def summary(self) -> dict[str, Any]:
        """What a certificate says of it."""
        summary = {"of": self.space.name, "index": self.index, "settings": self.settings}
        return dict(json.loads(json.dumps(summary)))

    def describe(self) -> dict[str, Any]:
        """The whole declaration and the index, as a prior stores them."""
        # A list of pairs keeps the choices' order, which the index depends on, under any JSON tool.
        choices = [[name, list(values)] for name, values in self.space.choices.items()]
        return {"name": self.space.name, "choices": choices, "least": self.space.least, "index": self.index}

    @classmethod
    def stored(cls, name: str, choices: Sequence[Any], least: int, index: int) -> Self:
        """The inverse of `describe`."""
        return cls(SearchSpace(name, dict(choices), least), index)


@dataclass(frozen=True)
class SearchSpace:
    """A set of models, declared with its values before any is tried. Each member costs ln(`candidates`).

    The certificate stores the declaration and the member's index, and `verify` counts the space again.

    Attributes:
        name: What the certificate calls it.
        choices: For each setting, all the values that it may take: numbers, text, or lists of them.
        least: The minimum number of candidates to charge for, to cover earlier tries outside the space.

    >>> import nonvacuous as nv
    >>> space = nv.SearchSpace("widths", {"hidden": [8, 16, 32], "seed": range(4)})
    >>> space.candidates, space.member(hidden=16, seed=0).index
    (12, 4)
    """

    name: str
    choices: Mapping[str, Sequence[Any]] = field(hash=False, repr=False)
    least: int = 1

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and isinstance(self.choices, Mapping)):
            raise InputError("A search space needs a name, and a dict of each setting's values.")
        choices = {name: _checked_values(name, values) for name, values in self.choices.items()}
        object.__setattr__(self, "choices", choices)
        check_count("least", self.least, maximum=MAX_CANDIDATES)
        check_count("The number of candidates", self.size, maximum=MAX_CANDIDATES)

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

        >>> import nonvacuous as nv
        >>> nv.SearchSpace("widths", {"hidden": [8, 16]}).member(hidden=16).settings
        {'hidden': 16}
        """
        if settings.keys() != self.choices.keys():
            raise InputError(
                f"A member of {self.name!r} needs exactly these settings: {', '.join(self.choices)}."
            )
        index = 0
        for name, values in self.choices.items():
            (value,) = _checked_values(name, [settings[name]])
            if value not in values:
                raise InputError(f"{name}={settings[name]!r} was not declared in {self.name!r}.")
            index = index * len(values) + values.index(value)
        return Member(self, index)


Candidates = int | Member
"""How many candidates a prior was picked among; or its place in a search space, which counts them."""


def _checked_values(name: str, values: Sequence[Any]) -> tuple[Any, ...]:
    """The values as JSON gives them back, with tuples for lists, so that storing changes no space."""
    refusal = InputError(f"The choice {name!r} needs a list of finite numbers, text, or lists of them.")
    is_sequence = isinstance(values, Sized) and not isinstance(values, str | set | Mapping)
    if not (isinstance(name, str) and is_sequence):
        raise refusal
    check_count(f"The number of values of {name}", len(values), maximum=_MAX_VALUES)
    try:
        text = json.dumps(list(values), allow_nan=False, default=lambda array: array.tolist())
        stored = tuple(map(_with_tuples, json.loads(text)))
        distinct = set(stored)
    except (TypeError, ValueError, AttributeError) as error:
        raise refusal from error
    if len(distinct) < len(stored):
        raise InputError(f"The values of {name} are not all different.")
    return stored


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
