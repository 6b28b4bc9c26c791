"""Comparisons, choices between values, and operations on truth values and bits."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from embrax.interop.rules.operands import Function, Operand, elementwise, floating, promoted
from embrax.interop.runtime.table import aten_rules, torch_rule


def _on_promoted(function: Function) -> Function:
    return lambda x, y, **settings: function(*promoted(x, y), **settings)


@torch_rule("aten.where.self", "aten.where.Scalar")
@torch_rule("aten.where.ScalarSelf", "aten.where.ScalarOther")
def _where(condition: Array, x: Operand, y: Operand) -> Any:
    return jnp.where(condition, *promoted(x, y))


@torch_rule("aten.isclose")
def _is_close(x: Array, y: Array, rtol: float, atol: float, equal_nan: bool) -> Array:
    return jnp.isclose(floating(x), floating(y), rtol, atol, equal_nan)


aten_rules(
    {
        "eq": jnp.equal,
        "fmax": lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y),
        "fmin": lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y),
        "ge greater_equal": jnp.greater_equal,
        "gt greater": jnp.greater,
        "isin": lambda x, y, assume_unique, invert: jnp.isin(x, y, invert=invert),
        "le less_equal": jnp.less_equal,
        "lt less": jnp.less,
        "maximum max.other": jnp.maximum,
        "minimum min.other": jnp.minimum,
        "ne not_equal": jnp.not_equal,
    },
    _on_promoted,
)
aten_rules(
    {
        "bitwise_and __and__": jnp.bitwise_and,
        "bitwise_left_shift __lshift__": jnp.left_shift,
        "bitwise_not": jnp.bitwise_not,
        "bitwise_or __or__": jnp.bitwise_or,
        "bitwise_right_shift __rshift__": jnp.right_shift,
        "bitwise_xor __xor__": jnp.bitwise_xor,
    },
    elementwise,
)
aten_rules(
    {
        "logical_and": jnp.logical_and,
        "logical_not": jnp.logical_not,
        "logical_or": jnp.logical_or,
        "logical_xor": jnp.logical_xor,
    }
)
