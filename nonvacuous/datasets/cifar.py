"""CIFAR-10 (Krizhevsky 2009) in its official binary format, where a record is a label and three planes."""

import hashlib
import tarfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.files import Folder
from nonvacuous.datasets.download import cached

NAME, SHAPE = "cifar10", (50_000, 32, 32, 3)
Part = tuple[NDArray[np.uint8], NDArray[np.uint8]]

_ARCHIVE, _UNPACKED, _TEST = "cifar-10-binary.tar.gz", "cifar-10-batches-bin", "test_batch.bin"
_MIRRORS = ("https://www.cs.toronto.edu/~kriz",)
_SUMS = {
    "data_batch_1.bin": "cee916563c9f80d84e3cc88e17fdc0941787f1244f00a67874d45b261883ada5",
    "data_batch_2.bin": "a591ca11fa1708a91ee40f54b3da4784ccd871ecf2137de63f51ada8b3fa57ed",
    "data_batch_3.bin": "bbe8596564c0f86427f876058170b84dac6670ddf06d79402899d93ceea26f67",
    "data_batch_4.bin": "014e562d6e23c72197cc727519169a60359f5eccd8945ad5a09d710285ff4e48",
    "data_batch_5.bin": "755304fc0b379caeae8c14f0dac912fbc7d6cd469eb67a1029a08a39453a9add",
}
_RECORD = 1 + 3 * 32 * 32
_MAX_BYTES = 10_000 * _RECORD
_ADVICE = f"Point --data-dir (in Python, folder=) at a folder with {_ARCHIVE}, or with its six .bin files."


def read_parts(folder: Folder | None) -> tuple[Part, Part]:
    """The training and the test images, each with their labels.

    The training files are held to their hashes. The test file may be shorter than the official one.
    """
    place = cached(NAME, _ARCHIVE, _MIRRORS, _read, _ADVICE) if folder is None else Path(folder)
    *train, test = _read(
        next((each for each in (place / _UNPACKED, place / _ARCHIVE) if each.exists()), place)
    )
    return _parsed(np.concatenate(train)), _parsed(test)


def _parsed(records: NDArray[np.uint8]) -> Part:
    return np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), records[:, 0]


def _read(place: Path) -> list[NDArray[np.uint8]]:
    """The records of each of the six files, from a folder or an archive."""
    names = [*_SUMS, _TEST]
    try:
        files = _loose(place, names) if place.is_dir() else _packed(place, names)
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise InputError(f"Cannot read {place}: {first_line(error).rstrip(':')}. {_ADVICE}") from error
    for name in names:
        if name not in files:
            raise InputError(f"{place} has no {name}. The Python and Matlab editions are not read. {_ADVICE}")
        if name in _SUMS and hashlib.sha256(files[name]).hexdigest() != _SUMS[name]:
            raise InputError(f"{name} in {place} is damaged, or is not CIFAR-10's: its checksum differs.")
    if len(test := files[_TEST]) not in range(_RECORD, _MAX_BYTES + 1, _RECORD) or max(test[::_RECORD]) > 9:
        raise InputError(f"{_TEST} in {place} is damaged: it is not up to 10,000 whole, labelled images.")
    return [np.frombuffer(files[name], np.uint8).reshape(-1, _RECORD) for name in names]


def _loose(folder: Path, names: list[str]) -> dict[str, bytes]:
    files = {}
    for name in names:
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                files[name] = file.read(_MAX_BYTES + 1)
    return files


def _packed(path: Path, names: list[str]) -> dict[str, bytes]:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in names and member.isfile() and (file := archive.extractfile(member)):
                files[name] = file.read(_MAX_BYTES + 1)
        # A compressed file's checksum is tested only at its end.
        while archive.fileobj.read(_MAX_BYTES):
            pass
    return files
