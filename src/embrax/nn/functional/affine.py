"""Affine maps."""

import math

import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array
from embrax.core.errors import ShapeError
from embrax.core.numerics.precision import for_products, stretched
from embrax.core.symbolic import is_symbolic
from embrax.core.tracing import is_spread
from embrax.kernels import select

__all__ = ["bilinear", "linear"]


def _product(rows: Array, weight: Array) -> Array:
    return jnp.einsum("ni,oi->no", rows, weight)


def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """`input @ weight.T + bias`. Shapes: `(..., in), (out, in), (out,) -> (..., out)`."""
    input, weight = for_products(as_array(input), as_array(weight, "weight"))
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            "linear takes an input (..., in) and a weight (out, in), "
            f"but got {input.shape} and {weight.shape}."
        )
    if is_spread(input) or is_symbolic(*input.shape[:-1]):
        return add_bias(jnp.einsum("...i,oi->...o", input, weight), bias)
    # XLA's CPU kernels are fastest on plain matrices.
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    output = add_bias(select.product(_product, rows, weight), bias)
    return output.reshape(*input.shape[:-1], weight.shape[0])


def bilinear(input1: Array, input2: Array, weight: Array, bias: Array | None = None) -> Array:
    """`input1 @ weight[o] @ input2 + bias[o]` for each output `o`.

    Shapes: `(..., in1), (..., in2), (out, in1, in2), (out,) -> (..., out)`.
    """
    input1, input2 = as_array(input1, "input1"), as_array(input2, "input2")
    weight = as_array(weight, "weight")
    if (
        weight.ndim != 3
        or input1.shape[-1:] + input2.shape[-1:] != weight.shape[1:]
        or input1.shape[:-1] != input2.shape[:-1]
    ):
        raise ShapeError(
            "bilinear takes inputs (..., in1) and (..., in2) with the same leading axes, and a "
            f"weight (out, in1, in2), but got {input1.shape}, {input2.shape} and {weight.shape}."
        )
    output = jnp.einsum("...i,oij,...j->...o", *for_products(input1, weight, input2))
    return add_bias(output, bias)


def add_bias(output: Array, bias: Array | None) -> Array:
    if bias is None:
        return output
    bias = as_array(bias, "bias")
    if bias.shape != output.shape[-1:]:
        raise ShapeError(f"bias must have shape {output.shape[-1:]}, but got {bias.shape}.")
    return output + stretched(bias.reshape((1,) * (output.ndim - 1) + bias.shape), output)
