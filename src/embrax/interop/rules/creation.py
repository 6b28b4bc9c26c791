"""New arrays, and casts. What PyTorch leaves uninitialised is zero."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.symbolic import is_symbolic
from embrax.core.tracing import is_traced
from embrax.interop.rules.operands import (
    DType,
    Function,
    Ints,
    Operand,
    cast,
    held,
    is_inexact,
    known,
    require_exact,
    result_type,
)
from embrax.interop.runtime.table import Unsupported, aten_rules, torch_rule


@torch_rule("aten.full")
def _full(shape: Ints, value: Operand, dtype: DType | None) -> Array:
    value = cast(value, held(dtype, result_type(value)))
    return jnp.broadcast_to(value, [known(size, "A size") for size in shape])


@torch_rule("aten.new_full")
def _new_full(x: Array, shape: Ints, value: Operand, dtype: DType | None = None) -> Array:
    return _full(shape, value, held(dtype, x.dtype))


@torch_rule("aten.full_like", "aten.fill")
def _full_like(x: Array, value: Operand, dtype: DType | None = None) -> Array:
    return _new_full(x, x.shape, value, dtype)


@torch_rule("aten.to.dtype", "aten.to.dtype_layout", "aten.to.device", "aten._to_copy")
def _to(x: Array, dtype: DType | None, copy: bool = False) -> Array:
    return cast(x, held(dtype, result_type(x)))


@torch_rule("aten.copy")
def _copy(x: Array, source: Operand) -> Array:
    source = cast(source, x.dtype)
    return jnp.broadcast_to(source.reshape(source.shape[max(source.ndim - x.ndim, 0) :]), x.shape)


@torch_rule("aten.view.dtype")
def _reinterpret(x: Array, dtype: DType) -> Array:
    if held(dtype) != dtype:
        raise Unsupported(f"Reading bits as {dtype} needs 64-bit types, which are off.")
    return x if x.dtype == dtype else x.view(dtype)


aten_rules(
    {
        "empty empty_strided zeros": lambda shape, *_, dtype: _full(shape, 0.0, dtype),
        "empty_like zeros_like zero": lambda x, dtype=None: _full_like(x, 0, dtype),
        "eye": lambda rows, columns=None, *, dtype: jnp.eye(rows, columns, dtype=held(dtype)),
        "new_empty new_empty_strided new_zeros": lambda x, shape, *_, dtype: _new_full(
            x, shape, 0, dtype
        ),
        "new_ones": lambda x, shape, dtype: _new_full(x, shape, 1, dtype),
        "ones": lambda shape, dtype: _full(shape, 1.0, dtype),
        "ones_like": lambda x, dtype: _full_like(x, 1, dtype),
        "scalar_tensor": lambda value, dtype: cast(value, dtype),
        "to.other type_as": lambda x, other, copy=False: cast(x, other.dtype),
        "tril_indices": lambda rows, columns, k, dtype: jnp.asarray(
            np.tril_indices(rows, k, columns), held(dtype)
        ),
        "triu_indices": lambda rows, columns, k, dtype: jnp.asarray(
            np.triu_indices(rows, k, columns), held(dtype)
        ),
    }
)


@torch_rule("aten.arange")
def _arange(*given: Operand, dtype: DType | None) -> Array:
    if any(map(is_traced, given)):
        raise Unsupported(
            "A bound comes from a tensor's values, but it decides the result's shape."
        )
    numbers: list[Any] = [x if is_symbolic(x) else np.asarray(x).item() for x in given]
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if is_symbolic(start, end):
        return jnp.arange(start, end, step).astype(held(dtype, np.int64))
    if dtype == np.int64:
        start, end, step = int(start), int(end), int(step)
    dtype = held(dtype, result_type(start, end, step))
    count = max(math.ceil((end - start) / step), 0)
    if not is_inexact(dtype):
        start, step = int(start), int(step)
        require_exact(dtype, start, start + step * max(count - 1, 0))
    if start == int(start) and step == int(step) and max(abs(start), abs(end), abs(step)) < 2**30:
        return (int(start) + int(step) * lax.iota(np.int32, count)).astype(dtype)
    return jnp.asarray((start + step * np.arange(count)).astype(dtype))


def _spaced(start: Operand, end: Operand, steps: int, dtype: DType | None) -> Any:
    if dtype is not None and not is_inexact(dtype):
        if any(map(is_traced, (start, end))):
            raise Unsupported(
                "Integers between tensor bounds could be off by one, as PyTorch finds them in "
                "float64. Pass numbers, or ask for floats and round them."
            )
        start, end = int(start), int(end)
    if any(map(is_traced, (start, end))):
        return lax.stop_gradient(jnp.linspace(start, end, steps))
    return np.linspace(np.asarray(start).item(), np.asarray(end).item(), steps)


@torch_rule("aten.linspace")
def _linspace(start: Operand, end: Operand, steps: int, dtype: DType | None) -> Array:
    return jnp.asarray(_spaced(start, end, steps, dtype).astype(held(dtype)))


@torch_rule("aten.logspace")
def _logspace(start: Operand, end: Operand, steps: int, base: float, dtype: DType | None) -> Array:
    return jnp.asarray((base ** _spaced(start, end, steps, dtype)).astype(held(dtype)))


def _window(shape: Function) -> Function:
    """`shape` gives the symmetric window of a length."""

    def rule(length: int, periodic: bool = True, *settings: float, dtype: DType | None) -> Array:
        values = shape(length + periodic, *settings)[:length] if length > 1 else np.ones(length)
        return jnp.asarray(values, held(dtype))

    return rule


aten_rules(
    {
        "bartlett_window": np.bartlett,
        "blackman_window": np.blackman,
        "hamming_window": lambda n, alpha=0.54, beta=0.46: (
            alpha - beta * np.cos(np.linspace(0, 2 * np.pi, n))
        ),
        "hann_window": np.hanning,
        "kaiser_window": lambda n, beta=12.0: np.kaiser(n, beta),
    },
    _window,
)
