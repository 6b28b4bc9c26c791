"""Updates with stale gradients, whose sum over the devices can overlap the next step's work."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from embrax.core.arrays import widen
from embrax.core.checks import require_at_least, require_choice
from embrax.core.forward.replicas import REDUCTIONS, REPLICA_AXIS, bucketed_psum
from embrax.parallel.devices import Devices
from embrax.train.arrays import Variables
from embrax.train.strategies.engines import ENGINES, Backward, StepContext
from embrax.train.strategies.protocol import Strategy

_BY_DEVICE = PartitionSpec(REPLICA_AXIS)


@dataclasses.dataclass(frozen=True)
class Asynchronous(Strategy):
    """Step t applies the reduced gradient of step t - `staleness`. The first steps apply none.

    `reduce` and `engine` are as for `Synchronous`. Only `engine="pmap"` leaves the whole sum over
    the devices to a later step.
    """

    staleness: int = 1
    reduce: str = "mean"
    devices: Devices = None
    engine: str = "jit"

    def __post_init__(self) -> None:
        require_at_least("staleness", self.staleness, 0)
        require_choice("reduce", self.reduce, REDUCTIONS)
        require_choice("engine", self.engine, ENGINES)
        super().__post_init__()

    @property
    def rule(self) -> str:
        return f"the {self.reduce} of the gradients" + f", {self.staleness} steps late" * bool(
            self.staleness
        )

    def init(self, weights: tuple[Array, ...]) -> dict[str, Any]:
        """The queue holds each device's own gradients, so that summing one waits for nothing."""
        count = self.num_devices
        empty = tuple(jnp.zeros((count, *x.shape), widen(x).dtype) for x in weights)
        own = {"queue": (empty,) * self.staleness, "queued": jnp.zeros(count, jnp.int32)}
        return own if self.staleness else {}

    def partition_own(self, shape: tuple[int, ...]) -> PartitionSpec:
        return _BY_DEVICE

    def update(self, step: StepContext, variables: Variables) -> tuple[Variables, Backward]:
        found = step.gradients(variables, self.engine, per_device=bool(self.staleness))
        scale = self.num_devices if self.reduce == "sum" else 1
        if not self.staleness:
            return step.optimize(variables, found, scale=scale), found

        @jax.shard_map(mesh=self.mesh, in_specs=_BY_DEVICE, out_specs=PartitionSpec())
        def total(grads: Any) -> Any:
            return bucketed_psum(tuple(g[0] * scale for g in grads), REPLICA_AXIS)

        (oldest, *rest), queued = variables.own["queue"], variables.own["queued"]
        stale = found._replace(grads=total(oldest), loss_at=None)
        variables = step.optimize(variables, stale, when=queued.min() == self.staleness)
        own = {"queue": (*rest, found.grads), "queued": jnp.minimum(queued + 1, self.staleness)}
        return variables._replace(own=own), found
