"""The sum of products that every convolution comes down to."""

import functools

import jax
from jax import Array, lax

from embrax.nn.functional import convolve_cpu
from embrax.nn.functional.spatial import Ints, Window


def convolve(input: Array, weight: Array, window: Window, spacing: Ints, groups: int) -> Array:
    """Slides `weight` over a batch whose values stand `spacing` apart, with zeros between."""
    form = plain if groups == 1 else _by_platform
    output: Array = form(input, weight, window, spacing, groups)
    return output


def plain(input: Array, weight: Array, window: Window, spacing: Ints, groups: int) -> Array:
    order = (0, _channel_axis(window), *window.axes)
    return lax.conv_general_dilated(
        input,
        weight,
        window.stride,
        window.padding,
        spacing,
        window.dilation,
        lax.ConvDimensionNumbers(order, tuple(range(weight.ndim)), order),
        groups,
    )


def _channel_axis(window: Window) -> int:
    return 1 if window.axes[0] == 2 else window.axes[-1] + 1


# Without the jit, an eager call would compile the choice of platform anew every time.
@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _by_platform(input: Array, weight: Array, window: Window, spacing: Ints, groups: int) -> Array:
    channel = _channel_axis(window)
    grouped = functools.partial(plain, window=window, spacing=spacing, groups=groups)
    if weight.shape[1] == 1 and window.size <= convolve_cpu.MOST_TAPS:
        tuned = functools.partial(
            convolve_cpu.depthwise, window=window, spacing=spacing, channel=channel
        )
    elif groups <= convolve_cpu.MOST_GROUPS:
        whole = functools.partial(grouped, groups=1)
        tuned = functools.partial(
            convolve_cpu.separate, groups=groups, channel=channel, whole=whole
        )
    else:
        return grouped(input, weight)
    output: Array = lax.platform_dependent(input, weight, cpu=tuned, default=grouped)
    return output
