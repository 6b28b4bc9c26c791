"""A state that is split over the devices, for models larger than one."""

import dataclasses
import functools
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh, PartitionSpec

from embrax.core.checks import require_choice, require_positive
from embrax.core.errors import ConfigError
from embrax.core.forward.replicas import REPLICA_AXIS, SPLIT_AXES, TENSOR_AXIS
from embrax.core.node import Node, leaves, modules, ties
from embrax.core.paths import join, matches, select
from embrax.core.static import FrozenDict
from embrax.parallel.devices import Devices
from embrax.train.arrays import Variables
from embrax.train.strategies.engines import ENGINES, Backward, StepContext
from embrax.train.strategies.protocol import ONE_DEVICE_RULE, Strategy, known_shape


@dataclasses.dataclass(frozen=True)
class Sharded(Strategy):
    """As `Synchronous`, with parameters and optimiser state split over the devices.

    The mesh is `replicas` x the rest x `tensor`. Each of the `replicas` groups holds one copy of
    the state. The `tensor` devices see the same rows, and split each array along the axis that
    `rules` names, as in `{"*.q_proj.weight": 0}`. A module's class may bring its own as
    `tensor_rules`. `place(lazy_model)` makes `init` and `load` fill the shards directly.
    """

    devices: Devices = None
    _: dataclasses.KW_ONLY
    tensor: int = 1
    replicas: int = 1
    rules: Mapping[str, int | None] | None = None
    engine: str = "jit"

    def __post_init__(self) -> None:
        require_choice("engine", self.engine, ENGINES)
        super().__post_init__()
        group = require_positive("tensor", self.tensor) * require_positive(
            "replicas", self.replicas
        )
        if self.num_devices % group:
            raise ConfigError(
                f"The {self.num_devices} devices do not divide into a mesh with tensor="
                f"{self.tensor} and replicas={self.replicas}. Choose sizes whose product divides "
                f"{self.num_devices}, or pass a multiple of {group} as devices=."
            )
        if self.rules is not None:
            if not isinstance(self.rules, Mapping) or not all(map(_is_axis, self.rules.values())):
                raise ConfigError(
                    "rules maps a pattern to the axis that the tensor devices split, as in "
                    f"{{'*.q_proj.weight': 0}}, but got {self.rules!r}."
                )
            object.__setattr__(self, "rules", FrozenDict(self.rules))

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices).reshape(self.replicas, -1, self.tensor), SPLIT_AXES)

    @property
    def rule(self) -> str:
        return ONE_DEVICE_RULE

    @property
    def batch_axes(self) -> tuple[str, ...]:
        return SPLIT_AXES[:2]

    def partition(
        self, path: str, shape: tuple[int, ...], tensor_axis: int | None = None
    ) -> PartitionSpec:
        """Splits the longest other axis that the devices divide, and copies where none is."""
        names: list[Any] = [None] * len(shape)
        sizes, count = list(shape), self.mesh.shape[REPLICA_AXIS]
        if tensor_axis is not None and self.tensor > 1:
            names[tensor_axis], sizes[tensor_axis] = TENSOR_AXIS, 0
        if path.endswith((".codes", ".block_scales")):  # Unpacking reshapes their rows.
            sizes[1:] = [0] * len(sizes[1:]) if sizes[0] and not sizes[0] % count else sizes[1:]
        if axes := [axis for axis, size in enumerate(sizes) if size and size % count == 0]:
            names[max(axes, key=sizes.__getitem__)] = REPLICA_AXIS
        while names and names[-1] is None:
            names.pop()
        return PartitionSpec(*names)

    def partitions(self, model: Node) -> dict[str, PartitionSpec]:
        shapes = {leaf.path: known_shape(leaf) for leaf in leaves(model)}
        # An array also goes by its ties, and by its path before it was adapted or quantised.
        names = {path: path for path in shapes} | ties(model)
        names = {_plain_path(name): path for name, path in names.items()} | names
        axes: dict[str, int | None] = {}
        for base, module in modules(model):
            for pattern, axis in getattr(type(module), "tensor_rules", {}).items():
                for path in (x for name, x in names.items() if matches(name, join(base, pattern))):
                    axes[path] = axis if self._can_split(shapes[path], axis) else None
        for pattern, axis in (self.rules or {}).items():
            for path in map(names.__getitem__, select(names, [pattern], "array of the model")):
                if not self._can_split(shapes[path], axis):
                    raise ConfigError(
                        f"The rule {pattern!r} splits axis {axis} of {path} over tensor="
                        f"{self.tensor} devices, but that array has shape {shapes[path]}. Name an "
                        f"axis whose size {self.tensor} divides, or narrow the pattern."
                    )
                axes[path] = axis
        return {path: self.partition(path, x, axes.get(path)) for path, x in shapes.items()}

    def _can_split(self, shape: tuple[int, ...], axis: int | None) -> bool:
        return axis is None or (-len(shape) <= axis < len(shape) and not shape[axis] % self.tensor)

    def update(self, step: StepContext, variables: Variables) -> tuple[Variables, Backward]:
        found = step.gradients(variables, self.engine)
        return step.optimize(variables, found), found


def _plain_path(path: str) -> str:
    return re.sub(r"\.codes$", ".weight", path.replace(".base_layer.", "."))


def _is_axis(value: object) -> bool:
    return value is None or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
