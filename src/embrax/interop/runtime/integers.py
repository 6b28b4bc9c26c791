"""PyTorch's 64-bit integer arithmetic, while JAX's 64-bit types are off.

An operator that can overflow gives a true int64 array, which the operators below pass on. Any
other use, such as an index or an output, gets it as int32, so `(ids * 1_000_003) % 1000` is exact.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import require_fits
from embrax.core.errors import ShapeError
from embrax.core.forward.faults import require_valid
from embrax.core.tracing import is_traced
from embrax.interop.rules.operands import invalid, is_inexact, result_type
from embrax.interop.runtime.table import rule_name

_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot"}
_GROWING = _PRODUCTS | {
    *("add", "sub", "subtract", "rsub", "mul", "multiply", "addcmul", "pow", "square", "lcm"),
    *("bitwise_left_shift", "__lshift__", "sum", "prod", "cumsum", "cumprod", "diff", "outer"),
}
_CASTS = {"to", "_to_copy", "type_as"}
_PASSING = _CASTS | {
    *("remainder", "fmod", "div", "divide", "true_divide", "floor_divide", "gcd", "neg", "abs"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_right_shift", "sign"),
    *("__and__", "__or__", "__xor__", "__rshift__", "eq", "ne", "lt", "le", "gt", "ge", "where"),
    *("maximum", "minimum", "clamp", "clamp_min", "clamp_max", "amax", "amin", "masked_fill"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "permute", "transpose"),
    *("slice", "select", "cat", "stack", "roll", "flip", "clone", "contiguous", "detach", "alias"),
}
_BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor", "__and__", "__or__", "__xor__"}
_TAKING_LARGE_NUMBERS = _GROWING | _BITWISE | {"remainder", "fmod", "floor_divide", "div"}


def is_wide(value: Any) -> bool:
    is_long = isinstance(value, jax.Array) and value.dtype == np.int64
    return is_long and not jax.config.jax_enable_x64  # type: ignore[attr-defined]


def _map(fn: Callable[[Any], Any], value: Any) -> Any:
    return type(value)(_map(fn, x) for x in value) if type(value) in (tuple, list) else fn(value)


def narrowed(value: Any) -> Any:
    """With int32 for int64. A traced value that does not fit becomes the most negative one."""

    def narrow(x: Any) -> Any:
        if not is_wide(x):
            return x
        if not is_traced(x):
            require_fits(np.asarray(x), "An integer result")
        with jax.enable_x64(True):
            short = x.astype(np.int32)
            fits, shown = short == x, x.astype(np.float32)
            short = jnp.where(fits, short, invalid(short.dtype))
        message = "An integer result holds {}, which does not fit int32. Turn on jax_enable_x64."
        # The cast of an infinity saturates, and models such as T5 make one only to discard it.
        require_valid(fits | (abs(shown) >= 2.0**63), shown, message, ShapeError)
        return short

    return _map(narrow, value)


def _is_whole(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.dtype in (np.int32, np.int64)


def _converted(value: Any, dtype: Any) -> Any:
    with jax.enable_x64(True):
        return _map(lambda x: x.astype(dtype) if _is_whole(x) else x, value)


def _product(x: Any, y: Any) -> Any:
    """`jax.vmap` cannot take a matrix product of int64 arrays here."""
    if y.ndim == 1:
        return (x * y).sum(-1)
    return (x[..., None] * (y if x.ndim == 1 else y[..., None, :, :])).sum(-2)


def call_exactly(
    operator: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    named: Mapping[str, Any],
    is_int32: bool,
) -> Any:
    """An operator's result. `is_int32` says that PyTorch's own has 32 bits, and wraps."""
    name = (rule_name(operator) or operator).split(".")[1]
    if jax.config.jax_enable_x64 or not (name in _GROWING or name in _PASSING):  # type: ignore[attr-defined]
        return function(*narrowed(args), **{key: narrowed(x) for key, x in named.items()})
    flat = jax.tree.leaves((args, named))
    floats = [x for x in flat if isinstance(x, jax.Array) and is_inexact(x)]
    if name in _CASTS:
        may_grow = bool(floats) and any(isinstance(x, np.dtype) and x == np.int64 for x in flat)
    else:
        is_large = any(type(x) is int and not -(2**31) <= x < 2**31 for x in flat)
        may_grow = name in _GROWING or (is_large and name in _TAKING_LARGE_NUMBERS)
        may_grow &= any(map(_is_whole, flat)) and not floats and not is_int32
    if not may_grow and not any(map(is_wide, flat)):
        return function(*args, **named)
    if is_int32 or (floats and name not in _CASTS):
        return function(*_converted(args, np.int32 if is_int32 else result_type(*floats)), **named)
    operands = _converted(args, np.int64)
    with jax.enable_x64(True):
        result = _product(*operands[:2]) if name in _PRODUCTS else function(*operands, **named)
        return result.astype(np.float32) if result.dtype == np.float64 else result


def broadcast_wide(value: Any, shape: tuple[int, ...]) -> Any:
    with jax.enable_x64(True):
        return jnp.broadcast_to(value, shape)
