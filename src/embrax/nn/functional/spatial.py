"""What convolutions and pools share: per-axis settings, layouts and sliding windows."""

import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.errors import ConfigError, ShapeError

Size: TypeAlias = int | Sequence[int]
"""One number for every spatial axis, or one for each."""

Ints: TypeAlias = tuple[int, ...]
Pairs: TypeAlias = tuple[tuple[int, int], ...]


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def per_axis(value: Any, dims: int) -> tuple[Any, ...]:
    """A sequence as a tuple. A lone value is repeated `dims` times."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    items = tuple(value) if isinstance(value, Sequence) else (value,)
    return items * dims if len(items) == 1 else items


def as_sizes(name: str, value: Any, dims: int, minimum: int = 1) -> Ints:
    """A setting as one whole number for each spatial axis."""
    items = per_axis(value, dims)
    if len(items) != dims or not all(is_whole(item) and item >= minimum for item in items):
        raise ConfigError(
            f"{name} must be a whole number of at least {minimum}, or a sequence of {dims} such, "
            f"but got {value!r}."
        )
    return tuple(map(int, items))


def spatial_axes(input: Array, dims: int, channels_last: bool = False) -> Ints:
    """The spatial axes of a batched or unbatched input, after checking its shape."""
    names = {1: "L", 2: "H, W", 3: "D, H, W"}[dims]
    if input.ndim not in (dims + 1, dims + 2):
        layout = f"{names}, C" if channels_last else f"C, {names}"
        raise ShapeError(
            f"The input must be {dims + 2}-D (N, {layout}) or {dims + 1}-D ({layout}), "
            f"but got shape {input.shape}."
        )
    end = input.ndim - bool(channels_last)
    if 0 in input.shape[end - dims : end]:
        raise ShapeError(f"The input's {names} must be at least 1, but got shape {input.shape}.")
    return tuple(range(end - dims, end))


def sizes_of(input: Array | np.ndarray, axes: Ints) -> Ints:
    return tuple(input.shape[axis] for axis in axes)


def spread(values: Sequence[Any], axes: Ints, ndim: int, rest: Any) -> tuple[Any, ...]:
    """One item for each of `ndim` axes: `values` on `axes`, and `rest` on the others."""
    given = dict(zip(axes, values, strict=True))
    return tuple(given.get(axis, rest) for axis in range(ndim))


def as_floating(input: Array) -> Array:
    """Refuses whole numbers, whose means would have to be rounded or change dtype."""
    if not jnp.issubdtype(input.dtype, jnp.inexact):
        raise ShapeError(
            f"The input must be floating, but got {input.dtype}. Convert it with .astype(float)."
        )
    return input


class Window(NamedTuple):
    """A window that slides along `axes`. Every field has one item for each of them."""

    axes: Ints
    kernel: Ints
    stride: Ints
    dilation: Ints
    padding: Pairs

    @property
    def spans(self) -> Ints:
        """How far the window reaches, gaps included."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.kernel)

    def counts(self, sizes: Ints) -> Ints:
        """The number of places that the window takes along axes of these sizes."""
        along = zip(sizes, self.padding, self.spans, self.stride, strict=True)
        return tuple((size + sum(pad) - span) // step + 1 for size, pad, span, step in along)

    def require_fit(self, input: Array | np.ndarray) -> None:
        sizes = sizes_of(input, self.axes)
        if min(self.counts(sizes)) < 1:
            padded = tuple(size + sum(pad) for size, pad in zip(sizes, self.padding, strict=True))
            raise ShapeError(
                f"The kernel spans {self.spans}, but the input of shape {input.shape} has only "
                f"{padded} with its padding. Use a larger input or padding, or a smaller kernel."
            )

    def taps(self) -> Iterator[Ints]:
        """The positions within the kernel, in row-major order."""
        return itertools.product(*map(range, self.kernel))

    def reduce(self, operand: Any, start: Any, combine: Any, ndim: int) -> Any:
        """`lax.reduce_window` with this window."""
        return lax.reduce_window(
            operand,
            start,
            combine,
            spread(self.kernel, self.axes, ndim, 1),
            spread(self.stride, self.axes, ndim, 1),
            spread(self.padding, self.axes, ndim, (0, 0)),
            window_dilation=spread(self.dilation, self.axes, ndim, 1),
        )


def lowest(dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """The value that no maximum is below."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(-np.inf, dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(np.iinfo(dtype).min, dtype)
    raise ShapeError(f"The input must be floating or integer, but got {dtype}.")
