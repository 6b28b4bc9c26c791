"""Checkpoints through Orbax: each process writes its own shards, to a folder or a cloud URL."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from embrax.core.errors import warn
from embrax.core.processes import exchange, on_first_process
from embrax.records.atomic import PathLike
from embrax.records.formats.orbax import (
    STEP_PREFIX,
    DamagedStepError,
    OrbaxStep,
    located,
    orbax,
    save_arguments,
)
from embrax.train.checkpoint.contents import Contents, Extras, Tensor
from embrax.train.checkpoint.folder import CheckpointFolder
from embrax.train.checkpoint.restore import Read, Stored, restore


def _for_orbax(tensor: Tensor) -> Any:
    """Orbax takes an array that spans the processes, or else one that they all have."""
    array = tensor.taken()
    is_local = jax.process_count() > 1 and getattr(array, "is_fully_addressable", True)
    if is_local or not isinstance(array, jax.Array) or tensor.dtype == np.int64:
        return np.array(tensor)
    return array if array.dtype == tensor.dtype else array.astype(tensor.dtype)


@contextlib.contextmanager
def open_step(path: PathLike) -> Iterator[Stored]:
    step = OrbaxStep(path)

    def reader(places: Mapping[str, Any]) -> Read:
        return step.fetch({name: places.get(name) for name in step.shapes}).__getitem__

    yield Stored.of(step, step.metadata, reader)


@dataclasses.dataclass
class _Best:
    """A policy of Orbax's that spares one step."""

    step: int | None = None

    def should_preserve(self, checkpoints: Any, *, context: Any) -> list[bool]:
        return [x.step == self.step for x in checkpoints]


class OrbaxFolder(CheckpointFolder):
    format = "orbax"

    def __init__(self, path: PathLike, keep_last: int) -> None:
        self._ocp, self._keep_last, self._best = orbax(), keep_last, _Best()
        self.path = located(path)
        self._manager: Any = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        policies = self._ocp.checkpoint_managers
        kept = policies.AnyPreservationPolicy([policies.LatestN(self._keep_last), self._best])
        options = self._ocp.CheckpointManagerOptions(
            step_prefix=STEP_PREFIX, preservation_policy=kept, cleanup_tmp_directories=True
        )
        self._manager = self._ocp.CheckpointManager(self.path, options=options)
        with contextlib.closing(self._manager):
            yield

    def file(self, step: int) -> Any:
        return self.path / f"{STEP_PREFIX}_{step}"

    def steps(self) -> list[int]:
        return sorted((x for x in self._manager.all_steps() if self.file(x).exists()), reverse=True)

    def newest(self, states: Any, loader: Any) -> tuple[Any, Extras] | None:
        steps = self.steps()
        exchange("resuming", steps_in_checkpoint_dir_which_must_be_shared=steps)
        for index, step in enumerate(steps):
            try:
                with open_step(self.file(step)) as stored:
                    found = restore(stored, states, loader)
            except DamagedStepError as error:
                if step == steps[-1]:
                    raise
                warn(f"Passing over a damaged checkpoint. {error}")
            else:
                self.forget_start()
                self._set_aside(steps[:index])
                return found
        return None

    def _set_aside(self, steps: list[int]) -> None:
        """Frees the names of damaged steps, since Orbax replaces none."""

        def rename() -> None:
            for step in steps:
                self.file(step).rename(self.path / f"damaged-{step}-{time.time_ns()}")

        if steps:
            on_first_process("checkpoint_dir", rename)
            self._manager.reload()

    def save(self, step: int, contents: Contents, best: int | None) -> None:
        self.wait()
        if step in self._manager.all_steps():  # A resume from there validates the step again.
            return
        self._best.step = best
        arrays = {name: _for_orbax(x) for name, x in contents.tensors.items()}
        self._manager.save(step, args=save_arguments(arrays, contents.metadata), force=True)

    def check(self) -> None:
        self._manager.check_for_errors()

    def wait(self) -> None:
        self._manager.wait_until_finished()
        self.check()
