"""Choosing the next token from its logits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from embrax.models.tokens import is_traced


class Choice(NamedTuple):
    """`None` leaves a stage out. Without a temperature the likeliest token is taken."""

    temperature: Any = None
    top_p: Any = None
    min_p: Any = None
    traced_top_k: Any = None


def number_of(settings: Mapping[str, Any], name: str, idle: float | None) -> Any:
    """`None` at its idle value. Beyond the bounds it has no more effect, but scores overflow."""
    if is_traced(value := settings.get(name, idle)):
        return jnp.clip(value.astype(jnp.float32), 1e-30, 1e30)
    return None if value == idle else min(max(float(value), 1e-30), 1e30)


def choice_of(settings: Mapping[str, Any]) -> tuple[Choice, int | None]:
    """Also the `top_k` that is known ahead, which spares sorting the vocabulary."""
    if not settings["do_sample"]:
        return Choice(), None
    top_k, temperature = settings.get("top_k", 0), number_of(settings, "temperature", None)
    shares = number_of(settings, "top_p", 1), number_of(settings, "min_p", 0)
    choice = Choice(1.0 if temperature is None else temperature, *shares)
    if is_traced(top_k):
        return choice._replace(traced_top_k=top_k), None
    return choice, int(top_k) or None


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


def choose(scores: Array, key: Any, choice: Choice, top_k: int | None) -> Array:
    """Shapes: `(batch, vocabulary) -> (batch,)`."""
    if choice.temperature is None:
        return jnp.argmax(scores, axis=-1)
    # Measured from the highest, no score overflows at a low temperature.
    highest = scores.max(1, keepdims=True)
    scores = jnp.where(scores == highest, 0, (scores - highest) / choice.temperature)
    if (kept := choice.traced_top_k) is not None:
        place = jnp.where(kept > 0, jnp.maximum(scores.shape[1] - kept, 0), 0)
        scores = jnp.where(scores < jnp.sort(scores)[:, place, None], -jnp.inf, scores)
    lowest: Any = -jnp.inf
    best = scores if top_k is None else jax.lax.top_k(scores, min(top_k, scores.shape[1]))[0]
    if top_k is not None:
        lowest = best[:, -1:]
    if choice.top_p is not None:
        lowest = jnp.maximum(lowest, _lowest_of_nucleus(best, choice.top_p))
    if choice.min_p is not None:
        lowest = jnp.maximum(lowest, jnp.log(choice.min_p))
    return jax.random.categorical(key, jnp.where(scores < lowest, -jnp.inf, scores))
