"""Prefix-free codes for a network: no file starts another, so Occam's bound can charge its length.

The entropy code holds whole numbers q, mostly 0, and a step for each leaf. The leaf is the prior's mean plus
step·q, with q in the prior's whitened coordinates. docs/run-folder.md gives the format bit by bit.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, check_choice
from nonvacuous.core.trees import Params
from nonvacuous.proof.prior import Prior, check_prior

Code = Literal["entropy", "float32", "float16"]

CODES = ("entropy", "float32", "float16")
MAX_EXPONENT = 200
MAX_LEVEL = 2**20
_BANDS = 12
_MAX_BITS = 40
_CHECKSUM_BYTES = 4
_FLOATS = {"float32": "<f4", "float16": "<f2"}


class Quantised(NamedTuple):
    """One leaf. Its step is 2^(exponent/4), and its `levels` q have its shape."""

    exponent: int
    levels: NDArray[np.int64]


def encode(prior: Prior, leaves: Sequence[Quantised]) -> bytes:
    """The entropy code of the prior's free leaves: its length, its bits, and a checksum."""
    pairs = zip(prior.free, leaves, strict=True)
    bits = "".join(leaf_bits(prior, position, leaf) for position, leaf in pairs)
    size = math.ceil(len(bits) / 8)
    payload = int(bits.ljust(8 * size, "0"), 2).to_bytes(size)
    body = _varint(size) + payload
    return body + checksum(prior, body)


def checksum(prior: Prior, body: bytes) -> bytes:
    """A file's CRC-32. It covers the prior too, under another of which the bits would be another network."""
    return zlib.crc32(bytes.fromhex(prior.fingerprint()) + body).to_bytes(_CHECKSUM_BYTES)


def encode_floats(prior: Prior, leaves: Sequence[Any], code: Code) -> bytes:
    """The prior's free leaves, each weight as a little-endian float."""
    with np.errstate(over="ignore"):
        rounded = [np.asarray(leaves[position]).astype(_FLOATS[code]) for position in prior.free]
    if not all(np.isfinite(leaf).all() for leaf in rounded):
        raise InputError(f"A weight is too large for the code {code!r}.")
    return b"".join(leaf.tobytes() for leaf in rounded)


def decode(prior: Prior, contents: bytes, code: Code = "entropy") -> Params:
    """Decode the network in a file that `occam` wrote.

    Args:
        prior: The prior that it was written against.
        contents: The bytes of `network.bin`.
        code: The code that it was written in: "entropy", "float32" or "float16".

    Returns:
        The parameters.

    Raises:
        InputError: If the file is damaged, or does not fit the prior.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data = (x, x[:, 0] > x[:, 1])
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> run = nv.deterministic.occam(model, prior, prior.mean, data, code="float16")
    >>> nv.deterministic.decode(prior, run.subject.code, "float16")["params"]["Dense_0"]["kernel"].shape
    (4, 8)
    """
    check_prior(prior)
    check_choice("code", code, CODES)
    if not isinstance(contents, bytes | bytearray):
        raise InputError(f"contents must be the file's bytes, not a {type(contents).__name__}.")
    leaves, structure = jax.tree.flatten(prior.mean)
    if code == "entropy":
        pairs = zip(prior.free, read_levels(prior, contents), strict=True)
        free = [dequantised(prior, position, leaf) for position, leaf in pairs]
    else:
        free = _read_floats([leaves[position] for position in prior.free], contents, np.dtype(_FLOATS[code]))
    for position, leaf in zip(prior.free, free, strict=True):
        _require(np.isfinite(np.asarray(leaf)).all(), "a weight is not finite")
        leaves[position] = leaf
    return jax.tree.unflatten(structure, leaves)


def dequantised(prior: Prior, position: int, leaf: Quantised) -> jax.Array:
    """The weights that a quantised leaf stands for."""
    step = np.float32(2 ** (leaf.exponent / 4))
    whitened = jnp.asarray(step * leaf.levels.astype(np.float32))
    with jax.default_matmul_precision("highest"):
        distance = prior.layer_of(position).coloured(whitened)
    return jnp.asarray(jax.tree.leaves(prior.mean)[position] + distance)


def leaf_bits(prior: Prior, position: int, leaf: Quantised) -> str:
    """A leaf's exponent, whose sign is the lowest bit, and then each of its bands."""
    exponent = _gamma(2 * abs(leaf.exponent) + (leaf.exponent <= 0))
    return exponent + "".join(_band_bits(leaf.levels.ravel()[band]) for band in _bands(prior, position))


def _band_bits(levels: NDArray[np.int64]) -> str:
    """Golomb–Rice codes of where the levels are not 0, and of what they are there."""
    (places,) = np.nonzero(levels)
    parts = [_gamma(len(places) + 1)]
    if len(places):
        gaps = np.diff(places, prepend=-1) - 1
        sizes = np.abs(levels[places]) - 1
        gap_bits = _best_rice(gaps)
        size_bits = _best_rice(sizes)
        parts += [_gamma(gap_bits + 1), _gamma(size_bits + 1)]
        for gap, size, negative in zip(gaps.tolist(), sizes.tolist(), levels[places] < 0, strict=True):
            parts += [_rice(gap, gap_bits), "1" if negative else "0", _rice(size, size_bits)]
    return "".join(parts)


def read_levels(prior: Prior, contents: bytes) -> list[Quantised]:
    """The inverse of `encode`."""
    body = contents[:-_CHECKSUM_BYTES]
    _require(len(body) > 1 and checksum(prior, body) == contents[-_CHECKSUM_BYTES:], "its checksum differs")
    reader = _Reader(_payload(body))
    centre = jax.tree.leaves(prior.mean)
    leaves = []
    for position in prior.free:
        size, negative = divmod(reader.gamma(), 2)
        _require(size <= MAX_EXPONENT, "a step is out of range")
        levels = np.zeros(centre[position].size, np.int64)
        for band in _bands(prior, position):
            levels[band] = _read_band(reader, len(band))
        leaves.append(Quantised(-size if negative else size, levels.reshape(centre[position].shape)))
    padding = reader.bits[reader.at :]
    _require(len(padding) < 8 and "1" not in padding, "it holds more than the prior's parameters")
    return leaves


def _payload(body: bytes) -> bytes:
    """What follows the length at the start of the body, if that is its length."""
    header = next((at for at, byte in enumerate(body, 1) if byte < 128), len(body))
    payload = body[header:]
    _require(payload and body[:header] == _varint(len(payload)), "it is not as long as it says")
    return payload


def _read_band(reader: _Reader, size: int) -> NDArray[np.int64]:
    levels = np.zeros(size, np.int64)
    count = reader.gamma() - 1
    if not count:
        return levels
    gap_bits = reader.gamma() - 1
    size_bits = reader.gamma() - 1
    place = -1
    for _ in range(count):
        place += reader.rice(gap_bits) + 1
        sign = -1 if reader.take(1) else 1
        magnitude = reader.rice(size_bits) + 1
        _require(place < size and magnitude <= MAX_LEVEL, "a weight is out of range")
        levels[place] = sign * magnitude
    return levels


class _Reader:
    """Reads numbers from a payload's bits, starting at each byte's highest."""

    def __init__(self, payload: bytes) -> None:
        self.bits = f"{int.from_bytes(payload):0{8 * len(payload)}b}"
        self.at = 0

    def take(self, count: int) -> int:
        """The number in the next `count` bits."""
        start = self.at
        self.at += count
        _require(count <= _MAX_BITS and self.at <= len(self.bits), "a number is cut short or too long")
        return int(self.bits[start : self.at] or "0", 2)

    def zeros(self) -> int:
        """How many zeros come before the next 1, which is read too."""
        start = self.at
        one = self.bits.find("1", start)
        _require(one >= 0, "it ends too soon")
        self.at = one + 1
        return one - start

    def gamma(self) -> int:
        width = self.zeros()
        return self.take(width) + (1 << width)

    def rice(self, width: int) -> int:
        high = self.zeros()
        return self.take(width) + (high << width)


def _bands(prior: Prior, position: int) -> list[NDArray[np.int64]]:
    """The leaf's entries, grouped by the prior's variance, since that foretells how many are 0."""
    factors = prior.layer_of(position).factors(jax.tree.leaves(prior.mean)[position].shape)
    # The offset keeps a knee, where the factor is exactly 1/√2, away from the edge of a band.
    numbers = np.minimum(0.37 - 2 * np.log2(np.maximum(factors.ravel(), 1e-30)), _BANDS - 1).astype(int)
    return [np.flatnonzero(numbers == number) for number in np.unique(numbers)]


def _gamma(number: int) -> str:
    """Elias's code for a number of at least 1."""
    return f"{number:0{2 * number.bit_length() - 1}b}"


def _rice(number: int, width: int) -> str:
    """Rice's code: the high part in unary, then a 1 and the low `width` bits."""
    high, low = divmod(number, 1 << width)
    return f"{(1 << width) + low:0{high + 1 + width}b}"


def _best_rice(numbers: NDArray[np.int64]) -> int:
    """The width for which Rice's code of these numbers is shortest."""
    return min(range(32), key=lambda width: int(np.sum(numbers >> width)) + width * len(numbers))


def _varint(number: int) -> bytes:
    """LEB128: seven bits a byte, the lowest first, with the highest bit set in all bytes but the last."""
    return bytes([number]) if number < 128 else bytes([128 + number % 128]) + _varint(number // 128)


def _read_floats(like: Sequence[jax.Array], contents: bytes, dtype: np.dtype[Any]) -> list[jax.Array]:
    ends = np.cumsum([leaf.size for leaf in like])
    _require(len(contents) == ends[-1] * dtype.itemsize, "it is not as long as the prior's parameters")
    parts = np.split(np.frombuffer(contents, dtype).astype(np.float32), ends[:-1])
    return [jnp.asarray(part.reshape(leaf.shape)) for part, leaf in zip(parts, like, strict=True)]


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise InputError(f"The compressed network is damaged, or belongs to another prior: {fault}.")
