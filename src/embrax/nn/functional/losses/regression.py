"""Losses of the difference between a prediction and its target."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from embrax.nn.functional.losses.operands import require_number, result_dtype, same_shape, widen_to
from embrax.nn.functional.losses.reduction import Loss, choose_reduction, reduce_losses
from embrax.nn.results import array_or_mean


@array_or_mean
def l1_loss(
    input: Array,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Array | None = None,
) -> Loss:
    """`|input - target|`. All shapes are equal, and a mean is over the sum of `weight`."""
    reduction = choose_reduction(reduction, size_average, reduce)
    return _penalize(_magnitude, input, target, weight, reduction)


@array_or_mean
def mse_loss(
    input: Array,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Array | None = None,
) -> Loss:
    """`(input - target) ** 2`. All shapes are equal, and a mean is over the sum of `weight`.

    >>> float(mse_loss(jnp.array([1.0, 3.0]), jnp.zeros(2)))
    5.0
    """
    reduction = choose_reduction(reduction, size_average, reduce)
    return _penalize(jnp.square, input, target, weight, reduction)


@array_or_mean
def smooth_l1_loss(
    input: Array,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Loss:
    """The L1 loss less `beta / 2`, rounded to a parabola within `beta` of zero. Equal shapes."""
    reduction = choose_reduction(reduction, size_average, reduce)
    beta = require_number("beta", beta, 0)

    def penalty(error: Array) -> Array:
        return _huber(error, beta) / beta if beta else _magnitude(error)

    return _penalize(penalty, input, target, None, reduction)


@array_or_mean
def huber_loss(
    input: Array,
    target: Array,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Array | None = None,
) -> Loss:
    """Half the squared error up to `delta`, and a line of that slope beyond. Equal shapes.

    A mean is over the number of elements, with or without `weight`, as in PyTorch.
    """
    reduction = choose_reduction(reduction)
    delta = require_number("delta", delta, 0, strict=True)
    return _penalize(
        lambda error: _huber(error, delta), input, target, weight, reduction, over_weight=False
    )


def _magnitude(error: Array) -> Array:
    return error * jnp.sign(error)  # jnp.abs has slope 1 at zero, where PyTorch has 0.


def _huber(error: Array, delta: float) -> Array:
    near = jnp.abs(error) < delta
    clipped = jnp.where(near, error, delta * jnp.sign(error))
    return clipped * (error - clipped / 2)


def _penalize(
    penalty: Callable[[Array], Array],
    input: Array,
    target: Array,
    weight: Array | None,
    reduction: str,
    over_weight: bool = True,
) -> Loss:
    extra = {} if weight is None else {"weight": weight}
    arrays = same_shape(input=input, target=target, **extra)
    dtype = result_dtype(*arrays)
    input, target, *weights = widen_to(dtype, *arrays)
    losses = penalty(input - target)
    if not weights:
        return reduce_losses(losses, reduction, dtype)
    count = weights[0].sum() if over_weight else None
    return reduce_losses(losses * weights[0], reduction, dtype, count)
