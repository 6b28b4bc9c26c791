"""Puts half-precision matrix products in the form that is quickest on this CPU.

XLA gives a bfloat16 product to the matrix units only if its result is float32, and its first
operand is summed along its last axis. Any other it converts to float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from embrax.kernels.cpu import units
from embrax.kernels.rewrite.moves import transposed


def fast_product(eqn: Any) -> Callable[..., Array] | None:
    """A rule for `substitute`."""
    if eqn.primitive.name != "dot_general" or not units.has_bfloat16_units():
        return None
    first, second = (var.aval for var in eqn.invars)
    if not first.dtype == second.dtype == jnp.bfloat16 or not first.size * second.size:
        return None
    return functools.partial(_product, eqn.params["dimension_numbers"], eqn.outvars[0].aval.dtype)


def _product(numbers: Any, dtype: Any, first: Array, second: Array) -> Array:
    (summed, other_summed), (batch, other_batch) = numbers
    free = [axis for axis in range(first.ndim) if axis not in (*summed, *batch)]
    order = [*batch, *free, *summed]
    if order != sorted(order) and not units.IS_NEWER_XLA:
        first = transposed(first, order)
        batch, summed = range(len(batch)), range(len(batch) + len(free), first.ndim)
    numbers = (tuple(summed), other_summed), (tuple(batch), other_batch)
    return lax.dot_general(first, second, numbers, preferred_element_type=jnp.float32).astype(dtype)
