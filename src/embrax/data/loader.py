"""The data loader."""

import contextlib
import itertools
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from embrax.core.errors import ConfigError, RecordError, warn
from embrax.core.launchers import require_joined
from embrax.data.batches import Batcher, Batches, Order, split
from embrax.data.checks import require_flag, require_whole
from embrax.data.collate import Collate
from embrax.data.fields import read_pad
from embrax.data.order import Indices, Shuffled
from embrax.data.placement import as_placement, place
from embrax.data.prefetch import prefetched
from embrax.data.sampler import DistributedSampler, draw, require_sampler
from embrax.data.sources import Arrays, as_source, held_fingerprint
from embrax.data.stream import Stream, groups

_STATE_VERSION = 1


class _Position(NamedTuple):
    epoch: int = 0
    start: int = 0
    """The batch at which a pass over this epoch begins."""
    batch: int = 0
    """The batch that follows the last one handed out."""


class DataLoader:
    """Batches of a dataset, in an order that depends on the seed and the epoch alone.

    Each full pass moves to the next epoch. A pass that was left early begins again, so
    `next(iter(loader))` costs no training data. With several processes `batch_size` is the global
    batch, and each process reads its own contiguous share of it.

    Args:
        data: a pytree of arrays with a row for each sample, a list of samples, a dataset with
            `__len__` and `__getitem__`, or an iterable of samples, which may be endless.
        sampler: a sized iterable of indices. It alone decides what this process reads, and each
            batch takes `batch_size` of them.
        pad: the value that fills each ragged field, as in `{"ids": 0, "labels": -100}`, or one
            number where a sample is one array. Batches then come in a few shapes.
        collate_fn: makes a batch from a list of samples. The default stacks them leaf by leaf.
        prefetch: how many batches a background thread reads ahead. The default is none for data
            in memory, and 2 otherwise.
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
        pad: Any = None,
        collate_fn: Collate | None = None,
        prefetch: int | None = None,
        device: Any = None,
    ) -> None:
        self.batch_size = require_whole("batch_size", batch_size, 1)
        self.shuffle = require_flag("shuffle", shuffle)
        self.seed = require_whole("seed", seed)
        self.drop_last = require_flag("drop_last", drop_last)
        if collate_fn is not None and not callable(collate_fn):
            raise ConfigError(f"collate_fn must be a function, but got {collate_fn!r}.")
        self.collate_fn = collate_fn
        self.sampler = sampler
        self._pad = None if pad is None else read_pad(pad)
        self._source = as_source(data, self.batch_size, collate_fn, pad is not None)
        if prefetch is None:
            prefetch = 0 if self._source.in_memory else 2
        self.prefetch = require_whole("prefetch", prefetch)
        self._placement = None if device is None else as_placement(device)
        self._check_order()
        self._batcher = Batcher(
            self._source,
            self.batch_size,
            self.shuffle,
            self.drop_last,
            sampler,
            collate_fn,
            self._pad,
        )
        self._position = _Position()
        self._moves = 0
        self._drawn: tuple[int, Indices] | None = None

    def _check_order(self) -> None:
        if isinstance(self._source, Stream) and (self.shuffle or self.sampler is not None):
            raise ConfigError(
                "An iterable dataset can be read only in its own order, so the loader cannot "
                "honour shuffle= or sampler=. Shuffle inside the dataset, seeded by its set_epoch, "
                "or pass list(data)."
            )
        if self.sampler is not None:
            if self.shuffle or self.seed:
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
        """The epoch that the next batch belongs to."""
        return self._current().epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Naming a resumed epoch keeps the place in it."""
        epoch, current = require_whole("epoch", epoch), self._current()
        start = current.start if epoch == current.epoch else 0
        self._move(_Position(epoch, start, start))

    @property
    def _is_resumed(self) -> bool:
        """Whether the loader stands where `load_state_dict` put it, inside an epoch."""
        _, start, batch = self._current()
        return start == batch > 0

    @contextlib.contextmanager
    def _aside(self) -> Generator[None]:
        """Passes in the block are whole, and afterwards the loader is where it was."""
        position, moves, drawn = self._current(), self._moves, self._drawn
        self._move(_Position(position.epoch))
        try:
            yield
        finally:
            self._record(position)
            self._moves, self._drawn = moves, drawn

    def _current(self) -> _Position:
        # PyTorch's habit is to call set_epoch on the sampler, not on the loader.
        epoch = getattr(self.sampler, "epoch", None) if hasattr(self.sampler, "set_epoch") else None
        if isinstance(epoch, int) and epoch != self._position.epoch:
            self._move(_Position(epoch))
        return self._position

    def _move(self, position: _Position) -> None:
        """Goes to `position`, and stops passes that are under way from overwriting it."""
        self._moves += 1
        self._record(position)

    def _record(self, position: _Position) -> None:
        if position.epoch != self._position.epoch and hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(position.epoch)
        self._position = position

    def __iter__(self) -> Generator[Any]:
        if self.sampler is None:
            require_joined()
        epoch, start, _ = self._current()
        if not isinstance(self._source, Arrays):
            self._source.set_epoch(epoch)
        if isinstance(self._source, Stream):
            batches, is_empty = self._batcher.streamed(start), False
        else:
            numbers = range(start, len(self))
            batches = self._batcher.indexed(self._order(epoch, start), epoch, self._size, numbers)
            is_empty = not numbers
        if (placement := self._placement) is not None:
            batches = ((place(batch, placement), is_last) for batch, is_last in batches)
        self._record(_Position(epoch + 1) if is_empty else _Position(epoch, start, start))
        return self._pass(batches, epoch, start, self._moves)

    def _pass(self, batches: Batches, epoch: int, start: int, moves: int) -> Generator[Any]:
        with contextlib.closing(prefetched(batches, self.prefetch)) as ahead:
            for done, (batch, is_last) in enumerate(ahead, start + 1):
                if is_last:
                    ahead.close()  # zip() and islice() never ask for one more.
                if moves == self._moves:
                    self._record(_Position(epoch + 1) if is_last else _Position(epoch, start, done))
                yield batch

    def _order(self, epoch: int, start: int) -> Order:
        if self.sampler is None:
            return Shuffled(self._size, self.seed, epoch) if self.shuffle else np.arange
        if not (start and self._drawn and self._drawn[0] == epoch):
            self._drawn = epoch, draw(self.sampler, epoch, self._source.size)
            if start and not np.array_equal(
                self._drawn[1], draw(self.sampler, epoch, self._source.size)
            ):
                warn(
                    f"{type(self.sampler).__name__} gives a new order each time, so the rest of "
                    "the resumed epoch repeats some samples and misses others. To resume exactly, "
                    "use shuffle=True, or a sampler whose order depends on set_epoch alone."
                )
        indices = self._drawn[1]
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
        source.set_epoch(0)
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
        }

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out, as plain JSON values."""
        epoch, _, batch = self._current()
        return {"version": _STATE_VERSION, "epoch": epoch, "batch": batch, "of": self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass begin where `state` was taken. Other data or settings are refused."""
        if not isinstance(state, Mapping) or "version" not in state:
            raise RecordError(f"Expected the result of DataLoader.state_dict(), but got {state!r}.")
        if state["version"] != _STATE_VERSION:
            raise RecordError(
                f"The loader state has version {state['version']!r}, but this release of embrax "
                f"reads version {_STATE_VERSION}. Load it with the release that wrote it."
            )
        saved, own = state.get("of"), self._identity()
        if not isinstance(saved, Mapping):
            raise RecordError("The loader state is damaged: it does not describe its data.")
        differences = [
            f"\n  {name} is {own.get(name)!r} here, but {saved.get(name)!r} in the state"
            for name in {**own, **saved}
            if saved.get(name) != own.get(name)
        ]
        if differences:
            raise ConfigError(
                f"The loader state is for different data or settings:{''.join(differences)}\n"
                "Build the loader as it was, or start a new epoch with set_epoch instead."
            )
        try:
            epoch, batch = (require_whole(name, state.get(name)) for name in ("epoch", "batch"))
        except ConfigError as error:
            raise RecordError(f"The loader state is damaged: {error}") from None
        if not isinstance(self._source, Stream) and batch >= max(len(self), 1):
            raise RecordError(
                f"The loader state is at batch {batch}, but an epoch has {len(self)} batches."
            )
        self._current()
        self._move(_Position(epoch, batch, batch))

    def __repr__(self) -> str:
        data = "a stream" if isinstance(self._source, Stream) else f"{self._source.size} samples"
        return (
            f"DataLoader({data}, batch_size={self.batch_size}, "
            f"shuffle={self.shuffle}, epoch={self.epoch})"
        )


def aside(loader: DataLoader) -> contextlib.AbstractContextManager[None]:
    return loader._aside()


def is_resumed(loader: DataLoader) -> bool:
    return loader._is_resumed


def stream_of(loader: DataLoader) -> Stream | None:
    return loader._source if isinstance(loader._source, Stream) else None


def place_after(loader: DataLoader, steps: int) -> tuple[int, int]:
    return loader._place_after(steps)


def shares_of(loader: DataLoader, batch_index: int) -> tuple[int, ...] | None:
    return loader._shares(batch_index)


def order_of(loader: DataLoader) -> dict[str, Any]:
    """What decides the batches of a whole pass."""
    return loader._identity() | {"epoch": loader.epoch if loader.shuffle else None}


def fingerprint_of(batches: Any) -> str:
    """A hash of the arrays that a loader, a list or a batch holds. It reads no sample."""
    if isinstance(batches, DataLoader):
        return held_fingerprint(batches._source)
    return held_fingerprint(getattr(batches, "dataset", batches))


def own_copy(batch: Any, source: Any) -> Any:
    """JAX reads NumPy memory in its own time, by when a foreign source may have refilled it."""
    if isinstance(source, DataLoader | list | tuple):
        return batch
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)


def is_padding(batches: Any) -> bool:
    return isinstance(batches, DataLoader) and batches._pad is not None
