"""Callbacks that write a run's metrics to files."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any

from embrax.core.checks import import_extra
from embrax.core.processes import on_first_process
from embrax.records.atomic import PathLike, as_path
from embrax.train.checkpoint.folder import require_writable
from embrax.train.loop.run import Callback, Run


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

    def on_metrics(self, run: Run, step: int, metrics: dict[str, float]) -> None:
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

    def on_metrics(self, run: Run, step: int, metrics: dict[str, float]) -> None:
        if self._writer:
            for name, value in metrics.items():
                self._write(step=step, summary=self._scalar(name, value))
            self._writer.flush()

    def on_end(self, run: Run) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
