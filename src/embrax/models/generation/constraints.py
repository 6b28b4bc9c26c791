"""The settings that lower, ban or force tokens before one is chosen, in transformers' order."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import embrax as ex
from embrax.models.generation.choice import number_of
from embrax.models.generation.settings import token_ids


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constraints:
    """`banned` pairs tokens with the steps at which they are, as `(tokens, first, end)`.

    `forced` pairs tokens with the one step that takes no others. `source` has the tokens of the
    input, if runs of those are not to be repeated.
    """

    repetition_penalty: Any
    bad_phrases: tuple[Any, ...]
    banned: tuple[tuple[Any, Any, Any], ...]
    forced: tuple[tuple[Any, Any], ...]
    source: Any
    ngram_size: int = dataclasses.field(metadata={"static": True})
    source_ngram_size: int = dataclasses.field(metadata={"static": True})


def constraints_of(
    settings: Mapping[str, Any], stops: Any, source: Any, length: Any, count: int
) -> Constraints:
    """For `count` new tokens after prompts of `length`. `source` is `None` for audio."""

    def listed(name: str) -> Any:
        return token_ids(name, settings.get(name))

    phrases = [token_ids("bad_words_ids", x) for x in settings.get("bad_words_ids", ())]
    if not all(map(len, phrases)):
        raise ex.ConfigError("bad_words_ids holds lists of token ids, and none may be empty.")
    words = np.array([x[0] for x in phrases if len(x) == 1 and x[0] not in stops], np.int32)
    first_forced = listed("forced_bos_token_id")[: 1 if length == 1 else 0]
    shortest = settings.get("min_length", 0)
    earliest = settings.get("min_new_tokens", shortest and shortest - length)
    banned = (
        (stops, 0, earliest),
        (np.concatenate([words, listed("suppress_tokens")]), 0, count),
        (listed("begin_suppress_tokens"), len(first_forced), len(first_forced) + 1),
    )
    forced = (first_forced, 0), (listed("forced_eos_token_id"), count - 1)
    copied = 0 if source is None else int(settings.get("encoder_no_repeat_ngram_size", 0))
    return Constraints(
        number_of(settings, "repetition_penalty", 1),
        tuple(x for x in phrases if len(x) > 1),
        tuple(x for x in banned if x[0].size),
        tuple(x for x in forced if x[0].size),
        source if copied else None,
        int(settings.get("no_repeat_ngram_size", 0)),
        copied,
    )


def _marked(tokens: Array, like: Array) -> Array:
    """Flags `(batch, vocabulary)` at each row's `tokens`. A negative id marks none."""
    rows = jnp.arange(tokens.shape[0])[:, None]
    places = jnp.where(tokens < 0, like.shape[1], tokens)
    return jnp.zeros((tokens.shape[0], like.shape[1]), bool).at[rows, places].set(True, mode="drop")


def _repeating(text: Array, source: Array, size: int) -> Array:
    """The tokens with which `text` would end in a run of `size` from `source`, and -1 elsewhere."""
    if not 0 < size <= min(text.shape[1], source.shape[1]):
        return text[:, :0]
    starts = source.shape[1] - size + 1
    is_match = source[:, :starts] >= 0
    for offset in range(size - 1):
        is_match &= source[:, offset : offset + starts] == text[:, offset + 1 - size, None]
    return jnp.where(is_match, source[:, size - 1 :], -1)


def constrained(scores: Array, known: Array, step: Any, constraints: Constraints) -> Array:
    """Shapes: `(batch, vocabulary)`, kept. `known` has each row's tokens so far, and else -1."""
    if (penalty := constraints.repetition_penalty) is not None:
        lowered = jnp.where(scores < 0, scores * penalty, scores / penalty)
        scores = jnp.where(_marked(known, scores), lowered, scores)
    if constraints.ngram_size or constraints.source_ngram_size or constraints.bad_phrases:
        text = jnp.take_along_axis(known, jnp.argsort(known >= 0, stable=True), 1)
        endings = [
            jnp.where((text[:, 1 - len(x) :] == x[None, :-1]).all(1, keepdims=True), x[-1], -1)
            for x in constraints.bad_phrases
            if len(x) <= text.shape[1]
        ]
        endings.append(_repeating(text, text, constraints.ngram_size))
        if (source := constraints.source) is not None:
            source = jnp.repeat(source, text.shape[0] // source.shape[0], 0)
            endings.append(_repeating(text, source, constraints.source_ngram_size))
        scores = jnp.where(_marked(jnp.hstack(endings), scores), -jnp.inf, scores)
    for tokens, first, end in constraints.banned:
        is_banned = _marked(tokens[None], scores) & (first <= step) & (step < end)
        scores = jnp.where(is_banned, -jnp.inf, scores)
    for tokens, at in constraints.forced:
        only = jnp.where(_marked(tokens[None], scores), 0, -jnp.inf)
        scores = jnp.where(step == at, only, scores)
    return scores
