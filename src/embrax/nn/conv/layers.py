"""Convolutions and transposed convolutions."""

import math
from collections.abc import Sequence
from typing import ClassVar

from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement
from embrax.core.checks import require_choice, require_positive
from embrax.core.errors import ConfigError
from embrax.core.lazy import lazy
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import param
from embrax.core.module.infer import Unsized
from embrax.kernels.window import Ints
from embrax.nn import init
from embrax.nn.functional.convolution import (
    conv,
    conv_padding,
    conv_transpose,
    require_output_padding,
)
from embrax.nn.functional.spatial import Size, as_sizes


class _ConvBase(Module, metaclass=WritesInit):
    """The settings and weights of every convolution. A lazy one has 0 `in_channels`."""

    _dims: ClassVar[int]
    transposed: ClassVar[bool]

    weight: Array = param()
    bias: Array | None = param()
    in_channels: int
    out_channels: int
    kernel_size: Ints
    stride: Ints
    padding: Ints | str
    dilation: Ints
    groups: int
    padding_mode: str
    channels_last: bool

    def _configure(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        dilation: Size,
        groups: int,
        bias: bool,
        device: Placement,
        dtype: DTypeLike | None,
        channels_last: bool,
    ) -> None:
        is_lazy = isinstance(self, Unsized)
        self.in_channels = 0 if is_lazy else require_positive("in_channels", in_channels)
        self.out_channels = require_positive("out_channels", out_channels)
        self.kernel_size = as_sizes("kernel_size", kernel_size, self._dims)
        self.stride = as_sizes("stride", stride, self._dims)
        self.dilation = as_sizes("dilation", dilation, self._dims)
        self.groups = require_positive("groups", groups)
        self.channels_last = bool(channels_last)
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if channels % groups:
                raise ConfigError(
                    f"{name} must be divisible by groups={groups}, but got {channels}."
                )
        whole, split = (in_channels, out_channels)[:: 1 if self.transposed else -1]
        shape = (whole or None, split // groups or None, *self.kernel_size)
        bound = 1 / math.sqrt(split // groups * math.prod(self.kernel_size) or 1)
        draw = init.uniform(-bound, bound)
        self.weight = lazy(shape, draw, dtype, device=device)
        self.bias = lazy((out_channels,), draw, dtype, device=device) if bias else None


class ConvBase(_ConvBase):
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Placement = None,
        dtype: DTypeLike | None = None,
        *,
        channels_last: bool = False,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, dilation, groups)
        self._configure(*sizes, bias, device, dtype, channels_last)
        pairs = conv_padding(padding, self.kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else tuple(pair[0] for pair in pairs)
        modes = ("zeros", "reflect", "replicate", "circular")
        self.padding_mode = require_choice("padding_mode", padding_mode, modes)

    def __call__(self, input: Array) -> Array:
        return conv(
            self._dims,
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            self.channels_last,
            self.padding_mode,
        )


class ConvTransposeBase(_ConvBase):
    transposed: ClassVar[bool] = True

    padding: Ints
    output_padding: Ints

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        device: Placement = None,
        dtype: DTypeLike | None = None,
        *,
        channels_last: bool = False,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, dilation, groups)
        self._configure(*sizes, bias, device, dtype, channels_last)
        self.padding = as_sizes("padding", padding, self._dims, 0)
        self.output_padding = as_sizes("output_padding", output_padding, self._dims, 0)
        require_output_padding(self.output_padding, self.stride, self.dilation)
        self.padding_mode = require_choice("padding_mode", padding_mode, ("zeros",))

    def __call__(self, input: Array, output_size: Sequence[int] | None = None) -> Array:
        """`output_size`, the spatial sizes or a whole shape, replaces `output_padding`."""
        return conv_transpose(
            self._dims,
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.output_padding,
            self.groups,
            self.dilation,
            self.channels_last,
            output_size,
        )


class Conv1d(ConvBase):
    """A convolution over sequences.

    Shapes: `([N,] in_channels, L) -> ([N,] out_channels, L')`.
    """

    _dims = 1


class Conv2d(ConvBase):
    """A convolution over images.

    Shapes: `([N,] in_channels, H, W) -> ([N,] out_channels, H', W')`.

    >>> import jax
    >>> layer = Conv2d(3, 8, 3, stride=2, padding=1).init(jax.random.key(0))
    >>> layer(jax.numpy.ones((5, 3, 16, 16))).shape
    (5, 8, 8, 8)
    """

    _dims = 2


class Conv3d(ConvBase):
    """A convolution over volumes.

    Shapes: `([N,] in_channels, D, H, W) -> ([N,] out_channels, D', H', W')`.
    """

    _dims = 3


class ConvTranspose1d(ConvTransposeBase):
    """A transposed convolution over sequences.

    Shapes: `([N,] in_channels, L) -> ([N,] out_channels, L')`.
    """

    _dims = 1


class ConvTranspose2d(ConvTransposeBase):
    """A transposed convolution over images.

    Shapes: `([N,] in_channels, H, W) -> ([N,] out_channels, H', W')`.

    >>> import jax
    >>> layer = ConvTranspose2d(3, 8, 4, stride=2, padding=1).init(jax.random.key(0))
    >>> layer(jax.numpy.ones((5, 3, 16, 16))).shape
    (5, 8, 32, 32)
    """

    _dims = 2


class ConvTranspose3d(ConvTransposeBase):
    """A transposed convolution over volumes.

    Shapes: `([N,] in_channels, D, H, W) -> ([N,] out_channels, D', H', W')`.
    """

    _dims = 3
