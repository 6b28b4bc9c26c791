"""The batches of one epoch, and this process's share of each."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from embrax.core.errors import ConfigError
from embrax.data.collate import Collate, assemble
from embrax.data.draws import Opening
from embrax.data.order import Indices, Shuffled
from embrax.data.padding import MEASURED, Padding
from embrax.data.reader import Reader, Request
from embrax.data.sampler import DistributedSampler, of_all_ranks
from embrax.data.sources import Arrays, Dataset
from embrax.data.stream import Stream, groups, head
from embrax.data.widths import Seen

Order: TypeAlias = Callable[[int, int], Indices]
"""A function from a span of positions in the epoch to the samples there."""
Batches: TypeAlias = Iterator[tuple[Any, bool]]
"""Each batch, and whether it is the epoch's last."""
Jobs: TypeAlias = Iterator[tuple[Request, tuple[Callable[[list[Any]], Any], bool]]]
"""For each batch: the samples to read, what makes the batch of them, and whether it is the last."""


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
    reader: Reader

    def __post_init__(self) -> None:
        self._kept: Padding | None = None
        # A subclass may deal the indices otherwise.
        self._dealer = self.sampler if type(self.sampler) is DistributedSampler else None
        source, self._is_transformed = self.source, self.reader.transform is not None
        is_fixed = source.in_memory and not self._is_transformed
        if self.pad and isinstance(source, Dataset) and is_fixed and source.size:
            self._padding_of(source)  # Its errors are better raised before training starts.

    @property
    def is_regular(self) -> bool:
        """Whether no user code decides a batch's count of rows or its shapes."""
        return isinstance(self.source, Arrays) and self.sampler is None and self.collate_fn is None

    def _ranks(self) -> tuple[int, int]:
        return (jax.process_index(), jax.process_count()) if self.sampler is None else (0, 1)

    def _spans(self, size: int, numbers: range) -> Iterator[tuple[int, int, bool]]:
        """Each batch's first position in the epoch, its rows, and whether it is the last."""
        for number in numbers:
            first = number * self.batch_size
            yield first, min(self.batch_size, size - first), number == numbers[-1]

    def sliced(self, order: Order, size: int, numbers: range) -> Batches:
        """Of an epoch of `size` rows of arrays, the batches that have these `numbers`."""
        source, ranks = self.source, self._ranks()
        assert isinstance(source, Arrays)
        for first, rows, is_last in self._spans(size, numbers):
            if (own := _share(rows, *ranks)).start < own.stop or self.is_regular:
                yield source.read(order(first + own.start, first + own.stop)), is_last
            else:
                yield _no_rows(source.read(order(first + rows - 1, first + rows))), is_last

    def indexed(self, order: Order, epoch: int, size: int, numbers: range) -> Jobs:
        """The same for a dataset."""
        source, (rank, count) = self.source, self._ranks()
        assert isinstance(source, Dataset)
        padding = self._padding_of(source) if self.pad and numbers else None
        dealer = self._dealer if padding else None
        if dealer is not None:
            rank, count, order = dealer.rank, dealer.num_replicas, of_all_ranks(dealer, epoch)
        # A short batch that changes with the epoch would meet every width in turn.
        is_reordered = self.shuffle or self.sampler is not None
        for first, rows, is_last in self._spans(size, numbers):
            is_widest = self._is_blind or (rows < self.batch_size and is_reordered)
            own = _share(rows, rank, count)
            if dealer is not None:
                first, rows, own = first * count, rows * count, slice(rank, None, count)
            whole = Request(epoch, order(first, first + rows).tolist())
            request, make = self._plan(whole, own, padding, is_widest)
            yield request, (make, is_last)

    def streamed(self, epoch: int, start: int, opening: Opening) -> Jobs:
        """A stream's batches from number `start` on. Those before it are read, but not made."""
        source, padding, ranks = self.source, self._kept, self._ranks()
        assert isinstance(source, Stream)
        samples = opening.watch(source.samples())
        if self.pad and padding is None:
            taken, is_all = head(samples, MEASURED)
            if taken:
                measured = (self._to_measure(i, [sample]) for i, sample in enumerate(taken))
                padding = self._measure(measured, None if is_all else Seen.HEAD)
            samples = itertools.chain(iter(taken), samples)
            del taken
        number = -1
        for number, (group, is_last) in enumerate(groups(samples, self.batch_size, self.drop_last)):
            if number >= start:
                rows, first = len(group), number * self.batch_size
                whole = Request(epoch, range(first, first + rows), group)
                is_widest = rows < self.batch_size
                request, make = self._plan(whole, _share(rows, *ranks), padding, is_widest)
                yield request, (make, is_last)
        if start and number < start:
            raise ConfigError(
                f"The loader resumes after batch {start} of an epoch, but the stream ends after "
                f"{number + 1}. Resume with the same data, or start a new epoch with set_epoch."
            )

    def _plan(
        self, whole: Request, own: slice, padding: Padding | None, is_widest: bool
    ) -> tuple[Request, Callable[[list[Any]], Any]]:
        """What to read for the `own` rows of a batch, and how to make them of that."""
        epoch, indices, samples = whole
        if not indices[own]:
            request, make = self._plan(whole, slice(1), padding, is_widest)
            return request, lambda read: _no_rows(make(read))
        if padding is not None:  # The width depends on all the rows.
            return whole, lambda read: padding.batch(read, indices, own, is_widest)
        request = Request(epoch, indices[own], samples and samples[own])
        return request, lambda read: assemble(read, request.indices, self.collate_fn)

    def _to_measure(self, index: int, samples: list[Any] | None = None) -> tuple[int, Any]:
        """A sample as the first epoch transforms it, wherever the run was resumed."""
        return index, self.reader.read(Request(0, [index], samples))[0]

    @property
    def _is_blind(self) -> bool:
        """Whether other processes have rows in a batch that this one cannot know."""
        return self.sampler is not None and self._dealer is None and jax.process_count() > 1

    def _padding_of(self, source: Dataset) -> Padding:
        size = source.size
        is_fixed = source.in_memory and not self._is_transformed
        is_all = is_fixed or size <= MEASURED or (source.in_memory and self._is_blind)
        if not is_all and self._is_blind:
            raise ConfigError(
                f"With a {type(self.sampler).__name__} as sampler, a process cannot know how long "
                "the others' rows are, so pad cannot give them one shape. Use shuffle=True or "
                "ex.DistributedSampler, or pass the samples as a list."
            )
        if self._kept is not None:
            return self._kept
        if is_fixed:
            return self._measure(enumerate(source.held()), None, 1 + size // MEASURED)
        # The two ends hold the longest row of sorted data.
        picked = range(size) if is_all else Shuffled(size, 0, 0)(0, MEASURED - 2).tolist()
        samples = map(self._to_measure, sorted({0, *picked, size - 1}))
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
        seen = part or (Seen.THIS_EPOCH if changes or self._is_transformed else Seen.ALL)
        padding = Padding(self.pad or {}, self.collate_fn, samples, stride)
        padding.choose_shapes(seen, batch_size, shuffle)
        self._kept = None if changes else padding
        return padding
