"""Means and variances, and the rescaling by them that the norms share."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array, widen
from embrax.core.errors import ShapeError
from embrax.core.forward.replicas import REPLICA_AXIS, across_replicas, is_replicated
from embrax.kernels.operators import as_operator
from embrax.nn.functional.operands import as_floating, require_number


class Moments(NamedTuple):
    """A mean, held as `shift + offset` so that a large one loses no digits, and a variance."""

    shift: Array
    offset: Array
    variance: Array


class Statistics(NamedTuple):
    """Each channel's mean and unbiased variance, as running statistics take them."""

    mean: Array
    variance: Array


def moments(x: Array, axes: tuple[int, ...], *, synced: bool = False) -> Moments:
    """The moments over `axes`, which keep size 1, and with `synced` over the replicas too."""
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    # Sums taken about a rough mean do not cancel. Any shift gives the same function, so it
    # needs no gradient, and the backward pass is left with two sums.
    shift = jax.lax.stop_gradient(x).sum(axes, keepdims=True) / count
    shift = across_replicas(shift) if synced else shift
    centred = x - shift
    offset, square = (part.sum(axes, keepdims=True) / count for part in (centred, centred**2))
    if synced and is_replicated():
        offset, square = across_replicas(jnp.stack([offset, square]))
    variance = square - offset**2
    return Moments(shift, offset, jnp.where(variance < 0, 0, variance))


def standardize(x: Array, by: Moments, eps: float) -> Array:
    scale = jax.lax.rsqrt(by.variance + require_number("eps", eps, 0))
    return (x - by.shift - by.offset) * scale


def per_channel(name: str, values: Array, input: Array, axis: int) -> Array:
    """A vector with one value for each channel of `input`, shaped to broadcast against it."""
    values = as_array(values, name)
    if values.shape != (input.shape[axis],):
        raise ShapeError(
            f"{name} must have shape {(input.shape[axis],)} for an input of shape {input.shape} "
            f"with its channels on axis {axis}, but got {values.shape}."
        )
    return widen(values).reshape([-1 if i == axis else 1 for i in range(input.ndim)])


def rescale(
    input: Array, by: Moments, weight: Array | None, bias: Array | None, eps: float, axis: int
) -> Array:
    """Standardises `input`, then scales and shifts each channel. Keeps the input's dtype."""
    scale = jax.lax.rsqrt(by.variance + require_number("eps", eps, 0))
    if weight is not None:
        scale = scale * per_channel("weight", weight, input, axis)
    rest = -by.offset * scale
    if bias is not None:
        rest = rest + per_channel("bias", bias, input, axis)
    return ((widen(input) - by.shift) * scale + rest).astype(input.dtype)


def channel_axis(input: Array, channels_last: bool, min_rank: int) -> int:
    """The axis of a batched input's channels."""
    if input.ndim < min_rank:
        layout = "(batch, ..., channels)" if channels_last else "(batch, channels, ...)"
        raise ShapeError(
            f"The input must be {layout} with at least {min_rank} axes, "
            f"but got shape {input.shape}."
        )
    return input.ndim - 1 if channels_last else 1


def by_running_statistics(
    input: Array,
    running: Statistics,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    channels_last: bool,
) -> Array:
    """Normalises each channel with a given mean and variance."""
    input = as_floating(input)
    axis = channel_axis(input, channels_last, 2)

    def plain(x: Array, weight: Any, bias: Any, mean: Array, variance: Array) -> Array:
        mean = per_channel("running_mean", mean, x, axis)
        variance = per_channel("running_var", variance, x, axis)
        variance = variance.astype(jnp.promote_types(variance.dtype, x.dtype))
        return rescale(x, Moments(mean, jnp.zeros_like(mean), variance), weight, bias, eps, axis)

    if axis != 1:
        return plain(input, weight, bias, *running)
    return as_operator("BatchNormalization", plain, input, weight, bias, *running, epsilon=eps)


def by_input_statistics(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    channels_last: bool,
    *,
    per_instance: bool,
) -> tuple[Array, Statistics]:
    """Normalises each channel over the whole batch, or over each of its samples.

    The statistics are the whole batch's, or one row for each of this shard's samples.
    """
    input = as_floating(input)
    axis = channel_axis(input, channels_last, 3 if per_instance else 2)
    axes = tuple(i for i in range(1 if per_instance else 0, input.ndim) if i != axis)
    count = math.prod(input.shape[i] for i in axes)
    if not per_instance and is_replicated():
        count *= jax.lax.axis_size(REPLICA_AXIS)
    if count == 1:
        fix = "Use a larger input" if per_instance else "Use a larger batch, or call .eval()"
        raise ShapeError(
            f"A variance needs more than 1 value per channel, but got shape {input.shape}. {fix}."
        )
    by = moments(widen(input), axes, synced=not per_instance)
    mean, variance = by.shift + by.offset, by.variance * (count / (count - 1))
    statistics = Statistics(mean.squeeze(axes), variance.squeeze(axes))
    return rescale(input, by, weight, bias, eps, axis), statistics
