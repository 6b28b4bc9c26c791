"""Reading samples and transforming them, which is the work that workers share."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from embrax.core.errors import ConfigError
from embrax.data.collate import is_tensor
from embrax.data.sources import Dataset

Transform: TypeAlias = Callable[[Any, np.random.Generator], Any]


class Request(NamedTuple):
    """The samples of one batch. A stream has no sample `i`, so its own come along."""

    epoch: int
    indices: Sequence[int]
    samples: list[Any] | None = None


def require_two_arguments(transform: Transform) -> None:
    try:
        signature = inspect.signature(transform)
    except (TypeError, ValueError):  # Some functions that are written in C have none.
        return
    try:
        signature.bind(None, None)
    except TypeError:
        raise ConfigError(
            f"transform is called as transform(sample, rng), but takes {signature}. If it needs "
            "no random numbers, wrap it: lambda sample, rng: function(sample)."
        ) from None


def _own_copy(sample: Any) -> Any:
    """A transform that works in place must not change the data for later epochs."""
    if isinstance(sample, np.ndarray):
        return np.array(sample)
    if is_tensor(sample):
        return sample.clone()
    if type(sample) in (list, tuple):
        return type(sample)(x if type(x) is int else _own_copy(x) for x in sample)
    if isinstance(sample, tuple) and hasattr(sample, "_make"):
        return sample._make(map(_own_copy, sample))
    if isinstance(sample, dict):
        sample = copy.copy(sample)
        sample.update({key: _own_copy(value) for key, value in sample.items()})
    return sample


@dataclasses.dataclass(frozen=True)
class Reader:
    source: Any
    transform: Transform | None
    seed: int

    def read(self, request: Request, on_sample: Callable[[int], None] | None = None) -> list[Any]:
        """`on_sample` hears of each sample before the work on it begins."""

        def announced() -> Iterator[int]:
            for index in request.indices:
                if on_sample is not None:
                    on_sample(index)
                yield index

        samples: Iterable[Any] | None = request.samples
        if samples is None:
            assert isinstance(self.source, Dataset)
            if self.source.reads_many:
                samples = self.source.samples(list(request.indices))
            else:
                return [self._made(self.source.sample(i), request.epoch, i) for i in announced()]
        pairs = zip(announced(), samples, strict=True)
        return [self._made(sample, request.epoch, index) for index, sample in pairs]

    def _made(self, sample: Any, epoch: int, index: int) -> Any:
        if self.transform is None:
            return sample
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch, index)))
        try:
            return self.transform(_own_copy(sample), rng)
        except Exception as error:
            error.add_note(f"Raised while the DataLoader transformed sample {index}.")
            raise
