"""What a callback sees of a run, and the hooks that it may have."""

from collections.abc import Mapping
from typing import Any

from embrax.train.fit.history import History
from embrax.train.states import copy_states, for_evaluation, states_of, step_of


class Run:
    """What a callback sees of `fit`. Set `should_stop` to end the run, in every process alike.

    Attributes:
        has_new_scores: Whether it was resumed with another loss or other validation data, so that
            its earlier scores cannot be compared with those to come.
    """

    def __init__(self, state: Any, has_validation: bool, checkpoint_dir: Any) -> None:
        self.state, self.step, self.epoch, self.history = state, step_of(state), 0, History()
        self.has_validation, self.checkpoint_dir = has_validation, checkpoint_dir
        self.should_stop = self.has_new_scores = False

    @property
    def state(self) -> Any:
        """The state or states. Safe to keep: once read or set, the next step takes a copy."""
        self._is_shared = True
        return for_evaluation(self._state)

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

    A number that `on_metrics`, `on_validation` or `on_epoch_end` adds to its `metrics` is in the
    history and the logs, and can be monitored.
    """

    def on_start(self, run: Run) -> None:
        """Before the first step, and after `load_state_dict` if the run is resumed."""

    def on_step(self, run: Run) -> None:
        """After each step is queued. Reading a value here makes the loop wait for the device."""

    def on_metrics(self, run: Run, step: int, metrics: dict[str, float]) -> None:
        """With each step's and each validation's metrics in order, at the next report."""

    def on_validation(self, run: Run, metrics: dict[str, float]) -> None:
        """With the epoch's training metrics so far, and the validation's as `val_<name>`."""

    def on_epoch_end(self, run: Run, metrics: dict[str, float]) -> None:
        """With the epoch's training metrics, and unless `validate_every` the validation's."""

    def on_logged(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        """With whatever has entered the history, once all callbacks have added to it."""

    def on_scored(self, run: Run, metrics: Mapping[str, float]) -> None:
        """After each epoch, or else each `validate_every` steps, with what all callbacks added."""

    def on_end(self, run: Run) -> None:
        """When the run ends, by an error too."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in a checkpoint: by name, either an array or a JSON value."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` gave."""

    def models_to_validate(self) -> dict[str, Any]:
        """By a state's name, a model to validate in place of its own. A lone state's is `""`."""
        return {}

    def saved_model(self) -> tuple[str, str] | None:
        """If `state_dict` has weights by path: a prefix for `ex.load`, and their state's name."""
        return None
