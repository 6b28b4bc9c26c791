"""A folder with one safetensors file for each checkpoint, written by a thread of process 0."""

import concurrent.futures
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from embrax.core.errors import NewerFormatError, RecordError, warn
from embrax.core.processes import exchange, on_first_process
from embrax.records.atomic import PathLike, as_path
from embrax.records.formats.safetensors import open_tensors, write_tensors
from embrax.train.checkpoint.contents import Contents, Extras
from embrax.train.checkpoint.file import open_file
from embrax.train.checkpoint.folder import NAMES, CheckpointFolder
from embrax.train.checkpoint.restore import restore
from embrax.train.checkpoint.staging import Stage
from embrax.train.state.trees import states_of


def _is_damaged(path: Path) -> bool:
    try:
        with open_tensors(path) as file:
            for name in file.shapes:
                for _ in file.blocks(name):
                    pass
    except RecordError as error:
        return not isinstance(error, NewerFormatError)
    return False


class FileFolder(CheckpointFolder):
    format = "safetensors"

    def __init__(self, path: PathLike, keep_last: int) -> None:
        self.path, self._keep_last, self._stage = as_path(path), keep_last, Stage()
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "embrax-checkpoint")
        self._work: concurrent.futures.Future[None] | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with self._writer:
            yield
        self._stage = Stage()

    def file(self, step: int) -> Path:
        return self.path / f"step-{step:09d}.safetensors"  # type: ignore[no-any-return]

    def _found(self) -> dict[int, Path]:
        matches = ((NAMES[self.format].fullmatch(x.name), x) for x in self.path.glob("step-*"))
        return dict(sorted(((int(match[1]), x) for match, x in matches if match), reverse=True))

    def steps(self) -> list[int]:
        return list(self._found())

    def newest(self, states: Any, loader: Any) -> tuple[Any, Extras] | None:
        found = self._found()
        exchange("resuming", steps_in_checkpoint_dir_which_must_be_shared=list(found))
        for path in found.values():
            try:
                with open_file(path) as stored:
                    return restore(stored, states, loader)
            except RecordError as error:
                if not _is_damaged(path):
                    raise
                warn(f"Passing over a damaged checkpoint. {error}")
        if found:
            raise RecordError(
                f"Every checkpoint in {self.path} is damaged. Restore one from a backup, or use "
                "an empty folder to start afresh."
            )
        return None

    def expect(self, states: Any) -> None:
        if not jax.process_index():
            arrays = jax.tree.leaves([x.variables for x in states_of(states, "fit").values()])
            self._work = self._writer.submit(self._stage.reserve, Stage.needed_for(arrays))

    def save(self, step: int, contents: Contents, best: int | None) -> None:
        self.wait()
        tensors = self._stage.copy(contents.tensors)
        if not jax.process_index():
            self._work = self._writer.submit(self._write, step, tensors, contents.metadata, best)

    def _write(self, step: int, tensors: Any, metadata: Any, best: int | None) -> None:
        write_tensors(self.file(step), tensors, metadata)
        self.forget_start()
        # Files from later steps are damaged ones that a resume passed over.
        earlier = [(at, path) for at, path in self._found().items() if at <= step]
        for at, path in earlier[self._keep_last :]:
            if at != best:
                path.unlink(missing_ok=True)

    def _finish(self, waits: bool) -> None:
        if self._work is not None and (waits or self._work.done()):
            work, self._work = self._work, None
            work.result()

    def check(self) -> None:
        on_first_process("writing a checkpoint", lambda: self._finish(waits=False))

    def wait(self) -> None:
        on_first_process("writing a checkpoint", lambda: self._finish(waits=True))
