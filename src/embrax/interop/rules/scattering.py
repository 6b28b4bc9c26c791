"""Writing at indices, under masks and into slices.

If an index is out of range, all that is written is NaN, or an integer dtype's furthest value.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.arrays import is_half, widen
from embrax.core.forward.faults import require_valid
from embrax.interop.rules.arithmetic import scaled
from embrax.interop.rules.gathering import in_range, is_mask, unwrapped
from embrax.interop.rules.operands import (
    Operand,
    axis_of,
    cast,
    invalid,
    is_inexact,
    scalars_as_vectors,
)
from embrax.interop.rules.views import bounds
from embrax.interop.runtime.table import Unsupported, aten_rules, torch_rule

Places: TypeAlias = Sequence[Array | None]
"""Indices for the first axes. `None` is a whole axis."""


def _at(x: Array, places: Places) -> Any:
    return x.at[tuple(slice(None) if index is None else index for index in places)]


def _is_out_of_range(index: Array, size: int) -> Array:
    return ~in_range(index, size).all()


@jax.custom_jvp
def _set(x: Array, places: Places, values: Array) -> Array:
    """As in PyTorch, each of several values for one place gets that place's gradient."""
    return _at(x, places).set(values, mode="clip")  # type: ignore[no-any-return]


@_set.defjvp
def _set_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    x, places, _ = primals
    is_written = _at(jnp.zeros(x.shape, bool), places).set(True, mode="clip")
    kept = jnp.where(is_written, 0, tangents[0])
    return _set(*primals), _at(kept, places).add(tangents[2], mode="clip")


def _product(x: Array, places: Places, values: Array) -> Array:
    """JAX differentiates a scattered product only where no place repeats."""
    if not is_inexact(x):
        return _at(x, places).multiply(values, mode="clip")  # type: ignore[no-any-return]
    fixed = lax.stop_gradient(jnp.where(values == 0, 1, values))
    ratio = 1 + _at(jnp.zeros_like(x), places).add(
        (values - fixed) / fixed * (values != 0), mode="clip"
    )
    zeros = _at(jnp.zeros(x.shape, np.int32), places).add(
        (values == 0).astype(np.int32), mode="clip"
    )
    lone = _at(jnp.zeros_like(x), places).add(values * (values == 0), mode="clip")
    others = _at(jnp.ones_like(x), places).multiply(fixed, mode="clip")
    return x * others * ratio * jnp.where(zeros == 0, 1, lone * (zeros == 1))  # type: ignore[no-any-return]


def _neutral(reduce: str, dtype: Any) -> Array:
    is_bool = dtype == np.bool_
    extremes = {"amax": False if is_bool else -np.inf, "amin": np.inf}
    if reduce in extremes and dtype.kind in "iu":
        return cast(int(np.iinfo(dtype).min if reduce == "amax" else np.iinfo(dtype).max), dtype)
    return cast({"prod": 1, **extremes}.get(reduce, 0), dtype)


def _write(
    x: Array, places: Places, values: Operand, reduce: str | None = None, include_self: bool = True
) -> Array:
    if not x.size:
        return x
    faults = [
        _is_out_of_range(index, size)
        for index, size in zip(places, x.shape, strict=False)
        if index is not None
    ]
    is_faulty = functools.reduce(jnp.logical_or, faults, jnp.asarray(False))
    values = jnp.where(is_faulty, invalid(x.dtype), cast(values, x.dtype))
    if reduce is None:
        return _set(x, places, values)
    if not include_self:
        x = _set(x, places, _neutral(reduce, x.dtype))
    if x.dtype == np.bool_:
        reduce = "amin" if reduce in ("amin", "prod") else "amax"
    if reduce == "prod":
        return _product(x, places, values)
    if reduce in ("amax", "amin"):
        at = _at(x, places)
        return (at.min if reduce == "amin" else at.max)(values, mode="clip")  # type: ignore[no-any-return]
    wide, values = (widen(x), widen(values)) if is_half(x) else (x, values)
    total: Array = _at(wide, places).add(values, mode="clip")
    if reduce == "mean":
        count = _at(jnp.full(x.shape, include_self, np.int32), places).add(1, mode="clip")
        count = jnp.maximum(count, 1).astype(total.dtype)
        total = total / count if is_inexact(x) else total // count
    return total.astype(x.dtype)


@torch_rule("aten.masked_fill")
def _masked_fill(x: Array, mask: Array, value: Operand) -> Array:
    return jnp.where(mask, cast(value, x.dtype), x)


def _spread_out(mask: Array, values: Array, axis: int) -> Array:
    """Gives the true places of `mask` one slice of `values` each, in order."""
    if not values.shape[axis]:
        shape = (*values.shape[:axis], *mask.shape, *values.shape[axis + 1 :])
        return jnp.full(shape, invalid(values.dtype))
    ranks = jnp.where(mask, mask.ravel().cumsum().reshape(mask.shape) - 1, 0)
    return jnp.take(values, ranks, axis, mode="fill")


@torch_rule("aten.masked_scatter")
def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    mask = jnp.broadcast_to(mask, jnp.broadcast_shapes(mask.shape, x.shape))
    message = f"The mask chooses {{}} places, but there are {source.size} values."
    require_valid(mask.sum() <= source.size, mask.sum(), message)
    return _masked_fill(x, mask, _spread_out(mask, source.ravel(), 0))


def _put_under_mask(x: Array, mask: Array, axis: int, values: Array, accumulate: bool) -> Array:
    rank = x.ndim - mask.ndim + 1
    values = values.reshape(((1,) * rank + values.shape)[-rank:])
    if values.shape[axis] == 1:
        values = values.reshape(*values.shape[:axis], *(1,) * mask.ndim, *values.shape[axis + 1 :])
    else:
        fits = mask.sum() == values.shape[axis]
        message = f"The mask chooses {{}} places, but there are {values.shape[axis]} values."
        require_valid(fits, mask.sum(), message)
        values = jnp.where(fits, _spread_out(mask, values, axis), invalid(x.dtype))
    mask = mask.reshape(mask.shape + (1,) * (x.ndim - axis - mask.ndim))
    return jnp.where(mask, x + values if accumulate else values, x)


@torch_rule("aten.index_put", "aten._unsafe_index_put")
def _index_put(x: Array, places: Places, values: Operand, accumulate: bool) -> Array:
    values = cast(values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(places) if index is not None]
    if not any(map(is_mask, places)):
        rank = jax.eval_shape(lambda x, places: _at(x, places).get(), x, places).ndim
        values = values.reshape(values.shape[max(values.ndim - rank, 0) :])
        return _write(x, places, values, "sum" if accumulate else None)
    if len(given) > 1:
        raise Unsupported("A mask cannot be combined with other indices. Use torch.where.")
    axis, mask = given[0]
    return _put_under_mask(x, mask.astype(bool), axis, values, accumulate)


def _scatter(
    x: Array,
    dim: int,
    index: Array,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Array:
    if not index.size:
        return x
    index, source = jnp.atleast_1d(index), cast(source, x.dtype)
    if source.ndim:
        source = lax.slice(source, (0,) * source.ndim, index.shape)
    places = list(jnp.indices(index.shape, index.dtype, sparse=True))
    places[dim] = unwrapped(index, x.shape[dim])
    reduce = {"add": "sum", "multiply": "prod"}.get(reduce or "", reduce)
    return _write(x, places, source, reduce, include_self)


def _write_slices(
    x: Array,
    dim: int,
    index: Array,
    source: Array,
    reduce: str | None = None,
    include_self: bool = True,
) -> Array:
    places = [*[None] * axis_of(x, dim), unwrapped(index.ravel(), x.shape[dim])]
    return _write(x, places, source, reduce, include_self)


def _index_fill(x: Array, dim: int, index: Array, value: Operand) -> Array:
    axis, size = axis_of(x, dim), x.shape[dim]
    mask = jnp.zeros(size, bool).at[index].set(True, mode="clip")
    value = jnp.where(_is_out_of_range(index, size), invalid(x.dtype), cast(value, x.dtype))
    return jnp.where(mask.reshape(size, *(1,) * (x.ndim - axis - 1)), value, x) if size else x


aten_rules(
    {
        "index_add": lambda x, dim, index, source, alpha: _write_slices(
            x, dim, index, scaled(source, alpha), "sum"
        ),
        "index_copy index_reduce": _write_slices,
        "index_fill": _index_fill,
        "scatter scatter_reduce": _scatter,
        "scatter_add": functools.partial(_scatter, reduce="sum"),
    },
    scalars_as_vectors,
)


@torch_rule("aten.put")
def _put(x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    reduce = "sum" if accumulate else None
    return _write(x.ravel(), [index.ravel()], source.ravel(), reduce).reshape(x.shape)


@torch_rule("aten.slice_scatter")
def _slice_scatter(
    x: Array, new: Array, dim: int, start: Operand, end: Operand, step: int
) -> Array:
    axis, (start, end) = axis_of(x, dim), bounds(x.shape[dim], start, end)
    if step == 1:
        return lax.dynamic_update_slice_in_dim(x, cast(new, x.dtype), start, axis)
    return x.at[(*[slice(None)] * axis, slice(start, end, step))].set(cast(new, x.dtype))


@torch_rule("aten.select_scatter")
def _select_scatter(x: Array, new: Array, dim: int, index: Operand) -> Array:
    return _write(x, [*[None] * axis_of(x, dim), jnp.asarray(index)], new)


@torch_rule("aten.diagonal_scatter")
def _diagonal_scatter(x: Array, new: Array, offset: int, dim1: int, dim2: int) -> Array:
    along = jnp.arange(new.shape[-1])
    places = (..., along + max(-offset, 0), along + max(offset, 0))
    matrices = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    matrices = matrices.at[places].set(cast(new, x.dtype), unique_indices=True)
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


@torch_rule("aten.fill_diagonal")
def _fill_diagonal(x: Array, value: Operand, wrap: bool) -> Array:
    first, *others = np.indices(x.shape, sparse=True)
    first = first % (x.shape[1] + 1) if wrap else first
    return _masked_fill(x, functools.reduce(jnp.logical_and, (first == i for i in others)), value)


@torch_rule("aten.max_unpool2d", "aten.max_unpool3d")
def _unpool(x: Array, index: Array, size: tuple[int, ...], *window: Any) -> Array:
    lead = x.shape[: -len(size)]
    rows = (*lead, math.prod(x.shape[len(lead) :]))
    zeros = jnp.zeros((*lead, math.prod(size)), x.dtype)
    return _scatter(zeros, -1, index.reshape(rows), x.reshape(rows)).reshape(lead + size)
