"""What a strategy is. The step, the state and the checkpoint know no more of one than this."""

import functools
from typing import Any

from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from embrax.core.checks import require_module
from embrax.core.errors import ConfigError
from embrax.core.lazy import Placeholder
from embrax.core.node import Leaf, N, Node, leaves, rebuild
from embrax.parallel.devices import Devices, make_mesh, put, resolve_devices
from embrax.train.arrays import Variables
from embrax.train.strategies.engines import Backward, StepContext

ONE_DEVICE_RULE = "the mean of the gradients"


class Strategy:
    """How a train step uses its devices. This base copies the state, and splits the batch.

    A subclass overrides what it changes: `mesh` and `batch_axes`, `partition` for where an array
    lives, `init` for arrays of its own, and `update` for what one step does.
    """

    devices: Any = None
    keeps_replicas = False
    """Whether each device has weights, moments and buffers of its own, along a leading axis."""

    def __init__(self, devices: Devices = None) -> None:
        self.devices = resolve_devices(devices)

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", resolve_devices(self.devices))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(devices={self.devices})"

    @property
    def num_devices(self) -> int:
        return len(self.devices)

    @property
    def rule(self) -> str:
        """What an update is made from. A run resumes only under a strategy with the same rule."""
        return ONE_DEVICE_RULE if type(self).update is Strategy.update else type(self).__name__

    @functools.cached_property
    def mesh(self) -> Mesh:
        return make_mesh(self.devices)

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The axes of the mesh that split a batch's rows."""
        return tuple(self.mesh.axis_names)

    def partition(self, path: str, shape: tuple[int, ...]) -> PartitionSpec:
        """Where an array of the model lives. The optimiser's arrays follow their parameters."""
        return PartitionSpec()

    def partitions(self, model: Node) -> dict[str, PartitionSpec]:
        """`partition` for each array of a model, which may be lazy."""
        return {leaf.path: self.partition(leaf.path, known_shape(leaf)) for leaf in leaves(model)}

    def init(self, weights: tuple[Array, ...]) -> dict[str, Any]:
        """The strategy's own arrays, in dicts and tuples. Checkpoints keep them."""
        return {}

    def partition_own(self, shape: tuple[int, ...]) -> PartitionSpec:
        """Where an array from `init` lives."""
        return PartitionSpec()

    def update(self, step: StepContext, variables: Variables) -> tuple[Variables, Backward]:
        """One step. Where it is not finite, the caller keeps the old buffers and own arrays."""
        found = step.gradients(variables)
        return step.optimize(variables, found), found

    def place(self, model: N) -> N:
        """The model on this strategy's devices. A lazy one is later filled straight there."""
        require_module(f"{type(self).__name__}.place", model)
        specs = self.partitions(model)

        def visit(leaf: Leaf) -> Any:
            sharding = NamedSharding(self.mesh, specs[leaf.path])
            if isinstance(leaf.value, Placeholder):
                return leaf.value.placed(sharding)
            return put(leaf.value, sharding)

        return rebuild(model, visit)


def known_shape(leaf: Leaf) -> tuple[int, ...]:
    """A size that is still to be inferred counts as 0."""
    return tuple(size or 0 for size in leaf.value.shape)


def require_strategy(strategy: object) -> None:
    if strategy is not None and not isinstance(strategy, Strategy):
        raise ConfigError(
            "strategy must be None or an ex.Strategy, such as ex.Synchronous(), "
            f"but got {strategy!r}."
        )
