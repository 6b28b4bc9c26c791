"""Max-pooling for the CPU, where XLA's windowed reductions and scatters are slow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.nn.functional.shifts import shifted_views
from embrax.nn.functional.spatial import Window, lowest, sizes_of, spread

MOST_TAPS = 32
"""The program grows with the kernel, so larger ones take the plain form. An int8 counts these."""


def sliced_maxima(input: Array, window: Window) -> tuple[Array, Array]:
    """`maxima.plain_maxima`, by comparing shifted views."""
    values, taps = _maxima(input, window)
    return values, _places(taps, sizes_of(input, window.axes), window)


def _origins(window: Window, counts: tuple[int, ...], ndim: int) -> list[np.ndarray]:
    """Where each window starts along each axis: below 0 in the padding."""
    along = zip(window.axes, counts, window.stride, window.padding, strict=True)
    return [
        (np.arange(count, dtype=np.int32) * step - before).reshape(spread([-1], (axis,), ndim, 1))
        for axis, count, step, (before, _) in along
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _maxima(input: Array, window: Window) -> tuple[Array, Array]:
    """The maxima, and the number of the tap that saw each."""
    views = shifted_views(input, window, lowest(input.dtype))
    best = views[0]
    # Where nothing exceeds the padding, the winner is the first tap that is past it.
    taps = jnp.zeros_like(best, jnp.int8)
    origins = _origins(window, sizes_of(best, window.axes), input.ndim)
    for origin, size, gap in zip(origins, window.kernel, window.dilation, strict=True):
        taps = taps * size + np.maximum(-(origin // gap), 0).astype(np.int8)
    for tap, view in enumerate(views[1:], 1):
        wins = (view > best) | (view != view)
        best, taps = jnp.where(wins, view, best), jnp.where(wins, np.int8(tap), taps)
    return best, taps


@_maxima.defjvp
def _maxima_jvp(
    window: Window, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, np.ndarray]]:
    values, taps = _maxima(*primals, window)
    # Checkpointed, so that the backward pass keeps one byte per output, not one for every tap.
    tangent = jax.checkpoint(_select, static_argnums=(2,), prevent_cse=False)(
        *tangents, taps, window
    )
    return (values, taps), (tangent, np.zeros(taps.shape, jax.dtypes.float0))


def _select(input: Array, taps: Array, window: Window) -> Array:
    views = enumerate(shifted_views(input, window))
    return functools.reduce(jnp.add, (jnp.where(taps == tap, view, 0) for tap, view in views))


def _places(taps: Array, sizes: tuple[int, ...], window: Window) -> Array:
    origins = _origins(window, sizes_of(taps, window.axes), taps.ndim)
    offsets = jnp.unravel_index(taps.astype(jnp.int32), window.kernel)
    places, inside = jnp.zeros_like(taps, jnp.int32), jnp.ones_like(taps, bool)
    for size, origin, offset, gap in zip(sizes, origins, offsets, window.dilation, strict=True):
        position = origin + offset.astype(jnp.int32) * gap
        places, inside = places * size + position, inside & (position < size)
    return jnp.where(inside, places, -1)
