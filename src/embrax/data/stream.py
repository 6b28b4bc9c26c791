"""Datasets that can only be read from the start."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from embrax.core.errors import ConfigError
from embrax.data.collate import flatten_sample
from embrax.data.parts import epoch_takers

_HEAD_BYTES = 2**27


class Stream:
    """Anything with `__iter__`."""

    in_memory = False

    def __init__(self, data: Any) -> None:
        is_batched = getattr(data, "batch_size", None) or getattr(data, "batch_sampler", None)
        if is_batched and type(data).__name__ == "DataLoader":
            raise ConfigError(
                "data is a DataLoader, which gives batches and not samples. Pass its dataset, or "
                "give it to ex.fit as it is."
            )
        self.data = data
        # An iterator with an __iter__ of its own may rewind in it.
        start = type(data).__iter__
        may_rewind = inspect.isfunction(start) and start is not Iterator.__iter__
        self.is_one_shot = isinstance(data, Iterator) and not may_rewind
        self.has_epochs = bool(epoch_takers(data))
        self._was_read = False

    @property
    def size(self) -> int:
        if not hasattr(self.data, "__len__"):
            raise TypeError(
                f"The loader has no length, because its data, a {type(self.data).__name__}, has "
                "no __len__. Count the batches as you take them."
            )
        return len(self.data)

    @property
    def identity(self) -> dict[str, Any]:
        return {"length": None, "layout": f"a {type(self.data).__name__}"}

    def samples(self) -> Iterator[Any]:
        """One pass."""
        count = 0
        if not (self.is_one_shot and self._was_read):
            try:
                for count, sample in enumerate(self.data, 1):  # noqa: B007
                    self._was_read = True
                    yield sample
            except Exception as error:
                error.add_note(f"Raised while the DataLoader read sample {count}.")
                raise
        if self._was_read and not count:
            raise ConfigError(
                f"The loader's data, a {type(self.data).__name__}, can be read only once, and a "
                "pass has already begun on it. Pass an object whose __iter__ starts afresh, or "
                "list(data)."
            )


def head(samples: Iterator[Any], count: int) -> tuple[list[Any], bool]:
    """The first `count` samples, or fewer if they are large, and whether they are all."""
    taken, held = [], 0
    for sample in samples:
        taken.append(sample)
        held += sum(map(_bytes, flatten_sample(sample)[0]))
        if len(taken) > count or held > _HEAD_BYTES:
            return taken, False
    return taken, True


def _bytes(leaf: Any) -> int:
    """A rough size, which is the same in every process."""
    if isinstance(leaf, list):
        return len(leaf) * (_bytes(leaf[0]) if leaf else 0)
    return len(leaf) if isinstance(leaf, str | bytes) else int(getattr(leaf, "nbytes", 32))


def groups(samples: Iterator[Any], size: int, drop_last: bool) -> Iterator[tuple[list[Any], bool]]:
    """The samples of each batch, and whether it is the last, which takes reading one ahead."""

    def take() -> list[Any]:
        group = list(itertools.islice(samples, size))
        return [] if drop_last and len(group) < size else group

    group = take()
    while group:
        try:
            following = take()
        except Exception:
            yield group, False  # The error belongs to the next batch.
            raise
        yield group, not following
        group = following
