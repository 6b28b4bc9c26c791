"""Reading an image at arbitrary points, and the points of an affine map."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, is_floating, widen
from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError, ShapeError
from embrax.nn.functional.spatial import as_sizes, spatial_axes

__all__ = ["affine_grid", "grid_sample"]

_CUBIC_SLOPE = -0.75


def _floating(value: Array, name: str) -> Array:
    array = as_array(value, name)
    if not is_floating(array):
        raise ShapeError(
            f"{name} must be floating, but got {array.dtype}. Convert it with .astype(float)."
        )
    return array


def _clipped(x: Array, low: float, high: float) -> Array:
    """As in PyTorch, a point on either end has no gradient."""
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _padded(x: Array, size: int, padding_mode: str, align_corners: bool) -> Array:
    """The pixel coordinate whose value `x` takes."""
    if padding_mode == "zeros":
        return _clipped(x, -3, size + 2)  # Far enough for every mode, and it fits an integer.
    if padding_mode == "reflection" and size > 1:
        edge, span = (0.0, size - 1) if align_corners else (-0.5, size)
        along = jnp.where(x < edge, edge - x, x - edge) % (2 * span)
        x = edge + jnp.where(along < span, along, 2 * span - along)
    return _clipped(x, 0, size - 1)


def _cubic(distance: Array, is_near: bool) -> Array:
    """Keys's kernel, within one pixel of its centre or within two."""
    if is_near:
        return 1 + distance * distance * ((_CUBIC_SLOPE + 2) * distance - _CUBIC_SLOPE - 3)
    return _CUBIC_SLOPE * (distance - 1) * (distance - 2) * (distance - 2)


def _taps(
    point: Array, size: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Array, Array]]:
    """The pixels along one axis that `point` reads, each with its weight."""
    x = (point + 1) / 2 * (size - 1) if align_corners else ((point + 1) * size - 1) / 2
    pad = functools.partial(
        _padded, size=size, padding_mode=padding_mode, align_corners=align_corners
    )
    if mode == "bicubic":  # This mode pads each pixel that it reads, and not the point.
        x = x if padding_mode == "reflection" else _clipped(x, -3, size + 2)
        first = jnp.floor(x)
        return [(pad(first + k), _cubic(x - first - k, k == 0)) for k in (-1, 0)] + [
            (pad(first + k), _cubic(first + k - x, k == 1)) for k in (1, 2)
        ]
    x = pad(x)
    if mode == "nearest":
        return [(jnp.round(x), jnp.where(jnp.isnan(x), jnp.nan, 1).astype(x.dtype))]
    first = jnp.floor(x)
    return [(first, first + 1 - x), (first + 1, x - first)]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _sample(image: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool) -> Array:
    """Shapes: `(N, *sizes, C), (N, *counts, len(sizes)) -> (N, *counts, C)`."""
    dtype = jnp.result_type(image, grid)
    image, grid = widen(image.astype(dtype)), widen(grid.astype(dtype))
    batch, *sizes, channels = image.shape
    pixels = image.reshape(batch, math.prod(sizes), channels)
    axes = [
        _taps(grid[..., -1 - axis], size, mode, padding_mode, align_corners)
        for axis, size in enumerate(sizes)
    ]
    read = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))
    output = jnp.zeros((*grid.shape[:-1], channels), image.dtype)
    for corner in itertools.product(*axes):
        place, share, is_inside = jnp.int32(0), jnp.ones((), grid.dtype), jnp.bool_(True)
        for (pixel, weight), size in zip(corner, sizes, strict=True):
            place, share = place * size + pixel.astype(jnp.int32), share * weight
            is_inside &= (pixel >= 0) & (pixel < size)
        output += jnp.where(is_inside[..., None], read(pixels, place), 0) * share[..., None]
    return output.astype(dtype)


def grid_sample(
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    """Reads `input` at the points of `grid`, which are `(x, y[, z])` from -1 to 1: width first.

    Shapes: `(N, C, H, W), (N, H', W', 2) -> (N, C, H', W')`, or
    `(N, C, D, H, W), (N, D', H', W', 3) -> (N, C, D', H', W')`.

    >>> grid_sample(jnp.array([[[[2.0, 4.0]]]]), jnp.zeros((1, 1, 1, 2)))
    Array([[[[3.]]]], dtype=float32)
    """
    require_choice("mode", mode, ("bilinear", "nearest", "bicubic"))
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    input, grid = _floating(input, "input"), _floating(grid, "grid")
    dims = input.ndim - 2
    is_alike = grid.ndim == input.ndim and grid.shape[:1] == input.shape[:1]
    if dims not in (2, 3) or not is_alike or grid.shape[-1] != dims:
        raise ShapeError(
            "grid_sample takes a 4-D input with a grid (N, H', W', 2), or a 5-D input with a grid "
            f"(N, D', H', W', 3), both with the same N, but got {input.shape} and {grid.shape}."
        )
    if mode == "bicubic" and dims == 3:
        raise ShapeError(
            f"Mode 'bicubic' takes a 4-D input, but got shape {input.shape}. Use mode='bilinear'."
        )
    spatial_axes(input, dims, channels_last)
    image = input if channels_last else jnp.moveaxis(input, 1, -1)
    output: Array = _sample(image, grid, mode, padding_mode, bool(align_corners))
    return output if channels_last else jnp.moveaxis(output, -1, 1)


def affine_grid(theta: Array, size: Sequence[int], align_corners: bool | None = None) -> Array:
    """The grid with which `grid_sample` warps by `theta`, for an output of shape `size`.

    Shapes: `(N, 2, 3) -> (N, H, W, 2)` for `size=(N, C, H, W)`, and
    `(N, 3, 4) -> (N, D, H, W, 3)` for `size=(N, C, D, H, W)`.
    """
    theta = _floating(theta, "theta")
    if np.shape(size) not in ((4,), (5,)):
        raise ConfigError(f"size must be (N, C, H, W) or (N, C, D, H, W), but got {size!r}.")
    batch, _, *counts = as_sizes("size", size, len(size))
    dims = len(counts)
    if theta.shape != (batch, dims, dims + 1):
        raise ShapeError(
            f"theta must have shape {(batch, dims, dims + 1)} for size {tuple(size)}, "
            f"but got {theta.shape}."
        )
    # Sums of products, since an accelerator's matrix product would round the coordinates.
    columns = widen(theta).reshape(batch, *(1,) * dims, dims, dims + 1)
    grid = columns[..., dims]
    for axis, count in enumerate(counts):
        steps = np.arange(1 - count, count, 2) / max(count - bool(align_corners), 1)
        steps = steps.reshape(count, *(1,) * (dims - axis))
        grid = grid + columns[..., dims - 1 - axis] * steps.astype(grid.dtype)
    return grid.astype(theta.dtype)
