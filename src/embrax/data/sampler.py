"""One replica's share of the sample indices."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from embrax.core.checks import require_at_least, require_flag, require_positive
from embrax.core.errors import ConfigError, IndexRangeError, ShapeError
from embrax.core.launchers import require_joined
from embrax.data.order import Indices, Shuffled
from embrax.data.parts import epoch_takers


class DistributedSampler:
    """Every `num_replicas`-th index of an epoch's order, starting at `rank`.

    All ranks have the same length: rounded up by wrapping around to the start of the order, or
    down with `drop_last`. `num_replicas` and `rank` default to JAX's process count and index.
    Each pass is a new epoch, unless `set_epoch` chose one.

    >>> [list(DistributedSampler(5, 2, rank, shuffle=False)) for rank in (0, 1)]
    [[0, 2, 4], [1, 3, 0]]
    """

    def __init__(
        self,
        num_samples: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if hasattr(num_samples, "__len__"):
            raise ConfigError(
                f"num_samples must be a count, but got a {type(num_samples).__name__}. "
                "Pass len(dataset)."
            )
        self.num_samples = require_at_least("num_samples", num_samples, 0)
        if num_replicas is None:
            require_joined()
        self.num_replicas = require_positive(
            "num_replicas", jax.process_count() if num_replicas is None else num_replicas
        )
        self.rank = require_at_least("rank", jax.process_index() if rank is None else rank, 0)
        if self.rank >= self.num_replicas:
            raise ConfigError(
                f"rank must be below num_replicas, which is {self.num_replicas}, "
                f"but got {self.rank}."
            )
        self.shuffle = require_flag("shuffle", shuffle)
        self.seed = require_at_least("seed", seed, 0)
        self.drop_last = require_flag("drop_last", drop_last)
        self.epoch = 0
        self._is_in_pass = False

    def __len__(self) -> int:
        whole, rest = divmod(self.num_samples, self.num_replicas)
        return whole + (rest > 0 and not self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass."""
        self.epoch, self._is_in_pass = require_at_least("epoch", epoch, 0), False

    def __iter__(self) -> Iterator[int]:
        self.epoch += self._is_in_pass  # The last pass was left early.
        epoch, self._is_in_pass = self.epoch, True
        indices = self._indices(epoch).tolist()
        yield from indices[:-1]
        # Before the last index, because zip() and islice() never ask for one more.
        if self._is_in_pass and self.epoch == epoch:
            self.set_epoch(epoch + 1)
        yield from indices[-1:]

    def _indices(self, epoch: int) -> Indices:
        positions = (np.arange(len(self)) * self.num_replicas + self.rank) % (self.num_samples or 1)
        if not self.shuffle:
            return positions
        return Shuffled(self.num_samples, self.seed, epoch).at(positions)

    def __repr__(self) -> str:
        return (
            f"DistributedSampler({self.num_samples}, num_replicas={self.num_replicas}, "
            f"rank={self.rank}, shuffle={self.shuffle}, seed={self.seed}, "
            f"drop_last={self.drop_last})"
        )


def note_pass(sampler: Any) -> None:
    if type(sampler) is DistributedSampler:
        sampler._is_in_pass = True


def was_given_epoch(sampler: Any) -> bool:
    """Whether `set_epoch` was called since `note_pass`, even with the epoch that it had."""
    return type(sampler) is DistributedSampler and not sampler._is_in_pass


def of_all_ranks(sampler: DistributedSampler, epoch: int) -> Callable[[int, int], Indices]:
    """A function from a span of the order that the ranks deal out to the samples there."""
    size, order = sampler.num_samples, Shuffled(sampler.num_samples, sampler.seed, epoch)

    def between(start: int, stop: int) -> Indices:
        if stop <= size:
            return order(start, stop) if sampler.shuffle else np.arange(start, stop)
        positions = np.arange(start, stop) % size
        return order.at(positions) if sampler.shuffle else positions

    return between


def require_sampler(sampler: Any, size: int) -> None:
    if not (hasattr(sampler, "__len__") and hasattr(sampler, "__iter__")):
        raise ConfigError(
            f"sampler must have __len__ and __iter__, but got a {type(sampler).__name__}. "
            "Pass a DistributedSampler, or a list of indices."
        )
    if isinstance(sampler, DistributedSampler) and sampler.num_samples != size:
        raise ConfigError(
            f"The sampler is for {sampler.num_samples} samples, but the data has {size}. "
            f"Pass DistributedSampler({size}, ...)."
        )


def draw(sampler: Any, epoch: int, size: int) -> Indices:
    """Any sampler's indices for an epoch, checked against data of `size` samples."""
    if type(sampler) is DistributedSampler:
        indices = sampler._indices(epoch)
    else:
        # A sampler may wrap another, and may hold the dataset, which the loader tells itself.
        takers = [x for x in epoch_takers(sampler) if x is sampler or not hasattr(x, "__getitem__")]
        for taker in takers:
            taker.set_epoch(epoch)
        indices = np.asarray(sampler if hasattr(sampler, "__array__") else list(sampler))
        for taker in takers:
            taker.set_epoch(epoch)  # The pass may have moved it on.
    if indices.shape != (len(sampler),) or (indices.size and indices.dtype.kind not in "iu"):
        raise ShapeError(
            f"A sampler of length {len(sampler)} must give that many whole numbers, but "
            f"{type(sampler).__name__} gave {indices.dtype} values of shape {indices.shape}. "
            "Give one index at a time: the loader makes the batches."
        )
    outside = indices[(indices < 0) | (indices >= size)]
    if outside.size:
        raise IndexRangeError(
            f"The sampler gave the index {outside[0]}, but the data has {size} samples."
        )
    return indices.astype(np.int64)
