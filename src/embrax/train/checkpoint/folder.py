"""The folder in which `fit` keeps its checkpoints."""

import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

from embrax.core.errors import ConfigError, NewerFormatError, RecordError
from embrax.core.processes import exchange, on_first_process
from embrax.records.atomic import PathLike, as_path
from embrax.records.container import open_tensors
from embrax.train.checkpoint.file import Extras, read_run, write_run
from embrax.train.state.packed import Packed

_NAME = re.compile(r"step-(\d+)\.safetensors")


class UnwritableError(ConfigError, OSError):
    """A folder that training would write to cannot be written."""


def require_writable(folder: Path, name: str) -> None:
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

    def file(self, step: int) -> Path:
        return self.path / f"step-{step:09d}.safetensors"

    def _found(self) -> list[tuple[int, Path]]:
        """The checkpoints, newest first."""
        matches = ((_NAME.fullmatch(x.name), x) for x in self.path.glob("step-*"))
        return sorted(((int(match[1]), x) for match, x in matches if match), reverse=True)

    def save(self, step: int, state: Packed, loader: Any, extras: Extras, best: int | None) -> None:
        write_run(self.file(step), state, loader, extras)

        def prune() -> None:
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
                warnings.warn(f"Passing over a damaged checkpoint. {error}", stacklevel=4)
        if found:
            raise RecordError(
                f"Every checkpoint in {self.path} is damaged. Restore one from a backup, or use "
                "an empty folder to start afresh."
            )
        return None
