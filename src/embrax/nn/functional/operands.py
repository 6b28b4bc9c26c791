"""Checks of the operands and settings that activations, norms and dropout share."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array, is_floating
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.numerics.random import as_key


def as_real(value: Any, name: str = "input") -> Array:
    """`value` as an array that is not complex."""
    array = as_array(value, name)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ShapeError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array


def as_floating(value: Any, name: str = "input") -> Array:
    """`value` as a floating array. Integers and booleans become float32."""
    array = as_real(value, name)
    return array if is_floating(array) else array.astype(jnp.float32)


def require_number(name: str, value: Any, minimum: float = -math.inf) -> float:
    """`value` as a float, if it is a number no less than `minimum`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not float(value) >= minimum
    ):
        bound = "" if minimum == -math.inf else f" of at least {minimum}"
        raise ConfigError(f"{name} must be a number{bound}, but got {value!r}.")
    return float(value)


def require_dim(dim: Any, shape: tuple[int, ...]) -> int:
    """`dim` counted from the front. As in PyTorch, a scalar passes for a vector."""
    rank = max(len(shape), 1)
    if isinstance(dim, bool) or not isinstance(dim, numbers.Integral):
        raise ConfigError(f"dim must be a whole number, but got {dim!r}.")
    if not -rank <= int(dim) < rank:
        raise ShapeError(
            f"dim must be from {-rank} to {rank - 1} for shape {shape}, but got {dim}."
        )
    return int(dim) % rank


def require_key(rng: Array | None, user: str) -> Array:
    if rng is None:
        raise ConfigError(
            f"{user} draws random numbers, so it needs a key. Pass rng=jax.random.key(...), or "
            "rng=ex.next_key(self) from a forward pass."
        )
    return as_key(rng)
