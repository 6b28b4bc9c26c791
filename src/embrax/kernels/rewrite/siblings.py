"""Computes the gradients of a stack of small layers in one operation.

The state holds like arrays as one stack, so the backward pass ends by joining their gradients. On
the CPU, launching a small product or sum for each layer costs more than its arithmetic.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from embrax.core.tracing import Equation

_RESHAPING = ("broadcast_in_dim", "reshape", "transpose", "convert_element_type")
_REDUCING = ("dot_general", "reduce_sum")
_TRANSPOSED, _PLAIN = (((0,), (0,)), ((), ())), (((1,), (0,)), ((), ()))
# Every layer's operands are kept and copied, which pays only while they are small.
_LARGEST_OPERAND = 1 << 12


def computed_together(
    numbers: Sequence[int], sources: Mapping[int, Equation], value: Callable[[int], Any]
) -> Any:
    """The numbered values as a stack, if one operation can give them all, and else `None`."""
    if len(numbers) < 2 or not all(number in sources for number in numbers):
        return None
    equations = [sources[number] for number in numbers]
    first = equations[0]
    if first.name not in _RESHAPING + _REDUCING or any(x.kind != first.kind for x in equations):
        return None
    columns = list(zip(*(equation.inputs for equation in equations), strict=True))
    if any(len({jax.typeof(value(number)) for number in column}) > 1 for column in columns):
        return None
    if first.name in _RESHAPING:
        operand = computed_together(columns[0], sources, value)
        return None if operand is None else jax.vmap(first.run)(operand)[0]
    if any(jnp.size(value(number)) > _LARGEST_OPERAND for number in first.inputs):
        return None
    operands, run = [jnp.stack([*map(value, column)]) for column in columns], first.run
    if first.params.get("dimension_numbers") == _TRANSPOSED and operands[0].ndim == 3:
        # XLA's best kernel takes no transposed first operand. The barrier keeps the copy.
        operands[0] = jax.lax.optimization_barrier(operands[0].mT)
        run = functools.partial(run, dimension_numbers=_PLAIN)
    return jax.vmap(run)(*operands)[0]
