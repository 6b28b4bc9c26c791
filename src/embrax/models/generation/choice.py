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


def _lowest_of_nucleus(scores: Array, share: Any) -> Array:
    """Each row's lowest score above which lies less than `share` of the probability.

    The scores are at most 0, so their sizes are in the order of their bits. The bound is found a
    bit at a time, which is far quicker than sorting the vocabulary.
    """
    whole = jnp.dtype(f"int{8 * scores.dtype.itemsize}")
    sizes, shares = jax.lax.bitcast_convert_type(jnp.abs(scores), whole), jax.nn.softmax(scores)

    def with_next_bit(index: Any, bound: Array) -> Array:
        larger = bound | whole.type(1 << 8 * whole.itemsize - 2) >> jnp.astype(index, whole)
        above = jnp.where(sizes < larger, shares, 0).sum(1, keepdims=True)
        return jnp.where(above < share, larger, bound)

    bound = jax.lax.fori_loop(
        0, 8 * whole.itemsize - 1, with_next_bit, jnp.zeros_like(sizes[:, :1])
    )
    return jnp.where(sizes <= bound, scores, 0).min(1, keepdims=True)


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
    best = scores if top_k is None else jax.lax.top_k(scores, min(top_k, scores.shape[1]))[0]
    if top_k is not None:
        lowest = best[:, -1:]
    if choice.top_p is not None:
        lowest = jnp.maximum(lowest, _lowest_of_nucleus(best, choice.top_p))
    if choice.min_p is not None:
        lowest = jnp.maximum(lowest, jnp.log(choice.min_p))
    return jax.random.categorical(key, jnp.where(scores < lowest, -jnp.inf, scores))
