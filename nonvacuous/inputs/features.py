"""Features as their owner holds them, checked once and then read a few rows at a time.

They are a pytree of arrays and sparse matrices with one example to a row, or a `IndexedDataset`. All give the same
batches, and the same hash, as the plain arrays would.
"""

import hashlib
import math
import mmap
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, abridged, first_line
from nonvacuous.core.trees import paths

Features = Any
"""What `checked_inputs` returns."""

Batch = Any
"""A pytree of dense arrays of at most 32 bits, with one example to a row."""

_BLOCK_BYTES = 1 << 20
# An array on disk, such as HDF5's, is read by its index if it is larger than this.
_MAX_LOADED_BYTES = 1 << 30
_LABEL_NAMES = ("label", "labels", "target", "y")


class IndexedDataset:
    """Examples behind a length and an index. Only each one's hash and label are kept.

    Every read is held against that hash, so a prior and the trials see just what the certificate names.
    """

    def __init__(self, examples: Any, *, labelled: bool) -> None:
        self._examples, self._labelled = examples, labelled
        if not len(examples):
            raise InputError("There are no examples: the source has length 0.")
        if len(examples) >= 2**31:
            raise InputError(
                f"The source has {len(examples):,} rows, as one that repeats without an end does."
            )
        self.example = jax.tree.map(_type_of, self._read(0)[0])
        self._digests, self.labels = np.empty(len(examples), "V16"), []
        for row in range(len(examples)):
            features, label, self._digests[row] = self._read(row)
            if (found := jax.tree.map(_type_of, features)) != self.example:
                raise InputError(
                    f"Row {row} of the source has features of {in_words(found)}, "
                    f"but row 0 of {in_words(self.example)}. Give all one shape and type."
                )
            _check_finite(jax.tree.map(lambda leaf: leaf[None], features), row)
            self.labels.append(label)

    def __len__(self) -> int:
        return len(self._digests)

    def __getitem__(self, rows: slice | NDArray[np.integer]) -> Any:
        wanted = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        distinct, places = np.unique(wanted, return_inverse=True)
        read = map(self._read_again, distinct.tolist())
        return jax.tree.map(lambda *leaves: np.stack(leaves)[places], *read)

    def _read_again(self, row: int) -> Any:
        features, _, digest = self._read(row)
        if digest != self._digests[row].tobytes():
            raise InputError(
                f"Row {row} of the source gave another example than when it was first read. An index must "
                "always give the same one, so switch off random augmentation and shuffling."
            )
        return features

    def _read(self, row: int) -> tuple[Any, Any, bytes]:
        """One example's features, its label and their hash. They are copies: a source may reuse a buffer."""
        try:
            record = self._examples[row]
        except Exception as error:
            raise InputError(f"Row {row} of the source cannot be read: {first_line(error)}") from error
        features, label = _features_and_label(record, row) if self._labelled else (record, 0)
        features = jax.tree.map(
            lambda leaf: numbers(f"features of row {row}", leaf).copy(), _dict(features), is_leaf=_is_numbers
        )
        label, digest = numbers(f"labels of row {row}", label).copy(), hashlib.blake2b(digest_size=16)
        for leaf in (*jax.tree.leaves(features), label):
            digest.update(f"{leaf.dtype.str}{leaf.shape}".encode() + leaf.tobytes())
        return features, label[()], digest.digest()


def _features_and_label(record: Any, row: int) -> tuple[Any, Any]:
    if isinstance(record, tuple | list) and len(record) == 2:
        return record[0], record[1]
    if isinstance(record, Mapping) and len(names := [each for each in _LABEL_NAMES if each in record]) == 1:
        rest = {name: value for name, value in record.items() if name not in names}
        return next(iter(rest.values())) if len(rest) == 1 else rest, record[names[0]]
    raise InputError(
        "data must be a pair (features, labels), or a source whose items are such pairs or dicts with a "
        f"'label'. Item {row} is a {type(record).__name__}."
    )


def is_source(data: Any) -> bool:
    """Whether it has a length and an index. What can only be iterated over is refused."""
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not indexed and hasattr(data, "__iter__"):
        raise InputError(
            f"A {type(data).__name__} can only be iterated over. A certificate must count its examples, "
            "and read the same ones several times: pass arrays, or a source with a length and an index."
        )
    return indexed and not isinstance(data, str | bytes | Mapping)


def checked_inputs(x: Any, rows: int | None) -> Features:
    """The features, not copied, if all are finite in their working type.

    A list or tuple of arrays is one array if it has so many `rows`, and otherwise a pytree.
    """
    if isinstance(x, IndexedDataset):
        return x
    if not scipy.sparse.issparse(x) and _is_leaf(x := _dict(x), rows) and _is_read_by_index(x):
        return IndexedDataset(x, labelled=False)

    def is_leaf(node: Any) -> bool:
        return _is_leaf(node, len(node) if rows is None and node is not x and type(node) is list else rows)

    x = jax.tree.map(_array, x, is_leaf=is_leaf)
    shapes = [leaf.shape for leaf in jax.tree.leaves(x)]
    if len({shape[0] for shape in shapes}) > 1:
        listed = abridged([f"{path} {shape}" for path, shape in zip(paths(x), shapes, strict=True)], 6)
        raise InputError(f"The features' arrays must all have one row for each example, but are: {listed}.")
    if not shapes or 0 in map(math.prod, shapes):
        raise InputError(f"There are no examples: the features have shape {jax.tree.map(np.shape, x)}.")
    for rows_read in _slices(x):
        _check_finite(_dense(x, rows_read), rows_read.start)
    return x


def _dict(x: Any) -> Any:
    """A tokeniser's result is a mapping that JAX does not look into."""
    return dict(x) if isinstance(x, Mapping) and jax.tree_util.all_leaves([x]) else x


def _is_leaf(node: Any, rows: int | None) -> bool:
    if not isinstance(node, list | tuple):
        return hasattr(node, "shape") or jax.tree_util.all_leaves([node])
    if len(node) == rows:
        return True
    lengths = [each.shape[0] for each in node if len(getattr(each, "shape", ())) > 0]
    branches = bool(lengths) if rows is None else rows in lengths
    return not (branches or any(isinstance(each, Mapping) for each in node))


def _is_numbers(node: Any) -> bool:
    """Whether a part of one example is a nested list of numbers."""
    return isinstance(node, list | tuple) and all(np.isscalar(each) for each in jax.tree.leaves(node))


def _is_read_by_index(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return bool(x) and isinstance(x[0], Mapping)
    if hasattr(x, "__array__"):
        on_disk = not isinstance(x, np.ndarray | jax.Array) and getattr(x, "nbytes", 0) > _MAX_LOADED_BYTES
        return on_disk and hasattr(x, "chunks")
    return is_source(x)


def _array(values: Any) -> Any:
    if scipy.sparse.issparse(values):
        numbers("features", np.zeros(0, values.dtype))
        return values.tocsr()
    if hasattr(values, "columns") and hasattr(values, "items") and len(values.columns):
        columns = [numbers(f"features in the column {name!r}", column) for name, column in values.items()]
        # A frame of several types has no array of its own but one of objects.
        return np.column_stack(columns) if len(set(values.dtypes)) > 1 else np.stack(columns).T
    return rows_of("features", values)


def rows_of(name: str, values: Any) -> NDArray[Any]:
    """Convert to an array of real numbers with at least one axis."""
    if (array := numbers(name, values)).ndim == 0:
        raise InputError(f"The {name} need one row for each example, but have shape ().")
    return array


def numbers(name: str, values: Any) -> NDArray[Any]:
    """Convert to an array of real numbers."""
    if np.ma.is_masked(values):
        raise InputError(f"The {name} have masked entries. Fill them in first.")
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"The {name} do not form an array: {first_line(error)}") from error
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise InputError(f"The {name} must be real numbers, not {array.dtype}.")
    return array


def _check_finite(block: Any, start: int) -> None:
    for position, leaf in enumerate(jax.tree.leaves(block)):
        if (where := first_unfit(leaf)) is not None:
            name = " ".join(["features", *filter(None, [paths(block)[position]])])
            raise InputError(
                f"Row {start + where[0]} of the {name} holds {leaf[where]}, "
                f"which is not a finite {working_dtype(leaf)}."
            )


def first_unfit(array: NDArray[Any]) -> tuple[int, ...] | None:
    """Where the first entry is that is not finite in the working type, or is an integer that it changes."""
    with np.errstate(over="ignore"):
        converted = array.astype(working_dtype(array), copy=False)
    good = converted == array if converted.dtype.kind in "iu" else np.isfinite(converted)
    return None if good.all() else tuple(np.argwhere(~good)[0])


def working_dtype(x: Any) -> np.dtype[Any]:
    """An array's own type, cut to 32 bits as JAX would cut it. A model's arithmetic may depend on it."""
    return np.dtype(x.dtype.name if x.dtype.itemsize <= 4 else f"{x.dtype.kind}4")


def row_count(x: Features) -> Any:
    """How many examples there are. Under `jax.export` that may be a symbol."""
    return len(x) if isinstance(x, IndexedDataset) else jax.tree.leaves(x)[0].shape[0]


def example_of(x: Features) -> Any:
    """The shape and the working type of each of one example's arrays."""
    if isinstance(x, IndexedDataset):
        return x.example
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], working_dtype(leaf)), x)


def _type_of(leaf: NDArray[Any]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, working_dtype(leaf))


def describe_example(example: Any) -> dict[str, Any]:
    """An example's shape and type as JSON. A pytree has those of its `leaves`, by their paths."""
    leaves = [{"shape": list(leaf.shape), "dtype": leaf.dtype.name} for leaf in jax.tree.leaves(example)]
    if isinstance(example, jax.ShapeDtypeStruct):
        return leaves[0]
    return {"leaves": dict(zip(paths(example), leaves, strict=True))}


def in_words(example: Any) -> str:
    return str(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", example)).replace("'", "")


def row_bytes(x: Features) -> int:
    return max(1, sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(example_of(x))))


def is_in_memory(x: Features) -> bool:
    """Whether all of it is dense arrays, none of which is a view of a memory-mapped file."""

    def owner(array: Any) -> Any:
        return owner(array.base) if isinstance(array, np.ndarray) else array

    leaves = jax.tree.leaves(x)
    return all(isinstance(leaf, np.ndarray) and not isinstance(owner(leaf), mmap.mmap) for leaf in leaves)


def taken(x: Features, rows: slice | NDArray[np.integer]) -> Batch:
    """Read these rows."""
    return jax.tree.map(lambda leaf: leaf.astype(working_dtype(leaf), copy=False), _dense(x, rows))


def blocks(x: Features) -> Iterator[Batch]:
    """Read all the rows, a megabyte at a time."""
    return (taken(x, rows) for rows in _slices(x))


def _slices(x: Features) -> Iterator[slice]:
    step, total = max(1, _BLOCK_BYTES // row_bytes(x)), row_count(x)
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def _dense(x: Features, rows: slice | NDArray[np.integer]) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows].toarray() if scipy.sparse.issparse(leaf) else leaf[rows], x)


def input_options(x: Features) -> dict[str, Any]:
    """The `input_shape` and `input_dtype` of these features."""
    example = example_of(x)
    return {
        "input_shape": jax.tree.map(np.shape, example),
        "input_dtype": jax.tree.map(jnp.result_type, example),
    }


def example_from(shapes: Any, dtypes: Any) -> Any:
    """One example's shapes and types, from a pytree of shapes and a prefix of it that holds the types."""

    def is_shape(node: Any) -> bool:
        return isinstance(node, tuple | list) and all(isinstance(side, Integral) for side in node)

    def typed(dtype: Any, part: Any) -> Any:
        return jax.tree.map(lambda shape: jax.ShapeDtypeStruct(tuple(shape), dtype), part, is_leaf=is_shape)

    try:
        return jax.tree.map(typed, jnp.float32 if dtypes is None else dtypes, shapes)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"input_shape={shapes} and input_dtype={dtypes} do not describe one example: {first_line(error)}"
        ) from error
