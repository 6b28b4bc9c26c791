"""The folder in which `fit` keeps its checkpoints."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from embrax.core.errors import ConfigError, NewerFormatError, RecordError, warn
from embrax.core.processes import exchange, on_first_process
from embrax.records.atomic import PathLike, as_path, owning, replacing
from embrax.records.container import open_tensors
from embrax.train.checkpoint.file import Extras, read_run, write_run
from embrax.train.state.packed import Packed

_STARTED = ".started.json"
_NAME = re.compile(r"step-(\d+)\.safetensors")


class UnwritableError(ConfigError, OSError):
    """A folder that training would write to cannot be written."""


def require_writable(folder: Path, name: str) -> None:
    as_path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b"0")
    except OSError as error:
        raise UnwritableError(
            f"{name} {folder} cannot be written: {error.strerror}. Choose a writable folder."
        ) from None


def _is_damaged(path: Path) -> bool:
    try:
        with open_tensors(path) as file:
            for name in file.shapes:
                for _ in file.blocks(name):
                    pass
    except RecordError as error:
        return not isinstance(error, NewerFormatError)
    return False


class CheckpointFolder:
    def __init__(self, path: PathLike, keep_last: int) -> None:
        self.path, self._keep_last = as_path(path), keep_last
        on_first_process("checkpoint_dir", lambda: require_writable(self.path, "checkpoint_dir"))

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Keeps other runs out until the block or the process ends."""

        def claim() -> None:
            if not stack.enter_context(owning(self.path)):
                raise ConfigError(
                    f"Another live run is using the checkpoint_dir {self.path}. Give each run a "
                    "folder of its own, or stop the other one."
                )

        with contextlib.ExitStack() as stack:
            on_first_process("checkpoint_dir", claim)
            yield

    def first_start(self) -> Any:
        """What `note_start` was given by a run that ended before its first checkpoint."""
        file = self.path / _STARTED
        return json.loads(file.read_bytes()) if file.exists() else {}

    def note_start(self, values: Any) -> None:
        def write() -> None:
            with replacing(self.path / _STARTED) as file:
                file.write(json.dumps(values).encode())

        on_first_process("checkpoint_dir", write)

    def file(self, step: int) -> Path:
        return self.path / f"step-{step:09d}.safetensors"

    def _found(self) -> list[tuple[int, Path]]:
        """The checkpoints, newest first."""
        matches = ((_NAME.fullmatch(x.name), x) for x in self.path.glob("step-*"))
        return sorted(((int(match[1]), x) for match, x in matches if match), reverse=True)

    def save(self, step: int, state: Packed, loader: Any, extras: Extras, best: int | None) -> None:
        write_run(self.file(step), state, loader, extras)

        def prune() -> None:
            (self.path / _STARTED).unlink(missing_ok=True)
            # Files from later steps are damaged ones that a resume passed over.
            earlier = [(at, path) for at, path in self._found() if at <= step]
            for at, path in earlier[self._keep_last :]:
                if at != best:
                    path.unlink(missing_ok=True)

        on_first_process("the pruning of checkpoints", prune)

    def newest(self, like: Packed, loader: Any) -> tuple[Packed, Extras] | None:
        """The newest checkpoint that is whole, or `None` if the folder has no checkpoint."""
        found = self._found()
        exchange("resuming", steps_in_checkpoint_dir_which_must_be_shared=[at for at, _ in found])
        for _, path in found:
            try:
                return read_run(path, like, loader)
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
