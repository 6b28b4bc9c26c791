"""Looking up rows by index. No index is ever wrapped or clamped."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, is_half, widen
from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.faults import require_valid
from embrax.core.forward.replicas import across_replicas
from embrax.core.tracing import is_traced
from embrax.nn.functional.operands import as_floating, require_number
from embrax.nn.functional.vectors import vector_norm

__all__ = ["embedding", "one_hot"]


def as_integers(value: Any, name: str) -> Any:
    """`value` as a JAX or NumPy array of integers, none of them narrowed yet."""
    if not isinstance(value, jax.Array):
        value = (
            jnp.asarray(value) if any(map(is_traced, jax.tree.leaves(value))) else np.asarray(value)
        )
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise ShapeError(f"{name} must hold integer indices, but has dtype {value.dtype}.")
    return value


def as_indices(value: Any, size: int, name: str) -> Array:
    """Indices into `size` rows. One out of range is an error, and if traced becomes `size`."""
    value = as_integers(value, name)
    is_split = isinstance(value, jax.Array) and not (is_traced(value) or value.is_fully_addressable)
    for part in [shard.data for shard in value.addressable_shards] if is_split else [value]:
        part = part if is_traced(part) else np.asarray(part)
        require_valid(
            (part >= 0) & (part <= min(size - 1, np.iinfo(part.dtype).max)),
            part,
            f"{name} holds the index {{}}, which is out of range: with {size} entries, indices go "
            f"from 0 to {size - 1}.",
        )
    indices = as_array(value, name)
    indices = indices.astype(jnp.int64 if indices.dtype.itemsize == 8 else jnp.int32)
    return jnp.where((indices < 0) | (indices >= size), size, indices)


def check_options(
    rows: int, padding_idx: int | None, max_norm: float | None, norm_type: float, sparse: bool
) -> int | None:
    """Checks an embedding's settings, and gives `padding_idx` counted from the front."""
    if sparse:
        raise ConfigError("sparse=True is not supported: JAX's gradients are dense. Leave it out.")
    if max_norm is not None:
        require_number("max_norm", max_norm, 0)
    require_number("norm_type", norm_type)
    if padding_idx is None:
        return None
    if not isinstance(padding_idx, numbers.Integral) or not -rows <= padding_idx < rows:
        raise ConfigError(
            f"padding_idx must be a whole number from {-rows} to {rows - 1}, "
            f"but got {padding_idx!r}."
        )
    return int(padding_idx) % rows


def _rows(weight: Array, indices: Array) -> Array:
    return jnp.take(weight, indices, axis=0, mode="fill", fill_value=np.nan)


@jax.custom_jvp
def _half_rows(weight: Array, indices: Array) -> Array:
    """`_rows`, where the gradients of a row that is read many times add up in float32."""
    return _rows(weight, indices)


@_half_rows.defjvp
def _half_rows_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    weight, indices = primals
    slopes = jnp.take(widen(tangents[0]), indices, axis=0, mode="fill", fill_value=0)
    return _half_rows(weight, indices), slopes.astype(weight.dtype)


@jax.custom_jvp
def _scaled(rows: Array, factor: Array, slope: Array) -> Array:
    """`rows * factor`, differentiated as if it were `rows * slope`."""
    return rows * factor


@_scaled.defjvp
def _scaled_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _scaled(*primals), tangents[0] * primals[2]


def _frequencies(indices: Array, size: int) -> Array:
    """How often each of `indices` occurs in the whole batch."""
    counts = jnp.bincount(indices.ravel(), length=size + 1)
    return across_replicas(counts, "sum")[indices]


def embedding(
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """The rows of `weight` that `input` names. Shapes: `(...), (rows, dim) -> (..., dim)`.

    An index out of range is an error, or under `jax.jit` a row of NaN. The row `padding_idx`
    gets no gradient. Rows longer than `max_norm` come out shortened to it; `weight` stays as it is.
    """
    weight = as_floating(weight, "weight")
    if weight.ndim != 2 or not len(weight):
        raise ShapeError(f"weight must be a matrix with rows, but got shape {weight.shape}.")
    padding_idx = check_options(len(weight), padding_idx, max_norm, norm_type, sparse)
    indices = as_indices(input, len(weight), "input")
    rows = (_half_rows if is_half(weight) else _rows)(weight, indices)
    if max_norm is not None or scale_grad_by_freq:
        rows = widen(rows)
        factor = slope = jnp.ones((*indices.shape, 1), rows.dtype)
        if max_norm is not None:
            norm = vector_norm(jax.lax.stop_gradient(rows), norm_type, (-1,))
            factor = jnp.where(norm > max_norm, max_norm / (norm + 1e-7), 1)
        if scale_grad_by_freq:
            slope = slope / _frequencies(indices, len(weight))[..., None]
        rows = _scaled(rows, factor, slope).astype(weight.dtype)
    if padding_idx is not None:
        rows = jnp.where((indices == padding_idx)[..., None], jax.lax.stop_gradient(rows), rows)
    return rows


def one_hot(tensor: Array, num_classes: int = -1) -> Array:
    """Integer rows with a 1 at each index. Shapes: `(...) -> (..., num_classes)`.

    `num_classes=-1` is one more than the largest index. An index out of range is an error. Under
    `jit` it gives a row of the most negative integer, since integers have no NaN.

    >>> one_hot(jnp.array([2, 0]))
    Array([[0, 0, 1],
           [1, 0, 0]], dtype=int32)
    """
    tensor = as_integers(tensor, "tensor")
    if num_classes == -1:
        if is_traced(tensor) or not tensor.size:
            raise ConfigError(
                "one_hot cannot infer num_classes from traced or empty indices. Pass num_classes."
            )
        num_classes = max(int(np.asarray(tensor).max()), 0) + 1
    indices = as_indices(tensor, require_positive("num_classes", num_classes), "tensor")
    rows = jax.nn.one_hot(indices, num_classes, dtype=jax.dtypes.canonicalize_dtype(np.int64))
    return jnp.where((indices == num_classes)[..., None], np.iinfo(rows.dtype).min, rows)
