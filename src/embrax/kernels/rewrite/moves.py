"""Moves bfloat16 values about as 16-bit integers.

XLA's CPU backend converts a bfloat16 array to float32 and back around nearly every operation, even
one that only writes a slice of it. A loop that stacks its results would so convert the whole stack
in each turn.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_STRIP = 32


def as_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x


def from_bits(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def transposed(x: Array, order: Sequence[int]) -> Array:
    """A copy in this order of axes, which XLA cannot fold into the product that reads it."""
    if x.ndim == 2 and not x.shape[1] % _STRIP:  # Strips of a matrix stay in the cache.
        moved = as_bits(x).reshape(len(x), -1, _STRIP).transpose(1, 2, 0)
    else:
        moved = as_bits(x).transpose(order)
    return from_bits(lax.optimization_barrier(moved), x.dtype).reshape([x.shape[i] for i in order])


def moved_as_bits(eqn: Any) -> Callable[..., Any] | None:
    """A rule for `substitute`."""
    if eqn.primitive.name == "dynamic_update_slice" and eqn.outvars[0].aval.dtype == jnp.bfloat16:
        return lambda *x: from_bits(eqn.primitive.bind(*map(as_bits, x)), jnp.bfloat16)
    if eqn.primitive.name != "scan" or eqn.effects:
        return None
    body = eqn.params["jaxpr"].jaxpr
    sliced, stacked = (
        _with_an_axis_more(eqn.invars, body.invars),
        _with_an_axis_more(eqn.outvars, body.outvars),
    )
    return functools.partial(_scan, eqn, sliced, stacked) if sliced or stacked else None


def _with_an_axis_more(outer: Any, inner: Any) -> set[int]:
    pairs = enumerate(zip(outer, inner, strict=True))
    return {i for i, (a, b) in pairs if a.aval.dtype == jnp.bfloat16 and a.aval.ndim > b.aval.ndim}


def _scan(eqn: Any, sliced: set[int], stacked: set[int], *operands: Array) -> list[Array]:
    body = eqn.params["jaxpr"]
    types = [var.aval for var in body.jaxpr.invars]

    def step(*args: Array) -> list[Array]:
        given = (from_bits(x, like.dtype) for x, like in zip(args, types, strict=True))
        results = jax.core.eval_jaxpr(body.jaxpr, body.consts, *given)
        return [as_bits(x) if i in stacked else x for i, x in enumerate(results)]

    held = (
        x.update(dtype=jnp.dtype(jnp.uint16)) if i in sliced else x for i, x in enumerate(types)
    )
    results = eqn.primitive.bind(
        *(as_bits(x) if i in sliced else x for i, x in enumerate(operands)),
        **eqn.params | {"jaxpr": jax.make_jaxpr(step)(*held)},
    )
    return [from_bits(x, jnp.bfloat16) if i in stacked else x for i, x in enumerate(results)]
