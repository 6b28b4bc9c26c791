"""Callbacks that write a run's metrics to files."""

import json
import math
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from embrax.core.checks import import_extra
from embrax.core.processes import on_first_process
from embrax.records.atomic import PathLike, as_path, require_writable
from embrax.records.shared_log import SharedLog
from embrax.train.fit.callbacks.base import Callback, Run


class JSONLines(Callback):
    """Appends a line such as `{"step": 1, "loss": 2.3}` for each step and each validation.

    A value that is not finite is `null`, and a metric named `step` is `metric_step`. A resumed run
    takes back the lines that it wrote after its checkpoint, and no others. Only process 0 writes.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self._log = SharedLog(self.path, None)
        self._loaded: Mapping[str, Any] | None = None

    def on_start(self, run: Run) -> None:
        folder, ledger = run.checkpoint_dir, None
        if folder is not None:
            is_local = isinstance(folder, Path)
            owner = zlib.crc32(ascii((self.path.name, is_local or str(folder))).encode())
            ledger = (folder if is_local else self.path.parent) / f".lines-{owner:08x}"
        self._log, loaded, self._loaded = SharedLog(self.path, ledger), self._loaded, None

        def start() -> None:
            require_writable(self.path.parent, "The log's folder")
            self._log.go_back_to(None if loaded is None else loaded.get("mark", ""))

        on_first_process("the log", start)

    def on_logged(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        if not jax.process_index():
            line = {k: x if math.isfinite(x) else None for k, x in metrics.items()}
            name = "step"
            while name in line:
                name = f"metric_{name}"
            line |= {name: line.get("step"), "step": step}
            self._log.append(json.dumps(line).encode() + b"\n")

    def state_dict(self) -> dict[str, Any]:
        return {"mark": "" if jax.process_index() else self._log.mark()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state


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

    def on_logged(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        if self._writer:
            for name, value in metrics.items():
                self._write(step=step, summary=self._scalar(name, value))
            self._writer.flush()

    def on_end(self, run: Run) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
