"""A list of candidate priors or models, declared beforehand and charged for."""

import json
import math
from collections.abc import Mapping, Sequence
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
    """A set of models, declared with its values before any is tried. Each member costs ln(`candidates`).

    The certificate stores the declaration and the member's index, and `verify` counts the space again.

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
"""How many candidates a prior was picked among; or its place in a declared search space, which counts them."""


def _values(name: str, values: Sequence[Any]) -> tuple[Any, ...]:
    """The values as JSON gives them back, with tuples for lists, so that storing changes no space."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    try:
        if not isinstance(name, str) or isinstance(values, str | set | Mapping):
            raise TypeError
        check_count(f"The number of values of {name}", len(values), maximum=_MAX_VALUES)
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
