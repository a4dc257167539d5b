"""Examples behind a length and an index, such as a Grain source or a PyTorch `Dataset`."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.inputs.arrays import as_pytree, check_finite, numbers, working_dtype
from nonvacuous.inputs.description import in_words

_LABEL_NAMES = ("label", "labels", "target", "y")
_DIGEST_BYTES = 16


class _Item(NamedTuple):
    features: Any
    label: Any
    digest: bytes


class IndexedDataset:
    """The features of a user's dataset, read a row at a time. Only each row's hash and label are kept.

    Every read is compared with that hash, so a prior and the trials see just what the certificate names.

    Attributes:
        example: The shapes and types of one example's features.
        labels: Each row's label, if the dataset is `labelled`.
    """

    def __init__(self, dataset: Any, *, labelled: bool) -> None:
        size = len(dataset)
        if not size:
            raise InputError("There are no examples: the dataset has length 0.")
        if size >= 2**31:
            raise InputError(f"The dataset has {size:,} rows, as one that repeats without an end does.")
        self._dataset = dataset
        self._labelled = labelled
        self._digests = np.empty(size, f"V{_DIGEST_BYTES}")
        self.example = _shapes_and_types(self._read(0).features)
        self.labels = []
        for row in range(size):
            item = self._read(row)
            self._check(item.features, row)
            self._digests[row] = item.digest
            self.labels.append(item.label)

    def __len__(self) -> int:
        return len(self._digests)

    def __getitem__(self, rows: slice | NDArray[np.integer]) -> Any:
        wanted = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        distinct, places = np.unique(wanted, return_inverse=True)
        examples = [self._read_again(row) for row in distinct.tolist()]
        return jax.tree.map(lambda *leaves: np.stack(leaves)[places], *examples)

    def _check(self, features: Any, row: int) -> None:
        example = _shapes_and_types(features)
        if example != self.example:
            raise InputError(
                f"Row {row} of the dataset has features of {in_words(example)}, "
                f"but row 0 of {in_words(self.example)}. Give all one shape and type."
            )
        check_finite(jax.tree.map(lambda leaf: leaf[None], features), row)

    def _read_again(self, row: int) -> Any:
        item = self._read(row)
        if item.digest != self._digests[row].tobytes():
            raise InputError(
                f"Row {row} of the dataset gave another example than when it was first read. An index must "
                "always give the same one, so switch off random augmentation and shuffling."
            )
        return item.features

    def _read(self, row: int) -> _Item:
        try:
            record = self._dataset[row]
        except Exception as error:
            raise InputError(f"Row {row} of the dataset cannot be read: {first_line(error)}") from error
        features, label = _features_and_label(record, row) if self._labelled else (record, 0)

        # A dataset may reuse one buffer for every row, so these are copies.
        features = jax.tree.map(
            lambda leaf: numbers(f"features of row {row}", leaf).copy(),
            as_pytree(features),
            is_leaf=_is_list_of_numbers,
        )
        label = numbers(f"labels of row {row}", label).copy()

        digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
        for leaf in (*jax.tree.leaves(features), label):
            digest.update(f"{leaf.dtype.str}{leaf.shape}".encode() + leaf.tobytes())
        return _Item(features, label[()], digest.digest())


def is_indexed(data: Any) -> bool:
    """Whether it has a length and an index. What can only be iterated over is refused."""
    has_index = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not has_index and hasattr(data, "__iter__"):
        raise InputError(
            f"A {type(data).__name__} can only be iterated over. A certificate must count its examples, "
            "and read the same ones several times: pass arrays, or a dataset with a length and an index."
        )
    return has_index and not isinstance(data, str | bytes | Mapping)


def _features_and_label(record: Any, row: int) -> tuple[Any, Any]:
    """Take apart a pair, or a dict with one label. A dict's single other entry is given without the dict."""
    if isinstance(record, tuple | list) and len(record) == 2:
        return record[0], record[1]
    label_names = [name for name in _LABEL_NAMES if isinstance(record, Mapping) and name in record]
    if len(label_names) != 1:
        raise InputError(
            "data must be a pair (features, labels), or a dataset whose items are such pairs or dicts with a "
            f"'label'. Item {row} is a {type(record).__name__}."
        )
    features = dict(record)
    label = features.pop(label_names[0])
    if len(features) == 1:
        (features,) = features.values()
    return features, label


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list | tuple) and all(map(np.isscalar, jax.tree.leaves(node)))


def _shapes_and_types(features: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, working_dtype(leaf)), features)
