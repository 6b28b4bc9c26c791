"""Batches of samples whose named fields are ragged on their first axis."""

import array
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from embrax.core.errors import ConfigError, ShapeError
from embrax.data.collate import (
    Collate,
    as_tree,
    checked,
    collate,
    flatten_sample,
    row_to_numpy,
    structures_differ,
)
from embrax.data.fields import find_fields
from embrax.data.widths import Seen, Shape, choose_shapes, narrowest

MEASURED = 512
"""How many samples are read to choose the widths, where reading all may be slow."""


def _holds(dtype: np.dtype[Any], value: Any) -> bool:
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    limits: Any = jnp.finfo if is_float else jnp.iinfo
    if is_float:
        return not math.isfinite(value) or abs(value) <= float(limits(dtype).max)
    low, high = (0, 1) if dtype.kind == "b" else (limits(dtype).min, limits(dtype).max)
    return bool(low <= value <= high and value == int(value))


@dataclasses.dataclass
class _Field:
    """A padded field. Its dtype and further axes are learnt from rows that are not empty."""

    name: str
    value: Any
    dtype: np.dtype[Any] | None = None
    tail: Shape | None = None
    shown_by: int | None = None
    """The first sample in which the field was not empty."""

    def length(self, row: Any, index: int) -> int:
        try:
            if not isinstance(row, str | bytes | dict):
                return len(row)
        except TypeError:
            pass
        raise ShapeError(
            f"{self.name} is {row!r:.40} in sample {index}, which has no axis to pad. "
            "Make it a list or an array of numbers, or leave it out of pad."
        )

    def learn(self, row: Any, index: int) -> NDArray[Any]:
        values = row_to_numpy(row, self.name, index)
        if not len(values):
            # An empty list has no dtype, and np.array([]) a false one, so other rows overrule it.
            if self.dtype is None and not isinstance(row, list | tuple):
                self.dtype, self.tail = values.dtype, values.shape[1:]
            return values
        if self.shown_by is None:
            self.dtype, self.tail, self.shown_by = None, values.shape[1:], index
        if values.shape[1:] != self.tail:
            raise ShapeError(
                f"{self.name} has steps of shape {values.shape[1:]} in sample {index}, but "
                f"{self.tail} in sample {self.shown_by}. pad evens out the first axis only: put "
                "the ragged axis first, or pass a collate_fn= instead of pad."
            )
        if self.dtype is None or values.dtype != self.dtype:
            if values.dtype.kind in "OSUMm" or values.dtype.names:
                raise ShapeError(
                    f"{self.name} has dtype {values.dtype} in sample {index}, but only numbers can "
                    "be padded. Encode it in the dataset."
                )
            self.dtype = np.result_type(values.dtype, self.dtype or values.dtype)
        return values

    def checked_dtype(self) -> np.dtype[Any]:
        dtype = np.asarray(self.value).dtype if self.dtype is None else self.dtype
        if not _holds(dtype, self.value):
            raise ConfigError(
                f"pad fills {self.name} with {self.value!r}, which its dtype {dtype} cannot hold. "
                "Choose another value, or convert the field to a dtype that holds this one."
            )
        return dtype

    def padded(self, rows: Sequence[Any], indices: Sequence[int], width: int) -> NDArray[Any]:
        field = dataclasses.replace(self)  # No batch may depend on those read before it.
        arrays = [field.learn(row, index) for row, index in zip(rows, indices, strict=True)]
        batch = np.full((len(rows), width, *(field.tail or ())), self.value, field.checked_dtype())
        for target, values in zip(batch, arrays, strict=True):
            if len(values):
                target[: len(values)] = values
        return batch


class Padding:
    """What measuring some numbered samples showed: their fields, and the shapes to pad them to.

    Every sample's lengths are taken, and every `stride`-th sample is checked in full.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        collate_fn: Collate | None,
        samples: Iterable[tuple[int, Any]],
        stride: int = 1,
    ) -> None:
        self._collate_fn = collate_fn
        lengths = array.array("q")
        for count, (index, sample) in enumerate(samples):
            if not count:
                self._begin(values, index, sample)
            parts, is_checked = self._parts(sample, index), count % stride == 0
            for place, field in self._fields.items():
                lengths.append(field.length(parts[place], index))
                if is_checked or (field.shown_by is None and lengths[-1]):
                    field.learn(parts[place], index)
            if is_checked and collate_fn is None:
                for place in self._others:
                    self._stacked(place, [parts[place]], [index])
        for field in self._fields.values():
            field.checked_dtype()
        self._lengths = np.array(lengths, np.int64).reshape(-1, len(self._fields))

    def _begin(self, values: Mapping[str, Any], index: int, sample: Any) -> None:
        self._structure, self._paths, by_place = find_fields(sample, values)
        self._fields = {
            place: _Field("sample" + jax.tree_util.keystr(self._paths[place]), value)
            for place, value in by_place.items()
        }
        self._others = [place for place in range(len(self._paths)) if place not in by_place]
        self._first_index, self._first = index, self._parts(sample, index)

    def choose_shapes(self, seen: Seen, batch_size: int, shuffle: bool) -> None:
        self._shapes = choose_shapes(self._lengths, seen, batch_size, shuffle)
        del self._lengths

    def _parts(self, sample: Any, index: int) -> list[Any]:
        try:
            parts: list[Any] = self._structure.flatten_up_to(
                sample if type(sample) in (dict, tuple, list) else as_tree(sample)
            )
        except ValueError:
            first = self._structure.unflatten(self._first)
            found = flatten_sample(sample)[1], flatten_sample(first)[1]
            raise structures_differ((), found, (index, self._first_index)) from None
        return parts

    def _stacked(self, place: int, column: Sequence[Any], indices: Sequence[int]) -> Any:
        """Stacking below the first sample finds a ragged field even in batches of one."""
        column, indices = [self._first[place], *column], [self._first_index, *indices]
        return jax.tree.map(lambda x: x[1:], collate(column, indices, self._paths[place]))

    def batch(
        self, samples: Sequence[Any], indices: Sequence[int], own: slice, is_widest: bool
    ) -> Any:
        """The `own` rows of a batch, in the shape that all its `samples` need."""
        rows = [self._parts(sample, index) for sample, index in zip(samples, indices, strict=True)]
        longest = [
            max(field.length(row[place], index) for row, index in zip(rows, indices, strict=True))
            for place, field in self._fields.items()
        ]
        shape = narrowest(self._shapes[-1:] if is_widest else self._shapes, longest)
        columns: list[Any] = list(zip(*rows[own], strict=True))
        for (place, field), width in zip(self._fields.items(), shape, strict=True):
            columns[place] = field.padded(columns[place], indices[own], width)
        if self._collate_fn is not None:
            padded = [self._structure.unflatten(row) for row in zip(*columns, strict=True)]
            return checked(self._collate_fn(padded))
        for place in self._others:
            columns[place] = self._stacked(place, columns[place], indices[own])
        return checked(self._structure.unflatten(columns))
