"""Losses over one class out of many."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array, is_floating
from embrax.core.checks import require_probability
from embrax.core.errors import ConfigError, ShapeError
from embrax.nn.functional.losses.operands import (
    Labels,
    as_target,
    class_weights,
    pick,
    poison,
    read_labels,
    require_index,
    result_dtype,
    wide_dtype,
    widen_to,
)
from embrax.nn.functional.losses.reduction import Loss, choose_reduction, reduce_losses
from embrax.nn.results import array_or_mean


@array_or_mean
def nll_loss(
    input: Array,
    target: Array,
    weight: Array | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """Minus the log-probability that `input` gives to each label, times its class's `weight`.

    Shapes: `(N, C, ...), (N, ...)`, or `(C,), ()`. The mean is over the counted labels' weights.
    """
    reduction = choose_reduction(reduction, size_average, reduce)
    input = as_array(input)
    weight = class_weights(weight, input.shape[_class_axis(input)])
    dtype = result_dtype(input, weight)
    labels = labels_for(input.shape, target, ignore_index)
    (input,) = widen_to(dtype, input)
    shares = label_weights(labels, weight, input.dtype)
    losses = -shares * pick(input, labels.index, _class_axis(input))
    return reduce_losses(jnp.where(labels.counted, losses, 0), reduction, dtype, shares.sum())


@array_or_mean
def cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Loss:
    """The cross-entropy between the softmax of the logits `input` and `target`.

    Shapes: `input` is `(N, C, ...)` or `(C,)`. `target` holds integer labels in that shape less
    `C`, or class probabilities in that same shape.

    >>> round(float(cross_entropy(jnp.zeros((3, 4)), jnp.array([0, 3, -100]))), 4)  # log(4)
    1.3863
    """
    reduction = choose_reduction(reduction, size_average, reduce)
    smoothing = require_probability("label_smoothing", label_smoothing)
    input = as_array(input)
    weight = class_weights(weight, input.shape[_class_axis(input)])
    goal = read_target(input.shape, target, ignore_index)
    dtype = result_dtype(input, weight, None if isinstance(goal, Labels) else goal)
    losses = cross_entropies(input.astype(wide_dtype(dtype)), goal, weight, smoothing)
    return reduce_losses(losses, reduction, dtype, count_of(goal, weight, losses.dtype))


def cross_entropies(
    logits: Array, goal: Labels | Array, weight: Array | None, smoothing: float
) -> Array:
    """The loss at each position of `logits`, for arguments that are already checked."""
    axis = _class_axis(logits)
    classes = max(logits.shape[axis], 1)
    peak = jax.lax.stop_gradient(logits).max(axis, initial=-jnp.inf)
    shifted = logits - jnp.expand_dims(peak, axis)
    normalizer = jnp.log(jnp.exp(shifted).sum(axis))

    def against(probs: Array | float) -> Array:
        return _class_sum((jnp.expand_dims(normalizer, axis) - shifted) * probs, weight)

    if not isinstance(goal, Labels):
        probs = goal.astype(logits.dtype)
        return against(probs * (1 - smoothing) + smoothing / classes if smoothing else probs)
    shares = label_weights(goal, weight, logits.dtype)
    losses = shares * (normalizer - (pick(logits, goal.index, axis) - peak))
    if smoothing:
        losses = (1 - smoothing) * losses + against(smoothing / classes)
    return jnp.where(goal.counted, losses, 0)


def count_of(goal: Labels | Array, weight: Array | None, dtype: Any) -> Array | int:
    """What the mean cross-entropy is taken over."""
    if isinstance(goal, Labels):
        return label_weights(goal, weight, dtype).sum()
    return math.prod(goal.shape[:1] + goal.shape[2:]) if goal.ndim > 1 else 1


def read_target(shape: tuple[int, ...], target: Any, ignore_index: int) -> Labels | Array:
    """The labels or the probabilities that `target` holds for logits of this shape."""
    given = as_target(target)
    if not is_floating(given) or given.shape != shape:
        return labels_for(shape, target, ignore_index)
    if require_index("ignore_index", ignore_index) >= 0:
        raise ConfigError(
            f"ignore_index={ignore_index} needs integer labels, but target holds probabilities."
        )
    return given


def labels_for(shape: tuple[int, ...], target: Any, ignore_index: int) -> Labels:
    """The labels for scores of shape `(N, C, ...)` or `(C,)`."""
    classes, wanted = (shape[1], shape[:1] + shape[2:]) if len(shape) > 1 else (shape[0], ())
    given = as_target(target).shape
    if given != wanted and (wanted, given) != ((), (1,)):
        fix = ""
        if len(shape) > 2 and given == shape[:-1]:
            fix = " Classes go on axis 1: pass jnp.moveaxis(input, -1, 1)."
        elif given == shape:
            fix = " Only cross-entropy takes probabilities, and they must be floating."
        raise ShapeError(
            f"For scores of shape {shape}, target must hold labels of shape {wanted}, "
            f"but got {given}.{fix}"
        )
    labels = read_labels(target, classes, require_index("ignore_index", ignore_index))
    return Labels(*(part.reshape(wanted) for part in labels))


def label_weights(labels: Labels, weight: Array | None, dtype: Any) -> Array:
    """What each label counts for: zero where it is ignored, and NaN where it is out of range."""
    if weight is None or not weight.size:
        shares = jnp.ones(labels.index.shape, dtype)
    else:
        shares = weight.astype(dtype)[labels.index]
    return jnp.where(labels.counted, poison(labels.valid | ~labels.counted, shares), 0)


def _class_axis(input: Array) -> int:
    if not input.ndim:
        raise ShapeError("input must have shape (N, C, ...) or (C,), but got a scalar.")
    return min(input.ndim - 1, 1)


def _class_sum(values: Array, weight: Array | None) -> Array:
    axis = _class_axis(values)
    if weight is not None:
        others = [other for other in range(values.ndim) if other != axis]
        values = values * jnp.expand_dims(weight.astype(values.dtype), others)
    return values.sum(axis)
