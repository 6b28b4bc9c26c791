"""Convolutions and transposed convolutions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from embrax.core.arrays import as_array
from embrax.core.checks import require_choice, require_positive
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.numerics.precision import for_products, stretched
from embrax.core.symbolic import surely_exceeds
from embrax.kernels import select
from embrax.kernels.window import Ints, Pairs, Window, sizes_of, spread
from embrax.nn.functional.padding import pad_axes
from embrax.nn.functional.patches import fold, unfold
from embrax.nn.functional.spatial import Size, as_sizes, spatial_axes

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_tbc",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "fold",
    "unfold",
]


def conv_padding(padding: Size | str, kernel: Ints, stride: Ints, dilation: Ints) -> Pairs:
    """The padding before and after each axis. `"same"` puts an odd one's extra after."""
    if not isinstance(padding, str):
        return tuple((amount, amount) for amount in as_sizes("padding", padding, len(kernel), 0))
    if require_choice("padding", padding, ("same", "valid")) == "valid":
        return ((0, 0),) * len(kernel)
    if max(stride) > 1:
        raise ConfigError(
            f"padding='same' needs stride 1, but got stride {stride}. Give the padding as numbers."
        )
    totals = (d * (k - 1) for k, d in zip(kernel, dilation, strict=True))
    return tuple((total // 2, total - total // 2) for total in totals)


def require_output_padding(output_padding: Ints, stride: Ints, dilation: Ints) -> None:
    if any(o >= max(s, d) for o, s, d in zip(output_padding, stride, dilation, strict=True)):
        raise ConfigError(
            f"output_padding must be smaller than stride {stride} or dilation {dilation}, "
            f"but got {output_padding}."
        )


def _operands(input: Array, weight: Array, dims: int, groups: int) -> tuple[Array, Array]:
    input, weight = as_array(input), as_array(weight, "weight")
    if weight.ndim != dims + 2 or 0 in weight.shape:
        raise ShapeError(f"weight must be {dims + 2}-D and not empty, but got {weight.shape}.")
    if weight.shape[0] % require_positive("groups", groups):
        raise ShapeError(
            f"groups={groups} must divide the weight's first size, but its shape is {weight.shape}."
        )
    input, weight = for_products(input, weight)
    dtype = jnp.result_type(input, weight)
    return input.astype(dtype), weight.astype(dtype)


def _apply(
    input: Array,
    weight: Array,
    bias: Array | None,
    window: Window,
    spacing: Ints,
    groups: int,
    channels_last: bool,
) -> Array:
    """Checks the channels, convolves with or without a batch axis, and adds the bias."""
    axis = input.ndim - 1 if channels_last else window.axes[0] - 1
    if input.shape[axis] != weight.shape[1] * groups:
        raise ShapeError(
            f"The input must have {weight.shape[1] * groups} channels on axis {axis}, "
            f"but got {input.shape[axis]} in shape {input.shape}."
        )
    if input.ndim == weight.ndim:
        output = convolve(input, weight, window, spacing, groups)
    else:
        window = window._replace(axes=tuple(axis + 1 for axis in window.axes))
        output = convolve(input[None], weight, window, spacing, groups)[0]
    if bias is None:
        return output
    bias = as_array(bias, "bias")
    if bias.shape != weight.shape[:1]:
        raise ShapeError(f"bias must have shape {weight.shape[:1]}, but got {bias.shape}.")
    return output + stretched(bias.reshape(spread(bias.shape, (axis,), output.ndim, 1)), output)


def conv(
    dims: int,
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
    channels_last: bool,
    padding_mode: str = "zeros",
) -> Array:
    """A convolution over `dims` spatial axes."""
    input, weight = _operands(input, weight, dims, groups)
    axes, kernel = spatial_axes(input, dims, channels_last), weight.shape[2:]
    stride, dilation = as_sizes("stride", stride, dims), as_sizes("dilation", dilation, dims)
    window = Window(axes, kernel, stride, dilation, conv_padding(padding, kernel, stride, dilation))
    window.require_fit(input)
    if padding_mode != "zeros":
        input = pad_axes(input, axes, window.padding, padding_mode)
        window = window._replace(padding=((0, 0),) * dims)
    return _apply(input, weight, bias, window, (1,) * dims, groups, channels_last)


def conv_transpose(
    dims: int,
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
    channels_last: bool,
    output_size: Any = None,
) -> Array:
    """The transpose of `conv`: the mirrored kernel slides over the input spaced out by `stride`."""
    input, weight = _operands(input, weight, dims, groups)
    axes, kernel = spatial_axes(input, dims, channels_last), weight.shape[2:]
    stride, dilation = as_sizes("stride", stride, dims), as_sizes("dilation", dilation, dims)
    padding = as_sizes("padding", padding, dims, 0)
    margins = [d * (k - 1) - p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    window = Window(axes, kernel, (1,) * dims, dilation, tuple((m, m) for m in margins))
    spaced = tuple((n - 1) * s + 1 for n, s in zip(sizes_of(input, axes), stride, strict=True))
    if output_size is None:
        extra = as_sizes("output_padding", output_padding, dims, 0)
        require_output_padding(extra, stride, dilation)
    else:
        extra = _padding_for(output_size, input.ndim, axes, window.counts(spaced), stride)
    window = window._replace(padding=tuple((m, m + e) for m, e in zip(margins, extra, strict=True)))
    if any(surely_exceeds(1, count) for count in window.counts(spaced)):
        raise ShapeError(
            f"padding {padding} leaves an output of size {window.counts(spaced)} for the input of "
            f"shape {input.shape}. Use a larger input or less padding."
        )
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    mirrored = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, dims + 2)))
    return _apply(input, mirrored, bias, window, stride, groups, channels_last)


def _padding_for(output_size: Any, ndim: int, axes: Ints, least: Ints, stride: Ints) -> Ints:
    """The output padding that gives `output_size`: the spatial sizes, or a whole shape."""
    wanted = output_size
    if isinstance(wanted, Sequence) and len(wanted) == ndim:
        wanted = [wanted[axis] for axis in axes]
    wanted = as_sizes("output_size", wanted, len(axes))
    most = tuple(low + step - 1 for low, step in zip(least, stride, strict=True))
    if not all(low <= size <= high for low, size, high in zip(least, wanted, most, strict=True)):
        raise ShapeError(
            f"output_size must be between {least} and {most} for this input, but got {wanted}."
        )
    return tuple(size - low for size, low in zip(wanted, least, strict=True))


def conv1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """Shapes: `([N,] C, L), (C', C / groups, k) -> ([N,] C', L')`."""
    return conv(1, input, weight, bias, stride, padding, dilation, groups, channels_last)


def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """Shapes: `([N,] C, H, W), (C', C / groups, kH, kW) -> ([N,] C', H', W')`."""
    return conv(2, input, weight, bias, stride, padding, dilation, groups, channels_last)


def conv3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """Shapes: `([N,] C, D, H, W), (C', C / groups, kD, kH, kW) -> ([N,] C', D', H', W')`."""
    return conv(3, input, weight, bias, stride, padding, dilation, groups, channels_last)


def conv_transpose1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """Shapes: `([N,] C, L), (C, C' / groups, k) -> ([N,] C', L')`."""
    return conv_transpose(
        1, input, weight, bias, stride, padding, output_padding, groups, dilation, channels_last
    )


def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """Shapes: `([N,] C, H, W), (C, C' / groups, kH, kW) -> ([N,] C', H', W')`."""
    return conv_transpose(
        2, input, weight, bias, stride, padding, output_padding, groups, dilation, channels_last
    )


def conv_transpose3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """Shapes: `([N,] C, D, H, W), (C, C' / groups, kD, kH, kW) -> ([N,] C', D', H', W')`."""
    return conv_transpose(
        3, input, weight, bias, stride, padding, output_padding, groups, dilation, channels_last
    )


def conv_tbc(input: Array, weight: Array, bias: Array, pad: int = 0) -> Array:
    """`conv1d` with time first. Shapes: `(L, N, C), (k, C, C'), (C',) -> (L', N, C')`."""
    input, weight = as_array(input), as_array(weight, "weight")
    if input.ndim != 3 or weight.ndim != 3 or input.shape[2] != weight.shape[1]:
        raise ShapeError(
            "conv_tbc takes an input (L, N, C) and a weight (k, C, C'), "
            f"but got {input.shape} and {weight.shape}."
        )
    return conv1d(input.swapaxes(0, 1), weight.T, bias, 1, pad, channels_last=True).swapaxes(0, 1)


def convolve(input: Array, weight: Array, window: Window, spacing: Ints, groups: int) -> Array:
    """Slides `weight` over a batch whose values stand `spacing` apart, with zeros between."""
    if groups == 1:
        return xla_convolve(input, weight, window, spacing, groups)
    return select.grouped_convolution(xla_convolve, input, weight, window, spacing, groups)  # type: ignore[no-any-return]


def xla_convolve(input: Array, weight: Array, window: Window, spacing: Ints, groups: int) -> Array:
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
