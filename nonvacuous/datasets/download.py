"""Fetching a data set's file once, from the first mirror whose copy is sound."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from nonvacuous.core.errors import InputError, first_line

Check = Callable[[Path], object]
"""Raises an `InputError` unless the file is the right one, and whole."""


def cached(name: str, file: str, mirrors: Sequence[str], check: Check, advice: str) -> Path:
    """The path of a data set's file, which is downloaded unless the cache has a sound copy.

    Args:
        name: The data set's, which is its folder in the cache.
        file: The file's name, there and on each mirror.
        mirrors: Where to look, unless the environment names others.
        check: Tests a copy.
        advice: What to tell the user if no mirror has a sound one.
    """
    path = _cache_folder() / name / file
    try:
        check(path)
    except InputError:
        _download(path, os.environ.get("NONVACUOUS_MIRRORS", "").split() or mirrors, check, advice)
    return path


def _cache_folder() -> Path:
    if os.environ.get("NONVACUOUS_CACHE"):
        return Path(os.environ["NONVACUOUS_CACHE"])
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nonvacuous")


def _download(path: Path, mirrors: Sequence[str], check: Check, advice: str) -> None:
    faults = []
    for mirror in mirrors:
        address = f"{mirror.rstrip('/')}/{path.name}"
        try:
            _retrieve(address, path, check)
            return
        except InputError:
            faults.append(f"{address}: it sent something else, or a damaged copy")
        except (OSError, ValueError) as error:
            faults.append(f"{address}: {first_line(error)}")
    raise InputError(f"Cannot download {path.name} ({'; '.join(faults)}). {advice}")


def _retrieve(address: str, path: Path, check: Check) -> None:
    """Download a file in silence. It gets its name only once it has passed the check."""
    import pooch

    # Mirrors compress a file in different ways, so pooch cannot be given one hash for it.
    def download_and_check(address: str, output: str, _: object) -> None:
        pooch.HTTPDownloader(timeout=30)(address, output, None)
        check(Path(output))

    logger = pooch.get_logger()
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        path.unlink(missing_ok=True)
        pooch.retrieve(address, None, path.name, path.parent, downloader=download_and_check)
    finally:
        logger.disabled = was_disabled
