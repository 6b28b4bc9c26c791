"""Grouped convolutions for the CPU, where XLA's own are slow, above all backwards."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from embrax.core.arrays import widen
from embrax.kernels.cpu.shifts import shifted_views
from embrax.kernels.window import Ints, Window, spread

# The program, and so the time to compile it, grows with each of these.
MOST_GROUPS = 32
MOST_TAPS = 49


def depthwise(input: Array, weight: Array, window: Window, spacing: Ints) -> Array:
    """A convolution with one input channel in each group, as multiply-adds of shifted views."""
    wide, channel = widen(input), window.channel_axis
    if len(weight) > input.shape[channel]:
        wide = jnp.repeat(wide, len(weight) // input.shape[channel], channel)
    if max(spacing) > 1:
        gaps = spread([(0, 0, step - 1) for step in spacing], window.axes, input.ndim, (0, 0, 0))
        wide = lax.pad(wide, jnp.zeros((), wide.dtype), gaps)
    shape = spread([len(weight)], (channel,), input.ndim, 1)
    factors = jnp.unstack(widen(weight).reshape(len(weight), -1).T.reshape(-1, *shape))
    products = map(jnp.multiply, shifted_views(wide, window), factors)
    return functools.reduce(jnp.add, products).astype(input.dtype)


def separate(
    input: Array, weight: Array, groups: int, window: Window, whole: Callable[[Array, Array], Array]
) -> Array:
    """A grouped convolution as one ungrouped convolution, `whole`, for each group."""
    channel = window.channel_axis
    # The transpose of a split is one concatenation, where that of each slice is a padded copy.
    parts = map(whole, jnp.split(input, groups, channel), jnp.split(weight, groups))
    return jnp.concatenate(list(parts), channel)
