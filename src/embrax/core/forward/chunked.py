"""Running a function over a batch a few rows at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from embrax.core.checks import require_positive
from embrax.core.errors import ShapeError
from embrax.core.forward.lift import remat, scan
from embrax.core.node import Node


def chunked(fn: Callable[..., Any], size: int) -> Callable[..., Any]:
    """`fn` over the rows of its arguments, `size` at a time, with its results joined.

    Each chunk is computed again in the backward pass, so only one chunk's activations are held.
    A loss that compares all rows with each other, as a contrastive one does, is then exact on a
    batch too large for one pass. Models and scalars among the arguments go whole to each chunk.

    >>> chunked(jnp.square, 2)(jnp.arange(5)).tolist()
    [0, 1, 4, 9, 16]
    """
    require_positive("size", size)

    def in_chunks(*args: Any, **kwargs: Any) -> Any:
        items, structure = jax.tree.flatten((args, kwargs), lambda x: isinstance(x, Node))
        cut = {i: jnp.asarray(x) for i, x in enumerate(items) if _has_rows(x)}
        if len(counts := {len(x) for x in cut.values()}) != 1:
            raise ShapeError(
                "ex.chunked cuts every array argument by rows, so they need one leading size, but "
                f"got {sorted(counts)}. Close over an array that is the same for all rows."
            )

        def call(rows: dict[int, Any]) -> Any:
            given = jax.tree.unflatten(structure, [rows.get(i, x) for i, x in enumerate(items)])
            result, count = fn(*given[0], **given[1]), len(rows[min(rows)])
            if wrong := [x for x in map(jnp.shape, jax.tree.leaves(result)) if x[:1] != (count,)]:
                raise ShapeError(
                    f"The function of ex.chunked must give a row for each of its {count} rows, but "
                    f"gave shape {wrong[0]}. Take means and sums of the joined result."
                )
            return result

        chunks, rest = divmod(counts.pop(), size)
        if chunks + bool(rest) < 2:
            return remat(call)(cut)
        full = {i: x[: chunks * size].reshape(chunks, size, *x.shape[1:]) for i, x in cut.items()}
        stacked = scan(lambda _, rows: (None, remat(call)(rows)), None, full)[1]
        parts = [jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), stacked)]
        parts += [remat(call)({i: x[-rest:] for i, x in cut.items()})] if rest else []
        return jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *parts)

    return in_chunks


def _has_rows(value: Any) -> bool:
    return not isinstance(value, Node) and bool(getattr(value, "shape", ()))
