"""The folder in which `fit` keeps its checkpoints, whatever their format.

A name only says where to look. A checkpoint is this run's if its header has the run's id and the
step that its name has, and nothing else in the folder is ever replaced or deleted.
"""

import abc
import contextlib
import itertools
import re
import secrets
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from embrax.core.errors import ConfigError, DamagedError, RecordError, warn
from embrax.core.processes import exchange, on_first_process
from embrax.records.atomic import locked, require_writable
from embrax.records.formats.opening import open_run
from embrax.records.formats.orbax import is_finished_step
from embrax.records.source import Source
from embrax.train.checkpoint.tensors import Contents
from embrax.train.checkpoint.upgrade import header_of

T = TypeVar("T")

_NAME = re.compile(r"step-(\d{9,})(?:-\d+)?\.safetensors|orbax_(\d+)(?:-\d+)?")


def _step_in(path: Any) -> int | None:
    """The step in the name of what may be a checkpoint."""
    match = _NAME.fullmatch(path.name)
    if match and (path.is_file() if match[1] else is_finished_step(path)):
        return int(match[1] or match[2])
    return None


def _notes_in(path: Any) -> dict[str, Any] | None:
    """What `fit` noted in a checkpoint, or `None` if something else wrote it there."""
    with open_run(path) as source:
        notes = (header_of(source) or {}).get("extra")
    return notes if notes and notes["step"] == _step_in(path) else None


class CheckpointFolder(abc.ABC):
    """Writes one checkpoint at a time, in the background. All processes make the same calls."""

    format: str
    name_pattern: str

    def __init__(self, path: Any, keep_last: int) -> None:
        """`path` is a `Path`, or the like of it for a URL."""
        self.path, self._keep_last = path, keep_last
        self.run_id, self.serial = secrets.token_hex(8), 0
        self._written: list[tuple[int, Any]] = []
        """The step and the path of this run's checkpoints, oldest first."""

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Keeps other runs out of a local folder, until the block or the process ends."""

        def claim() -> None:
            require_writable(self.path, "checkpoint_dir")
            if stack.enter_context(locked(self.path)) is False:
                raise ConfigError(
                    f"Another live run is using the checkpoint_dir {self.path}. Give each run a "
                    "folder of its own, or stop the other one."
                )

        with contextlib.ExitStack() as stack:
            if isinstance(self.path, Path):
                on_first_process("checkpoint_dir", claim)
            stack.enter_context(self._writing())
            yield

    def _candidates(self) -> list[tuple[int, Any, Any]]:
        """Newest first, the step and path of each checkpoint, and its notes or else its damage."""
        found: list[tuple[int, Any, Any]] = []
        for path in sorted(self.path.iterdir()) if self.path.exists() else ():
            if (step := _step_in(path)) is None:
                continue
            try:
                notes = _notes_in(path)
            except DamagedError as error:
                found += [(step, path, error)] * path.name.startswith(self.name_pattern[:5])
                continue
            if notes and (kind := "orbax" if path.is_dir() else "safetensors") != self.format:
                raise ConfigError(
                    f"{self.path} holds a run's {kind} checkpoints. To resume it pass "
                    f"checkpoint_format={kind!r}, and to start afresh use another folder."
                )
            found += [(step, path, notes)] * bool(notes)
        found.sort(key=lambda x: (x[0], x[2]["serial"] if isinstance(x[2], dict) else -1))
        exchange("resuming", steps_in_checkpoint_dir_which_must_be_shared=[x[0] for x in found])
        return found[::-1]

    def read_newest(self, read: Callable[[Source], T]) -> T | None:
        """Reads the newest checkpoint that is whole, and makes its run this folder's."""
        found = self._candidates()
        for index, (_, path, notes) in enumerate(found):
            try:
                if isinstance(notes, DamagedError):
                    raise notes
                with open_run(path) as source:
                    result = read(source)
            except DamagedError as error:
                warn(f"Passing over a damaged checkpoint. {error}")
                continue
            self.run_id, self.serial = notes["id"], notes["serial"]
            whole = (x for x in found[index:] if isinstance(x[2], dict))
            self._written = [(at, x) for at, x, its in whole if its["id"] == self.run_id][::-1]
            self._set_aside([x[:2] for x in found[:index]])
            return result
        if found:
            raise RecordError(
                f"Every checkpoint in {self.path} is damaged. Restore one from a backup, or use "
                "an empty folder to start afresh."
            )
        return None

    def path_of(self, step: int | None) -> Any:
        """That of a finished checkpoint, or `None`."""
        return dict(self._written).get(step)  # type: ignore[arg-type]

    @property
    def last_good(self) -> Any:
        return self._written[-1][1] if self._written else None

    def _is_this_runs(self, path: Any) -> bool:
        with contextlib.suppress(RecordError, FileNotFoundError):
            return bool((_notes_in(path) or {}).get("id") == self.run_id)
        return False

    def _names_for(self, step: int) -> Iterator[Any]:
        """The usual name, and others for where that is taken."""
        suffixes = (f"-{number}" if number else "" for number in itertools.count())
        return (self.path / self.name_pattern.format(step, x) for x in suffixes)

    def _note_written(self, step: int, path: Any, spared: Collection[int]) -> list[Any]:
        """Gives the checkpoints that are to go now."""
        before = [x for x in self._written if x != (step, path)]
        newest = list(dict([*before, (step, path)]).items())
        self._written = [x for x in newest if x[0] in spared or x in newest[-self._keep_last :]]
        return [x[1] for x in before if x not in self._written]

    def _set_aside(self, damaged: list[tuple[int, Any]]) -> None:  # noqa: B027
        """Takes the checkpoints that a resume has passed over."""

    @abc.abstractmethod
    def _writing(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds the calls below."""

    @abc.abstractmethod
    def save(self, step: int, contents: Contents, spared: Collection[int], is_final: bool) -> None:
        """Starts to write, and returns once the arrays may change.

        Then it prunes all but the last and the `spared` steps. Unless `is_final`, this step is
        about to be saved again.
        """

    @abc.abstractmethod
    def check(self, waits: bool) -> None:
        """Raises if a write has failed. If it `waits`, the last checkpoint is then durable."""
