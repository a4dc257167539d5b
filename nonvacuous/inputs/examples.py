"""Features and labels in one checked form."""

import hashlib
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

from nonvacuous.core.errors import InputError
from nonvacuous.core.hashing import checksum, contents, fingerprint, header
from nonvacuous.core.trees import paths
from nonvacuous.inputs.features import (
    Features,
    IndexedDataset,
    blocks,
    checked_inputs,
    example_of,
    first_unfit,
    is_source,
    rows_of,
    taken,
)

Data = Any
"""A pair of features and labels, with one example to a row; or a source of such pairs."""

NO_CLASS = -(2**31)
"""In `Examples`, the label of a class that the model has no output for. Every prediction of it is wrong."""

Rows = NDArray[np.int64]
"""Row numbers, in rising order."""


class Examples(NamedTuple):
    """Finite features, and labels in the form that a risk takes: for classes, their numbers as int32.

    The features stay as their owner holds them, perhaps in a file, and are converted as they are taken.
    """

    x: Features
    y: NDArray[Any]

    def take(self, rows: slice | NDArray[np.integer]) -> "Examples":
        return Examples(taken(self.x, rows), self.y[rows])

    def fingerprint(self, groups: NDArray[np.int32] | None = None) -> str:
        """Hash the features as dense arrays in their working types, then the labels and any groups."""
        example = example_of(self.x)
        shapes = [header(leaf.dtype, (len(self.y), *leaf.shape)) for leaf in jax.tree.leaves(example)]
        digests, rest = list(map(hashlib.sha256, shapes)), [self.y, *([] if groups is None else [groups])]
        for block in blocks(self.x):
            for digest, leaf in zip(digests, jax.tree.leaves(block), strict=True):
                digest.update(contents(leaf))
        if isinstance(example, jax.ShapeDtypeStruct):
            return fingerprint(rest, digests[0])
        leaves = list(zip(paths(example), (digest.hexdigest() for digest in digests), strict=True))
        return fingerprint(rest, hashlib.sha256(checksum(leaves).encode()))


def checked_data(data: Data) -> tuple[Features, Any]:
    """The checked features, and the labels as they were given."""
    if not (isinstance(data, tuple | list) and len(data) == 2):
        if isinstance(data, tuple) or hasattr(data, "__array__") or issparse(data) or not is_source(data):
            raise InputError(
                "data must be a pair (features, labels), or a source of such pairs with a length and an "
                f"index, not {type(data).__name__}."
            )
        source = IndexedDataset(data, labelled=True)
        return source, rows_of("labels", source.labels)
    x, labels = data
    x = checked_inputs(x, (getattr(labels, "shape", None) or [operator.length_hint(labels)])[0])
    return Examples(x, labels) if isinstance(data, Examples) else (x, labels)


def checked_features(data: Data) -> Features:
    return checked_data(data)[0]


def numeric_targets(labels: Any, rows: int, dtype: Any = None) -> NDArray[Any]:
    """The labels, as they are or in `dtype`, if there is a row of finite numbers for each example."""
    y = np.asarray(_rows(labels, rows), dtype)
    if (where := first_unfit(y)) is not None:
        raise InputError(f"The target in row {where[0]} is {y[where]}, which is not a finite 32-bit number.")
    return y


def _rows(labels: Any, rows: int) -> NDArray[Any]:
    if len(y := rows_of("labels", labels)) != rows:
        raise InputError(f"There are {rows} rows of features, but the labels have shape {y.shape}.")
    return y


def checked_labels(data: Data, rows: int, outputs: int) -> NDArray[np.int32]:
    """Class indices for a model with so many outputs. One output means two classes, split by its sign."""
    if isinstance(data, Examples) and (unknown := data.y == NO_CLASS).any():
        return np.where(unknown, data.y, _indices(np.where(unknown, 0, data.y), rows, outputs))
    return _indices(data[1], rows, outputs)


def _indices(labels: Any, rows: int, outputs: int) -> NDArray[np.int32]:
    y, classes = _rows(labels, rows), max(2, outputs)
    if y.shape[1:] == (classes,):
        _refuse_first(~(np.isin(y, (0, 1)).all(axis=1) & (y.sum(axis=1) == 1)), y, "a one-hot row")
        return np.asarray(y.argmax(axis=1), np.int32)
    if y.shape[1:] not in ((), (1,)):
        raise InputError(
            f"The labels have shape {y.shape}; this model needs ({rows},), or ({rows}, {classes}) one-hot."
        )
    y = y.reshape(rows)
    if outputs > 1:
        _refuse_first(~np.isin(y, np.arange(classes)), y, f"a class from 0 to {classes - 1}")
        return y.astype(np.int32)
    negative = next((value for value in y if value in (0, -1)), 0)
    _refuse_first(~np.isin(y, (negative, 1)), y, f"{negative:.0f} or 1, as the model has one output")
    return (y > 0).astype(np.int32)


def class_indices(labels: jax.Array, rows: int, outputs: int) -> jax.Array:
    """Convert a batch of labels to class indices inside compiled code, without the checks."""
    labels = jnp.asarray(labels)
    if labels.shape not in ((rows,), (rows, 1), (rows, max(2, outputs))):
        raise InputError(f"The batch has {rows} rows of features, but its labels have shape {labels.shape}.")
    if labels.size > rows:
        return jnp.argmax(labels, axis=1)
    labels = labels.reshape(-1).astype(jnp.int32)
    return labels if outputs > 1 else jnp.where(labels == NO_CLASS, labels, labels > 0)


def _refuse_first(bad: NDArray[np.bool_], labels: NDArray[Any], wanted: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        quantity = " For a quantity, pass risk=risks.absolute(cap)." * bool(
            np.any(np.nan_to_num(labels[row]) % 1)
        )
        raise InputError(f"The label in row {row} is {labels[row]}, but must be {wanted}.{quantity}")
