"""Checking prompts, and laying them out in a cache's slots, after any earlier turns of a chat."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import embrax as ex
from embrax.core.symbolic import is_symbolic, surely_exceeds
from embrax.models.generation.task import Reader, Rows
from embrax.models.tokens import is_traced

_FEWEST_SLOTS, _LONGEST_CHUNK, _EXPORTED_CHUNK = 64, 512, 32


class Conversation(NamedTuple):
    """All that a model has read and written: pass it as `cache=`, with the next turn's tokens.

    `held` is the model's own cache of the slots before `last`. Without it, all is read again.
    """

    tokens: Any
    mask: Any
    last: Any
    held: Any


class Layout(NamedTuple):
    """`held` is a cache of the slots before `first`, if any."""

    rows: Rows
    first: Any
    start: Any
    chunk_size: int
    held: Any


def mask_by_ids(ids: Any, settings: dict[str, Any]) -> Any:
    """A stop token may be part of a text, and a single token is the start of one."""
    pad = settings.get("pad_token_id")
    if pad is None or pad in np.ravel(settings.get("eos_token_id", ())) or ids.shape[-1] == 1:
        return (jnp if is_traced(ids) else np).ones(ids.shape, bool)
    return ids != pad


def checked_prompts(model: Any, ids: Any, mask: Any) -> Any:
    """The ids, with 0 at padding whose id is outside the vocabulary."""
    vocabulary = getattr(model, "vocab_size", 2**31 - 1)
    is_known = (ids >= 0) & (ids < vocabulary)
    if not is_traced(ids, mask):
        if (wrong := ids[mask & ~is_known]).size:
            raise ex.ShapeError(f"Token ids run from 0 to {vocabulary - 1}, but got {wrong[0]}.")
        if not mask.any(-1).all():
            raise ex.ShapeError(
                "A prompt is all padding. Give it one token or more, or if pad_token_id is a "
                "token there, pass an attention_mask of ones."
            )
    return ids * (mask | (is_known & hasattr(model, "vocab_size")))


def longest_of(mask: Any) -> Any:
    return mask.shape[-1] if is_traced(mask) else int(mask.sum(-1).max(initial=1))


def count_of(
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


def earlier_turns(cache: Any, rows: int) -> Conversation:
    """With its tokens on the host, and cut after the last."""
    if not isinstance(cache, Conversation):
        raise ex.ConfigError(
            "cache= takes the .cache of a stream's step, or of generate(..., details=True), but "
            f"got {type(cache).__name__}."
        )
    if is_traced(*cache[:3]):
        raise ex.ConfigError("A chat's cache grows with its turns, so go on outside jax.jit.")
    if len(cache.tokens) != rows:
        raise ex.ShapeError(
            f"The cache holds {len(cache.tokens)} conversations, but there are {rows} prompts."
        )
    tokens, mask = (np.asarray(x)[:, : int(cache.last) + 1] for x in cache[:2])
    is_spent = any(x.is_deleted() for x in jax.tree.leaves(cache.held))  # Its stream went on.
    return Conversation(tokens, mask, int(cache.last), None if is_spent else cache.held)


def lay_out(
    reader: Reader, ids: Any, mask: Any, count: int, repeats: int, cache: Conversation | None
) -> Layout:
    """Each prompt `repeats` times, with its last token at `start`, after whole chunks of the rest.

    Sizes are rounded up, so that few programs serve all prompts. Known prompts are arranged in
    NumPy, which compiles nothing.
    """
    xp: Any = jnp if is_traced(ids, mask) else np
    given, first, held, slots = [ids, mask], 0, None, _FEWEST_SLOTS
    before = [x[:, :0] for x in given]
    if cache is not None:
        earlier = earlier_turns(cache, len(ids))
        if earlier.held is not None and repeats == 1:
            first, held, slots = earlier.last, earlier.held, cache.tokens.shape[1]
        before = [x[:, :first] for x in earlier[:2]]
        given = [xp.hstack([x[:, first:], y]) for x, y in zip(earlier[:2], given, strict=True)]
    longest = longest_of(given[1])
    if is_symbolic(longest, count):
        chunk = _EXPORTED_CHUNK
        start = longest - 1 + (1 - longest) % chunk
        slots = start + count + chunk
    else:
        while True:
            # A decoder's prompt beside an encoder is a few tokens.
            chunk = 4 if reader.context else min(slots // 4, _LONGEST_CHUNK)
            if (start := first + longest - 1 + (1 - longest) % chunk) + count < slots:
                break
            slots *= 2
    order = xp.argsort(given[1], axis=-1, stable=True)[:, given[1].shape[1] - longest :]

    def arranged(old: Any, new: Any) -> Any:
        gaps = start + 1 - first - longest, slots - start - 1
        whole = xp.hstack([old, xp.pad(xp.take_along_axis(new, order, -1), ((0, 0), gaps))])
        return whole if repeats == 1 else xp.repeat(whole, repeats, 0)

    tokens, mask = map(arranged, before, given)
    rows = Rows(tokens, mask, xp.zeros(tokens.shape, np.float32))
    held = None if held is None else _enlarged(reader, held, *tokens.shape)
    return Layout(rows, first, start, chunk, held)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _enlarged(reader: Reader, held: Any, batch_size: int, slots: int) -> Any:
    """A copy, so that the conversation can go on from there again."""
    empty = reader.empty_cache(batch_size, slots)
    pairs = zip(jax.tree.leaves(empty), jax.tree.leaves(held), strict=False)
    is_alike = len({jax.tree.structure(x) for x in (empty, held)}) == 1
    if not is_alike or any(x.ndim != y.ndim or x.dtype != y.dtype for x, y in pairs):
        raise ex.ConfigError("That cache is another model's. Start the conversation again.")
    return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice(x, y, (0,) * x.ndim), empty, held)
