"""The learning rate as a metric."""

from collections.abc import Callable
from typing import Any

from embrax.core.errors import ConfigError
from embrax.core.processes import to_host
from embrax.train.fit.callbacks.base import Callback, Run, peek
from embrax.train.optimizers import schedule_count
from embrax.train.states import state_named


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
        self._counts: dict[int, Any] = {}
        self._structure: Any = None

    def on_start(self, run: Run) -> None:
        self._counts.clear()
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        state = state_named(peek(run), self.of, "LearningRate")
        if (structure := state.structure) is not self._structure:
            self._structure, self._index = structure, schedule_count(structure.numbered_moments)
        self._counts[run.step + 1] = run.step if self._index is None else state.moment(self._index)

    def on_metrics(self, run: Run, step: int, metrics: dict[str, float]) -> None:
        if step in self._counts:
            count = int(to_host(self._counts.pop(step)).max())
            metrics[self.name] = float(
                self.schedule(count) if callable(self.schedule) else self.schedule
            )
