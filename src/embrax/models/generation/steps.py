"""The two steps of a generation: reading a chunk of the prompts, and choosing the next tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax.models.generation.beams import extend_beams
from embrax.models.generation.choice import choose, has_no_choice
from embrax.models.generation.constraints import constrained
from embrax.models.generation.task import Progress, Rows, Task, take_rows


def _read(task: Task, rows: Rows, at: Any, size: int, cache: Any) -> tuple[Array, Any]:
    ids, mask = (jax.lax.dynamic_slice_in_dim(x, at, size, 1) for x in rows[:2])
    return task.reader.read(ids, mask, cache)


def read_chunk(task: Task, rows: Rows, index: Any, cache: Any) -> Any:
    """The logits of these tokens are not used, so they are never computed."""
    return _read(task, rows, task.first + index * task.chunk_size, task.chunk_size, cache)[1]


def _with_hook(task: Task, progress: Progress, scores: Array) -> Array:
    if (hook := task.hook) is None:
        return scores
    new, is_written = (
        jax.lax.dynamic_slice_in_dim(x, task.start + 1, hook.count, 1) for x in progress.rows[:2]
    )
    tokens = jnp.hstack([hook.prompts, jnp.where(is_written, new, task.stops.filler)])
    result = hook.function(scores, tokens, progress.step)
    if getattr(result, "shape", None) != scores.shape:
        raise ex.ShapeError(
            f"process_logits must give logits of the shape that it gets, {scores.shape}, but gave "
            f"{getattr(result, 'shape', type(result).__name__)}."
        )
    return jnp.asarray(result, scores.dtype)


def advance(task: Task, progress: Progress, cache: Any) -> tuple[Progress, Any]:
    (step, rows, ended, failed, _), at = progress, task.start + progress.step
    logits, cache = _read(task, rows, at, 1, cache)
    log_probs = jax.nn.log_softmax(logits)
    scores = logits if task.search is None else log_probs
    scores = constrained(scores, jnp.where(rows.mask, rows.tokens, -1), step, task.constraints)
    scores = _with_hook(task, progress, scores)
    log_probs = log_probs.astype(jnp.float32)
    if task.search is not None:
        # One beam may have every token banned, while the others go on.
        failed |= ~ended & (has_no_choice(logits) | jnp.isnan(scores).any(1))
        progress, parents = extend_beams(task, progress._replace(failed=failed), scores, log_probs)
        count, slots = rows.tokens.shape
        other = jax.eval_shape(lambda: task.reader.empty_cache(count + 1, slots))
        return progress, take_rows(cache, other, parents, count)
    key = None if task.rng is None else jax.random.fold_in(task.rng, step)
    token = choose(scores, key, task.choice, task.top_k).astype(jnp.int32)
    failed |= ~ended & (has_no_choice(scores) | jnp.isnan(logits).any(1))
    is_new = ~ended & ~failed
    log_prob = jnp.take_along_axis(log_probs, token[:, None], 1)[:, 0]
    column = jnp.where(is_new, token, 0), is_new, jnp.where(is_new, log_prob, 0)
    ended |= failed | (token[:, None] == task.stops.tokens[None]).any(1)
    return Progress(step + 1, rows.with_column(at + 1, *column), ended, failed, None), cache
