"""The leaves of a pytree of parameters, by their names and their positions."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from nonvacuous.core.errors import InputError, abridged

Params = Any
"""A pytree of arrays."""

Frozen = str | Sequence[str] | Callable[[str], bool]
"""Names that occur in the leaves' paths, such as "backbone" or "Dense_0/bias"; or a test of a path."""


class NotWeights:
    """What is easily mistaken for a model's weights: a prior, a posterior or a run."""

    def weights_to_pass(self) -> str:
        """The expressions that give weights from it."""
        raise NotImplementedError


def check_weights(name: str, weights: object) -> None:
    """Refuse a prior, a posterior or a run, also inside a dict or the pair that `fit` returns.

    The first two are pytrees of arrays, so they could otherwise pass for parameters.
    """
    for node in jax.tree.leaves(weights, is_leaf=lambda node: not isinstance(node, dict | list | tuple)):
        if isinstance(node, NotWeights):
            verb = "is" if node is weights else "holds"
            raise InputError(
                f"{name} must be a model's weights, but {verb} a {type(node).__name__}. "
                f"Pass {node.weights_to_pass()}."
            )


def path_text(path: Any) -> str:
    """The keys that lead to a leaf, joined by slashes."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def paths(params: Params) -> list[str]:
    """Each leaf's path, such as "params/Dense_0/bias"."""
    return [path_text(path) for path, _ in jax.tree.leaves_with_path(params)]


def positions(params: Params, frozen: Frozen) -> set[int]:
    """The positions of the leaves that `frozen` picks. A name that picks none is refused as misspelt."""
    all_paths = paths(params)
    if callable(frozen):
        return {position for position, path in enumerate(all_paths) if frozen(path)}
    names = [frozen] if isinstance(frozen, str) else frozen
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"frozen must be a name, a list of names or a function of a path, not {frozen!r}.")
    found: set[int] = set()
    for name in names:
        picked = {position for position, path in enumerate(all_paths) if f"/{name}/" in f"/{path}/"}
        if not picked:
            raise InputError(f"frozen names {name!r}, but the parameters are: {abridged(all_paths, 12)}.")
        found |= picked
    return found


def branches(params: Params, chosen: Collection[int]) -> list[str]:
    """The shortest paths that lead to the chosen leaves and to no others."""
    all_keys = [tuple(path.split("/")) for path in paths(params)]
    others = [keys for position, keys in enumerate(all_keys) if position not in chosen]
    leading_to_others = {keys[:depth] for keys in others for depth in range(len(keys) + 1)}

    def shortest(keys: tuple[str, ...]) -> str:
        prefixes = (keys[:depth] for depth in range(1, len(keys)))
        return "/".join(next((prefix for prefix in prefixes if prefix not in leading_to_others), keys))

    return list(dict.fromkeys(shortest(all_keys[position]) for position in sorted(chosen)))


def squared_distance(first: Params, second: Params) -> float:
    """‖first − second‖² in float64, or ∞ if the trees' shapes differ."""
    firsts = [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(first)]
    seconds = [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(second)]
    if [leaf.shape for leaf in firsts] != [leaf.shape for leaf in seconds]:
        return math.inf
    return math.fsum(np.sum((a - b) ** 2) for a, b in zip(firsts, seconds, strict=True))
