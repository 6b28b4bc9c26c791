"""Checkpoints through Orbax: each process writes its own shards, to a folder or a cloud URL.

Writing or deleting a folder takes many operations. So each is announced in a small file first, by
which the next run knows an unfinished checkpoint from a folder of the user's.
"""

import contextlib
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from embrax.core.processes import exchange, on_first_process
from embrax.records.atomic import PathLike
from embrax.records.formats.orbax import is_finished_step, located, orbax, save_arguments
from embrax.train.checkpoint.folder import CheckpointFolder
from embrax.train.checkpoint.tensors import Contents
from embrax.train.packing import Tensor

_WRITING, _DELETING = (
    b"embrax is writing this checkpoint\n",
    b"embrax is deleting this checkpoint\n",
)
_SECONDS_FOR_FAILED_SAVE = 60


def _for_orbax(tensor: Tensor) -> Any:
    """Orbax takes an array that spans the processes, or else one that they all have."""
    array = tensor.taken()
    is_local = jax.process_count() > 1 and getattr(array, "is_fully_addressable", True)
    if is_local or not isinstance(array, jax.Array) or tensor.dtype == np.int64:
        return np.array(tensor)
    return array if array.dtype == tensor.dtype else array.astype(tensor.dtype)


def _notice_of(path: Any) -> Any:
    return path.with_name(f".{path.name}.unfinished")


def _temporary(path: Any) -> Any:
    return path.with_name(path.name + orbax().utils.TMP_DIR_SUFFIX)


def _settle(path: Any) -> None:
    """Removes what is left of an announced write that failed, or of an announced deletion."""
    if (notice := _notice_of(path).read_bytes()) in (_WRITING, _DELETING):
        is_kept = notice == _WRITING and is_finished_step(path)
        for folder in (x for x in [_temporary(path), *[path] * (not is_kept)] if x.exists()):
            shutil.rmtree(folder) if isinstance(folder, Path) else folder.rmtree()
        _notice_of(path).unlink()


def _wait_for_orbax(earlier: Collection[threading.Thread]) -> None:
    """Orbax reports the first part of a save that fails, while its threads write the others.

    They would write into the next run's checkpoint of the same name.
    """
    deadline = time.monotonic() + _SECONDS_FOR_FAILED_SAVE
    for thread in threading.enumerate():
        if thread not in earlier and type(thread).__module__.startswith("orbax."):
            threading.Thread.join(thread, max(deadline - time.monotonic(), 0))


class OrbaxFolder(CheckpointFolder):
    format, name_pattern = "orbax", "orbax_{}{}"

    def __init__(self, path: PathLike, keep_last: int) -> None:
        super().__init__(located(path), keep_last)
        self._writer: Any = None
        self._pending: tuple[int, Any, Collection[int]] | None = None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        def tidy() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            for notice in list(self.path.glob(".orbax_*.unfinished")):
                with contextlib.suppress(OSError):  # It is in no save's way, and stays announced.
                    _settle(notice.with_name(notice.stem[1:]))

        ocp = orbax()
        on_first_process("checkpoint_dir", tidy)
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        earlier = threading.enumerate()
        try:
            with contextlib.closing(self._writer):
                yield
        finally:
            _wait_for_orbax(earlier)

    def _set_aside(self, damaged: list[tuple[int, Any]]) -> None:
        def rename() -> None:
            for step, path in damaged:
                path.rename(self.path / f"damaged-{step}-{time.time_ns()}")

        on_first_process("checkpoint_dir", rename)

    def save(self, step: int, contents: Contents, spared: Collection[int], is_final: bool) -> None:
        self.check(waits=True)
        names = self._names_for(step)
        if not is_final:  # Orbax cannot replace a folder at once, so the usual name is kept free.
            next(names)
        path = next(x for x in names if not x.exists() and not _temporary(x).exists())
        path = path.with_name(exchange("naming a checkpoint", path.name)[0])
        on_first_process("writing a checkpoint", lambda: _notice_of(path).write_bytes(_WRITING))
        arrays = {name: _for_orbax(x) for name, x in contents.tensors.items()}
        self._writer.save(path, args=save_arguments(arrays, contents.metadata))
        self._pending = step, path, spared

    def check(self, waits: bool) -> None:
        self._writer.check_for_errors()
        if self._pending is None:
            return
        step, path, spared = self._pending
        if (
            waits
            or exchange("writing a checkpoint", not jax.process_index() and is_finished_step(path))[
                0
            ]
        ):
            self._pending = None
            self._writer.wait_until_finished()
            outdated = self._note_written(step, path, spared)

            def prune() -> None:
                _settle(path)
                for old in filter(self._is_this_runs, outdated):
                    _notice_of(old).write_bytes(_DELETING)
                    _settle(old)

            on_first_process("pruning checkpoints", prune)
