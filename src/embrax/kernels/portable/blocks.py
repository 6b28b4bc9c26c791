"""A loop over like blocks that never holds a second copy of their weights.

A scan needs its arrays stacked, and XLA copies each slice that it takes. So only the arrays that
are being differentiated are stacked, as their gradients must be; a train state holds those stacked
already, and XLA cancels the pair. The others stay where they are: a short loop is written out, and
a long one picks each block's arrays by its index.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from embrax.core.forward.marks import BLOCKS_SCOPE
from embrax.core.tracing import is_spread, vary, varying_axes
from embrax.kernels.loops import can_be_lean, fast_scan, is_costly
from embrax.kernels.switch import uses_reference

_MOST_WRITTEN_OUT = 16
_SMALL_BYTES = 1 << 18  # Copying so little costs less than avoiding it.

Columns = Sequence[Sequence[Array]]
"""For each of a block's arrays, that array of every block."""


class _Loop(NamedTuple):
    body: Any
    """The jaxpr of one block. Its constants are passed beside it."""
    results: Any
    depth: int
    remat: bool
    is_short: bool
    """Whether the loop is so quick that copying one block's weights at a time would dominate."""


def scan_blocks(
    body: Callable[[Any, list[Array], Any], Any],
    init: Any,
    columns: Columns,
    xs: Any,
    *,
    remat: bool,
    is_short: bool,
) -> Any:
    """As `lax.scan`, with `body(carry, one block's arrays, x)`. It is traced once."""
    columns = [vary(list(column), varying_axes(column)) for column in columns]
    first = [column[0] for column in columns], jax.tree.map(lambda x: x[0], xs)
    traced, shapes = jax.make_jaxpr(body, return_shape=True)(init, *first)
    count = len(jax.tree.leaves(xs)[0])
    loop = _Loop(traced.jaxpr, jax.tree.structure(shapes), count, remat, is_short)
    operands = list(traced.consts), init, columns, xs
    if traced.effects or uses_reference():
        return _run(loop, range(len(columns)), *operands)
    return _undifferentiated(loop, *operands)


def call_blocks(body: Callable[..., Any], carry: Any, each: Sequence[Any]) -> tuple[Any, list[Any]]:
    """`carry, y = body(carry, *operands)` for each block's operands. It is traced once.

    Nothing is stacked, so a block can write its own arrays in place.
    """

    def one_of_like_blocks(*operands: Any) -> Any:
        return body(*operands)

    once, ys = jax.jit(one_of_like_blocks), []
    for operands in each:
        carry, y = once(carry, *operands)
        ys.append(y)
    return carry, ys


def is_block(traced: Any) -> bool:
    """Whether a jaxpr is one that `call_blocks` calls."""
    return bool(getattr(traced, "jaxpr", traced).debug_info.func_name == "one_of_like_blocks")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _undifferentiated(loop: _Loop, *operands: Any) -> Any:
    return _run(loop, (), *operands)


@functools.partial(_undifferentiated.defjvp, symbolic_zeros=True)
def _differentiated(loop: _Loop, primals: Any, tangents: Any) -> Any:
    arrays, structure = jax.tree.flatten(primals)
    moving = {i: x for i, x in enumerate(jax.tree.leaves(tangents)) if _moves(x)}
    stacked = [i for i, column in enumerate(tangents[2]) if any(map(_moves, column))]

    def run(given: dict[int, Array]) -> Any:
        operands = jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(arrays)])
        return _run(loop._replace(is_short=False), stacked, *operands)

    return jax.jvp(run, ({i: arrays[i] for i in moving},), (moving,))


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _run(
    loop: _Loop, stacked: Sequence[int], constants: Any, init: Any, columns: Columns, xs: Any
) -> Any:
    def block(carry: Any, arrays: list[Array], x: Any) -> Any:
        results = jax.core.eval_jaxpr(loop.body, constants, *jax.tree.leaves((carry, arrays, x)))
        return jax.tree.unflatten(loop.results, results)

    def recomputing(fn: Any, is_rolled: bool) -> Any:
        if loop.remat:
            return jax.checkpoint(fn, prevent_cse=not is_rolled)
        is_lean = can_be_lean(loop.body) and not uses_reference()
        return jax.checkpoint(fn, policy=is_costly, prevent_cse=not is_rolled) if is_lean else fn

    apart = {i: column for i, column in enumerate(columns) if i not in stacked}
    if sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(apart)) < _SMALL_BYTES:
        apart = {}
    # On a mesh, a loop keeps XLA from gathering the weights of several blocks at once.
    is_few = loop.depth <= _MOST_WRITTEN_OUT and not any(map(is_spread, jax.tree.leaves(apart)))
    # Unless a pick is computed again, the backward pass stores it.
    if apart and (is_few or loop.is_short or not (loop.remat or can_be_lean(loop.body))):
        once, ys = jax.jit(recomputing(block, False)), []
        for index in range(loop.depth):
            x = jax.tree.map(lambda x, index=index: x[index], xs)
            init, y = once(init, [column[index] for column in columns], x)
            ys.append(y)
        return init, jax.tree.map(lambda *parts: jnp.stack(parts), *ys)

    def pick(index: int) -> dict[int, Array]:
        return {i: column[index] for i, column in apart.items()}

    def body(carry: Any, item: Any) -> Any:
        index, arrays, x = item
        if apart:
            picks = [functools.partial(pick, index) for index in range(loop.depth)]
            arrays = arrays | jax.lax.switch(index, picks)
        return block(carry, [arrays[i] for i in range(len(columns))], x)

    together = {i: jnp.stack(column) for i, column in enumerate(columns) if i not in apart}
    items = jnp.arange(loop.depth), together, xs
    return fast_scan(recomputing(body, True), init, items, differentiated=True, scope=BLOCKS_SCOPE)
