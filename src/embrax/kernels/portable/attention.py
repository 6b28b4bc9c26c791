"""Attention a block of queries at a time, in memory linear in the length.

Each block is the plain form, and is computed again in the backward pass. So this takes any mask,
and JAX differentiates it to any order.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import widen
from embrax.kernels.pattern import Attended, Operands, Pattern, Plain, padded_to, part

BLOCK = 256
# The blocks of one loop take equally many keys. With more loops, causal ones skip more.
_CAUSAL_LOOPS = 4


def _loops(pattern: Pattern, length: int, source: int) -> Iterator[tuple[Any, int, int]]:
    """Each loop's first queries, and how many queries and keys its blocks have."""
    count, rest = divmod(length, BLOCK)
    reach = source if pattern.window is None else min(source, pattern.window + BLOCK - 1)
    parts = _CAUSAL_LOOPS if pattern.is_causal and 2 * reach > min(length, source) else 1
    starts = np.array_split(np.arange(count, dtype=np.int32) * BLOCK, parts)
    for firsts, rows in [
        *((x, BLOCK) for x in starts),
        (np.array([count * BLOCK], np.int32), rest),
    ]:
        if len(firsts) and rows:
            yield firsts, rows, min(reach, int(firsts[-1]) + rows) if pattern.is_causal else source


def _first_key(pattern: Pattern, end: Any, columns: int, source: int) -> Any:
    """Where the `columns` keys begin that a block of queries before `end` may see."""
    return 0 if pattern.window is None else jnp.maximum(jnp.minimum(end, source) - columns, 0)


def blockwise(plain: Plain, operands: Operands, pattern: Pattern) -> Attended:
    query, key, value, bias = operands
    length, source = query.shape[2], key.shape[2]
    # The blocks' gradients are added in the dtype of what they slice.
    shared = jax.tree.map(widen, (key, value, bias))

    def block(columns: int, shared: Any, item: Any) -> Attended:
        start, query = item
        rows = query.shape[2]
        first = _first_key(pattern, start + rows, columns, source)
        key, value = (x.astype(query.dtype) for x in part(shared[:2], 2, first, columns))
        own, bias = part(part((pattern, shared[2]), 2, start, rows), 3, first, columns)
        return plain(Operands(query, key, value, bias), own, start - first)[0]

    loops, results = list(_loops(pattern, length, source)), []
    pieces = jax.lax.split(query, [len(starts) * rows for starts, rows, _ in loops], 2)
    for (starts, rows, columns), piece in zip(loops, pieces, strict=True):
        blocks = jnp.moveaxis(piece.reshape(*piece.shape[:2], -1, rows, piece.shape[3]), 2, 0)
        once = jax.checkpoint(functools.partial(block, columns), prevent_cse=len(starts) == 1)
        results.append(jax.lax.map(functools.partial(once, shared), (starts, blocks)))

    def join(*parts: Any) -> Any:
        return jnp.concatenate([jax.lax.collapse(jnp.moveaxis(x, 0, 2), 2, 4) for x in parts], 2)

    return jax.tree.map(join, *results)  # type: ignore[no-any-return]


def blockwise_backward(
    operands: Operands, pattern: Pattern, result: Attended, cotangent: Any
) -> tuple[Any, ...]:
    """The gradients of the query, key and value, for an accelerator that has no kernel for them.

    The softmax's sums are known, so this moves fewer bytes than JAX's derivative of `blockwise`.
    """
    query, key, value, bias = operands
    (batch, heads, length, _), (groups, source) = query.shape, key.shape[1:3]
    wide = result.total.dtype
    # The mean over a row's keys of its weights' cotangents.
    means = (cotangent.astype(wide) * result.output.astype(wide)).sum(3, keepdims=True)
    by_query = query, cotangent, result.peak[..., None], result.total[..., None], means

    def grouped(x: Any) -> Any:
        return x.reshape(batch, groups, -1, x.shape[3])

    def block(rows: int, columns: int, sums: Any, start: Any) -> Any:
        def product(subscripts: str, x: Any, y: Any, dtype: Any) -> Any:
            found = jnp.einsum(subscripts, grouped(x), y, preferred_element_type=dtype)
            return found.reshape(batch, heads, rows, -1)

        def added(total: Any, x: Any, y: Any) -> Any:
            more = jnp.einsum(
                "ngls,ngle->ngse", grouped(x), grouped(y), preferred_element_type=wide
            )
            more += jax.lax.dynamic_slice_in_dim(total, first, columns, 2)
            return jax.lax.dynamic_update_slice_in_dim(total, more, first, 2)

        first = _first_key(pattern, start + rows, columns, source)
        # Without the barrier, XLA may keep the forward pass's scores for these.
        own_rows = jax.lax.optimization_barrier(part(by_query, 2, start, rows))
        queries, pulled, peak, total, mean = own_rows
        keys, values = part((key, value), 2, first, columns)
        own, own_bias = part(part((pattern, bias), 2, start, rows), 3, first, columns)
        scores = product("ngle,ngse->ngls", queries, keys, wide) * wide.type(pattern.scale)
        scores = scores if own_bias is None else scores + own_bias.astype(wide)
        kept = weights = jnp.exp(jnp.minimum(scores - peak, 0)) / total
        if (seen := own.seen(own_bias, rows, columns, start - first)) is not None:
            kept = weights = jnp.where(seen, weights, 0)
        if pattern.dropout:
            kept = weights * own.dropout_factors(wide)
        of_kept = product("nglv,ngsv->ngls", pulled, values, value.dtype).astype(wide)
        slopes = ((kept * of_kept - weights * mean) * pattern.scale).astype(query.dtype)
        sums = added(sums[0], slopes, queries), added(sums[1], kept.astype(value.dtype), pulled)
        return sums, product("ngls,ngse->ngle", slopes, keys, query.dtype)

    totals: list[Any] = [0, 0]
    pieces = []
    for starts, rows, columns in _loops(pattern, length, source):
        reach = columns if pattern.window is None else source
        zeros = tuple(jnp.zeros((batch, groups, reach, x.shape[3]), wide) for x in (key, value))
        sums, blocks = jax.lax.scan(functools.partial(block, rows, columns), zeros, starts)
        totals = [total + padded_to(source, x) for total, x in zip(totals, sums, strict=True)]
        pieces.append(jax.lax.collapse(jnp.moveaxis(blocks, 0, 2), 2, 4))
    return jnp.concatenate(pieces, 2), *(jnp.astype(x, key.dtype) for x in totals)
