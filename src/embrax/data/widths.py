"""The few widths that ragged fields are padded to.

Only whole numbers are used, so that every process arrives at the same widths.
"""

import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from embrax.data.order import Shuffled

Shape: TypeAlias = tuple[int, ...]
"""A width for each padded field. Fields move together, so their shapes do not multiply."""
_Table: TypeAlias = NDArray[np.int64]

_ALIGNMENT = 8
_TRIAL_BATCHES, _TRIAL_EPOCHS = 256, 16
# Of an epoch's eight shapes one goes to a short last batch, and some to rows longer than any seen.
_SHAPES, _SHAPES_FROM_A_PART = 6, 4


class Seen(enum.Enum):
    """Which rows were measured."""

    ALL = enum.auto()
    THIS_EPOCH = enum.auto()
    SPREAD = enum.auto()
    HEAD = enum.auto()


def _power_of_two(length: int) -> int:
    return max(_ALIGNMENT, 1 << (max(int(length), 1) - 1).bit_length())


def _likely_longest(lengths: _Table) -> int:
    """A width for the longest rows. It never passes a power of two, where models tend to end."""
    longest = int(lengths.max())
    if (lengths == longest).sum() >= max(4, len(lengths) // 64):  # The rows were cut to this.
        return longest
    if (8 * lengths >= 7 * longest).sum() < len(lengths) // 32:  # A thin tail goes on further.
        return _power_of_two(longest)
    step = max(_ALIGNMENT, _power_of_two(longest) // 8)
    return longest + -longest % step


def _longest_in_batches(lengths: _Table, batch_size: int, shuffle: bool) -> _Table:
    size = len(lengths)
    starts = np.arange(0, size, batch_size)
    if not shuffle:
        return np.maximum.reduceat(lengths, starts)
    starts = starts[: 16 * _TRIAL_BATCHES]
    stop = min(size, len(starts) * batch_size)
    epochs = min(_TRIAL_EPOCHS, -(-_TRIAL_BATCHES // len(starts)))
    orders = (Shuffled(size, 0, epoch)(0, stop) for epoch in range(epochs))
    return np.concatenate([np.maximum.reduceat(lengths[order], starts) for order in orders])


def _cheapest(needs: _Table, widest: _Table, count: int) -> list[Shape]:
    """Up to `count` nested shapes, each added where it saves most, for batches with `needs`."""
    chain = np.vstack(
        [np.maximum.accumulate(needs[np.argsort(needs.sum(1), kind="stable")]), widest]
    )
    cost, places = chain.sum(1), np.arange(len(chain))
    chosen = places[-1:]
    while len(chosen) < count:
        above = np.searchsorted(chosen, places)
        paid = cost[chosen[above]]
        saved = (paid - cost) * (places - np.append(-1, chosen)[above])
        if saved.max() * 50 <= paid.sum():  # Not worth a compilation.
            break
        chosen = np.sort(np.append(chosen, saved.argmax()))
    return [tuple(shape) for shape in chain[chosen].tolist()]


def choose_shapes(lengths: _Table, seen: Seen, batch_size: int, shuffle: bool) -> list[Shape]:
    """Shapes from narrow to wide, for `lengths` with a row for each sample that was measured."""
    needs = np.maximum(_longest_in_batches(lengths, batch_size, shuffle), 1)
    if seen is Seen.ALL:
        widest = lengths.max(0)
        return _cheapest(np.minimum(needs + -needs % _ALIGNMENT, widest), widest, _SHAPES)
    is_rising = (lengths[0] < lengths[-1]) & (np.diff(lengths, axis=0) >= 0).all(0)
    if seen is Seen.HEAD and is_rising.any():
        # A stream that is sorted by length needs its shapes for the rows to come.
        return [tuple(map(_power_of_two, lengths.max(0)))]
    # Round widths come out the same when another epoch is measured.
    widest = np.array([_likely_longest(column) for column in lengths.T])
    needs = np.minimum(np.vectorize(_power_of_two)(needs), widest)
    return _cheapest(needs, widest, _SHAPES if seen is Seen.THIS_EPOCH else _SHAPES_FROM_A_PART)


def narrowest(shapes: Sequence[Shape], longest: Sequence[int]) -> Shape:
    """The first shape that holds `longest`. A field that outgrows the last one widens alone."""
    for shape in shapes:
        if all(length <= width for length, width in zip(longest, shape, strict=True)):
            return shape
    pairs = zip(longest, shapes[-1], strict=True)
    return tuple(width if length <= width else _power_of_two(length) for length, width in pairs)
