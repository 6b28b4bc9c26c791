"""A folder with one safetensors file for each checkpoint, written by a thread of process 0."""

import concurrent.futures
import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator

import jax

from embrax.core.processes import exchange, on_first_process
from embrax.records.atomic import PathLike, as_path
from embrax.records.formats.safetensors import write_tensors
from embrax.records.staging import Stage
from embrax.train.checkpoint.folder import CheckpointFolder
from embrax.train.checkpoint.tensors import Contents


class SafetensorsFolder(CheckpointFolder):
    format, name_pattern = "safetensors", "step-{:09d}{}.safetensors"

    def __init__(self, path: PathLike, keep_last: int) -> None:
        super().__init__(as_path(path), keep_last)
        self._stage = Stage()
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "embrax-checkpoint")
        self._work: concurrent.futures.Future[None] | None = None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._writer:
            yield
        self._stage = Stage()

    def save(self, step: int, contents: Contents, spared: Collection[int], is_final: bool) -> None:
        self.check(waits=True)
        host = self._stage.copy([(x.source, x.is_constant) for x in contents.tensors.values()])
        names = self._names_for(step)
        path = next(x for x in names if not os.path.lexists(x) or self._is_this_runs(x))
        path = path.with_name(exchange("naming a checkpoint", path.name)[0])
        if jax.process_index():
            self._note_written(step, path, spared)
            return
        pairs = zip(contents.tensors.items(), host, strict=True)
        tensors = {name: dataclasses.replace(x, source=array) for (name, x), array in pairs}

        def write() -> None:
            write_tensors(path, tensors, contents.metadata)
            for old in filter(self._is_this_runs, self._note_written(step, path, spared)):
                old.unlink()

        self._work = self._writer.submit(write)

    def check(self, waits: bool) -> None:
        def finish() -> None:
            if self._work is not None and (waits or self._work.done()):
                work, self._work = self._work, None
                work.result()

        on_first_process("writing a checkpoint", finish)
