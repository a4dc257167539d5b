"""Reading arrays: an NPZ archive, IDX files, or a data set by its name."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.files import Folder
from nonvacuous.datasets import mnist
from nonvacuous.inputs.examples import checked_features
from nonvacuous.tables import limits
from nonvacuous.tables.table import ArraySource

# The usual names of an archive's arrays, the likeliest first.
_FEATURES = ("x", "features", "data", "images", "inputs", "x_train", "train_images", "arr_0")
_LABELS = ("y", "labels", "label", "target", "targets", "y_train", "train_labels", "arr_1")
_TEST_FEATURES = ("x_test", "test_images")
_TEST_LABELS = ("y_test", "test_labels")


def read_named(name: Path, folder: Folder | None, *, predicting: bool) -> ArraySource:
    """Read a data set's training images, or for `predicting` its test images."""
    images, labels = mnist.read_part(str(name).lower(), "t10k" if predicting else "train", folder)
    notice = f"Reading its {len(images):,} {'test' if predicting else 'training'} images."
    return _checked_source(name, images, labels, None, notice)


def read_idx_folder(folder: Path, *, predicting: bool) -> ArraySource:
    """Read the training images, or for `predicting` the test images, or else the only ones."""
    # In this order, a plain file replaces its gzipped copy.
    paths = sorted(folder.iterdir(), reverse=True)
    files = {path.name.removesuffix(".gz"): path for path in paths if path.is_file()}
    images_name = _images_name(folder, list(files), predicting)
    labels_prefix = images_name.partition("images")[0] + "labels"
    labels_paths = [path for name, path in files.items() if name.startswith(labels_prefix)]

    labels = mnist.read_idx(labels_paths[0], limits.MAX_ROWS) if labels_paths else None
    images = mnist.read_idx(files[images_name], limits.MAX_FEATURES)
    return _checked_source(folder, images, labels, None, f"Reading {files[images_name].name}.")


def _images_name(folder: Path, names: list[str], predicting: bool) -> str:
    images = sorted(name for name in names if "images" in name and "idx" in name)
    words = ("t10k", "test") if predicting else ("train",)
    chosen = [name for name in images if any(word in name for word in words)] or images
    if len({name.replace(".idx", "-idx") for name in chosen}) != 1:
        found = f"several: {', '.join(chosen)}" if chosen else "none"
        raise InputError(
            f"{folder} should hold one file such as {words[0]}-images-idx3-ubyte, but has {found}."
        )
    return chosen[0]


def read_npz(path: Path, label: str | None, *, predicting: bool) -> ArraySource:
    """Read the features and any labels, without pickle and without trusting the arrays' headers."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            x_name, y_name = _array_names(path, list(members), label, predicting)
            x = _read_member(path, archive, members[x_name])
            y = None if y_name is None else _read_member(path, archive, members[y_name])
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read {path} as an NPZ archive: {first_line(error).rstrip('.')}.") from error
    notice = f"Reading {x_name!r} and {y_name!r}." if y_name else f"Reading {x_name!r}."
    return _checked_source(path, x, y, y_name, notice)


def _array_names(path: Path, names: list[str], label: str | None, predicting: bool) -> tuple[str, str | None]:
    """Which of an archive's arrays are the features and the labels."""
    test_name = _first_found(_TEST_FEATURES, names)
    if predicting and test_name:
        return test_name, _first_found(_TEST_LABELS, names)
    y_name = _first_found(_LABELS if label is None else [label, label.strip().lower()], names)
    if predicting and not y_name:
        y_name = _first_found(_LABELS, names)
    others = [name for name in names if name != y_name]
    x_name = others[0] if len(others) == 1 else _first_found(_FEATURES, others)
    if x_name is None or (y_name is None and not predicting):
        raise InputError(
            f"{path} holds the arrays {', '.join(names[:20]) or '(none)'}. "
            "Save the features as x and the labels as y, or name the labels with --label."
        )
    return x_name, y_name


def _first_found(wanted: Sequence[str], names: list[str]) -> str | None:
    """The likeliest name that is there, in any letter case."""
    if wanted[0] in names:
        return wanted[0]
    return next((name for lower_case in wanted for name in names if name.lower() == lower_case), None)


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(f"{member.filename} holds pickled objects; save numbers, or text with astype(str)")

    claimed_bytes = max(1, dtype.itemsize) * math.prod(shape)
    max_ratios = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: limits.MAX_DEFLATE_RATIO}
    max_ratio = max_ratios.get(member.compress_type, math.inf)
    if claimed_bytes > min(member.file_size, max_ratio * path.stat().st_size):
        raise ValueError(f"the header of {member.filename} claims shape {shape}, more than the file holds")
    limits.check_size(path, claimed_bytes, limits.MAX_BYTES, f"bytes in {member.filename}")
    with archive.open(member) as file:
        return np.asarray(npy.read_array(file, allow_pickle=False))


def _checked_source(
    path: Path, x: NDArray[Any], y: NDArray[Any] | None, label: str | None, notice: str
) -> ArraySource:
    try:
        x = checked_features((x, y))
        if y is not None:
            y = _one_label_a_row(y, len(x))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    limits.check_size(path, len(x), limits.MAX_ROWS, "rows")
    limits.check_size(path, x.size // len(x), limits.MAX_COLUMNS, "features")
    return ArraySource(path, x, y, label, (notice,))


def _one_label_a_row(y: NDArray[Any], rows: int) -> NDArray[Any]:
    """Flatten labels that are a column, or one-hot."""
    if y.shape[:1] != (rows,) or y.ndim > 2 or y.size == 0 or y.dtype.kind not in "biufSU":
        raise InputError(
            f"There are {rows} rows of features, but the labels are {y.dtype} of shape {y.shape}."
        )
    if y.size == rows:
        return y.reshape(rows)
    is_one_hot = ((y == 0) | (y == 1)).all(axis=1) & ((y == 1).sum(axis=1) == 1)
    if not is_one_hot.all():
        raise InputError(f"The labels have shape {y.shape}, but row {is_one_hot.argmin()} is not one-hot.")
    return np.asarray(y.argmax(axis=1))
