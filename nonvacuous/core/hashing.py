"""Hashes that tie a certificate to its arrays, and the versions of the software that made it."""

import functools
import hashlib
import importlib.metadata
import json
import math
import platform
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonvacuous.core import __version__

_BLOCK_ENTRIES = 1 << 20
# The most that rounding moves a sketch, as a share of its array's length.
_ROUNDING = 1e-4


def fingerprint(arrays: Iterable[Any], digest: Any = None) -> str:
    """SHA-256 over each array's type, shape and contents, in order, after what `digest` has already taken."""
    digest = digest or hashlib.sha256()
    for array in map(np.asarray, arrays):
        digest.update(header(array.dtype, array.shape))
        # In blocks, so that no array is copied whole.
        rows = np.atleast_1d(array)
        step = max(1, _BLOCK_ENTRIES // max(1, math.prod(rows.shape[1:])))
        for start in range(0, len(rows), step):
            digest.update(contents(rows[start : start + step]))
    return str(digest.hexdigest())


def header(dtype: np.dtype[Any], shape: Sequence[int]) -> bytes:
    """What is hashed before an array's contents."""
    return f"{dtype.name}{list(shape)}".encode()


def contents(array: NDArray[Any]) -> memoryview:
    """An array's little-endian, row-major bytes."""
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8).data


def checksum(value: Any) -> str:
    """SHA-256 of a JSON value, not of its spelling, so that other line ends or indentation change nothing."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def sketch(arrays: Iterable[Any]) -> list[float]:
    """For each array, its length and two fixed projections: a fingerprint that rounding hardly changes."""
    numbers = []
    for array in arrays:
        flat = np.asarray(array, np.float64).ravel()
        angles = np.arange(flat.size, dtype=np.float64) ** 2
        numbers += [np.linalg.norm(flat), flat @ np.cos(angles), flat @ np.sin(angles)]
    return list(map(float, numbers))


def sketches_agree(first: Sequence[float] | None, second: Sequence[float] | None) -> bool:
    """Whether two sketches are of the same arrays, up to rounding."""
    if first is None or second is None or len(first) != len(second):
        return False
    differences = np.abs(np.subtract(first, second)).reshape(-1, 3)
    lengths = np.reshape(first, (-1, 3))[:, :1]
    return bool((differences <= _ROUNDING * lengths).all())


@functools.cache
def versions() -> Mapping[str, str]:
    """The versions of this package, of Python, and of the libraries whose arithmetic it depends on."""
    libraries = {
        name: importlib.metadata.version(name) for name in ("numpy", "jax", "jaxlib", "flax", "optax")
    }
    return {"nonvacuous": __version__, "python": platform.python_version(), **libraries}
