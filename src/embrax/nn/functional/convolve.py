"""The sum of products that every convolution comes down to."""

from jax import Array, lax

from embrax.kernels import select
from embrax.kernels.window import Ints, Window


def convolve(input: Array, weight: Array, window: Window, spacing: Ints, groups: int) -> Array:
    """Slides `weight` over a batch whose values stand `spacing` apart, with zeros between."""
    if groups == 1:
        return plain(input, weight, window, spacing, groups)
    return select.grouped_convolution(plain, input, weight, window, spacing, groups)  # type: ignore[no-any-return]


def plain(input: Array, weight: Array, window: Window, spacing: Ints, groups: int) -> Array:
    order = (0, window.channel_axis, *window.axes)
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
