"""Running a frozen network over many examples once: in chunks, each kept under its inputs' hash."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from nonvacuous.core.files import Folder, write_whole
from nonvacuous.core.hashing import checksum, fingerprint
from nonvacuous.progress import Progress, Update

_BATCH_ROWS = 10
_CHUNK_ROWS = 500

Encode = Callable[[NDArray[Any]], Any]
"""Gives the features of a batch, and treats each of its rows alone."""


def encode_in_chunks(
    encode: Encode,
    computation: str,
    x: NDArray[Any],
    cache: Folder | None,
    progress: Progress,
    batch_rows: int = _BATCH_ROWS,
    chunk_rows: int | None = None,
) -> NDArray[np.float32]:
    """Compute `encode(x)`, or read the chunks of it that the cache holds.

    Args:
        encode: The frozen network.
        computation: A hash that tells it from any other.
        x: The examples.
        cache: The folder for the chunks, if they are to be kept.
        progress: Called after each chunk.
        batch_rows: How many examples the network takes at once.
        chunk_rows: How many a chunk has. By default, 500.
    """
    chunk_rows = chunk_rows or _CHUNK_ROWS
    encode = functools.partial(_encode_in_batches, encode, batch_rows)
    chunks = []
    for start in range(0, len(x), chunk_rows):
        rows = x[start : start + chunk_rows]
        chunks.append(cached(encode, computation, rows, cache))
        progress(Update("Features", start + len(rows), len(x), {}))
    return np.concatenate(chunks)


def _encode_in_batches(encode: Encode, batch_rows: int, rows: NDArray[Any]) -> NDArray[np.float32]:
    # The last batch is padded, so that one compiled program gives every row its features.
    batch_count = math.ceil(len(rows) / batch_rows)
    batches = np.resize(rows, (batch_count, batch_rows, *rows.shape[1:]))
    features = np.concatenate([np.asarray(encode(batch)) for batch in batches])
    return features[: len(rows)]


def cached(
    compute: Callable[[NDArray[Any]], NDArray[np.float32]],
    computation: str,
    rows: NDArray[Any],
    cache: Folder | None,
) -> NDArray[np.float32]:
    """`compute(rows)`, from the cache. If its file is absent, damaged or another's, it is made anew."""
    if cache is None:
        return compute(rows)
    file = Path(cache, f"{checksum([computation, fingerprint([rows])])}.safetensors")
    with contextlib.suppress(OSError, ValueError, safetensors.SafetensorError):
        ((seal, stored),) = safetensors.numpy.load(file.read_bytes()).items()
        if seal == _seal(file, stored):
            return stored
    features = compute(rows)
    write_whole(file.parent, {file.name: safetensors.numpy.save({_seal(file, features): features})})
    return features


def _seal(file: Path, features: NDArray[np.float32]) -> str:
    """The array's name in its file, which ties its contents to the file's name."""
    return checksum([file.stem, fingerprint([features])])
