"""A place in any re-iterable of batches, over epochs."""

from collections.abc import Iterator
from typing import Any

import jax

from embrax.core.errors import ConfigError, warn
from embrax.data.loader import (
    DataLoader,
    fingerprint_of,
    is_resumed,
    own_copy,
    place_after,
    shares_of,
    stream_of,
)

END = object()


def _set_epoch(source: Any, epoch: int) -> None:
    """PyTorch's loader has no `set_epoch`, and leaves it to its sampler or dataset."""
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
        return
    batch_sampler = getattr(source, "batch_sampler", None)
    parts = [getattr(source, name, None) for name in ("sampler", "dataset")]
    for part in (*parts, batch_sampler, getattr(batch_sampler, "sampler", None)):
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


class Feed:
    """`epoch` counts this run's finished passes, and `batch` those taken of the current one."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.loader = source if isinstance(source, DataLoader) else None
        self._stream = None if self.loader is None else stream_of(self.loader)
        self.is_one_shot = (
            self._stream.is_one_shot if self._stream else isinstance(source, Iterator)
        )
        try:
            self.length: int | None = len(source)
        except (TypeError, NotImplementedError):
            self.length = None
        self.epoch = self.batch = 0
        self.first_batch: str | None = None
        """A hash of this pass's first batch, if the source is foreign."""
        self._pass: Any = None
        self._ended_stream = False

    def align(self, step: int) -> None:
        """Goes to where a run is after `step` steps, when no checkpoint says so."""
        if self.length:
            self.epoch, self.batch = divmod(step, self.length)
        if self.loader is None or not (self.length or self._stream):
            return
        place = self.loader.state_dict()
        if step and is_resumed(self.loader):
            self.epoch, self.batch = place["epoch"] if self._stream else self.epoch, place["batch"]
        elif self._stream:
            self.epoch, self.batch = place_after(self.loader, step)
        epoch = max(place["epoch"], self.epoch)
        self.loader.load_state_dict(place | {"epoch": epoch, "batch": self.batch})

    def shares(self) -> tuple[int, ...] | None:
        """Each process's rows in the batch last taken, where the loader knows them."""
        return None if self.loader is None else shares_of(self.loader, self.batch - 1)

    def take(self) -> Any:
        """The next batch, or `END` once the pass is over."""
        if self._pass is None:
            if self.loader is None:
                _set_epoch(self.source, self.epoch)
            elif self.is_one_shot and self._ended_stream:
                return END  # The loop then saves the run, which the loader's own error would lose.
            self._pass = iter(self.source)
            if self.loader is None:
                self._skip()
        epoch = self.source.epoch if self._stream else 0
        batch = next(self._pass, END)
        self._ended_stream = self._stream is not None and self.source.epoch > epoch
        if self.loader is None and not self.batch:
            self.first_batch = fingerprint_of(batch)
        self.batch += batch is not END
        return own_copy(batch, self.source)

    def _skip(self) -> None:
        """Reads past the batches that a resumed run has had."""
        for index in range(self.batch):
            if (batch := next(self._pass, END)) is END:
                raise ConfigError(
                    f"The run stopped {self.batch} batches into an epoch, but the loader now has "
                    "fewer. Resume with the same data."
                )
            is_known = not index and self.first_batch and not jax.process_index()
            if is_known and self.first_batch != fingerprint_of(batch):
                warn(
                    "The resumed epoch starts with another batch than it did, so it may repeat "
                    "some samples and miss others. To resume exactly, use ex.DataLoader, or a "
                    "loader whose batches depend on set_epoch alone."
                )

    @property
    def is_at_end(self) -> bool:
        """Whether the pass is known to be over. Only our own loader is trusted to say so."""
        if self._stream:
            return self._ended_stream and self.batch > 0
        return self.loader is not None and self.batch == self.length

    def next_epoch(self) -> None:
        self.close()
        self.epoch, self.batch = self.epoch + 1, 0

    def close(self) -> None:
        if not isinstance(self.source, Iterator) and hasattr(self._pass, "close"):
            self._pass.close()
        self._pass = None
