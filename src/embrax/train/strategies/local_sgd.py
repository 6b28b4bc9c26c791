"""Replicas that step alone, and meet now and then."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from embrax.core.arrays import widen
from embrax.core.checks import require_positive
from embrax.core.forward.faults import worst
from embrax.core.forward.replicas import bucketed_psum
from embrax.core.numerics.mean import Sum
from embrax.parallel.devices import Devices, make_mesh, resolve_devices
from embrax.train.arrays import Variables
from embrax.train.health import choose, is_usable
from embrax.train.strategies.engines import Backward, StepContext, by_device
from embrax.train.strategies.protocol import Strategy

# Under another name than REPLICA_AXIS, BatchNorm and the losses do not look across the replicas.
_AXIS = "local_replica"


@dataclasses.dataclass(frozen=True)
class LocalSGD(Strategy):
    """Replicas step alone, and average parameters and buffers every `sync_every` steps."""

    sync_every: int
    devices: Devices = None

    keeps_replicas = True

    def __post_init__(self) -> None:
        require_positive("sync_every", self.sync_every)
        super().__post_init__()

    @functools.cached_property
    def mesh(self) -> Mesh:
        return make_mesh(resolve_devices(self.devices), _AXIS)

    @property
    def rule(self) -> str:
        return f"LocalSGD({self.sync_every})"

    def init(self, weights: tuple[Array, ...]) -> dict[str, Any]:
        return {"since_sync": jnp.zeros(self.num_devices, jnp.int32)}

    def partition_own(self, shape: tuple[int, ...]) -> PartitionSpec:
        return PartitionSpec(_AXIS)

    def update(self, step: StepContext, variables: Variables) -> tuple[Variables, Backward]:
        own, shared = PartitionSpec(_AXIS), PartitionSpec()
        variables, grads, (loss, metrics), finite, faults = step.on_each_device(
            self._replica, (variables,), own, (own, own, shared, shared, own)
        )
        return variables, Backward(grads, loss, metrics, variables.buffers, finite, worst(faults))

    def _replica(self, step: StepContext, variables: Variables) -> Any:
        """Between syncs only the metrics and one flag cross devices."""
        variables = jax.tree.map(lambda x: x[0], variables)
        grads, found = self._own_gradients(step, variables)
        is_idle = (found.loss.count == 0) & (not isinstance(found.loss, Sum))
        alone = step.judged(variables, grads, found)
        failures = jnp.where(is_idle, ~is_usable(found.loss.total, grads), ~alone.finite)
        means, failures = bucketed_psum((found[:2], failures.astype(jnp.float32)), _AXIS)
        finite = (failures == 0) & jnp.isfinite(means[0].value)
        alone = alone._replace(finite=finite)
        weights, moments, buffers, own = step.optimize(variables, alone, when=~jnp.asarray(is_idle))
        since_sync = own["since_sync"] + finite
        is_due = finite & (since_sync >= self.sync_every)

        def averaged(weights: Any, buffers: Any) -> Any:
            structure = step.objective.structure
            counters = (structure.arrays[path].is_counter for path in structure.buffers)
            return tuple(map(_mean, weights)), tuple(map(_mean, buffers, counters))

        kept = weights, choose(finite, found.buffers, buffers)
        weights, buffers = jax.lax.cond(is_due, averaged, lambda *same: same, *kept)
        own = {"since_sync": jnp.where(is_due, 0, since_sync)}
        variables = Variables(weights, moments, buffers, own)
        share = 1 if isinstance(found.loss, Sum) else found.loss.count / means[0].count
        parts = variables, tuple(g * share for g in grads)
        return *by_device(parts), means, finite, by_device(found.fault)

    def _own_gradients(self, step: StepContext, variables: Variables) -> Any:
        """Replicas may have different numbers of rows, and one may have none."""
        sizes = step.rows.micro_sizes(self.num_devices, step.accumulate)
        kinds, (weights, _, buffers, _) = list(dict.fromkeys(sizes)), variables

        def compute(kind: tuple[int, ...]) -> Any:
            if any(kind) or not step.rows.total:
                return step.objective.gradients(weights, buffers, step.batch, kind)
            grads, found = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: compute(kinds[0])))
            return grads, found._replace(buffers=buffers)

        if len(kinds) == 1:
            return compute(kinds[0])
        which = jnp.array(list(map(kinds.index, sizes)))[jax.lax.axis_index(_AXIS)]
        return jax.lax.switch(which, [functools.partial(compute, kind) for kind in kinds])


def _mean(x: Array, is_counter: bool = False) -> Array:
    if is_counter or not jnp.issubdtype(x.dtype, jnp.inexact):
        return jax.lax.pmax(x, _AXIS)  # type: ignore[no-any-return]
    return jax.lax.pmean(widen(x), _AXIS).astype(x.dtype)  # type: ignore[no-any-return]
