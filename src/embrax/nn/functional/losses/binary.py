"""Losses over independent choices between two classes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array, is_floating
from embrax.core.errors import IndexRangeError, ShapeError
from embrax.nn.functional.losses.operands import (
    check_signs,
    check_values,
    optional,
    poison,
    result_dtype,
    same_shape,
    stretch,
    wide_dtype,
    widen_to,
)
from embrax.nn.functional.losses.reduction import Loss, choose_reduction, reduce_losses
from embrax.nn.results import array_or_mean


@array_or_mean
def binary_cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """The cross-entropy between probabilities of one shape. Logarithms stop at -100.

    `weight` broadcasts to that shape, and does not change what a mean divides by.
    """
    reduction = choose_reduction(reduction, size_average, reduce)
    input, target = same_shape(input=input, target=target)
    weight = optional(weight, "weight")
    dtype = result_dtype(input, weight, target)
    input, target = widen_to(dtype, input, target)
    wanted = "from 0 to 1 (for logits, use binary_cross_entropy_with_logits)"
    valid = check_values("input", input, ~((input < 0) | (input > 1)), wanted)
    losses = poison(valid & _check_targets(target), _floored_entropy(input, target))
    return reduce_losses(_weigh(losses, weight), reduction, dtype)


@array_or_mean
def binary_cross_entropy_with_logits(
    input: Array,
    target: Array,
    weight: Array | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Array | None = None,
) -> Loss:
    """The cross-entropy between `sigmoid(input)` and a `target` of the same shape.

    `weight` scales each loss, and `pos_weight` its positive term. Both broadcast to that shape.
    """
    reduction = choose_reduction(reduction, size_average, reduce)
    input, target = same_shape(input=input, target=target)
    weight, pos_weight = optional(weight, "weight"), optional(pos_weight, "pos_weight")
    dtype = result_dtype(input, weight, pos_weight, target)
    losses = _logit_entropy(input.astype(wide_dtype(dtype)), target, pos_weight)
    return reduce_losses(_weigh(losses, weight), reduction, dtype)


@array_or_mean
def multilabel_soft_margin_loss(
    input: Array,
    target: Array,
    weight: Array | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """Each sample's mean binary cross-entropy over its logits. Shapes: `(..., C), (..., C)`."""
    reduction = choose_reduction(reduction, size_average, reduce)
    input, target = as_array(input), as_array(target, "target")
    if not input.ndim:
        raise ShapeError("input must have shape (..., C), but got a scalar.")
    weight = optional(weight, "weight")
    dtype = result_dtype(input, weight, target)
    losses = _logit_entropy(input.astype(wide_dtype(dtype)), target, None)
    return reduce_losses(_weigh(losses, weight).mean(-1), reduction, dtype)


@array_or_mean
def soft_margin_loss(
    input: Array,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """`log(1 + exp(-target * input))`, for a `target` of 1 or -1 that broadcasts to `input`."""
    reduction = choose_reduction(reduction, size_average, reduce)
    input, target = as_array(input), as_array(target, "target")
    dtype = result_dtype(input, target)
    (input,) = widen_to(dtype, input)
    signs = stretch("target", target, input)
    losses = jax.nn.softplus(-signs * input)
    if not is_floating(target):
        losses = poison(check_signs(signs), losses)
    return reduce_losses(losses, reduction, dtype)


def _weigh(losses: Array, weight: Array | None) -> Array:
    return losses if weight is None else losses * stretch("weight", weight, losses)


def _check_targets(target: Array) -> Array:
    valid = ~((target < 0) | (target > 1))
    return check_values("target", target, valid, "from 0 to 1", IndexRangeError)


def _logit_entropy(logits: Array, target: Array, pos_weight: Array | None) -> Array:
    probs = stretch("target", target, logits)
    positive = probs if pos_weight is None else probs * stretch("pos_weight", pos_weight, logits)
    losses = positive * jax.nn.softplus(-logits) + (1 - probs) * jax.nn.softplus(logits)
    return losses if is_floating(target) else poison(_check_targets(probs), losses)


def _floored_logs(p: Array) -> tuple[Array, Array]:
    """`log(p)` and `log(1 - p)`."""
    yes = jnp.where(p == 0, -jnp.inf, jnp.log(jnp.where(p == 0, 1, p)))
    no = jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0, p)))
    return jnp.maximum(yes, -100), jnp.maximum(no, -100)


@jax.custom_jvp
def _floored_entropy(p: Array, target: Array) -> Array:
    yes, no = _floored_logs(p)
    return -target * yes - (1 - target) * no


@_floored_entropy.defjvp
def _floored_entropy_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The floor would give a confident wrong prediction no gradient. PyTorch gives it a huge one.
    p, target = primals
    yes, no = _floored_logs(p)
    slope = (p - target) / jnp.maximum(p * (1 - p), 1e-12)
    return _floored_entropy(p, target), slope * tangents[0] + (no - yes) * tangents[1]
