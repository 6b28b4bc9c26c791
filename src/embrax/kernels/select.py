"""Which form of each operation runs, by platform, dtype and shape.

Each function takes the plain form, which `nn.functional` defines, and then its arguments. The
platform is the one that the code is compiled for, which is not known while it is traced.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import is_half
from embrax.core.opaque import Target, lowered_as
from embrax.core.symbolic import is_symbolic
from embrax.core.tracing import is_top_level, varying_axes
from embrax.kernels import trial
from embrax.kernels.attention import fused
from embrax.kernels.cpu import convolution, linear, lstm, max_pool
from embrax.kernels.cuda import cudnn, flash
from embrax.kernels.pattern import Operands, Pattern, Plain
from embrax.kernels.portable.attention import BLOCK
from embrax.kernels.portable.chunks import ChunkSizes
from embrax.kernels.portable.recurrence import nudged_scan
from embrax.kernels.switch import by_platform, uses_reference
from embrax.kernels.tpu import splash
from embrax.kernels.window import Ints, Window, sizes_of

_ATTENTION_KERNELS: dict[str, tuple[Any, ...]] = {"cuda": (cudnn, flash), "tpu": (splash,)}
_SHORTEST_HALF_ATTENTION = 64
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


def product(plain: Callable[..., Array], rows: Array, weight: Array) -> Array:
    """`rows @ weight.T`. Derivatives are those of the plain form."""
    is_known = all(isinstance(size, int) for size in (*rows.shape, *weight.shape))
    is_few = (
        is_known and 1 < len(rows) <= linear.MOST_ROWS and weight.size >= linear.SMALLEST_WEIGHT
    )
    is_simple = rows.dtype == weight.dtype == jnp.float32 and not varying_axes(rows, weight)
    if not (is_few and is_simple) or is_top_level() or uses_reference():
        return plain(rows, weight)

    def on_cpu(target: Target, *operands: Array) -> Array | None:
        return linear.weight_first(*operands) if target.platform == "cpu" else None

    like = jax.make_jaxpr(plain)(rows, weight).out_avals[0]
    return lowered_as(on_cpu, plain, like, rows, weight)  # type: ignore[no-any-return]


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


def loss_chunks(rows: int, features: int, logits: int) -> ChunkSizes:
    """A CPU wants logits that stay in its cache, unless each chunk's weight gradient is larger.

    An accelerator wants large matrix products.
    """
    if uses_reference():
        return ChunkSizes(rows or 1, rows or 1)
    return ChunkSizes(max(128, features) if features * logits > _CACHED else 128, 4096)


def aligned_classes(classes: int, dtype: Any) -> int:
    """How many logits to compute, since the half-precision units want whole tiles."""
    is_padded = dtype.itemsize < 4 and classes > 8 * _ALIGNMENT and not uses_reference()
    return classes + -classes % _ALIGNMENT if is_padded else classes
