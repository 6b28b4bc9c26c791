"""Sizes that `jax.export` leaves open. They add and multiply, but most comparisons raise."""

import fractions
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.errors import ShapeError

_LARGEST_AXIS = 2**16


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def surely_exceeds(size: Any, limit: Any) -> bool:
    """`size > limit`, and false where that depends on a size that is not known yet."""
    try:
        return bool(size > limit)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def numpy_for(*sizes: Any) -> Any:
    """NumPy, or `jax.numpy` where a table that is made from these sizes must wait for them."""
    return jnp if is_symbolic(*sizes) else np


def nonempty(array: jax.Array, axes: Iterable[int]) -> jax.Array:
    """`array`, with NaN in place of nothing on those of `axes` that may turn out empty.

    JAX indexes or joins axes only if it can prove them not to be, which it cannot after a pool.
    """
    margins = [(0, 0, 0)] * array.ndim
    for axis in axes:
        if is_symbolic(size := array.shape[axis]):
            margins[axis] = 0, jax.core.max_dim(size, 1) - size, 0
    if all(margin == (0, 0, 0) for margin in margins):
        return array
    fill = np.nan if jnp.issubdtype(array.dtype, jnp.inexact) else 0
    return jax.lax.pad(array, np.array(fill, array.dtype), margins)


def scaled(size: Any, factor: float) -> Any:
    """`int(size * factor)`. A symbolic size can only be multiplied and divided by whole numbers."""
    if not is_symbolic(size):
        return int(size * factor)
    ratio, sizes = fractions.Fraction(factor).limit_denominator(1000), np.arange(_LARGEST_AXIS)
    if (sizes * ratio.numerator // ratio.denominator != (sizes * factor).astype(int)).any():
        raise ShapeError(
            f"The size {size} is symbolic, and no formula gives int({size} * {factor}). Fix that "
            "size, or give the output's size, or a factor such as 1.5 or 0.25."
        )
    return size * ratio.numerator // ratio.denominator
