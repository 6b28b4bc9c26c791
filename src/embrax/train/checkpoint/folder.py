"""The folder in which `fit` keeps its checkpoints, whatever their format."""

import abc
import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from embrax.core.errors import ConfigError
from embrax.core.processes import on_first_process
from embrax.records.atomic import as_path, locked, replacing
from embrax.records.formats.orbax import STEP_NAME
from embrax.train.checkpoint.contents import Contents, Extras

_STARTED = ".started.json"
NAMES = {"safetensors": re.compile(r"step-(\d+)\.safetensors"), "orbax": STEP_NAME}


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


class CheckpointFolder(abc.ABC):
    """Writes one checkpoint at a time, in the background. All processes make the same calls."""

    format: str
    path: Any
    """A `Path`, or the like of it for a URL."""

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Keeps other runs out of a local folder, until the block or the process ends."""

        def claim() -> None:
            require_writable(self.path, "checkpoint_dir")
            if stack.enter_context(locked(self.path)) is False:
                raise ConfigError(
                    f"Another live run is using the checkpoint_dir {self.path}. Give each run a "
                    "folder of its own, or stop the other one."
                )
            for name, pattern in NAMES.items():
                if name != self.format and any(
                    pattern.fullmatch(x.name) for x in self.path.iterdir()
                ):
                    raise ConfigError(
                        f"{self.path} holds a run's {name} checkpoints. To resume it pass "
                        f"checkpoint_format={name!r}, and to start afresh use another folder."
                    )

        with contextlib.ExitStack() as stack:
            if isinstance(self.path, Path):
                on_first_process("checkpoint_dir", claim)
            stack.enter_context(self.opened())
            yield

    def first_start(self) -> Any:
        """What `note_start` was given by a run that ended before its first checkpoint."""
        file = self.path / _STARTED
        return json.loads(file.read_bytes()) if file.exists() else {}

    def note_start(self, values: Any) -> None:
        def write() -> None:
            with replacing(self.path / _STARTED) as file:
                file.write(json.dumps(values).encode())

        if isinstance(self.path, Path):
            on_first_process("checkpoint_dir", write)

    def forget_start(self) -> None:
        if isinstance(self.path, Path):
            (self.path / _STARTED).unlink(missing_ok=True)

    @abc.abstractmethod
    def opened(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds the calls below."""

    @abc.abstractmethod
    def file(self, step: int) -> Any:
        """Where that step's checkpoint goes."""

    @abc.abstractmethod
    def steps(self) -> list[int]:
        """The steps of the finished checkpoints, newest first."""

    @abc.abstractmethod
    def newest(self, states: Any, loader: Any) -> tuple[Any, Extras] | None:
        """The newest checkpoint that is whole, or `None` if the folder has no checkpoint."""

    def expect(self, states: Any) -> None:  # noqa: B027
        """Gets ready to save states like these."""

    @abc.abstractmethod
    def save(self, step: int, contents: Contents, best: int | None) -> None:
        """Starts to write, and returns once the arrays may change. Spares the step `best`."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raises if a write has failed, without waiting for one."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Returns once the last checkpoint is durable, or raises why it is not."""
