"""A fingerprint of data by value, which tells a checkpoint's data from other data.

A difference stops a resume, so whatever may vary for the same data is left out. No sample of a
dataset is read: that may be random, slow, or change the dataset.
"""

import collections
import contextlib
import dataclasses
import functools
import numbers
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from embrax.data.collate import is_array, is_mapped, is_tensor, spread, to_numpy
from embrax.data.parts import attributes, epoch_takers, gives_items, is_stream
from embrax.data.readonly import read_only_attributes

_CHUNK = 2**18
"""How many numbers are converted at a time."""
_MAPPED_WHOLE = 2**26
"""A file of more numbers than this is sampled."""
_DEEPEST = 32
_TORCH_ATTRIBUTES = ("dataset", "datasets", "indices", "tensors")


@functools.singledispatch
def held_data(source: Any) -> Any:
    """The data inside one of embrax's own wrappers, each of which registers itself here."""
    return source


def _chunks(array: Any) -> Iterator[NDArray[Any]]:
    """The numbers in row-major order, a few at a time."""
    size = int(np.prod(array.shape))
    if size <= _CHUNK:
        yield to_numpy(array)
    elif rows := _CHUNK // (size // len(array)):
        yield from (to_numpy(array[i : i + rows]) for i in range(0, len(array), rows))
    else:
        for i in range(len(array)):
            yield from _chunks(array[i])


def _readable(array: Any) -> Any:
    """An array that is cheap to slice, or `None`."""
    if isinstance(array, jax.Array):
        if not array.is_fully_addressable:
            return None
        if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        is_on_host = [device.platform for device in array.devices()] == ["cpu"]
        return np.asarray(array) if is_on_host or array.size <= _CHUNK else array
    if is_tensor(array):
        return array if str(array.layout) == "torch.strided" else None
    return np.asarray(array)


class _Checksum:
    def __init__(self) -> None:
        self.value = 0
        self.has_content = False
        self._enclosing: list[int] = []
        self._data_attributes: Callable[[Any], set[str]] = functools.cache(read_only_attributes)

    def _write(self, text: object) -> None:
        self.value = zlib.crc32(f"{text};".encode(errors="backslashreplace"), self.value)

    def add(self, value: Any) -> None:
        if isinstance(value, np.generic) or is_array(value):
            self._add_array(value)
        elif isinstance(value, os.PathLike | str | bytes | numbers.Number | range):
            self.has_content = True
            # Data that was copied to another folder is the same data.
            is_path = isinstance(value, str) and value.startswith("/") and "\n" not in value
            is_path |= isinstance(value, os.PathLike)
            self._write(os.path.basename(value) if is_path else value)  # type: ignore[arg-type]
        elif id(value) not in self._enclosing and len(self._enclosing) < _DEEPEST:
            self._enclosing.append(id(value))
            self._add_container(value)
            self._enclosing.pop()

    def _add_container(self, value: Any) -> None:
        if isinstance(value, list | tuple):
            self._write(len(value))
            if value and set(map(type, value)) <= {int, float}:
                self.has_content = True
                for start in range(0, len(value), _CHUNK):
                    self._write(list(value[start : start + _CHUNK]))
            else:
                for item in value:
                    self.add(item)
        elif isinstance(value, dict | collections.UserDict):
            self._add_unordered([(key, item) for key, item in value.items()])
        elif isinstance(value, Iterator):
            return
        elif (data := held_data(value)) is not value:
            self.add(data)
        elif not jax.tree_util.all_leaves([value]):
            self.add(jax.tree.leaves(value))
        elif gives_items(value):
            self._add_dataset(value)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            self.add([getattr(value, x.name, None) for x in dataclasses.fields(value) if x.init])

    def _add_unordered(self, values: list[Any]) -> None:
        before, each = self.value, []
        for value in values:
            self.value = 0
            self.add(value)
            each.append(self.value)
        self.value = before
        self._write(sorted(filter(None, each)))

    def _add_dataset(self, dataset: Any) -> None:
        kind, held = type(dataset), attributes(dataset)
        names = self._data_attributes(kind)
        if kind.__module__.startswith("torch.utils.data"):
            names = set(_TORCH_ATTRIBUTES)
        elif any(base.__module__.startswith("torch.utils.data") for base in kind.__mro__):
            names = names | {x for x in _TORCH_ATTRIBUTES if _is_set_by_torch(kind, x)}
        # A stream's length may be one process's share, and any length may follow the epoch.
        is_sized = hasattr(kind, "__len__") and not is_stream(dataset)
        if is_sized and not epoch_takers(dataset):
            with contextlib.suppress(TypeError, NotImplementedError):
                self._write(len(dataset))
                self.has_content = True
        # Looking into a defaultdict adds to it, and a number may be an epoch set from outside.
        skipped = collections.defaultdict, numbers.Number, str
        found = [held[name] for name in names if name in held]
        found = [value for value in found if not isinstance(value, skipped)]
        self._add_unordered(found)

    def _add_array(self, value: Any) -> None:
        self.has_content = True
        self._write(tuple(map(int, value.shape)))
        if (array := _readable(value)) is None:
            return
        chunks = _chunks(array)
        if is_mapped(array) and array.size > _MAPPED_WHOLE:
            chunks = (next(_chunks(array[row : row + 1])) for row in spread(len(array)))
        for chunk in chunks:
            self._add_numbers(chunk)

    def _add_numbers(self, chunk: NDArray[Any]) -> None:
        if chunk.dtype.names:
            for name in chunk.dtype.names:
                self._add_numbers(chunk[name])
        elif chunk.dtype.kind in "OT":
            self.add(chunk.ravel().tolist())
        else:
            # As JAX would hold them, so that a NumPy array and its copy on a device agree.
            dtype = chunk.dtype.newbyteorder("=")
            if dtype.kind in "iufc" and dtype.char not in "gG":
                dtype = jax.dtypes.canonicalize_dtype(dtype)
            with np.errstate(over="ignore"):
                held = np.ascontiguousarray(chunk, dtype)
            if dtype.kind in "iu" and dtype != chunk.dtype and (held != chunk).any():
                held = np.ascontiguousarray(chunk)
            self._write(f"{dtype.kind}{dtype.itemsize}")
            self.value = zlib.crc32(held.reshape(-1).view(np.uint8).data, self.value)


def _is_set_by_torch(kind: type, name: str) -> bool:
    """Whether a subclass of PyTorch's wrappers adds no method that could change `name`."""
    own = [x for x in kind.__mro__ if not x.__module__.startswith("torch.utils.data")]
    codes = [getattr(x, "__code__", None) for base in own for x in vars(base).values()]
    return not any(x and x.co_name != "__init__" and name in x.co_names for x in codes)


def checksum_of(value: Any) -> int:
    checksum = _Checksum()
    checksum.add(value)
    return checksum.value


def data_fingerprint(source: Any) -> str | None:
    """A hash of the data in a loader, a dataset, or a pytree. `None` if nothing can be known.

    It covers every value that is in memory, and a sample of a large memory-mapped file. Of a
    dataset object it covers the length and the attributes that its methods only read.

    >>> data_fingerprint(np.arange(3)) == data_fingerprint(jax.numpy.arange(3))
    True
    >>> print(data_fingerprint(iter([1, 2])))
    None
    """
    checksum = _Checksum()
    checksum.add(source)
    return f"{checksum.value:08x}" if checksum.has_content else None
