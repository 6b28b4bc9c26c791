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
from embrax.kernels.pattern import Attended, Operands, Pattern, Plain, part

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


def blockwise(plain: Plain, operands: Operands, pattern: Pattern) -> Attended:
    query, key, value, bias = operands
    length, source = query.shape[2], key.shape[2]
    # The blocks' gradients are added in the dtype of what they slice.
    shared = jax.tree.map(widen, (key, value, bias))

    def block(columns: int, shared: Any, item: Any) -> Attended:
        start, query = item
        rows = query.shape[2]
        first = 0 if pattern.window is None else jnp.minimum(start + rows, source) - columns
        first = first if pattern.window is None else jnp.maximum(first, 0)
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
