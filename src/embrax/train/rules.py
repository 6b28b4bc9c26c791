"""What one step does to the state, under each strategy.

A rule returns the new arrays, the metrics, and whether the step was finite.
"""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from embrax.core.arrays import widen
from embrax.core.mean import Mean
from embrax.core.replicas import REPLICA_AXIS
from embrax.parallel.strategies import Asynchronous, LocalSGD
from embrax.train.engines import Work, bucketed_psum, per_replica
from embrax.train.objective import Objective, Totals
from embrax.train.plan import Plan
from embrax.train.state import Moving, all_finite, choose

Stepped: TypeAlias = tuple[Moving, dict[str, Mean], Array]


def _updated(plan: Plan, moving: Moving, grads: Any, wanted: Array, **extra: Any) -> Moving:
    """The state with one optimiser update, if it is `wanted`."""
    if not isinstance(plan.optimizer, optax.GradientTransformationExtraArgs):
        extra = {}
    old = moving.weights, moving.moments
    weights, moments = choose(wanted, plan.update(*old, grads, **extra), old)
    return moving._replace(weights=weights, moments=moments)


def _factor(strategy: Any) -> int:
    return strategy.num_devices if getattr(strategy, "reduce", "mean") == "sum" else 1


def synchronous(strategy: Any, work: Work, moving: Moving, shardings: Moving | None) -> Stepped:
    """One device, `Synchronous`, `Sharded`, and `Asynchronous` without staleness."""
    totals = None
    if shardings is not None and getattr(strategy, "engine", "pmap") == "pmap":
        totals = work.by_shards(moving, [sharding.spec for sharding in shardings.weights])  # type: ignore[attr-defined]
    if totals is None:
        totals = work.whole_batch(moving)
    factor, loss = _factor(strategy), totals.metrics["loss"].value
    grads = [g * factor if factor > 1 else g for g in totals.grads]
    finite = all_finite((loss, grads))
    extra = {"value": loss * factor, "value_fn": work.loss_at(moving.buffers, factor)}
    moving = _updated(work.objective.plan, moving, grads, finite, **extra)
    buffers = choose(finite, totals.buffers, moving.buffers)
    return moving._replace(buffers=buffers), totals.metrics, finite


def asynchronous(strategy: Asynchronous, work: Work, moving: Moving) -> Stepped:
    """The queue holds each device's own gradients, so that summing one waits for nothing."""
    queue, queued, count = moving.slot["queue"], moving.slot["queued"], strategy.num_devices
    totals = work.by_shards(moving, None)
    if totals is None:
        totals = work.whole_batch(moving)
        shares = tuple(jnp.broadcast_to(g / count, (count, *g.shape)) for g in totals.grads)
        totals = totals._replace(grads=shares)

    def total(oldest: Any) -> Any:
        return bucketed_psum([g[0] * _factor(strategy) for g in oldest], REPLICA_AXIS)

    stale = per_replica(total, strategy._mesh, PartitionSpec(REPLICA_AXIS), PartitionSpec())(
        queue[0]
    )
    loss = totals.metrics["loss"].value
    finite = all_finite((loss, totals.grads))
    is_full = queued.min() == strategy.staleness
    moving = _updated(work.objective.plan, moving, stale, finite & is_full, value=loss)
    slot = {"queue": (*queue[1:], totals.grads), "queued": jnp.minimum(queued + 1, len(queue))}
    buffers, slot = choose(finite, (totals.buffers, slot), (moving.buffers, moving.slot))
    return moving._replace(buffers=buffers, slot=slot), totals.metrics, finite


def local_sgd(strategy: LocalSGD, work: Work, moving: Moving) -> Stepped:
    """Between syncs only the metrics and one flag cross devices."""
    axis, plan = strategy._mesh.axis_names[0], work.objective.plan
    sizes = work.rows.micro_sizes(strategy.num_devices, work.accumulate)
    patterns = list(dict.fromkeys(sizes))

    def own_totals(objective: Objective, shard: Any, own: Moving) -> Totals:
        def compute(pattern: tuple[int, ...]) -> Totals:
            if any(pattern):
                return objective.gradients(own.weights, own.buffers, shard, pattern)
            nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: compute(patterns[0])))
            return nothing._replace(buffers=own.buffers)  # type: ignore[no-any-return]

        if len(patterns) == 1:
            return compute(patterns[0])
        which = jnp.array(list(map(patterns.index, sizes)))[jax.lax.axis_index(axis)]
        return jax.lax.switch(which, [functools.partial(compute, x) for x in patterns])  # type: ignore[no-any-return]

    def averaged(weights: Any, buffers: Any) -> Any:
        def mean(x: Array, is_counter: bool = False) -> Array:
            if is_counter or not jnp.issubdtype(x.dtype, jnp.inexact):
                return jax.lax.pmax(x, axis)  # type: ignore[no-any-return]
            return jax.lax.pmean(widen(x), axis).astype(x.dtype)  # type: ignore[no-any-return]

        counters = (entry.is_counter for entry in plan.buffers)
        return tuple(map(mean, weights)), tuple(map(mean, buffers, counters))

    def replica(objective: Objective, shard: Any, *parts: Any) -> Any:
        weights, moments, buffers, since_sync = jax.tree.map(lambda x: x[0], parts)
        own = Moving(weights, moments, buffers, since_sync, {}, {})
        totals = own_totals(objective, shard, own)
        loss = totals.metrics["loss"]
        faults = (~all_finite((loss.total, totals.grads))).astype(jnp.float32)
        metrics, faults = bucketed_psum((totals.metrics, faults), axis)
        finite = (faults == 0) & jnp.isfinite(metrics["loss"].value)
        own = _updated(plan, own, totals.grads, finite & (loss.count != 0), value=loss.value)
        since_sync += finite
        is_due = finite & (since_sync >= strategy.sync_every)
        kept = own.weights, choose(finite, totals.buffers, buffers)
        weights, buffers = jax.lax.cond(is_due, averaged, lambda *same: same, *kept)
        parts = weights, own.moments, buffers, jnp.where(is_due, 0, since_sync)
        return jax.tree.map(lambda x: x[None], parts), metrics, finite

    own, shared = PartitionSpec(axis), PartitionSpec()
    parts = moving.weights, moving.moments, moving.buffers, moving.slot["since_sync"]
    (weights, moments, buffers, since_sync), metrics, finite = work.on_replicas(
        replica, parts, own, (own, shared, shared)
    )
    slot = {"since_sync": since_sync}
    return Moving(weights, moments, buffers, moving.step, slot, moving.scaling), metrics, finite
