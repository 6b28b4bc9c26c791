"""Generating tokens with a key-value cache, in one compiled loop."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import embrax as ex

if TYPE_CHECKING:
    from embrax.models.gpt2 import GPT2

Cache: TypeAlias = tuple[Array, Array]
"""One block's keys and values, each `(batch, heads, slots, head_width)`."""

_BUCKET = 64


def _as_rows(value: Any, name: str) -> Any:
    try:
        return value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError:
        raise ex.ShapeError(
            f"The rows of {name} differ in length. Pad them to one length, and pass an "
            "attention_mask that is 1 at tokens and 0 at padding."
        ) from None


def check_tokens(input_ids: Any, attention_mask: Any) -> tuple[Any, Any]:
    """The ids as an array of integers, and the mask, if any, as booleans of the same shape."""
    ids = _as_rows(input_ids, "token ids")
    if not ids.ndim or not ids.shape[-1] or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ex.ShapeError(
            "Token ids must be integers of shape (..., tokens), with one token or more, "
            f"but got {ids.dtype} {ids.shape}."
        )
    if isinstance(ids, np.ndarray) and (wrong := ids[ids != ids.astype(np.int32)]).size:
        raise ex.ShapeError(f"Token ids must fit 32 bits, but got {wrong[0]}.")
    if attention_mask is None:
        return ids, None
    mask = _as_rows(attention_mask, "attention_mask")
    if mask.shape != ids.shape:
        raise ex.ShapeError(
            f"attention_mask must have the ids' shape {ids.shape}, but got {mask.shape}."
        )
    if not _is_traced(mask) and not np.isin(mask, (0, 1)).all():
        raise ex.ShapeError(
            "attention_mask must be 1 at tokens and 0 at padding, and nothing else."
        )
    return ids, mask.astype(bool)


def positions_of(mask: Array) -> Array:
    return jnp.maximum(jnp.cumsum(mask, axis=-1) - 1, 0)


def _is_traced(*values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def _check_options(count: Any, rng: Array | None, temperature: Any, top_k: Any) -> None:
    if not isinstance(count, numbers.Integral) or count < 0:
        raise ex.ConfigError(f"max_new_tokens must be a whole number from 0 up, but got {count!r}.")
    if top_k is not None and (not isinstance(top_k, numbers.Integral) or top_k < 1):
        raise ex.ConfigError(f"top_k must be a whole number from 1 up, but got {top_k!r}.")
    if temperature is not None and not 0 <= temperature < math.inf:
        raise ex.ConfigError(f"temperature must be a number from 0 up, but got {temperature!r}.")
    if rng is None and (temperature or top_k):
        raise ex.ConfigError(
            "temperature and top_k are for sampling, which needs a key: pass rng=jax.random.key(0)."
        )


def _check_prompts(model: "GPT2", ids: Any, mask: Any, count: int) -> None:
    longest, vocabulary = ids.shape[-1], model.wte.weight.shape[0]
    if not _is_traced(ids, mask):
        if (wrong := ids[mask & ((ids < 0) | (ids >= vocabulary))]).size:
            raise ex.ShapeError(f"Token ids run from 0 to {vocabulary - 1}, but got {wrong[0]}.")
        if not mask.any(-1).all():
            raise ex.ShapeError("A prompt is all padding. Give it one token or more.")
        longest = mask.sum(-1).max(initial=0)
    if longest + count > model.wpe.weight.shape[0]:
        raise ex.ShapeError(
            f"A prompt of {longest} tokens and {count} new ones exceed the model's "
            f"{model.wpe.weight.shape[0]} positions. Shorten the prompt, or lower max_new_tokens."
        )


def generate(
    model: "GPT2",
    input_ids: Array,
    attention_mask: Array | None,
    count: int,
    rng: Array | None,
    temperature: float | None,
    top_k: int | None,
    eos: int | Sequence[int] | None,
) -> Array:
    """`GPT2.generate`. Concrete prompts are padded in NumPy, which compiles nothing."""
    _check_options(count, rng, temperature, top_k)
    ids, mask = check_tokens(input_ids, attention_mask)
    xp: Any = jnp if _is_traced(ids, mask) else np
    ids, mask = xp.asarray(ids), xp.ones(ids.shape, bool) if mask is None else xp.asarray(mask)
    _check_prompts(model, ids, mask, count)
    ids, (*batch, length) = ids.astype(np.int32), ids.shape
    padding = ((0, 0), (0, -length % _BUCKET))
    new = _decode(
        model,
        xp.pad(xp.where(mask, ids, 0).reshape(-1, length), padding),
        xp.pad(mask.reshape(-1, length), padding),
        int(count),
        None if temperature == 0 else rng,
        float(temperature or 1),
        np.array(-1 if eos is None else eos, np.int32).reshape(-1),
        room=max(1, math.ceil(count / _BUCKET)) * _BUCKET,
        top_k=top_k,
    )
    xp = jnp if _is_traced(new) else np
    tokens = xp.concatenate([ids, xp.asarray(new)[:, :count].reshape(*batch, count)], axis=-1)
    return jax.device_put(tokens)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnames=("room", "top_k"))
def _decode(
    model: "GPT2",
    prompts: Array,
    mask: Array,
    count: Array,
    rng: Array | None,
    temperature: Array,
    eos: Array,
    *,
    room: int,
    top_k: int | None,
) -> Array:
    """`(batch, room)` tokens, of which the first `count` are new. NaN logits give the token -1."""
    batch, length = prompts.shape
    last = length - 1 - jnp.argmax(mask[:, ::-1], axis=1)
    mask = jnp.pad(mask, ((0, 0), (0, room)), constant_values=True)

    def choose(features: Array, step: Any) -> Array:
        logits = model.lm_head(features)
        if rng is None:
            token = jnp.argmax(logits, axis=-1)
        else:
            scores = logits.astype(jnp.float32) / temperature
            if top_k is not None and top_k < scores.shape[-1]:
                lowest = jax.lax.top_k(scores, top_k)[0][:, -1:]
                scores = jnp.where(scores < lowest, -jnp.inf, scores)
            token = jax.random.categorical(jax.random.fold_in(rng, step), scores)
        return jnp.where(jnp.isnan(logits).any(-1), -1, token).astype(jnp.int32)

    def ended(token: Array) -> Array:
        return (token[:, None] == eos[None]).any(1)

    def unfinished(state: tuple[Array, Array, list[Cache]]) -> Array:
        step, tokens, _ = state
        return (step < count) & ~ended(tokens[:, step - 1]).all()

    def advance(state: tuple[Array, Array, list[Cache]]) -> tuple[Array, Array, list[Cache]]:
        step, tokens, caches = state
        previous = tokens[:, step - 1]
        features, caches = model.extend(previous[:, None], mask, caches, length + step - 1)
        token = jnp.where(ended(previous), eos[0], choose(features[:, 0], step))
        return step + 1, tokens.at[:, step].set(token), caches

    caches = model.empty_caches(batch, length + room)
    features, caches = model.extend(prompts, mask, caches, jnp.int32(0))
    first = choose(features[jnp.arange(batch), last], 0)
    tokens = jnp.full((batch, room), eos[0], jnp.int32).at[:, 0].set(first)
    return jax.lax.while_loop(unfinished, advance, (jnp.int32(1), tokens, caches))[1]
