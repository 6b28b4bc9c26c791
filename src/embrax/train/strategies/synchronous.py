"""A copy of the state on every device."""

import dataclasses

from embrax.core.checks import require_choice
from embrax.core.forward.replicas import REDUCTIONS
from embrax.parallel.devices import Devices
from embrax.train.arrays import Variables
from embrax.train.strategies.engines import ENGINES, Backward, StepContext
from embrax.train.strategies.protocol import Strategy


@dataclasses.dataclass(frozen=True)
class Synchronous(Strategy):
    """Every device holds the whole state, and gradients are reduced on every step.

    `reduce="mean"` gives one device's gradient on the whole batch, and `"sum"` the device count
    times that. With `engine="jit"` the loss sees the whole batch, which is right for every loss.
    With `engine="pmap"` it sees one shard, and one `psum` reduces the gradients.
    """

    reduce: str = "mean"
    devices: Devices = None
    engine: str = "jit"

    def __post_init__(self) -> None:
        require_choice("reduce", self.reduce, REDUCTIONS)
        require_choice("engine", self.engine, ENGINES)
        super().__post_init__()

    @property
    def rule(self) -> str:
        return f"the {self.reduce} of the gradients"

    def update(self, step: StepContext, variables: Variables) -> tuple[Variables, Backward]:
        found = step.gradients(variables, self.engine)
        scale = self.num_devices if self.reduce == "sum" else 1
        return step.optimize(variables, found, scale=scale), found
