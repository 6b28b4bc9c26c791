"""Cutting images into patches, and putting patches and pooled maxima back."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array
from embrax.core.errors import ShapeError
from embrax.core.forward.faults import require_valid
from embrax.core.symbolic import is_symbolic, nonempty, numpy_for
from embrax.kernels.window import Ints, Window, sizes_of
from embrax.nn.functional.maxima import join_axes
from embrax.nn.functional.spatial import Size, as_floating, as_sizes, per_axis, spatial_axes
from embrax.nn.functional.windowed_reductions import pool_settings


def _patch_places(
    sizes: Ints, kernel_size: Size, dilation: Size, padding: Size, stride: Size
) -> Any:
    """`(taps, patches)` places in the flattened image. Padding is one past its end."""
    kernel, steps = as_sizes("kernel_size", kernel_size, 2), as_sizes("stride", stride, 2)
    pairs = tuple((amount, amount) for amount in as_sizes("padding", padding, 2, 0))
    window = Window((0, 1), kernel, steps, as_sizes("dilation", dilation, 2), pairs)
    xp = numpy_for(*sizes)
    image = xp.arange(math.prod(sizes)).reshape(sizes)
    window.require_fit(image)
    padded = xp.pad(image, pairs, constant_values=image.size)
    counts = [jax.core.max_dim(count, 1) for count in window.counts(sizes)]
    rows, columns = (
        gap * xp.arange(size)[:, None] + step * xp.arange(count)[None]
        for size, gap, step, count in zip(kernel, window.dilation, steps, counts, strict=True)
    )
    return padded[rows[:, None, :, None], columns[None, :, None]].reshape(
        window.size, math.prod(counts)
    )


def unfold(
    input: Array, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> Array:
    """Each window as a column. Shapes: `([N,] C, H, W) -> ([N,] C * kH * kW, windows)`."""
    input = as_array(input)
    input = nonempty(input, axes := spatial_axes(input, 2))
    places = _patch_places(sizes_of(input, axes), kernel_size, dilation, padding, stride)
    patches = jnp.take(join_axes(input, axes), places, -1, mode="fill", fill_value=0)
    return join_axes(patches, (axes[0] - 1, axes[0]))


def fold(
    input: Array,
    output_size: Size,
    kernel_size: Size,
    dilation: Size = 1,
    padding: Size = 0,
    stride: Size = 1,
) -> Array:
    """Sums columns into an image. Shapes: `([N,] C * kH * kW, windows) -> ([N,] C, H, W)`."""
    input, sizes = as_array(input), as_sizes("output_size", output_size, 2)
    places = _patch_places(sizes, kernel_size, dilation, padding, stride)
    taps, count = places.shape
    if input.ndim not in (2, 3) or input.shape[-2] % taps or input.shape[-1] != count:
        raise ShapeError(f"The input must be ([N,] C * {taps}, {count}), but got {input.shape}.")
    lead = (*input.shape[:-2], input.shape[-2] // taps)
    image = jnp.zeros((*lead, math.prod(sizes)), input.dtype)
    image = image.at[..., places].add(input.reshape(*lead, taps, count), mode="drop")
    return image.reshape(lead + sizes)


def max_unpool(
    dims: int,
    input: Array,
    indices: Array,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    output_size: Sequence[int] | None,
) -> Array:
    input, indices = as_floating(as_array(input)), as_array(indices, "indices")
    axes = spatial_axes(input, dims)
    if indices.shape != input.shape or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise ShapeError(
            f"indices must be integers of the input's shape {input.shape}, "
            f"but got {indices.dtype} of shape {indices.shape}."
        )
    kernel, steps, margins, _ = pool_settings(dims, kernel_size, stride, padding)
    along = zip(sizes_of(input, axes), kernel, steps, margins, strict=True)
    sizes = usual = tuple((count - 1) * step + k - 2 * margin for count, k, step, margin in along)
    if output_size is not None:
        is_shape = len(per_axis(output_size, 1)) == input.ndim
        sizes = as_sizes("output_size", output_size[-dims:] if is_shape else output_size, dims)
        if not is_symbolic(*sizes, *usual) and np.any(abs(np.subtract(sizes, usual)) >= steps):
            raise ShapeError(
                f"output_size must be less than the stride {steps} from {usual}, but got {sizes}."
            )
    input, indices = nonempty(input, axes), nonempty(indices, axes)
    room = tuple(jax.core.max_dim(size, 1) for size in sizes)
    lead, total = input.shape[:-dims], math.prod(room)
    rows = (math.prod(lead), math.prod(input.shape[-dims:]))
    places = indices.reshape(rows)
    valid = (places >= 0) & (places < total)
    require_valid(
        valid,
        places,
        f"indices must be from 0 to {total - 1} for an output of size {sizes}, but hold {{}}. "
        "Pass the size before pooling as output_size.",
    )
    image = jnp.zeros((rows[0], total), input.dtype)
    image = image.at[jnp.arange(rows[0])[:, None], places].set(input.reshape(rows), mode="drop")
    image = jnp.where(valid.all(-1, keepdims=True), image, jnp.nan).reshape(lead + room)
    return image if room == sizes else jax.lax.slice(image, (0,) * image.ndim, lead + sizes)


def max_unpool1d(
    input: Array,
    indices: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Array:
    """Puts the maxima of `max_pool1d` back at their `indices`, with zeros between."""
    return max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Array,
    indices: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Array:
    """Puts the maxima of `max_pool2d` back at their `indices`, with zeros between."""
    return max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Array,
    indices: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Array:
    """Puts the maxima of `max_pool3d` back at their `indices`, with zeros between."""
    return max_unpool(3, input, indices, kernel_size, stride, padding, output_size)
