"""What a callback sees of a run, and the hooks that it may have."""

import math
from collections.abc import Mapping
from typing import Any

from embrax.core.errors import ConfigError
from embrax.train.loop.history import History
from embrax.train.state.trees import copy_states, states_of


class Run:
    """What a callback sees of `fit`. Set `should_stop` to end the run, in every process alike."""

    def __init__(
        self, state: Any, step: int, epoch: int, history: History, validate_every: int | None = None
    ) -> None:
        self.state, self.step, self.epoch, self.history = state, step, epoch, history
        self.validate_every, self.should_stop = validate_every, False

    @property
    def state(self) -> Any:
        """The state or states. Safe to keep: once read or set, the next step takes a copy."""
        self._is_shared = True
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        states_of(state, "run.state")
        self._state, self._is_shared = state, True


def peek(run: Run) -> Any:
    """The run's states, good until the next step."""
    return run._state


def take_for_step(run: Run) -> Any:
    """The run's states, in memory that nobody else holds."""
    if run._is_shared:
        hand_back(run, copy_states(run._state))
    return run._state


def hand_back(run: Run, states: Any) -> None:
    run._state, run._is_shared = states, False


class Callback:
    """Override the hooks that you need. With several processes they run in each.

    A number that a hook adds to its `metrics` is in the history and the logs, and can be monitored.
    """

    def on_start(self, run: Run) -> None:
        """Before the first step, and after `load_state_dict` if the run is resumed."""

    def on_step(self, run: Run) -> None:
        """After each step is queued. Reading a value here makes the loop wait for the device."""

    def on_metrics(self, run: Run, step: int, metrics: dict[str, float]) -> None:
        """With each step's and each validation's metrics in order, at the next report."""

    def on_validation(self, run: Run, metrics: dict[str, float]) -> None:
        """With the epoch's mean training metrics so far, and the validation's as `val_<name>`."""

    def on_epoch_end(self, run: Run, metrics: dict[str, float]) -> None:
        """With the epoch's mean training metrics, and unless `validate_every` the validation's."""

    def on_end(self, run: Run) -> None:
        """When the run ends, by an error too."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in a checkpoint: by name, either an array or a JSON value."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` gave."""


def monitored(metrics: Mapping[str, float], name: str, mode: str) -> float:
    """The named metric as a score for which lower is better. NaN is the worst."""
    if name not in metrics:
        raise ConfigError(
            f"monitor={name!r} is not among the metrics {list(metrics)}. Name one of those, or "
            "pass validation= to get the val_ ones. With validate_every, a callback must add its "
            "metric in on_validation."
        )
    score = metrics[name] if mode == "min" else -metrics[name]
    return math.inf if math.isnan(score) else score
