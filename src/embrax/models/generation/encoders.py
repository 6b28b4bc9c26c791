"""What comes before an encoder-decoder's first step: its encoder, and its decoder's prompt."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import embrax as ex
from embrax.models.generation.prompts import mask_by_ids
from embrax.models.generation.task import Reader, take_rows
from embrax.models.tokens import check_tokens, is_traced


def has_encoder(model: Any) -> bool:
    return all(hasattr(type(model), name) for name in ("encode", "decode"))


@ex.jit
def _encode(model: Any, inputs: Any, mask: Any) -> Any:
    return model.encode(inputs, mask)


def encoder_inputs(inputs: Any, mask: Any, settings: dict[str, Any]) -> tuple[Any, Any]:
    """Token ids are checked as a prompt's are. Features, as of audio, are the model's to check."""
    inputs = inputs if hasattr(inputs, "dtype") or mask is None else check_tokens(inputs, mask)[0]
    inputs = inputs if isinstance(inputs, jax.Array) else np.asarray(inputs)
    if not jnp.issubdtype(inputs.dtype, jnp.integer):
        return inputs, mask if mask is None or is_traced(mask) else np.asarray(mask)
    ids, mask = check_tokens(inputs, mask)
    return ids, mask_by_ids(ids, settings) if mask is None else mask


def reader_of(model: Any, inputs: Any, mask: Any) -> Reader:
    return Reader(model, {"encoded": _encode(model, inputs, mask)})


@functools.partial(jax.jit, static_argnums=4)
def _repeated(model: Any, encoded: Any, inputs: Any, mask: Any, times: int) -> Any:
    longer = jax.tree.map(lambda x: jnp.concatenate([x, x]), (inputs, mask))
    other = jax.eval_shape(model.encode, *longer)
    return take_rows(encoded, other, np.arange(len(inputs)).repeat(times), len(inputs))


def with_rows_repeated(reader: Reader, inputs: Any, mask: Any, times: int) -> Reader:
    """The beams or samples of one input share its pass through the encoder."""
    if times == 1:
        return reader
    encoded = _repeated(reader.model, reader.context["encoded"], inputs, mask, times)
    return Reader(reader.model, {"encoded": encoded})


def decoder_prompts(reader: Reader, rows: int, given: Any, settings: Mapping[str, Any]) -> Any:
    """The tokens `(rows, tokens)` with which the decoder starts."""
    start = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
    if start is None and given is None:
        raise ex.ConfigError(
            "The model's generation_config has no decoder_start_token_id. Pass one, or "
            "decoder_input_ids."
        )
    if given is None:
        columns = [start, *_forced_tokens(settings)]
        if None in columns[1:2] and "lang_to_id" in settings:
            languages = np.array(list(settings["lang_to_id"].values()), np.int32)
            columns[1] = _likeliest(reader, np.full((rows, 1), start, np.int32), languages)
        xp: Any = jnp if is_traced(*columns) else np
        return xp.stack([xp.broadcast_to(x, rows) for x in columns if x is not None], 1)
    ids = check_tokens(given, None)[0]
    if ids.ndim > 2 or ids.shape[:-1] not in ((), (1,), (rows,)):
        raise ex.ShapeError(
            f"decoder_input_ids must have a row for each of the {rows} inputs, or one for all, "
            f"but got shape {ids.shape}."
        )
    xp = jnp if is_traced(ids) else np
    ids = xp.broadcast_to(xp.asarray(ids), (rows, ids.shape[-1]))
    # transformers puts the start token before prompts that lack it.
    is_own = start is None or getattr(reader.model, "omits_prompt", False)
    if xp is np and not is_own and (ids[:, 0] != start).all():
        return np.pad(ids, ((0, 0), (1, 0)), constant_values=start)
    return ids


@ex.jit
def _likeliest(reader: Reader, ids: Any, among: Any) -> Any:
    logits, _ = reader.read(ids, jnp.ones(ids.shape, bool), reader.empty_cache(ids.shape[0], 2))
    return among[logits[:, among].argmax(1)]


def _forced_tokens(settings: Mapping[str, Any]) -> list[Any]:
    """What a speech model's settings put after the start: `None` is a language to be detected."""
    language, task = settings.get("language"), settings.get("task")
    if language is None and task is None:
        forced = settings.get("forced_decoder_ids", ())
        if [place for place, _ in forced] != list(range(1, len(forced) + 1)):
            raise ex.ConfigError(
                f"forced_decoder_ids must name the places 1, 2, ... in order, but got {forced}."
            )
        tokens = [token for _, token in forced] or [None]
    else:
        name = language if str(language).startswith("<|") else f"<|{language}|>"
        tokens = [language and _token_of(settings, "lang_to_id", name, "language")]
        tokens.append(_token_of(settings, "task_to_id", task or "transcribe", "task"))
    last = settings.get("no_timestamps_token_id")
    return tokens if last is None or tokens[-1] == last else [*tokens, last]


def _token_of(settings: Mapping[str, Any], table: str, name: Any, setting: str) -> Any:
    if name not in (known := settings.get(table, {})):
        options = ", ".join(x.strip("<|>") for x in known) or f"none, as it has no {table}"
        raise ex.ConfigError(
            f"{setting} is {settings.get(setting)!r}, but the model's generation_config knows "
            f"{options}."
        )
    return known[name]
