"""Checkpoints through Orbax: each process writes its own shards, to a folder or a cloud URL."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.checks import import_extra
from embrax.core.errors import RecordError
from embrax.core.processes import exchange
from embrax.records.atomic import PathLike, as_path, is_url
from embrax.train.checkpoint.contents import Contents, Extras, Tensor
from embrax.train.checkpoint.folder import NAMES, CheckpointFolder
from embrax.train.checkpoint.restore import Read, Stored, restore

_ARRAYS, _HEADER = "arrays", "run"


def _orbax() -> Any:
    return import_extra("orbax.checkpoint", "orbax")


def _located(path: PathLike) -> Any:
    if isinstance(path, str | os.PathLike) and "://" in str(path):
        return import_extra("etils.epath", "orbax").Path(str(path))
    return as_path(path).resolve()


def is_orbax_step(path: PathLike) -> bool:
    if is_url(path):
        return bool(NAMES["orbax"].fullmatch(str(path).rstrip("/").rpartition("/")[2]))
    return (as_path(path) / _HEADER).is_dir()


def _for_orbax(tensor: Tensor) -> Any:
    """Orbax takes an array that spans the processes, or else one that they all have."""
    array = tensor.taken()
    is_local = jax.process_count() > 1 and getattr(array, "is_fully_addressable", True)
    if is_local or not isinstance(array, jax.Array) or array.dtype != tensor.dtype == np.int64:
        return np.array(tensor)
    return array if array.dtype == tensor.dtype else array.astype(tensor.dtype)


@contextlib.contextmanager
def open_step(path: PathLike) -> Iterator[Stored]:
    ocp, folder = _orbax(), _located(path)
    with contextlib.closing(ocp.Checkpointer(ocp.CompositeCheckpointHandler())) as checkpointer:

        def item(name: str, arguments: Any) -> Any:
            return checkpointer.restore(folder, ocp.args.Composite(**{name: arguments}))[name]

        try:
            header = item(_HEADER, ocp.args.JsonRestore())
        except (OSError, ValueError, KeyError) as error:
            raise RecordError(
                f"{folder} is damaged, or is no checkpoint of ex.fit: {error}. Move it away to "
                "resume from an earlier one."
            ) from error
        kinds = header["tensors"].items()
        tensors = {k: jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for k, (shape, dtype) in kinds}

        def reader(places: Mapping[str, Any]) -> Read:
            def wish(name: str) -> Any:
                if places.get(name) is None or tensors[name].dtype == np.int64:
                    return ocp.RestoreArgs(restore_type=np.ndarray)
                return ocp.ArrayRestoreArgs(sharding=places[name])

            wishes = {name: wish(name) for name, x in tensors.items() if x.size}
            found = item(_ARRAYS, ocp.args.PyTreeRestore(restore_args=wishes))
            empty = {k: np.zeros(x.shape, x.dtype) for k, x in tensors.items() if not x.size}
            return (empty | found).__getitem__  # type: ignore[no-any-return]

        yield Stored(str(folder), tensors, header["metadata"], reader)


@dataclasses.dataclass
class _Best:
    """A policy of Orbax's that spares one step."""

    step: int | None = None

    def should_preserve(self, checkpoints: Any, *, context: Any) -> list[bool]:
        return [x.step == self.step for x in checkpoints]


class OrbaxFolder(CheckpointFolder):
    format = "orbax"

    def __init__(self, path: PathLike, keep_last: int) -> None:
        self._ocp, self._keep_last, self._best = _orbax(), keep_last, _Best()
        self.path = _located(path)
        self._manager: Any = None
        self._last: int | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        policies = self._ocp.checkpoint_managers
        kept = policies.AnyPreservationPolicy([policies.LatestN(self._keep_last), self._best])
        options = self._ocp.CheckpointManagerOptions(
            step_prefix="step", preservation_policy=kept, cleanup_tmp_directories=True
        )
        self._manager = self._ocp.CheckpointManager(self.path, options=options)
        with contextlib.closing(self._manager):
            yield

    def file(self, step: int) -> Any:
        return self.path / f"step_{step}"

    def steps(self) -> list[int]:
        return sorted(self._ocp.utils.checkpoint_steps(self.path), reverse=True)

    def newest(self, states: Any, loader: Any) -> tuple[Any, Extras] | None:
        self._last = self._manager.latest_step()
        exchange("resuming", step_in_checkpoint_dir_which_must_be_shared=self._last)
        if self._last is None:
            return None
        self.forget_start()
        with open_step(self.file(self._last)) as stored:
            return restore(stored, states, loader)

    def save(self, step: int, contents: Contents, best: int | None) -> None:
        if step == self._last:  # Orbax replaces no step. A resume validates that one again.
            return
        self.wait()
        self._last, self._best.step, arguments = step, best, self._ocp.args
        kinds = {name: [x.shape, x.dtype.name] for name, x in contents.tensors.items()}
        # Orbax holds no empty array.
        arrays = {name: _for_orbax(x) for name, x in contents.tensors.items() if all(x.shape)}
        header = arguments.JsonSave({"tensors": kinds, "metadata": contents.metadata})
        items = arguments.Composite(**{_ARRAYS: arguments.PyTreeSave(arrays), _HEADER: header})
        self._manager.save(step, args=items, force=True)

    def check(self) -> None:
        self._manager.check_for_errors()

    def wait(self) -> None:
        self._manager.wait_until_finished()
        self.check()
