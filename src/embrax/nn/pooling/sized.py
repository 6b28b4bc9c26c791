"""Pools that space their windows to reach a given output size."""

from typing import ClassVar, Literal, overload

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, as_array, as_placement, available_dtype
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.blame import blame
from embrax.core.forward.scope import next_key
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import buffer
from embrax.core.node import open_binding
from embrax.core.tracing import is_traced
from embrax.kernels.window import Ints
from embrax.nn.functional import windowed_reductions as pools
from embrax.nn.functional.spatial import Size, as_floating, as_sizes
from embrax.nn.functional.windowed_reductions import Maxima, OutputSize, Ratio
from embrax.nn.results import Generic, Indices


class _Adaptive(Module, metaclass=WritesInit):
    _dims: ClassVar[int]

    output_size: OutputSize
    channels_last: bool

    def __init__(self, output_size: OutputSize, *, channels_last: bool = False) -> None:
        sizes = pools.as_output_size(output_size, self._dims)
        self.output_size = sizes if np.iterable(output_size) else sizes[0]
        self.channels_last = bool(channels_last)


class _AdaptiveAvgPool(_Adaptive):
    def __call__(self, input: Array) -> Array:
        return pools.adaptive_avg_pool(self._dims, input, self.output_size, self.channels_last)


class _AdaptiveMaxPool(_Adaptive, Generic[Indices]):
    return_indices: bool

    def __init__(
        self,
        output_size: OutputSize,
        return_indices: Indices | Literal[False] = False,
        *,
        channels_last: bool = False,
    ) -> None:
        super().__init__(output_size, channels_last=channels_last)
        self.return_indices = bool(return_indices)

    @overload
    def __call__(self: "_AdaptiveMaxPool[bool]", input: Array) -> Array: ...
    @overload
    def __call__(self: "_AdaptiveMaxPool[Literal[True]]", input: Array) -> tuple[Array, Array]: ...
    def __call__(self, input: Array) -> Maxima:
        return pools.adaptive_max_pool(
            self._dims, input, self.output_size, self.return_indices, self.channels_last
        )


class _FractionalMaxPool(Module, Generic[Indices], metaclass=WritesInit):
    _dims: ClassVar[int]

    _random_samples: Array | None = buffer()
    kernel_size: Ints
    output_size: Ints | None
    output_ratio: tuple[float, ...] | None
    return_indices: bool
    channels_last: bool

    def __init__(
        self,
        kernel_size: Size,
        output_size: Size | None = None,
        output_ratio: Ratio | None = None,
        return_indices: Indices | Literal[False] = False,
        _random_samples: Array | None = None,
        *,
        channels_last: bool = False,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.kernel_size = as_sizes("kernel_size", kernel_size, self._dims)
        self.output_size, self.output_ratio = pools.fractional_target(
            self._dims, output_size, output_ratio
        )
        self.return_indices = bool(return_indices)
        self.channels_last = bool(channels_last)
        self._random_samples = samples = _random_samples
        if samples is not None:
            samples = as_floating(as_array(samples, "_random_samples"))
            if samples.shape[2:] != (self._dims,):
                raise ShapeError(
                    f"_random_samples must have shape (N, C, {self._dims}), "
                    f"but got {samples.shape}."
                )
            if not is_traced(samples) and not np.all(abs(np.asarray(samples) - 0.5) <= 0.5):
                raise ConfigError(f"_random_samples must lie in [0, 1], but got {samples}.")
            samples = samples if dtype is None else samples.astype(available_dtype(dtype))
            self._random_samples = jax.device_put(samples, as_placement(device))

    @overload
    def __call__(self: "_FractionalMaxPool[bool]", input: Array) -> Array: ...
    @overload
    def __call__(
        self: "_FractionalMaxPool[Literal[True]]", input: Array
    ) -> tuple[Array, Array]: ...
    def __call__(self, input: Array) -> Maxima:
        samples = self._random_samples
        if samples is None and open_binding(self) is None:
            raise blame(
                self,
                ConfigError,
                "draws its windows at random, in eval mode too. Call it with "
                "ex.apply(model, x, rng=key), or give it _random_samples.",
            )
        key = next_key(self) if samples is None else None
        settings = (self.kernel_size, self.output_size, self.output_ratio, self.return_indices)
        return pools.fractional_max_pool(
            self._dims, input, *settings, samples, key, self.channels_last
        )


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """The means of `output_size` windows. `([N,] C, L) -> ([N,] C, L')`.

    >>> import jax.numpy as jnp
    >>> AdaptiveAvgPool1d(2)(jnp.array([[1.0, 3.0, 7.0]]))
    Array([[2., 5.]], dtype=float32)
    """

    _dims = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """The means of `output_size` windows. `([N,] C, H, W) -> ([N,] C, H', W')`."""

    _dims = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """The means of `output_size` windows. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""

    _dims = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool[Indices]):
    """The maxima of `output_size` windows. `([N,] C, L) -> ([N,] C, L')`."""

    _dims = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool[Indices]):
    """The maxima of `output_size` windows. `([N,] C, H, W) -> ([N,] C, H', W')`."""

    _dims = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool[Indices]):
    """The maxima of `output_size` windows. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""

    _dims = 3


class FractionalMaxPool2d(_FractionalMaxPool[Indices]):
    """The maxima of randomly spaced windows. `([N,] C, H, W) -> ([N,] C, H', W')`."""

    _dims = 2


class FractionalMaxPool3d(_FractionalMaxPool[Indices]):
    """The maxima of randomly spaced windows. `([N,] C, D, H, W) -> ([N,] C, D', H', W')`."""

    _dims = 3
