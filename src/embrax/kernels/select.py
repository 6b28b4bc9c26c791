"""Which form of each operation runs, by platform, dtype and shape.

Each function takes the plain form, which `nn.functional` defines, and then its arguments. The
platform is the one that the code is compiled for, which is not known while it is traced.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from embrax.core.arrays import is_half
from embrax.core.opaque import Target
from embrax.kernels import trial
from embrax.kernels.attention import fused
from embrax.kernels.cpu import convolution, lstm, max_pool
from embrax.kernels.cuda import cudnn, flash
from embrax.kernels.pattern import Operands, Pattern, Plain
from embrax.kernels.portable.attention import BLOCK
from embrax.kernels.portable.chunks import ChunkSizes
from embrax.kernels.portable.recurrence import nudged_scan
from embrax.kernels.switch import by_platform, uses_reference
from embrax.kernels.tpu import splash
from embrax.kernels.window import Ints, Window

_ATTENTION_KERNELS: dict[str, tuple[Any, ...]] = {"cuda": (cudnn, flash), "tpu": (splash,)}
_SHORTEST_HALF_ATTENTION = 64
_ALIGNMENT = 128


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
    if window.size > max_pool.MOST_TAPS:
        return plain(input, window)
    tuned = functools.partial(max_pool.sliced_maxima, window=window)
    extra = {"cuda": tuned} if os.environ.get("X_POOL") else {}
    return by_platform(functools.partial(plain, window=window), input, cpu=tuned, **extra)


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


def loss_chunks(rows: int) -> ChunkSizes:
    """A CPU wants logits that stay in its cache; an accelerator wants large matrix products."""
    return (
        ChunkSizes(rows or 1, rows or 1)
        if uses_reference()
        else ChunkSizes(128, int(os.environ.get("X_CHUNK", 4096)))
    )


def aligned_classes(classes: int, dtype: Any) -> int:
    """How many logits to compute, since the half-precision units want whole tiles."""
    is_padded = dtype.itemsize < 4 and classes > 8 * _ALIGNMENT and not uses_reference()
    return classes + -classes % _ALIGNMENT if is_padded else classes
