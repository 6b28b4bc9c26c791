"""Keeping a step that is not finite from changing the state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import widen


def all_finite(arrays: Any) -> Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(arrays)], bool).all()


def is_usable(loss: Any, grads: Any) -> Array:
    """Whether the loss and the gradient's squared norm are finite.

    That is quicker than a test of each value, and refuses what would overflow in the optimiser.
    """
    squares = ((x * x.conj()).real.sum() for x in map(widen, jax.tree.leaves(grads)))
    return jnp.isfinite(loss) & jnp.isfinite(sum(squares))


def choose(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)
