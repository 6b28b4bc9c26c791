"""Random draws for initialisation that compile nothing when they run eagerly.

XLA takes far longer to compile a generator for each new shape than to run it. So, given a
concrete key, small draws compute the bits of `jax.random.bits` in NumPy. Every later step is
exact or rounds once, which makes the values the same eagerly, under `jit` and under `vmap`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.errors import ConfigError
from embrax.core.tracing import is_traced

_HOST_LIMIT = 1 << 22  # Beyond this many values, compiling costs less than NumPy does.
_BLOCK = 1 << 14
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def as_key(rng: Any, name: str = "rng") -> Array:
    """One typed key, from a typed key or a raw `jax.random.PRNGKey`."""
    dtype, shape = getattr(rng, "dtype", None), getattr(rng, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if shape == ():
            return rng  # type: ignore[no-any-return]
    elif dtype == np.uint32 and shape in ((2,), (4,)):
        return jax.random.wrap_key_data(rng)  # type: ignore[no-any-return]
    given = repr(rng) if not shape else f"an array of shape {shape}"
    raise ConfigError(f"{name} must be one key, such as jax.random.key(0), but got {given}.")


def _host_words(key: Array) -> tuple[int, int] | None:
    """The two words of a concrete key of JAX's default generator, outside any `jit`."""
    data = jax.random.key_data(key)
    if is_traced(data) or str(key.dtype) != "key<fry>" or not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        return None
    first, second = np.asarray(data).tolist()
    return first, second


def _threefry(words: tuple[int, int], counter: Any) -> tuple[Any, Any]:
    """Threefry-2x32 of the block (0, counter), for an int or a uint32 array."""

    def wrap(value: Any) -> Any:
        return value & 0xFFFFFFFF if isinstance(value, int) else value

    schedule = (*words, words[0] ^ words[1] ^ 0x1BD11BDA)
    left, right = schedule[0], wrap(counter + schedule[1])
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            left = wrap(right + left)
            right = (wrap(right << distance) | (right >> (32 - distance))) ^ left
        left = wrap(left + schedule[group % 3])
        right = wrap(right + wrap(schedule[(group + 1) % 3] + group))
    return left, right


def fold_in(key: Array, *values: int) -> Array:
    """`jax.random.fold_in` of each value in turn."""
    words = _host_words(key)
    if words is None:
        return functools.reduce(jax.random.fold_in, values, key)
    for value in values:
        words = _threefry(words, value)
    data = jax.device_put(np.array(words, np.uint32))
    return jax.random.wrap_key_data(data, impl="threefry2x32")  # type: ignore[no-any-return]


def _blockwise(fn: Any, values: Any, dtype: Any) -> Any:
    """Maps `fn` over a flat NumPy array in blocks of one size, which fit the cache."""
    out = np.empty(values.size, dtype)
    for start in range(0, values.size, _BLOCK):
        out[start : start + _BLOCK] = fn(values[start : start + _BLOCK])
    return out


def symmetric(key: Array, shape: tuple[int, ...]) -> Any:
    """Uniform float32 values in the open interval (-1, 1), as a NumPy or a JAX array."""
    words, size = _host_words(key), math.prod(shape)
    if words is None or size > _HOST_LIMIT:
        bits = jax.random.bits(key, shape, jnp.uint32)
    else:
        counters = np.arange(size, dtype=np.uint32)
        bits = _blockwise(lambda c: np.bitwise_xor(*_threefry(words, c)), counters, np.uint32)
    odd = ((bits >> 8) | 1).astype(np.int32) - (1 << 23)
    return _settle((odd.astype(np.float32) * np.float32(2.0**-23)).reshape(shape))


def _settle(values: Any) -> Any:
    """Keeps XLA from merging this step with the next, which would round differently."""
    return jax.lax.optimization_barrier(values) if is_traced(values) else values


def affine(values: Any, scale: float, shift: float = 0.0) -> Any:
    """`values * scale + shift`, rounded alike in NumPy and XLA."""
    number = values.dtype.type
    if not scale:
        return values * number(0) + number(shift)
    # Adding first leaves XLA nothing to contract into a fused multiply-add.
    return _settle((values + number(shift / scale) if shift else values) * number(scale))


def erf_inv(values: Any) -> Any:
    """The inverse error function. NumPy input goes through one compiled size."""

    def block(part: Any) -> Any:
        return np.asarray(jax.lax.erf_inv(np.pad(part, (0, _BLOCK - part.size))))[: part.size]

    if isinstance(values, jax.Array):
        result = jax.lax.erf_inv(values)
    else:
        result = _blockwise(block, np.ravel(values), values.dtype).reshape(values.shape)
    # Rounding to a grid keeps erf_inv's last product out of a fused multiply-add.
    return affine(affine(result, 2.0**21).round(), 2.0**-21)


def filled(key: Array | None, shape: tuple[int, ...], value: float, dtype: Any) -> Any:
    """A constant array, made in NumPy where a draw from `key` would be."""
    on_host = key is not None and _host_words(key) and math.prod(shape) <= _HOST_LIMIT
    return np.full(shape, value, dtype) if on_host else jnp.full(shape, value, dtype)
