"""A run's metrics: on their way to the history and the callbacks, and which step was best."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from embrax.core.errors import NonFiniteError
from embrax.core.forward.faults import is_error
from embrax.train.fit.callbacks.base import Callback, Run, peek
from embrax.train.fit.history import extend
from embrax.train.fit.monitor import Monitor
from embrax.train.fit.outcome import EpochMetrics, Outcome, signs_of_trouble
from embrax.train.fit.progress import Progress
from embrax.train.states import states_of


class Settings(NamedTuple):
    epochs: int | None
    steps: int | None
    checkpoint_every: int | None
    validate_every: int | None
    log_every: int
    max_skipped: int | None
    monitor: Monitor


@dataclasses.dataclass
class Memory:
    """What the loop must remember across a resume, as JSON values."""

    ranked_by: str = ""
    best_score: float = math.inf
    best_step: int | None = None
    earlier_bests: list[int] = dataclasses.field(default_factory=list)
    reviewed_at: int = 0
    validated_at: int = 0
    owed_reviews: list[bool] = dataclasses.field(default_factory=list)
    """For each that is due at this step and not yet done, whether it ends an epoch."""


def _additions(metrics: dict[str, Any], known: Any) -> dict[str, float]:
    """The numbers that callbacks have put in, which become floats. The rest is taken out."""
    new = {name: metrics.pop(name) for name in list(metrics) if name not in known}
    numbers = {k: float(x) for k, x in new.items() if not np.ndim(x) and hasattr(x, "__float__")}
    metrics |= numbers
    return numbers


class Journal:
    progress: Progress

    def __init__(self, run: Run, settings: Settings, callbacks: Sequence[Callback]) -> None:
        self.run, self.settings, self.callbacks = run, settings, callbacks
        self.memory, self.epoch = Memory(str(settings.monitor)), EpochMetrics()
        self.pending: list[Outcome] = []
        """The steps since the last report."""
        self.not_finite = self.without_labels = self._bad_in_a_row = 0
        self.is_after_bad_step = False

    def _publish(self, step: int, metrics: dict[str, float]) -> None:
        known = set(metrics)
        extend(self.run.history, step, metrics)
        for callback in self.callbacks:
            callback.on_metrics(self.run, step, metrics)
        if len(metrics) > len(known):
            extend(self.run.history, step, _additions(metrics, known))
        for callback in self.callbacks:
            callback.on_logged(self.run, step, metrics)

    def report(self) -> None:
        """Waits for the pending steps, hands on their metrics, and raises the error of any."""
        pending, self.pending, limit = self.pending, [], self.settings.max_skipped
        for step, outcome in enumerate(pending, self.run.step - len(pending) + 1):
            values, parts = outcome.read()
            # A step of embrax's judges itself, unless the user has put it under a transform.
            skipped = [
                np.asarray(status)
                for status, is_skipped in outcome.steps.verdicts
                if np.asarray(is_skipped)
            ]
            trouble = [] if skipped else signs_of_trouble(values)
            self._publish(step, values)
            self._bad_in_a_row = self._bad_in_a_row + 1 if trouble else 0
            self.is_after_bad_step = bool(trouble) or any(streak for *_, streak in skipped)
            self.not_finite += self.is_after_bad_step
            self.without_labels += (
                bool(skipped) and math.isnan(values.get("loss", 0)) and not self.is_after_bad_step
            )
            if not (skipped or trouble):
                self.epoch.add(values, parts, outcome.rows)
            if any(map(is_error, skipped)):
                break
            if limit is not None and self._bad_in_a_row > limit:
                raise NonFiniteError(
                    f"In step {step}, train_step reported {', '.join(trouble)}. Check the data, "
                    "or lower the rate. To pass over n such steps in a row, give max_skipped=n."
                )
        for state in states_of(peek(self.run)).values():
            state.checked()
        if pending:
            self.progress.report(self.run.step, values)

    def wants_review(self, ends_epoch: bool) -> bool:
        run, memory = self.run, self.memory
        if not ends_epoch:
            return run.has_validation and memory.validated_at != run.step
        is_read = run.has_validation or self.callbacks or self.settings.monitor.name != "val_loss"
        return bool(is_read) and memory.reviewed_at != run.step

    def is_ranked(self, ends_epoch: bool) -> bool:
        """An epoch's end is validated and ranked, unless that goes by steps."""
        return not (ends_epoch and self.settings.validate_every)

    def review(self, ends_epoch: bool, validated: dict[str, float] | None) -> bool:
        """Gives the callbacks a validation or an epoch's end. Says if this step is the best yet."""
        run, memory, monitor, every = (
            self.run,
            self.memory,
            self.settings.monitor,
            self.settings.validate_every,
        )
        trained = self.epoch.values()
        metrics = ({"loss": math.nan} if "loss" in run.history else {}) | trained
        if validated is not None:
            is_new, memory.validated_at = memory.validated_at != run.step, run.step
            if is_new:
                self._publish(run.step, validated)
                self.progress.report(run.step, validated)
            self._tell("on_validation", metrics := metrics | validated, is_new)
        if ends_epoch:
            self._tell("on_epoch_end", metrics, True)
            memory.reviewed_at, self.epoch = run.step, EpochMetrics()
        if (not ends_epoch and run.step % every == 0) if every else ends_epoch:
            for callback in self.callbacks:
                callback.on_scored(run, metrics)
        # A callback may add the metric at an epoch's end only, and a run may end before that.
        is_partial = not trained or not (ends_epoch or every)
        is_known = monitor.name in run.history or not monitor.name.startswith("val_")
        may_lack = monitor.name == "val_loss" or (is_partial and is_known)
        if not self.is_ranked(ends_epoch) or (may_lack and monitor.name not in metrics):
            return False
        score = monitor.score(metrics)
        if is_best := score < memory.best_score and not self.is_after_bad_step:
            memory.best_score, memory.best_step = score, run.step
        return is_best

    def _tell(self, hook: str, metrics: dict[str, float], is_new: bool) -> None:
        known = set(metrics)
        for callback in self.callbacks:
            getattr(callback, hook)(self.run, metrics)
        if (added := _additions(metrics, known)) and is_new:
            extend(self.run.history, self.run.step, added)
            for callback in self.callbacks:
                callback.on_logged(self.run, self.run.step, added)
