"""Max-pooling for the CPU, where XLA's windowed reductions and scatters are slow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.arrays import is_half, widen
from embrax.kernels.cpu.shifts import shifted_views
from embrax.kernels.window import Window, lowest, sizes_of, spread

MOST_TAPS = 32
"""The program grows with the kernel, so larger ones take the plain form. An int8 counts these."""


def sliced_maxima(input: Array, window: Window) -> tuple[Array, Array]:
    """`maxima.plain_maxima`, by comparing shifted views."""
    wide = widen(input) if is_half(input) else input  # XLA would round after every comparison.
    values, taps = _maxima(lax.stop_gradient(wide), window)
    maxima = _chosen(wide, values, taps, window).astype(input.dtype)
    return maxima, _places(taps, sizes_of(input, window.axes), window)


def _origins(window: Window, counts: tuple[int, ...], ndim: int) -> list[np.ndarray]:
    """Where each window starts along each axis: below 0 in the padding."""
    along = zip(window.axes, counts, window.stride, window.padding, strict=True)
    return [
        (np.arange(count, dtype=np.int32) * step - before).reshape(spread([-1], (axis,), ndim, 1))
        for axis, count, step, (before, _) in along
    ]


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _chosen(input: Array, values: Array, taps: Array, window: Window) -> Array:
    """`_select(input, taps, window)`, whose `values` are known already."""
    return values


@_chosen.defjvp
def _chosen_jvp(
    window: Window, primals: tuple[Array, Array, Array], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    # Checkpointed, so that the backward pass keeps one byte per output, not one for every tap.
    select = jax.checkpoint(_select, static_argnums=(2,), prevent_cse=False)
    return _chosen(*primals, window), select(tangents[0], primals[2], window)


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
