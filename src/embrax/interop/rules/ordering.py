"""Sorting, picking by rank, searching and counting.

A picked value is read at its index, so that among equals one alone gets the gradient.
"""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.interop.rules.operands import (
    Function,
    Operand,
    as_long,
    axes_of,
    axis_of,
    cast,
    floating,
    held,
    invalid,
    known,
    promoted,
    scalars_as_vectors,
)
from embrax.interop.runtime.table import Unsupported, aten_rules, torch_rule

Picked: TypeAlias = tuple[Array, Array]


def _pick(x: Array, indices: Array, dim: int, keepdim: bool = True) -> Picked:
    values, indices = jnp.take_along_axis(x, indices, dim, mode="clip"), as_long(indices)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _extreme(find: Function, x: Array, dim: int, keepdim: bool) -> Picked:
    return _pick(x, find(x, dim, keepdims=True), dim, keepdim)


def _order(x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Array:
    return as_long(jnp.argsort(lax.stop_gradient(x), dim, descending=descending))


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Picked:
    return _pick(x, _order(x, dim, descending), dim)


def _top(x: Array, k: int, dim: int, largest: bool, is_sorted: bool) -> Picked:
    k = known(k, "topk's k")
    if not largest:
        return _pick(x, lax.slice_in_dim(_order(x, dim), 0, k, axis=dim), dim)
    values, indices = lax.top_k(jnp.moveaxis(x, dim, -1), k)
    return jnp.moveaxis(values, -1, dim), as_long(jnp.moveaxis(indices, -1, dim))


def _kth(x: Array, k: int, dim: int, keepdim: bool) -> Picked:
    return _pick(x, lax.index_in_dim(_order(x, dim), k - 1, dim), dim, keepdim)


def _median(skips_nan: bool, x: Array, dim: int, keepdim: bool) -> Picked:
    count = (~jnp.isnan(x)).sum(dim, keepdims=True)
    rank = jnp.maximum(count - 1, 0) // 2
    rank = rank if skips_nan else jnp.where(count < x.shape[dim], count, rank)
    return _pick(x, jnp.take_along_axis(_order(x, dim), rank, dim), dim, keepdim)


def _median_of_all(skips_nan: bool, x: Array) -> Array:
    """Here equals share the gradient."""
    value = _median(skips_nan, lax.stop_gradient(x).ravel(), 0, False)[0]
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return value
    change = jnp.where(jnp.isfinite(x), x - lax.stop_gradient(x), 0)
    return value + (change * (x == value)).sum() / jnp.maximum((x == value).sum(), 1)


def _mode(x: Array, dim: int, keepdim: bool) -> Picked:
    """The least of the commonest values, at its last place."""
    order = _order(x, dim)
    ranked = jnp.take_along_axis(lax.stop_gradient(x), order, dim)
    places = lax.broadcasted_iota(np.int32, x.shape, axis_of(x, dim))
    starts = lax.cummax(jnp.where(ranked != jnp.roll(ranked, 1, dim), places, 0), axis_of(x, dim))
    end = jnp.argmax(places - starts, dim, keepdims=True)
    return _pick(x, jnp.take_along_axis(order, end, dim), dim, keepdim)


def _running_extreme(beats: Function, x: Array, dim: int) -> Picked:
    def later(old: Picked, new: Picked) -> Any:
        wins = beats(new[0], old[0]) | jnp.isnan(new[0])
        return jax.tree.map(functools.partial(jnp.where, wins), new, old)

    axis = axis_of(x, dim)
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    return _pick(x, lax.associative_scan(later, (lax.stop_gradient(x), places), axis=axis)[1], axis)


aten_rules(
    {
        "argsort": _order,
        "cummax": functools.partial(_running_extreme, jnp.greater_equal),
        "cummin": functools.partial(_running_extreme, jnp.less_equal),
        "kthvalue": _kth,
        "max.dim": functools.partial(_extreme, jnp.argmax),
        "median.dim": functools.partial(_median, False),
        "median.default": functools.partial(_median_of_all, False),
        "min.dim": functools.partial(_extreme, jnp.argmin),
        "mode": _mode,
        "msort": lambda x: _sort(x, 0)[0],
        "nanmedian.dim": functools.partial(_median, True),
        "nanmedian.default": functools.partial(_median_of_all, True),
        "sort": _sort,
        "topk": _top,
        "argmax": lambda x, dim, keepdim: as_long(jnp.argmax(x, dim, keepdims=keepdim)),
        "argmin": lambda x, dim, keepdim: as_long(jnp.argmin(x, dim, keepdims=keepdim)),
    },
    scalars_as_vectors,
)


def _quantile(
    skips_nan: bool, x: Array, q: Operand, dim: int | None, keepdim: bool, interpolation: str
) -> Array:
    axes, q = axes_of(x, dim), cast(q, x.dtype)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i not in axes]
    x = _sort(x.ravel() if dim is None or not x.ndim else jnp.moveaxis(x, dim, -1))[0]
    count = (~jnp.isnan(x)).sum(-1, keepdims=True)
    rank = q.ravel() * jnp.maximum(count - 1, 0)
    rank = rank if skips_nan else jnp.where(count < x.shape[-1], x.shape[-1] - 1, rank)
    low, high, nearest = (
        jnp.take_along_axis(x, whole(rank).astype(np.int32), -1)
        for whole in (jnp.floor, jnp.ceil, jnp.round)
    )
    between = low + (high - low) * (0.5 if interpolation == "midpoint" else rank % 1)
    result = {"lower": low, "higher": high, "nearest": nearest}.get(interpolation, between)
    return jnp.moveaxis(result, -1, 0).reshape((*q.shape, *shape))


aten_rules(
    {
        "nanquantile": functools.partial(_quantile, True),
        "quantile": functools.partial(_quantile, False),
    }
)


@torch_rule("aten.searchsorted")
def _search(
    edges: Array,
    x: Operand,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    edges = edges if sorter is None else jnp.take_along_axis(edges, sorter, -1)
    search = functools.partial(
        jnp.searchsorted,
        side="right" if right or side == "right" else "left",
        method="compare_all" if edges.shape[-1] <= 256 else "scan_unrolled",
    )
    for _ in range(edges.ndim - 1):
        search = jax.vmap(search)
    return cast(search(*promoted(edges, x)), np.int32 if out_int32 else np.int64)


@torch_rule("aten.bucketize")
def _bucketize(x: Operand, edges: Array, out_int32: bool, right: bool) -> Array:
    return _search(edges, x, out_int32, right)


@torch_rule("aten.histc")
def _histogram(x: Array, bins: int, low: Operand, high: Operand) -> Array:
    values = lax.stop_gradient(x).ravel().astype(jnp.promote_types(x.dtype, np.float32))
    low, high = cast(low, values.dtype), cast(high, values.dtype)
    if x.size:
        is_open = low == high
        low, high = jnp.where(is_open, values.min(), low), jnp.where(is_open, values.max(), high)
    low, high = low - (low == high), high + (low == high)
    places = jnp.minimum(((values - low) * bins / (high - low)).astype(np.int32), bins - 1)
    places = jnp.where((values >= low) & (values <= high), places, bins)
    return jnp.zeros(bins, np.int32).at[places].add(1, mode="drop").astype(x.dtype)


@torch_rule("aten.bincount")
def _count_each(x: Array, weights: Array | None, length: int) -> Array:
    """PyTorch would lengthen the result for a value of `length` or more. Here that is invalid."""
    if not length:
        raise Unsupported("The size of the result depends on data. Pass it as minlength.")
    counts = jnp.bincount(x, None if weights is None else floating(weights), length=length)
    return jnp.where(((x < 0) | (x >= length)).any(), invalid(counts.dtype), counts)


@torch_rule("aten.nonzero_static")
def _nonzero_places(x: Array, size: int, fill_value: int) -> Array:
    if not x.ndim or not x.size:
        return jnp.full((size, x.ndim), fill_value, held(np.int64))
    return jnp.argwhere(x, size=size, fill_value=fill_value)
