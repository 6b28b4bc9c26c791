"""Scaled dot-product attention."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, is_floating
from embrax.core.checks import require_probability
from embrax.core.errors import ConfigError, ShapeError
from embrax.nn.functional import dropouts

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    rng: Array | None = None,
) -> Array:
    """`softmax(scale * query @ key.T + attn_mask) @ value`, with `scale = 1 / sqrt(E)` by default.

    Shapes: `(..., H, L, E), (..., H, S, E), (..., H, S, V) -> (..., H, L, V)`. Leading axes
    broadcast. With `enable_gqa`, consecutive query heads share a head of `key` and `value`.

    `attn_mask` broadcasts to `(..., H, L, S)`. A boolean one is true where a query may look, and
    a floating one is added to the scores. `is_causal` also hides key `j` from query `i < j`.
    A query that sees no key gives zeros. Dropout applies whenever `dropout_p > 0`, and needs `rng`.

    >>> x = jnp.zeros((3, 1))
    >>> scaled_dot_product_attention(x, x, jnp.array([[2.0], [4.0], [6.0]]), is_causal=True).T
    Array([[2., 3., 4.]], dtype=float32)
    """
    query, key, value = _prepare(query, key, value, enable_gqa)
    if require_probability("dropout_p", dropout_p) and rng is None:
        raise ConfigError(
            f"dropout_p={dropout_p} needs a key: pass rng=ex.next_key(self), "
            "and dropout_p=0.0 in evaluation."
        )
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, rng)[0]


def _prepare(query: Array, key: Array, value: Array, grouped: bool) -> tuple[Array, Array, Array]:
    query, key, value = as_array(query, "query"), as_array(key, "key"), as_array(value, "value")
    given = f"but got {query.shape}, {key.shape} and {value.shape}"
    if (
        min(query.ndim, key.ndim, value.ndim) < 2 + grouped
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        lead = "..., heads" if grouped else "..."
        raise ShapeError(
            f"query, key and value must be ({lead}, L, E), ({lead}, S, E) and ({lead}, S, V), "
            f"{given}."
        )
    dtype = jnp.result_type(query, key, value)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ShapeError(f"query, key and value must be floating, but got {dtype}.")
    leading = [query.shape[:-2], key.shape[:-2], value.shape[:-2]]
    if grouped:
        heads = query.shape[-3]
        if any(shape[-1] != heads and (not shape[-1] or heads % shape[-1]) for shape in leading):
            raise ShapeError(f"The heads of key and value must divide those of query, {given}.")
        leading = [shape[:-1] for shape in leading]
    try:
        np.broadcast_shapes(*leading)
    except ValueError:
        hint = "" if grouped else " For fewer heads in key and value, pass enable_gqa=True."
        raise ShapeError(
            f"The leading axes of query, key and value must broadcast, {given}.{hint}"
        ) from None
    if grouped:
        key, value = (jnp.repeat(x, heads // (x.shape[-3] or 1), axis=-3) for x in (key, value))
    return query.astype(dtype), key.astype(dtype), value.astype(dtype)


def attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    rng: Array | None,
) -> tuple[Array, Array]:
    """The output of attention, and its weights after dropout."""
    wide = jnp.promote_types(query.dtype, jnp.float32)
    length, source = query.shape[-2], key.shape[-2]
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    seen = jnp.tri(length, source, dtype=bool) if is_causal else None
    bias = None
    if mask is not None:
        mask = jnp.atleast_2d(as_array(mask, "attn_mask"))
        if is_floating(mask):
            bias = mask.astype(wide)
            mask = bias != -jnp.inf
        seen = mask if seen is None else mask & seen
    scores = jnp.einsum("...le,...se->...ls", query, key, preferred_element_type=wide) * scale
    if bias is not None:
        scores = scores + bias
    if seen is not None:
        alive = seen.any(-1, keepdims=True)
        scores = jnp.where(seen, scores, jnp.where(alive, -jnp.inf, 0.0))
    weights = jax.nn.softmax(scores, axis=-1)
    if mask is not None:
        weights = jnp.where(alive, weights, 0.0)
    if dropout_p:
        weights = dropouts.dropout(weights, dropout_p, True, rng=rng)
    weights = weights.astype(value.dtype)
    return jnp.einsum("...ls,...sv->...lv", weights, value), weights
