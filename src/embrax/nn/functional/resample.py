"""Changing the resolution: interpolation, and moving channels about."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, is_half, widen
from embrax.core.checks import require_choice, require_positive
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.symbolic import is_symbolic, nonempty, scaled
from embrax.kernels.window import Ints, sizes_of, spread
from embrax.nn.functional import resample_tables as tables
from embrax.nn.functional.moments import channel_axis
from embrax.nn.functional.spatial import Size, as_floating, as_sizes, per_axis, spatial_axes
from embrax.nn.functional.windowed_reductions import adaptive_avg_pool

__all__ = ["channel_shuffle", "interpolate", "pixel_shuffle", "pixel_unshuffle"]

Factor: TypeAlias = float | Sequence[float]

_ANY_RANK = ("nearest", "nearest-exact", "area")
_RANKS = {"linear": 3, "bilinear": 4, "bicubic": 4, "lanczos": 4, "trilinear": 5}


def as_factors(scale_factor: Any, dims: int) -> tuple[float, ...]:
    factors = per_axis(scale_factor, dims)
    if len(factors) != dims or not all(
        isinstance(factor, numbers.Real) and 0 < float(factor) < math.inf for factor in factors
    ):
        raise ConfigError(
            f"scale_factor must be a number above 0, or a sequence of {dims} such, "
            f"but got {scale_factor!r}."
        )
    return tuple(map(float, factors))


def require_settings(
    size: Size | None,
    scale_factor: Factor | None,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> None:
    """The checks of `interpolate` that need no input."""
    require_choice("mode", mode, (*_ANY_RANK, *_RANKS))
    if (size is None) == (scale_factor is None):
        raise ConfigError(
            f"Give exactly one of size and scale_factor, but got {size!r} and {scale_factor!r}."
        )
    if recompute_scale_factor and size is not None:
        raise ConfigError("recompute_scale_factor needs scale_factor, but size was given.")
    if align_corners is not None and mode in _ANY_RANK:
        raise ConfigError(f"align_corners must be None in mode {mode!r}, but got {align_corners}.")
    if antialias and _RANKS.get(mode) != 4:
        raise ConfigError(
            f"antialias needs mode 'bilinear', 'bicubic' or 'lanczos', but got {mode!r}."
        )
    if mode == "lanczos" and (align_corners or not antialias):
        raise ConfigError(
            "Mode 'lanczos' works only as interpolate(..., antialias=True), without align_corners."
        )


def interpolate(
    input: Array,
    size: Size | None = None,
    scale_factor: Factor | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    channels_last: bool = False,
) -> Array:
    """Resizes the 1 to 3 spatial axes of `(N, C, ...)` to `size`, or by `scale_factor`.

    >>> interpolate(jnp.array([[[0.0, 4.0]]]), scale_factor=2, mode="linear")
    Array([[[0., 1., 3., 4.]]], dtype=float32)
    """
    input = as_array(input)
    require_settings(size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    if input.ndim != _RANKS.get(mode, input.ndim) or not 3 <= input.ndim <= 5:
        rank = f"{_RANKS[mode]}-D" if mode in _RANKS else "3-D, 4-D or 5-D"
        raise ShapeError(
            f"Mode {mode!r} takes a {rank} input with batch and channel axes, "
            f"but got shape {input.shape}."
        )
    dims = input.ndim - 2
    for name, given in (("size", size), ("scale_factor", scale_factor)):
        # One number in a sequence more likely means a missing axis than the same for all.
        if np.iterable(given) and len(per_axis(given, 1)) != dims:
            raise ShapeError(
                f"{name} must have an item for each of the {dims} spatial axes of shape "
                f"{input.shape}, but got {given!r}."
            )
    axes = spatial_axes(input, dims, channels_last)
    sizes = sizes_of(input, axes)
    factors: Sequence[float | None] = (None,) * dims
    if scale_factor is None:
        counts = as_sizes("size", size, dims)
    else:
        scales = as_factors(scale_factor, dims)
        counts = tuple(scaled(n, scale) for n, scale in zip(sizes, scales, strict=True))
        if 0 in counts:
            raise ShapeError(f"scale_factor {scale_factor} leaves nothing of shape {input.shape}.")
        factors = factors if recompute_scale_factor else scales
    if mode == "area":
        return adaptive_avg_pool(dims, input, counts, channels_last)
    # PyTorch's kernels forget the factor where an axis keeps its size, or for images doubles it.
    forgetting: Ints = () if mode in _ANY_RANK or (mode == "bicubic" and not antialias) else (1,)
    forgetting = (1, 2) if mode == "nearest" and dims == 2 else forgetting
    stretches = tuple(map(tables.Stretch, sizes, counts, factors, [forgetting] * dims))
    if mode in _ANY_RANK:
        output: Array = _copy(input, axes, stretches, mode == "nearest-exact")
    else:
        output = _blend(as_floating(input), axes, stretches, mode, bool(align_corners), antialias)
    return output


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _copy(input: Array, axes: Ints, stretches: tuple[tables.Stretch, ...], exact: bool) -> Array:
    dtype = input.dtype
    input = widen(input) if is_half(input) else input  # The copies' gradients are summed.
    for axis, stretch in zip(axes, stretches, strict=True):
        positions = tables.nearest(stretch, exact)
        times = 0 if is_symbolic(stretch.size, stretch.outputs) else stretch.outputs // stretch.size
        if times and np.array_equal(positions, np.arange(stretch.size).repeat(times)):
            input = jnp.repeat(input, times, axis)  # Its transpose is a sum, not a scatter.
        else:
            input = jnp.take(nonempty(input, [axis]), positions, axis, mode="clip")
    return input.astype(dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _blend(
    input: Array,
    axes: Ints,
    stretches: tuple[tables.Stretch, ...],
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> Array:
    output = widen(input)
    for axis, stretch in zip(axes, stretches, strict=True):
        # PyTorch copies an axis that keeps its size, whatever the factor, except in plain bicubic.
        if stretch.outputs == stretch.size and (antialias or mode != "bicubic"):
            continue
        table = tables.filtered if antialias else tables.sampled
        positions, weights = table(stretch, mode, align_corners)
        shape = spread(weights.shape, (axis, axis + 1), input.ndim + 1, 1)
        # A matrix of weights would spread one NaN over the whole axis.
        neighbours = jnp.take(nonempty(output, [axis]), positions, axis, mode="clip")
        output = (neighbours * weights.astype(output.dtype).reshape(shape)).sum(axis + 1)
    return output.astype(input.dtype)


def pixel_shuffle(input: Array, upscale_factor: int) -> Array:
    """Moves channels into space. Shapes: `(..., C * r * r, H, W) -> (..., C, H * r, W * r)`."""
    input, r = as_array(input), require_positive("upscale_factor", upscale_factor)
    if input.ndim < 3 or input.shape[-3] % (r * r):
        raise ShapeError(
            f"The input must be (..., C, H, W) with C divisible by {r * r}, the square of "
            f"upscale_factor, but got shape {input.shape}."
        )
    *lead, channels, height, width = input.shape
    blocks = input.reshape(*lead, channels // (r * r), r, r, height, width)
    blocks = jnp.moveaxis(blocks, (-4, -3), (-3, -1))
    return blocks.reshape(*lead, channels // (r * r), height * r, width * r)


def pixel_unshuffle(input: Array, downscale_factor: int) -> Array:
    """Moves space into channels. Shapes: `(..., C, H * r, W * r) -> (..., C * r * r, H, W)`."""
    input, r = as_array(input), require_positive("downscale_factor", downscale_factor)
    if input.ndim < 3 or input.shape[-2] % r or input.shape[-1] % r:
        raise ShapeError(
            f"The input must be (..., C, H, W) with H and W divisible by downscale_factor={r}, "
            f"but got shape {input.shape}."
        )
    *lead, channels, height, width = input.shape
    blocks = input.reshape(*lead, channels, height // r, r, width // r, r)
    blocks = jnp.moveaxis(blocks, (-3, -1), (-4, -3))
    return blocks.reshape(*lead, channels * r * r, height // r, width // r)


def channel_shuffle(input: Array, groups: int, *, channels_last: bool = False) -> Array:
    """Interleaves `groups` equal runs of channels. Shapes: `(N, C, L, ...)`, kept.

    >>> channel_shuffle(jnp.arange(6).reshape(1, 6, 1), 2).ravel()
    Array([0, 3, 1, 4, 2, 5], dtype=int32)
    """
    input, groups = as_array(input), require_positive("groups", groups)
    axis, shape = channel_axis(input, channels_last, 3), input.shape
    if shape[axis] % groups:
        raise ShapeError(f"groups={groups} must divide the {shape[axis]} channels of {shape}.")
    runs = input.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
    return runs.swapaxes(axis, axis + 1).reshape(shape)
