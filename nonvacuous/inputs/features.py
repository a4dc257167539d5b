"""Features as their owner holds them, checked once and then read a few rows at a time.

They are a pytree of arrays and sparse matrices with one example to a row, or an `IndexedDataset`. All give
the same batches, and the same hash, as the plain arrays would.
"""

import math
import mmap
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.core.trees import paths
from nonvacuous.inputs.arrays import as_pytree, check_finite, numbers, rows_of, working_dtype
from nonvacuous.inputs.indexed import IndexedDataset, is_indexed

Features = Any
"""What `checked_inputs` returns."""

Batch = Any
"""A pytree of dense arrays of at most 32 bits, with one example to a row."""

_BLOCK_BYTES = 1 << 20
# An array on disk, such as HDF5's, is read by its index if it is larger than this.
_MAX_LOADED_BYTES = 1 << 30


def checked_inputs(x: Any, label_count: int | None = None) -> Features:
    """The features, not copied, if all are finite in their working type and have the same rows.

    `label_count` is the number of their labels, if they have any. See `is_one_array`.
    """
    if isinstance(x, IndexedDataset):
        return x
    x = as_pytree(x)
    if is_one_array(x, label_count) and _is_read_by_index(x):
        return IndexedDataset(x, labelled=False)
    x = jax.tree.map(_array, x, is_leaf=lambda node: is_one_array(node, label_count))
    _check_shapes(x)
    for rows in _slices(x):
        check_finite(_dense(x, rows), rows.start)
    return x


def is_one_array(node: Any, label_count: int | None) -> bool:
    """Whether a part of the features is one array with an item to a row, and not a pytree of several.

    Only a list or a tuple could be either. It is one array if it holds just numbers and nested lists, or has
    one item for each label. Where there are no labels, a list of items of one shape and type is one too.
    """
    if not isinstance(node, list | tuple):
        return hasattr(node, "shape") or jax.tree_util.all_leaves([node])
    if len(node) == label_count:
        return True
    if not any(isinstance(item, Mapping) or getattr(item, "shape", ()) for item in node):
        return True
    if label_count is not None or isinstance(node, tuple):
        return False
    first = _layout(node[0])
    return all(_layout(item) == first for item in node)


def _layout(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {name: _layout(value) for name, value in item.items()}
    return np.shape(item), str(getattr(item, "dtype", ""))


def _is_read_by_index(x: Any) -> bool:
    """Whether it is a list of dicts, a large array on disk, or a dataset that is no array."""
    if isinstance(x, list | tuple):
        return bool(x) and isinstance(x[0], Mapping)
    if isinstance(x, np.ndarray | jax.Array) or scipy.sparse.issparse(x):
        return False
    if hasattr(x, "__array__"):
        return getattr(x, "nbytes", 0) > _MAX_LOADED_BYTES and hasattr(x, "chunks")
    return is_indexed(x)


def _array(values: Any) -> Any:
    """One leaf of the features, as a NumPy array or a sparse matrix that can be sliced by rows."""
    if scipy.sparse.issparse(values):
        numbers("features", np.zeros(0, values.dtype))
        return values.tocsr()
    if hasattr(values, "columns") and hasattr(values, "items") and len(values.columns):
        # pandas would turn a frame of several types into an array of objects, so it is read by columns.
        columns = [numbers(f"features in the column {name!r}", column) for name, column in values.items()]
        return np.column_stack(columns) if len(set(values.dtypes)) > 1 else np.stack(columns).T
    return rows_of("features", values)


def _check_shapes(x: Features) -> None:
    shapes = [leaf.shape for leaf in jax.tree.leaves(x)]
    if len({shape[0] for shape in shapes}) > 1:
        listed = abridged([f"{path} {shape}" for path, shape in zip(paths(x), shapes, strict=True)], 6)
        raise InputError(f"The features' arrays must all have one row for each example, but are: {listed}.")
    if not shapes or 0 in map(math.prod, shapes):
        raise InputError(f"There are no examples: the features have shape {jax.tree.map(np.shape, x)}.")


def row_count(x: Features) -> Any:
    """How many examples there are. Under `jax.export` that may be a symbol."""
    return len(x) if isinstance(x, IndexedDataset) else jax.tree.leaves(x)[0].shape[0]


def example_of(x: Features) -> Any:
    """The shape and the working type of each of one example's arrays."""
    if isinstance(x, IndexedDataset):
        return x.example
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], working_dtype(leaf)), x)


def row_size(x: Features) -> int:
    """How many numbers one example holds."""
    return sum(leaf.size for leaf in jax.tree.leaves(example_of(x)))


def row_bytes(x: Features) -> int:
    """How much memory one example takes in its working types; at least 1."""
    return max(1, sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(example_of(x))))


def taken(x: Features, rows: slice | NDArray[np.integer]) -> Batch:
    """Read these rows, as dense arrays in their working types."""
    return jax.tree.map(lambda leaf: leaf.astype(working_dtype(leaf), copy=False), _dense(x, rows))


def blocks(x: Features) -> Iterator[Batch]:
    """Read all the rows, a megabyte at a time."""
    return (taken(x, rows) for rows in _slices(x))


def is_in_memory(x: Features) -> bool:
    """Whether all of it is dense arrays, none of which is a view of a memory-mapped file."""

    def owner(array: Any) -> Any:
        return owner(array.base) if isinstance(array, np.ndarray) else array

    leaves = jax.tree.leaves(x)
    return all(isinstance(leaf, np.ndarray) and not isinstance(owner(leaf), mmap.mmap) for leaf in leaves)


def _slices(x: Features) -> Iterator[slice]:
    total = row_count(x)
    step = max(1, _BLOCK_BYTES // row_bytes(x))
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def _dense(x: Features, rows: slice | NDArray[np.integer]) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows].toarray() if scipy.sparse.issparse(leaf) else leaf[rows], x)
