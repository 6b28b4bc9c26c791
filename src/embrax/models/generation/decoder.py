"""Generating tokens in one compiled loop."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import embrax as ex
from embrax.core.forward import faults
from embrax.core.symbolic import is_symbolic, surely_exceeds
from embrax.models.generation.choice import Choice, choose, has_no_choice
from embrax.models.generation.settings import choice_of, settle
from embrax.models.tokens import check_tokens, is_traced, require_method

_FEWEST_SLOTS, _LONGEST_CHUNK, _EXPORTED_CHUNK = 64, 512, 32


class _Stops(NamedTuple):
    """A row ends at one of `tokens`, from step `earliest` on, and is then filled with `filler`."""

    tokens: Any
    filler: Any
    earliest: Any
    count: Any


def generate(
    model: Any,
    input_ids: Array,
    max_new_tokens: int | None = None,
    *,
    attention_mask: Array | None = None,
    rng: Array | None = None,
    do_sample: bool | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    min_new_tokens: int | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    stop_at_eos: bool = True,
) -> Array:
    """The prompts followed by new tokens: the likeliest ones, or samples if `rng` is given.

    `model.empty_cache(batch_size, slots)` gives any pytree, and
    `model(input_ids, attention_mask, cache=cache)` the logits and the next cache. A setting that
    is not given comes from `model.generation_config`. A row that reaches an `eos_token_id` is
    filled with `pad_token_id`, or else the first of those, and the loop ends once every row has.
    Without a mask, a `pad_token_id` that is no stop token is taken for padding.

    Shapes: `(..., tokens) -> (..., tokens + max_new_tokens)`.
    """
    given = {name: x for name, x in locals().items() if name not in ("model", "rng", "input_ids")}
    if not isinstance(model, ex.Module) or not hasattr(model, "empty_cache"):
        raise ex.ConfigError(
            f"{type(model).__name__} cannot generate: that takes an ex.Module with a method "
            "empty_cache(batch_size, slots), whose call model(input_ids, attention_mask, "
            "cache=cache) returns the logits and the new cache."
        )
    require_method(model, "__call__", "generate", input_ids, attention_mask, cache=None)
    settings = settle(model, given, has_key=rng is not None)
    ids, mask = check_tokens(input_ids, attention_mask)
    # Known prompts are arranged in NumPy, which compiles nothing.
    xp: Any = jnp if is_traced(ids, mask) else np
    ids = xp.asarray(ids)
    mask = xp.asarray(_mask_by_ids(ids, settings) if mask is None else mask)
    *batch, length = ids.shape
    longest = _check_prompts(model, ids, mask)
    count = _count(model, settings, length, longest, is_asked_for=max_new_tokens is not None)

    # Each prompt's last token stands at slot `start`, after whole chunks of the others.
    start, slots = _start_and_slots(longest, count)
    order = xp.argsort(mask, axis=-1, stable=True)[..., length - longest :]

    def arranged(x: Any, after: Any) -> Any:
        rows = xp.take_along_axis(x, order, -1).reshape(-1, longest)
        rows = xp.pad(rows, ((0, 0), (start + 1 - longest, 0)))
        return xp.pad(rows, ((0, 0), (0, slots - start - 1)), constant_values=after)

    ids, stops = ids.astype(np.int32), _stops(settings, stop_at_eos, count)
    (tokens, failed), fault = _compiled_decode(
        model.eval(),
        arranged(xp.where(mask, ids, 0), stops.filler),
        arranged(mask, True),
        start,
        stops,
        rng if settings["do_sample"] else None,
        choice_of(settings),
        top_k=settings.get("top_k") if settings["do_sample"] else None,
    )
    xp = jnp if is_traced(tokens) else np
    if xp is jnp:
        faults.report(fault)
    elif (rows := np.flatnonzero(failed)).size:
        if fault is not None and faults.is_error(fault := np.asarray(fault)):
            raise faults.error_of(fault)
        raise ex.NonFiniteError(
            f"{type(model).__name__} gave logits that are NaN or infinite for prompt {rows[0]}, so "
            "there is no next token. Check its weights, and for float16 try bfloat16 or float32."
        )
    new = xp.asarray(tokens)[:, start + 1 : start + 1 + count].reshape(*batch, count)
    return jax.device_put(xp.concatenate([ids, new], axis=-1))  # type: ignore[no-any-return]


def _start_and_slots(longest: int, count: int) -> tuple[int, int]:
    """Sizes are rounded up, so that few programs serve all prompts."""
    if is_symbolic(longest, count):
        start = longest - 1 + (1 - longest) % _EXPORTED_CHUNK
        return start, start + count + _EXPORTED_CHUNK
    slots = _FEWEST_SLOTS
    while (start := longest - 1 + (1 - longest) % _chunk(slots)) + count >= slots:
        slots *= 2
    return start, slots


def _chunk(slots: int) -> int:
    """How many tokens of a prompt are read at once. That keeps the memory linear in its length."""
    return _EXPORTED_CHUNK if is_symbolic(slots) else min(slots // 4, _LONGEST_CHUNK)


def _stops(settings: dict[str, Any], stop_at_eos: bool, count: int) -> _Stops:
    tokens = np.array(settings.get("eos_token_id", ()) if stop_at_eos else ()).reshape(-1)
    if tokens.size and tokens.dtype.kind not in "iu":
        raise ex.ConfigError(f"eos_token_id must be a token id or a list, but got {tokens}.")
    tokens = np.append(tokens, -1).astype(np.int32)  # -1 stands for logits that are NaN.
    filler = np.int32(settings.get("pad_token_id", tokens[0]) if tokens.size > 1 else -1)
    return _Stops(tokens, filler, int(settings.get("min_new_tokens", 0)), count)


def _mask_by_ids(ids: Any, settings: dict[str, Any]) -> Any:
    """A stop token may be part of a text, and a single token is the start of one."""
    pad = settings.get("pad_token_id")
    if pad is None or pad in np.ravel(settings.get("eos_token_id", ())) or ids.shape[-1] == 1:
        return (jnp if is_traced(ids) else np).ones(ids.shape, bool)
    return ids != pad


def _count(
    model: Any, settings: dict[str, Any], length: int, longest: int, is_asked_for: bool
) -> int:
    """The number of new tokens. One that the call did not give is cut to what the context holds."""
    if is_symbolic(length) and "max_new_tokens" not in settings:
        raise ex.ConfigError("A prompt of symbolic length needs max_new_tokens.")
    count = int(settings.get("max_new_tokens", settings.get("max_length", length + 20) - length))
    if count < 1 and "max_new_tokens" not in settings:
        raise ex.ShapeError(
            f"A prompt of {length} tokens leaves no room within the max_length of "
            f"{length + count} in the model's generation_config. Pass max_new_tokens."
        )
    limit = getattr(model, "max_positions", longest + count)
    count = count if is_asked_for or is_symbolic(length) else min(count, max(limit - longest, 1))
    if surely_exceeds(longest + count, limit):
        raise ex.ShapeError(
            f"A prompt of {longest} tokens and {count} new ones exceed the model's {limit} "
            "positions. Shorten the prompt, or lower max_new_tokens."
        )
    return count


def _check_prompts(model: Any, ids: Any, mask: Any) -> int:
    """The number of tokens in the longest."""
    longest, vocabulary = ids.shape[-1], getattr(model, "vocab_size", 2**31)
    if not is_traced(ids, mask):
        if (wrong := ids[mask & ((ids < 0) | (ids >= vocabulary))]).size:
            raise ex.ShapeError(f"Token ids run from 0 to {vocabulary - 1}, but got {wrong[0]}.")
        if not mask.any(-1).all():
            raise ex.ShapeError(
                "A prompt is all padding. Give it one token or more, or if pad_token_id is a "
                "token there, pass an attention_mask of ones."
            )
        longest = int(mask.sum(-1).max(initial=1))
    return longest  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnames="top_k")
def _compiled_decode(*arguments: Any, top_k: int | None) -> Any:
    return faults.with_faults(lambda: _decode(*arguments, top_k=top_k))


def _decode(
    model: Any,
    tokens: Array,
    mask: Array,
    start: Array,
    stops: _Stops,
    rng: Array | None,
    choice: Choice,
    *,
    top_k: int | None,
) -> tuple[Array, Array]:
    """`tokens`, `(batch, slots)`, with new ones after slot `start`, and the rows that failed."""
    batch, slots = tokens.shape
    rows, chunk = jnp.arange(batch), _chunk(slots)

    def read(tokens: Array, at: Any, size: int, cache: Any) -> tuple[Array, Any]:
        ids, real = (jax.lax.dynamic_slice_in_dim(x, at, size, 1) for x in (tokens, mask))
        result = model(ids, real, cache=cache)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ex.ConfigError(
                f"Called with cache=, {type(model).__name__} must return (logits, cache), "
                f"but gave {type(result).__name__}."
            )
        return result[0][:, -1].astype(jnp.promote_types(result[0].dtype, jnp.float32)), result[1]

    def unfinished(state: Any) -> Array:
        step, ended = state[:2]
        return (step < stops.count) & ~ended.all()  # type: ignore[no-any-return]

    def advance(state: Any) -> Any:
        step, ended, tokens, failed, cache = state
        # A row that has ended holds its filler, which need not be a token.
        logits, cache = read(jnp.where(ended[:, None], 0, tokens), start + step, 1, cache)
        known = jnp.where(mask & (jnp.arange(slots) <= start + step), tokens, logits.shape[1])
        seen = jnp.zeros(logits.shape, bool).at[rows[:, None], known].set(True, mode="drop")
        is_stop = (jnp.arange(logits.shape[1])[:, None] == stops.tokens[None]).any(1)
        scores = jnp.where((is_stop & (step < stops.earliest))[None], -jnp.inf, logits)
        key = None if rng is None else jax.random.fold_in(rng, step)
        token = choose(scores, seen, key, choice, top_k).astype(jnp.int32)
        failed |= ~ended & has_no_choice(logits)
        token = jnp.where(ended, stops.filler, jnp.where(failed, -1, token))
        ended |= (token[:, None] == stops.tokens[None]).any(1)
        return step + 1, ended, tokens.at[:, start + step + 1].set(token), failed, cache

    # The logits of these tokens are not used, so XLA never computes them.
    cache = jax.lax.fori_loop(
        0,
        start // chunk,
        lambda index, cache: read(tokens, index * chunk, chunk, cache)[1],
        model.empty_cache(batch, slots),
    )
    state = jnp.int32(0), jnp.zeros(batch, bool), tokens, jnp.zeros(batch, bool), cache
    return jax.lax.while_loop(unfinished, advance, state)[2:4]
