"""Convolution, pooling and resampling, over one to three spatial axes."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array

from embrax.interop.rules.operands import Function, Ints, known
from embrax.interop.runtime.table import Unsupported, aten_rules, torch_rule
from embrax.nn import functional as F


def _windowed(function: Function) -> Function:
    """In ATen a list of one size stands for every axis, and an empty stride for the window's."""

    def plain(value: Any) -> Any:
        if not isinstance(value, tuple):
            return value
        return value[0] if len(value) == 1 else value or None

    return lambda *args: function(*map(plain, args))


@torch_rule("aten.convolution")
@_windowed
def _convolution(x: Array, weight: Array, bias: Array | None, *settings: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = settings
    if transposed:
        function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.ndim - 3]
        return function(x, weight, bias, stride, padding, extra, groups, dilation)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[weight.ndim - 3]
    return convolve(x, weight, bias, stride, padding, dilation, groups)


for _dims in (1, 2, 3):
    _same = "conv{}d conv_transpose{}d avg_pool{}d max_pool{}d adaptive_avg_pool{}d"
    aten_rules({x: getattr(F, x) for x in _same.replace("{}", str(_dims)).split()}, _windowed)
    aten_rules(
        {
            f"adaptive_max_pool{_dims}d": getattr(F, f"adaptive_max_pool{_dims}d"),
            f"max_pool{_dims}d_with_indices": getattr(F, f"max_pool{_dims}d"),
        },
        lambda function: _windowed(functools.partial(function, return_indices=True)),
    )


def _resize(mode: str, antialias: bool, x: Array, size: Ints | None, *settings: Any) -> Array:
    """`settings` is `align_corners` where the mode has it, then the factors or a list of them."""
    corners, *rest = (None, *settings) if mode.startswith("nearest") else settings
    factors: Any = rest[0] if isinstance(rest[0], Sequence) else rest
    resize = functools.partial(F.interpolate, mode=mode, align_corners=corners, antialias=antialias)
    size = None if size is None else tuple(known(n, "A size") for n in size)
    if not any(factors):
        return resize(x, size)
    result = resize(x, scale_factor=factors) if all(factors) else None
    if result is None or size not in (None, result.shape[2:]):
        raise Unsupported(f"The factors {factors} do not give the size {size}. Pass only one.")
    return result


aten_rules(
    {
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d": functools.partial(
            _resize, "nearest", False
        ),
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": (
            functools.partial(_resize, "nearest-exact", False)
        ),
        "upsample_linear1d": functools.partial(_resize, "linear", False),
        "upsample_bilinear2d": functools.partial(_resize, "bilinear", False),
        "upsample_trilinear3d": functools.partial(_resize, "trilinear", False),
        "upsample_bicubic2d": functools.partial(_resize, "bicubic", False),
        "_upsample_bilinear2d_aa": functools.partial(_resize, "bilinear", True),
        "_upsample_bicubic2d_aa": functools.partial(_resize, "bicubic", True),
        "_upsample_lanczos2d_aa": functools.partial(_resize, "lanczos", True),
    }
)
aten_rules({"col2im": F.fold, "im2col": F.unfold}, _windowed)


@torch_rule("aten.grid_sampler", "aten.grid_sampler_2d", "aten.grid_sampler_3d")
def _grid_sample(x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


def _at_fractions(function: Function) -> Function:
    return lambda x, kernel, size, draws: function(x, kernel, size, None, True, draws)


aten_rules({"affine_grid_generator": F.affine_grid})
aten_rules(
    {
        "fractional_max_pool2d": F.fractional_max_pool2d,
        "fractional_max_pool3d": F.fractional_max_pool3d,
    },
    _at_fractions,
)
