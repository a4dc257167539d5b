"""The names of a frame's columns. A model reads them by position, so later frames are put in order."""

from typing import Any

import jax

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.inputs.examples import Data
from nonvacuous.inputs.features import checked_inputs

ColumnNames = tuple[tuple[str, tuple[str, ...]], ...]
"""For each frame among the features: its path in their pytree, which may be empty, and its columns' names."""

# A longer list is a list of rows, and holds no frames.
_MAX_LEAVES = 32


def column_names(data: Data) -> ColumnNames:
    """The names of the columns of any pandas, Polars or Arrow frames among the data's features."""
    if not _is_pair(data):
        return ()
    leaves = jax.tree.leaves_with_path(data[0], is_leaf=_is_rows)
    return tuple((_text(path), tuple(_names(leaf))) for path, leaf in leaves if _names(leaf))


def in_order(x: Any, wanted: ColumnNames) -> Any:
    """Put each frame's columns in the wanted order. An array has no names, and stays as it is."""

    def ordered(path: Any, leaf: Any) -> Any:
        given = _names(leaf)
        names = list(dict(wanted).get(_text(path), given))
        if not given or given == names:
            return leaf
        _check_same_names(given, names)
        return checked_inputs(leaf, None)[:, [given.index(name) for name in names]]

    return jax.tree.map_with_path(ordered, x, is_leaf=_is_rows) if wanted else x


def data_in_order(data: Data, wanted: ColumnNames) -> Data:
    """`in_order`, for features with their labels."""
    return (in_order(data[0], wanted), data[1]) if column_names(data) else data


def _check_same_names(given: list[str], wanted: list[str]) -> None:
    if lacking := [repr(name) for name in wanted if name not in given]:
        cause = f"lacks {abridged(lacking, 5)}"
    elif extra := [repr(name) for name in given if name not in wanted]:
        cause = f"also has {abridged(extra, 5)}"
    elif max(len(given), len(wanted)) > len(set(given)):
        cause = "has them in another order, and some share a name"
    else:
        return
    raise InputError(
        f"The network reads the columns {abridged(list(map(repr, wanted)), 8)}, but this frame {cause}. "
        "To match columns by their position, pass an array."
    )


def _names(leaf: Any) -> list[str]:
    if not hasattr(leaf, "__array__") or len(getattr(leaf, "shape", ())) != 2:
        return []
    # Arrow's `columns` are the arrays themselves.
    names = getattr(type(leaf), "column_names", None) and leaf.column_names
    return list(map(str, names or getattr(leaf, "columns", ())))


def _is_pair(data: Data) -> bool:
    return isinstance(data, tuple | list) and len(data) == 2


def _is_rows(node: Any) -> bool:
    return isinstance(node, list | tuple) and len(node) > _MAX_LEAVES


def _text(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
