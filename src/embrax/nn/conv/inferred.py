"""Convolutions that take `in_channels` from an example input or a record."""

from collections.abc import Mapping
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, as_array
from embrax.core.module.infer import Unsized
from embrax.kernels.window import Ints
from embrax.nn.conv.layers import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvBase,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    ConvTransposeBase,
)
from embrax.nn.functional.spatial import Size, spatial_axes


class _Lazy(Unsized):
    """Finds a convolution's `in_channels`."""

    def _size_from_input(self: Any, input: Array, *args: Any, **kwargs: Any) -> int:
        input = as_array(input)
        axes = spatial_axes(input, self._dims, self.channels_last)
        return input.shape[-1 if self.channels_last else axes[0] - 1]

    def _size_from_shapes(self: Any, shapes: Mapping[str, Ints]) -> int | None:
        shape = shapes.get("weight", ())
        if len(shape) < 2:
            return None
        return shape[0] if self.transposed else shape[1] * int(self.groups)

    def _sized(self: Any, size: int) -> Any:
        names = ["kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"]
        names += ["output_padding"] * self.transposed + ["channels_last"]
        plain: Any = next(cls for cls in type(self).__mro__ if not issubclass(cls, Unsized))
        settings = {name: getattr(self, name) for name in names}
        return plain(size, self.out_channels, bias=self.bias is not None, **settings)


class _LazyConv(_Lazy, ConvBase):
    def __init__(
        self,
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
        settings = (kernel_size, stride, padding, dilation, groups, bias, padding_mode)
        super().__init__(0, out_channels, *settings, device, dtype, channels_last=channels_last)


class _LazyConvTranspose(_Lazy, ConvTransposeBase):
    def __init__(
        self,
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
        settings = (kernel_size, stride, padding, output_padding, groups, bias, dilation)
        super().__init__(
            0, out_channels, *settings, padding_mode, device, dtype, channels_last=channels_last
        )


class LazyConv1d(_LazyConv, Conv1d):
    """Becomes a `Conv1d` once `init` or `load` has found its `in_channels`."""


class LazyConv2d(_LazyConv, Conv2d):
    """Becomes a `Conv2d` once `init` or `load` has found its `in_channels`.

    >>> import jax
    >>> LazyConv2d(8, 3).init(jax.random.key(0), jax.numpy.ones((1, 5, 9, 9))).weight.shape
    (8, 5, 3, 3)
    """


class LazyConv3d(_LazyConv, Conv3d):
    """Becomes a `Conv3d` once `init` or `load` has found its `in_channels`."""


class LazyConvTranspose1d(_LazyConvTranspose, ConvTranspose1d):
    """Becomes a `ConvTranspose1d` once `init` or `load` has found its `in_channels`."""


class LazyConvTranspose2d(_LazyConvTranspose, ConvTranspose2d):
    """Becomes a `ConvTranspose2d` once `init` or `load` has found its `in_channels`."""


class LazyConvTranspose3d(_LazyConvTranspose, ConvTranspose3d):
    """Becomes a `ConvTranspose3d` once `init` or `load` has found its `in_channels`."""
