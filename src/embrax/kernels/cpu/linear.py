"""A few rows times a large matrix, as in generation."""

import jax
from jax import Array

MOST_ROWS, SMALLEST_WEIGHT = 32, 1 << 18


def weight_first(rows: Array, weight: Array) -> Array:
    """`rows @ weight.T`. XLA repacks a product's second operand, so that is the small one here."""
    turned = jax.lax.optimization_barrier(rows.T)
    return jax.lax.optimization_barrier(weight @ turned).T  # type: ignore[no-any-return]
