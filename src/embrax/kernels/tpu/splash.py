"""Splash attention, the TPU kernel that comes with JAX."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import widen
from embrax.kernels import residuals
from embrax.kernels.pattern import Attended, Operands, Pattern, padded_to

NAME = "splash"

_LANES, _LARGEST_BLOCK, _LARGEST_HEAD = 128, 512, 256


def fits(operands: Operands, pattern: Pattern) -> bool:
    query, key, value, bias = operands
    return (
        query.dtype in (jnp.bfloat16, jnp.float32)
        and bias is None
        and pattern.mask is None
        and not pattern.dropout
        and max(query.shape[3], value.shape[3]) <= _LARGEST_HEAD
        and (query.shape[2] == key.shape[2] or not pattern.is_causal)
    )


_padded = functools.partial(padded_to, _LANES)


def _prepare(
    operands: Operands, pattern: Pattern, interpret: bool
) -> tuple[Callable[..., Array], Any]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    query, key, value, _ = operands
    (batch, heads, length, _), source = query.shape, key.shape[2]
    ids = pattern.ids(batch, length, source)
    if ids is None and source % _LANES and not pattern.is_causal:
        ids = jnp.zeros((batch, length), jnp.int32), jnp.zeros((batch, source), jnp.int32)
    segments = ids and splash.SegmentIds(_padded(ids[0], 1), _padded(ids[1], 1, 1))
    scaled = (widen(query) * pattern.scale).astype(query.dtype)  # The kernel has no scale.
    arrays = tuple(map(_padded, (scaled, key, value)))

    shape = arrays[0].shape[2], arrays[1].shape[2]
    mask: Any = splash.CausalMask(shape) if pattern.is_causal else splash.FullMask(shape)
    if pattern.window is not None:
        mask = splash.LocalMask(shape, (pattern.window - 1, 0), 0)
    rows, columns = (math.gcd(size, _LARGEST_BLOCK) for size in shape)
    sizes = splash.BlockSizes(rows, columns, columns, rows, columns, columns, rows, columns)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=sizes, interpret=interpret
    )
    return lambda *arrays: jax.vmap(kernel)(*arrays, segments), arrays


def forward(operands: Operands, pattern: Pattern, interpret: bool = False) -> Attended:
    kernel, arrays = _prepare(operands, pattern, interpret)
    length = operands.query.shape[2]
    output, log_sums = (x[:, :, :length] for x in residuals.forward(kernel, *arrays))
    return Attended(output, log_sums, jnp.ones_like(log_sums))


def backward(
    operands: Operands,
    pattern: Pattern,
    result: Attended,
    cotangent: Array,
    interpret: bool = False,
) -> Any:
    kernel, arrays = _prepare(operands, pattern, interpret)
    known = map(_padded, (result.output, result.peak + jnp.log(result.total), cotangent))
    pulled = zip(residuals.backward(kernel, arrays, *known), operands[:3], strict=True)
    query, key, value = (x[:, :, : like.shape[2]] for x, like in pulled)
    return (widen(query) * pattern.scale).astype(query.dtype), key, value
