"""MNIST and Fashion-MNIST: their IDX files, checked against their hashes, and the paper's two-class task."""

from __future__ import annotations

import functools
import gzip
import hashlib
import io
import math
import struct
import zlib
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, check_choice, first_line
from nonvacuous.core.files import Folder
from nonvacuous.datasets.download import cached
from nonvacuous.inputs.examples import Examples

Part = Literal["train", "t10k"]

NAMES = ("mnist", "fashion-mnist")
STORED_TRAINING_EXAMPLES = 60_000
PAPERS_TRAINING_EXAMPLES = 55_000
PACKAGED = Path(__file__).parent / "mnist_files"

_FASHION_MIRRORS = (
    "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
)
# Of the files without their compression, which differs from copy to copy.
_FASHION_SUMS = {
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}
_ADVICE = (
    "Point --data-dir (in Python, folder=) at a folder with the four files. "
    "Debian's package dataset-fashion-mnist has them."
)
_UNSIGNED_BYTES = b"\x00\x00\x08"
_GZIP = b"\x1f\x8b"
_BLOCK_BYTES = 1 << 22


def read_part(name: str, part: Part, folder: Folder | None) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Read the images and the labels of one part of a data set, as they are stored."""
    check_choice("data set", name, NAMES)
    images = _read_file(name, f"{part}-images-idx3-ubyte", folder)
    labels = _read_file(name, f"{part}-labels-idx1-ubyte", folder)
    return images, labels


def _read_file(name: str, file: str, folder: Folder | None) -> NDArray[np.uint8]:
    """Read one file from the user's folder, the package or the cache."""
    read_checked = functools.partial(_read_checked, name, file)
    if folder is not None:
        return read_checked(_find_idx(Path(folder), file))
    if name == "mnist":
        return read_checked(_find_idx(PACKAGED, file))
    return read_checked(cached(name, f"{file}.gz", _FASHION_MIRRORS, read_checked, _ADVICE))


def _read_checked(name: str, file: str, path: Path) -> NDArray[np.uint8]:
    array = read_idx(path, max_bytes=STORED_TRAINING_EXAMPLES * 28 * 28)
    header = _UNSIGNED_BYTES + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape)
    digest = hashlib.sha256(header)
    digest.update(array.data)
    if digest.hexdigest() != _checksums(name)[file]:
        title = "MNIST" if name == "mnist" else "Fashion-MNIST"
        raise InputError(f"{path} is damaged, or is not {title}'s {file}: its checksum differs.")
    return array


def _checksums(name: str) -> dict[str, str]:
    if name != "mnist":
        return _FASHION_SUMS
    lines = (PACKAGED / "SHA256SUMS").read_text().splitlines()
    return {file: digest for digest, file in map(str.split, lines)}


def binary_mnist(folder: Folder | None = None, *, random_labels: bool = False) -> tuple[Examples, Examples]:
    """Load the task of Dziugaite and Roy (2017): digits 0 to 4 are class 0, and 5 to 9 are class 1.

    Args:
        folder: Holds the four IDX files, gzipped or not. By default, the package's copy is read.
        random_labels: Replace every label, test labels too, by a coin toss. The tosses are always the same.

    Returns:
        The last 55,000 training examples, and the test examples. A row has 784 pixels divided by 255.

    >>> import nonvacuous as nv
    >>> [part.x.shape for part in nv.binary_mnist()]
    [(55000, 784), (10000, 784)]
    """
    train = _binary_examples(folder, "train", PAPERS_TRAINING_EXAMPLES, random_labels)
    test = _binary_examples(folder, "t10k", 10_000, random_labels)
    return train, test


def _binary_examples(folder: Folder | None, part: Part, count: int, random_labels: bool) -> Examples:
    """The last `count` examples of a part."""
    images, digits = read_part("mnist", part, folder)
    x = np.divide(images[-count:].reshape(count, -1), 255, dtype=np.float32)
    if random_labels:
        # A hash, unlike a library's generator, gives the same tosses in every version.
        tosses = np.frombuffer(hashlib.shake_256(part.encode()).digest(count), np.uint8) % 2
        return Examples(x, tosses.astype(np.int32))
    return Examples(x, (digits[-count:] >= 5).astype(np.int32))


def _find_idx(folder: Path, name: str) -> Path:
    """The file `name` in `folder`, gzipped or not, and with a dash or a dot before "idx"."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    for stem in (name, name.replace("-idx", ".idx")):
        for path in (folder / stem, folder / f"{stem}.gz"):
            if path.is_file():
                return path
    raise InputError(f"{folder} holds neither {name} nor {name}.gz.")


def read_idx(path: Path, max_bytes: int) -> NDArray[np.uint8]:
    """Read an array of unsigned bytes. The contents, not the name, say whether the file is gzipped."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2)[:2] == _GZIP
            return _parse(gzip.GzipFile(fileobj=file) if is_gzipped else file, max_bytes)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from error


def _parse(file: io.BufferedIOBase, max_bytes: int) -> NDArray[np.uint8]:
    magic = file.read(4)
    dimensions = magic[3] if len(magic) == 4 else 0
    if not magic.startswith(_UNSIGNED_BYTES) or dimensions == 0:
        raise ValueError(f"it is not an IDX file of unsigned bytes (it starts with {magic!r})")
    shape = struct.unpack(f">{dimensions}I", _read_exactly(file, 4 * dimensions))
    if math.prod(shape) > max_bytes:
        raise ValueError(f"its header claims shape {shape}, more than the {max_bytes:,} bytes allowed")
    contents = _read_exactly(file, math.prod(shape))
    if file.read(1):
        raise ValueError(f"it holds more than its header's shape {shape}")
    return np.frombuffer(contents, np.uint8).reshape(shape)


def _read_exactly(file: io.BufferedIOBase, size: int) -> bytearray:
    """Read so many bytes, in blocks: memory grows with what the file holds, not with what it claims."""
    contents = bytearray()
    while len(contents) < size:
        block = file.read(min(_BLOCK_BYTES, size - len(contents)))
        if not block:
            raise ValueError(f"it is cut short, by at least {size - len(contents):,} bytes")
        contents += block
    return contents
