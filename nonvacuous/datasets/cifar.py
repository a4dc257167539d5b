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

NAME = "cifar10"
TRAINING_SHAPE = (50_000, 32, 32, 3)

ImagesAndLabels = tuple[NDArray[np.uint8], NDArray[np.uint8]]

_ARCHIVE = "cifar-10-binary.tar.gz"
_UNPACKED_FOLDER = "cifar-10-batches-bin"
_TEST_FILE = "test_batch.bin"
_MIRRORS = ("https://www.cs.toronto.edu/~kriz",)
_SUMS = {
    "data_batch_1.bin": "cee916563c9f80d84e3cc88e17fdc0941787f1244f00a67874d45b261883ada5",
    "data_batch_2.bin": "a591ca11fa1708a91ee40f54b3da4784ccd871ecf2137de63f51ada8b3fa57ed",
    "data_batch_3.bin": "bbe8596564c0f86427f876058170b84dac6670ddf06d79402899d93ceea26f67",
    "data_batch_4.bin": "014e562d6e23c72197cc727519169a60359f5eccd8945ad5a09d710285ff4e48",
    "data_batch_5.bin": "755304fc0b379caeae8c14f0dac912fbc7d6cd469eb67a1029a08a39453a9add",
}
_RECORD_BYTES = 1 + 3 * 32 * 32
_MAX_BYTES = 10_000 * _RECORD_BYTES
_ADVICE = f"Point --data-dir (in Python, folder=) at a folder with {_ARCHIVE}, or with its six .bin files."


def read_parts(folder: Folder | None) -> tuple[ImagesAndLabels, ImagesAndLabels]:
    """The training and the test images, each with their labels.

    The training files are held to their hashes. The test file may be shorter than the official one.
    """
    if folder is None:
        path = cached(NAME, _ARCHIVE, _MIRRORS, _read_records, _ADVICE)
    else:
        inside = (Path(folder, name) for name in (_UNPACKED_FOLDER, _ARCHIVE))
        path = next((path for path in inside if path.exists()), Path(folder))
    *train, test = _read_records(path)
    return _images_and_labels(np.concatenate(train)), _images_and_labels(test)


def _images_and_labels(records: NDArray[np.uint8]) -> ImagesAndLabels:
    planes = records[:, 1:].reshape(-1, 3, 32, 32)
    return np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), records[:, 0]


def _read_records(path: Path) -> list[NDArray[np.uint8]]:
    """The records of each of the six files, from a folder or an archive."""
    names = [*_SUMS, _TEST_FILE]
    try:
        files = _read_folder(path, names) if path.is_dir() else _read_archive(path, names)
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error).rstrip(':')}. {_ADVICE}") from error
    for name in names:
        if name not in files:
            raise InputError(f"{path} has no {name}. The Python and Matlab editions are not read. {_ADVICE}")
        if name in _SUMS and hashlib.sha256(files[name]).hexdigest() != _SUMS[name]:
            raise InputError(f"{name} in {path} is damaged, or is not CIFAR-10's: its checksum differs.")
    if not _holds_labelled_images(files[_TEST_FILE]):
        raise InputError(f"{_TEST_FILE} in {path} is damaged: it is not up to 10,000 whole, labelled images.")
    return [np.frombuffer(files[name], np.uint8).reshape(-1, _RECORD_BYTES) for name in names]


def _holds_labelled_images(contents: bytes) -> bool:
    has_whole_records = 0 < len(contents) <= _MAX_BYTES and len(contents) % _RECORD_BYTES == 0
    return has_whole_records and max(contents[::_RECORD_BYTES]) <= 9


def _read_folder(folder: Path, names: list[str]) -> dict[str, bytes]:
    files = {}
    for name in names:
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                files[name] = file.read(_MAX_BYTES + 1)
    return files


def _read_archive(path: Path, names: list[str]) -> dict[str, bytes]:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            file = archive.extractfile(member) if name in names and member.isfile() else None
            if file is not None:
                files[name] = file.read(_MAX_BYTES + 1)
        # A compressed file's checksum is tested only at its end.
        while archive.fileobj.read(_MAX_BYTES):
            pass
    return files
