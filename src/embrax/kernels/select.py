"""Which form of each operation runs, by platform, dtype and shape.

Each function takes the plain form, which `nn.functional` defines, and then its arguments. The
platform is the one that the code is compiled for, which is not known while it is traced.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import is_floating, is_half, widen
from embrax.core.opaque import Target, lowered_as
from embrax.core.symbolic import is_symbolic
from embrax.core.tracing import is_spread, is_top_level, varying_axes
from embrax.kernels import trial
from embrax.kernels.attention import fused
from embrax.kernels.cpu import convolution, linear, lstm, max_pool
from embrax.kernels.cuda import cudnn, flash
from embrax.kernels.pattern import Operands, Pattern, Plain
from embrax.kernels.portable.attention import BLOCK
from embrax.kernels.portable.chunks import ChunkSizes
from embrax.kernels.portable.decoding import over_seen_slots
from embrax.kernels.portable.recurrence import nudged_scan
from embrax.kernels.switch import by_platform, is_for_cpu, uses_reference
from embrax.kernels.tpu import splash
from embrax.kernels.window import Ints, Window, sizes_of

_ATTENTION_KERNELS: dict[str, tuple[Any, ...]] = {"cuda": (cudnn, flash), "tpu": (splash,)}
_SHORTEST_HALF_ATTENTION, _CACHE_CHUNK = 64, 256
_ALIGNMENT, _CACHED = 128, 1 << 22


def attention(plain: Plain, operands: Operands, pattern: Pattern) -> Array:
    """With few queries or few keys the plain form is linear in memory too, and is no slower."""
    query, key, value, _ = operands
    shortest = _SHORTEST_HALF_ATTENTION if is_half(query) else BLOCK + 1
    sizes = *query.shape, *value.shape
    is_known = all(isinstance(size, int) and size for size in sizes)  # Not symbolic, nor empty.
    if uses_reference() or not is_known or min(query.shape[2], key.shape[2]) < shortest:
        return plain(operands, pattern, 0)[0].output
    return fused(plain, _attention_kernel, operands, pattern)


def _attention_kernel(plain: Plain, target: Target, operands: Operands, pattern: Pattern) -> Any:
    for kernel in _ATTENTION_KERNELS.get(target.platform, ()):
        if kernel.fits(operands, pattern) and trial.passes(
            kernel, plain, target, operands, pattern
        ):
            return kernel
    return None


def attention_to_cache(plain: Plain, operands: Operands, pattern: Pattern) -> Array:
    """That of one query. Each turn of a loop costs an accelerator a wait, so it takes fewer."""
    slots = operands.key.shape[2]
    is_short = is_symbolic(*operands.key.shape) or slots <= 2 * _CACHE_CHUNK
    if is_short or pattern.keys is None or is_top_level() or uses_reference():
        return plain(operands, pattern, 0)[0].output
    sizes = _CACHE_CHUNK, max(2 * _CACHE_CHUNK, slots // 16)
    on_cpu, elsewhere = (functools.partial(over_seen_slots, plain, size) for size in sizes)
    return by_platform(elsewhere, operands, pattern, cpu=on_cpu)  # type: ignore[no-any-return]


def _are_few_rows(rows: Array, weight: Array) -> bool:
    if is_symbolic(*rows.shape, *weight.shape) or is_top_level() or uses_reference():
        return False
    is_large = weight.size >= linear.SMALLEST_WEIGHT.get(weight.dtype.name, math.inf)
    is_few = 0 < math.prod(rows.shape[:-1]) <= linear.MOST_ROWS
    return is_few and is_large and not varying_axes(rows, weight) and not is_spread(weight)


def _on_cpu(
    tuned: Callable[..., Array], plain: Callable[..., Array], like: Any, *operands: Any
) -> Array:
    """`tuned` where the call reaches a CPU's compiler as it is. Derivatives are `plain`'s."""

    def special(target: Target, *operands: Any) -> Array | None:
        return tuned(*operands) if target.platform == "cpu" else None

    return lowered_as(special, plain, like, *operands)  # type: ignore[no-any-return]


def product(plain: Callable[..., Array], rows: Array, weight: Array) -> Array:
    """`rows @ weight.T`."""
    if not _are_few_rows(rows, weight) or rows.dtype != weight.dtype or not is_floating(rows):
        return plain(rows, weight)
    is_one_row = len(rows) == 1 and rows.dtype == jnp.float32
    if is_one_row and len(weight) % 2:
        return plain(rows, weight)
    like = jax.make_jaxpr(plain)(rows, weight).out_avals[0]
    return _on_cpu(
        linear.in_halves if is_one_row else linear.weight_first, plain, like, rows, weight
    )


def packed_product(
    plain: Callable[..., Array], level: Callable[[Array], Array], packed: Any, input: Array
) -> Array:
    """`input @ weight.T` for a quantised weight. `level` gives the value of a 4-bit code."""
    is_tuned = _are_few_rows(input, packed.codes) and input.dtype.itemsize <= 4
    if packed.block_scales is None:
        is_tuned = is_tuned and input.shape[-1] <= linear.MOST_BYTES_SUMMED
    else:
        is_tuned = is_tuned and math.prod(input.shape[:-1]) == 1
    if not is_tuned or not is_floating(input) or is_spread(input):
        return plain(packed, input)

    def tuned(packed: Any, input: Array) -> Array:
        (codes, block_scales, scale), rows = packed, widen(input).reshape(-1, input.shape[-1])
        if block_scales is None:
            output = linear.with_bytes(rows, codes)
        else:
            output = linear.with_nibbles(rows[0], codes, block_scales, level)[None]
        return (output * widen(scale)[None]).astype(input.dtype).reshape(*input.shape[:-1], -1)

    like = jax.typeof(jnp.broadcast_to(input[..., :1], (*input.shape[:-1], len(packed.codes))))
    return _on_cpu(tuned, plain, like, packed, input)


def after(x: Array, codes: Array) -> Array:
    """`codes`, which seem to XLA to depend on `x`.

    So what is computed from them cannot run early, leave a loop, or be kept for a later use.
    """

    def barrier(x: Array, codes: Array) -> Array:
        return jax.lax.optimization_barrier((x, codes))[1]  # type: ignore[no-any-return]

    def on_cpu(target: Target, x: Array, codes: Array) -> Array | None:
        return linear.seemingly_from(x, codes) if target.platform == "cpu" and x.size else None

    if is_top_level() or uses_reference():
        return codes
    x = jax.lax.stop_gradient(x)
    if varying_axes(x, codes):
        return barrier(x, codes)
    return lowered_as(on_cpu, barrier, jax.typeof(codes), x, codes)  # type: ignore[no-any-return]


# Without the jit, an eager call would compile the choice of platform anew every time.
@functools.partial(jax.jit, static_argnums=(0, 3, 4, 5))
def grouped_convolution(
    plain: Callable[..., Array],
    input: Array,
    weight: Array,
    window: Window,
    spacing: Ints,
    groups: int,
) -> Any:
    grouped = functools.partial(plain, window=window, spacing=spacing, groups=groups)
    if is_symbolic(*sizes_of(input, window.axes)):
        return grouped(input, weight)
    if weight.shape[1] == 1 and window.size <= convolution.MOST_TAPS:
        tuned = functools.partial(convolution.depthwise, window=window, spacing=spacing)
    elif groups <= convolution.MOST_GROUPS:
        whole = functools.partial(grouped, groups=1)
        tuned = functools.partial(convolution.separate, groups=groups, window=window, whole=whole)
    else:
        return grouped(input, weight)
    return by_platform(grouped, input, weight, cpu=tuned)


@functools.partial(jax.jit, static_argnums=(0, 2))
def sliding_maxima(plain: Callable[..., Any], input: Array, window: Window) -> Any:
    if window.size > max_pool.MOST_TAPS or is_symbolic(*sizes_of(input, window.axes)):
        return plain(input, window)
    tuned = functools.partial(max_pool.sliced_maxima, window=window)
    return by_platform(functools.partial(plain, window=window), input, cpu=tuned)


def sweep(plain: Callable[..., Any], mode: str, reverse: bool, narrow: Any, *operands: Any) -> Any:
    """`operands` are the weights, the input, the state and the valid steps."""
    if uses_reference():
        return plain(*operands)
    nudged = functools.partial(plain, scan=nudged_scan)
    if narrow.itemsize < 4:
        return nudged(*operands)
    is_tuned = mode == "LSTM" and operands[0].weight_hr is None
    on_cpu = functools.partial(lstm.sweep, reverse) if is_tuned else plain
    return by_platform(nudged, *operands, cpu=on_cpu)


def logits(rows: Array, weight: Array) -> Array:
    """`rows @ weight.T`. On a CPU, rounding it to half precision only costs time and digits."""
    if is_for_cpu() and is_half(rows) and not uses_reference():
        return linear.unrounded(rows, weight)
    return jnp.einsum("ni,oi->no", rows, weight)


def loss_chunks(rows: int, features: int, logits: int) -> ChunkSizes:
    """A CPU wants logits that stay in its cache, unless each chunk's weight gradient is larger.

    An accelerator wants large matrix products.
    """
    if uses_reference():
        return ChunkSizes(rows or 1, rows or 1)
    return ChunkSizes(max(128, features) if features * logits > _CACHED else 128, 4096)


def aligned_classes(classes: int, dtype: Any) -> int:
    """How many logits to compute, since an accelerator's half-precision units want whole tiles."""
    is_large = dtype.itemsize < 4 and classes > 8 * _ALIGNMENT
    is_padded = is_large and not (uses_reference() or is_for_cpu())
    return classes + -classes % _ALIGNMENT if is_padded else classes
