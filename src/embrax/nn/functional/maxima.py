"""Each window's maximum and its place, by PyTorch's rules.

Of equal values the first wins. NaN beats every number, and of several NaNs the last wins. Only
the winner gets a gradient. A place counts through the spatial axes in row-major order.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.symbolic import is_symbolic, nonempty
from embrax.kernels import select
from embrax.kernels.operators import is_for_onnx
from embrax.kernels.window import Ints, Window, lowest, sizes_of, spread

# The place of padding. It loses every tie, and reads -1 as an int32.
_NOWHERE = np.uint32(2**32 - 1)


def _winner(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, i), (y, j) = a, b
    among_numbers = (x > y) | ((x == y) & (i < j))
    keep = jnp.where(x != x, (y == y) | (i > j), among_numbers)
    return jnp.where(keep, x, y), jnp.where(keep, i, j)


def join_axes(array: Array, axes: Ints) -> Array:
    """`array` with its neighbouring `axes` as one."""
    size = math.prod(sizes_of(array, axes))
    return array.reshape(*array.shape[: axes[0]], size, *array.shape[axes[-1] + 1 :])


def sliding_maxima(input: Array, window: Window) -> tuple[Array, Array]:
    """The maxima under a sliding window, and their places (-1 if it covers only padding)."""
    return select.sliding_maxima(plain_maxima, input, window)  # type: ignore[no-any-return]


def plain_maxima(input: Array, window: Window) -> tuple[Array, Array]:
    # JAX's own max-pool cannot be differentiated with dilation, and has other rules for NaN.
    sizes, floor = sizes_of(input, window.axes), lowest(input.dtype)
    shape, places = spread(sizes, window.axes, input.ndim, 1), jnp.uint32(0)
    for axis in window.axes:
        places = places * jnp.uint32(shape[axis]) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    pairs = (lax.stop_gradient(input), jnp.zeros_like(input, jnp.uint32) + places)
    _, found = window.reduce(pairs, (floor, _NOWHERE), _winner, input.ndim)
    if is_for_onnx() or is_symbolic(*sizes):  # JAX cannot always join axes of symbolic sizes.
        return window.reduce(input, floor, lax.max, input.ndim), found.astype(jnp.int32)
    flat, at = join_axes(input, window.axes), join_axes(found, window.axes)
    values = jnp.take_along_axis(flat, at, window.axes[0], mode="clip").reshape(found.shape)
    return jnp.where(found == _NOWHERE, floor, values), found.astype(jnp.int32)


def listed_maxima(input: Array, members: list[Array]) -> tuple[Array, Array]:
    """The maxima of windows that are listed, and their places.

    `members` has an array for each of the input's last axes, of shape `(..., windows, members)`:
    the positions that each window covers along that axis. Its leading axes broadcast.
    """
    dims = len(members)
    input = nonempty(input, range(-dims, 0))
    lead, sizes = input.shape[:-dims], input.shape[-dims:]
    places = jnp.zeros((1,) * (len(lead) + 2 * dims), jnp.uint32)
    for axis, (size, along) in enumerate(zip(sizes, members, strict=True)):
        front = (1,) * (len(lead) + 2 - along.ndim) + along.shape[:-2]
        back = spread(along.shape[-2:], (axis, dims + axis), 2 * dims, 1)
        places = places * size + along.astype(jnp.uint32).reshape(front + back)
    counts, extent = places.shape[len(lead) : -dims], math.prod(places.shape[-dims:])
    places = join_axes(places, tuple(range(len(lead), places.ndim)))
    flat = join_axes(input, tuple(range(len(lead), input.ndim)))
    seen = jnp.take_along_axis(lax.stop_gradient(flat), places, -1, mode="clip")
    shape = (*lead, math.prod(counts), extent)
    pairs = (seen.reshape(shape), (jnp.zeros_like(seen, jnp.uint32) + places).reshape(shape))
    _, found = lax.reduce(pairs, (lowest(input.dtype), _NOWHERE), _winner, (len(lead) + 1,))
    values = jnp.take_along_axis(flat, found, -1, mode="clip")
    return values.reshape(lead + counts), found.astype(jnp.int32).reshape(lead + counts)
