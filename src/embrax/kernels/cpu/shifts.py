"""A sliding window as shifted views of its input, which the tuned CPU forms are built from."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.kernels.window import Window, sizes_of, spread


def shifted_views(input: Array, window: Window, fill: Any = 0) -> list[Array]:
    """What each tap of the kernel sees, in row-major order. Every view has the output's shape.

    A strided slice would do, but its transpose writes a whole input, mostly zeros, for every
    tap. So the input is first dealt into one phase for each remainder of the stride. The views
    are dense slices of those, and the backward pass interleaves the phases once.
    """
    axes, sizes = window.axes, sizes_of(input, window.axes)
    counts = window.counts(sizes)
    along = zip(counts, window.spans, window.stride, strict=True)
    lengths = [count + (span - 1) // step for count, span, step in along]
    margins = [
        (before, length * step - size - before, 0)
        for size, length, step, (before, _) in zip(
            sizes, lengths, window.stride, window.padding, strict=True
        )
    ]
    config = spread(margins, axes, input.ndim, (0, 0, 0))
    phases = _phases(lax.pad(input, np.asarray(fill, input.dtype), config), window)
    views = []
    for tap in window.taps():
        starts, remainders = np.divmod(np.multiply(tap, window.dilation), window.stride)
        cuts = [slice(start, start + n) for start, n in zip(starts.tolist(), counts, strict=True)]
        phase = phases[np.ravel_multi_index(tuple(remainders), window.stride)]
        views.append(phase[spread(cuts, axes, input.ndim, slice(None))])
    return views


def _phases(input: Array, window: Window) -> tuple[Array, ...]:
    """The input's values by their positions' remainders, for sizes that the stride divides."""
    count, first = math.prod(window.stride), window.axes[0]
    if count == 1:
        return (input,)
    lead, rest = input.shape[:first], input.shape[window.axes[-1] + 1 :]
    sizes = sizes_of(input, window.axes)
    pairs = [(size // step, step) for size, step in zip(sizes, window.stride, strict=True)]
    split = input.reshape(*lead, *(size for pair in pairs for size in pair), *rest)
    dealt = jnp.moveaxis(split, [first + 2 * i + 1 for i in range(len(pairs))], range(len(pairs)))
    return jnp.unstack(dealt.reshape(count, *dealt.shape[len(pairs) :]))
