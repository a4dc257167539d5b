"""Prefix-free codes for a network: no file starts another, so Occam's bound can charge its length.

The entropy code holds whole numbers q, mostly 0, and a step for each leaf. The leaf is the prior's mean plus
step·q, with q in the prior's whitened coordinates. docs/run-folder.md gives the format bit by bit.
"""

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
MAX_EXPONENT, MAX_LEVEL = 200, 2**20
_BANDS, _MAX_BITS = 12, 40
_FLOATS = {"float32": "<f4", "float16": "<f2"}


class Quantised(NamedTuple):
    """One leaf. Its step is 2^(exponent/4), and its `levels` q have its shape."""

    exponent: int
    levels: NDArray[np.int64]


def encode(prior: Prior, leaves: Sequence[Quantised]) -> bytes:
    """The entropy code of the prior's free leaves: its length, its bits, and a checksum."""
    bits = "".join(leaf_bits(prior, *each) for each in zip(prior.free, leaves, strict=True))
    size = -(-len(bits) // 8)
    body = _varint(size) + int(bits.ljust(8 * size, "0"), 2).to_bytes(size)
    return body + checksum(prior, body)


def checksum(prior: Prior, body: bytes) -> bytes:
    """A file's CRC-32. It covers the prior too, under another of which the bits would be another network."""
    return zlib.crc32(bytes.fromhex(prior.fingerprint()) + body).to_bytes(4)


def encode_floats(prior: Prior, leaves: Sequence[Any], code: Code) -> bytes:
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
        code: As given to `occam`.

    Returns:
        The parameters.

    Raises:
        InputError: If the file is damaged, or does not fit the prior.

    >>> run = nv.deterministic.occam(model, prior, posterior.mean, data, code="float16")
    >>> decode(prior, run.subject.code, "float16")["params"]["Dense_0"]["kernel"].shape
    (4, 8)
    """
    check_prior(prior)
    check_choice("code", code, CODES)
    if not isinstance(contents, bytes | bytearray):
        raise InputError(f"contents must be the file's bytes, not a {type(contents).__name__}.")
    leaves, structure = jax.tree.flatten(prior.mean)
    if code == "entropy":
        free = [
            dequantised(prior, *each) for each in zip(prior.free, read_levels(prior, contents), strict=True)
        ]
    else:
        free = _read_floats([leaves[position] for position in prior.free], contents, np.dtype(_FLOATS[code]))
    for position, leaf in zip(prior.free, free, strict=True):
        _require(np.isfinite(np.asarray(leaf)).all(), "a weight is not finite")
        leaves[position] = leaf
    return jax.tree.unflatten(structure, leaves)


def dequantised(prior: Prior, position: int, leaf: Quantised) -> jax.Array:
    whitened = jnp.asarray(np.float32(2 ** (leaf.exponent / 4)) * leaf.levels.astype(np.float32))
    with jax.default_matmul_precision("highest"):
        return jnp.asarray(
            jax.tree.leaves(prior.mean)[position] + prior.layer_of(position).coloured(whitened)
        )


def leaf_bits(prior: Prior, position: int, leaf: Quantised) -> str:
    """Golomb–Rice codes of where the levels are not 0, and of what they are there."""
    parts = [_gamma(2 * abs(leaf.exponent) + (leaf.exponent <= 0))]
    for band in _bands(prior, position):
        levels = leaf.levels.ravel()[band]
        (places,) = np.nonzero(levels)
        parts.append(_gamma(len(places) + 1))
        if len(places):
            sizes, gaps = np.abs(levels[places]) - 1, np.diff(places, prepend=-1) - 1
            gap_bits, size_bits = _best_rice(gaps), _best_rice(sizes)
            parts += [_gamma(gap_bits + 1), _gamma(size_bits + 1)]
            for gap, size, negative in zip(gaps.tolist(), sizes.tolist(), levels[places] < 0, strict=True):
                parts += [_rice(gap, gap_bits), "1" if negative else "0", _rice(size, size_bits)]
    return "".join(parts)


def read_levels(prior: Prior, contents: bytes) -> list[Quantised]:
    """The inverse of `encode`."""
    body, centre = contents[:-4], jax.tree.leaves(prior.mean)
    _require(len(body) > 1 and checksum(prior, body) == contents[-4:], "its checksum differs")
    payload = next((body[at:] for at in range(1, 7) if body[:at] == _varint(max(0, len(body) - at))), b"")
    _require(payload, "it is not as long as it says")
    reader, leaves = _Reader(f"{int.from_bytes(payload):0{8 * len(payload)}b}"), []
    for position in prior.free:
        size, negative = divmod(reader.gamma(), 2)
        _require(size <= MAX_EXPONENT, "a step is out of range")
        levels = np.zeros(centre[position].size, np.int64)
        for band in _bands(prior, position):
            _read_band(reader, band, levels)
        leaves.append(Quantised(-size if negative else size, levels.reshape(centre[position].shape)))
    rest = reader.bits[reader.at :]
    _require(len(rest) < 8 and "1" not in rest, "it holds more than the prior's parameters")
    return leaves


def _read_band(reader: "_Reader", band: NDArray[np.int64], levels: NDArray[np.int64]) -> None:
    count, place = reader.gamma() - 1, -1
    gap_bits, size_bits = (reader.gamma() - 1, reader.gamma() - 1) if count else (0, 0)
    for _ in range(count):
        place += reader.rice(gap_bits) + 1
        level = (1 - 2 * reader.take(1)) * (reader.rice(size_bits) + 1)
        _require(place < len(band) and abs(level) <= MAX_LEVEL, "a weight is out of range")
        levels[band[place]] = level


class _Reader:
    def __init__(self, bits: str) -> None:
        self.bits, self.at = bits, 0

    def take(self, count: int) -> int:
        _require(
            count <= _MAX_BITS and self.at + count <= len(self.bits), "a number is cut short or too long"
        )
        self.at += count
        return int(self.bits[self.at - count : self.at] or "0", 2)

    def zeros(self) -> int:
        """How many there are before the next 1, which is read too."""
        first, self.at = self.at, self.bits.find("1", self.at) + 1
        _require(self.at, "it ends too soon")
        return self.at - 1 - first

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
    return "0" * (number >> width) + f"{(1 << width) + number % (1 << width):b}"


def _best_rice(numbers: NDArray[np.int64]) -> int:
    return min(range(32), key=lambda width: int(np.sum(numbers >> width)) + width * len(numbers))


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([128 + number % 128]) + _varint(number // 128)


def _read_floats(like: Sequence[jax.Array], contents: bytes, dtype: np.dtype[Any]) -> list[jax.Array]:
    ends = np.cumsum([leaf.size for leaf in like])
    _require(len(contents) == ends[-1] * dtype.itemsize, "it is not as long as the prior's parameters")
    parts = np.split(np.frombuffer(contents, dtype).astype(np.float32), ends[:-1])
    return [jnp.asarray(part.reshape(leaf.shape)) for part, leaf in zip(parts, like, strict=True)]


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise InputError(f"The compressed network is damaged, or belongs to another prior: {fault}.")
