"""The sum of products that every convolution comes down to."""

from jax import Array, lax

from embrax.nn.functional.spatial import Ints, Window


def convolve(input: Array, weight: Array, window: Window, spacing: Ints, groups: int) -> Array:
    """Slides `weight` over a batch whose values stand `spacing` apart, with zeros between."""
    order = (0, 1 if window.axes[0] == 2 else input.ndim - 1, *window.axes)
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
