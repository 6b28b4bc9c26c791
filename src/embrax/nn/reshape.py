"""Layers that rearrange values and change none."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from jax import Array

from embrax.core.arrays import as_array
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.module import Module
from embrax.nn.functional.spatial import Ints, is_whole

__all__ = ["Flatten", "Identity", "Unflatten"]

T = TypeVar("T")


def _as_dim(name: str, value: Any) -> int:
    if not is_whole(value):
        raise ConfigError(f"{name} must be the number of an axis, but got {value!r}.")
    return int(value)


def _axis(name: str, dim: int, shape: Ints) -> int:
    if not -len(shape) <= dim < len(shape):
        raise ShapeError(f"{name}={dim} is not an axis of the input, whose shape is {shape}.")
    return dim % len(shape)


class Identity(Module):
    """Returns its input. The constructor takes any arguments, so it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, input: T) -> T:
        return input


class Flatten(Module):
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


class Unflatten(Module):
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
