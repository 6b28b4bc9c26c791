"""Checking what a model is called with, and where each token stands."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import embrax as ex
from embrax.core.forward.faults import is_collecting, require_valid
from embrax.core.symbolic import surely_exceeds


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
    if not ids.ndim or ids.shape[-1] == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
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
    if mask.dtype != bool:
        message = "attention_mask must be 1 at tokens and 0 at padding, but holds {}."
        require_valid(is_valid := (mask == 0) | (mask == 1), mask, message, ex.ShapeError)
        if is_traced(is_valid) and not is_collecting():
            # Nothing can be raised, so the row gets a token that no embedding has, and is NaN.
            is_valid = is_valid.all(-1, keepdims=True)
            ids, mask = jnp.where(is_valid, ids, -1), jnp.where(is_valid, mask, 1)
    return ids, mask.astype(bool)


def alongside(ids: Any, values: Any, name: str) -> Any:
    """`values` as integers, one for each token."""
    rows = _as_rows(values, name)
    if rows.shape != ids.shape or not jnp.issubdtype(rows.dtype, jnp.integer):
        raise ex.ShapeError(
            f"{name} must be integers of the ids' shape {ids.shape}, "
            f"but got {rows.dtype} {rows.shape}."
        )
    return rows


def require_room(length: int, limit: int) -> None:
    if surely_exceeds(length, limit):
        raise ex.ShapeError(
            f"The model takes {limit} tokens at most, but got {length}. Shorten or split the text."
        )


def takes(function: Any, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def require_method(model: Any, method: str, user: str, *args: Any, **kwargs: Any) -> None:
    """A subclass's own method is never passed over, so it has to take what `user` gives it."""
    if not takes(getattr(model, method, None), *args, **kwargs):
        wanted = ", ".join(["input_ids", "attention_mask", *(f"{name}=" for name in kwargs)])
        raise ex.ConfigError(
            f"{user} calls {type(model).__name__}.{method}({wanted}), which does not take those "
            "arguments. Add them to it, and pass them on."
        )


def latest_token(mask: Any) -> Array:
    """For each place, the index of the last token up to there, or -1 before the first."""
    places = jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - 1)
    return jax.lax.cummax(jnp.where(mask, places, -1), mask.ndim - 1)


def documents_of(segment_ids: Any, mask: Any = None) -> Array:
    """A number for each run of tokens with one id, so that an id used again is a new document.

    Padding belongs to the document before it, whatever its id.
    """
    if mask is not None:
        segment_ids = jnp.take_along_axis(segment_ids, jnp.maximum(latest_token(mask), 0), -1)
    return jnp.cumsum(jnp.diff(segment_ids, prepend=segment_ids[..., :1]) != 0, axis=-1)


def positions_of(mask: Array, documents: Array | None = None) -> Array:
    """How many tokens of its document come before each token. Padding is not counted."""
    counts = jnp.cumsum(mask, axis=-1)
    if documents is not None:
        is_first = jnp.diff(documents, prepend=documents[..., :1]) != 0
        counts -= jax.lax.cummax(jnp.where(is_first, counts - mask, 0), mask.ndim - 1)
    return jnp.maximum(counts - 1, 0)


def is_traced(*values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)
