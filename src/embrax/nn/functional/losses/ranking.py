"""Losses over pairs and triplets."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array
from embrax.core.errors import ShapeError
from embrax.nn.functional.losses.operands import (
    check_signs,
    poison,
    require_number,
    result_dtype,
    stretch,
    widen_to,
)
from embrax.nn.functional.losses.reduction import Loss, choose_reduction, reduce_losses
from embrax.nn.results import array_or_mean


@array_or_mean
def margin_ranking_loss(
    input1: Array,
    input2: Array,
    target: Array,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """`max(0, margin - target * (input1 - input2))`. All have one rank, and broadcast."""
    reduction = choose_reduction(reduction, size_average, reduce)
    margin = require_number("margin", margin)
    arrays = _same_rank(input1=input1, input2=input2, target=target)
    dtype = result_dtype(*arrays)
    input1, input2, target = widen_to(dtype, *arrays)
    return reduce_losses(_hinge(margin - target * (input1 - input2)), reduction, dtype)


@array_or_mean
def hinge_embedding_loss(
    input: Array,
    target: Array,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """`input` where `target` is 1, and `max(0, margin - input)` where it is -1."""
    reduction = choose_reduction(reduction, size_average, reduce)
    margin = require_number("margin", margin)
    input, target = as_array(input), as_array(target, "target")
    dtype = result_dtype(input)
    (input,) = widen_to(dtype, input)
    return reduce_losses(_by_sign(target, input, _hinge(margin - input)), reduction, dtype)


@array_or_mean
def cosine_embedding_loss(
    input1: Array,
    input2: Array,
    target: Array,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """`1 - cos` where `target` is 1, and `max(0, cos - margin)` where it is -1.

    Shapes: `(N, D), (N, D), (N,)`, or `(D,), (D,), ()`.
    """
    reduction = choose_reduction(reduction, size_average, reduce)
    margin = require_number("margin", margin)
    arrays, target = _same_rank(input1=input1, input2=input2), as_array(target, "target")
    shape1, shape2 = (array.shape for array in arrays)
    if target.ndim > 1 or len(shape1) != target.ndim + 1 or shape1[-1] != shape2[-1]:
        raise ShapeError(
            "input1, input2 and target must have shapes (N, D), (N, D), (N,) or (D,), (D,), (), "
            f"but got {shape1}, {shape2}, {target.shape}."
        )
    dtype = result_dtype(*arrays)
    a, b = widen_to(dtype, *arrays)
    norm_a, norm_b = (jnp.sqrt(jnp.square(x).sum(-1) + 1e-12) for x in (a, b))
    cosine = (a * b).sum(-1) / (norm_a * norm_b)
    return reduce_losses(_by_sign(target, 1 - cosine, _hinge(cosine - margin)), reduction, dtype)


@array_or_mean
def triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """The triplet loss for the distance `norm(a - b + eps, p)` along the last axis."""
    distance = functools.partial(
        _distance, p=require_number("p", p, 0, strict=True), eps=require_number("eps", eps)
    )
    reduction = choose_reduction(reduction, size_average, reduce)
    return _triplet(anchor, positive, negative, distance, margin, swap, reduction)


@array_or_mean
def triplet_margin_with_distance_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    *,
    distance_function: Callable[[Array, Array], Array] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Loss:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`. `d` is Euclidean by default.

    With `swap`, the distance to `negative` is from the nearer of `anchor` and `positive`.
    """
    distance = _distance if distance_function is None else distance_function
    return _triplet(anchor, positive, negative, distance, margin, swap, choose_reduction(reduction))


def _triplet(
    anchor: Array,
    positive: Array,
    negative: Array,
    distance: Callable[[Array, Array], Array],
    margin: float,
    swap: bool,
    reduction: str,
) -> Loss:
    margin = require_number("margin", margin, 0, strict=True)
    arrays = _same_rank(anchor=anchor, positive=positive, negative=negative)
    dtype = result_dtype(*arrays)
    anchor, positive, negative = widen_to(dtype, *arrays)
    far = distance(anchor, negative)
    if swap:
        far = jnp.minimum(far, distance(positive, negative))
    return reduce_losses(_hinge(margin + distance(anchor, positive) - far), reduction, dtype)


def _distance(a: Array, b: Array, p: float = 2.0, eps: float = 1e-6) -> Array:
    gaps = jnp.abs(jnp.atleast_1d(a - b + eps))
    if p == math.inf:
        return gaps.max(-1, initial=0)
    return _power(_power(gaps, p).sum(-1), 1 / p)


def _power(base: Array, exponent: float) -> Array:
    """`base ** exponent`, with no gradient at zero."""
    return jnp.where(base == 0, 0, jnp.where(base == 0, 1, base) ** exponent)


def _hinge(gap: Array) -> Array:
    """`max(0, gap)`, with the whole gradient at zero."""
    return jnp.where(gap < 0, 0, gap)


def _by_sign(target: Array, alike: Array, unlike: Array) -> Array:
    signs = stretch("target", target, alike)
    return poison(check_signs(signs), jnp.where(signs == 1, alike, unlike))


def _same_rank(**named: Any) -> list[Array]:
    arrays = [as_array(value, name) for name, value in named.items()]
    shapes = [array.shape for array in arrays]
    ranks = {len(shape) for shape in shapes}
    if len(ranks) > 1 or any(len(set(sizes) - {1}) > 1 for sizes in zip(*shapes, strict=True)):
        raise ShapeError(
            f"{', '.join(named)} must have the same rank, and sizes that are equal or 1, "
            f"but got {', '.join(map(str, shapes))}."
        )
    return arrays
