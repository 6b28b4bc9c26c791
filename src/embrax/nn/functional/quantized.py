"""Weights in 8 or 4 bits, and the product with them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import widen
from embrax.core.numerics.precision import autocast, for_products, product_dtype
from embrax.core.opaque import transposed_as
from embrax.core.settings import WithSettings
from embrax.kernels import select
from embrax.nn.functional.affine import add_bias, linear

BLOCK = 32
_STRETCHES = np.linspace(0.85, 1.15, 7, dtype=np.float32)
"""The scales that a block tries, as multiples of its largest weight."""


class Packed(NamedTuple):
    """With 8 bits a weight is `scale * code`, and with 4 `scale * block_scale * _level(code)`.

    Of a block's 16 bytes, the low halves hold its first 16 codes, and the high halves the rest.
    """

    codes: Array
    block_scales: Array | None
    scale: Array


def _level(code: Any) -> Any:
    """Sixteen levels from -1 up. They are closer near zero, where most weights are."""
    t = code / 8 - 1
    return t * (0.7 + 0.3 * t * t)


LEVELS = _level(np.arange(16, dtype=np.float32))


def _nearest(x: Array) -> Array:
    edges = (LEVELS[1:] + LEVELS[:-1]) / 2
    codes: Array = functools.reduce(jnp.add, [(x > edge).astype(jnp.uint8) for edge in edges])
    return codes


def _divided(x: Array, by: Array) -> Array:
    return x / jnp.where(by == 0, 1, by)


def _as_bytes(rows: Array, dtype: Any) -> tuple[Array, Array]:
    """Whole numbers up to 127 and each row's scale, which is rounded first so that they fit it."""
    largest = jnp.abs(rows).max(1, initial=0)
    scale = (largest / 127).astype(dtype)
    # Rounded down, a scale would clip its row, and in float16 it may vanish.
    scale = jnp.where(widen(scale) * 127.49 < largest, jnp.nextafter(scale, jnp.inf), scale)
    return jnp.round(_divided(rows, widen(scale)[:, None])).astype(jnp.int8), scale


@functools.partial(jax.jit, static_argnums=1)
def pack(weight: Array, bits: int) -> Packed:
    rows = widen(weight)
    if bits == 8:
        codes, scale = _as_bytes(rows, weight.dtype)
        return Packed(codes, None, scale)
    count = -(-rows.shape[1] // BLOCK)
    rows = jnp.pad(rows, ((0, 0), (0, count * BLOCK - rows.shape[1])))
    blocks = rows.reshape(len(rows), count, BLOCK)
    # The levels reach furthest below zero, so the sign of a scale puts the largest weight there.
    low, high = blocks.min(2), blocks.max(2)
    peak = jnp.where(high > -low, -high, -low)

    def attempt(best: tuple[Array, Array], stretch: Any) -> tuple[tuple[Array, Array], None]:
        levels = _level(_nearest(_divided(blocks, stretch * peak[..., None])).astype(rows.dtype))
        overlap = (levels * blocks).sum(2)
        fitted = _divided(overlap, (levels * levels).sum(2))
        gain = fitted * overlap  # By so much the least-squares scale lowers the squared error.
        return (jnp.maximum(gain, best[0]), jnp.where(gain > best[0], fitted, best[1])), None

    (_, fitted), _ = jax.lax.scan(attempt, (jnp.zeros_like(peak), peak), _STRETCHES)
    block_scales, scale = _as_bytes(fitted, weight.dtype)
    codes = _nearest(_divided(blocks, (widen(scale)[:, None] * block_scales)[..., None]))
    pairs = codes[..., : BLOCK // 2] | codes[..., BLOCK // 2 :] << 4
    return Packed(pairs.reshape(len(rows), count * BLOCK // 2), block_scales, scale)


def expand(packed: Packed, features: int, dtype: Any = None) -> Array:
    """The weight `(out, features)`, by default in the dtype that it had."""
    codes, block_scales, scale = packed
    dtype, scale = dtype or scale.dtype, widen(scale)[:, None]
    if block_scales is None:
        return (codes.astype(scale.dtype) * scale).astype(dtype)
    rows, count = block_scales.shape
    shifts = jnp.array([0, 4], jnp.uint8).reshape(1, 1, 2, 1)
    halves = codes.reshape(rows, count, 1, BLOCK // 2) >> shifts & 15
    blocks = _level(halves.astype(scale.dtype)) * (block_scales * scale)[..., None, None]
    return jnp.reshape(blocks, (rows, count * BLOCK))[:, :features].astype(dtype)


def packed_linear(input: Array, packed: Packed, bias: Array | None) -> Array:
    """`linear` with the expanded weight, which neither pass keeps once its product is made."""
    (input,) = for_products(input)
    input = input.astype(jnp.result_type(input, product_dtype(packed.scale.dtype)))
    return add_bias(_product(WithSettings.current(_times), packed, input), bias)


def _times(features: int, is_backward: bool, packed: Packed, x: Array) -> Array:
    weight = expand(packed._replace(codes=select.after(x, packed.codes)), features, x.dtype)
    with autocast(None):
        return x @ weight if is_backward else linear(x, weight)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(times: WithSettings, packed: Packed, input: Array) -> Array:
    expanding = functools.partial(times, input.shape[-1], False)
    return select.packed_product(expanding, _level, packed, input)


@_product.defjvp
def _product_jvp(times: WithSettings, primals: Any, tangents: Any) -> tuple[Array, Array]:
    output, features = _product(times, *primals), primals[1].shape[-1]
    backward, forward = (functools.partial(times, features, x) for x in (True, False))
    like, tangent = jax.typeof(output), jnp.asarray(tangents[1])
    return output, transposed_as(backward, forward, like, primals[0], tangent)
