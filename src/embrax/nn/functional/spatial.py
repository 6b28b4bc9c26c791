"""What convolutions and pools share: per-axis settings and layouts."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.errors import ConfigError, ShapeError
from embrax.core.symbolic import is_symbolic
from embrax.kernels.window import Ints

Size: TypeAlias = int | Sequence[int]
"""One number for every spatial axis, or one for each."""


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
    known = [item for item in items if not is_symbolic(item)]  # As of another input's shape.
    if len(items) != dims or not all(is_whole(item) and item >= minimum for item in known):
        raise ConfigError(
            f"{name} must be a whole number of at least {minimum}, or a sequence of {dims} such, "
            f"but got {value!r}."
        )
    return tuple(item if is_symbolic(item) else int(item) for item in items)


def as_given(size: Size) -> Size:
    """A checked setting in plain ints. As in PyTorch, a lone number stays one."""
    sizes = tuple(map(int, per_axis(size, 1)))
    return sizes if np.iterable(size) else sizes[0]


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


def as_floating(input: Array) -> Array:
    """Refuses whole numbers, whose means would have to be rounded or change dtype."""
    if not jnp.issubdtype(input.dtype, jnp.inexact):
        raise ShapeError(
            f"The input must be floating, but got {input.dtype}. Convert it with .astype(float)."
        )
    return input
