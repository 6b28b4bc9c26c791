"""Norms. Those with running statistics are in `running_norm`."""

from collections.abc import Sequence

from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, as_array
from embrax.core.checks import require_at_least, require_features, require_positive
from embrax.core.errors import ConfigError
from embrax.core.lazy import lazy
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import param
from embrax.nn import init
from embrax.nn.functional import normalization
from embrax.nn.functional.moments import channel_axis
from embrax.nn.functional.operands import require_number
from embrax.nn.running_norm import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LazyBatchNorm1d,
    LazyBatchNorm2d,
    LazyBatchNorm3d,
    LazyInstanceNorm1d,
    LazyInstanceNorm2d,
    LazyInstanceNorm3d,
    SyncBatchNorm,
)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LazyBatchNorm1d",
    "LazyBatchNorm2d",
    "LazyBatchNorm3d",
    "LazyInstanceNorm1d",
    "LazyInstanceNorm2d",
    "LazyInstanceNorm3d",
    "LocalResponseNorm",
    "RMSNorm",
    "SyncBatchNorm",
]


class LayerNorm(Module, metaclass=WritesInit):
    """Gives the last axes mean 0 and variance 1, then scales and shifts each element.

    Shapes: `(..., *normalized_shape)`, kept.

    >>> import jax
    >>> LayerNorm(2, eps=0.0).init(jax.random.key(0))(jax.numpy.array([1.0, 3.0]))
    Array([-1.,  1.], dtype=float32)
    """

    weight: Array | None = param()
    bias: Array | None = param()
    normalized_shape: tuple[int, ...]
    eps: float
    elementwise_affine: bool

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = normalization.as_normalized_shape(normalized_shape)
        self.eps = require_number("eps", eps, 0)
        self.elementwise_affine = affine = bool(elementwise_affine)
        self.weight = lazy(shape, init.ones(), dtype, device=device) if affine else None
        self.bias = lazy(shape, init.zeros(), dtype, device=device) if affine and bias else None

    def __call__(self, input: Array) -> Array:
        shape = self.normalized_shape
        return normalization.layer_norm(input, shape, self.weight, self.bias, self.eps)


class RMSNorm(Module, metaclass=WritesInit):
    """Divides the last axes by their root mean square, then scales each element.

    Shapes: `(..., *normalized_shape)`, kept.
    """

    weight: Array | None = param()
    normalized_shape: tuple[int, ...]
    eps: float | None
    elementwise_affine: bool

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = normalization.as_normalized_shape(normalized_shape)
        self.eps = None if eps is None else require_number("eps", eps, 0)
        self.elementwise_affine = bool(elementwise_affine)
        self.weight = lazy(shape, init.ones(), dtype, device=device) if elementwise_affine else None

    def __call__(self, x: Array) -> Array:
        return normalization.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module, metaclass=WritesInit):
    """Normalises groups of channels in each sample, then scales and shifts each channel.

    Shapes: `(N, C, ...)`, or `(N, ..., C)` with `channels_last`, kept.
    """

    weight: Array | None = param()
    bias: Array | None = param()
    num_groups: int
    num_channels: int
    eps: float
    affine: bool
    channels_last: bool

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
        channels_last: bool = False,
    ) -> None:
        self.num_groups = require_positive("num_groups", num_groups)
        self.num_channels = size = require_at_least("num_channels", num_channels, 0)
        if num_channels % num_groups:
            raise ConfigError(
                f"num_groups must divide num_channels, but got {num_groups} and {num_channels}."
            )
        self.eps = require_number("eps", eps, 0)
        self.affine, self.channels_last = bool(affine), bool(channels_last)
        self.weight = lazy(size, init.ones(), dtype, device=device) if affine else None
        self.bias = lazy(size, init.zeros(), dtype, device=device) if affine and bias else None

    def __call__(self, input: Array) -> Array:
        input, last = as_array(input), self.channels_last
        require_features(self, input, self.num_channels, channel_axis(input, last, 2))
        return normalization.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, channels_last=last
        )


class LocalResponseNorm(Module, metaclass=WritesInit):
    """Divides by `(k + alpha * m) ** beta`, with `m` the mean square of `size` nearby channels.

    Shapes: `(N, C, L, ...)`, or `(N, L, ..., C)` with `channels_last`, kept.
    """

    size: int
    alpha: float
    beta: float
    k: float
    channels_last: bool

    def __init__(
        self,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        channels_last: bool = False,
    ) -> None:
        self.size = require_positive("size", size)
        self.alpha = require_number("alpha", alpha)
        self.beta = require_number("beta", beta)
        self.k = require_number("k", k)
        self.channels_last = bool(channels_last)

    def __call__(self, input: Array) -> Array:
        return normalization.local_response_norm(
            input, self.size, self.alpha, self.beta, self.k, channels_last=self.channels_last
        )
