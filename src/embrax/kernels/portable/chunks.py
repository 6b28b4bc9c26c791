"""Row-wise functions run a chunk at a time, so that their intermediates stay small.

Each takes `fn(rows, shared)`. `rows` is a pytree of arrays with one leading size, and the output
of `fn` has that size too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from embrax.core.arrays import widen
from embrax.core.forward.replicas import SPLIT_AXES
from embrax.core.settings import WithSettings
from embrax.core.symbolic import is_symbolic
from embrax.core.tracing import vary, varying_axes
from embrax.kernels.switch import by_platform

RowFn: TypeAlias = Callable[[Any, Any], Array]


class ChunkSizes(NamedTuple):
    """The most rows in one chunk of one device, by the platform that the code is lowered for."""

    cpu: int
    other: int

    def run(self, count: int, work: Callable[[int], Any]) -> Any:
        """`work(chunks)`, for the number of chunks that `count` rows need."""
        cpu, other = (-(-count // size) for size in self)
        if cpu == other:
            return work(cpu)
        return by_platform(lambda: work(other), cpu=lambda: work(cpu))


def map_rows(fn: RowFn, sizes: ChunkSizes, rows: Any, shared: Any) -> Array:
    """`fn(rows, shared)`. The backward pass computes each chunk again."""
    if _is_symbolic(rows) or _count(rows) <= min(sizes):
        return fn(rows, shared)
    mapped = _by_device(functools.partial(_map_rows, fn, sizes), rows, shared)
    return jax.lax.collapse(mapped, 0, 2)


def _by_device(run: RowFn, rows: Any, shared: Any) -> Array:
    """`run` on each device's rows, with the results along a new first axis.

    Each device has a copy of `shared`, so that its gradient crosses the devices once, and not once
    for every chunk.
    """
    mesh = jax.typeof(jax.tree.leaves(rows)[0]).sharding.mesh
    axes = tuple(name for name in SPLIT_AXES[:2] if name in mesh.auto_axes)
    devices = math.prod(mesh.shape[name] for name in axes)
    if devices == 1 or _count(rows) % devices:
        return run(rows, shared)[None]

    def one_each(x: Array) -> Any:
        spec = PartitionSpec(axes, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    shares = jax.tree.map(lambda x: one_each(x.reshape(devices, -1, *x.shape[1:])), rows)
    copies = jax.tree.map(lambda x: one_each(jnp.broadcast_to(x, (devices, *x.shape))), shared)
    return jax.vmap(run)(shares, copies)


def _map_rows(fn: RowFn, sizes: ChunkSizes, rows: Any, shared: Any) -> Array:
    count = _count(rows)
    # Marked here, a shared array's gradient crosses the devices once and not for every chunk.
    wide = jax.tree.map(widen, vary(shared, varying_axes(rows)))  # The chunks' gradients add up.

    def of_chunk(chunk: Any) -> Array:
        return fn(chunk, jax.tree.map(lambda x, like: x.astype(like.dtype), wide, shared))

    def work(chunks: int) -> Array:
        once = jax.checkpoint(of_chunk, prevent_cse=False)
        return _join(jax.lax.map(once, _split(rows, chunks)), count)

    result: Array = sizes.run(count, work)
    return result


def sum_rows(fn: RowFn, sizes: ChunkSizes, rows: Any, shared: Any) -> Array:
    """`fn(rows, shared).sum()`. Its gradient is found in the same pass, and nothing is redone."""
    if _is_symbolic(rows) or _count(rows) <= min(sizes):
        return fn(rows, shared).sum()
    summed = functools.partial(_sum_rows, WithSettings.current(fn), sizes)
    return _by_device(summed, *vary((rows, shared), varying_axes(rows, shared))).sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sum_rows(fn: RowFn, sizes: ChunkSizes, rows: Any, shared: Any) -> Array:
    return _sum_and_gradients(fn, sizes, rows, shared, ((), ()))[0]


@functools.partial(_sum_rows.defjvp, symbolic_zeros=True)
def _sum_rows_jvp(fn: RowFn, sizes: ChunkSizes, primals: Any, tangents: Any) -> tuple[Array, Array]:
    moving = [
        {
            position: tangent
            for position, tangent in enumerate(jax.tree.leaves(part))
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }
        for part in tangents
    ]
    rows, shared = primals
    total, gradients = _sum_and_gradients(fn, sizes, rows, shared, tuple(map(tuple, moving)))
    # The output is one number, so the transpose of this product only scales the gradients.
    products = jax.tree.map(lambda g, t: (widen(g) * widen(t)).sum(), gradients, moving)
    return total, sum(jax.tree.leaves(products), jnp.zeros_like(total)).astype(total.dtype)


def _sum_and_gradients(
    fn: RowFn, sizes: ChunkSizes, rows: Any, shared: Any, wanted: tuple[tuple[int, ...], ...]
) -> tuple[Array, Any]:
    """The sum, and its gradients for the leaves of `rows` and `shared` at the `wanted` places."""
    count = _count(rows)

    def chunk_total(moving: Any, chunk: Any, real: Array) -> Array:
        values = fn(_replace(chunk, moving[0]), _replace(shared, moving[1]))
        return jnp.where(jnp.expand_dims(real, range(1, values.ndim)), values, 0).sum()

    def step(sums: Any, item: tuple[Any, Array]) -> tuple[Any, Any]:
        moving = _select(item[0], wanted[0]), _select(shared, wanted[1])
        total, (of_rows, of_shared) = jax.value_and_grad(chunk_total)(moving, *item)
        return jax.tree.map(jnp.add, sums, of_shared), (total, of_rows)

    def work(chunks: int) -> tuple[Array, Any]:
        zeros = jax.tree.map(lambda leaf: jnp.zeros_like(widen(leaf)), _select(shared, wanted[1]))
        items = _split((rows, jnp.ones(count, bool)), chunks)
        sums, (totals, of_rows) = jax.lax.scan(step, vary(zeros, varying_axes(rows)), items)
        return totals.sum(), [jax.tree.map(lambda leaf: _join(leaf, count), of_rows), sums]

    result: tuple[Array, Any] = sizes.run(count, work)
    return result


def _is_symbolic(rows: Any) -> bool:
    """Such rows are taken whole, since the number of chunks is not known."""
    return any(is_symbolic(*leaf.shape) for leaf in jax.tree.leaves(rows))


def _count(rows: Any) -> int:
    return jax.tree.leaves(rows)[0].shape[0]  # type: ignore[no-any-return]


def _select(tree: Any, positions: tuple[int, ...]) -> dict[int, Array]:
    leaves = jax.tree.leaves(tree)
    return {position: leaves[position] for position in positions}


def _replace(tree: Any, new: dict[int, Array]) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])


def _split(rows: Any, chunks: int) -> Any:
    """Pads with zeros and deals the rows in turn, so a sharded batch stays sharded in a chunk."""

    def deal(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, -len(leaf) % chunks)] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(len(padded) // chunks, chunks, *leaf.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(deal, rows)


def _join(dealt: Array, count: int) -> Array:
    chunks, size, *rest = dealt.shape
    return dealt.swapaxes(0, 1).reshape(chunks * size, *rest)[:count]
