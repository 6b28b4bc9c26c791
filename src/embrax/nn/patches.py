"""Layers that cut images into patches, and put patches and pooled maxima back."""

from collections.abc import Sequence
from typing import ClassVar

from jax import Array

from embrax.core.module.base import Module, WritesInit
from embrax.kernels.window import Ints
from embrax.nn.functional.patches import fold, max_unpool, unfold
from embrax.nn.functional.spatial import Size, as_given, as_sizes
from embrax.nn.functional.windowed_reductions import pool_settings


def _pair(name: str, size: Size, minimum: int = 1) -> Size:
    as_sizes(name, size, 2, minimum)
    return as_given(size)


class _Patches(Module, metaclass=WritesInit):
    kernel_size: Size
    dilation: Size
    padding: Size
    stride: Size

    def __init__(
        self, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
    ) -> None:
        self.kernel_size = _pair("kernel_size", kernel_size)
        self.dilation = _pair("dilation", dilation)
        self.padding = _pair("padding", padding, 0)
        self.stride = _pair("stride", stride)


class Unfold(_Patches):
    """Each window as a column. Shapes: `([N,] C, H, W) -> ([N,] C * kH * kW, windows)`.

    >>> import jax.numpy as jnp
    >>> Unfold(2)(jnp.ones((1, 3, 4, 4))).shape
    (1, 12, 9)
    """

    def __call__(self, input: Array) -> Array:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(_Patches):
    """Sums columns into an image. Shapes: `([N,] C * kH * kW, windows) -> ([N,] C, H, W)`."""

    output_size: Size

    def __init__(
        self,
        output_size: Size,
        kernel_size: Size,
        dilation: Size = 1,
        padding: Size = 0,
        stride: Size = 1,
    ) -> None:
        super().__init__(kernel_size, dilation, padding, stride)
        self.output_size = _pair("output_size", output_size)

    def __call__(self, input: Array) -> Array:
        window = self.kernel_size, self.dilation, self.padding, self.stride
        return fold(input, self.output_size, *window)


class _MaxUnpool(Module, metaclass=WritesInit):
    _dims: ClassVar[int]

    kernel_size: Ints
    stride: Ints
    padding: Ints

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        settings = pool_settings(self._dims, kernel_size, stride, padding)
        self.kernel_size, self.stride, self.padding, _ = settings

    def __call__(
        self, input: Array, indices: Array, output_size: Sequence[int] | None = None
    ) -> Array:
        window = self.kernel_size, self.stride, self.padding
        return max_unpool(self._dims, input, indices, *window, output_size)


class MaxUnpool1d(_MaxUnpool):
    """Puts the maxima of a `MaxPool1d` back at their `indices`, with zeros between.

    Shapes: `([N,] C, L'), ([N,] C, L') -> ([N,] C, L)`. Pass `output_size` where the pool dropped
    a remainder.
    """

    _dims = 1


class MaxUnpool2d(_MaxUnpool):
    """`MaxUnpool1d` for images. Shapes: `([N,] C, H', W') -> ([N,] C, H, W)`."""

    _dims = 2


class MaxUnpool3d(_MaxUnpool):
    """`MaxUnpool1d` for volumes. Shapes: `([N,] C, D', H', W') -> ([N,] C, D, H, W)`."""

    _dims = 3
