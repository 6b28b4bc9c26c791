"""Sums, moments and norms over axes, and running totals along one."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from embrax.core.numerics.precision import for_sums
from embrax.core.symbolic import is_symbolic
from embrax.interop.rules.operands import (
    Dims,
    DType,
    Function,
    Operand,
    as_long,
    axes_of,
    axis_of,
    cast,
    floating,
    is_inexact,
    promoted,
    scalars_as_vectors,
    widely,
)
from embrax.interop.rules.pointwise import magnitude
from embrax.interop.runtime.table import aten_rules, torch_rule
from embrax.nn.functional import vectors


def _summand(x: Array, dtype: DType | None) -> Array:
    if dtype is not None:
        return cast(x, dtype)
    return for_sums(x) if is_inexact(x) else as_long(x)


def _total(function: Function) -> Function:
    def rule(x: Array, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Any:
        x = _summand(x, dtype)
        return widely(function)(x, axes_of(x, dim), keepdims=keepdim).astype(x.dtype)

    return rule


def _running(function: Function) -> Function:
    def rule(x: Array, dim: int, dtype: DType | None = None) -> Any:
        x = _summand(x, dtype)
        return widely(function)(x, axis_of(x, dim)).astype(x.dtype)

    return scalars_as_vectors(rule)


def _over_axes(function: Function) -> Function:
    def rule(x: Array, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Any:
        x = x if dtype is None else cast(x, dtype)
        return function(x, axes_of(x, dim), keepdims=keepdim)

    return rule


def _truth(function: Function) -> Function:
    def rule(x: Array, dim: Dims = None, keepdim: bool = False) -> Any:
        result = function(cast(x, bool), () if dim == () else axes_of(x, dim), keepdims=keepdim)
        return result.astype(x.dtype if x.dtype == jnp.uint8 else bool)

    return rule


def _log_sum_exp(x: Array, axes: tuple[int, ...], keepdims: bool) -> Any:
    return widely(jax.nn.logsumexp)(for_sums(floating(x)), axes, keepdims=keepdims)


aten_rules({"nansum": jnp.nansum, "prod": jnp.prod, "sum": jnp.sum}, _total)
aten_rules(
    {"cumprod": jnp.cumprod, "cumsum": jnp.cumsum, "logcumsumexp": lax.cumlogsumexp}, _running
)
aten_rules({"all _is_all_true": jnp.all, "any _is_any_true": jnp.any}, _truth)
aten_rules(
    {
        "amax max.default": jnp.max,
        "amin min.default": jnp.min,
        "aminmax": lambda x, axes, keepdims: (
            x.min(axes, keepdims=keepdims),
            x.max(axes, keepdims=keepdims),
        ),
        "count_nonzero": lambda x, axes, keepdims: as_long(x != 0).sum(axes),
        "logsumexp special_logsumexp": _log_sum_exp,
        "mean": jnp.mean,
        "nanmean": jnp.nanmean,
    },
    _over_axes,
)


def root(x: Array) -> Array:
    """The square root, with a gradient of zero at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


@widely
def _spread(x: Array, dim: Dims, correction: float, keepdim: bool, is_root: bool) -> Any:
    axes = axes_of(x, dim)
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    squares = (centred * centred.conj()).real.sum(axes, keepdims=keepdim)
    count = math.prod(x.shape[axis] for axis in axes) - correction
    variance = squares / (jnp.maximum(count, 0) if is_symbolic(*x.shape) else max(count, 0))
    return root(variance) if is_root else variance, mean.reshape(variance.shape)


def _moments(
    is_root: bool,
    with_mean: bool,
    x: Array,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Any:
    # One overload has no dim.
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    results = _spread(x, dim, unbiased if correction is None else correction, keepdim, is_root)
    return results if with_mean else results[0]


aten_rules(
    {
        "std": functools.partial(_moments, True, False),
        "std_mean": functools.partial(_moments, True, True),
        "var": functools.partial(_moments, False, False),
        "var_mean": functools.partial(_moments, False, True),
    }
)


@torch_rule("aten.linalg_vector_norm", "aten.norm")
def vector_norm(
    x: Array, p: float | None, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Array:
    x = for_sums(x) if dtype is None else cast(x, dtype)
    x, axes = magnitude(x) if jnp.iscomplexobj(x) else x, axes_of(x, dim)
    norm: Array = widely(vectors.vector_norm)(x, 2 if p is None else p, axes)
    return norm if keepdim else norm.squeeze(axes)


@torch_rule("aten.dist")
def _distance(x: Array, y: Array, p: float) -> Array:
    return vector_norm(jnp.subtract(*promoted(x, y)), p)


@torch_rule("aten.renorm")
def _renorm(x: Array, p: float, dim: int, maxnorm: float) -> Array:
    others = tuple(i for i in range(x.ndim) if i != axis_of(x, dim))
    norm = vector_norm(x, p, others, True)
    return x * jnp.where(norm > maxnorm, maxnorm / (norm + 1e-7), 1)


@torch_rule("aten.sum_to_size")
def _sum_to_size(x: Array, size: tuple[int, ...]) -> Array:
    if size and x.shape == size:
        return x
    padded = (1,) * (x.ndim - len(size)) + size
    return _summand(x, None).sum([i for i, n in enumerate(padded) if n == 1]).reshape(size)


@torch_rule("aten.diff")
def _diff(x: Array, n: int, dim: int, prepend: Array | None, append: Array | None) -> Array:
    if not n:
        return x
    parts = promoted(*(part for part in (prepend, x, append) if part is not None))
    return jnp.diff(jnp.concatenate(parts, dim), n, dim)


def _trapezoids(y: Array, x: Array | None, dx: Operand, dim: int) -> Array:
    if x is not None:
        x = x if x.ndim == 1 else x.reshape((1,) * (y.ndim - x.ndim) + x.shape)
        dx = jnp.diff(x if x.ndim == 1 else jnp.moveaxis(x, dim, -1))
    y = jnp.moveaxis(floating(y), dim, -1)
    return (y[..., 1:] + y[..., :-1]) * dx / 2  # type: ignore[no-any-return]


@torch_rule("aten.trapezoid", "aten.trapz")
def _trapezoid(y: Array, x: Array | None = None, *, dx: Operand = 1, dim: int) -> Array:
    return _trapezoids(y, x, dx, dim).sum(-1)


@torch_rule("aten.cumulative_trapezoid")
def _running_trapezoid(y: Array, x: Array | None = None, *, dx: Operand = 1, dim: int) -> Array:
    return jnp.moveaxis(_trapezoids(y, x, dx, dim).cumsum(-1), -1, dim)
