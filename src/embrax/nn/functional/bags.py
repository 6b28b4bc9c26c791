"""Sums, means and maxima over bags of an embedding's rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import widen
from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.faults import require_valid
from embrax.nn.functional.embeddings import as_indices, as_integers, embedding
from embrax.nn.functional.operands import as_floating

__all__ = ["embedding_bag"]


def require_bag_mode(mode: str, scale_grad_by_freq: bool) -> str:
    if require_choice("mode", mode, ("sum", "mean", "max")) == "max" and scale_grad_by_freq:
        raise ConfigError("scale_grad_by_freq needs mode 'sum' or 'mean', but got 'max'.")
    return mode


def _bags(
    shape: tuple[int, ...], offsets: Array | None, include_last_offset: bool
) -> tuple[Array, int, Array]:
    """The bag of each index, the number of bags, and whether the offsets are sound."""
    if len(shape) != (2 if offsets is None else 1):
        given = "without" if offsets is None else "and"
        raise ShapeError(
            "embedding_bag takes a matrix with a bag in each row, or a vector and the offsets at "
            f"which its bags start, but got shape {shape} {given} offsets."
        )
    if offsets is None:
        return jnp.arange(shape[0]).repeat(shape[1]), shape[0], jnp.bool_(True)
    starts = as_integers(offsets, "offsets")
    if starts.ndim != 1 or starts.shape[0] < bool(include_last_offset):
        raise ShapeError(
            "offsets must be a vector, and with include_last_offset not an empty one, "
            f"but got shape {starts.shape}."
        )
    xp = jnp if isinstance(starts, jax.Array) else np
    is_in_order = xp.concatenate([starts[:1] == 0, starts[1:] >= starts[:-1]])
    valid = is_in_order & (starts <= shape[0])
    require_valid(
        valid,
        starts,
        f"offsets must start at 0, never fall, and not exceed the {shape[0]} indices, but hold "
        "{}. Each is the place where a bag starts, and not its length.",
    )
    bags = jnp.zeros(shape, jnp.int32).at[starts[1:]].add(1, mode="drop").cumsum()
    return bags, starts.shape[0] - bool(include_last_offset), valid.all()


def _maxima(rows: Array, bags: Array, count: int) -> Array:
    """Only the first of equal values gets a gradient. NaN wins, and an empty bag gives zeros."""
    size = rows.shape[0]
    if 0 in (size, count):
        return jnp.zeros((count, rows.shape[1]), rows.dtype)
    rank = jax.lax.stop_gradient(jnp.where(jnp.isnan(rows), jnp.inf, rows))
    best = jnp.take(jax.ops.segment_max(rank, bags, count), bags, 0, mode="clip")
    places = jnp.where(rank == best, jnp.arange(size)[:, None], size)
    winners = jnp.minimum(jax.ops.segment_min(places, bags, count), size)
    return jnp.take_along_axis(rows, winners, 0, mode="fill", fill_value=0)


def embedding_bag(
    input: Array,
    weight: Array,
    offsets: Array | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Array:
    """The sum, mean or maximum of the rows of `weight` that each bag names.

    Shapes: `(bags, length) -> (bags, dim)`, or a vector of indices and the `offsets` at which its
    bags start. `padding_idx` is left out of every bag, and an empty bag gives zeros.

    >>> table = jnp.array([[1.0], [2.0], [6.0]])
    >>> embedding_bag(jnp.array([0, 1, 2]), table, jnp.array([0, 1]))
    Array([[1.],
           [4.]], dtype=float32)
    """
    require_bag_mode(mode, scale_grad_by_freq)
    input = as_integers(input, "input")
    bags, count, is_sound = _bags(input.shape, offsets, include_last_offset)
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    found = embedding(input.ravel(), weight, *options)
    rows = widen(found)
    if per_sample_weights is not None:
        shares = as_floating(per_sample_weights, "per_sample_weights")
        if mode != "sum":
            raise ConfigError(f"per_sample_weights needs mode='sum', but got {mode!r}.")
        if shares.shape != input.shape:
            raise ShapeError(
                f"per_sample_weights must have the input's shape {input.shape}, "
                f"but got {shares.shape}."
            )
        rows = rows * shares.reshape(-1, 1)
    if padding_idx is not None:
        is_padding = as_indices(input.ravel(), len(weight), "input") == padding_idx % len(weight)
        bags = jnp.where(is_padding, count, bags)
    output = _maxima(rows, bags, count) if mode == "max" else jax.ops.segment_sum(rows, bags, count)
    if mode == "mean":
        sizes = jnp.bincount(bags, length=count + 1)[:count, None]
        output = output / jnp.maximum(sizes, 1).astype(output.dtype)
    return jnp.where(is_sound, output, jnp.nan).astype(found.dtype)
