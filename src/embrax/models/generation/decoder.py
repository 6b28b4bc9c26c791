"""`generate` and `stream`: from a call's arguments to a task, and from its progress to a result."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

import embrax as ex
from embrax.core.tracing import is_top_level
from embrax.models.generation import encoders, prompts
from embrax.models.generation.beams import first_beams
from embrax.models.generation.choice import choice_of
from embrax.models.generation.constraints import constraints_of
from embrax.models.generation.loops import decode, step_by_step
from embrax.models.generation.prompts import Conversation
from embrax.models.generation.settings import is_any_out_of_range, settle, token_ids
from embrax.models.generation.task import Hook, Progress, Reader, Rows, Search, Stops, Task
from embrax.models.tokens import check_tokens, is_traced, require_method


class Generated(NamedTuple):
    """What `generate(..., details=True)` gives. The arrays have the shape of its usual result.

    Attributes:
        mask: True at the prompts' tokens, and at the new ones up to and with each row's stop.
        log_probs: Of each new token by the model alone, before any setting. Elsewhere 0.
        cache: For the next turn of a chat. An encoder-decoder has none.
    """

    tokens: Array
    mask: Array
    log_probs: Array
    cache: Conversation | None


class Step(NamedTuple):
    """One new token of each row, in NumPy. `mask` is false in a row that had ended."""

    tokens: Any
    mask: Any
    log_probs: Any
    cache: Conversation | None


class _Job(NamedTuple):
    """`shown` has the rows that the result starts with, and `batch` is its leading shape."""

    task: Task
    progress: Progress
    held: Any
    shown: Rows
    batch: tuple[int, ...]
    kept: int


@overload
def generate(
    model: Any,
    input_ids: Any = None,
    max_new_tokens: int | None = None,
    *,
    details: Literal[True],
    **settings: Any,
) -> Generated: ...
@overload
def generate(
    model: Any, input_ids: Any = None, max_new_tokens: int | None = None, **settings: Any
) -> Array: ...
def generate(
    model: Any,
    input_ids: Any = None,
    max_new_tokens: int | None = None,
    *,
    details: bool = False,
    **settings: Any,
) -> Any:
    """The prompts followed by new tokens: the likeliest ones, or samples if `rng` is given.

    `model.empty_cache(batch_size, slots)` gives any pytree, and
    `model(input_ids, attention_mask, cache=cache)` the logits and the next cache. An
    encoder-decoder takes ids or features, and gives its decoder's tokens. A row that reaches an
    `eos_token_id` is filled with `pad_token_id`, or else the first of those.

    Shapes: `(..., tokens) -> (..., tokens + max_new_tokens)`.

    Args:
        details: Gives `.tokens`, `.mask`, `.log_probs` and `.cache`, and not the tokens alone.
        settings: `attention_mask`, `rng`, `cache`, `process_logits`, `decoder_input_ids`,
            `stop_at_eos`, and transformers' own, such as `temperature` and `num_beams`. One of
            those that is not given comes from `model.generation_config`.
    """
    job = _job(model, input_ids, max_new_tokens, **settings)
    task, shown = job.task, job.shown
    progress, held = decode(task, job.progress, job.held, details)
    xp: Any = jnp if is_traced(progress.failed) else np
    rows, failed = Rows(*map(xp.asarray, progress.rows)), xp.asarray(progress.failed)
    if xp is np:
        _require_choice(model, failed)
    if progress.beams is not None:
        width, held = progress.beams.scores.shape[1], None
        best = np.flatnonzero(np.arange(len(failed)) % width < job.kept)
        rows = Rows(*map(xp.asarray, progress.beams.finished)).taken(best)
        failed, shown = failed.reshape(-1, width).any(1).repeat(job.kept), shown.taken(best)
    new = Rows(*(x[:, task.start + 1 : task.start + 1 + task.stops.count] for x in rows))
    filler = xp.where(failed[:, None], np.int32(-1), task.stops.filler)
    new = new._replace(tokens=xp.where(new.mask, new.tokens, filler))
    whole = (xp.hstack(pair) for pair in zip(shown, new, strict=True))
    tokens, mask, log_probs = (jax.device_put(x.reshape(*job.batch, x.shape[1])) for x in whole)
    if not details:
        return tokens
    return Generated(tokens, mask, log_probs, _conversation(task, rows, progress.step, held))


def stream(
    model: Any,
    input_ids: Any = None,
    max_new_tokens: int | None = None,
    cache: Conversation | None = None,
    **settings: Any,
) -> Iterator[Step]:
    """`generate`'s new tokens as they come, each in a step with its `.log_probs` and `.cache`.

    For the next turn of a chat, pass only its own tokens, and a step's `.cache`.
    """
    if not is_top_level():
        raise ex.ConfigError("A stream is a loop in Python. Under jax.jit, call generate.")
    job = _job(model, input_ids, max_new_tokens, cache=cache, **settings)
    if job.task.search is not None:
        raise ex.ConfigError(
            "A beam search knows its tokens only at the end. Call generate, or pass num_beams=1."
        )

    def steps(task: Task) -> Iterator[Step]:
        for progress, held in step_by_step(task, job.progress, job.held):
            _require_choice(model, progress.failed)
            at = task.start + int(progress.step)
            tokens, mask, log_probs = (
                np.array(np.asarray(x)[:, at]).reshape(job.batch) for x in progress.rows
            )
            cache = _conversation(task, progress.rows, int(progress.step), held)
            yield Step(np.where(mask, tokens, task.stops.filler), mask, log_probs, cache)

    return steps(job.task)


def _conversation(task: Task, rows: Rows, step: Any, held: Any) -> Conversation | None:
    last = task.start + step
    return None if task.reader.context else Conversation(rows.tokens, rows.mask, last, held)


def _require_choice(model: Any, failed: Any) -> None:
    if (rows := np.flatnonzero(failed)).size:
        raise ex.NonFiniteError(
            f"{type(model).__name__} gave logits that are NaN or infinite for row {rows[0]}, or "
            "the settings ban them all, so there is no next token. Check its weights, and for "
            "float16 try bfloat16 or float32."
        )


def _require_decoder(model: Any) -> None:
    if not isinstance(model, ex.Module) or not hasattr(model, "empty_cache"):
        raise ex.ConfigError(
            f"{type(model).__name__} cannot generate: that takes an ex.Module with a method "
            "empty_cache(batch_size, slots), whose call model(input_ids, attention_mask, "
            "cache=cache) returns the logits and the new cache."
        )
    if not encoders.has_encoder(model):
        require_method(model, "__call__", "generate", None, None, cache=None)


def _job(
    model: Any,
    inputs: Any,
    max_new_tokens: int | None,
    *,
    attention_mask: Any = None,
    rng: Array | None = None,
    cache: Conversation | None = None,
    process_logits: Callable[..., Array] | None = None,
    decoder_input_ids: Any = None,
    stop_at_eos: bool = True,
    **given: Any,
) -> _Job:
    _require_decoder(model)
    if inputs is None:  # As `model.generate(**processor(audio))` names them.
        inputs = given.pop(getattr(model, "main_input_name", "input_ids"), None)
    settings = settle(model, given | {"max_new_tokens": max_new_tokens}, has_key=rng is not None)
    width, kept = (int(settings.get(x, 1)) for x in ("num_beams", "num_return_sequences"))
    model, repeats = model.eval(), max(width, kept)
    if decoder_input_ids is not None and not encoders.has_encoder(model):
        raise ex.ConfigError(
            "decoder_input_ids are for an encoder-decoder. Put them in the prompt."
        )
    if encoders.has_encoder(model):
        if cache is not None:
            raise ex.ConfigError("An encoder-decoder has no chat. Pass decoder_input_ids instead.")
        source = encoders.encoder_inputs(inputs, attention_mask, settings)
        is_one_text = source[0].ndim == 1
        source = jax.tree.map(lambda x: x[None] if is_one_text else x, source)
        reader = encoders.reader_of(model, *source)
        ids = encoders.decoder_prompts(reader, source[0].shape[0], decoder_input_ids, settings)
        ids, mask = ids[0] if is_one_text else ids, None
        text = source if jnp.issubdtype(source[0].dtype, jnp.integer) else None
        reader = encoders.with_rows_repeated(reader, source[0], source[1], repeats)
    else:
        reader, (ids, mask) = Reader(model, {}), check_tokens(inputs, attention_mask)
        mask = prompts.mask_by_ids(ids, settings) if mask is None else mask
        text = ids, mask
    xp: Any = jnp if is_traced(ids, mask) else np
    batch = ids.shape[:-1] if kept == 1 else (*ids.shape[:-2], (1, *ids.shape)[-2] * kept)
    ids = xp.asarray(ids).reshape(-1, ids.shape[-1]).astype(np.int32)
    mask = xp.ones(ids.shape, bool) if mask is None else xp.asarray(mask).reshape(ids.shape)

    so_far = mask
    if cache is not None:
        so_far = xp.hstack([prompts.earlier_turns(cache, len(ids)).mask, mask])
    longest = prompts.longest_of(so_far)
    length = ids.shape[1] if cache is None else longest
    count = prompts.count_of(model, settings, length, longest, max_new_tokens is not None)
    readable = prompts.checked_prompts(model, ids, mask)
    layout = prompts.lay_out(reader, readable, mask, count, repeats, cache)
    shown = Rows(ids, mask, xp.zeros(ids.shape, np.float32))
    shown = shown if repeats == 1 else Rows(*(xp.repeat(x, repeats, 0) for x in shown))

    stops = token_ids("eos_token_id", settings.get("eos_token_id") if stop_at_eos else None)
    filler = np.int32(settings.get("pad_token_id", stops[0]) if stops.size else -1)
    search = Search(settings.get("length_penalty", 1) * 1.0, settings.get("early_stopping", False))
    task = Task(
        reader,
        layout.first,
        layout.start,
        Stops(np.append(stops, np.int32(-1)), filler, count),  # An empty array cannot be sharded.
        constraints_of(settings, stops, text and _without_padding(*text), length, count),
        None if process_logits is None else Hook(_as_pytree(process_logits), shown.tokens, count),
        search if width > 1 else None,
        rng if settings["do_sample"] else None,
        *choice_of(settings),
        layout.chunk_size,
    )
    failed = (np if is_top_level() else jnp).zeros(shown.tokens.shape[:1], bool)
    failed |= is_any_out_of_range(settings)
    beams = first_beams(layout.rows, width) if width > 1 else None
    progress = Progress(np.int32(0), layout.rows, failed, failed, beams)
    if getattr(model, "omits_prompt", False):
        shown = Rows(*(x[:, :0] for x in shown))
    return _Job(task, progress, layout.held, shown, batch, kept)


def _without_padding(ids: Any, mask: Any) -> Any:
    xp: Any = jnp if is_traced(ids, mask) else np
    return xp.where(mask, xp.asarray(ids).astype(np.int32), -1).reshape(-1, ids.shape[-1])


def _as_pytree(function: Callable[..., Array]) -> Any:
    """The arrays of a module or a `Partial` are traced, so that new values compile nothing."""
    return function if isinstance(function, ex.Module | Partial) else Partial(function)
