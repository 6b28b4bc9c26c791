"""Reductions across the replicas of a `pmap` or `shard_map`."""

from collections.abc import Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import widen
from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError
from embrax.core.tracing import has_axis, vary

T = TypeVar("T")

REPLICA_AXIS = "replica"
"""The axis name under which BatchNorm, the losses and Dropout treat devices as one batch."""

REDUCTIONS = ("sum", "mean")


def is_replicated() -> bool:
    """Whether the caller sees one of several shards of a batch."""
    return has_axis(REPLICA_AXIS) and jax.lax.axis_size(REPLICA_AXIS) > 1


def require_axis(axis_name: Hashable) -> frozenset[Hashable]:
    """The names in `axis_name`, if the caller runs under all of them."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not all(map(has_axis, names)):
        raise ConfigError(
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


def replica_mean(tree: T) -> T:
    """The mean over `REPLICA_AXIS`, or `tree` itself where there is no such axis."""
    return all_reduce(tree, REPLICA_AXIS) if is_replicated() else tree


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
