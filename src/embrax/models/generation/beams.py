"""Beam search, by transformers' rules. Each prompt's beams are neighbouring rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.models.generation.task import Progress, Rows, Task

_HOPELESS = -1e9


class Beams(NamedTuple):
    """The scores are `(prompts, beams)`: sums for those that run, and by length for `finished`."""

    scores: Any
    finished: Rows
    finished_scores: Any


def first_beams(rows: Rows, width: int) -> Beams:
    """A prompt's beams start alike, so only one of them counts."""
    shape = len(rows.tokens) // width, width
    scores = np.broadcast_to(np.where(np.arange(width), _HOPELESS, 0).astype(np.float32), shape)
    return Beams(scores, rows, np.full(shape, -np.inf, np.float32))


def _best(scores: Array, count: int) -> tuple[Array, Array]:
    """Each prompt's highest scores, and their places when all prompts' are in one row."""
    highest, places = jax.lax.top_k(scores, count)
    return highest, (places + scores.shape[1] * jnp.arange(len(scores))[:, None]).ravel()


def extend_beams(
    task: Task, progress: Progress, scores: Array, log_probs: Array
) -> tuple[Progress, Array]:
    """The search after one more token, and for each row the one that it goes on from."""
    assert task.search is not None
    beams, stops, length = progress.beams, task.stops, progress.step + 1
    (prompts, width), vocabulary = beams.scores.shape, scores.shape[1]
    # So many candidates leave enough to go on with, even if each beam takes every stop token.
    count = min(max(2, len(stops.tokens)), vocabulary) * width
    sums = (scores.astype(jnp.float32) + beams.scores.reshape(-1, 1)).reshape(prompts, -1)
    sums, places = _best(sums, count)
    parents, tokens = jnp.divmod(places, vocabulary)
    column = tokens.astype(jnp.int32), jnp.array(True), log_probs[parents, tokens]
    candidates = progress.rows.taken(parents).with_column(task.start + length, *column)
    is_last = length >= stops.count
    ends = (tokens[:, None] == stops.tokens[None]).any(1).reshape(sums.shape) | is_last

    was_done = progress.ended.reshape(prompts, width)[:, :1]
    penalty = task.search.length_penalty
    counts = ends & (jnp.arange(count) < width)[None] & ~was_done
    new_scores = jnp.where(counts, sums / length.astype(jnp.float32) ** penalty, -jnp.inf)
    finished_scores, kept = _best(jnp.hstack([beams.finished_scores, new_scores]), width)

    def joined(old: Array, new: Array) -> Array:
        by_prompt = [x.reshape(prompts, -1, x.shape[1]) for x in (old, new)]
        return jax.lax.collapse(jnp.concatenate(by_prompt, 1), 0, 2)

    finished = Rows(*map(joined, beams.finished, candidates)).taken(kept)
    running_scores, running = _best(jnp.where(ends, sums + _HOPELESS, sums), width)

    rule, worst = task.search.early_stopping, finished_scores[:, -1:]
    horizon = jnp.where((penalty > 0) & (rule == "never"), stops.count, length)
    may_improve = running_scores[:, :1] / horizon.astype(jnp.float32) ** penalty > worst
    is_done = was_done | ~may_improve | ((worst > -jnp.inf) & (rule is True))
    beams = Beams(running_scores, finished, finished_scores)
    ended = jnp.repeat(is_done[:, 0], width) | progress.failed
    progress = Progress(length, candidates.taken(running), ended, progress.failed, beams)
    return progress, parents[running]
