"""Checks the arguments of attention, and brings them into the one shape that every form takes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, is_floating, widen
from embrax.core.checks import require_positive, require_probability
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.faults import require_valid
from embrax.core.numerics.precision import for_products
from embrax.core.numerics.random import as_key
from embrax.core.symbolic import is_symbolic, surely_exceeds
from embrax.core.tracing import is_traced
from embrax.kernels.pattern import Operands, Pattern
from embrax.nn.functional.masks import odd_words

Shape = tuple[int, ...]


def read_problem(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
    is_grouped: bool,
    rng: Array | None,
    lengths: Any = None,
    segment_ids: Any = None,
    window: int | None = None,
) -> tuple[Operands, Pattern, Shape]:
    """The operands, the pattern, and the leading axes `(..., H)` of the output."""
    arrays = for_products(as_array(query, "query"), as_array(key, "key"), as_array(value, "value"))
    shape = _scores_shape(arrays[0].shape, arrays[1].shape, arrays[2].shape, is_grouped)
    dtype = jnp.result_type(*arrays)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ShapeError(f"query, key and value must be floating, but got {dtype}.")
    lead, (length, source) = shape[:-2], shape[-2:]
    # Of three axes the first is the batch, if something is given for each example.
    by_example = [np.ndim(lengths) > 0, np.ndim(segment_ids) > 1]
    is_headless = len(lead) == 1 and any(by_example) and not is_grouped
    batch, heads = (lead, 1) if is_headless or not lead else (lead[:-1], lead[-1])

    def four_axes(x: Array, stretch: bool = False) -> Array:
        x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
        x = x[..., None, :, :] if is_headless or not lead else x
        if stretch or math.prod(x.shape[:-3]) != 1:
            x = jnp.broadcast_to(x, batch + x.shape[-3:])
        return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    query, key, value = (four_axes(x.astype(dtype), stretch=True) for x in arrays)
    groups = key.shape[1] if key.shape[1] == value.shape[1] else heads
    query, key, value = _heads(query, heads), _heads(key, groups), _heads(value, groups)

    if scale is not None and np.ndim(scale):
        raise ConfigError(f"scale must be one number, but got shape {np.shape(scale)}.")
    if scale is None and is_symbolic(query.shape[3]):
        scale = jnp.asarray(query.shape[3], float) ** -0.5
    if is_traced(scale):
        query, scale = (widen(query) * scale).astype(dtype), 1.0
    parts: dict[str, Any] = {
        "scale": 1 / math.sqrt(query.shape[3] or 1) if scale is None else float(scale),
        "is_causal": bool(is_causal) or window is not None,
    }
    if window is not None and not surely_exceeds(require_positive("window", window) + 1, length):
        parts["window"] = int(window)

    if lengths is not None:
        counts, is_wrong = _read_lengths(lengths, batch, source)
        parts |= {"keys": jnp.arange(source).reshape(1, 1, 1, -1) < counts, "keys_lead": True}
        query = query if is_wrong is None else jnp.where(is_wrong, jnp.nan, query)
    bias = None
    if mask is not None:
        mask = four_axes(_read_mask(mask, shape))
        if is_floating(mask):
            bias = mask
        elif mask.shape[1:3] == (1, 1):
            keys = jnp.broadcast_to(mask, (query.shape[0], 1, 1, source))
            parts |= {"keys": keys & parts.get("keys", True), "keys_lead": False}
        else:
            parts["mask"] = mask
    if segment_ids is not None:
        ids = _read_segments(segment_ids, batch, length, source)
        parts |= {"query_segments": ids[:, None, :, None], "key_segments": ids[:, None, None]}

    if dropout := require_probability("dropout_p", dropout_p):
        if rng is None:
            raise ConfigError(
                f"dropout_p={dropout_p} needs a key: pass rng=ex.next_key(self) in training, "
                "and dropout_p=0.0 in evaluation."
            )
        words = odd_words(as_key(rng), ((*query.shape[:3], 1), (1, 1, 1, source)))
        parts |= {"dropout": dropout, "query_words": words[0], "key_words": words[1]}
    return Operands(query, key, value, bias), Pattern(**parts), lead


def _heads(x: Array, count: int) -> Array:
    return x if x.shape[1] == count else jnp.repeat(x, count // x.shape[1], axis=1)


def as_mask(mask: Array, name: str) -> Array:
    mask = as_array(mask, name)
    if mask.dtype != bool and not is_floating(mask):
        raise ShapeError(
            f"{name} must be boolean, or floating to be added to the scores, but got {mask.dtype}. "
            "Convert zeros and ones with .astype(bool)."
        )
    return mask


def _read_mask(mask: Array, shape: Shape) -> Array:
    mask = as_mask(mask, "attn_mask")
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(
            f"attn_mask must broadcast to the scores' shape {shape}, but got {mask.shape}."
        )
    return mask


def _integers(value: Any, name: str, shape: Shape, meaning: str) -> Any:
    """`value` in NumPy if it is known and in reach, and else in JAX."""
    is_known = not any(
        is_traced(x) or not getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(value)
    )
    array = np.asarray(value) if is_known else jnp.asarray(value)
    if array.shape != shape or (array.size and array.dtype.kind not in "iu"):
        raise ShapeError(
            f"{name} must be integers of shape {shape}, {meaning}, but got {array.dtype} of shape "
            f"{array.shape}. Any other pattern goes in attn_mask."
        )
    return array


def _read_lengths(lengths: Any, batch: Shape, source: int) -> tuple[Array, Array | None]:
    """The counts `(N, 1, 1, 1)`. For a plain `jax.jit`, also which are out of range."""
    counts = _integers(lengths, "lengths", batch, "the number of keys in each example")
    counts = counts.reshape(-1, 1, 1, 1).astype(int)
    is_wrong = (counts < 0) | (counts > source)
    message = f"lengths must be from 0 to the {source} keys, but got {{}}."
    require_valid(~is_wrong, counts, message, ShapeError)
    if isinstance(counts, jax.Array):
        return jnp.where(is_wrong, source, counts), is_wrong
    return as_array(counts), None


def _read_segments(ids: Any, batch: Shape, length: int, source: int) -> Array:
    if length != source:
        raise ShapeError(
            f"segment_ids numbers queries and keys alike, but there are {length} queries and "
            f"{source} keys. Pass attn_mask=query_ids[:, None, :, None] == key_ids[:, None, None]."
        )
    ids = _integers(ids, "segment_ids", (*batch, length), "the document of each position")
    return as_array(ids, "segment_ids").astype(jnp.int32).reshape(math.prod(batch), length)


def _scores_shape(query: Shape, key: Shape, value: Shape, grouped: bool) -> Shape:
    given = f"but got {query}, {key} and {value}"
    rank = 3 if grouped else 2
    if min(map(len, (query, key, value))) < rank or query[-1] != key[-1] or key[-2] != value[-2]:
        lead = "..., heads" if grouped else "..."
        raise ShapeError(
            f"query, key and value must be ({lead}, L, E), ({lead}, S, E) and ({lead}, S, V), "
            f"{given}."
        )
    if grouped and any(not heads or query[-3] % heads for heads in (key[-3], value[-3])):
        raise ShapeError(f"The heads of key and value must divide those of query, {given}.")
    try:
        leading = jnp.broadcast_shapes(query[:-rank], key[:-rank], value[:-rank])
    except ValueError:
        hint = "" if grouped else " For fewer heads in key and value, pass enable_gqa=True."
        raise ShapeError(
            f"The leading axes of query, key and value must broadcast, {given}.{hint}"
        ) from None
    return (*leading, *query[-rank:-1], key[-2])
