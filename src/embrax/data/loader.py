"""The data loader."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Mapping
from typing import Any

import jax
import numpy as np

from embrax.core.checks import require_at_least, require_flag, require_positive
from embrax.core.errors import ConfigError, RecordError
from embrax.core.launchers import require_joined
from embrax.core.processes import loader_claims
from embrax.data.batches import Batcher, Batches, Order, split
from embrax.data.collate import Collate
from embrax.data.cursor import Cursor, Position
from embrax.data.draws import Draws, Opening
from embrax.data.fields import read_pad
from embrax.data.identity import held_data
from embrax.data.order import Shuffled
from embrax.data.parts import tell_epoch
from embrax.data.placement import as_batch_placement, place
from embrax.data.prefetch import prefetched
from embrax.data.reader import Reader, Transform, require_two_arguments
from embrax.data.sampler import DistributedSampler, draw, require_sampler
from embrax.data.saved import STATE_VERSION, saved_position
from embrax.data.sources import Arrays, Dataset, as_source
from embrax.data.stream import Stream, groups
from embrax.data.workers import Workers, can_fork


class DataLoader:
    """Batches of a dataset, in an order that depends on the seed and the epoch alone.

    Each pass is a new epoch, unless `set_epoch` or `load_state_dict` has placed the loader. With
    several processes `batch_size` is the global batch, and each process reads its own contiguous
    share of it.

    Args:
        data: a pytree of arrays with a row for each sample, a list of samples, a dataset with
            `__len__` and `__getitem__`, or an iterable of samples, which may be endless.
        sampler: a sized iterable of indices. It alone decides what this process reads, and each
            batch takes `batch_size` of them.
        transform: makes each sample anew, as `transform(sample, rng)`. `rng` is a NumPy generator
            that depends on the seed, the epoch and the sample's index alone.
        workers: how many forked processes read and transform samples. It changes no batch.
        pad: the value that fills each ragged field, as in `{"ids": 0, "labels": -100}`, or one
            number where a sample is one array. Batches then come in a few shapes.
        collate_fn: makes a batch from a list of samples. The default stacks them leaf by leaf.
        prefetch: how many batches a background thread reads ahead. The default is none for data
            in memory with no transform, and 2 otherwise.
        device: a device, a sharding, or a list of devices to split the rows over. Without one,
            batches are NumPy arrays.

    >>> [batch["x"].tolist() for batch in DataLoader({"x": np.arange(3)}, batch_size=2)]
    [[0, 1], [2]]
    >>> next(iter(DataLoader([[5], [6, 7, 8]], batch_size=2, pad=0))).tolist()
    [[5, 0, 0], [6, 7, 8]]
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Any = None,
        *,
        transform: Transform | None = None,
        workers: int = 0,
        pad: Any = None,
        collate_fn: Collate | None = None,
        prefetch: int | None = None,
        device: Any = None,
    ) -> None:
        self.batch_size = require_positive("batch_size", batch_size)
        self.shuffle = require_flag("shuffle", shuffle)
        self.seed = require_at_least("seed", seed, 0)
        self.drop_last = require_flag("drop_last", drop_last)
        for name, function in (("collate_fn", collate_fn), ("transform", transform)):
            if function is not None and not callable(function):
                raise ConfigError(f"{name} must be a function, but got {function!r}.")
        if transform is not None:
            require_two_arguments(transform)
        self.collate_fn = collate_fn
        self.transform = transform
        self.workers = require_at_least("workers", workers, 0)
        self.sampler = sampler
        self._pad = None if pad is None else read_pad(pad)
        by_sample = pad is not None or transform is not None
        self._source = as_source(data, self.batch_size, collate_fn, by_sample)
        if prefetch is None:
            prefetch = 0 if self._source.in_memory and transform is None else 2
        self.prefetch = require_at_least("prefetch", prefetch, 0)
        self._placement = None if device is None else as_batch_placement(device)
        self._check_order()
        self._batcher = Batcher(
            self._source,
            self.batch_size,
            self.shuffle,
            self.drop_last,
            sampler,
            collate_fn,
            self._pad,
            Reader(self._source, transform, self.seed),
        )
        self._cursor = Cursor(sampler)
        self._draws = Draws()

    def _check_order(self) -> None:
        if isinstance(self._source, Stream) and (self.shuffle or self.sampler is not None):
            raise ConfigError(
                "An iterable dataset can be read only in its own order, so the loader cannot "
                "honour shuffle= or sampler=. Shuffle inside the dataset, seeded by its set_epoch, "
                "or pass list(data)."
            )
        if self.sampler is not None:
            if self.shuffle or (self.seed and self.transform is None):
                raise ConfigError(
                    "A sampler decides the order, so the loader cannot honour shuffle= or seed=. "
                    "Give them to the sampler."
                )
            require_sampler(self.sampler, self._source.size)

    @property
    def _size(self) -> int:
        return self._source.size if self.sampler is None else len(self.sampler)

    def __len__(self) -> int:
        """The number of batches in an epoch, which is the same in every process."""
        whole, rest = divmod(self._size, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __bool__(self) -> bool:
        return isinstance(self._source, Stream) or len(self) > 0

    @property
    def epoch(self) -> int:
        """The epoch of the batch that follows the last one handed out."""
        return self._cursor.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Naming a resumed epoch keeps the place in it."""
        self._cursor.set_epoch(require_at_least("epoch", epoch, 0))

    def __iter__(self) -> Generator[Any]:
        if self.sampler is None:
            require_joined()
        if self._cursor.is_held and (exact := self._without_repeats) is not None:
            return exact._pass(moves_cursor=False)
        return self._pass(moves_cursor=not self._cursor.is_held)

    @functools.cached_property
    def _without_repeats(self) -> "DataLoader | None":
        """For evaluation, where a sampler evens out the processes by repeating samples."""
        sampler, count = self.sampler, jax.process_count()
        if type(sampler).__name__ != "DistributedSampler" or sampler.num_replicas != count:
            return None
        if len(sampler) * count <= self._source.size:
            return None
        return DataLoader(
            self._source.data,
            self.batch_size * count,
            seed=self.seed,
            drop_last=self.drop_last,
            transform=self.transform,
            workers=self.workers,
            pad=self._pad,
            collate_fn=self.collate_fn,
            prefetch=self.prefetch,
            device=self._placement,
        )

    @property
    def _follows_epoch(self) -> bool:
        """Whether the epoch decides which samples a batch has."""
        is_dealt = hasattr(self.sampler, "set_epoch") and getattr(self.sampler, "shuffle", True)
        return (
            self.shuffle
            or is_dealt
            or (isinstance(self._source, Stream) and self._source.has_epochs)
        )

    def _pass(self, moves_cursor: bool) -> Generator[Any]:
        cursor, source = self._cursor, self._source
        epoch, start = cursor.begin_pass() if moves_cursor else Position(self.epoch)
        moves = cursor.moves if moves_cursor else None
        if not isinstance(source, Arrays) and source.has_epochs:
            # A validation Subset may share its dataset with a training pass that is under way.
            tell_epoch(source.data, epoch, unwrap=moves_cursor)
        if moves_cursor and not isinstance(source, Stream) and start >= len(self):
            cursor.advance(Position(epoch + 1))
            return
        opening, skips, claim = None, cursor.skips, {}
        if moves_cursor and self._follows_epoch:
            data = "a stream" if isinstance(source, Stream) else f"{source.size} samples"
            claim[f"count of passes left early, peeks included, over {data}"] = skips
        if isinstance(source, Stream):
            saved = self._draws.record(epoch) if start else {}
            opening = Opening(source.data, self.batch_size, saved)
        with contextlib.closing(self._batches(epoch, start, moves_cursor, opening)) as batches:
            for done, (batch, is_last) in enumerate(batches, start + 1):
                is_peek = done == start + 1 and not is_last
                if opening and moves_cursor and done == start + 1:
                    opening.report_to(self._draws, epoch)
                if opening and not is_peek:  # One process alone may peek.
                    opening.require_same_in_all_processes()
                    opening = None
                if is_last:
                    batches.close()  # zip() and islice() never ask for one more.
                if moves == cursor.moves:
                    position = Position(epoch + 1) if is_last else Position(epoch, done)
                    cursor.advance(position, is_peek=is_peek)
                    cursor.skips = skips
                loader_claims.clear()
                loader_claims.update(claim)
                yield batch

    def _batches(
        self, epoch: int, start: int, may_resume: bool, opening: Opening | None
    ) -> Generator[tuple[Any, bool]]:
        source, batcher, workers = self._source, self._batcher, None
        batches: Batches
        if isinstance(source, Arrays):
            order = self._order(epoch, start, may_resume)
            batches = batcher.sliced(order, self._size, range(start, len(self)))
        else:
            if opening is not None:
                jobs = batcher.streamed(epoch, start, opening)
            else:
                order = self._order(epoch, start, may_resume)
                jobs = batcher.indexed(order, epoch, self._size, range(start, len(self)))
            read = ((batcher.reader.read(request), rest) for request, rest in jobs)
            has_work = isinstance(source, Dataset) or self.transform is not None
            if self.workers and has_work and can_fork():
                workers = Workers(batcher.reader, self.workers)
                read = workers.read_all(jobs)
            batches = ((make(samples), is_last) for samples, (make, is_last) in read)
        if (placement := self._placement) is not None:
            batches = ((place(batch, placement), is_last) for batch, is_last in batches)
        try:
            yield from prefetched(batches, self.prefetch, workers.close if workers else None)
        finally:
            if workers is not None:
                workers.close()

    def _order(self, epoch: int, start: int, may_resume: bool) -> Order:
        if self.sampler is None:
            return Shuffled(self._size, self.seed, epoch) if self.shuffle else np.arange
        sampler, size = self.sampler, self._source.size
        if may_resume:
            indices = self._draws.indices(sampler, epoch, start, size)
        else:
            indices = draw(sampler, epoch, size)
        return lambda first, last: indices[first:last]

    def _shares(self, batch_index: int) -> tuple[int, ...] | None:
        """Each process's rows in a batch, or `None` where user code decides counts or shapes."""
        if not self._batcher.is_regular:
            return None
        if not 0 <= batch_index < len(self):
            raise IndexError(f"There is no batch {batch_index} in a pass of {len(self)}.")
        rows = min(self.batch_size, self._size - batch_index * self.batch_size)
        return split(rows, jax.process_count())

    def _place_after(self, steps: int) -> tuple[int, int]:
        """The epoch and batch of a stream after `steps` batches. It reads one pass at most."""
        source = self._source
        if not steps or not isinstance(source, Stream) or source.is_one_shot:
            return 0, 0
        tell_epoch(source.data, 0)
        batches = groups(source.samples(), self.batch_size, self.drop_last)
        for count, (_, is_last) in enumerate(itertools.islice(batches, steps), 1):
            if is_last or count == steps:
                return divmod(steps, count) if is_last else (0, steps)
        return 0, 0

    def _identity(self) -> dict[str, Any]:
        """What decides the batches. It is the same in every process, and for any count of them."""
        sampler, batch_size = self.sampler, self.batch_size
        described = None if sampler is None else f"{type(sampler).__name__} of {len(sampler)}"
        if isinstance(sampler, DistributedSampler):
            batch_size *= sampler.num_replicas
            described = (
                f"DistributedSampler(shuffle={sampler.shuffle}, seed={sampler.seed}, "
                f"drop_last={sampler.drop_last})"
            )
        return {
            **{f"data {name}": value for name, value in self._source.identity.items()},
            "batch_size": batch_size,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "drop_last": self.drop_last,
            "sampler": described,
            "has collate_fn": self.collate_fn is not None,
            **({} if self._pad is None else {"pad": repr(self._pad)}),
            **({} if self.transform is None else {"has transform": True}),
        }

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out, as plain JSON values."""
        epoch, batch = self._cursor.position
        state = {"version": STATE_VERSION, "epoch": epoch, "batch": batch, "of": self._identity()}
        drawn = self._draws.record(epoch) if batch else {}
        return state | {"drawn": drawn} if drawn else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass begin where `state` was taken. Other data or settings are refused."""
        epoch, batch = saved_position(state, self._identity())
        if not isinstance(self._source, Stream) and batch >= max(len(self), 1):
            raise RecordError(
                f"The loader state is at batch {batch}, but an epoch has {len(self)} batches."
            )
        self._draws.keep(state.get("drawn") or {})
        self._cursor.place(Position(epoch, batch))

    def __repr__(self) -> str:
        data = "a stream" if isinstance(self._source, Stream) else f"{self._source.size} samples"
        return (
            f"DataLoader({data}, batch_size={self.batch_size}, "
            f"shuffle={self.shuffle}, epoch={self.epoch})"
        )


@contextlib.contextmanager
def aside(loader: DataLoader) -> Generator[None]:
    """Passes in the block are whole, and leave the loader where it was."""
    cursor = loader._cursor
    was_held, cursor.is_held = cursor.is_held, True
    try:
        yield
    finally:
        cursor.is_held = was_held


@held_data.register
def _data_of(loader: DataLoader) -> Any:
    return loader._source.data


def cursor_of(loader: DataLoader) -> Cursor:
    return loader._cursor


def accept_any_order(loader: DataLoader) -> None:
    loader._draws.is_strict = False


def stream_of(loader: DataLoader) -> Stream | None:
    return loader._source if isinstance(loader._source, Stream) else None


def place_after(loader: DataLoader, steps: int) -> tuple[int, int]:
    return loader._place_after(steps)


def shares_of(loader: DataLoader, batch_index: int) -> tuple[int, ...] | None:
    return loader._shares(batch_index)


def order_of(loader: DataLoader) -> dict[str, Any]:
    """What decides the batches of a whole pass."""
    is_random = loader.shuffle or loader.transform is not None
    return loader._identity() | {"epoch": loader.epoch if is_random else None}


def own_copy(batch: Any, source: Any) -> Any:
    """JAX reads NumPy memory in its own time, by when a foreign source may have refilled it."""
    if isinstance(source, DataLoader | list | tuple):
        return batch
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)


def is_padding(batches: Any) -> bool:
    return isinstance(batches, DataLoader) and batches._pad is not None
