"""Stacking and unstacking that cancel out when one undoes the other."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_origins: contextvars.ContextVar[dict[tuple[int, ...], Any] | None] = contextvars.ContextVar(
    "embrax_origins", default=None
)


@contextlib.contextmanager
def remembering_stacks() -> Iterator[None]:
    """Within the block, `stack(unstack(x))` is `x` itself."""
    token = _origins.set({})
    try:
        yield
    finally:
        _origins.reset(token)


def unstack(array: Array, axis: int = 0) -> list[Array]:
    # A split transposes to one concatenation, where indexing would give a padded sum.
    parts = [
        jax.lax.squeeze(x, [axis]) for x in jax.lax.split(array, [1] * array.shape[axis], axis)
    ]
    if axis == 0 and (origins := _origins.get()) is not None:
        origins[tuple(map(id, parts))] = array, parts  # Holding the parts keeps their ids unique.
    return parts


def stack(arrays: Sequence[Array]) -> Array:
    known = (_origins.get() or {}).get(tuple(map(id, arrays)))
    return known[0] if known else jnp.stack(arrays)
