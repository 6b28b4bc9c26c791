"""Choosing the next token from its logits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Choice(NamedTuple):
    """`None` leaves a stage out. Without a temperature the likeliest token is taken."""

    repetition_penalty: Any = None
    temperature: Any = None
    top_p: Any = None
    min_p: Any = None


def has_no_choice(logits: Array) -> Array:
    """For each row, whether it holds NaN, or an infinity that leaves the likeliest token open."""
    highest = logits.max(1, keepdims=True)
    is_tied = jnp.isinf(highest[:, 0]) & ((logits == highest).sum(1) > 1)
    return jnp.isnan(logits).any(1) | is_tied


def choose(scores: Array, seen: Array, key: Any, choice: Choice, top_k: int | None) -> Array:
    """Shapes: `(batch, vocabulary) -> (batch,)`. `seen` marks the tokens that a row has had."""
    if (penalty := choice.repetition_penalty) is not None:
        scores = jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)
    if choice.temperature is None:
        return jnp.argmax(scores, axis=-1)
    # Measured from the highest, no score overflows at a low temperature.
    highest = scores.max(1, keepdims=True)
    scores = jnp.where(scores == highest, 0, (scores - highest) / choice.temperature)
    lowest: Any = -jnp.inf
    if top_k is not None or choice.top_p is not None:
        best = jax.lax.top_k(scores, min(top_k or scores.shape[1], scores.shape[1]))[0]
        if choice.top_p is not None:
            shares = jax.nn.softmax(best)
            best = jnp.where(shares.cumsum(1) - shares < choice.top_p, best, jnp.inf)
        lowest = best.min(1, keepdims=True)
    if choice.min_p is not None:
        lowest = jnp.maximum(lowest, jnp.log(choice.min_p))
    return jax.random.categorical(key, jnp.where(scores < lowest, -jnp.inf, scores))
