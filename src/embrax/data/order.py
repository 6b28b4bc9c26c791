"""The order of an epoch: a function of the size, the seed and the epoch alone.

It uses none of NumPy's generators, whose shuffles may change from one release to the next.
"""

import hashlib
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]
_Words: TypeAlias = NDArray[np.uint64]

_BLOCK = 2**14
_ROUNDS = 6


def _mix(words: _Words) -> _Words:
    """The SplitMix64 finaliser, a bijection of 64-bit words."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


class Shuffled:
    """A permutation of `range(size)` whose parts cost the same time and memory at any size."""

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        digest = hashlib.shake_128(f"{seed},{epoch}".encode()).digest(8 * _ROUNDS)
        self._keys = np.frombuffer(digest, "<u8")
        self._size = size
        self._start = 0
        self._block: Indices = np.empty(0, np.int64)

    def __call__(self, start: int, stop: int) -> Indices:
        """The indices at the positions from `start` up to `stop`."""
        if not self._start <= start <= stop <= self._start + len(self._block):
            end = min(max(stop, start + _BLOCK), self._size)
            self._start, self._block = start, self.at(np.arange(start, end))
        return self._block[start - self._start : stop - self._start]

    def at(self, positions: Indices) -> Indices:
        """The index at each position."""
        if self._size <= _BLOCK:
            # A Feistel network on a few bits is visibly uneven. These keys have no ties.
            counters = np.arange(self._size, dtype=np.uint64)
            return np.argsort(_mix(_mix(counters + self._keys[0]) + self._keys[1]))[positions]
        values = self._feistel(positions.astype(np.uint64))
        # The network permutes a power of two. Repeating it leads each value back into range.
        outside = np.flatnonzero(values >= self._size)
        while outside.size:
            values[outside] = self._feistel(values[outside])
            outside = outside[values[outside] >= self._size]
        return values.astype(np.int64)

    def _feistel(self, values: _Words) -> _Words:
        bits = (self._size - 1).bit_length()
        high, low = bits // 2, bits - bits // 2
        left, right = values >> np.uint64(low), values & np.uint64(2**low - 1)
        for key in self._keys:
            left, right = right, left ^ (_mix(right + key) >> np.uint64(64 - high))
            high, low = low, high
        permuted: _Words = (left << np.uint64(low)) | right
        return permuted
