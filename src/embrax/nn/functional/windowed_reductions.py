"""Every kind of pool, over any number of spatial axes."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.arrays import as_array, widen
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.numerics.random import as_key
from embrax.core.symbolic import is_symbolic, nonempty, numpy_for, scaled, surely_exceeds
from embrax.kernels.window import Ints, Window, sizes_of, spread
from embrax.nn.functional.maxima import listed_maxima, sliding_maxima
from embrax.nn.functional.spatial import (
    Size,
    as_floating,
    as_sizes,
    is_whole,
    per_axis,
    spatial_axes,
)

OutputSize: TypeAlias = int | Sequence[int | None] | None
"""`None` keeps an axis as it is."""

Ratio: TypeAlias = float | Sequence[float]

Maxima: TypeAlias = Any
"""An array, or with `return_indices` a pair of arrays."""


def pool_settings(
    dims: int, kernel_size: Size, stride: Size | None, padding: Size = 0, dilation: Size = 1
) -> tuple[Ints, Ints, Ints, Ints]:
    """The settings, checked, for each axis. The stride is the kernel size unless given."""
    kernel = as_sizes("kernel_size", kernel_size, dims)
    steps = kernel if per_axis(stride, 1) in ((), (None,)) else as_sizes("stride", stride, dims)
    margins = as_sizes("padding", padding, dims, 0)
    if any(2 * margin > size for margin, size in zip(margins, kernel, strict=True)):
        raise ConfigError(
            f"padding must be at most half of kernel_size {kernel_size}, but got {padding}."
        )
    return kernel, steps, margins, as_sizes("dilation", dilation, dims)


def _window(
    input: Array, settings: tuple[Ints, Ints, Ints, Ints], ceil_mode: bool, channels_last: bool
) -> Window:
    kernel, stride, padding, dilation = settings
    axes = spatial_axes(input, len(kernel), channels_last)
    window = Window(axes, kernel, stride, dilation, tuple((p, p) for p in padding))
    if ceil_mode:
        # One more window may hang over the end, if it starts before the padding there.
        along = zip(padding, stride, window.spans, strict=True)
        pairs = tuple((p, min(p + step, span) - 1) for p, step, span in along)
        window = window._replace(padding=pairs)
    window.require_fit(input)
    return window


def _result(values: Array, places: Array, return_indices: bool) -> Maxima:
    return (values, places.astype(int)) if return_indices else values


def max_pool(
    dims: int,
    input: Array,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
    return_indices: bool,
    channels_last: bool,
) -> Maxima:
    input = as_array(input)
    settings = pool_settings(dims, kernel_size, stride, padding, dilation)
    window = _window(input, settings, ceil_mode, channels_last)
    values, places = sliding_maxima(input, window.trimmed(sizes_of(input, window.axes)))
    return _result(values, places, return_indices)


def require_divisor(divisor_override: Any) -> int | None:
    if divisor_override is not None and (not is_whole(divisor_override) or not divisor_override):
        raise ConfigError(
            f"divisor_override must be a whole number other than 0, but got {divisor_override!r}."
        )
    return None if divisor_override is None else int(divisor_override)


def avg_pool(
    dims: int,
    input: Array,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    channels_last: bool,
) -> Array:
    input = as_floating(as_array(input))
    settings = pool_settings(dims, kernel_size, stride, padding)
    window = _window(input, settings, ceil_mode, channels_last)
    wide = widen(input)
    reach = window.trimmed(sizes_of(input, window.axes))
    sums: Array = reach.reduce(wide, np.zeros((), wide.dtype), lax.add, input.ndim)
    divisor = require_divisor(divisor_override) or _covered(input, window, count_include_pad)
    means: Array = sums / numpy_for(*input.shape).asarray(divisor, wide.dtype)
    return means.astype(input.dtype)


def _covered(input: Array, window: Window, with_padding: bool) -> Any:
    """How many values each window covers. What `ceil_mode` adds never counts."""
    sizes, total = sizes_of(input, window.axes), np.ones((), int)
    for i, (axis, count) in enumerate(zip(window.axes, window.counts(sizes), strict=True)):
        margin = window.padding[i][0]
        low, high = (-margin, sizes[i] + margin) if with_padding else (0, sizes[i])
        xp = numpy_for(sizes[i])
        starts = xp.arange(count) * window.stride[i] - margin
        lengths = xp.minimum(starts + window.kernel[i], high) - xp.maximum(starts, low)
        lengths = lengths[:1] if xp is np and np.all(lengths == lengths[0]) else lengths
        total = total * lengths.reshape(spread([-1], (axis,), input.ndim, 1))
    return total


def require_norm_type(norm_type: Any) -> float:
    if not isinstance(norm_type, numbers.Real) or not abs(float(norm_type)) > 0:
        raise ConfigError(f"norm_type must be a number other than 0, but got {norm_type!r}.")
    return float(norm_type)


def lp_pool(
    dims: int,
    input: Array,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None,
    ceil_mode: bool,
    channels_last: bool,
) -> Array:
    input, power = as_floating(as_array(input)), require_norm_type(norm_type)
    if math.isinf(power):
        sign = math.copysign(1, power)
        signed = sign * input * jnp.sign(input)  # The gradient of jnp.abs at 0 is 1.
        options = (kernel_size, stride, 0, 1, ceil_mode, False, channels_last)
        extremes: Array = max_pool(dims, signed, *options)
        return sign * extremes
    powers = widen(input) ** (int(power) if power.is_integer() else power)
    # As in PyTorch, a window that hangs over the end is scaled up to a whole one.
    means = avg_pool(dims, powers, kernel_size, stride, 0, ceil_mode, True, None, channels_last)
    sums = means * math.prod(as_sizes("kernel_size", kernel_size, dims))
    # The root is infinitely steep at 0, where PyTorch's gradient is 0.
    roots = jnp.where(sums == 0, 1, sums) ** (1 / power)
    return jnp.where(sums == 0, 0 if power > 0 else jnp.inf, roots).astype(input.dtype)


def as_output_size(output_size: OutputSize, dims: int) -> tuple[int | None, ...]:
    sizes = per_axis(output_size, dims)
    known = [n for n in sizes if n is not None and not is_symbolic(n)]
    if len(sizes) != dims or not all(is_whole(n) and n >= 0 for n in known):
        raise ConfigError(
            f"output_size must be a size or None, or a sequence of {dims} such, "
            f"but got {output_size!r}."
        )
    return tuple(int(size) if is_whole(size) else size for size in sizes)


def _adaptive_windows(size: int, count: int | None) -> tuple[Any, Any]:
    """The positions in each of `count` windows over an axis, and which of them are not filler."""
    count = size if count is None else count
    xp = numpy_for(size, count)
    index = xp.arange(count)[:, None]
    starts, ends = index * size // count, -(-(index + 1) * size // count)
    if xp is np:
        widest = (ends - starts).max(initial=1)
    else:
        widest = 1 if count in (0, size) else (size - 1) // jax.core.max_dim(count, 1) + 2
    positions = starts + xp.arange(widest)
    return xp.minimum(positions, ends - 1), positions < ends


def adaptive_avg_pool(
    dims: int, input: Array, output_size: OutputSize, channels_last: bool
) -> Array:
    input = as_floating(as_array(input))
    axes = spatial_axes(input, dims, channels_last)
    means: Array = _adaptive_means(input, axes, as_output_size(output_size, dims))
    return means


@functools.partial(jax.jit, static_argnums=(1, 2))
def _adaptive_means(input: Array, axes: Ints, counts: tuple[int | None, ...]) -> Array:
    output = widen(input)
    if all(count == 1 for count in counts):
        return output.mean(axes, keepdims=True).astype(input.dtype)
    for axis, count in zip(axes, counts, strict=True):
        positions, real = _adaptive_windows(input.shape[axis], count)
        if positions.size == input.shape[axis]:
            shape = (*output.shape[:axis], *positions.shape, *output.shape[axis + 1 :])
            output = output.reshape(shape).mean(axis + 1)
        else:
            # A matrix of weights would spread one NaN over every window.
            mask = real.reshape(spread(real.shape, (axis, axis + 1), input.ndim + 1, 1))
            members = jnp.take(nonempty(output, [axis]), positions, axis, mode="clip")
            output = members.mean(axis + 1, where=mask)
    return output.astype(input.dtype)


def _listed(
    input: Array, axes: Ints, members: list[Array], return_indices: bool, channels_last: bool
) -> Maxima:
    if not channels_last:
        return _result(*listed_maxima(input, members), return_indices)
    results = listed_maxima(jnp.moveaxis(input, -1, axes[0]), members)
    values, places = (jnp.moveaxis(result, axes[0], -1) for result in results)
    return _result(values, places, return_indices)


def adaptive_max_pool(
    dims: int, input: Array, output_size: OutputSize, return_indices: bool, channels_last: bool
) -> Maxima:
    input = as_array(input)
    axes = spatial_axes(input, dims, channels_last)
    along = zip(sizes_of(input, axes), as_output_size(output_size, dims), strict=True)
    members = [jnp.asarray(_adaptive_windows(size, count)[0]) for size, count in along]
    return _listed(input, axes, members, return_indices, channels_last)


def fractional_target(
    dims: int, output_size: Size | None, output_ratio: Ratio | None
) -> tuple[Ints | None, tuple[float, ...] | None]:
    """The output size or ratio for each axis, of which exactly one is given."""
    if (output_size is None) == (output_ratio is None):
        raise ConfigError(
            "Give exactly one of output_size and output_ratio, "
            f"but got {output_size!r} and {output_ratio!r}."
        )
    if output_size is not None:
        return as_sizes("output_size", output_size, dims), None
    ratios = per_axis(output_ratio, dims)
    if len(ratios) != dims or not all(
        isinstance(r, numbers.Real) and 0 < float(r) < 1 for r in ratios
    ):
        raise ConfigError(
            f"output_ratio must be between 0 and 1, or a sequence of {dims} such, "
            f"but got {output_ratio!r}."
        )
    return None, tuple(map(float, ratios))


def fractional_max_pool(
    dims: int,
    input: Array,
    kernel_size: Size,
    output_size: Size | None,
    output_ratio: Ratio | None,
    return_indices: bool,
    samples: Array | None,
    rng: Array | None,
    channels_last: bool,
) -> Maxima:
    input = as_array(input)
    axes = spatial_axes(input, dims, channels_last)
    sizes, kernel = sizes_of(input, axes), as_sizes("kernel_size", kernel_size, dims)
    counts, ratios = fractional_target(dims, output_size, output_ratio)
    counts = counts or tuple(scaled(n, r) for n, r in zip(sizes, ratios or (), strict=True))
    most = tuple(size - k + 1 for size, k in zip(sizes, kernel, strict=True))
    if any(map(surely_exceeds, (*(1,) * dims, *counts), (*counts, *most))):
        raise ShapeError(
            f"With kernel_size {kernel} and an input of shape {input.shape}, the output size must "
            f"be between 1 and {most}, but is {counts}."
        )
    lead = tuple(size for axis, size in enumerate(input.shape) if axis not in axes)
    samples = _samples(samples, rng, lead, dims)
    # PyTorch's samples are for (W, H) in two dimensions, but for (D, H, W) in three.
    shifts = jnp.unstack(samples, axis=-1)[:: -1 if dims == 2 else 1]
    members = []
    for shift, limit, count, size in zip(shifts, most, counts, kernel, strict=True):
        step, shift = (limit - 1) / jax.core.max_dim(count - 1, 1), shift[..., None]
        index = numpy_for(count).arange(count).reshape(*(1,) * len(lead), count)
        starts = ((index + shift) * step).astype(int) - (shift * step).astype(int)
        starts = jnp.where(index == count - 1, limit - 1, starts.clip(0, limit - 1))
        members.append(starts[..., None] + np.arange(size).reshape(*(1,) * index.ndim, size))
    return _listed(input, axes, members, return_indices, channels_last)


def _samples(samples: Array | None, rng: Array | None, lead: Ints, dims: int) -> Array:
    """A number in [0, 1) for each example, channel and spatial axis."""
    if samples is None:
        if rng is None:
            raise ConfigError("The windows are random: pass rng=, or _random_samples.")
        return jax.random.uniform(as_key(rng), (*lead, dims), jnp.float32)
    samples, batch = as_array(samples, "_random_samples"), math.prod(lead[:-1])
    if samples.shape[1:] != (lead[-1], dims) or surely_exceeds(batch, samples.shape[0]):
        raise ShapeError(
            f"_random_samples must have shape (at least {batch}, {lead[-1]}, {dims}) for this "
            f"input, but got {samples.shape}."
        )
    return widen(samples)[:batch].reshape(*lead, dims)
