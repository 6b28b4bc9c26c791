"""Copying tensors to the host, so that steps can go on while they are written."""

import collections
import concurrent.futures
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from embrax.core.processes import to_host

_THREADS, _BLOCK_BYTES = min(8, os.cpu_count() or 1), 1 << 24


def _is_in_host_memory(array: Any) -> bool:
    """Whether NumPy would give a view of the array, and not a copy."""
    if not isinstance(array, jax.Array):
        return False
    is_whole = array.is_fully_addressable or array.is_fully_replicated
    return is_whole and next(iter(array.devices())).platform == "cpu"


def _blocks(room: Any, array: jax.Array) -> Iterator[tuple[Any, Any]]:
    """Parts of `room`, each with the values that go there, for threads to share evenly."""
    for shard in {str(x.index): x for x in array.addressable_shards}.values():
        pair = np.atleast_1d(room[..., *shard.index], np.asarray(shard.data))
        count = max(1, min(len(pair[0]), pair[0].nbytes // _BLOCK_BYTES))
        yield from zip(*(np.array_split(x, count) for x in pair), strict=True)


class Stage:
    """Keeps its memory between saves, since new pages take many times longer than the copy."""

    def __init__(self) -> None:
        self._rooms: dict[Any, list[Any]] = collections.defaultdict(list)

    def copy(self, given: Sequence[tuple[Any, bool]]) -> list[Any]:
        """The arrays on the host, good until the next call. Those marked true never change.

        Every process must call this. Only the first keeps anything.
        """
        arrays = {id(array): (array, is_constant) for array, is_constant in given}
        if jax.process_index():
            for array, _ in arrays.values():
                if not getattr(array, "is_fully_replicated", True):
                    to_host(array)
            return []
        free, self._rooms, host = self._rooms, collections.defaultdict(list), {}
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
            copies = []
            for key, (array, is_constant) in arrays.items():
                if is_constant or not _is_in_host_memory(array):
                    host[key] = to_host(array) if isinstance(array, jax.Array) else np.array(array)
                    continue
                kind = array.shape, array.dtype
                host[key] = free[kind].pop() if free[kind] else np.empty(*kind)
                self._rooms[kind].append(host[key])
                copies += [pool.submit(np.copyto, *pair) for pair in _blocks(host[key], array)]
        for copy in copies:
            copy.result()
        return [host[id(array)] for array, _ in given]
