"""Pools under PyTorch's names. `return_indices=True` gives `(values, indices)`."""

from jax import Array

from embrax.nn.functional import windowed_reductions as pools
from embrax.nn.functional.patches import max_unpool1d, max_unpool2d, max_unpool3d
from embrax.nn.functional.spatial import Size
from embrax.nn.functional.windowed_reductions import Maxima, OutputSize, Ratio
from embrax.nn.results import array_or_pair

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
]


@array_or_pair
def max_pool1d(
    input: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Maxima:
    """Each window's maximum. `([N,] C, L) -> ([N,] C, L')`."""
    return pools.max_pool(
        1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, channels_last
    )


@array_or_pair
def max_pool2d(
    input: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Maxima:
    """Each window's maximum. `([N,] C, H, W) -> ([N,] C, H', W')`."""
    return pools.max_pool(
        2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, channels_last
    )


@array_or_pair
def max_pool3d(
    input: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Maxima:
    """Each window's maximum. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""
    return pools.max_pool(
        3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, channels_last
    )


def avg_pool1d(
    input: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    channels_last: bool = False,
) -> Array:
    """Each window's mean. `([N,] C, L) -> ([N,] C, L')`."""
    return pools.avg_pool(
        1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None, channels_last
    )


def avg_pool2d(
    input: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    """Each window's mean. `([N,] C, H, W) -> ([N,] C, H', W')`."""
    return pools.avg_pool(
        2,
        input,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        channels_last,
    )


def avg_pool3d(
    input: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    """Each window's mean. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""
    return pools.avg_pool(
        3,
        input,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        channels_last,
    )


def lp_pool1d(
    input: Array,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    channels_last: bool = False,
) -> Array:
    """Each window's `sum(x ** p) ** (1 / p)`. `([N,] C, L) -> ([N,] C, L')`."""
    return pools.lp_pool(1, input, norm_type, kernel_size, stride, ceil_mode, channels_last)


def lp_pool2d(
    input: Array,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    channels_last: bool = False,
) -> Array:
    """Each window's `sum(x ** p) ** (1 / p)`. `([N,] C, H, W) -> ([N,] C, H', W')`."""
    return pools.lp_pool(2, input, norm_type, kernel_size, stride, ceil_mode, channels_last)


def lp_pool3d(
    input: Array,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    channels_last: bool = False,
) -> Array:
    """Each window's `sum(x ** p) ** (1 / p)`. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""
    return pools.lp_pool(3, input, norm_type, kernel_size, stride, ceil_mode, channels_last)


@array_or_pair
def adaptive_max_pool1d(
    input: Array,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Maxima:
    """The maxima of `output_size` windows. `([N,] C, L) -> ([N,] C, L')`."""
    return pools.adaptive_max_pool(1, input, output_size, return_indices, channels_last)


@array_or_pair
def adaptive_max_pool2d(
    input: Array,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Maxima:
    """The maxima of `output_size` windows. `([N,] C, H, W) -> ([N,] C, H', W')`."""
    return pools.adaptive_max_pool(2, input, output_size, return_indices, channels_last)


@array_or_pair
def adaptive_max_pool3d(
    input: Array,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Maxima:
    """The maxima of `output_size` windows. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""
    return pools.adaptive_max_pool(3, input, output_size, return_indices, channels_last)


def adaptive_avg_pool1d(
    input: Array, output_size: OutputSize, *, channels_last: bool = False
) -> Array:
    """The means of `output_size` windows. `([N,] C, L) -> ([N,] C, L')`."""
    return pools.adaptive_avg_pool(1, input, output_size, channels_last)


def adaptive_avg_pool2d(
    input: Array, output_size: OutputSize, *, channels_last: bool = False
) -> Array:
    """The means of `output_size` windows. `([N,] C, H, W) -> ([N,] C, H', W')`."""
    return pools.adaptive_avg_pool(2, input, output_size, channels_last)


def adaptive_avg_pool3d(
    input: Array, output_size: OutputSize, *, channels_last: bool = False
) -> Array:
    """The means of `output_size` windows. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""
    return pools.adaptive_avg_pool(3, input, output_size, channels_last)


@array_or_pair
def fractional_max_pool2d(
    input: Array,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: Ratio | None = None,
    return_indices: bool = False,
    _random_samples: Array | None = None,
    *,
    rng: Array | None = None,
    channels_last: bool = False,
) -> Maxima:
    """The maxima of randomly spaced windows. `([N,] C, H, W) -> ([N,] C, H', W')`."""
    return pools.fractional_max_pool(
        2,
        input,
        kernel_size,
        output_size,
        output_ratio,
        return_indices,
        _random_samples,
        rng,
        channels_last,
    )


@array_or_pair
def fractional_max_pool3d(
    input: Array,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: Ratio | None = None,
    return_indices: bool = False,
    _random_samples: Array | None = None,
    *,
    rng: Array | None = None,
    channels_last: bool = False,
) -> Maxima:
    """The maxima of randomly spaced windows. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""
    return pools.fractional_max_pool(
        3,
        input,
        kernel_size,
        output_size,
        output_ratio,
        return_indices,
        _random_samples,
        rng,
        channels_last,
    )
