"""Norms. Each computes in at least float32, and returns its input's dtype.

Under autocast all but the batch and instance norms return float32, as PyTorch's do.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, widen
from embrax.core.checks import require_at_least, require_positive
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.numerics.precision import for_sums
from embrax.kernels.operators import as_operator
from embrax.nn.functional.moments import (
    Statistics,
    by_input_statistics,
    by_running_statistics,
    channel_axis,
    moments,
    per_channel,
    standardize,
)
from embrax.nn.functional.operands import as_floating, require_number

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "rms_norm",
]


def _statistics_to_use(
    mean: Array | None, variance: Array | None, flag: str, from_input: bool, momentum: float
) -> Statistics | None:
    """The running statistics, or `None` where the input's own are wanted."""
    if from_input:
        if momentum != 0 and (mean is not None or variance is not None):
            raise ConfigError(
                f"With {flag}=True, running_mean and running_var must be None: a function cannot "
                "update them in place. To track them, use the nn layer under ex.apply."
            )
        return None
    if mean is None or variance is None:
        raise ConfigError(f"With {flag}=False, running_mean and running_var must both be given.")
    return Statistics(mean, variance)


def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
) -> Array:
    """Normalises each channel of `(N, C, ...)`, in training with the whole batch's statistics."""
    running = _statistics_to_use(running_mean, running_var, "training", training, momentum)
    if running is not None:
        return by_running_statistics(input, running, weight, bias, eps, channels_last)
    return by_input_statistics(input, weight, bias, eps, channels_last, per_instance=False)[0]


def instance_norm(
    input: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
) -> Array:
    """Normalises each channel of each sample of `(N, C, ...)`."""
    flag = "use_input_stats"
    running = _statistics_to_use(running_mean, running_var, flag, use_input_stats, momentum)
    if running is not None:
        return by_running_statistics(input, running, weight, bias, eps, channels_last)
    return by_input_statistics(input, weight, bias, eps, channels_last, per_instance=True)[0]


def group_norm(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
) -> Array:
    """Normalises each of `num_groups` runs of channels, in each sample of `(N, C, ...)`."""
    input = for_sums(as_floating(input))
    axis = channel_axis(input, channels_last, 2)
    channels = input.shape[axis]
    if channels % require_positive("num_groups", num_groups):
        raise ShapeError(
            f"num_groups={num_groups} must divide the {channels} channels of shape {input.shape}."
        )
    shape = (*input.shape[:axis], num_groups, channels // num_groups, *input.shape[axis + 1 :])
    x = widen(input).reshape(shape)
    axes = tuple(i for i in range(1, x.ndim) if i != axis)
    output = standardize(x, moments(x, axes), eps).reshape(input.shape)
    if weight is not None:
        output = output * per_channel("weight", weight, input, axis)
    if bias is not None:
        output = output + per_channel("bias", bias, input, axis)
    return output.astype(input.dtype)


def as_normalized_shape(value: int | Sequence[int]) -> tuple[int, ...]:
    sizes = value if isinstance(value, Sequence) else [value]
    if not sizes:
        raise ConfigError(f"normalized_shape needs at least one size, but got {value!r}.")
    return tuple(require_at_least("normalized_shape", size, 0) for size in sizes)


def _last_axes(input: Array, normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    shape = as_normalized_shape(normalized_shape)
    if input.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"The input's shape must end in normalized_shape={shape}, but got {input.shape}."
        )
    return tuple(range(input.ndim - len(shape), input.ndim))


def _per_element(name: str, values: Array, input: Array, axes: tuple[int, ...]) -> Array:
    values, shape = as_array(values, name), input.shape[axes[0] :]
    if values.shape != shape:
        raise ShapeError(f"{name} must have shape {shape}, but got {values.shape}.")
    return widen(values).reshape((1,) * axes[0] + shape)


def layer_norm(
    input: Array,
    normalized_shape: int | Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """Gives the last axes, of shape `normalized_shape`, mean 0 and variance 1."""
    input = for_sums(as_floating(input))
    x, axes = widen(input), _last_axes(input, normalized_shape)

    def plain(x: Array, weight: Array | None, bias: Array | None) -> Array:
        output = standardize(x, moments(x, axes), eps)
        if weight is not None:
            output = output * _per_element("weight", weight, x, axes)
        return output if bias is None else output + _per_element("bias", bias, x, axes)

    output = as_operator("LayerNormalization", plain, x, weight, bias, axis=axes[0], epsilon=eps)
    return output.astype(input.dtype)


def rms_norm(
    input: Array,
    normalized_shape: int | Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Array:
    """Divides the last axes by their root mean square.

    `eps=None` is the machine epsilon of the dtype computed in, which is at least float32.
    """
    input = for_sums(as_floating(input))
    x, axes = widen(input), _last_axes(input, normalized_shape)
    eps = float(np.finfo(x.dtype).eps) if eps is None else require_number("eps", eps, 0)
    count = max(math.prod(x.shape[axes[0] :]), 1)
    output = x * jax.lax.rsqrt((x**2).sum(axes, keepdims=True) / count + eps)
    if weight is not None:
        output = output * _per_element("weight", weight, input, axes)
    return output.astype(input.dtype)


def local_response_norm(
    input: Array,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    channels_last: bool = False,
) -> Array:
    """Divides `(N, C, ...)` by `(k + alpha * m) ** beta`.

    `m` is the mean square over `size` neighbouring channels, with zeros beyond the ends.
    """
    input, size = for_sums(as_floating(input)), require_positive("size", size)
    axis, x = channel_axis(input, channels_last, 3), widen(input)
    ends = [(size // 2, (size - 1) // 2) if i == axis else (0, 0) for i in range(x.ndim)]
    squares = jnp.pad(x**2, ends)
    total = sum(jax.lax.slice_in_dim(squares, i, i + x.shape[axis], axis=axis) for i in range(size))
    return (x * (k + alpha / size * total) ** -beta).astype(input.dtype)
