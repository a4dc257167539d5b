"""Independent random streams from the one key that a user passes everywhere, and Gaussian noise."""

import functools
import hashlib
import secrets
import zlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError

# Both generators are JAX's own. The wide one draws faster on a CPU, but must not derive keys: JAX 0.10 can
# compile a chain of wide keys into code that all but never ends. Philox is faster still, but JAX 0.12 cannot
# shard it.
_FOR_KEYS = "threefry2x32"
_FOR_DRAWS = "threefry4x32"


def stream(key: jax.Array, name: str) -> jax.Array:
    """A key for the purpose `name`, independent of `key`'s other streams."""
    key = typed_key(key)
    if jax.random.key_impl(key) != _FOR_KEYS:
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=_FOR_KEYS)
    return jax.random.fold_in(key, jnp.uint32(zlib.crc32(name.encode())))


def typed_key(key: jax.Array) -> jax.Array:
    """The key in its typed form, whether `jax.random.key` or `jax.random.PRNGKey` made it."""
    dtype = getattr(key, "dtype", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if is_typed and key.shape == ():
        return key
    if not is_typed and dtype == jnp.uint32 and key.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
        return typed_key(jax.random.wrap_key_data(key))
    raise InputError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}.")


def normals(key: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Independent standard normal float32 arrays, which are those of `jax.random.normal` to the last bit.

    That function's two steps are taken apart here, since a CPU vectorises each far better alone.
    """
    words = jax.random.bits(key, (len(shapes), 4), jnp.uint32)
    keys = wide_key(words)
    above_minus_one = np.nextafter(np.float32(-1), np.float32(0))

    def draw_uniforms() -> list[jax.Array]:
        return [
            jax.random.uniform(keys[position], shape, jnp.float32, minval=above_minus_one)
            for position, shape in enumerate(shapes)
        ]

    def transform() -> list[jax.Array]:
        return [np.float32(np.sqrt(2)) * jax.lax.erf_inv(each) for each in uniforms]

    uniforms = computed_once(draw_uniforms, shapes, words)
    return computed_once(transform, shapes, words)


def wide_key(words: jax.Array) -> jax.Array:
    """The key for draws that four random words make."""
    return jnp.asarray(jax.random.wrap_key_data(words, impl=_FOR_DRAWS))


def computed_once(
    compute: Callable[[], list[jax.Array]],
    shapes: Sequence[tuple[int, ...]],
    words: jax.Array,
    dtype: type = jnp.float32,
) -> list[jax.Array]:
    """Call `compute`, and keep XLA on a CPU from repeating it for each use of its results.

    JAX 0.10 repeats it even through an `optimization_barrier`, but cannot fuse across a branch. So on a CPU
    it runs in a branch that is always taken. A GPU would have to ask its host which branch to take.
    """

    def never() -> list[jax.Array]:
        filling = jnp.nan if dtype == jnp.float32 else 0
        return [jnp.full(shape, filling, dtype) for shape in shapes]

    always = (words[0, 0] | 1) > 0
    in_a_branch = functools.partial(jax.lax.cond, always, compute, never)
    return list(jax.lax.platform_dependent(cpu=in_a_branch, default=compute))


def seed_bytes(key: jax.Array, name: str) -> bytes:
    """The stream `name` of a key, as a seed that can be stored."""
    return np.asarray(jax.random.key_data(stream(key, name)), "<u4").tobytes()


def hashed_words(seed: bytes, count: int) -> NDArray[np.uint64]:
    """Random 64-bit words from SHAKE-256, which unlike a library's generator is the same in every version."""
    return np.frombuffer(hashlib.shake_256(seed).digest(8 * count), "<u8")


def unpredictable_key() -> jax.Array:
    """A key from the operating system's randomness."""
    words = jnp.array([secrets.randbits(32), secrets.randbits(32)], jnp.uint32)
    return typed_key(jax.random.wrap_key_data(words, impl=_FOR_KEYS))
