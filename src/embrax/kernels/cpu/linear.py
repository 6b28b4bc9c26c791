"""Products with a large matrix: a model's logits, and those of a few rows, as in generation.

A few rows take the time of reading the matrix, so each form reads it once, as it is held.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MOST_ROWS = 32
SMALLEST_WEIGHT = {"float32": 1 << 18, "bfloat16": 1 << 14, "int8": 1 << 14, "uint8": 1 << 14}
MOST_BYTES_SUMMED = 1 << 17  # More products of two bytes could overflow an int32.
_SHIFTS, _BITS = (0, 7, 14, 21), 27
_BYTES_AT_ONCE = 4


def weight_first(rows: Array, weight: Array) -> Array:
    """`rows @ weight.T`. XLA repacks a product's second operand, so that is the small one here."""
    if weight.dtype == jnp.float32:
        return lax.optimization_barrier(weight @ lax.optimization_barrier(rows.T)).T  # type: ignore[no-any-return]
    # With one row, or a bfloat16 result, XLA would convert the whole weight to float32.
    several = jnp.pad(rows, ((0, len(rows) == 1), (0, 0)))
    wide = jnp.einsum("oi,ni->on", weight, several, preferred_element_type=jnp.float32)
    return lax.optimization_barrier(wide).T[: len(rows)].astype(rows.dtype)  # type: ignore[no-any-return]


@jax.custom_jvp
def unrounded(rows: Array, weight: Array) -> Array:
    """`rows @ weight.T` in float32, as it is summed. The derivative's products stay narrow."""
    return jnp.einsum("ni,oi->no", rows, weight, preferred_element_type=jnp.float32)


unrounded.defjvps(
    lambda change, _, rows, weight: jnp.einsum("ni,oi->no", change, weight).astype(jnp.float32),
    lambda change, _, rows, weight: jnp.einsum("ni,oi->no", rows, change).astype(jnp.float32),
)


def in_halves(row: Array, weight: Array) -> Array:
    """`row @ weight.T` for one float32 row, to which XLA gives one thread unless it is a batch."""
    halves = weight.reshape(2, -1, weight.shape[1])
    return jnp.einsum("boi,bi->bo", halves, jnp.tile(row, (2, 1))).reshape(1, -1)


def with_bytes(rows: Array, codes: Array) -> Array:
    """`rows @ codes.T` for float32 rows and int8 codes, on the integer units.

    Each row is written as four digits of seven bits, which is more than float32 holds.
    """
    # As integers, the sizes keep their order, and NaN is the largest.
    sizes = lax.bitcast_convert_type(jnp.abs(rows), jnp.int32)
    largest = lax.bitcast_convert_type(sizes.max(1, keepdims=True), jnp.float32)
    whole = (rows / jnp.where(largest == 0, 1, largest) * 2.0**_BITS).astype(jnp.int32)
    shifts = np.array(_SHIFTS, np.int32).reshape(-1, 1, 1)
    masks = np.where(shifts == max(_SHIFTS), -1, 127).astype(np.int32)  # One digit has the sign.
    digits = (whole[None] >> shifts & masks).astype(jnp.int8).reshape(-1, rows.shape[1])
    sums = jnp.einsum("oi,ni->on", codes, digits, preferred_element_type=jnp.int32)
    parts = jnp.split(lax.optimization_barrier(sums).astype(jnp.float32), len(_SHIFTS), 1)
    terms = (part * 2.0 ** (shift - _BITS) for part, shift in zip(parts, _SHIFTS, strict=True))
    return functools.reduce(jnp.add, terms).T * largest


def with_nibbles(
    row: Array, codes: Array, block_scales: Array, level: Callable[[Array], Array]
) -> Array:
    """One float32 row times a matrix of 4-bit codes, laid out as in `quantized.Packed`.

    XLA vectorises only along a whole last axis, and no sum that it fuses. So the sums within a
    block are additions of strided slices.
    """
    blocks, half = block_scales.shape[1], codes.shape[1] // block_scales.shape[1]
    runs = half // _BYTES_AT_ONCE
    row = jnp.pad(row, (0, 2 * codes.shape[1] - len(row))).reshape(blocks, 2, runs, -1)
    planes = lax.optimization_barrier(row.transpose(3, 1, 0, 2).reshape(-1, 2, 1, blocks * runs))

    def every(step: int, x: Array) -> list[Array]:
        return [lax.slice(x, (0, start), x.shape, (1, step)) for start in range(step)]

    def of_bytes(pairs: Array, factors: Array) -> Array:
        pairs = seemingly_from(planes, pairs).astype(jnp.int32)
        low, high = (level(x.astype(jnp.float32)) for x in (pairs & 15, pairs >> 4))
        return low * factors[0] + high * factors[1]

    of_runs = functools.reduce(jnp.add, map(of_bytes, every(_BYTES_AT_ONCE, codes), planes))
    of_blocks = functools.reduce(jnp.add, every(runs, lax.optimization_barrier(of_runs)))
    return (of_blocks * block_scales.astype(jnp.float32)) @ jnp.ones(blocks, jnp.float32)


def seemingly_from(x: Array, codes: Array) -> Array:
    """`codes` as they are. On a CPU, XLA drops barriers early, but cannot see through this."""
    word = jax.lax.bitcast_convert_type(x[(0,) * x.ndim].real.astype("float32"), "uint32")
    return codes ^ (jax.lax.population_count(word) > 32).astype(codes.dtype)
