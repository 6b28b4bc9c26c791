"""Refuses a gradient that a user sends to a place which would silently stop it."""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp

from embrax.core.errors import ConfigError
from embrax.core.tracing import is_traced

_on_read: dict[int, str] = {}


def refusing_gradient(value: Any, message: str) -> Any:
    """`value`, which raises the message if it is differentiated."""
    if not is_traced(value) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value

    @jax.custom_jvp
    def same(array: Any) -> Any:
        return array

    @functools.partial(same.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        if not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero):
            raise ConfigError(message)
        return primals[0], tangents[0]

    return same(value)


def refusing_gradient_when_read(value: Any, message: str) -> Any:
    """For a buffer, in which a loss may fairly store an activation and hand the model back."""
    if is_traced(value):
        value = jnp.copy(value)  # The caller may hold the same array in other places too.
        _on_read[id(value)] = message
        weakref.finalize(value, _on_read.pop, id(value), None)
    return value


def stop_gradient(value: Any) -> Any:
    """What a forward pass reads of an array that is not trained."""
    if (message := _on_read.get(id(value))) is not None:
        value = refusing_gradient(value, message)
    return jax.lax.stop_gradient(value)
