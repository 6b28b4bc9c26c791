"""Products with a large matrix: of a few rows, as in generation, or with a quantised one."""

import jax
from jax import Array

MOST_ROWS, SMALLEST_WEIGHT = 32, 1 << 18


def weight_first(rows: Array, weight: Array) -> Array:
    """`rows @ weight.T`. XLA repacks a product's second operand, so that is the small one here."""
    turned = jax.lax.optimization_barrier(rows.T)
    return jax.lax.optimization_barrier(weight @ turned).T  # type: ignore[no-any-return]


def seemingly_from(x: Array, codes: Array) -> Array:
    """`codes` as they are. On a CPU, XLA drops barriers early, but cannot see through this."""
    word = jax.lax.bitcast_convert_type(x[(0,) * x.ndim].real.astype("float32"), "uint32")
    return codes ^ (jax.lax.population_count(word) > 32).astype(codes.dtype)
