"""Hooks into `fit`: early stopping, a moving average of the weights, and logs."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import widen
from embrax.core.checks import require_choice, require_positive, require_probability
from embrax.core.errors import ConfigError
from embrax.core.processes import on_first_process
from embrax.parallel.devices import put
from embrax.records.atomic import PathLike, as_path
from embrax.train.checkpoint.folder import require_writable
from embrax.train.loop.history import History, import_extra
from embrax.train.state.packed import Packed
from embrax.train.state.state import TrainState, packed_of

__all__ = ["Callback", "EarlyStopping", "JSONLines", "MovingAverage", "Run", "TensorBoard"]


class Run:
    """What a callback sees of `fit`. Set `should_stop` to end the run, in every process alike."""

    _shown: TrainState | None

    def __init__(self, state: TrainState, step: int, epoch: int, history: History) -> None:
        self.state, self.step, self.epoch, self.history = state, step, epoch, history
        self.should_stop = False

    @property
    def state(self) -> TrainState:
        """Safe to keep: once it is read or set, the next step works on a copy."""
        self._is_shared = True
        self._shown = self._shown or TrainState(self._state)
        return self._shown

    @state.setter
    def state(self, state: TrainState) -> None:
        self._state, self._is_shared = packed_of(state, "run.state"), True
        self._shown = state


def peek(run: Run) -> Packed:
    """The run's state, good until the next step."""
    return run._state


def take_for_step(run: Run) -> Packed:
    """The run's state, in memory that nobody else holds."""
    if run._is_shared:
        hand_back(run, run._state.copy())
    return run._state


def hand_back(run: Run, state: Packed) -> None:
    run._state, run._is_shared, run._shown = state, False, None


class Callback:
    """Override the hooks that you need. With several processes they run in each."""

    def on_start(self, run: Run) -> None:
        """Before the first step, and after `load_state_dict` if the run is resumed."""

    def on_step(self, run: Run) -> None:
        """After each step is queued. Reading a value here makes the loop wait for the device."""

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        """With each step's and each validation's metrics in order, at the next report."""

    def on_epoch_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        """With the epoch's mean training metrics, and the validation's as `val_<name>`."""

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
            "pass validation= to get the val_ ones."
        )
    score = metrics[name] if mode == "min" else -metrics[name]
    return math.inf if math.isnan(score) else score


class EarlyStopping(Callback):
    """Stops after `patience` epochs in which `monitor` did not improve by more than `min_delta`."""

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

    def on_epoch_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        score = monitored(metrics, self.monitor, self.mode)
        is_better = score < self._best - self.min_delta
        self._best, self._waited = (score, 0) if is_better else (self._best, self._waited + 1)
        run.should_stop |= self._waited >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]


@jax.jit
def _blend(average: Any, weights: Any, rate: float) -> Any:
    return jax.tree.map(lambda a, w: a + rate * (widen(w) - a), average, weights)


class MovingAverage(Callback):
    """Keeps `average = decay * average + (1 - decay) * weights`, starting from the first weights.

    `model` has the averaged parameters, and the run's latest buffers.
    """

    def __init__(self, decay: float = 0.999) -> None:
        self.decay = require_probability("decay", decay)
        self._run: Run | None = None
        self._average: tuple[Any, ...] = ()
        self._is_placed = False
        self._loaded: Mapping[str, Any] | None = None

    def on_start(self, run: Run) -> None:
        state, weights = run._state, run._state.merged("weights")
        if self._loaded is not None:
            self._average = tuple(map(np.asarray, state.structure.pack(self._loaded)))
        elif not (
            run.step and self._run is not None and self._run._state.structure == state.structure
        ):
            self._average = tuple(jnp.copy(widen(x)) for x in weights)
        self._run, self._loaded, self._is_placed = run, None, False

    def on_step(self, run: Run) -> None:
        weights = run._state.merged("weights")
        if not self._is_placed:  # The first step may have moved the weights.
            pairs = zip(self._average, weights, strict=True)
            self._average = tuple(put(a, w.sharding) if w.committed else a for a, w in pairs)
            self._is_placed = True
        self._average = _blend(self._average, weights, 1 - self.decay)

    @property
    def model(self) -> Any:
        if self._run is None:
            raise ConfigError("There is no average yet. Pass this callback to ex.fit first.")
        state = packed_of(self._run.state, "MovingAverage")
        pairs = zip(self._average, state.variables.weights, strict=True)
        return state.model(tuple(jnp.asarray(a, w.dtype) for a, w in pairs))

    def state_dict(self) -> dict[str, Any]:
        return {} if self._run is None else self._run._state.structure.by_path(self._average)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state


class JSONLines(Callback):
    """Appends a line such as `{"step": 1, "loss": 2.3}` for each step and each validation.

    A value that is not finite is `null`. A resumed run drops the lines that came after its
    checkpoint. Only process 0 writes.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self._file: Any = None
        self._resumed_size: int | None = None

    def on_start(self, run: Run) -> None:
        on_first_process("the log", self._open)

    def _open(self) -> None:
        require_writable(self.path.parent, "The log's folder")
        self._file = open(self.path, "ab", buffering=0)  # noqa: SIM115
        if self._resumed_size is not None and self._resumed_size < self._file.tell():
            self._file.truncate(self._resumed_size)
        self._resumed_size = None

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        if self._file:
            values = {name: x if math.isfinite(x) else None for name, x in metrics.items()}
            self._file.write(json.dumps({**values, "step": step}).encode() + b"\n")

    def on_end(self, run: Run) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.path.name, "size": self.path.stat().st_size if self._file else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resumed_size = state["size"] if state["name"] == self.path.name else None


class TensorBoard(Callback):
    """Writes every metric as a scalar, from process 0. Needs the `tensorboard` extra.

    A resumed run hides the steps that came after its checkpoint.
    """

    def __init__(self, log_dir: PathLike) -> None:
        self.log_dir = as_path(log_dir)
        self._files = import_extra("tensorboardX.event_file_writer", "tensorboard")
        self._scalar = import_extra("tensorboardX.summary", "tensorboard").scalar
        self._writer: Any = None

    def _write(self, **event: Any) -> None:
        self._writer.write_event(self._files.event_pb2.Event(wall_time=time.time(), **event))

    def on_start(self, run: Run) -> None:
        def start() -> None:
            require_writable(self.log_dir, "log_dir")
            # This writer has no queue, so what is flushed is in the file.
            suffix = f".{time.time_ns()}"
            self._writer = self._files.EventsWriter(str(self.log_dir / "events"), suffix)
            log = self._files.event_pb2.SessionLog
            self._write(step=run.step + 1, session_log=log(status=log.START))

        on_first_process("the log", start)

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        if self._writer:
            for name, value in metrics.items():
                self._write(step=step, summary=self._scalar(name, value))
            self._writer.flush()

    def on_end(self, run: Run) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
