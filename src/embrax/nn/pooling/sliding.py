"""Pools whose window slides by a fixed stride."""

from typing import ClassVar, Literal, overload

from jax import Array

from embrax.core.module.base import Module, WritesInit
from embrax.nn.functional import windowed_reductions as pools
from embrax.nn.functional.spatial import Size, as_given
from embrax.nn.functional.windowed_reductions import Maxima
from embrax.nn.results import Generic, Indices


class _Sliding(Module, metaclass=WritesInit):
    _dims: ClassVar[int]

    kernel_size: Size
    stride: Size
    ceil_mode: bool
    channels_last: bool

    def _configure(
        self, kernel_size: Size, stride: Size | None, ceil_mode: bool, channels_last: bool
    ) -> None:
        self.kernel_size = as_given(kernel_size)
        self.stride = self.kernel_size if stride is None else as_given(stride)
        self.ceil_mode = bool(ceil_mode)
        self.channels_last = bool(channels_last)


class _MaxPool(_Sliding, Generic[Indices]):
    padding: Size
    dilation: Size
    return_indices: bool

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: Indices | Literal[False] = False,
        ceil_mode: bool = False,
        *,
        channels_last: bool = False,
    ) -> None:
        pools.pool_settings(self._dims, kernel_size, stride, padding, dilation)
        self._configure(kernel_size, stride, ceil_mode, channels_last)
        self.padding = as_given(padding)
        self.dilation = as_given(dilation)
        self.return_indices = bool(return_indices)

    @overload
    def __call__(self: "_MaxPool[bool]", input: Array) -> Array: ...
    @overload
    def __call__(self: "_MaxPool[Literal[True]]", input: Array) -> tuple[Array, Array]: ...
    def __call__(self, input: Array) -> Maxima:
        window = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        return pools.max_pool(self._dims, input, *window, self.return_indices, self.channels_last)


class _AvgPool(_Sliding):
    padding: Size
    count_include_pad: bool
    divisor_override: int | None

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        channels_last: bool = False,
    ) -> None:
        pools.pool_settings(self._dims, kernel_size, stride, padding)
        self._configure(kernel_size, stride, ceil_mode, channels_last)
        self.padding = as_given(padding)
        self.count_include_pad = bool(count_include_pad)
        self.divisor_override = pools.require_divisor(divisor_override)

    def __call__(self, input: Array) -> Array:
        window = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        divisor = (self.count_include_pad, self.divisor_override)
        return pools.avg_pool(self._dims, input, *window, *divisor, self.channels_last)


class _LPPool(_Sliding):
    norm_type: float

    def __init__(
        self,
        norm_type: float,
        kernel_size: Size,
        stride: Size | None = None,
        ceil_mode: bool = False,
        *,
        channels_last: bool = False,
    ) -> None:
        pools.pool_settings(self._dims, kernel_size, stride)
        self._configure(kernel_size, stride, ceil_mode, channels_last)
        self.norm_type = pools.require_norm_type(norm_type)

    def __call__(self, input: Array) -> Array:
        window = (self.kernel_size, self.stride, self.ceil_mode)
        return pools.lp_pool(self._dims, input, self.norm_type, *window, self.channels_last)


class MaxPool1d(_MaxPool[Indices]):
    """Each window's maximum. `([N,] C, L) -> ([N,] C, L')`.

    >>> import jax.numpy as jnp
    >>> MaxPool1d(2, return_indices=True)(jnp.array([[1.0, 5.0, 3.0, 3.0]]))
    (Array([[5., 3.]], dtype=float32), Array([[1, 2]], dtype=int32))
    """

    _dims = 1


class MaxPool2d(_MaxPool[Indices]):
    """Each window's maximum. `([N,] C, H, W) -> ([N,] C, H', W')`."""

    _dims = 2


class MaxPool3d(_MaxPool[Indices]):
    """Each window's maximum. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""

    _dims = 3


class AvgPool1d(_AvgPool):
    """Each window's mean. `([N,] C, L) -> ([N,] C, L')`."""

    _dims = 1

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        *,
        channels_last: bool = False,
    ) -> None:
        settings = (kernel_size, stride, padding, ceil_mode, count_include_pad)
        super().__init__(*settings, channels_last=channels_last)


class AvgPool2d(_AvgPool):
    """Each window's mean. `([N,] C, H, W) -> ([N,] C, H', W')`."""

    _dims = 2


class AvgPool3d(_AvgPool):
    """Each window's mean. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""

    _dims = 3


class LPPool1d(_LPPool):
    """Each window's `sum(x ** p) ** (1 / p)`. `([N,] C, L) -> ([N,] C, L')`."""

    _dims = 1


class LPPool2d(_LPPool):
    """Each window's `sum(x ** p) ** (1 / p)`. `([N,] C, H, W) -> ([N,] C, H', W')`."""

    _dims = 2


class LPPool3d(_LPPool):
    """Each window's `sum(x ** p) ** (1 / p)`. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""

    _dims = 3
