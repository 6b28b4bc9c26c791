"""`generate`: checks the prompts and the settings, and lays the prompts out in a cache's slots."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import embrax as ex
from embrax.core.forward import faults
from embrax.core.symbolic import is_symbolic, surely_exceeds
from embrax.models.generation.loops import EXPORTED_CHUNK, Stops, Task, chunk_size, decode
from embrax.models.generation.settings import choice_of, settle
from embrax.models.tokens import check_tokens, is_traced, require_method

_FEWEST_SLOTS = 64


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
    rng, top_k = (rng, settings.get("top_k")) if settings["do_sample"] else (None, None)
    task = Task(model.eval(), arranged(mask, True), start, stops, rng, choice_of(settings), top_k)
    (_, tokens, _, failed), fault = decode(task, arranged(xp.where(mask, ids, 0), stops.filler))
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
        start = longest - 1 + (1 - longest) % EXPORTED_CHUNK
        return start, start + count + EXPORTED_CHUNK
    slots = _FEWEST_SLOTS
    while (start := longest - 1 + (1 - longest) % chunk_size(slots)) + count >= slots:
        slots *= 2
    return start, slots


def _stops(settings: dict[str, Any], stop_at_eos: bool, count: int) -> Stops:
    tokens = np.array(settings.get("eos_token_id", ()) if stop_at_eos else ()).reshape(-1)
    if tokens.size and tokens.dtype.kind not in "iu":
        raise ex.ConfigError(f"eos_token_id must be a token id or a list, but got {tokens}.")
    tokens = np.append(tokens, -1).astype(np.int32)  # -1 stands for logits that are NaN.
    filler = np.int32(settings.get("pad_token_id", tokens[0]) if tokens.size > 1 else -1)
    return Stops(tokens, filler, int(settings.get("min_new_tokens", 0)), count)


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
