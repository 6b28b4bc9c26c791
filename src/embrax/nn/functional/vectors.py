"""Lengths and directions of vectors."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import widen
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.numerics.precision import for_sums
from embrax.nn.functional.operands import as_floating, require_dim, require_number

__all__ = ["cosine_similarity", "normalize", "pairwise_distance", "pdist"]


def vector_norm(x: Array, p: float, axes: tuple[int, ...]) -> Array:
    """The `p`-norm over `axes`, which keep size 1. Its gradient at zero is zero."""
    if p == 0:
        return jnp.where(jnp.isnan(x), x, x != 0).sum(axes, keepdims=True)
    size = x * jnp.sign(x)
    if p == math.inf:
        return size.max(axes, keepdims=True, initial=None if x.size else 0)
    if p == -math.inf:
        return size.min(axes, keepdims=True, initial=None if x.size else 0)

    def power(base: Array, exponent: float) -> Array:
        at_zero = 0.0 if exponent > 0 else math.inf
        return jnp.where(base == 0, at_zero, jnp.where(base == 0, 1, base) ** exponent)

    return power((x * x if p == 2 else power(size, p)).sum(axes, keepdims=True), 1 / p)


def normalize(
    input: Array,
    p: float = 2.0,
    dim: int | Sequence[int] = 1,
    eps: float = 1e-12,
    out: None = None,
) -> Array:
    """Divides each vector along `dim` by its `p`-norm, or by `eps` where that is larger.

    >>> normalize(jnp.array([[3.0, 4.0]]))
    Array([[0.6, 0.8]], dtype=float32)
    """
    if out is not None:
        raise ConfigError("out must be None, as JAX arrays are immutable. Use the returned array.")
    input, eps = for_sums(as_floating(input)), require_number("eps", eps, 0)
    axes = tuple(require_dim(d, input.shape) for d in (dim if isinstance(dim, Sequence) else [dim]))
    if not axes or len(set(axes)) != len(axes):
        raise ConfigError(f"dim must name one or more different axes, but got {dim}.")
    x = widen(jnp.atleast_1d(input))
    norm = vector_norm(x, require_number("p", p), axes)
    return (x / jnp.where(norm < eps, eps, norm)).astype(input.dtype).reshape(input.shape)


def _common_shape(x1: Array, x2: Array) -> tuple[int, ...]:
    try:
        return tuple(jnp.broadcast_shapes(x1.shape, x2.shape))
    except ValueError:
        raise ShapeError(
            f"x1 and x2 must broadcast together, but got shapes {x1.shape} and {x2.shape}."
        ) from None


def cosine_similarity(x1: Array, x2: Array, dim: int = 1, eps: float = 1e-8) -> Array:
    """The cosine between vectors along `dim`, after broadcasting. Lengths count as `eps` or more.

    Shapes: `(..., D, ...), (..., D, ...) -> (..., ...)`.
    """
    x1, x2, eps = as_floating(x1, "x1"), as_floating(x2, "x2"), require_number("eps", eps, 0)
    shape = _common_shape(x1, x2)
    axis, dtype = require_dim(dim, shape), jnp.result_type(for_sums(x1), x2)

    def direction(x: Array) -> Array:
        x = widen(jnp.broadcast_to(x, shape or (1,)).astype(dtype))
        norm = vector_norm(x, 2, (axis,))
        # PyTorch raises a short length to eps without cutting its gradient.
        return x / (norm + jax.lax.stop_gradient(jnp.maximum(eps - norm, 0)))

    return (direction(x1) * direction(x2)).sum(axis).astype(dtype)


def pairwise_distance(
    x1: Array, x2: Array, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Array:
    """The `p`-norm of `x1 - x2 + eps` along the last axis, after broadcasting.

    Shapes: `(..., D), (..., D) -> (...)`, or `(..., 1)` with `keepdim`.
    """
    x1, x2 = as_floating(x1, "x1"), as_floating(x2, "x2")
    shape, dtype = _common_shape(x1, x2), jnp.result_type(for_sums(x1), x2)
    gaps = jnp.atleast_1d(widen(x1) - widen(x2) + require_number("eps", eps))
    norm = vector_norm(gaps, require_number("p", p), (-1,)).astype(dtype)
    return norm if keepdim and shape else norm[..., 0]


def pdist(input: Array, p: float = 2.0) -> Array:
    """The `p`-norm distance between each row and each later one.

    Shapes: `(N, D) -> (N * (N - 1) / 2,)`.

    >>> pdist(jnp.array([[0.0], [1.0], [5.0]]))
    Array([1., 5., 4.], dtype=float32)
    """
    input, p = for_sums(as_floating(input)), require_number("p", p, 0)
    if input.ndim != 2:
        raise ShapeError(f"pdist takes a matrix (N, D), but got shape {input.shape}.")
    first, second = np.triu_indices(len(input), 1)
    rows = widen(input)
    return vector_norm(rows[first] - rows[second], p, (1,))[:, 0].astype(input.dtype)
