"""Affine maps."""

import math

import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array
from embrax.core.errors import ShapeError

__all__ = ["linear"]


def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """`input @ weight.T + bias`. Shapes: `(..., in), (out, in), (out,) -> (..., out)`."""
    input, weight = as_array(input), as_array(weight, "weight")
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            "linear takes an input (..., in) and a weight (out, in), "
            f"but got {input.shape} and {weight.shape}."
        )
    # XLA's CPU kernels are fastest on plain matrices.
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    output = jnp.einsum("ni,oi->no", rows, weight)
    if bias is not None:
        if jnp.shape(bias) != weight.shape[:1]:
            raise ShapeError(f"bias must have shape {weight.shape[:1]}, but got {jnp.shape(bias)}.")
        output = output + as_array(bias, "bias")[None]
    return output.reshape(*input.shape[:-1], weight.shape[0])
