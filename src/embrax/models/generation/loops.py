"""Reading a prompt and choosing each next token: in one compiled loop, or in Python's on a CPU."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import embrax as ex
from embrax.core.forward import faults
from embrax.core.notice import compiling
from embrax.core.symbolic import is_symbolic
from embrax.core.tracing import is_top_level
from embrax.kernels.rewrite.options import is_tuned_for_cpu
from embrax.kernels.rewrite.stages import in_stages
from embrax.models.generation.choice import Choice, choose, has_no_choice

_LONGEST_CHUNK, EXPORTED_CHUNK = 512, 32


class Stops(NamedTuple):
    """A row ends at one of `tokens`, from step `earliest` on, and is then filled with `filler`."""

    tokens: Any
    filler: Any
    earliest: Any
    count: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """What stays the same while one batch of prompts is continued.

    `mask` is `(batch, slots)`, and false at padding. Each prompt's last token is at slot `start`.
    """

    model: Any
    mask: Any
    start: Any
    stops: Stops
    rng: Array | None
    choice: Choice
    top_k: int | None = dataclasses.field(metadata={"static": True})


class Progress(NamedTuple):
    """The tokens `(batch, slots)` after `step` new ones, and the rows that have ended or failed."""

    step: Any
    tokens: Any
    ended: Any
    failed: Any


def chunk_size(slots: int) -> int:
    """How many tokens of a prompt are read at once. That keeps the memory linear in its length."""
    return EXPORTED_CHUNK if is_symbolic(slots) else min(slots // 4, _LONGEST_CHUNK)


def decode(task: Task, tokens: Any) -> tuple[Progress, Any]:
    """The tokens with the new ones after slot `start`, and any value that was out of range."""
    none = (np if is_top_level() else jnp).zeros(tokens.shape[:1], bool)
    progress = Progress(np.int32(0), tokens, none, none)
    if not is_top_level():
        return _decode_in_one_program(task, progress)  # type: ignore[no-any-return]
    placed = [x.sharding for x in jax.tree.leaves(task) if getattr(x, "committed", False)]
    is_on_one_device = all(len(sharding.device_set) == 1 for sharding in placed)
    if is_on_one_device and is_tuned_for_cpu(next(iter(placed), None)):
        return _decode_in_stages(task, progress)
    with compiling("the decoder"):
        return _decode_in_one_program(task, progress)  # type: ignore[no-any-return]


def _read(task: Task, tokens: Array, at: Any, size: int, cache: Any) -> tuple[Array, Any]:
    """The logits after `size` tokens from slot `at` on, and the cache with those."""
    ids, real = (jax.lax.dynamic_slice_in_dim(x, at, size, 1) for x in (tokens, task.mask))
    result = task.model(ids, real, cache=cache)
    if not isinstance(result, tuple) or len(result) != 2:
        raise ex.ConfigError(
            f"Called with cache=, {type(task.model).__name__} must return (logits, cache), "
            f"but gave {type(result).__name__}."
        )
    return result[0][:, -1].astype(jnp.promote_types(result[0].dtype, jnp.float32)), result[1]


def _read_chunk(task: Task, tokens: Array, index: Any, cache: Any) -> Any:
    """The logits of these tokens are not used, so they are never computed."""
    size = chunk_size(tokens.shape[1])
    return _read(task, tokens, index * size, size, cache)[1]


def _advance(task: Task, progress: Progress, cache: Any) -> tuple[Progress, Any]:
    (step, tokens, ended, failed), stops, at = progress, task.stops, task.start + progress.step
    batch, slots = tokens.shape
    # A row that has ended holds its filler, which need not be a token.
    logits, cache = _read(task, jnp.where(ended[:, None], 0, tokens), at, 1, cache)
    known = jnp.where(task.mask & (jnp.arange(slots) <= at), tokens, logits.shape[1])
    seen = (
        jnp.zeros(logits.shape, bool).at[jnp.arange(batch)[:, None], known].set(True, mode="drop")
    )
    is_stop = (jnp.arange(logits.shape[1])[:, None] == stops.tokens[None]).any(1)
    scores = jnp.where((is_stop & (step < stops.earliest))[None], -jnp.inf, logits)
    key = None if task.rng is None else jax.random.fold_in(task.rng, step)
    token = choose(scores, seen, key, task.choice, task.top_k).astype(jnp.int32)
    failed |= ~ended & has_no_choice(logits)
    token = jnp.where(ended, stops.filler, jnp.where(failed, -1, token))
    ended |= (token[:, None] == stops.tokens[None]).any(1)
    return Progress(step + 1, tokens.at[:, at + 1].set(token), ended, failed), cache


@jax.jit
def _decode_in_one_program(task: Task, progress: Progress) -> Any:
    def unfinished(carry: tuple[Progress, Any]) -> Any:
        return (carry[0].step < task.stops.count) & ~carry[0].ended.all()

    def run() -> Progress:
        chunks = task.start // chunk_size(progress.tokens.shape[1])
        read = functools.partial(_read_chunk, task, progress.tokens)
        cache = jax.lax.fori_loop(0, chunks, read, task.model.empty_cache(*progress.tokens.shape))
        return jax.lax.while_loop(unfinished, lambda x: _advance(task, *x), (progress, cache))[0]

    return faults.with_faults(run)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _empty_cache(model: Any, batch_size: int, slots: int) -> Any:
    return model.empty_cache(batch_size, slots)


@in_stages
def _checked_chunk(task: Task, where: tuple[Array, Array], cache: Any) -> Any:
    return faults.with_faults(lambda: _read_chunk(task, *where, cache))


@in_stages
def _checked_advance(task: Task, progress: Progress, cache: Any) -> Any:
    return faults.with_faults(lambda: _advance(task, progress, cache))


def _decode_in_stages(task: Task, progress: Progress) -> tuple[Progress, Any]:
    """A CPU spends far longer on a block than Python on calling it, so the loops can be here."""
    tokens, found = progress.tokens, []
    with compiling("the decoder"):
        cache = _empty_cache(task.model, *tokens.shape)
        advance = _checked_advance(task, progress, cache)
        read = _checked_chunk(task, (tokens, np.int32(0)), cache) if task.start else None
    for index in np.arange(task.start // chunk_size(tokens.shape[1]), dtype=np.int32):
        with compiling("the decoder", not index):
            cache, fault = read((tokens, index), cache)  # type: ignore[misc]
        found.append(fault)
    for step in range(task.stops.count):
        with compiling("the decoder", not step):
            (progress, cache), fault = advance(progress, cache)
        found.append(fault)
        if np.asarray(progress.ended).all():
            break
    errors = (x for x in found if x is not None and faults.is_error(np.asarray(x)))
    return progress, next(errors, None)
