"""Scaled dot-product attention."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from embrax.kernels import select
from embrax.kernels.operators import as_operator, is_for_onnx
from embrax.kernels.pattern import Attended, Operands, Pattern, in_use
from embrax.nn.functional.attention.problem import read_problem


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
    lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    window: int | None = None,
) -> Array:
    """`softmax(scale * query @ key.T + attn_mask) @ value`, with `scale = 1 / sqrt(E)` by default.

    Shapes: `(..., H, L, E), (..., H, S, E), (..., H, S, V) -> (..., H, L, V)`. Leading axes
    broadcast. With `enable_gqa`, consecutive query heads share a head of `key` and `value`.

    A query sees the keys that all of these allow:

    - `attn_mask` broadcasts to `(..., H, L, S)`. A boolean one is true where a query may look, and
      a floating one is added to the scores.
    - `is_causal` hides key `j` from query `i < j`.
    - `lengths`, of shape `(N,)`, counts each example's keys. The rest is padding.
    - `segment_ids`, of shape `(N, L)`, numbers packed documents. A query sees its own id only.
    - `window` leaves the last so many keys, the query's own included. It implies `is_causal`.

    A query that sees no key gives zeros, and a key that no query sees may hold anything.
    Dropout applies whenever `dropout_p > 0`, and needs `rng`. Memory is linear in the length.

    >>> x = jnp.zeros((3, 1))
    >>> scaled_dot_product_attention(x, x, jnp.array([[2.0], [4.0], [6.0]]), is_causal=True).T
    Array([[2., 3., 4.]], dtype=float32)
    """
    arrays, settings = (query, key, value, attn_mask), (dropout_p, is_causal, scale, enable_gqa)
    operands, pattern, lead = read_problem(*arrays, *settings, rng, lengths, segment_ids, window)
    output: Array = attend(operands, pattern, need_weights=False)[0]
    return output.reshape(*lead, *output.shape[2:])


@functools.partial(jax.jit, static_argnames="need_weights", inline=True)
def attend(operands: Operands, pattern: Pattern, need_weights: bool) -> tuple[Array, Array | None]:
    """The output, and on request the weights after dropout."""
    query, key, value, bias = operands
    alive, used = in_use(operands, pattern)
    # A weight of zero does not stop a NaN in a matrix product, forward or backward.
    if alive is not None:
        query = jnp.where(alive, query, 0)
    if used is not None:
        key, value = jnp.where(used, key, 0), jnp.where(used, value, 0)
    operands = Operands(query, key, value, bias)
    if need_weights:
        result, weights = plain(operands, pattern, 0)
        return result.output, weights
    output = select.attention(plain, operands, pattern)
    return output if alive is None else jnp.where(alive, output, 0), None


def plain(operands: Operands, pattern: Pattern, lead: Array | int) -> tuple[Attended, Array]:
    """Attention by its definition, for queries that start at key `lead`, and its weights."""
    query, key, value, bias = operands
    (batch, heads, length, _), (groups, source) = query.shape, key.shape[1:3]
    wide = jnp.promote_types(query.dtype, jnp.float32)

    def product(rows: Array, matrix: Array, subscripts: str, dtype: jnp.dtype) -> Array:
        # The query heads of one group are so many more rows, which spares repeating the keys.
        rows = rows.reshape(batch, groups, heads // max(groups, 1) * length, rows.shape[3])
        result = jnp.einsum(subscripts, rows, matrix, preferred_element_type=dtype)
        return result.reshape(batch, heads, length, result.shape[3])

    scores = product(query, key, "ngle,ngse->ngls", wide) * jnp.asarray(pattern.scale, wide)
    if bias is not None:
        scores += bias.astype(wide)
    if (seen := pattern.seen(bias, length, source, lead)) is not None:
        scores = jnp.where(seen, scores, -jnp.inf)
    # A row of nothing but -inf has no softmax, so it gets weights of zero.
    may_be_empty = pattern.may_hide_all(bias, length, source) or pattern.window is not None
    peak = jax.lax.stop_gradient(scores).max(3, keepdims=True, initial=-jnp.inf)
    peak = jnp.where(peak == -jnp.inf, 0, peak) if may_be_empty else peak
    weights = jnp.exp(scores - peak)
    total = weights.sum(3, keepdims=True)
    total = jnp.where(total == 0, 1, total) if may_be_empty else total
    weights /= total
    if is_for_onnx():  # The same, with one operator.
        weights = as_operator("Softmax", jax.nn.softmax, scores, axis=-1)
        if may_be_empty and seen is not None:
            weights = jnp.where(seen.any(3, keepdims=True), weights, 0)
    if pattern.dropout:
        weights *= pattern.dropout_factors(wide)
    weights = weights.astype(value.dtype)
    output = product(weights, value, "ngls,ngsv->nglv", value.dtype)
    return Attended(output, peak[..., 0], total[..., 0]), weights
