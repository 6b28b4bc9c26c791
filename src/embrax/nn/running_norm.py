"""BatchNorm and InstanceNorm: the norms that can keep running statistics."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, as_array, widen
from embrax.core.checks import require_features, require_positive, require_probability
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.blame import blame
from embrax.core.forward.replicas import across_replicas
from embrax.core.forward.scope import is_frozen, write_buffer
from embrax.core.lazy import lazy
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import buffer, param
from embrax.core.module.infer import Unsized, plain_class
from embrax.core.node import N
from embrax.nn import init
from embrax.nn.functional.moments import Statistics, by_input_statistics, by_running_statistics
from embrax.nn.functional.operands import require_number


class _RunningNorm(Module, metaclass=WritesInit):
    _ranks: ClassVar[tuple[int, ...]]
    _per_instance: ClassVar[bool]

    weight: Array | None = param()
    bias: Array | None = param()
    running_mean: Array | None = buffer()
    running_var: Array | None = buffer()
    num_batches_tracked: Array | None = buffer(saved_as=jnp.int64)
    num_features: int
    eps: float
    momentum: float | None
    affine: bool
    track_running_stats: bool
    channels_last: bool

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
        channels_last: bool = False,
    ) -> None:
        self.num_features = size = require_positive("num_features", num_features)
        self.eps = require_number("eps", eps, 0)
        self.momentum = None if momentum is None else require_probability("momentum", momentum)
        self.affine, self.channels_last = bool(affine), bool(channels_last)
        self.track_running_stats = tracks = bool(track_running_stats)
        self.weight = lazy(size, init.ones(), dtype, device=device) if affine else None
        self.bias = lazy(size, init.zeros(), dtype, device=device) if affine and bias else None
        self.running_mean = lazy(size, init.zeros(), dtype, device=device) if tracks else None
        self.running_var = lazy(size, init.ones(), dtype, device=device) if tracks else None
        self.num_batches_tracked = lazy((), init.zeros(), device=device) if tracks else None

    def __call__(self, input: Array) -> Array:
        input = as_array(input)
        require_features(self, input, self.num_features, self._channel_axis(input))
        if self._is_unbatched(input):
            return self._normalize(input[None])[0]
        return self._normalize(input)

    def _is_unbatched(self, input: Array) -> bool:
        return self._per_instance and input.ndim == self._ranks[0]

    def _channel_axis(self, input: Array) -> int:
        if (self._ranks and input.ndim not in self._ranks) or input.ndim < 2:
            ranks = " or ".join(map(str, self._ranks)) or "at least 2"
            raise blame(
                self, ShapeError, f"takes an input with {ranks} axes, but got shape {input.shape}."
            )
        return -1 if self.channels_last else 0 if self._is_unbatched(input) else 1

    def _normalize(self, input: Array) -> Array:
        settings = self.weight, self.bias, self.eps, self.channels_last
        mean, variance = self.running_mean, self.running_var
        if mean is None or variance is None:
            return by_input_statistics(input, *settings, per_instance=self._per_instance)[0]
        running = Statistics(mean, variance)
        if not self.training or (
            is_frozen(self, "running_mean") and is_frozen(self, "running_var")
        ):
            if self._per_instance and not self.track_running_stats:
                return by_input_statistics(input, *settings, per_instance=True)[0]
            return by_running_statistics(input, running, *settings)
        output, seen = by_input_statistics(input, *settings, per_instance=self._per_instance)
        if self.track_running_stats:
            rate = self._count_batch(seen.mean.dtype)
            if input.size:
                self._track(running, seen, rate)
        return output

    def _count_batch(self, dtype: DTypeLike) -> Array | float:
        """Counts one batch, and gives the share that it gets of the running statistics."""
        raise NotImplementedError

    def _track(self, running: Statistics, seen: Statistics, rate: Array | float) -> None:
        for name, old, new in zip(("running_mean", "running_var"), running, seen, strict=True):
            write_buffer(self, name, (1 - rate) * widen(as_array(old)) + rate * new, synced=True)


class _BatchNorm(_RunningNorm):
    _per_instance = False

    def _count_batch(self, dtype: DTypeLike) -> Array | float:
        count = self.num_batches_tracked
        if count is not None:
            write_buffer(self, "num_batches_tracked", count + 1, synced=True)
        if self.momentum is not None:
            return self.momentum
        if count is None or is_frozen(self, "num_batches_tracked"):
            raise ConfigError(
                "momentum=None averages over num_batches_tracked, which is frozen or None. "
                "Unfreeze it, or give a momentum."
            )
        return 1 / (count.astype(dtype) + 1)


class BatchNorm1d(_BatchNorm):
    """Normalises each channel over the batch, then scales and shifts it.

    Training uses the statistics of the whole batch, on all replicas, and moves the running ones
    towards them by `momentum` (`None` keeps their plain average). Evaluation uses the running
    statistics, and so does a layer whose running statistics are frozen.

    Shapes: `(N, C)` or `(N, C, L)`, kept. With `channels_last`, `C` comes last.

    >>> import jax, embrax as ex
    >>> norm = BatchNorm1d(1).init(jax.random.key(0))
    >>> output, norm = ex.apply(norm, jnp.array([[1.0], [3.0]]))
    >>> norm.running_mean
    Array([0.2], dtype=float32)
    """

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for images. Shapes: `(N, C, H, W)`, kept."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`BatchNorm1d` for volumes. Shapes: `(N, C, D, H, W)`, kept."""

    _ranks = (5,)


class SyncBatchNorm(_BatchNorm):
    """`BatchNorm1d` for any rank. Every BatchNorm already uses the statistics of all replicas.

    Shapes: `(N, C, ...)`, kept.
    """

    _ranks = ()

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: None = None,
        device: Placement = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
        channels_last: bool = False,
    ) -> None:
        _require_no_group(process_group)
        settings = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*settings, bias=bias, channels_last=channels_last)

    @classmethod
    def convert_sync_batchnorm(cls, module: N, process_group: None = None) -> N:
        """Returns `module` as it is, since its BatchNorms sync already."""
        _require_no_group(process_group)
        return module


def _require_no_group(process_group: object) -> None:
    if process_group is not None:
        raise ConfigError(
            f"process_group must be None, but got {process_group!r}. Statistics are shared over "
            "the axis ex.REPLICA_AXIS, so give that name to the devices that should share them."
        )


class _InstanceNorm(_RunningNorm):
    _per_instance = True

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Placement = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
        channels_last: bool = False,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*settings, bias=bias, channels_last=channels_last)

    def _count_batch(self, dtype: DTypeLike) -> float:
        # PyTorch's InstanceNorm saves a counter but never advances it, and reads None as 0.
        return self.momentum or 0.0

    def _track(self, running: Statistics, seen: Statistics, rate: Array | float) -> None:
        super()._track(running, Statistics(*across_replicas(jnp.stack(seen).mean(1))), rate)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample.

    With `track_running_stats`, training keeps the samples' average statistics, and evaluation
    normalises with those.

    Shapes: `(N, C, L)` or `(C, L)`, kept. With `channels_last`, `C` comes last.
    """

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """`InstanceNorm1d` for images. Shapes: `(N, C, H, W)` or `(C, H, W)`, kept."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """`InstanceNorm1d` for volumes. Shapes: `(N, C, D, H, W)` or `(C, D, H, W)`, kept."""

    _ranks = (4, 5)


class _LazyNorm(Unsized, _RunningNorm):
    """Finds a norm's `num_features`."""

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
        channels_last: bool = False,
    ) -> None:
        settings = eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(1, *settings, bias=bias, channels_last=channels_last)
        self.num_features = 0
        for name in ("weight", "bias", "running_mean", "running_var"):
            if (held := getattr(self, name)) is not None:
                setattr(self, name, dataclasses.replace(held, drawn_shape=(None,)))

    def _size_from_input(self, input: Array) -> int:
        input = as_array(input)
        return input.shape[self._channel_axis(input)]

    def _size_from_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
        return next((shape[0] for shape in shapes.values() if len(shape) == 1), None)

    def _sized(self, size: int) -> Any:
        settings = size, self.eps, self.momentum, self.affine, self.track_running_stats
        has_bias = self.bias is not None
        return plain_class(self)(*settings, bias=has_bias, channels_last=self.channels_last)


class LazyBatchNorm1d(_LazyNorm, BatchNorm1d):
    """Becomes a `BatchNorm1d` once `init` or `load` has found its `num_features`."""


class LazyBatchNorm2d(_LazyNorm, BatchNorm2d):
    """Becomes a `BatchNorm2d` once `init` or `load` has found its `num_features`."""


class LazyBatchNorm3d(_LazyNorm, BatchNorm3d):
    """Becomes a `BatchNorm3d` once `init` or `load` has found its `num_features`."""


class LazyInstanceNorm1d(_LazyNorm, InstanceNorm1d):
    """Becomes an `InstanceNorm1d` once `init` or `load` has found its `num_features`."""


class LazyInstanceNorm2d(_LazyNorm, InstanceNorm2d):
    """Becomes an `InstanceNorm2d` once `init` or `load` has found its `num_features`."""


class LazyInstanceNorm3d(_LazyNorm, InstanceNorm3d):
    """Becomes an `InstanceNorm3d` once `init` or `load` has found its `num_features`."""
