"""PyTorch's type promotion, and its conventions for scalars and axes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import is_half, widen
from embrax.core.symbolic import is_symbolic
from embrax.core.tracing import is_traced
from embrax.interop.runtime.table import Unsupported
from embrax.nn.functional.operands import require_dim

DType: TypeAlias = np.dtype[Any]
Dims: TypeAlias = int | Sequence[int] | None
Function: TypeAlias = Callable[..., Any]
Ints: TypeAlias = tuple[int, ...]
Operand: TypeAlias = Any
"""An array or a Python number."""

_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_DEFAULTS = {bool: np.bool_, int: np.int64, float: np.float32, complex: np.complex64}


def held(dtype: Any, default: Any = np.float32) -> DType:
    """The dtype in which JAX holds `dtype`, or `default` if that is `None`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(default if dtype is None else dtype))


def as_long(x: Array) -> Array:
    return x.astype(held(np.int64))


def is_number(value: Operand) -> bool:
    return type(value) in _DEFAULTS


def is_inexact(x: Array | DType) -> bool:
    return bool(jnp.issubdtype(x if isinstance(x, np.dtype) else x.dtype, jnp.inexact))


def float_limits(dtype: DType) -> Any:
    return jnp.finfo(dtype)  # type: ignore[no-untyped-call]


def _kind(dtype: DType) -> int:
    return next(i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind))


def result_type(*operands: Operand) -> DType:
    """Arrays with axes decide. 0-d arrays, and then numbers, count only if of a higher kind."""
    operands = tuple(0 if is_symbolic(x) else x for x in operands)
    arrays = [x for x in operands if x is not None and not is_number(x)]
    groups = (
        [x.dtype for x in arrays if x.ndim],
        [x.dtype for x in arrays if not x.ndim],
        [held(_DEFAULTS[type(x)]) for x in operands if is_number(x)],
    )
    result, *others = (held(functools.reduce(jnp.promote_types, x)) for x in groups if x)
    for other in others:
        if _kind(other) > _kind(result):
            result = held(jnp.promote_types(result, np.complex64)) if is_inexact(result) else other
    return result


def cast(value: Operand, dtype: Any) -> Array:
    """`value` in `dtype`. A number that needs 64 bits becomes the nearest one that can be held."""
    dtype = held(dtype)
    if not is_number(value):
        array = jnp.asarray(value)
        if jnp.iscomplexobj(array) and dtype.kind != "c":
            array = array != 0 if dtype.kind == "b" else array.real
        return array.astype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
        return jnp.asarray(np.array(int(min(max(value, limits.min), limits.max))).astype(dtype))
    if jnp.issubdtype(dtype, jnp.floating) and math.isfinite(value):
        most = float(float_limits(dtype).max)
        value = min(max(value, -most), most)
    return jnp.asarray(value, dtype)


def promoted(*operands: Operand) -> list[Array]:
    dtype = result_type(*operands)
    return [cast(x, dtype) for x in operands]


def floating(x: Operand) -> Array:
    """Integers and booleans as float32, and the others as they are."""
    dtype = result_type(x)
    return cast(x, dtype if is_inexact(dtype) else np.float32)


def require_exact(dtype: DType, *operands: Operand) -> None:
    """Refuses integers that `cast` would change, for arithmetic on them would be wrong."""
    for x in operands:
        if type(x) is int and dtype == np.int32 and not -(2**31) <= x < 2**31:
            raise Unsupported(
                f"The integer {x} does not fit int32. Turn on 64-bit types with "
                "jax.config.update('jax_enable_x64', True)."
            )


def elementwise(function: Function, to_float: bool = False) -> Function:
    """Promotes the positional operands. Half precision is computed in float32 and rounded once."""

    def rule(*operands: Operand, **settings: Any) -> Array:
        dtype = result_type(*operands)
        dtype = held(np.float32) if to_float and not is_inexact(dtype) else dtype
        require_exact(dtype, *operands)
        wide = jnp.promote_types(dtype, np.float32) if is_inexact(dtype) else dtype
        result: Array = function(*(cast(x, wide) for x in operands), **settings)
        return result.astype(dtype if result.dtype == wide else result.dtype)

    return rule


def widely(function: Function) -> Function:
    """Computes in float32 if the first operand is in half precision, and rounds the results."""

    def rule(x: Array, *args: Any, **settings: Any) -> Any:
        if not is_half(x):
            return function(x, *args, **settings)
        results = function(widen(x), *args, **settings)
        return jax.tree.map(lambda y: y.astype(x.dtype) if y.dtype == np.float32 else y, results)

    return rule


def known(value: Operand, what: str) -> int:
    """An integer that decides a shape."""
    if is_traced(value):
        raise Unsupported(
            f"{what} comes from a tensor's values, but JAX needs it to know the result's shape."
        )
    return value if is_symbolic(value) else operator.index(value)


def axis_of(x: Array, dim: int) -> int:
    return require_dim(dim, x.shape)


def axes_of(x: Array, dims: Dims) -> Ints:
    """The axes to reduce. `None` and an empty list both mean all."""
    if not x.ndim or dims is None or dims == ():
        return tuple(range(x.ndim))
    return tuple(axis_of(x, dim) for dim in ([dims] if isinstance(dims, int) else dims))


def scalars_as_vectors(function: Function) -> Function:
    """Lets an operator that works along an axis take a 0-d array, as PyTorch's do."""

    def rule(x: Array, *args: Any, **settings: Any) -> Any:
        if x.ndim:
            return function(x, *args, **settings)
        results = function(x[None], *args, **settings)
        return jax.tree.map(lambda y: y.reshape(()) if y.size == 1 else y, results)

    return rule


def invalid(dtype: DType) -> Array:
    """What stands for the result of an error that only the data shows."""
    if is_inexact(dtype):
        return jnp.asarray(np.nan, dtype)
    is_bool, is_signed = dtype.kind == "b", dtype.kind == "i"
    return jnp.asarray(
        True if is_bool else np.iinfo(dtype).min if is_signed else np.iinfo(dtype).max, dtype
    )
