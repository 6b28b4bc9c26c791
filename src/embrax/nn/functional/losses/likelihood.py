"""Losses between distributions, and negative log-likelihoods of counts and real numbers."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array
from embrax.core.errors import ShapeError
from embrax.nn.functional.losses.operands import (
    check_values,
    poison,
    require_number,
    result_dtype,
    stretch,
    widen_to,
)
from embrax.nn.functional.losses.reduction import (
    REDUCTIONS,
    Loss,
    choose_reduction,
    reduce_losses,
)
from embrax.nn.results import array_or_mean

KL_REDUCTIONS = (*REDUCTIONS, "batchmean")


@array_or_mean
def kl_div(
    input: Array,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Loss:
    """`target * (log(target) - input)`, for log-probabilities `input`. `target` broadcasts to it.

    `"mean"` is over all elements. `"batchmean"`, over the first axis, is the mean KL divergence.
    """
    reduction = choose_reduction(reduction, size_average, reduce, KL_REDUCTIONS)
    input, target = as_array(input), as_array(target, "target")
    dtype = result_dtype(input, target)
    (input,) = widen_to(dtype, input)
    target = stretch("target", target, input)
    if log_target:
        losses = jnp.exp(target) * (target - input)
    else:
        losses = target * (jnp.log(jnp.where(target == 0, 1, target)) - input)
    if reduction == "batchmean":
        return reduce_losses(losses, "mean", dtype, math.prod(input.shape[:1]))
    return reduce_losses(losses, reduction, dtype)


@array_or_mean
def poisson_nll_loss(
    input: Array,
    target: Array,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Loss:
    """`rate - target * log(rate)`, where `input` is the rate or, by default, its logarithm.

    `target` broadcasts to `input`. `full` adds Stirling's approximation of `log(target!)`.
    """
    reduction = choose_reduction(reduction, size_average, reduce)
    eps = require_number("eps", eps, 0)
    input, target = as_array(input), as_array(target, "target")
    dtype = result_dtype(input, target)
    (input,) = widen_to(dtype, input)
    target = stretch("target", target, input)
    rate, log_rate = (jnp.exp(input), input) if log_input else (input, jnp.log(input + eps))
    losses = rate - target * log_rate
    if full:
        n = jnp.where(target > 1, target, 1)
        stirling = n * jnp.log(n) - n + jnp.log(2 * math.pi * n) / 2
        losses = losses + jnp.where(target > 1, stirling, 0)
    return reduce_losses(losses, reduction, dtype)


@array_or_mean
def gaussian_nll_loss(
    input: Array,
    target: Array,
    var: Array | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Loss:
    """`(log(var) + (input - target) ** 2 / var) / 2`. `full` adds `log(2 * pi) / 2`.

    `target` broadcasts to `input`. `var` is a scalar, has the shape of `input` less its last axis,
    or has its rank and broadcasts to it. It is raised to `eps`, which the gradient does not see.
    """
    reduction = choose_reduction(reduction)
    eps = require_number("eps", eps, 0)
    input, target, var = as_array(input), as_array(target, "target"), as_array(var, "var")
    dtype = result_dtype(input, var, target)
    (input,) = widen_to(dtype, input)
    if 0 < var.ndim < input.ndim:
        if var.shape != input.shape[:-1]:
            raise ShapeError(
                f"For an input of shape {input.shape}, var must have shape {input.shape[:-1]}, "
                f"or {input.ndim} axes or none, but got {var.shape}."
            )
        var = var[..., None]
    var = stretch("var", var, input)
    valid = check_values("var", var, ~(var < 0), "at least 0")
    var = jnp.where(var < eps, var - jax.lax.stop_gradient(var) + eps, var)
    losses = (jnp.log(var) + jnp.square(input - stretch("target", target, input)) / var) / 2
    if full:
        losses = losses + math.log(2 * math.pi) / 2
    return reduce_losses(poison(valid, losses), reduction, dtype)
