"""The names of a frame's columns. A model reads columns by position, so later frames are put in order."""

import functools
from typing import Any

import jax

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.core.trees import path_text
from nonvacuous.inputs.examples import Data, is_pair, label_count
from nonvacuous.inputs.features import checked_inputs, is_one_array

ColumnNames = tuple[tuple[str, tuple[str, ...]], ...]
"""For each frame among the features: its path in their pytree, which may be empty, and its columns' names."""


def column_names(data: Data) -> ColumnNames:
    """The names of the columns of any pandas, Polars or Arrow frames among the data's features."""
    if not is_pair(data):
        return ()
    x, labels = data
    is_leaf = functools.partial(is_one_array, label_count=label_count(labels))
    leaves = jax.tree.leaves_with_path(x, is_leaf=is_leaf)
    return tuple((path_text(path), _names(leaf)) for path, leaf in leaves if _names(leaf))


def in_order(x: Any, wanted: ColumnNames, label_count: int | None = None) -> Any:
    """Put each frame's columns in the wanted order. An array has no names, and stays as it is."""
    if not wanted:
        return x

    def ordered(path: Any, leaf: Any) -> Any:
        given = _names(leaf)
        names = tuple(dict(wanted).get(path_text(path), given))
        if not given or given == names:
            return leaf
        _check_same_names(given, names)
        return checked_inputs(leaf)[:, [given.index(name) for name in names]]

    return jax.tree.map_with_path(ordered, x, is_leaf=lambda node: is_one_array(node, label_count))


def data_in_order(data: Data, wanted: ColumnNames) -> Data:
    """Put the columns of labelled data in the wanted order."""
    if not column_names(data):
        return data
    x, labels = data
    return in_order(x, wanted, label_count(labels)), labels


def _check_same_names(given: tuple[str, ...], wanted: tuple[str, ...]) -> None:
    lacking = [repr(name) for name in wanted if name not in given]
    extra = [repr(name) for name in given if name not in wanted]
    if lacking:
        cause = f"lacks {abridged(lacking, 5)}"
    elif extra:
        cause = f"also has {abridged(extra, 5)}"
    elif max(len(given), len(wanted)) > len(set(given)):
        cause = "has them in another order, and some share a name"
    else:
        return
    raise InputError(
        f"The network reads the columns {abridged(list(map(repr, wanted)), 8)}, but this frame {cause}. "
        "To match columns by their position, pass an array."
    )


def _names(leaf: Any) -> tuple[str, ...]:
    if not hasattr(leaf, "__array__") or len(getattr(leaf, "shape", ())) != 2:
        return ()
    # Arrow's `columns` are the arrays themselves. Asking the type keeps a pandas column from answering.
    names = leaf.column_names if hasattr(type(leaf), "column_names") else getattr(leaf, "columns", ())
    return tuple(map(str, names))
