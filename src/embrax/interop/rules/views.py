"""Operators whose result shares its input's memory in PyTorch. Each is linear."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.forward.faults import require_valid
from embrax.core.symbolic import is_symbolic, surely_exceeds
from embrax.core.tracing import is_traced
from embrax.interop.rules.operands import Dims, Ints, Operand, axes_of, axis_of, invalid, known
from embrax.interop.runtime.table import aten_rules, torch_rule


def _reshape(x: Array, shape: Ints) -> Array:
    return x.reshape([known(size, "A size") for size in shape])


def _flatten(x: Array, start: int, end: int) -> Array:
    start, end = axis_of(x, start), axis_of(x, end) + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])


def _unflatten(x: Array, dim: int, sizes: Ints) -> Array:
    axis = axis_of(x, dim)
    sizes = tuple(x.shape[axis] // -math.prod(sizes) if size == -1 else size for size in sizes)
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def _squeeze(x: Array, dims: Dims = None) -> Array:
    return x if dims == () else x.squeeze([i for i in axes_of(x, dims) if x.shape[i] == 1])


def _expand(x: Array, sizes: Ints, implicit: bool = False) -> Array:
    shape = [known(size, "A size") for size in sizes]
    return jnp.broadcast_to(
        x, [x.shape[i - len(shape)] if size == -1 else size for i, size in enumerate(shape)]
    )


def bounds(size: int, start: Operand, end: Operand) -> tuple[int, int]:
    """Where a slice starts and ends on an axis of this size."""
    given = (None if x is None else known(x, "The bound of a slice") for x in (start, end))
    start, end, _ = slice(*given).indices(size)
    return start, max(start, end)


def _symbolic_slice(x: Array, axis: int, start: Any, end: Any) -> Array:
    """JAX cannot prove that the slice fits, so it is cut by padding, where a misfit shows."""
    size, margins = x.shape[axis], [(0, 0, 0)] * x.ndim
    given = (known(n, "The bound of a slice") for n in (start, end))
    start, end = (n + size if surely_exceeds(0, n) else n for n in given)
    margins[axis] = -start, (0 if surely_exceeds(end, size) else end - size), 0
    return lax.pad(x, invalid(x.dtype), margins)


def _slice(x: Array, dim: int, start: Operand, end: Operand, step: int = 1) -> Array:
    if is_symbolic(size := x.shape[dim], start, end):
        end = size if end is None or (not is_symbolic(end) and end >= 2**31 - 1) else end
        part = _symbolic_slice(x, axis_of(x, dim), 0 if start is None else start, end)
        return lax.slice_in_dim(part, None, None, step, axis_of(x, dim))
    start, end = bounds(x.shape[dim], start, end)
    return lax.slice_in_dim(x, start, end, min(step, max(end - start, 1)), axis_of(x, dim))


def _narrow(x: Array, dim: int, start: Operand, length: Operand) -> Array:
    axis, size, length = axis_of(x, dim), x.shape[dim], known(length, "The length of a slice")
    if is_symbolic(size, start, length) and not is_traced(start):
        first = start + size * surely_exceeds(0, start)
        return _symbolic_slice(x, axis, first, first + length)
    message = f"{length} from index {{}} on is out of range for axis {dim} of shape {x.shape}."
    begin = start + size * (start < 0)
    require_valid((begin >= 0) & (begin <= size - length), start, message)
    if is_traced(start):
        places = jnp.where(begin < 0, size, begin) + jnp.arange(length)
        return jnp.take(x, places, axis, mode="fill")
    first = int(begin)
    return lax.slice_in_dim(x, first, first + length, axis=axis)


def _select(x: Array, dim: int, index: Operand) -> Array:
    return _narrow(x, dim, index, 1).squeeze(dim)


def _split(x: Array, sizes: int | Ints, dim: int) -> tuple[Array, ...]:
    if not isinstance(sizes, tuple):
        whole, rest = divmod(x.shape[dim], max(known(sizes, "The size of a part"), 1))
        sizes = (sizes,) * whole + (rest,) * (rest > 0 or not whole)
    return tuple(lax.split(x, [known(n, "The size of a part") for n in sizes], axis_of(x, dim)))


def _chunk(x: Array, chunks: int, dim: int) -> tuple[Array, ...]:
    return _split(x, -(-x.shape[dim] // chunks) or (0,) * chunks, dim)


def _split_at(x: Array, places: Operand, dim: int) -> tuple[Array, ...]:
    if not np.ndim(places):
        count = known(places, "The number of parts")
        size, longer = divmod(x.shape[dim], count)
        return _split(x, tuple(size + (i < longer) for i in range(count)), dim)
    return tuple(_slice(x, dim, *pair) for pair in itertools.pairwise([0, *places, None]))


def _unbind(x: Array, dim: int) -> tuple[Array, ...]:
    return jnp.unstack(x, axis=dim) if x.shape[dim] else ()


@torch_rule("aten.diagonal", "aten.diagonal_copy", "aten.linalg_diagonal")
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    x = jnp.moveaxis(x, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    *lead, rows, columns = x.shape
    flat = x.reshape(*lead, rows * columns)
    return _slice(flat, -1, 0, min(rows, columns) * (columns + 1), columns + 1)


@torch_rule("aten.unfold", "aten.unfold_copy")
def windows(x: Array, dim: int, size: int, step: int) -> Array:
    """Windows along `dim`. Their elements are on a new last axis."""
    if not x.ndim:
        return x[None][:size]
    axis = axis_of(x, dim)
    count = (x.shape[axis] - size) // step + 1
    x = jnp.moveaxis(x, axis, -1)
    blocks = -(-size // step)
    if not 0 < blocks <= 16:
        return jnp.moveaxis(x[..., step * np.arange(count)[:, None] + np.arange(size)], -2, axis)
    # A window is a few neighbouring rows of the axis folded at every step.
    extra = (count + blocks - 1) * step - x.shape[-1]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(0, extra, 0)])
    rows = x.reshape(*x.shape[:-1], count + blocks - 1, step)
    joined = jnp.concatenate([rows[..., i : i + count, :] for i in range(blocks)], -1)
    return jnp.moveaxis(joined[..., :size], -2, axis)


def _at_least(function: Any) -> Any:
    return lambda x: tuple(map(function, x)) if isinstance(x, Sequence) else function(x)


aten_rules(
    {"atleast_1d": jnp.atleast_1d, "atleast_2d": jnp.atleast_2d, "atleast_3d": jnp.atleast_3d},
    _at_least,
)
aten_rules(
    {
        "alias alias_copy clone contiguous lift_fresh_copy positive": lambda x: x,
        "broadcast_tensors": lambda xs: tuple(
            jnp.broadcast_to(x, jnp.broadcast_shapes(*(x.shape for x in xs))) for x in xs
        ),
        "chunk unsafe_chunk": _chunk,
        "detach detach_copy": lax.stop_gradient,
        "dsplit": lambda x, places: _split_at(x, places, 2),
        "expand expand_copy broadcast_to": _expand,
        "expand_as": lambda x, other: jnp.broadcast_to(x, other.shape),
        "flatten": _flatten,
        "hsplit": lambda x, places: _split_at(x, places, min(x.ndim - 1, 1)),
        "mH adjoint matrix_H": lambda x: (x.mT if x.ndim else x).conj(),
        "mT": lambda x: x.mT if x.ndim else x,
        "movedim moveaxis": lambda x, old, new: jnp.moveaxis(x, old, new) if x.ndim else x,
        "narrow narrow_copy": _narrow,
        "permute permute_copy": jnp.transpose,
        "ravel": jnp.ravel,
        "select select_copy": _select,
        "slice slice_copy": _slice,
        "split split_copy unsafe_split split_with_sizes split_with_sizes_copy": _split,
        "squeeze squeeze_copy": _squeeze,
        "t t_copy numpy_T": lambda x: x.T,
        "tensor_split": _split_at,
        "transpose transpose_copy swapaxes swapdims": lambda x, i, j: (
            x.swapaxes(i, j) if x.ndim else x
        ),
        "unbind unbind_copy": _unbind,
        "unflatten": _unflatten,
        "unsqueeze unsqueeze_copy": jnp.expand_dims,
        "view.default view_copy.default reshape _unsafe_view": _reshape,
        "view_as reshape_as": lambda x, other: x.reshape(other.shape),
        "vsplit": lambda x, places: _split_at(x, places, 0),
    }
)
