"""Packing texts of many lengths into rows of one."""

import bisect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError, ShapeError

_IGNORED = -100
_MASKS = "assistant_masks", "completion_mask"


def pack(samples: Iterable[Any], length: int) -> dict[str, np.ndarray[Any, Any]]:
    """Rows of `input_ids`, `labels` and `segment_ids`, for a `DataLoader` and a model's `loss`.

    A sample is a list of token ids, or a dict with `input_ids`. That may also have `labels`, with
    -100 where nothing is to be learnt, or a tokenizer's `assistant_masks` or `attention_mask`.
    Each sample lies whole in one row and sees no other. What is left of a row counts for nothing.

    >>> pack([[5, 6], [7, 8, 9], [3]], 4)["segment_ids"].tolist()
    [[1, 1, 1, 2], [1, 1, 0, 0]]
    """
    require_positive("length", length)
    if isinstance(samples, Mapping):  # A tokenizer's result for many texts.
        samples = (dict(zip(samples, x, strict=True)) for x in zip(*samples.values(), strict=True))
    texts = [_ids_and_labels(x, index, length) for index, x in enumerate(samples)]
    rows = _arranged([len(ids) for ids, _ in texts], length)
    if not rows:
        raise ConfigError("ex.pack got no tokens.")
    shape = len(rows), length
    ids, segments = np.zeros((2, *shape), np.int32)
    labels = np.full(shape, _IGNORED, np.int32)
    for row, members in enumerate(rows):
        end = 0
        for segment, member in enumerate(members, 1):
            place = row, slice(end, end := end + len(texts[member][0]))
            (ids[place], labels[place]), segments[place] = texts[member], segment
    return {"input_ids": ids, "labels": labels, "segment_ids": segments}


def _ids_and_labels(sample: Any, index: int, length: int) -> tuple[Any, Any]:
    fields = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    names = [x for x in ("input_ids", "labels", "attention_mask", *_MASKS) if x in fields]
    arrays = {name: np.asarray(fields[name]) for name in names}
    for name in ("input_ids", *names):
        x = arrays.get(name, np.array(None))
        is_whole = not x.size or (x.dtype.kind in "biu" and (x == x.astype(np.int32)).all())
        if x.ndim != 1 or not is_whole or x.shape != arrays["input_ids"].shape:
            raise ShapeError(
                f"Sample {index} needs {name} as one list of integers, one for each token, but "
                f"has {x.dtype} of shape {x.shape}. Tokenise each text by itself first."
            )
    ids = arrays["input_ids"]
    labels = arrays.get("labels", ids).astype(np.int32)
    for name in arrays.keys() & _MASKS:
        labels = np.where(arrays[name], labels, _IGNORED)
    is_token = arrays.get("attention_mask", np.ones(len(ids))) != 0
    if is_token.sum() > length:
        raise ShapeError(
            f"Sample {index} has {is_token.sum()} tokens, and a row holds {length}. Cut or split "
            "it, or pack longer rows."
        )
    return ids[is_token], labels[is_token]


def _arranged(sizes: list[int], length: int) -> list[list[int]]:
    """The samples of each row. From the longest down, each goes where it leaves the least room."""
    rows: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []
    for index in sorted(np.flatnonzero(sizes).tolist(), key=lambda x: -sizes[x]):
        if (place := bisect.bisect_left(rooms, sizes[index])) == len(rooms):
            rows.append(row := [])
            room = length
        else:
            row = by_room[room := rooms[place]].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
        row.append(index)
        if (room := room - sizes[index]) not in by_room:
            bisect.insort(rooms, room)
        by_room.setdefault(room, []).append(row)
    return rows
