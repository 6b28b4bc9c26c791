"""The batches of one epoch, and this process's share of each."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from embrax.core.errors import ConfigError
from embrax.data.collate import Collate, assemble
from embrax.data.order import Indices, Shuffled
from embrax.data.padding import MEASURED, Padding
from embrax.data.sampler import DistributedSampler, of_all_ranks
from embrax.data.sources import Arrays, Dataset
from embrax.data.stream import Stream, groups, head
from embrax.data.widths import Seen

Order: TypeAlias = Callable[[int, int], Indices]
"""A function from a span of positions in the epoch to the samples there."""
Batches: TypeAlias = Iterator[tuple[Any, bool]]
"""Each batch, and whether it is the epoch's last."""


def split(rows: int, count: int) -> tuple[int, ...]:
    each, extra = divmod(rows, count)
    return (each + 1,) * extra + (each,) * (count - extra)


def _share(rows: int, rank: int, count: int) -> slice:
    each, extra = divmod(rows, count)
    first = rank * each + min(rank, extra)
    return slice(first, first + each + (rank < extra))


def _no_rows(batch: Any) -> Any:
    """Only a real sample can show the structure of a batch with no rows."""
    return jax.tree.map(lambda leaf: leaf[:0] if np.ndim(leaf) else leaf, batch)


@dataclasses.dataclass
class Batcher:
    """It holds no position, so a batch depends on its epoch and its number alone."""

    source: Arrays | Dataset | Stream
    batch_size: int
    shuffle: bool
    drop_last: bool
    sampler: Any
    collate_fn: Collate | None
    pad: dict[str, Any] | None

    def __post_init__(self) -> None:
        self._kept: Padding | None = None
        # A subclass may deal the indices otherwise.
        self._dealer = self.sampler if type(self.sampler) is DistributedSampler else None
        source = self.source
        if self.pad and isinstance(source, Dataset) and source.in_memory and source.size:
            self._padding_of(source)  # Its errors are better raised before training starts.

    @property
    def is_regular(self) -> bool:
        """Whether no user code decides a batch's count of rows or its shapes."""
        return isinstance(self.source, Arrays) and self.sampler is None and self.collate_fn is None

    def indexed(self, order: Order, epoch: int, size: int, numbers: range) -> Batches:
        """The batches of an epoch of `size` samples that have these `numbers`."""
        source, rank, count = self.source, 0, 1
        assert not isinstance(source, Stream)
        if self.sampler is None:
            rank, count = jax.process_index(), jax.process_count()
        padding = None
        if self.pad and numbers and isinstance(source, Dataset):
            padding = self._padding_of(source)
        if padding and self._dealer is not None:
            rank, count = self._dealer.rank, self._dealer.num_replicas
            order = of_all_ranks(self._dealer, epoch)
        for number in numbers:
            first = number * self.batch_size
            rows = min(self.batch_size, size - first)
            if padding and isinstance(source, Dataset):
                # A short batch that changes with the epoch would meet every width in turn.
                is_widest = rows < self.batch_size and (self.shuffle or self.sampler is not None)
                own = _share(rows, rank, count)
                if self._dealer is not None:
                    first, rows, own = first * count, rows * count, slice(rank, None, count)
                indices = order(first, first + rows).tolist()
                is_widest |= self._is_blind
                batch = self._batch(source.samples(indices), indices, own, padding, is_widest)
            elif (own := _share(rows, rank, count)).start < own.stop or self.is_regular:
                batch = source.read(order(first + own.start, first + own.stop))
            else:
                batch = _no_rows(source.read(order(first + rows - 1, first + rows)))
            yield batch, number == numbers[-1]

    def streamed(self, start: int) -> Batches:
        """A stream's batches from number `start` on. Those before it are read, but not made."""
        source, padding = self.source, self._kept
        assert isinstance(source, Stream)
        rank, count = jax.process_index(), jax.process_count()
        samples = source.samples()
        if self.pad and padding is None:
            taken, is_all = head(samples, MEASURED)
            if taken:
                padding = self._measure(enumerate(taken), None if is_all else Seen.HEAD)
            samples = itertools.chain(iter(taken), samples)
            del taken
        number = -1
        for number, (group, is_last) in enumerate(groups(samples, self.batch_size, self.drop_last)):
            if number >= start:
                rows, first = len(group), number * self.batch_size
                own, indices = _share(rows, rank, count), range(first, first + rows)
                yield self._batch(group, indices, own, padding, rows < self.batch_size), is_last
        if start and number < start:
            raise ConfigError(
                f"The loader resumes after batch {start} of an epoch, but the stream ends after "
                f"{number + 1}. Resume with the same data, or start a new epoch with set_epoch."
            )

    def _batch(
        self,
        samples: list[Any],
        indices: Sequence[int],
        own: slice,
        padding: Padding | None,
        is_widest: bool,
    ) -> Any:
        if not indices[own]:
            return _no_rows(self._batch(samples, indices, slice(1), padding, is_widest))
        if padding is None:
            return assemble(samples[own], indices[own], self.collate_fn)
        return padding.batch(samples, indices, own, is_widest)

    @property
    def _is_blind(self) -> bool:
        """Whether other processes have rows in a batch that this one cannot know."""
        return self.sampler is not None and self._dealer is None and jax.process_count() > 1

    def _padding_of(self, source: Dataset) -> Padding:
        size = source.size
        is_all = source.in_memory or size <= MEASURED
        if not is_all and self._is_blind:
            raise ConfigError(
                f"With a {type(self.sampler).__name__} as sampler, a process cannot know how long "
                "the others' rows are, so pad cannot give them one shape. Use shuffle=True or "
                "ex.DistributedSampler, or pass the samples as a list."
            )
        if self._kept is not None:
            return self._kept
        if source.in_memory:
            return self._measure(enumerate(source.held()), None, 1 + size // MEASURED)
        # The two ends hold the longest row of sorted data.
        picked = range(size) if is_all else Shuffled(size, 0, 0)(0, MEASURED - 2).tolist()
        samples = ((i, source.samples([i])[0]) for i in sorted({0, *picked, size - 1}))
        return self._measure(samples, None if is_all else Seen.SPREAD)

    def _measure(
        self, samples: Iterator[tuple[int, Any]], part: Seen | None, stride: int = 1
    ) -> Padding:
        batch_size, shuffle, sampler = self.batch_size, self.shuffle, self.sampler
        if self._dealer is not None:
            batch_size, shuffle = batch_size * sampler.num_replicas, sampler.shuffle
        elif sampler is not None:
            batch_size = 1  # It may well group rows by length.
        # Widths kept from another epoch would depend on where the run was resumed.
        changes = not isinstance(self.source, Arrays) and self.source.has_epochs
        seen = part or (Seen.THIS_EPOCH if changes else Seen.ALL)
        padding = Padding(self.pad or {}, self.collate_fn, samples, stride)
        padding.choose_shapes(seen, batch_size, shuffle)
        self._kept = None if changes else padding
        return padding
