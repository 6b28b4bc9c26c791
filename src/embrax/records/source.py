"""Named arrays that are read one at a time, from wherever they are."""

import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from embrax.core.processes import distribute

HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BLOCK_BYTES = 1 << 20
_ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """A new array that JAX's CPU backend can adopt without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size >= BLOCK_BYTES:
        # NumPy would ask for huge pages, which a virtual machine can be slow to supply.
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(shape)
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def row_slices(shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[slice]:
    """Cuts the first axis into blocks that fit the cache. A scalar counts as one row."""
    rows, row_bytes = (*shape, 1)[0], math.prod(shape[1:]) * dtype.itemsize
    step = max(1, BLOCK_BYTES // row_bytes) if row_bytes else max(1, rows)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


class Source:
    """`label` names the source in errors. `classes` holds class names by module path."""

    label: str
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, np.dtype[Any]]
    classes: Mapping[str, str] = {}
    metadata: Mapping[str, str] = {}
    settings: Mapping[str, Mapping[str, Any]] = {}
    """For some tensors, the settings of the layer that they were saved from."""
    unreadable: Mapping[str, str] = {}
    """The dtypes that embrax lacks, by tensor. Those are listed as their bytes."""
    omitted: Mapping[str, int] = {}
    """The fingerprints of the frozen weights that a checkpoint has left out."""
    is_thread_safe = False

    def blocks(self, name: str) -> Iterator[tuple[slice, HostArray]]:
        """The rows of a tensor, a few at a time. A block is good until the next one is asked for.

        Damage may show only after the last block, so read them all.
        """
        raise NotImplementedError

    def read(self, name: str) -> HostArray:
        """A tensor in memory that nothing else refers to."""
        result = aligned_empty(self.shapes[name], self.dtypes[name])
        for rows, block in self.blocks(name):
            np.atleast_1d(result)[rows] = block
        return result

    def reader(self, places: Mapping[str, Any]) -> Callable[[str], Any]:
        """A function that reads a tensor to its sharding in `places`, or else to the host."""
        return lambda name: (
            distribute(self.read(name), places[name]) if places.get(name) else self.read(name)
        )

    def traced(self, name: str) -> Any:
        """The tensor if it is a tracer, which has no values to read, and otherwise `None`."""
        return None
