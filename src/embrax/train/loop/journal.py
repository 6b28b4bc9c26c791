"""A run's metrics: on their way to the history and the callbacks, and which step was best."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from embrax.train.loop.callbacks import EarlyStopping
from embrax.train.loop.drivers import Driver, Verdict
from embrax.train.loop.history import extend
from embrax.train.loop.logs import JSONLines, TensorBoard
from embrax.train.loop.progress import Progress
from embrax.train.loop.run import Callback, Run, monitored, peek


class Settings(NamedTuple):
    epochs: int | None
    steps: int | None
    checkpoint_every: int | None
    validate_every: int | None
    log_every: int
    max_skipped: int
    monitor: str
    mode: str
    save_frozen: bool


@dataclasses.dataclass
class Memory:
    """What the loop must remember across a resume, as JSON values."""

    best_score: float = math.inf
    best_step: int | None = None
    ranked_by: str = ""
    reviewed_at: int = 0
    validated_at: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    summed_rows: int = 0


def _additions(metrics: dict[str, Any], known: Any) -> dict[str, float]:
    """The numbers that callbacks have put in, which become floats. The rest is taken out."""
    new = {name: metrics.pop(name) for name in list(metrics) if name not in known}
    numbers = {k: float(x) for k, x in new.items() if not np.ndim(x) and hasattr(x, "__float__")}
    metrics |= numbers
    return numbers


@dataclasses.dataclass
class Journal:
    run: Run
    driver: Driver
    settings: Settings
    validate: Callable[[Any, int], dict[str, float]] | None
    callbacks: Sequence[Callback]
    progress: Progress = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.memory = Memory(ranked_by=f"{self.settings.mode} {self.settings.monitor}")
        self.skipped = self.skipped_in_a_row = 0
        self.pending: list[tuple[Any, int]] = []
        """The metrics and the rows of the steps since the last report."""
        self._logs = [x for x in self.callbacks if type(x) in (JSONLines, TensorBoard)]
        self._others = [x for x in self.callbacks if x not in self._logs]

    def _publish(self, step: int, metrics: dict[str, float]) -> None:
        known = set(metrics)
        extend(self.run.history, step, metrics)
        for callback in self._others:
            callback.on_metrics(self.run, step, metrics)
        if len(metrics) > len(known):
            extend(self.run.history, step, _additions(metrics, known))
        for callback in self._logs:
            callback.on_metrics(self.run, step, metrics)

    def report(self) -> range:
        """Waits for the pending metrics, and hands them on. Gives any long run of bad steps."""
        pending, self.pending, memory = self.pending, [], self.memory
        bad = range(0)
        for step, (arrays, rows) in enumerate(pending, self.run.step - len(pending) + 1):
            metrics, verdict = self.driver.read(arrays)
            self._publish(step, metrics)
            if verdict is Verdict.GOOD:
                self.skipped_in_a_row = 0
                memory.summed_rows += rows
                for name, value in metrics.items():
                    memory.sums[name] = memory.sums.get(name, 0.0) + value * rows
            elif verdict is Verdict.BAD:
                self.skipped += 1
                self.skipped_in_a_row += 1
            if self.skipped_in_a_row >= self.settings.max_skipped:
                bad = range(step - self.skipped_in_a_row + 1, step + 1)
        if pending and not bad:
            self.progress.report(self.run.step, metrics)
        return bad

    def wants_review(self, ends_epoch: bool) -> bool:
        if not ends_epoch:
            return bool(self.validate) and self.memory.validated_at != self.run.step
        is_read = self.validate or self.callbacks or self.settings.monitor != "val_loss"
        return bool(is_read) and self.memory.reviewed_at != self.run.step

    def review(self, ends_epoch: bool) -> bool:
        """Validates, or ends an epoch, which validates too unless that goes by steps.

        Says if this step is the best yet. The pending metrics must have been reported.
        """
        run, memory, (monitor, mode) = (
            self.run,
            self.memory,
            (self.settings.monitor, self.settings.mode),
        )
        metrics = {name: total / memory.summed_rows for name, total in memory.sums.items()}
        metrics = {"loss": math.nan} | metrics if "loss" in run.history else metrics
        is_judged = not (ends_epoch and self.settings.validate_every)
        if self.validate and is_judged:
            results = {f"val_{k}": x for k, x in self.validate(peek(run), run.step).items()}
            is_new, memory.validated_at = memory.validated_at != run.step, run.step
            if is_new:
                self._publish(run.step, results)
                self.progress.report(run.step, results)
            metrics |= results
            self._tell("on_validation", metrics, is_new)
        has_trained, is_sound = bool(memory.summed_rows), not self.skipped_in_a_row
        if ends_epoch:
            memory.reviewed_at, memory.sums, memory.summed_rows = run.step, {}, 0
            self._tell("on_epoch_end", metrics, True)
        # A callback may add the metric at an epoch's end only, and a run may end before that.
        is_partial = not has_trained or not (ends_epoch or self.settings.validate_every)
        is_known = monitor in run.history or not monitor.startswith("val_")
        may_lack = monitor == "val_loss" or (is_partial and is_known)
        if not is_judged or (may_lack and monitor not in metrics):
            return False
        score = monitored(metrics, monitor, mode)
        if is_best := score < memory.best_score and is_sound:
            memory.best_score, memory.best_step = score, run.step
        return is_best

    def _tell(self, hook: str, metrics: dict[str, float], is_new: bool) -> None:
        """Calls a hook of each callback. One that waits for another's metric comes last."""
        known = set(metrics)
        for callback in sorted(
            self.callbacks, key=lambda x: isinstance(x, EarlyStopping) and x.monitor not in known
        ):
            getattr(callback, hook)(self.run, metrics)
        if (added := _additions(metrics, known)) and is_new:
            extend(self.run.history, self.run.step, added)
            for log in self._logs:
                log.on_metrics(self.run, self.run.step, added)
