"""Writing files atomically, locking folders, and reporting a fault by the name of its file."""

import contextlib
import os
import secrets
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import filelock

from nonvacuous.core.errors import DamagedRunError, InputError, first_line

Folder = str | os.PathLike[str]


def write_whole(folder: Path, files: Mapping[str, bytes], stale: Collection[str] = ()) -> None:
    """Write every file aside, and only then remove the `stale` ones and move the new into place, in order.

    A full disk therefore changes nothing. The last file vouches for the rest, and is absent meanwhile.
    """
    staged = {name: folder / f".{name}.{secrets.token_hex(4)}.part" for name in files}
    with writing_to(folder):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, contents in files.items():
                for left_by_a_kill in folder.glob(f".{name}.????????.part"):
                    left_by_a_kill.unlink()
                _write_to_disk(staged[name], contents)
            if len(files) > 1:
                (folder / list(files)[-1]).unlink(missing_ok=True)
            for name in stale:
                (folder / name).unlink(missing_ok=True)
            for name, path in staged.items():
                path.replace(folder / name)
        finally:
            for path in staged.values():
                with contextlib.suppress(OSError):
                    path.unlink()


def _write_to_disk(path: Path, contents: bytes) -> None:
    with path.open("xb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn an operating-system error into an `InputError` that names the folder."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}.") from error


@contextlib.contextmanager
def reading(path: Path, advice: str = "") -> Iterator[None]:
    """Turn any error in parsing a stored file into a `DamagedRunError` that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error).rstrip(".")
        raise DamagedRunError(f"{path} is damaged: {cause}. {advice}".strip()) from error


@contextlib.contextmanager
def exclusive(lock_file: Path) -> Iterator[None]:
    """Hold a lock, or refuse if another process has it. The operating system drops it when a process dies."""
    lock = filelock.FileLock(lock_file, blocking=False)
    with writing_to(lock_file.parent):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another run is using {lock_file.parent}. Wait, or use another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()
