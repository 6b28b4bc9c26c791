"""Master weights: float32 copies of half-precision parameters, in which small updates add up."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import is_array, is_half, widen
from embrax.core.edit.query import trainable
from embrax.core.node import Node


def masters_of(model: Node, known: Mapping[str, Array] | None = None) -> dict[str, Array]:
    """A master for each half-precision weight. A `known` one stays where it rounds to it."""

    def master(path: str, weight: Array) -> Array:
        old = (known or {}).get(path)
        if old is None or old.shape != weight.shape:
            return widen(weight)
        return jnp.where(old.astype(weight.dtype) == weight, old, widen(weight))

    return {path: master(path, x) for path, x in trainable(model).items() if is_half(x)}


def widens(dtype: Any, wanted: Any) -> bool:
    """Whether `wanted` is float32 and `dtype` half precision, which it holds exactly."""
    return bool(wanted == jnp.float32 and dtype in (jnp.bfloat16, jnp.float16))


def widened_as(array: Any, like: Any) -> Any:
    return (
        array.astype(like.dtype) if is_array(array) and widens(array.dtype, like.dtype) else array
    )
