"""Grouped convolutions for the CPU, where XLA's own are slow, above all backwards."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.arrays import widen
from embrax.core.tracing import vary, varying_axes
from embrax.kernels.cpu.shifts import shifted_views
from embrax.kernels.window import Ints, Window, sizes_of, spread

# The program, and so the time to compile it, grows with the groups and the taps written out.
MOST_GROUPS, MOST_TAPS = 32, 1024
_MOST_TAPS_WRITTEN_OUT = 9
_LARGE_INPUT = 1 << 18


def depthwise(input: Array, weight: Array, window: Window, spacing: Ints) -> Array:
    """A convolution with one input channel in each group, as multiply-adds of shifted views."""
    wide, channel = widen(input), window.channel_axis
    if len(weight) > input.shape[channel]:
        wide = jnp.repeat(wide, len(weight) // input.shape[channel], channel)
    if max(spacing) > 1:
        gaps = spread([(0, 0, step - 1) for step in spacing], window.axes, input.ndim, (0, 0, 0))
        wide = lax.pad(wide, jnp.zeros((), wide.dtype), gaps)
    factors = widen(weight).reshape(len(weight), -1).T
    if window.size <= _MOST_TAPS_WRITTEN_OUT:
        return _sum_of_taps(wide, factors, window, channel).astype(input.dtype)
    last = window._replace(axes=tuple(range(1, input.ndim - 1)))
    output = _in_a_loop(jnp.moveaxis(wide, channel, -1), factors, last)
    return jnp.moveaxis(output, -1, channel).astype(input.dtype)


def _sum_of_taps(input: Array, factors: Array, window: Window, channel: int) -> Array:
    """`factors` is `(taps, channels)`."""
    shape = spread([factors.shape[1]], (channel,), input.ndim, 1)
    each = jnp.unstack(factors.reshape(len(factors), *shape))
    return functools.reduce(jnp.add, map(jnp.multiply, shifted_views(input, window), each))


def _in_a_loop(input: Array, factors: Array, window: Window) -> Array:
    """With channels last. A turn takes a row of the kernel if that pays, or else one tap."""
    counts, (*others, row) = window.counts(sizes_of(input, window.axes)), window.kernel
    taps = row if row <= _MOST_TAPS_WRITTEN_OUT and input.size >= _LARGE_INPUT else 1
    turn = window._replace(kernel=(*(1 for _ in others), taps), padding=((0, 0),) * len(counts))
    along = zip(counts, window.stride, turn.spans, strict=True)
    reach = (len(input), *((n - 1) * step + span for n, step, span in along), input.shape[-1])
    margins = [(0, 0, 0), *((*pair, 0) for pair in window.padding), (0, 0, 0)]
    padded = lax.pad(input, jnp.zeros((), input.dtype), margins)
    starts = np.pad(np.multiply([*window.taps()][::taps], window.dilation), ((0, 0), (1, 1)))

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or the loop would keep every view.
    def term(start: Array, own: Array) -> Array:
        part = lax.dynamic_slice(padded, jnp.unstack(start), reach, allow_negative_indices=False)
        return _sum_of_taps(part, own, turn, input.ndim - 1)

    zeros = jnp.zeros((len(input), *counts, input.shape[-1]), input.dtype)
    return lax.scan(  # type: ignore[no-any-return]
        lambda total, item: (total + term(*item), None),
        vary(zeros, varying_axes(input, factors)),
        (starts.astype(np.int32), factors.reshape(len(starts), taps, factors.shape[1])),
    )[0]


def separate(
    input: Array, weight: Array, groups: int, window: Window, whole: Callable[[Array, Array], Array]
) -> Array:
    """A grouped convolution as one ungrouped convolution, `whole`, for each group."""
    channel = window.channel_axis
    # The transpose of a split is one concatenation, where that of each slice is a padded copy.
    parts = map(whole, jnp.split(input, groups, channel), jnp.split(weight, groups))
    return jnp.concatenate(list(parts), channel)
