"""Layers that change the shape or the resolution, and have no weights."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from jax import Array

from embrax.core.arrays import as_array
from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.module.base import Module, WritesInit
from embrax.kernels.window import Ints
from embrax.nn.functional import resample
from embrax.nn.functional.spatial import Size, as_sizes, is_whole, per_axis
from embrax.nn.patches import Fold, Unfold

__all__ = [
    "ChannelShuffle",
    "Flatten",
    "Fold",
    "Identity",
    "PixelShuffle",
    "PixelUnshuffle",
    "Unflatten",
    "Unfold",
    "Upsample",
    "UpsamplingBilinear2d",
    "UpsamplingNearest2d",
]

T = TypeVar("T")


def _as_dim(name: str, value: Any) -> int:
    if not is_whole(value):
        raise ConfigError(f"{name} must be the number of an axis, but got {value!r}.")
    return int(value)


def _axis(name: str, dim: int, shape: Ints) -> int:
    if not -len(shape) <= dim < len(shape):
        raise ShapeError(f"{name}={dim} is not an axis of the input, whose shape is {shape}.")
    return dim % len(shape)


class Identity(Module, metaclass=WritesInit):
    """Returns its input. The constructor takes any arguments, so it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, input: T) -> T:
        return input


class Flatten(Module, metaclass=WritesInit):
    """Joins the axes from `start_dim` to `end_dim`, both included, into one.

    >>> import jax.numpy as jnp
    >>> Flatten()(jnp.ones((2, 3, 4))).shape
    (2, 12)
    """

    start_dim: int
    end_dim: int

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = _as_dim("start_dim", start_dim)
        self.end_dim = _as_dim("end_dim", end_dim)

    def __call__(self, input: Array) -> Array:
        input = as_array(input)
        shape = input.shape or (1,)
        start = _axis("start_dim", self.start_dim, shape)
        end = _axis("end_dim", self.end_dim, shape) + 1
        if start >= end:
            raise ShapeError(
                f"start_dim={self.start_dim} must not come after end_dim={self.end_dim}, "
                f"but does for shape {shape}."
            )
        return input.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])


class Unflatten(Module, metaclass=WritesInit):
    """Splits the axis `dim` into axes of `unflattened_size`, one of which may be -1.

    >>> import jax.numpy as jnp
    >>> Unflatten(1, (3, -1))(jnp.ones((2, 12))).shape
    (2, 3, 4)
    """

    dim: int
    unflattened_size: Ints

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = _as_dim("dim", dim)
        sizes = tuple(unflattened_size) if isinstance(unflattened_size, Sequence) else ()
        if not sizes or not all(is_whole(n) and n >= -1 for n in sizes) or sizes.count(-1) > 1:
            raise ConfigError(
                "unflattened_size must be a sequence of sizes with at most one -1, "
                f"but got {unflattened_size!r}."
            )
        self.unflattened_size = tuple(map(int, sizes))

    def __call__(self, input: Array) -> Array:
        input = as_array(input)
        axis = _axis("dim", self.dim, input.shape)
        size = input.shape[axis]
        known = math.prod(n for n in self.unflattened_size if n != -1)
        sizes = [size // known if n == -1 and known else n for n in self.unflattened_size]
        if math.prod(sizes) != size or -1 in sizes:
            raise ShapeError(
                f"Cannot split axis {self.dim} of shape {input.shape}, of size {size}, "
                f"into {self.unflattened_size}."
            )
        return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


class PixelShuffle(Module, metaclass=WritesInit):
    """Moves channels into space. Shapes: `(..., C * r * r, H, W) -> (..., C, H * r, W * r)`."""

    upscale_factor: int

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = require_positive("upscale_factor", upscale_factor)

    def __call__(self, input: Array) -> Array:
        return resample.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Module, metaclass=WritesInit):
    """Moves space into channels. Shapes: `(..., C, H * r, W * r) -> (..., C * r * r, H, W)`."""

    downscale_factor: int

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = require_positive("downscale_factor", downscale_factor)

    def __call__(self, input: Array) -> Array:
        return resample.pixel_unshuffle(input, self.downscale_factor)


class ChannelShuffle(Module, metaclass=WritesInit):
    """Interleaves `groups` equal runs of channels. Shapes: `(N, C, L, ...)`, kept."""

    groups: int
    channels_last: bool

    def __init__(self, groups: int, *, channels_last: bool = False) -> None:
        self.groups = require_positive("groups", groups)
        self.channels_last = bool(channels_last)

    def __call__(self, input: Array) -> Array:
        return resample.channel_shuffle(input, self.groups, channels_last=self.channels_last)


class Upsample(Module, metaclass=WritesInit):
    """Resizes the 1 to 3 spatial axes of `(N, C, ...)` with `functional.interpolate`.

    >>> import jax.numpy as jnp
    >>> Upsample(scale_factor=2, mode="bilinear")(jnp.ones((1, 3, 4, 5))).shape
    (1, 3, 8, 10)
    """

    size: Size | None
    scale_factor: resample.Factor | None
    mode: str
    align_corners: bool | None
    recompute_scale_factor: bool | None
    channels_last: bool

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: resample.Factor | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        *,
        channels_last: bool = False,
    ) -> None:
        settings = (size, scale_factor, mode, align_corners, recompute_scale_factor)
        resample.require_settings(*settings, antialias=False)
        self.size = self.scale_factor = None
        if size is None:
            factors = resample.as_factors(scale_factor, len(per_axis(scale_factor, 1)))
            self.scale_factor = factors if np.iterable(scale_factor) else factors[0]
        else:
            sizes = as_sizes("size", size, len(per_axis(size, 1)))
            self.size = sizes if np.iterable(size) else sizes[0]
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor
        self.channels_last = bool(channels_last)

    def __call__(self, input: Array) -> Array:
        return resample.interpolate(
            input,
            self.size,
            self.scale_factor,
            self.mode,
            self.align_corners,
            self.recompute_scale_factor,
            channels_last=self.channels_last,
        )


class UpsamplingNearest2d(Upsample):
    """`Upsample(mode="nearest")`. Shapes: `(N, C, H, W) -> (N, C, H', W')`."""

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: resample.Factor | None = None,
        *,
        channels_last: bool = False,
    ) -> None:
        super().__init__(size, scale_factor, "nearest", channels_last=channels_last)


class UpsamplingBilinear2d(Upsample):
    """`Upsample(mode="bilinear", align_corners=True)`. Shapes: `(N, C, H, W) -> (N, C, H', W')`."""

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: resample.Factor | None = None,
        *,
        channels_last: bool = False,
    ) -> None:
        super().__init__(size, scale_factor, "bilinear", True, channels_last=channels_last)
