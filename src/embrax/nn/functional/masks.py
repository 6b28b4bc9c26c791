"""The random masks of dropout."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.symbolic import surely_exceeds

# The hash permutes 32-bit counters, so it draws without replacement. That would show in a mask
# that used a large part of them.
_HASH_LIMIT = 1 << 28


def _hash(x: Array, first: Array | int, second: Array | int, third: Array | int) -> Array:
    """Three xorshift-multiply rounds, with Chris Wellons's constants and a word before each.

    A word that entered only at the start would just move every mask along one fixed sequence.
    """
    rounds = (first, 17, 0xED5AD4BB), (second, 11, 0xAC4C1B51), (third, 15, 0x31848BAB)
    for word, distance, multiplier in rounds:
        x = x + (np.uint32(word) if isinstance(word, int) else word)
        x = (x ^ (x >> distance)) * np.uint32(multiplier)
    return x


def _round_words(key: Array) -> list[Array]:
    """Three words that each depend on all of the key, so that near keys give unrelated masks."""
    words = list(jax.random.key_data(key))
    for constant in (0x9E3779B9, 0x3C6EF372, 0xDAA66D2B):
        word = _hash(words[-2], constant, words[-1], constant)
        words.append(word ^ (word >> 14))
    return words[2:]


def _hashed_words(key: Array, shape: tuple[int, ...], start: int = 0) -> Array:
    positions = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    return _hash(positions + np.uint32(start) if start else positions, *_round_words(key))


def hashed_mask(key: Array, shape: tuple[int, ...], p: float) -> Array:
    """A mask from a keyed hash of each element's position. The key has two words."""
    return _hashed_words(key, shape) >= np.uint32(min(round(p * 2**32), 2**32 - 1))


def plain_mask(key: Array, shape: tuple[int, ...], p: float) -> Array:
    return jax.random.bernoulli(key, np.float32(1 - p), shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def keep_mask(key: Array, shape: tuple[int, ...], p: float) -> Array:
    """Booleans that are each false with probability `p`."""
    if jax.random.key_data(key).shape != (2,) or surely_exceeds(math.prod(shape), _HASH_LIMIT):
        return plain_mask(key, shape, p)
    # JAX's generator takes several times as long as the layer that it masks.
    return hashed_mask(key, shape, p)


@functools.partial(jax.jit, static_argnums=1)
def odd_words(key: Array, shapes: tuple[tuple[int, ...], tuple[int, ...]]) -> list[Array]:
    """Two arrays of odd random int32, whose products decide what attention's dropout keeps."""
    if jax.random.key_data(key).shape != (2,):
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    words = (_hashed_words(key, x, start) for x, start in zip(shapes, (0, 1 << 31), strict=True))
    return [jax.lax.bitcast_convert_type(x, jnp.int32) | 1 for x in words]
