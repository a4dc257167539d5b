"""MNIST and Fashion-MNIST: their IDX files, checked against their hashes, and the paper's two-class task."""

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
TRAINING_EXAMPLES = 55_000
_UNSIGNED_BYTES = b"\x00\x00\x08"
_GZIP = b"\x1f\x8b"
_BLOCK = 1 << 22


def read_part(name: str, part: Part, folder: Folder | None) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Read the images and the labels of one part of a data set, as they are stored."""
    check_choice("data set", name, NAMES)
    files = (f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte")
    images, labels = (_read(name, file, _locate(name, file, folder)) for file in files)
    return images, labels


def _locate(name: str, file: str, folder: Folder | None) -> Path:
    if folder is not None or name == "mnist":
        return find_idx(PACKAGED if folder is None else Path(folder), file)
    return cached(name, f"{file}.gz", _FASHION_MIRRORS, functools.partial(_read, name, file), _ADVICE)


def _read(name: str, file: str, path: Path) -> NDArray[np.uint8]:
    array = read_idx(path, most_bytes=60_000 * 28 * 28)
    digest = hashlib.sha256(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape))
    digest.update(array.data)
    if digest.hexdigest() != _checksums(name)[file]:
        title = "MNIST" if name == "mnist" else "Fashion-MNIST"
        raise InputError(f"{path} is damaged, or is not {title}'s {file}: its checksum differs.")
    return array


def _checksums(name: str) -> dict[str, str]:
    if name != "mnist":
        return _FASHION_SUMS
    return {
        file: digest for digest, file in map(str.split, (PACKAGED / "SHA256SUMS").read_text().splitlines())
    }


def binary_mnist(folder: Folder | None = None, *, random_labels: bool = False) -> tuple[Examples, Examples]:
    """Load the task of Dziugaite and Roy (2017): digits 0 to 4 are class 0, and 5 to 9 are class 1.

    Args:
        folder: Holds the four IDX files, gzipped or not. By default, the package's copy is read.
        random_labels: Replace every label, test labels too, by a coin toss. The tosses are always the same.

    Returns:
        The last 55,000 training examples, and the test examples. A row has 784 pixels divided by 255.

    >>> [part.x.shape for part in nv.binary_mnist()]
    [(55000, 784), (10000, 784)]
    """
    train = _examples(folder, "train", TRAINING_EXAMPLES, random_labels)
    return train, _examples(folder, "t10k", 10_000, random_labels)


def _examples(folder: Folder | None, part: Part, last: int, random_labels: bool) -> Examples:
    images, digits = (array[-last:] for array in read_part("mnist", part, folder))
    # A hash, unlike a library's generator, gives the same tosses in every version.
    tosses = np.frombuffer(hashlib.shake_256(part.encode()).digest(last), np.uint8) % 2
    labels = tosses if random_labels else digits >= 5
    return Examples(np.divide(images.reshape(last, -1), 255, dtype=np.float32), labels.astype(np.int32))


def find_idx(folder: Path, name: str) -> Path:
    """The file `name` in `folder`, gzipped or not, and with a dash or a dot before "idx"."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    for stem in (name, name.replace("-idx", ".idx")):
        for path in (folder / stem, folder / f"{stem}.gz"):
            if path.is_file():
                return path
    raise InputError(f"{folder} holds neither {name} nor {name}.gz.")


def read_idx(path: Path, most_bytes: int) -> NDArray[np.uint8]:
    """Read an array of unsigned bytes. The contents, not the name, say whether the file is gzipped."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == _GZIP
            return _parse(gzip.GzipFile(fileobj=file) if zipped else file, most_bytes)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from error


def _parse(file: io.BufferedIOBase, most_bytes: int) -> NDArray[np.uint8]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES or magic[3] == 0:
        raise ValueError(f"it is not an IDX file of unsigned bytes (it starts with {magic!r})")
    shape = struct.unpack(f">{magic[3]}I", _read_exactly(file, 4 * magic[3]))
    if math.prod(shape) > most_bytes:
        raise ValueError(f"its header claims shape {shape}, more than the {most_bytes:,} bytes allowed")
    contents = _read_exactly(file, math.prod(shape))
    if file.read(1):
        raise ValueError(f"it holds more than its header's shape {shape}")
    return np.frombuffer(contents, np.uint8).reshape(shape)


def _read_exactly(file: io.BufferedIOBase, size: int) -> bytearray:
    """Read so many bytes, in blocks: memory grows with what the file holds, not with what it claims."""
    contents = bytearray()
    while len(contents) < size:
        block = file.read(min(_BLOCK, size - len(contents)))
        if not block:
            raise ValueError(f"it is cut short, by at least {size - len(contents):,} bytes")
        contents += block
    return contents
