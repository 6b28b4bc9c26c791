"""Reductions across the replicas of a `pmap` or `shard_map`."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from embrax.core.arrays import widen
from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError
from embrax.core.forward.marks import marked_statistic
from embrax.core.tracing import has_axis, is_traced, vary

T = TypeVar("T")

REPLICA_AXIS = "replica"
"""The axis name under which BatchNorm, the losses and Dropout treat devices as one batch."""

TENSOR_AXIS = "tensor"
SPLIT_AXES = "copy", REPLICA_AXIS, TENSOR_AXIS
"""The axes of a mesh over which embrax itself splits a state."""

REDUCTIONS = ("sum", "mean")
_BUCKETED = 1 << 16  # Arrays up to this size share one collective.


class MissingAxisError(ConfigError):
    """A collective names an axis that no transform around it has."""


def is_replicated() -> bool:
    """Whether the caller sees one of several shards of a batch."""
    return has_axis(REPLICA_AXIS) and jax.lax.axis_size(REPLICA_AXIS) > 1


def as_only_replica(fn: Callable[[], T]) -> T:
    """`fn()` under a `REPLICA_AXIS` of size 1."""
    results = jax.vmap(fn, axis_name=REPLICA_AXIS, axis_size=1)()
    return jax.tree.map(lambda x: x[0], results)  # type: ignore[no-any-return]


def gathered(weight: Any) -> Any:
    """A weight of a split state, whole where it is used.

    Left alone, the GPU's compiler keeps some weights split and moves the activations, which are
    larger. With a tensor axis it finds this layout itself. The CPU's would copy a stack for it.
    """
    mesh = jax.typeof(weight).sharding.mesh if is_traced(weight) else None
    if mesh is None or mesh.auto_axes != SPLIT_AXES or mesh.shape[TENSOR_AXIS] > 1:
        return weight
    if "NVIDIA" not in getattr(mesh.abstract_device, "device_kind", ""):
        return weight
    return _whole(weight)


@jax.custom_jvp
def _whole(weight: Array) -> Any:
    mesh = jax.typeof(weight).sharding.mesh
    return jax.lax.with_sharding_constraint(weight, NamedSharding(mesh, PartitionSpec()))


# The gradient stays free, so that it is scattered as it is summed.
_whole.defjvp(lambda primals, tangents: (_whole(*primals), *tangents))


def require_axis(axis_name: Hashable) -> frozenset[Hashable]:
    """The names in `axis_name`, if the caller runs under all of them."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not all(map(has_axis, names)):
        raise MissingAxisError(
            f"There is no axis named {axis_name!r} here. "
            f"Call this under jax.pmap(..., axis_name={axis_name!r}) or a jax.shard_map over it."
        )
    return frozenset(names)


def all_reduce(tree: T, axis_name: Hashable, op: str = "mean") -> T:
    """Sums or averages every leaf over the devices of a `jax.pmap` or `jax.shard_map`.

    Floating leaves are added in at least float32 and keep their dtype. Sums of integers and
    booleans are integers, and their means are floating.
    """
    require_choice("op", op, REDUCTIONS)
    axes = require_axis(axis_name)

    def wide(leaf: Array) -> Array:
        if op == "mean" or jnp.issubdtype(leaf.dtype, jnp.inexact):
            return widen(leaf)  # float16 overflows when summed across devices.
        return leaf.astype(jnp.int32) if leaf.dtype.itemsize < 4 else leaf

    def finish(total: Array, leaf: Array) -> Array:
        total = total / jax.lax.axis_size(axis_name) if op == "mean" else total
        return total.astype(leaf.dtype) if jnp.issubdtype(leaf.dtype, jnp.inexact) else total

    tree = jax.tree.map(jnp.asarray, tree)
    totals = jax.lax.psum(vary(jax.tree.map(wide, tree), axes), axis_name)
    return jax.tree.map(finish, totals, tree)  # type: ignore[no-any-return]


def bucketed_psum(tree: Any, axis: str) -> Any:
    """`psum`, with the small float32 leaves sent as one vector."""
    arrays, structure = jax.tree.flatten(tree)
    small = {i: x for i, x in enumerate(arrays) if x.size <= _BUCKETED and x.dtype == jnp.float32}
    summed = jax.lax.psum({i: x for i, x in enumerate(arrays) if i not in small}, axis)
    if small:
        bucket = jax.lax.psum(jnp.concatenate([x.ravel() for x in small.values()]), axis)
        parts = jax.lax.split(bucket, [x.size for x in small.values()])
        summed |= {i: part.reshape(small[i].shape) for i, part in zip(small, parts, strict=True)}
    return jax.tree.unflatten(structure, [summed[i] for i in range(len(arrays))])


def across_replicas(statistic: Array, op: str = "mean") -> Array:
    """The whole batch's value of what a layer has found on its shard."""
    if not is_replicated():
        return marked_statistic(statistic)
    return all_reduce(marked_statistic(statistic), REPLICA_AXIS, op)


@jax.custom_batching.custom_vmap
def _is_mapped(value: Array) -> Array:
    return jnp.zeros_like(value, bool)


@_is_mapped.def_vmap
def _is_mapped_rule(axis_size: int, in_batched: Any, value: Array) -> tuple[Array, bool]:
    return jnp.ones_like(value, bool), True


def shared_denominator(count: Array) -> Array:
    """What a loss divides its total by, so that the replicas' mean is the whole batch's loss.

    That is the replicas' average count. Under a user's inner `vmap` each lane is a loss of its
    own, and keeps its own count.
    """
    if not is_replicated():
        return count
    count = widen(count)
    average = all_reduce(count, REPLICA_AXIS)
    return jnp.where(_is_mapped(jax.lax.stop_gradient(average)), count, average)
