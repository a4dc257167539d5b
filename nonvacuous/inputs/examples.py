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
from nonvacuous.inputs.arrays import first_unfit, rows_of
from nonvacuous.inputs.features import Features, blocks, checked_inputs, example_of, row_count, taken
from nonvacuous.inputs.indexed import IndexedDataset, is_indexed

Data = Any
"""A pair of features and labels, with one example to a row; or an indexed dataset of such pairs."""

NO_CLASS = -(2**31)
"""In `Examples`, the label of a class that the model has no output for. Every prediction of it is wrong."""

PADDING = -1
"""The label of a place in a sequence that is not read."""

Rows = NDArray[np.int64]
"""Row numbers, in rising order."""


class Examples(NamedTuple):
    """Finite features, and labels in the form that a risk takes: for classes, their numbers as int32.

    The features stay as their owner holds them, perhaps in a file, and are converted as they are taken.
    """

    x: Features
    y: NDArray[Any]

    def take(self, rows: slice | NDArray[np.integer]) -> "Examples":
        """Read these rows into memory."""
        return Examples(taken(self.x, rows), self.y[rows])

    def fingerprint(self, groups: NDArray[np.int32] | None = None) -> str:
        """Hash the features as dense arrays in their working types, then the labels and any groups."""
        rest = [self.y] if groups is None else [self.y, groups]
        return fingerprint(rest, self._features_digest())

    def _features_digest(self) -> Any:
        example = example_of(self.x)
        headers = [header(leaf.dtype, (len(self.y), *leaf.shape)) for leaf in jax.tree.leaves(example)]
        digests = [hashlib.sha256(each) for each in headers]
        for block in blocks(self.x):
            for digest, leaf in zip(digests, jax.tree.leaves(block), strict=True):
                digest.update(contents(leaf))
        if isinstance(example, jax.ShapeDtypeStruct):
            return digests[0]
        by_path = [(path, digest.hexdigest()) for path, digest in zip(paths(example), digests, strict=True)]
        return hashlib.sha256(checksum(by_path).encode())


def checked_data(data: Data) -> tuple[Features, Any]:
    """The checked features, and the labels as they were given. Only a risk can check those."""
    if not is_pair(data):
        dataset = _labelled_dataset(data)
        return dataset, rows_of("labels", dataset.labels)
    given, labels = data
    count = label_count(labels)
    x = checked_inputs(given, count)
    if isinstance(x, list | tuple) and row_count(x) != count:
        raise InputError(
            f"There are {count} labels, but the features are a {type(x).__name__} of {len(x)} arrays with "
            f"{row_count(x)} rows each. Give one item for each label, or arrays with one row for each."
        )
    return Examples(x, labels) if isinstance(data, Examples) else (x, labels)


def checked_features(data: Data) -> Features:
    return checked_data(data)[0]


def is_pair(data: Data) -> bool:
    """Whether it is (features, labels), and not a dataset of examples."""
    return isinstance(data, tuple | list) and len(data) == 2


def label_count(labels: Any) -> int:
    """How many rows the labels have, before they are checked; 0 if they have no length."""
    shape = getattr(labels, "shape", ())
    return shape[0] if shape else operator.length_hint(labels)


def _labelled_dataset(data: Data) -> IndexedDataset:
    is_array = hasattr(data, "__array__") or issparse(data)
    if is_array or isinstance(data, tuple) or not is_indexed(data):
        raise InputError(
            "data must be a pair (features, labels), or a dataset of such pairs with a length and an "
            f"index, not {type(data).__name__}."
        )
    return IndexedDataset(data, labelled=True)


def checked_labels(data: Data, rows: int, outputs: int) -> NDArray[np.int32]:
    """Class indices for a model with so many outputs. One output means two classes, split by its sign."""
    if isinstance(data, Examples) and np.any(data.y == NO_CLASS):
        is_unknown = data.y == NO_CLASS
        known = _class_indices(np.where(is_unknown, 0, data.y), rows, outputs)
        return np.where(is_unknown, data.y, known)
    return _class_indices(data[1], rows, outputs)


def checked_tokens(labels: Any, rows: int, length: int, vocabulary: int) -> NDArray[np.int32]:
    """The labels of sequences: for each place a token, or `PADDING`. Each row needs at least one token."""
    y = _one_for_each_row(labels, rows)
    if y.shape != (rows, length):
        raise InputError(
            f"The labels have shape {y.shape}, but this model's sequences need {(rows, length)}."
        )
    is_valid = (y >= PADDING) & (y < vocabulary) & (y == np.round(y))
    if not is_valid.all():
        row, place = np.argwhere(~is_valid)[0]
        raise InputError(
            f"The label at place {place} of row {row} is {y[row, place]}, but must be a token from 0 to "
            f"{vocabulary - 1}, or {PADDING} for padding."
        )
    is_empty = (y == PADDING).all(axis=1)
    if is_empty.any():
        raise InputError(f"Row {is_empty.argmax()} is all padding, so it has no loss for a token.")
    return y.astype(np.int32)


def numeric_targets(labels: Any, rows: int, dtype: Any = None) -> NDArray[Any]:
    """The labels, as they are or in `dtype`, if there is a row of finite numbers for each example."""
    y = np.asarray(_one_for_each_row(labels, rows), dtype)
    index = first_unfit(y)
    if index is not None:
        raise InputError(f"The target in row {index[0]} is {y[index]}, which is not a finite 32-bit number.")
    return y


def _one_for_each_row(labels: Any, rows: int) -> NDArray[Any]:
    y = rows_of("labels", labels)
    if len(y) != rows:
        raise InputError(f"There are {rows} rows of features, but the labels have shape {y.shape}.")
    return y


def _class_indices(labels: Any, rows: int, outputs: int) -> NDArray[np.int32]:
    """Read one-hot rows, class numbers, or for one output either {0, 1} or {−1, 1}."""
    y = _one_for_each_row(labels, rows)
    classes = max(2, outputs)
    if y.shape[1:] == (classes,):
        is_one_hot = np.isin(y, (0, 1)).all(axis=1) & (y.sum(axis=1) == 1)
        _check_labels(y, is_one_hot, "a one-hot row")
        return np.asarray(y.argmax(axis=1), np.int32)
    if y.shape[1:] not in ((), (1,)):
        raise InputError(
            f"The labels have shape {y.shape}; this model needs ({rows},), or ({rows}, {classes}) one-hot."
        )
    y = y.reshape(rows)
    if outputs > 1:
        _check_labels(y, np.isin(y, np.arange(classes)), f"a class from 0 to {classes - 1}")
        return y.astype(np.int32)
    negative = next((value for value in y if value in (0, -1)), 0)
    _check_labels(y, np.isin(y, (negative, 1)), f"{negative:.0f} or 1, as the model has one output")
    return (y > 0).astype(np.int32)


def _check_labels(labels: NDArray[Any], is_valid: NDArray[np.bool_], wanted: str) -> None:
    if is_valid.all():
        return
    row = int(is_valid.argmin())
    message = f"The label in row {row} is {labels[row]}, but must be {wanted}."
    if np.any(np.nan_to_num(labels[row]) % 1):
        message += " For a quantity, pass risk=risks.absolute(cap)."
    raise InputError(message)


def class_indices(labels: jax.Array, rows: int, outputs: int) -> jax.Array:
    """For training: `checked_labels` on a batch inside compiled code, where only shapes can be checked."""
    labels = jnp.asarray(labels)
    if labels.shape not in ((rows,), (rows, 1), (rows, max(2, outputs))):
        raise InputError(f"The batch has {rows} rows of features, but its labels have shape {labels.shape}.")
    if labels.size > rows:
        return jnp.argmax(labels, axis=1)
    labels = labels.reshape(-1).astype(jnp.int32)
    return labels if outputs > 1 else jnp.where(labels == NO_CLASS, labels, labels > 0)
