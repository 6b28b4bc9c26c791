"""The mathematics of weight normalisation and spectral normalisation, in at least float32."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import widen
from embrax.nn.functional.vectors import normalize, vector_norm


def _slice_norms(weight: Array, dim: int | None) -> Array:
    norms = vector_norm(widen(weight), 2, tuple(x for x in range(weight.ndim) if x != dim))
    return norms.reshape(()) if dim is None else norms


def magnitudes(weight: Array, dim: int | None) -> Array:
    """The length of each slice along `dim`, or with `None` that of the whole."""
    return _slice_norms(weight, dim).astype(weight.dtype)


def with_magnitudes(direction: Array, magnitude: Array, dim: int | None) -> Array:
    """`direction`, scaled to these `magnitudes`. A slice of zeros stays one."""
    norms = _slice_norms(direction, dim)
    scale = widen(magnitude) / jnp.where(norms == 0, 1, norms)
    return (widen(direction) * scale).astype(jnp.result_type(direction, magnitude))


def as_matrix(weight: Array, dim: int) -> Array:
    """A row for each slice along `dim`."""
    rows = jnp.moveaxis(widen(weight), dim, 0)
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.matmul(matrix, vector, precision="highest")


def power_iteration(matrix: Array, right: Array, steps: int, eps: float) -> tuple[Array, Array]:
    """The leading left and right singular vectors, estimated from a guess at the right one."""
    matrix, right = jax.lax.stop_gradient(matrix), widen(right)
    for _ in range(steps):
        left = normalize(_times(matrix, right), dim=0, eps=eps)
        right = normalize(_times(matrix.T, left), dim=0, eps=eps)
    return left, right


def over_singular_value(weight: Array, left: Array, right: Array, dim: int) -> Array:
    """`weight`, divided by the singular value that goes with these vectors."""
    value = (widen(left) * _times(as_matrix(weight, dim), widen(right))).sum()
    return (widen(weight) / value).astype(weight.dtype)
