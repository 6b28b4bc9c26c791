"""Hinge losses over the scores of classes."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array
from embrax.core.checks import require_choice
from embrax.core.errors import ShapeError
from embrax.core.symbolic import is_symbolic
from embrax.kernels.portable.chunks import ChunkSizes, map_rows
from embrax.nn.functional.losses.categorical import label_weights
from embrax.nn.functional.losses.operands import (
    as_target,
    class_weights,
    one_hot,
    pick,
    poison,
    read_labels,
    require_number,
    result_dtype,
    same_shape,
    widen_to,
)
from embrax.nn.functional.losses.reduction import Loss, choose_reduction, reduce_losses
from embrax.nn.results import array_or_mean

_PAIRS_IN_A_CHUNK = 2**24


@array_or_mean
def multi_margin_loss(
    input: Array,
    target: Array,
    p: int = 1,
    margin: float = 1.0,
    weight: Array | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """`weight[y] / C` times the sum over `i != y` of `max(0, margin - input[y] + input[i]) ** p`.

    Shapes: `(N, C), (N,)`, or `(C,), ()`. A mean is over the samples, with or without `weight`.
    """
    reduction = choose_reduction(reduction, size_average, reduce)
    require_choice("p", p, (1, 2))
    margin = require_number("margin", margin)
    scores = _as_rows(as_array(input))
    count, classes = scores.shape
    shape = as_target(target).shape
    if shape != (count,) and (shape, count) != ((), 1):
        raise ShapeError(f"target must have one label for each of {count} rows, but got {shape}.")
    weight = class_weights(weight, classes)
    dtype = result_dtype(scores, weight)
    (scores,) = widen_to(dtype, scores)
    labels = read_labels(target, classes)
    index = labels.index.reshape(count)
    gaps = _positive(margin - pick(scores, index, 1)[:, None] + scores)
    losses = jnp.where(one_hot(index, classes, 1), 0, gaps ** int(p)).mean(1).reshape(shape)
    return reduce_losses(losses * label_weights(labels, weight, scores.dtype), reduction, dtype)


@array_or_mean
def multilabel_margin_loss(
    input: Array,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """The sum of `max(0, 1 - input[y] + input[i]) / C` over labels `y` and other classes `i`.

    Shapes: both `(N, C)`, or both `(C,)`. A row of `target` lists labels, up to its first -1.
    """
    reduction = choose_reduction(reduction, size_average, reduce)
    input, _ = same_shape(input=input, target=as_target(target))
    dtype = result_dtype(input)
    (scores,) = widen_to(dtype, _as_rows(input))
    classes = scores.shape[1]
    labels = read_labels(target, classes, -1, "the end marker")
    index, counted, valid = (part.reshape(scores.shape) for part in labels)
    listed = jnp.cumsum(~counted, 1) == 0
    size = 1 if is_symbolic(classes) else max(_PAIRS_IN_A_CHUNK // classes**2, 1)
    losses = map_rows(_pairwise_hinge, ChunkSizes(size, size), (scores, index, listed), None)
    losses = poison((valid | ~counted).all(1), losses)
    return reduce_losses(losses.reshape(input.shape[:-1]), reduction, dtype)


def _pairwise_hinge(rows: Any, _: None) -> Array:
    scores: Array = rows[0]
    index, listed = rows[1:]
    is_label = (one_hot(index, scores.shape[1], 2) & listed[:, :, None]).any(1)
    gaps = 1 - jnp.take_along_axis(scores, index, 1)[:, :, None] + scores[:, None]
    pairs = listed[:, :, None] & ~is_label[:, None]
    return jnp.where(pairs, _positive(gaps), 0).sum(1).mean(1)


def _positive(gap: Array) -> Array:
    """`max(0, gap)`, with no gradient at zero."""
    return jnp.where(gap <= 0, 0, gap)


def _as_rows(input: Array) -> Array:
    if input.ndim > 2 or input.shape[-1:] == (0,):
        raise ShapeError(f"input must have shape (N, C) or (C,) with C > 0, but got {input.shape}.")
    return jnp.atleast_2d(input)
