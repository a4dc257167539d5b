"""Running a frozen network over many examples once: in chunks, each kept under its inputs' hash."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from nonvacuous.core.files import Folder, write_whole
from nonvacuous.core.hashing import checksum, fingerprint
from nonvacuous.progress import Progress, Update

_BATCH, _CHUNK = 10, 500


def mapped(
    encode: Callable[[NDArray[Any]], Any],
    computation: str,
    x: NDArray[Any],
    cache: Folder | None,
    progress: Progress,
) -> NDArray[np.float32]:
    """`encode(x)`, for a function that treats each row alone. `computation` tells it from any other."""

    def computed(rows: NDArray[Any]) -> NDArray[np.float32]:
        # Every batch has one shape, so that one program gives each row its features.
        padded = np.resize(rows, (-(-len(rows) // _BATCH), _BATCH, *rows.shape[1:]))
        return np.concatenate([np.asarray(encode(batch)) for batch in padded])[: len(rows)]

    parts = []
    for start in range(0, len(x), _CHUNK):
        rows = x[start : start + _CHUNK]
        if cache is None:
            parts.append(computed(rows))
        else:
            name = checksum([computation, fingerprint([rows])])
            parts.append(_kept(Path(cache), name, functools.partial(computed, rows)))
        progress(Update("Features", start + len(rows), len(x), {}))
    return np.concatenate(parts)


def _kept(folder: Path, name: str, compute: Callable[[], NDArray[np.float32]]) -> NDArray[np.float32]:
    """The array that is stored under this name. One that is absent, damaged or misplaced is made anew."""
    file = folder / f"{name}.safetensors"
    with contextlib.suppress(OSError, ValueError, safetensors.SafetensorError):
        ((label, array),) = safetensors.numpy.load(file.read_bytes()).items()
        if label == checksum([name, fingerprint([array])]):
            return array
    array = compute()
    write_whole(folder, {file.name: safetensors.numpy.save({checksum([name, fingerprint([array])]): array})})
    return array
