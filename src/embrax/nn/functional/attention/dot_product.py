"""Scaled dot-product attention."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, is_floating
from embrax.core.checks import require_probability
from embrax.core.errors import ConfigError, ShapeError
from embrax.nn.functional.attention import cudnn
from embrax.nn.functional.dropouts import dropout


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
    A query that sees no key gives zeros, and a key that no query sees may hold anything.
    Dropout applies whenever `dropout_p > 0`, and needs `rng`.

    >>> x = jnp.zeros((3, 1))
    >>> scaled_dot_product_attention(x, x, jnp.array([[2.0], [4.0], [6.0]]), is_causal=True).T
    Array([[2., 3., 4.]], dtype=float32)
    """
    query, key, value = as_array(query, "query"), as_array(key, "key"), as_array(value, "value")
    shape = _scores_shape(query.shape, key.shape, value.shape, enable_gqa)
    dtype = jnp.result_type(query, key, value)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ShapeError(f"query, key and value must be floating, but got {dtype}.")
    query, key, value = query.astype(dtype), key.astype(dtype), value.astype(dtype)
    if attn_mask is not None:
        attn_mask = as_mask(attn_mask, "attn_mask")
        pairs = zip(attn_mask.shape[::-1], shape[::-1], strict=False)
        if attn_mask.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ShapeError(
                f"attn_mask must broadcast to the scores' shape {shape}, but got {attn_mask.shape}."
            )
    if scale is not None and np.ndim(scale):
        raise ConfigError(f"scale must be one number, but got shape {np.shape(scale)}.")

    def plain(query: Array, key: Array, value: Array) -> Array:
        if enable_gqa:
            key, value = _repeat_heads(key, shape[-3]), _repeat_heads(value, shape[-3])
        return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, rng)[0]

    if attn_mask is None and not dropout_p and cudnn.fits(query, key, value, is_causal, scale):
        fused = functools.partial(cudnn.attention, plain, is_causal, scale)
        output: Array = jax.lax.platform_dependent(query, key, value, cuda=fused, default=plain)
        return output
    return plain(query, key, value)


def as_mask(mask: Array, name: str) -> Array:
    mask = as_array(mask, name)
    if mask.dtype != bool and not is_floating(mask):
        raise ShapeError(
            f"{name} must be boolean, or floating to be added to the scores, but got {mask.dtype}. "
            "Convert zeros and ones with .astype(bool)."
        )
    return mask


def _scores_shape(
    query: tuple[int, ...], key: tuple[int, ...], value: tuple[int, ...], grouped: bool
) -> tuple[int, ...]:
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
        leading = np.broadcast_shapes(query[:-rank], key[:-rank], value[:-rank])
    except ValueError:
        hint = "" if grouped else " For fewer heads in key and value, pass enable_gqa=True."
        raise ShapeError(
            f"The leading axes of query, key and value must broadcast, {given}.{hint}"
        ) from None
    return (*leading, *query[-rank:-1], key[-2])


def _repeat_heads(x: Array, heads: int) -> Array:
    return x if x.shape[-3] == heads else jnp.repeat(x, heads // x.shape[-3], axis=-3)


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
    """The output of attention and its weights after dropout, for shapes that are checked."""
    if require_probability("dropout_p", dropout_p) and rng is None:
        raise ConfigError(
            f"dropout_p={dropout_p} needs a key: pass rng=ex.next_key(self) in training, "
            "and dropout_p=0.0 in evaluation."
        )
    wide = jnp.promote_types(query.dtype, jnp.float32)
    length, source = query.shape[-2], key.shape[-2]
    seen = jnp.tri(length, source, dtype=bool) if is_causal else None
    bias = alive = None
    if mask is not None:
        mask = jnp.atleast_2d(mask)
        if is_floating(mask):
            bias = mask.astype(wide)
            mask = bias != -jnp.inf
        seen = mask if seen is None else jnp.logical_and(*jnp.broadcast_arrays(mask, seen))
        alive = seen.any(-1, keepdims=True)
        query = jnp.where(alive, query, 0)
    if seen is not None and (mask is not None or length < source):
        # A weight of zero does not stop a NaN in a matrix product, forward or backward.
        used = seen.any(-2)[..., None]
        key, value = jnp.where(used, key, 0), jnp.where(used, value, 0)

    scores = jnp.einsum("...le,...se->...ls", query, key, preferred_element_type=wide)
    scores *= jnp.asarray(1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale, wide)
    if bias is not None:
        scores += jnp.broadcast_to(bias, scores.shape)
    if seen is not None:
        # A row of nothing but -inf has no softmax, so it gets a finite one that is then dropped.
        hidden = -jnp.inf if alive is None else jnp.where(alive, -jnp.inf, 0.0)
        scores = jnp.where(seen, scores, hidden)
    weights = jax.nn.softmax(scores, axis=-1)
    if alive is not None:
        weights = jnp.where(alive, weights, 0.0)
    if dropout_p:
        weights = dropout(weights, dropout_p, True, rng=rng)
    weights = weights.astype(value.dtype)
    return jnp.einsum("...ls,...sv->...lv", weights, value), weights
