"""Reading arrays: an NPZ archive, IDX files, or a data set by its name."""

import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.files import Folder
from nonvacuous.datasets import mnist
from nonvacuous.datasets.mnist import read_idx
from nonvacuous.inputs.examples import checked_features
from nonvacuous.tables import limits

_FEATURES = ("x", "features", "data", "images", "inputs", "x_train", "train_images", "arr_0")
_LABELS = ("y", "labels", "label", "target", "targets", "y_train", "train_labels", "arr_1")


@dataclass(frozen=True, eq=False)
class ArraySource:
    """Finite features, and one label for each row if there are labels.

    Attributes:
        path: Where they came from.
        label: The name of the labels' array in an archive.
        notices: What was chosen, for the user to see.
    """

    path: Path
    x: NDArray[Any]
    labels: NDArray[Any] | None
    label: str | None
    notices: tuple[str, ...]

    @property
    def lines(self) -> NDArray[np.int64]:
        """The rows' numbers."""
        return np.arange(len(self.x))

    def taken(self, rows: NDArray[Any]) -> "ArraySource":
        return replace(self, x=self.x[rows], labels=None if self.labels is None else self.labels[rows])


def read_named(name: Path, folder: Folder | None, *, predicting: bool) -> ArraySource:
    """Read a data set's training images, or for `predicting` its test images."""
    images, labels = mnist.read_part(str(name).lower(), "t10k" if predicting else "train", folder)
    kind = "test" if predicting else "training"
    return _arrays(name, images, labels, None, f"Reading its {len(images):,} {kind} images.")


def read_npz(path: Path, label: str | None, *, predicting: bool) -> ArraySource:
    x, y, (features, label) = _read_npz(path, label, predicting=predicting)
    return _arrays(path, x, y, label, f"Reading {features!r}" + (f" and {label!r}." if label else "."))


def read_idx_folder(folder: Path, *, predicting: bool) -> ArraySource:
    """Read the training images, or for `predicting` the test images, or else the only ones."""
    part = "t10k" if predicting else "train"
    every = {
        path.name.removesuffix(".gz"): path
        for path in sorted(folder.iterdir(), reverse=True)
        if path.is_file()
    }
    images = sorted(name for name in every if "images" in name and "idx" in name)
    words = ("train",) if part == "train" else ("t10k", "test")
    chosen = [name for name in images if any(word in name for word in words)] or images
    if len({name.replace(".idx", "-idx") for name in chosen}) != 1:
        found = f"several: {', '.join(chosen)}" if chosen else "none"
        raise InputError(f"{folder} should hold one file such as {part}-images-idx3-ubyte, but has {found}.")
    prefix = f"{chosen[0].partition('images')[0]}labels"
    labels = [read_idx(every[name], limits.MAX_ROWS) for name in every if name.startswith(prefix)][:1]
    x = read_idx(every[chosen[0]], limits.MAX_FEATURES)
    return _arrays(folder, x, labels[0] if labels else None, None, f"Reading {every[chosen[0]].name}.")


def _arrays(
    path: Path, x: NDArray[Any], y: NDArray[Any] | None, label: str | None, notice: str
) -> ArraySource:
    try:
        x = checked_features((x, y))
        y = None if y is None else _one_to_a_row(y, len(x))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    limits.check_size(path, len(x), limits.MAX_ROWS, "rows")
    limits.check_size(path, x.size // len(x), limits.MAX_COLUMNS, "features")
    return ArraySource(path, x, y, label, (notice,))


def _one_to_a_row(y: NDArray[Any], rows: int) -> NDArray[Any]:
    if y.shape[:1] != (rows,) or y.ndim > 2 or y.size == 0 or y.dtype.kind not in "biufSU":
        raise InputError(
            f"There are {rows} rows of features, but the labels are {y.dtype} of shape {y.shape}."
        )
    if y.size == rows:
        return y.reshape(rows)
    if (bad := ~(((y == 0) | (y == 1)).all(axis=1) & ((y == 1).sum(axis=1) == 1))).any():
        raise InputError(f"The labels have shape {y.shape}, but row {bad.argmax()} is not one-hot.")
    return np.asarray(y.argmax(axis=1))


def _read_npz(
    path: Path, label: str | None, *, predicting: bool
) -> tuple[NDArray[Any], NDArray[Any] | None, tuple[str, str | None]]:
    """Read the features, any labels, and their names, without pickle and without trusting the headers."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
            x, y = _names(path, list(members), label, predicting)
            features = _read(path, archive, members[x])
            return features, None if y is None else _read(path, archive, members[y]), (x, y)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read {path} as an NPZ archive: {first_line(error).rstrip('.')}.") from error


def _names(path: Path, names: list[str], label: str | None, predicting: bool) -> tuple[str, str | None]:
    def first(wanted: Sequence[str], among: list[str]) -> str | None:
        exact = (name for name in among if name in wanted[:1])
        return next(exact, None) or next((name for w in wanted for name in among if name.lower() == w), None)

    if predicting and (test := first(["x_test", "test_images"], names)):
        return test, first(["y_test", "test_labels"], names)
    y = first(_LABELS if label is None else [label, label.strip().lower()], names)
    y = y or first(_LABELS, names) if predicting else y
    others = [name for name in names if name != y]
    x = others[0] if len(others) == 1 else first(_FEATURES, others)
    if x is None or (y is None and not predicting):
        raise InputError(
            f"{path} holds the arrays {', '.join(names[:20]) or '(none)'}. "
            "Save the features as x and the labels as y, or name the labels with --label."
        )
    return x, y


def _read(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as file:
        header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = header(file)
    if dtype.hasobject:
        raise ValueError(f"{member.filename} holds pickled objects; save numbers, or text with astype(str)")
    size = max(1, dtype.itemsize) * math.prod(shape)
    packings = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: limits.BEST_COMPRESSION}
    packing = packings.get(member.compress_type, size)
    if size > min(member.file_size, packing * path.stat().st_size):
        raise ValueError(f"the header of {member.filename} claims shape {shape}, more than the file holds")
    limits.check_size(path, size, limits.MAX_BYTES, f"bytes in {member.filename}")
    with archive.open(member) as file:
        return np.asarray(npy.read_array(file, allow_pickle=False))
