"""The steps, reports, validations and checkpoints of one call of `fit`."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from embrax.core.arrays import is_array
from embrax.core.errors import ConfigError, NonFiniteError
from embrax.core.processes import exchange
from embrax.train.callbacks import Callback, Run, monitored
from embrax.train.checkpoint import Extras
from embrax.train.diagnose import first_non_finite, recompile_cause
from embrax.train.feed import END, Feed
from embrax.train.folder import CheckpointFolder
from embrax.train.progress import Progress
from embrax.train.state import TrainState
from embrax.train.step import TrainStep

_MANY_COMPILATIONS = 4


@dataclasses.dataclass(frozen=True)
class Settings:
    epochs: int | None
    steps: int | None
    checkpoint_every: int | None
    log_every: int
    max_skipped: int
    monitor: str
    mode: str


@dataclasses.dataclass
class Memory:
    """What the loop must remember across a resume, as JSON values."""

    best_score: float = math.inf
    best_step: int | None = None
    reviewed_at: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    summed_rows: int = 0


@dataclasses.dataclass
class Loop:
    run: Run
    train_step: TrainStep
    feed: Feed
    settings: Settings
    validate: Callable[[TrainState], dict[str, float]] | None
    folder: CheckpointFolder | None
    callbacks: Sequence[Callback]

    def __post_init__(self) -> None:
        self.memory = Memory()
        self.skipped = self._skipped_in_a_row = 0
        self._pending: list[tuple[dict[str, Any], int]] = []
        self._last_batch: Any = None
        self._saved: tuple[int, int] | None = None
        self._is_interrupted = self._warned = False
        mesh = self.train_step._mesh
        self.has_peers = mesh is not None and mesh.is_multi_process

    def resume(self) -> bool:
        found = self.folder and self.folder.newest(self.run.state, self.feed.loader)
        if not found:
            return False
        run, (state, (values, arrays)) = self.run, found
        run.state, run.step = state, int(state.step)
        if not values:  # The file came from save_state.
            self.feed.align(run.step)
            return True
        self.feed.epoch, self.feed.batch = values["place"]
        self.memory = Memory(**values["memory"])
        run.history._load_arrays(_under(arrays, "history."))
        for name, callback in self._named_callbacks().items():
            if name in values["callbacks"]:
                callback.load_state_dict(values["callbacks"][name] | _under(arrays, name + "."))
        self._saved = run.step, self.memory.reviewed_at
        return True

    def _named_callbacks(self) -> dict[str, Callback]:
        kinds = [type(callback).__name__ for callback in self.callbacks]
        return {f"{k}#{kinds[:i].count(k)}": self.callbacks[i] for i, k in enumerate(kinds)}

    def save(self) -> None:
        """Writes a checkpoint, unless the last step was bad or this one is written already."""
        run, memory = self.run, self.memory
        if self.folder is None or self._saved == (run.step, memory.reviewed_at):
            return
        self.report()
        if self._skipped_in_a_row and not self._is_interrupted:
            return
        arrays = {f"history.{name}": x for name, x in run.history._to_arrays().items()}
        states = {}
        for name, callback in self._named_callbacks().items():
            held = callback.state_dict()
            arrays |= {f"{name}.{key}": x for key, x in held.items() if is_array(x)}
            states[name] = {key: x for key, x in held.items() if not is_array(x)}
        place = self.feed.epoch, self.feed.batch
        values = {"place": place, "memory": dataclasses.asdict(memory), "callbacks": states}
        self.folder.save(
            run.step, run.state, self.feed.loader, Extras(values, arrays), memory.best_step
        )
        self._saved = run.step, memory.reviewed_at

    def _is_done(self) -> bool:
        if self.settings.steps is not None:
            return self.run.step >= self.settings.steps
        return self.feed.epoch >= (self.settings.epochs or 0)

    def train(self, progress: Progress, signals: list[int]) -> str:
        """Runs to the end, and says why that came."""
        run, feed, every = self.run, self.feed, self.settings.checkpoint_every
        self._progress, first = progress, run.step
        while not (self._is_done() or run.should_stop or self._is_interrupted):
            run.epoch = feed.epoch
            try:
                batch = feed.take()
            except KeyboardInterrupt:
                if self.has_peers or signals:
                    raise
                self._is_interrupted = True
                break
            if batch is END and not feed.batch:
                if run.step == first and not (feed.is_one_shot and first):
                    warnings.warn("The loader is empty, so fit took no step.", stacklevel=3)
                    return "empty"
                self.save()
                raise self._ran_dry()
            if batch is not END:
                self._step(batch, is_first=run.step == first)
            is_due = batch is not END and every is not None and run.step % every == 0
            if batch is END or feed.is_at_end:
                feed.next_epoch()
                is_due |= self._review() or every is None
            if is_due:
                self.save()
            if run.step % self.settings.log_every == 0 or run.step == first + 1:
                self.report()
                if self.has_peers:
                    self._is_interrupted = any(exchange("asking whether to stop", bool(signals)))
            self._is_interrupted |= bool(signals) and not self.has_peers
        if self.has_peers:
            exchange("ending the training", step_count=run.step)
        self.report()
        if run.step > first:
            if self.validate and not (self._is_interrupted and not self._is_done()):
                self._review()
            self.save()
        if self._is_done():
            return "finished"
        return "interrupted" if self._is_interrupted else "stopped"

    def _ran_dry(self) -> ConfigError:
        error = ConfigError(
            f"The loader ran dry after step {self.run.step}: a new pass over it is empty, as with "
            "a one-shot iterator. Pass something that can be iterated again, such as a list or "
            "an ex.DataLoader. The state so far is this error's .state."
        )
        error.state = self.run.state  # type: ignore[attr-defined]
        return error

    def _step(self, batch: Any, is_first: bool) -> None:
        run, step = self.run, self.train_step
        shares = self.feed.shares() if self.has_peers and not is_first else None
        run.state, metrics, rows = step._run(run.state, batch, shares)
        run.step += 1
        self._pending.append((metrics, rows))
        self._last_batch = batch
        self._progress.advance(rows)
        for callback in self.callbacks:
            callback.on_step(run)
        if len(step._traces) > _MANY_COMPILATIONS and not self._warned:
            self._warned = True
            warnings.warn(
                f"The train step keeps recompiling: {recompile_cause(step)}", stacklevel=4
            )

    def _publish(self, step: int, metrics: dict[str, float]) -> None:
        self.run.history._add(step, metrics)
        for callback in self.callbacks:
            callback.on_metrics(self.run, step, metrics)

    def report(self) -> None:
        """Waits for the device, and hands on the metrics of the steps since the last report."""
        pending, self._pending, memory = self._pending, [], self.memory
        for step, (arrays, rows) in enumerate(pending, self.run.step - len(pending) + 1):
            metrics = {name: float(np.asarray(value)) for name, value in arrays.items()}
            self._publish(step, metrics)
            self.skipped += bool(metrics["skipped"])
            # While a float16 loss scale can still fall, an overflow is its normal working.
            is_scaling = metrics.get("loss_scale", 1) > 1 and math.isfinite(metrics["loss"])
            if not metrics["skipped"]:
                self._skipped_in_a_row = 0
                memory.summed_rows += rows
                for name, value in metrics.items():
                    memory.sums[name] = memory.sums.get(name, 0.0) + value * rows
            elif is_scaling:
                self.skipped -= 1
            else:
                self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= self.settings.max_skipped:
            raise self._not_finite()
        if pending:
            self._progress.report(self.run.step, metrics)

    def _not_finite(self) -> NonFiniteError:
        step, count = self.run.step, self._skipped_in_a_row
        cause = first_non_finite(self.train_step, self.run.state, self._last_batch)
        kept = "The last good state is this error's .state"
        if self.folder is not None and self._saved is not None:
            kept += f", and the last good checkpoint is {self.folder.file(self._saved[0])}"
        error = NonFiniteError(
            f"Training stopped at step {step}: the loss or gradient has been non-finite for "
            f"{count} steps, since step {step - count + 1}. {cause} Check the data, or lower the "
            f"learning rate. {kept}."
        )
        error.state = self.run.state  # type: ignore[attr-defined]
        return error

    def _review(self) -> bool:
        """Validates and tells the callbacks, once for each step. Says if this is the best yet."""
        run, memory = self.run, self.memory
        if memory.reviewed_at == run.step or not (self.validate or self.callbacks):
            return False
        self.report()
        metrics = {name: total / memory.summed_rows for name, total in memory.sums.items()}
        metrics = {"loss": math.nan} | metrics
        memory.reviewed_at, memory.sums, memory.summed_rows = run.step, {}, 0
        is_best = False
        if self.validate:
            results = {f"val_{name}": x for name, x in self.validate(run.state).items()}
            self._publish(run.step, results)
            self._progress.report(run.step, results)
            metrics |= results
            score = monitored(metrics, self.settings.monitor, self.settings.mode)
            is_best = score < memory.best_score and not self._skipped_in_a_row
            if is_best:
                memory.best_score, memory.best_step = score, run.step
        for callback in self.callbacks:
            callback.on_epoch_end(run, metrics)
        return is_best


def _under(arrays: Any, prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
