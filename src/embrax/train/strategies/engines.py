"""What a strategy's `update` works with: gradients by either engine, and the optimiser."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from embrax.core.forward.faults import worst
from embrax.core.forward.replicas import REPLICA_AXIS, as_only_replica, bucketed_psum, is_replicated
from embrax.core.numerics.mean import Mean
from embrax.core.tracing import vary
from embrax.parallel.batch import Rows, split_sizes
from embrax.train.arrays import Variables
from embrax.train.gradients import Forward, Objective
from embrax.train.health import choose, is_usable, stays_finite
from embrax.train.optimizers import offering, offers, updated

ENGINES = "pmap", "jit"


class Backward(NamedTuple):
    """One batch's result. `grads` has the structure of the weights.

    Where they have a further, leading axis, their sum over it is the gradient.
    """

    grads: tuple[Array, ...]
    loss: Mean
    metrics: dict[str, Mean]
    buffers: tuple[Array, ...]
    finite: Array
    fault: Array | None = None
    loss_at: Callable[[dict[str, Array]], Array] | None = None
    """The loss as a function of the parameters, for optimisers that search along a line."""


class _NeedsLoss(Exception):
    """The optimiser evaluates the loss itself."""


def _no_loss(*args: Any) -> Any:
    raise _NeedsLoss


class _NeedsWholeBatch(Exception):
    """Shard by shard, a built-in layer or loss would not give the one-device answer."""


@dataclasses.dataclass(frozen=True)
class StepContext:
    """What a strategy's `update` is given as `step`: the batch, and how it is to be cut."""

    objective: Objective
    batch: Any
    rows: Rows
    accumulate: int
    mesh: Mesh | None = None
    batch_axes: tuple[str, ...] = ()
    specs: Sequence[PartitionSpec] = ()
    """Where the weights live."""
    may_use_shards: Callable[[], bool] = lambda: True
    """Asked before the loss is given one shard at a time."""

    def gradients(
        self, variables: Variables, engine: str = "jit", *, per_device: bool = False
    ) -> Backward:
        """The gradient that one device gets on the whole batch.

        With `per_device` it has a leading axis of devices, and is still to be summed over that.
        """
        if self.mesh is None and is_replicated():
            return self.judged(variables, *self._in_users_pmap(variables))
        result = self._by_shards(variables, per_device) if engine == "pmap" else None
        if result is None:
            grads, found = self._whole(self.objective, variables, self.rows.unpadded(self.batch))
            if per_device and self.mesh is not None:
                count = self.mesh.size
                grads = tuple(jnp.broadcast_to(g / count, (count, *g.shape)) for g in grads)
            result = grads, found
        judged = self.judged(variables, *result)
        return judged._replace(loss_at=functools.partial(self._loss_at, variables))

    def judged(self, variables: Variables, grads: Sequence[Array], found: Forward) -> Backward:
        """Finds whether the step would leave the state finite.

        Keeping the old state until the new one is checked would copy it. So the update is tried
        on the smallest weight alone, which shows a rate that is not finite; XLA drops the rest.
        """
        finite = is_usable(found.loss.value, grads) & stays_finite(found.buffers, variables.buffers)
        weights, moments, _, _ = variables
        if weights:
            tried = [g if g.ndim == w.ndim else g[0] for g, w in zip(grads, weights, strict=True)]
            structure = self.objective.structure
            update = offering(structure.optimizer, offers(found.loss.value, _no_loss))
            with contextlib.suppress(_NeedsLoss):
                new = updated(structure, weights, moments, tried, update)[0]
                at = min(range(len(weights)), key=lambda index: weights[index].size)
                finite &= stays_finite([new[at]], [weights[at]])
        return Backward(tuple(grads), found.loss, found.metrics, found.buffers, finite, found.fault)

    def optimize(
        self, variables: Variables, found: Backward, *, scale: int = 1, when: Any = True
    ) -> Variables:
        """The variables after one update with `scale` times the gradient, if that is finite."""
        structure, loss_at = self.objective.structure, found.loss_at
        grads = [g * scale if scale != 1 else g for g in found.grads]
        offered = offers(found.loss.value * scale, loss_at and (lambda x: loss_at(x) * scale))
        optimize = offering(structure.optimizer, offered)
        update: Any = functools.partial(updated, structure, grads=grads, update=optimize)
        is_due, old = found.finite & when, (variables.weights, variables.moments)
        if self.objective.on_cpu:  # There a `where` copies each array. On a GPU a branch stalls.
            weights, moments = jax.lax.cond(is_due, update, lambda *same: same, *old)
        else:
            weights, moments = choose(is_due, update(*old), old)
        return variables._replace(weights=weights, moments=moments)

    def on_each_device(self, fn: Callable[..., Any], args: Any, specs: Any, results: Any) -> Any:
        """Runs `fn(step, *args)` under `shard_map`, where `step` has that device's rows and key."""
        mesh, objective = self.mesh, self.objective
        assert mesh is not None

        count = self.rows.total
        places = Rows(((0, count),)).dealt(np.arange(count), mesh.size, self.accumulate)
        names = "fixed", "extra", "step", "key", "loss_scale", "is_halted"

        def device(shared: dict[str, Any], rows: Any, args: Any) -> Any:
            if mesh.size > 1:
                index = jax.lax.axis_index(self.batch_axes)
                shared = shared | {"key": jax.random.fold_in(shared["key"], index)}
            own = dataclasses.replace(objective, **shared, places=rows[1])
            return fn(dataclasses.replace(self, objective=own, batch=rows[0]), *args)

        specs = PartitionSpec(), PartitionSpec(self.batch_axes) if count else PartitionSpec(), specs
        dealt = self.rows.dealt(self.batch, mesh.size, self.accumulate)
        mapped = jax.shard_map(
            device, mesh=mesh, in_specs=specs, out_specs=results, check_vma=False
        )
        return mapped({name: getattr(objective, name) for name in names}, (dealt, places), args)

    def _loss_at(self, variables: Variables, params: dict[str, Array]) -> Array:
        objective, batch = self.objective, self.rows.unpadded(self.batch)
        weights = objective.structure.packing.pack(params)
        return objective.forward(weights, variables.buffers, batch, objective.key).loss.value

    def _whole(self, objective: Objective, variables: Variables, batch: Any) -> Any:
        """The loss sees every row, and XLA places the collectives."""
        sizes = split_sizes(objective.total_rows, self.accumulate)
        constrain = functools.partial(constrain_rows, self.mesh, self.batch_axes)
        weights, _, buffers, _ = variables
        return objective.gradients(weights, buffers, batch, sizes, None, constrain)

    def _shard(self, variables: Variables, sizes: Sequence[int]) -> Any:
        """This replica's part of the gradient, and the whole batch's loss and metrics."""
        weights, _, buffers, _ = variables
        first = jax.tree.map(lambda x: x[: sizes[0]], self.batch) if sizes[0] else self.batch
        if is_replicated() and not self.objective.suits_shards(weights, buffers, first):
            raise _NeedsWholeBatch
        return self.objective.gradients(weights, buffers, self.batch, sizes, REPLICA_AXIS)

    def _by_shards(self, variables: Variables, per_device: bool) -> Any:
        """The loss sees one shard. Gives `None` where that would not be the one-device answer."""
        if self.mesh is None or self.mesh.shape.get(REPLICA_AXIS) != self.mesh.size:
            return None
        sizes = set(self.rows.micro_sizes(self.mesh.size, self.accumulate))
        if len(sizes) > 1 or not self.rows.total or not self.may_use_shards():
            return None

        def replica(step: StepContext, variables: Variables) -> Any:
            grads, found = step._shard(variables, min(sizes))
            shared = {} if per_device else dict(enumerate(grads))
            split = {i: g for i, g in shared.items() if REPLICA_AXIS in self.specs[i]}
            whole = {i: g for i, g in shared.items() if i not in split}
            summed, means = bucketed_psum((whole, found[:2]), REPLICA_AXIS)
            for i, g in split.items():
                axis = tuple(self.specs[i]).index(REPLICA_AXIS)
                summed[i] = jax.lax.psum_scatter(
                    g, REPLICA_AXIS, scatter_dimension=axis, tiled=True
                )
            grads = tuple(g[None] if per_device else summed[i] for i, g in enumerate(grads))
            return grads, (*means, found.buffers), by_device(found.fault)

        specs = PartitionSpec(REPLICA_AXIS) if per_device else tuple(self.specs)
        given = (variables._replace(moments=(), own={}),)
        try:
            results = specs, PartitionSpec(), PartitionSpec(REPLICA_AXIS)
            grads, found, faults = self.on_each_device(replica, given, PartitionSpec(), results)
        except _NeedsWholeBatch:
            return None
        return grads, Forward._make((*found, worst(faults)))

    def _in_users_pmap(self, variables: Variables) -> Any:
        index, count = jax.lax.axis_index(REPLICA_AXIS), self.rows.total
        whole = dataclasses.replace(
            self.objective, total_rows=count * jax.lax.axis_size(REPLICA_AXIS)
        )
        key, places = jax.random.fold_in(whole.key, index), index * count + jnp.arange(count)
        own = dataclasses.replace(
            self, objective=dataclasses.replace(whole, key=key, places=places)
        )
        varying = variables._replace(weights=vary(variables.weights, frozenset([REPLICA_AXIS])))
        try:
            grads, found = own._shard(varying, split_sizes(self.rows.total, self.accumulate))
        except _NeedsWholeBatch:
            batch = jax.tree.map(_gathered, self.batch)
            return as_only_replica(lambda: self._whole(whole, variables, batch))
        grads, means = bucketed_psum((grads, found[:2]), REPLICA_AXIS)
        return grads, Forward._make((*means, found.buffers, found.fault))


def by_device(tree: Any) -> Any:
    """One device's arrays, as they leave a `shard_map` that joins them along a new first axis."""
    return jax.tree.map(lambda x: x[None], tree)


def _gathered(shard: Array) -> Array:
    return jax.lax.all_gather(shard, REPLICA_AXIS, tiled=True, to="invarying")  # type: ignore[no-any-return]


def constrain_rows(mesh: Mesh | None, axes: tuple[str, ...], batch: Any) -> Any:
    if mesh is None:
        return batch
    return jax.lax.with_sharding_constraint(batch, NamedSharding(mesh, PartitionSpec(axes)))
