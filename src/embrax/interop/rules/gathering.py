"""Reading at indices. An index out of range reads NaN, or an integer dtype's furthest value."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.forward.faults import require_valid
from embrax.interop.rules.operands import as_long, axis_of, cast
from embrax.interop.runtime.table import Unsupported, torch_rule
from embrax.nn import functional as F


def is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (np.bool_, np.uint8)


def in_range(index: Array, size: int, lowest: int | None = None) -> Array:
    """Refuses an index past either end of an axis. For the rest, says which are in range."""
    index, lowest = as_long(index), -size if lowest is None else lowest
    valid: Array = (index >= lowest) & (index < size)
    require_valid(valid, index, f"The index {{}} is out of range for an axis of size {size}.")
    return valid


def unwrapped(index: Array, size: int) -> Array:
    """For operators that refuse negative indices: those are put out of range."""
    in_range(index, size, 0)
    return jnp.where(index < 0, size, as_long(index))


@torch_rule("aten.index", "aten._unsafe_index")
def _index(x: Array, indices: Sequence[Array | None]) -> Array:
    if any(map(is_mask, indices)):
        raise Unsupported(
            "The shape of x[mask] depends on the mask's values. Keep the shape, with torch.where."
        )
    for index, size in zip(indices, x.shape, strict=False):
        if index is not None:
            in_range(index, size)
    return x.at[tuple(slice(None) if i is None else i for i in indices)].get(mode="fill")


@torch_rule("aten.index_select")
def _index_select(x: Array, dim: int, index: Array) -> Array:
    if not x.ndim:
        return _index_select(x[None], 0, index).reshape(())
    return jnp.take(x, unwrapped(index.ravel(), x.shape[dim]), dim, mode="fill")


@torch_rule("aten.gather")
def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:
        return jnp.zeros(index.shape, x.dtype)
    shape, x, index = index.shape, jnp.atleast_1d(x), jnp.atleast_1d(index)
    axis = axis_of(x, dim)
    x = x[tuple(slice(None if i == axis else size) for i, size in enumerate(index.shape))]
    return jnp.take_along_axis(x, unwrapped(index, x.shape[axis]), axis, mode="fill").reshape(shape)


@torch_rule("aten.take")
def _take(x: Array, index: Array) -> Array:
    in_range(index, x.size)
    return jnp.take(x.ravel(), index, mode="fill")


@torch_rule("aten.take_along_dim")
def _take_along(x: Array, index: Array, dim: int | None) -> Array:
    if dim is None:
        return _gather(x.ravel(), 0, index.ravel())
    in_range(index, x.shape[dim])
    return jnp.take_along_axis(x, index, dim, mode="fill")


@torch_rule("aten.one_hot")
def _one_hot(x: Array, classes: Any) -> Array:
    if not isinstance(classes, int) or classes == -1:
        raise Unsupported("The size of the result depends on data. Pass a number as num_classes.")
    return F.one_hot(x, classes)


@torch_rule("aten.embedding")
def _embedding(
    weight: Array, index: Array, padding: int, by_frequency: bool, sparse: bool
) -> Array:
    """A sparse gradient has the same values as a dense one."""
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        return jnp.take(weight, unwrapped(index, len(weight)), 0, mode="fill")
    padding_idx = None if padding == -1 else padding
    return F.embedding(index, weight, padding_idx, scale_grad_by_freq=by_frequency)


@torch_rule("aten.embedding_renorm")
def _shorten_rows(weight: Array, index: Array, max_norm: float, p: float) -> Array:
    is_read = jnp.zeros(len(weight), bool).at[index].set(True, mode="drop")
    shortened = F.embedding(jnp.arange(len(weight)), weight, max_norm=max_norm, norm_type=p)
    return jnp.where(is_read[:, None], shortened, weight)


@torch_rule("aten.embedding_bag")
def _embedding_bag(
    weight: Array,
    index: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Array | None,
    include_last_offset: bool,
    padding: int | None = None,
) -> tuple[Array, None, None, None]:
    """The last three results serve only PyTorch's own backward pass."""
    if by_frequency:
        raise Unsupported("scale_grad_by_freq is not supported for bags.")
    count, rows = len(offsets) - include_last_offset, F.embedding(index, weight)
    bags = jnp.searchsorted(offsets, jnp.arange(len(index)), side="right") - 1
    if padding is not None:
        bags = jnp.where(index == padding % len(weight), count, bags)
    sizes = jax.ops.segment_sum(jnp.ones_like(bags), bags, count)[:, None]
    if mode == 2:
        fixed = lax.stop_gradient(rows)
        peaks = jax.ops.segment_max(fixed, bags, count)
        is_peak = (fixed == peaks[bags]) | jnp.isnan(fixed)
        places = jnp.where(is_peak, jnp.arange(len(index))[:, None], len(index))
        first = jax.ops.segment_min(places, bags, count)
        return jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0), None, None, None
    totals = jax.ops.segment_sum(rows if factors is None else rows * factors[:, None], bags, count)
    return totals / cast(jnp.maximum(sizes, 1), totals.dtype) if mode else totals, None, None, None


@torch_rule("aten._embedding_bag")
def _private_embedding_bag(*args: Any) -> tuple[Array, None, None, None]:
    """Here a `padding_idx` of -1 means none, and not the last row."""
    return _embedding_bag(*args[:-1]) if args[-1] == -1 else _embedding_bag(*args)
