"""The ways in which a train step can use many devices. `make_train_step` carries them out."""

import dataclasses
import functools
from typing import Any

from jax.sharding import Mesh, NamedSharding

from embrax.core.checks import require_at_least, require_choice, require_module, require_positive
from embrax.core.errors import ConfigError
from embrax.core.lazy import Placeholder
from embrax.core.node import Leaf, N, rebuild
from embrax.core.replicas import REDUCTIONS
from embrax.parallel.devices import (
    Devices,
    make_mesh,
    put,
    replicated,
    resolve_devices,
    split_evenly,
)


class Strategy:
    """The base of the four strategies."""

    devices: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", resolve_devices(self.devices))

    @property
    def num_devices(self) -> int:
        return len(self.devices)

    @functools.cached_property
    def _mesh(self) -> Mesh:
        return make_mesh(self.devices)

    def _sharding(self, shape: tuple[int, ...], first_axis: int = 0) -> NamedSharding:
        """Where an array of the model or the optimiser lives."""
        return replicated(self._mesh)

    def place(self, model: N) -> N:
        """The model on this strategy's devices. A lazy one is later filled straight there."""
        require_module(f"{type(self).__name__}.place", model)

        def visit(leaf: Leaf) -> Any:
            sharding = self._sharding(tuple(size or 0 for size in leaf.value.shape))
            if isinstance(leaf.value, Placeholder):
                return leaf.value.placed(sharding)
            return put(leaf.value, sharding)

        return rebuild(model, visit)


@dataclasses.dataclass(frozen=True)
class Synchronous(Strategy):
    """Every device holds the whole state, and gradients are reduced on every step.

    `reduce="mean"` gives one device's gradient on the whole batch, and `"sum"` the device count
    times that. With `engine="pmap"` the loss sees one shard. With `engine="jit"` it sees the
    whole batch, as a loss that couples examples must, and XLA places the collectives.
    """

    reduce: str = "mean"
    devices: Devices = None
    engine: str = "pmap"

    def __post_init__(self) -> None:
        require_choice("reduce", self.reduce, REDUCTIONS)
        require_choice("engine", self.engine, ("pmap", "jit"))
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class LocalSGD(Strategy):
    """Replicas step alone, and average parameters and buffers every `sync_every` steps."""

    sync_every: int
    devices: Devices = None

    def __post_init__(self) -> None:
        require_positive("sync_every", self.sync_every)
        super().__post_init__()

    @functools.cached_property
    def _mesh(self) -> Mesh:
        # Under another name, BatchNorm and the losses do not look across the replicas.
        return make_mesh(resolve_devices(self.devices), "local_replica")


@dataclasses.dataclass(frozen=True)
class Asynchronous(Strategy):
    """Step t applies the reduced gradient of step t - `staleness`. The first steps apply none."""

    staleness: int = 1
    reduce: str = "mean"
    devices: Devices = None

    def __post_init__(self) -> None:
        require_at_least("staleness", self.staleness, 0)
        require_choice("reduce", self.reduce, REDUCTIONS)
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class Sharded(Strategy):
    """As `Synchronous`, with parameters and optimiser state split over the devices.

    `Sharded().place(lazy_model)` makes `init` and `load` fill the shards directly.
    """

    devices: Devices = None
    engine: str = dataclasses.field(default="pmap", kw_only=True)

    def __post_init__(self) -> None:
        require_choice("engine", self.engine, ("pmap", "jit"))
        super().__post_init__()

    def _sharding(self, shape: tuple[int, ...], first_axis: int = 0) -> NamedSharding:
        return split_evenly(self._mesh, shape, first_axis)


def require_strategy(strategy: object) -> None:
    if strategy is not None and not isinstance(strategy, Strategy):
        raise ConfigError(
            "strategy must be None or an object such as ex.Synchronous(), ex.LocalSGD(4), "
            f"ex.Asynchronous() or ex.Sharded(), but got {strategy!r}."
        )
