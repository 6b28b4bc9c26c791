"""The two ways to get a batch's gradient from many devices: shard by shard, or as a whole."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from embrax.core.replicas import REPLICA_AXIS
from embrax.parallel.batch import Rows, split_sizes
from embrax.parallel.devices import by_rows
from embrax.train.objective import NeedsWholeBatch, Objective, Totals
from embrax.train.state import Moving

_BUCKETED = 1 << 16  # Arrays up to this size share one collective.


def bucketed_psum(tree: Any, axis: str) -> Any:
    """`psum`, with the small float32 leaves sent as one vector."""
    arrays, structure = jax.tree.flatten(tree)
    small = [i for i, x in enumerate(arrays) if x.size <= _BUCKETED and x.dtype == jnp.float32]
    large = {i: x for i, x in enumerate(arrays) if i not in set(small)}
    summed = jax.lax.psum(large, axis)
    if small:
        bucket = jax.lax.psum(jnp.concatenate([arrays[i].ravel() for i in small]), axis)
        parts = jax.lax.split(bucket, [arrays[i].size for i in small])
        summed |= {i: part.reshape(arrays[i].shape) for i, part in zip(small, parts, strict=True)}
    return jax.tree.unflatten(structure, [summed[i] for i in range(len(arrays))])


def per_replica(fn: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Any:
    """What `jax.pmap` is built from, without its extra leading axis."""
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def constrain_rows(batch: Any, mesh: Mesh | None) -> Any:
    return batch if mesh is None else jax.lax.with_sharding_constraint(batch, by_rows(mesh))


@dataclasses.dataclass(frozen=True)
class Work:
    """One step's batch, and how it is to be cut."""

    objective: Objective
    batch: Any
    rows: Rows
    accumulate: int
    mesh: Mesh | None

    def on_replicas(self, fn: Callable[..., Any], args: Any, in_specs: Any, out_specs: Any) -> Any:
        """Runs `fn(objective, shard, *args)` on each device, with a key and rows of its own."""
        assert self.mesh is not None
        axis, objective = self.mesh.axis_names[0], self.objective

        def replica(shared: Any, shard: Any, args: Any) -> Any:
            fixed, key, loss_scale = shared
            if self.mesh is not None and self.mesh.size > 1:
                key = jax.random.fold_in(key, jax.lax.axis_index(axis))
            own = dataclasses.replace(objective, fixed=fixed, key=key, loss_scale=loss_scale)
            return fn(own, shard, *args)

        specs = PartitionSpec(), PartitionSpec(axis), in_specs
        dealt = self.rows.dealt(self.batch, self.mesh.size, self.accumulate)
        shared = objective.fixed, objective.key, objective.loss_scale
        return per_replica(replica, self.mesh, specs, out_specs)(shared, dealt, args)

    def whole_batch(self, moving: Moving) -> Totals:
        """The loss sees every row, and XLA places the collectives."""
        return self.objective.gradients(
            moving.weights,
            moving.buffers,
            self.rows.unpadded(self.batch),
            split_sizes(self.rows.total, self.accumulate),
            constrain=lambda micro: constrain_rows(micro, self.mesh),
        )

    def by_shards(self, moving: Moving, specs: Sequence[PartitionSpec] | None) -> Totals | None:
        """The loss sees one shard. Gives `None` where that would not be the one-device answer.

        Gradients are summed into the layouts `specs`, or else stay apart along a new first axis.
        """
        if self.mesh is None:
            return None
        sizes = set(self.rows.micro_sizes(self.mesh.size, self.accumulate))
        if len(sizes) > 1:
            return None

        def replica(objective: Objective, shard: Any, weights: Any, buffers: Any) -> Totals:
            local = objective.gradients(weights, buffers, shard, min(sizes), REPLICA_AXIS)
            if specs is None:
                metrics = bucketed_psum(local.metrics, REPLICA_AXIS)
                return Totals(tuple(g[None] for g in local.grads), local.buffers, metrics)
            whole = {i: g for i, g in enumerate(local.grads) if not len(specs[i])}
            whole, metrics = bucketed_psum((whole, local.metrics), REPLICA_AXIS)
            grads = (
                whole[i] if i in whole else _scatter(g, specs[i]) for i, g in enumerate(local.grads)
            )
            return Totals(tuple(grads), local.buffers, metrics)

        grad_specs: Any = PartitionSpec(REPLICA_AXIS) if specs is None else tuple(specs)
        out_specs = Totals(grad_specs, PartitionSpec(), PartitionSpec())  # type: ignore[arg-type]
        try:
            args = moving.weights, moving.buffers
            return self.on_replicas(replica, args, PartitionSpec(), out_specs)  # type: ignore[no-any-return]
        except NeedsWholeBatch:
            return None

    def loss_at(self, buffers: Any, factor: int) -> Callable[[dict[str, Array]], Array]:
        """The loss as a function of the parameters, for optimisers that search along a line."""

        def loss(params: dict[str, Array]) -> Array:
            batch, key = self.rows.unpadded(self.batch), self.objective.key
            return self.objective.forward(params, buffers, batch, key)[0]["loss"].value * factor

        return loss


def _scatter(grad: Array, spec: PartitionSpec) -> Array:
    return jax.lax.psum_scatter(grad, REPLICA_AXIS, scatter_dimension=len(spec) - 1, tiled=True)  # type: ignore[no-any-return]
