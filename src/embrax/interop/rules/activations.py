"""Activations and the softmax."""

import jax.numpy as jnp
from jax import Array

from embrax.interop.rules.operands import DType, Function, Operand, cast
from embrax.interop.runtime.table import aten_rules, torch_rule
from embrax.nn import functional as F


@torch_rule("aten.hardtanh")
def _hardtanh(x: Array, low: Operand, high: Operand) -> Array:
    low, high = cast(low, x.dtype), cast(high, x.dtype)
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@torch_rule("aten.elu")
def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    x = x if input_scale == 1 else F.leaky_relu(x, input_scale)
    return F.elu(x, alpha) if scale == 1 else F.elu(x, alpha) * scale


@torch_rule("aten._safe_softmax")
def _safe_softmax(x: Array, dim: int, dtype: DType | None) -> Array:
    is_empty = jnp.isneginf(x).all(dim, keepdims=True)
    x = jnp.where(is_empty, 0, x if dtype is None else cast(x, dtype))
    return jnp.where(is_empty, 0, F.softmax(x, dim))


def _normalizing(function: Function) -> Function:
    def rule(x: Array, dim: int, dtype: DType | bool | None) -> Array:
        if isinstance(dtype, bool):  # The private operators take half_to_float.
            dtype = jnp.dtype(jnp.float32) if dtype else None
        if dtype is None:
            return function(x, dim)  # type: ignore[no-any-return]
        return cast(function(cast(x, dtype), dim), dtype)

    return rule


aten_rules(
    {
        "log_softmax _log_softmax special_log_softmax": F.log_softmax,
        "softmax _softmax special_softmax": F.softmax,
    },
    _normalizing,
)
aten_rules(
    {
        "celu": F.celu,
        "gelu": F.gelu,
        "glu": F.glu,
        "hardshrink": F.hardshrink,
        "hardsigmoid": F.hardsigmoid,
        "hardswish": F.hardswish,
        "leaky_relu": F.leaky_relu,
        "log_sigmoid": F.logsigmoid,
        "mish": F.mish,
        "prelu": F.prelu,
        "relu": F.relu,
        "relu6": lambda x: _hardtanh(x, 0, 6),
        "selu": F.selu,
        "silu": F.silu,
        "softplus": F.softplus,
        "softshrink": F.softshrink,
        "threshold": lambda x, limit, value: jnp.where(x <= limit, cast(value, x.dtype), x),
    }
)
