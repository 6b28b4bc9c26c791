"""Keeping a step that is not finite from changing the state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import is_floating, widen


def all_finite(arrays: Any) -> Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(arrays)], bool).all()


def squared_norm(arrays: Any) -> Any:
    return sum((x * x.conj()).real.sum() for x in map(widen, jax.tree.leaves(arrays)))


def is_usable(loss: Any, grads: Any) -> Array:
    """Whether the loss and the gradient's squared norm are finite.

    That is quicker than a test of each value, and refuses what would overflow in the optimiser.
    """
    return jnp.isfinite(loss) & jnp.isfinite(squared_norm(grads))


def stays_finite(new: Any, old: Any) -> Any:
    """Whether no value that was finite has ceased to be. A running maximum may start at -inf."""
    pairs = [(a, b) for a, b in zip(new, old, strict=True) if a is not b and is_floating(a)]
    if not pairs:
        return True
    now, before = (jnp.concatenate([x.ravel() for x in part]) for part in zip(*pairs, strict=True))
    return (jnp.isfinite(now) | (jnp.isinf(before) & (now == before))).all()


def choose(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)
