"""Hooks into `fit`: early stopping, the learning rate, an average of the weights, and logs."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from embrax.core.checks import require_choice, require_positive
from embrax.core.errors import ConfigError
from embrax.core.processes import to_host
from embrax.train.loop.average import MovingAverage
from embrax.train.loop.logs import JSONLines, TensorBoard
from embrax.train.loop.run import Callback, Run, monitored, peek
from embrax.train.state.optimizers import schedule_count
from embrax.train.state.trees import state_named

__all__ = [
    "Callback",
    "EarlyStopping",
    "JSONLines",
    "LearningRate",
    "MovingAverage",
    "Run",
    "TensorBoard",
]


class EarlyStopping(Callback):
    """Stops after `patience` epochs in which `monitor` did not improve by more than `min_delta`.

    With `fit`'s `validate_every`, it counts validations instead of epochs.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        mode: str = "min",
        min_delta: float = 0.0,
    ) -> None:
        self.monitor, self.patience = monitor, require_positive("patience", patience)
        self.mode, self.min_delta = require_choice("mode", mode, ("min", "max")), min_delta
        if not min_delta >= 0:
            raise ConfigError(f"min_delta must be at least 0, but got {min_delta}.")
        self._best, self._waited = math.inf, 0

    def on_start(self, run: Run) -> None:
        if not run.step:
            self._best, self._waited = math.inf, 0
        run.should_stop |= self._waited >= self.patience

    def on_validation(self, run: Run, metrics: dict[str, float]) -> None:
        if run.validate_every and run.step % run.validate_every == 0:
            self._judge(run, metrics)

    def on_epoch_end(self, run: Run, metrics: dict[str, float]) -> None:
        if not run.validate_every:
            self._judge(run, metrics)

    def _judge(self, run: Run, metrics: Mapping[str, float]) -> None:
        score = monitored(metrics, self.monitor, self.mode)
        is_better = score < self._best - self.min_delta
        self._best, self._waited = (score, 0) if is_better else (self._best, self._waited + 1)
        run.should_stop |= self._waited >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]


class LearningRate(Callback):
    """Adds the rate that each step used, as the metric `name`. Pass the optimiser's own schedule.

    It follows the optimiser's count, which a skipped step does not advance. Among several states,
    `of` names the one that has that optimiser.
    """

    def __init__(
        self,
        schedule: Callable[[Any], Any] | float,
        name: str = "learning_rate",
        *,
        of: str | int = "",
    ) -> None:
        if not callable(schedule) and not hasattr(schedule, "__float__"):
            raise ConfigError(
                f"schedule must be a function of the step count, but got {schedule!r}."
            )
        self.schedule, self.name, self.of = schedule, name, str(of)
        self._counts: collections.deque[tuple[int, Any]] = collections.deque()

    def _note_count(self, run: Run) -> None:
        moments = state_named(peek(run), self.of, "LearningRate").variables.moments
        count = run.step if self._count_index is None else jnp.copy(moments[self._count_index])
        self._counts.append((run.step + 1, count))

    def on_start(self, run: Run) -> None:
        structure = state_named(peek(run), self.of, "LearningRate").structure
        leaf = schedule_count(structure.numbered_moments)
        self._count_index = None if leaf is None else structure.moment_packing.groups.index((leaf,))
        self._counts.clear()
        self._note_count(run)

    def on_step(self, run: Run) -> None:
        self._note_count(run)

    def on_metrics(self, run: Run, step: int, metrics: dict[str, float]) -> None:
        if self._counts[0][0] == step:
            count = int(to_host(self._counts.popleft()[1]).max())
            metrics[self.name] = float(
                self.schedule(count) if callable(self.schedule) else self.schedule
            )
