"""The names of a run's files, and which files in a folder a run wrote. No other file is ever replaced."""

import json
import os
import re
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np

from nonvacuous.core.errors import InputError
from nonvacuous.core.files import Folder, writing_to
from nonvacuous.core.hashing import fingerprint
from nonvacuous.deterministic.registry import KINDS
from nonvacuous.proof.kind import Kind

CERTIFICATE = "certificate.json"
HISTORY = "history.json"
PRIOR = "prior.safetensors"
POSTERIOR = "posterior.safetensors"
NETWORK = "network.safetensors"
CODE = "network.bin"
REPORT = "report.html"
PLOT = "training.png"
SURROGATE = "surrogate"
"""The folder, inside a run of the kind "disagreement", of the run that it builds on."""
UNFINISHED = "unfinished-run"

FILES = (CERTIFICATE, PRIOR, POSTERIOR, HISTORY)
"""Those of a stochastic network's run."""
OVERWRITE = "replace it with --overwrite (in Python, overwrite=True)"

# How the files that this package writes begin.
_OUR_RECORD = re.compile(rb'\{\s*"format": \d+,\s*"kind": ')
_OUR_NETWORKS = re.compile(rb'.{8}\{"\d+/\d+/', re.DOTALL)
_OUR_REPORT = re.compile(rb'<meta name="generator" content="nonvacuous">|<title>Certificate: ')
# `plots.as_png` writes 110 dots an inch straight after the header, where other programs name themselves.
_OUR_PLOT = re.compile(rb"\A\x89PNG.{29}\0\0\0\x09pHYs(\0\0\x10\xeb){2}", re.DOTALL)


def array_files(kind: Kind) -> list[str]:
    """The files of arrays that a run of this kind has."""
    files = [PRIOR]
    if kind.has_posterior:
        files.append(POSTERIOR)
    if kind.stored_as == "arrays":
        files.append(NETWORK)
    if kind.stored_as == "code":
        files.append(CODE)
    return files


def files_of(kind: Kind) -> list[str]:
    """All the files that saving a run of this kind writes."""
    return [CERTIFICATE, HISTORY, *array_files(kind)]


def read_file(path: Path) -> bytes:
    """A regular file's contents. Reading a device or a pipe might never end."""
    if not path.is_file():
        raise ValueError("the file is missing")
    return path.read_bytes()


def written_by_the_run(folder: Path) -> list[str]:
    """The files of the run that the folder holds, if any, with its report, plot and surrogate."""
    try:
        names = _files_in_the_record(folder)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        if not _OUR_RECORD.match(_start_of(folder / CERTIFICATE)):
            return []
        # A damaged record is still a run's, but no longer says which other files are.
        names = list(FILES)
    if _OUR_REPORT.search(_start_of(folder / REPORT)):
        names.append(REPORT)
    if _OUR_PLOT.search(_start_of(folder / PLOT)):
        names.append(PLOT)
    return [name for name in names if os.path.lexists(folder / name)]


def _files_in_the_record(folder: Path) -> list[str]:
    record = json.loads(read_file(folder / CERTIFICATE))
    if "checksum" not in record:
        raise ValueError("it is damaged, or another program's")
    kind = KINDS.get(record["kind"])
    names = _files_of_an_own_kind(folder, record["hashes"]) if kind is None else files_of(kind)
    # A link leads to a run that is kept elsewhere.
    if record.get("surrogate") and not (folder / SURROGATE).is_symlink():
        names += [f"{SURROGATE}/{name}" for name in written_by_the_run(folder / SURROGATE)]
    return names


def _files_of_an_own_kind(folder: Path, hashes: dict[str, str]) -> list[str]:
    """A folder does not hold a user's own kind, so that run's files are known by what it hashed."""
    names = [CERTIFICATE, HISTORY, PRIOR]
    if "posterior" in hashes:
        names.append(POSTERIOR)
    if "network" not in hashes:
        return names
    if (folder / CODE).is_file() and fingerprint([np.fromfile(folder / CODE, np.uint8)]) == hashes["network"]:
        names.append(CODE)
    elif _OUR_NETWORKS.match(_start_of(folder / NETWORK)):
        names.append(NETWORK)
    return names


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(2048)


def check_free(folder: Folder, names: Collection[str] = FILES, *, overwrite: bool) -> None:
    """Refuse a folder in which these files could not be written. It is worth knowing before training."""
    path = Path(folder)
    with writing_to(path):
        ours = written_by_the_run(path)
        for name in names:
            if os.path.lexists(path / name) and name not in ours:
                raise InputError(
                    f"{path} already holds {name}, which is no part of a run there, and so is never "
                    "replaced. Move it away, or choose another folder."
                )
        if ours and not overwrite:
            raise InputError(f"{path} already holds {CERTIFICATE}. Choose another folder, or {OVERWRITE}.")
        # Try a write, in the folder or in the nearest one above it that exists.
        nearest = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
        tempfile.TemporaryFile(dir=nearest).close()
