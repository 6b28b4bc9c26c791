"""The steps, reports, validations and checkpoints of one call of `fit`."""

import collections
import dataclasses
import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from embrax.core.arrays import is_array
from embrax.core.errors import ConfigError, NonFiniteError, warn
from embrax.core.processes import exchange
from embrax.train.checkpoint.file import Extras
from embrax.train.checkpoint.folder import CheckpointFolder
from embrax.train.loop.callbacks import (
    Callback,
    JSONLines,
    Run,
    hand_back,
    monitored,
    peek,
    take_for_step,
)
from embrax.train.loop.diagnose import first_non_finite, first_spoiled, recompile_cause
from embrax.train.loop.feed import END, Feed
from embrax.train.loop.history import curves_as_arrays, extend, load_curves
from embrax.train.loop.progress import Progress
from embrax.train.state.packed import Packed
from embrax.train.stepper import Stepper

_MANY_COMPILATIONS = 4
_KEPT_BATCHES = 8
_POLL_SECONDS = 5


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
    ranked_by: str = ""
    reviewed_at: int = 0
    validated_at: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    summed_rows: int = 0


@dataclasses.dataclass
class Loop:
    run: Run
    stepper: Stepper
    feed: Feed
    settings: Settings
    validate: Callable[[Packed], dict[str, float]] | None
    folder: CheckpointFolder | None
    callbacks: Sequence[Callback]
    data: dict[str, str]
    """A fingerprint of the training data, and of the validation data."""

    def __post_init__(self) -> None:
        self.memory = Memory(ranked_by=f"{self.settings.mode} {self.settings.monitor}")
        self.skipped = self._skipped_in_a_row = 0
        self._pending: list[tuple[dict[str, Any], int]] = []
        self._last_batch: Any = None
        self._kept: collections.deque[tuple[int, Any]] = collections.deque(maxlen=_KEPT_BATCHES)
        self._saved: tuple[int, ...] | None = None
        self._is_interrupted = self._warned = self._owes_checkpoint = False
        self._next_poll, self._polled = 0, (0.0, -1)
        mesh = self.stepper.mesh
        self.has_peers = mesh is not None and mesh.is_multi_process

    def resume(self) -> bool:
        found = self.folder and self.folder.newest(peek(self.run), self.feed.loader)
        if not found:
            started = self.folder.first_start() if self.folder else {}
            for name, log in self._logs().items():
                if name in started:
                    log.load_state_dict(started[name])
            return False
        run, (state, (values, arrays)) = self.run, found
        hand_back(run, state)
        run.step = int(state.step)
        if not values:  # The file came from save_state.
            self.feed.align(run.step)
            return True
        self.feed.epoch, self.feed.batch = values["place"]
        ranked_by, self.memory = self.memory.ranked_by, Memory(**values["memory"])
        changed = [k for k, x in values.get("data", {}).items() if self.data.get(k, x) != x]
        self.feed.first_batch = None if "training" in changed else values.get("first_batch")
        if changed and not jax.process_index():
            warn(
                f"The {' and the '.join(changed)} data differ from those of the run in "
                f"checkpoint_dir, which goes on from step {run.step}. A best checkpoint on other "
                "validation data no longer counts. To start afresh, use another folder."
            )
        if self.memory.ranked_by != ranked_by or exchange("resuming", "validation" in changed)[0]:
            fresh = {"ranked_by": ranked_by, "best_score": math.inf, "best_step": None}
            self.memory = Memory(**values["memory"] | fresh)
        load_curves(run.history, _under(arrays, "history."))
        for name, callback in self._named_callbacks().items():
            if name in values["callbacks"]:
                callback.load_state_dict(values["callbacks"][name] | _under(arrays, name + "."))
        self._saved = self._moment()
        return True

    def _logs(self) -> dict[str, Callback]:
        return {k: x for k, x in self._named_callbacks().items() if isinstance(x, JSONLines)}

    def note_start(self) -> None:
        """Lets a run that ends before its first checkpoint take back its lines of log."""
        if self.folder and (logs := self._logs()):
            self.folder.note_start({name: log.state_dict() for name, log in logs.items()})

    def require_finite(self) -> None:
        """A step tries its update on one weight only, so another may have gone wrong."""
        if path := first_spoiled(peek(self.run)):
            kept = self.folder.file(self._saved[0]) if self.folder and self._saved else "none"
            raise NonFiniteError(
                f"By step {self.run.step} the optimiser has made {path} non-finite, from finite "
                f"gradients. Check its schedule and settings. The last good checkpoint is {kept}."
            )

    def _moment(self) -> tuple[int, ...]:
        return self.run.step, self.memory.reviewed_at, self.memory.validated_at

    def _named_callbacks(self) -> dict[str, Callback]:
        kinds = [type(callback).__name__ for callback in self.callbacks]
        return {f"{k}#{kinds[:i].count(k)}": self.callbacks[i] for i, k in enumerate(kinds)}

    def save(self, is_last: bool = False) -> None:
        """Writes a checkpoint. After a bad step that waits for a good one, or for the end."""
        run, memory = self.run, self.memory
        if self.folder is None or self._saved == self._moment():
            return
        self.report()
        self._owes_checkpoint = bool(self._skipped_in_a_row) and not is_last
        if self._owes_checkpoint:
            return
        self.require_finite()
        arrays = {f"history.{name}": x for name, x in curves_as_arrays(run.history).items()}
        states = {}
        for name, callback in self._named_callbacks().items():
            held = callback.state_dict()
            arrays |= {f"{name}.{key}": x for key, x in held.items() if is_array(x)}
            states[name] = _as_json(name, {key: x for key, x in held.items() if not is_array(x)})
        place = self.feed.epoch, self.feed.batch
        values: dict[str, Any] = {
            "place": place,
            "memory": dataclasses.asdict(memory),
            "callbacks": states,
        }
        values |= {"data": self.data, "first_batch": self.feed.first_batch}
        self.folder.save(
            run.step, peek(run), self.feed.loader, Extras(values, arrays), memory.best_step
        )
        self._saved = self._moment()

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
                    warn("The loader is empty, so fit took no step.")
                    return "empty"
                self.save(is_last=True)
                raise self._ran_dry()
            if batch is not END:
                self._step(batch, is_first=run.step == first)
            is_due = batch is not END and every is not None and run.step % every == 0
            if batch is END or feed.is_at_end:
                feed.next_epoch()
                is_due |= self._review(is_epoch_end=True) or every is None
            if is_due or self._owes_checkpoint:
                self.save()
            if run.step % self.settings.log_every == 0 or run.step == first + 1:
                self.report()
            if self.has_peers and run.step >= self._next_poll:
                self._poll(bool(signals))
            self._is_interrupted |= bool(signals) and not self.has_peers
        if self.has_peers:
            exchange("ending the training", step_count=run.step)
        self.report()
        if run.step > first or self._saved:
            if self._is_done() or not self._is_interrupted:
                self._review(is_epoch_end=feed.batch > 0 and feed.batch == feed.length)
            self.save(is_last=True)
        if run.step > first and self.folder is None:
            self.require_finite()
        if self._is_done():
            return "finished"
        return "interrupted" if self._is_interrupted else "stopped"

    def _poll(self, is_signalled: bool) -> None:
        """Asks whether any process is to stop, and agrees to ask again within a few seconds."""
        self.report()
        step, every, (then, at) = self.run.step, self.settings.log_every, self._polled
        self._polled = time.monotonic(), step
        pace = (self._polled[0] - then) / max(step - at, 1)
        gap = max(1, min(int(_POLL_SECONDS / max(pace, 1e-6)), every - step % every))
        answers = exchange("asking whether to stop", [is_signalled, gap if at >= 0 else 1])
        self._is_interrupted = any(stops for stops, _ in answers)
        self._next_poll = step + min(gap for _, gap in answers)

    def _ran_dry(self) -> ConfigError:
        error = ConfigError(
            f"The loader ran dry after step {self.run.step}: a new pass over it is empty, as with "
            "a one-shot iterator. Pass something that can be iterated again, such as a list or "
            "an ex.DataLoader. The state so far is this error's .state."
        )
        error.state = self.run.state  # type: ignore[attr-defined]
        return error

    def _step(self, batch: Any, is_first: bool) -> None:
        run, step = self.run, self.stepper
        shares = self.feed.shares() if self.has_peers and not is_first else None
        state, metrics, rows = step.run(take_for_step(run), batch, shares)
        hand_back(run, state)
        run.step += 1
        self._pending.append((metrics, rows))
        self._last_batch = batch
        if run.step % self.settings.max_skipped == 0:  # Every run of bad steps has one of these.
            self._kept.append((run.step, batch))
        self._progress.advance(rows)
        for callback in self.callbacks:
            callback.on_step(run)
        if len(step.traces) > _MANY_COMPILATIONS and not self._warned:
            self._warned = True
            warn(f"The train step keeps recompiling: {recompile_cause(step)}")

    def _publish(self, step: int, metrics: dict[str, float]) -> None:
        extend(self.run.history, step, metrics)
        for callback in self.callbacks:
            callback.on_metrics(self.run, step, metrics)

    def report(self) -> None:
        """Waits for the device, and hands on the metrics of the steps since the last report."""
        pending, self._pending, memory = self._pending, [], self.memory
        bad = range(0)
        for step, (arrays, rows) in enumerate(pending, self.run.step - len(pending) + 1):
            metrics = {
                name: float(np.asarray(value)) for name, value in arrays.items() if not value.ndim
            }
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
                bad = range(step - self._skipped_in_a_row + 1, step + 1)
        if bad:
            raise self._not_finite(bad)
        if pending:
            self._progress.report(self.run.step, metrics)

    def _not_finite(self, bad: range) -> NonFiniteError:
        batch = next((batch for step, batch in self._kept if step in bad), self._last_batch)
        cause = first_non_finite(self.stepper, self.run.state, batch)
        kept = "The last good state is this error's .state"
        if self.folder is not None and self._saved is not None:
            kept += f", and the last good checkpoint is {self.folder.file(self._saved[0])}"
        error = NonFiniteError(
            f"Training stopped at step {self.run.step}: the loss or gradient was non-finite for "
            f"{len(bad)} steps in a row, since step {bad[0]}. {cause} Check the data, or lower "
            f"the learning rate. {kept}."
        )
        error.state = self.run.state  # type: ignore[attr-defined]
        return error

    def _review(self, is_epoch_end: bool) -> bool:
        """Validates, and tells the callbacks of an epoch's end. Says if this is the best yet."""
        run, memory, settings = self.run, self.memory, self.settings
        is_ranked = bool(self.validate) or settings.monitor != "val_loss"
        if is_epoch_end:
            is_wanted = (is_ranked or bool(self.callbacks)) and memory.reviewed_at != run.step
        else:
            is_wanted = bool(self.validate) and memory.validated_at != run.step
        if not is_wanted:
            return False
        self.report()
        metrics = {name: total / memory.summed_rows for name, total in memory.sums.items()}
        metrics = {"loss": math.nan} | metrics
        if self.validate:
            results = {f"val_{name}": x for name, x in self.validate(peek(run)).items()}
            if memory.validated_at != run.step:
                self._publish(run.step, results)
                self._progress.report(run.step, results)
            memory.validated_at = run.step
            metrics |= results
        is_best = False
        if is_ranked and (memory.summed_rows or settings.monitor.startswith("val_")):
            score = monitored(metrics, settings.monitor, settings.mode)
            is_best = score < memory.best_score and not self._skipped_in_a_row
            if is_best:
                memory.best_score, memory.best_step = score, run.step
        if is_epoch_end:
            memory.reviewed_at, memory.sums, memory.summed_rows = run.step, {}, 0
            for callback in self.callbacks:
                callback.on_epoch_end(run, metrics)
        return is_best


def _as_json(name: str, values: dict[str, Any]) -> Any:
    def number(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        raise ConfigError(
            f"The state_dict of {name.partition('#')[0]} holds a {type(value).__name__} that "
            "cannot be saved. Give each array a name of its own, and make the rest JSON values."
        )

    return json.loads(json.dumps(values, default=number))


def _under(arrays: Any, prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
