"""Repeating the order that a sampler or a stream gave an epoch, in order to resume inside it."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import jax

from embrax.core.errors import ConfigError
from embrax.core.processes import exchange
from embrax.data.generators import rewind, states_of, used_since
from embrax.data.marks import ROWS, are_same_samples, checksums_of_sample, marks_of_samples
from embrax.data.order import Indices
from embrax.data.sampler import DistributedSampler, draw


class Draws:
    """A record of how the current epoch's order came about, which the loader's state includes.

    With several processes there is none: one state serves all, and each has its own generators.
    """

    def __init__(self) -> None:
        self._record: dict[str, Any] = {}
        self._indices: tuple[int, Indices] | None = None
        self.is_strict = True
        """Whether an order that cannot be repeated is an error."""

    def record(self, epoch: int) -> dict[str, Any]:
        return self._record if self._record.get("epoch") == epoch else {}

    def keep(self, record: dict[str, Any]) -> None:
        if record and record != self._record and jax.process_count() == 1:
            self._indices, self._record = None, record

    def refuse(self, source: Any, epoch: int) -> None:
        if self.is_strict:
            raise ConfigError(
                f"{type(source).__name__} cannot repeat the order that epoch {epoch} began with, "
                "so the rest of it would repeat some samples and miss others. Make its order "
                "depend on set_epoch alone. To go on all the same, call loader.set_epoch with the "
                'next epoch, or pass resume="anyway" to ex.fit.'
            )

    def indices(self, sampler: Any, epoch: int, start: int, size: int) -> Indices:
        """A sampler's indices for a pass from batch `start`."""
        if type(sampler) is DistributedSampler:
            return draw(sampler, epoch, size)
        if start and self._indices and self._indices[0] == epoch:
            return self._indices[1]
        saved = self.record(epoch) if start else {}
        rewind(sampler, saved.get("generators", {}))
        states = states_of(sampler)
        indices = draw(sampler, epoch, size)
        used, checksum = used_since(sampler, states), zlib.crc32(indices.data)
        if start:
            expected = saved["checksum"] if saved else zlib.crc32(draw(sampler, epoch, size).data)
            if checksum != expected:
                self.refuse(sampler, epoch)
        self.keep({"epoch": epoch, "checksum": checksum, "generators": used})
        self._indices = epoch, indices
        return indices


class Opening:
    """The first samples of one pass over a stream. They show whether two readings agree."""

    def __init__(self, stream: Any, batch_size: int, saved: dict[str, Any]) -> None:
        self._stream, self._saved = stream, saved
        self._count = min(ROWS, 2 * batch_size)  # The loader has read this many by its first batch.
        self._checksums: list[list[int]] = []
        rewind(stream, saved.get("generators", {}))
        self._states = states_of(stream)

    def watch(self, samples: Iterator[Any]) -> Iterator[Any]:
        for index, sample in enumerate(samples):
            if index < self._count:
                with contextlib.suppress(TypeError, ValueError):  # Only a collate_fn can read it.
                    self._checksums.append(checksums_of_sample(sample))
            yield sample

    def report_to(self, draws: Draws, epoch: int) -> None:
        marks = marks_of_samples(self._checksums)
        if self._saved and not are_same_samples(marks, self._saved["marks"]):
            draws.refuse(self._stream, epoch)
        used = used_since(self._stream, self._states)
        draws.keep({"epoch": epoch, "marks": marks, "generators": used})

    def require_same_in_all_processes(self) -> None:
        if not jax.distributed.is_initialized():
            return
        first, *others = exchange("reading a stream", marks_of_samples(self._checksums))
        for rank, marks in enumerate(others, 1):
            if not are_same_samples(first, marks):
                raise ConfigError(
                    f"The stream gives process {rank} other samples than process 0, as if it "
                    "sharded itself. The loader keeps only each process's share of a batch, so "
                    "samples would be lost. Give every process the same stream with the same "
                    "seeds, or batch a sharded stream yourself and pass that to ex.fit."
                )
