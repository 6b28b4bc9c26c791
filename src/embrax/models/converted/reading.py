"""What a converted graph's attention and recurrences know of the call that runs them."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.core.forward.faults import require_valid
from embrax.interop.runtime.table import torch_rule


class Seen(NamedTuple):
    """The tokens `(batch, slots)` that a cache has read. `used` is false at padding."""

    ids: Array
    used: Array
    length: Array

    @classmethod
    def empty(cls, batch_size: int, slots: int) -> Self:
        ids = jnp.zeros((batch_size, slots), jnp.int32)
        return cls(ids, jnp.zeros(ids.shape, bool), jnp.zeros((), jnp.int32))

    def positions(self, tokens: int, mask: Array | None) -> Array:
        return nn.KVCache(self.ids, self.ids, self.used, self.length).positions(tokens, mask)

    def extended(self, ids: Array, mask: Array) -> Self:
        end, slots = self.length + ids.shape[1], self.ids.shape[1]
        message = f"The cache's {slots} slots have no room for {{}} tokens."
        require_valid(end <= slots, end, message, ex.ShapeError)
        written = (
            jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), self.length, 1)
            for old, new in ((self.ids, ids), (self.used, mask))
        )
        return type(self)(next(written), next(written), end)

    @property
    def places(self) -> Array:
        """Where each slot would stand in transformers' batch, which has no column of padding."""
        return jnp.maximum(self.used.any(0).cumsum(dtype=jnp.int32) - 1, 0)

    def last_places(self, tokens: int) -> Array:
        return jax.lax.dynamic_slice_in_dim(self.places, self.length - tokens, tokens)


class Kept(NamedTuple):
    """What one operator keeps: of the tokens so far, or else of the encoder's output."""

    of_tokens: Any = None
    of_encoder: Any = None


@dataclasses.dataclass
class Reading:
    """One pass over tokens.

    With a cache, `seen` has the new tokens already, and `mask` says which of those count. Each
    operator that keeps something takes its item from `held`, and puts the next into `kept`. A pass
    with `kept` alone shows what there is to keep.
    """

    has_padding: bool = True
    documents: Array | None = None
    seen: Seen | None = None
    mask: Array | None = None
    held: Iterator[Any] | None = None
    kept: list[Any] | None = None

    def of_block(self, held: Sequence[Any] | None) -> "Reading":
        return dataclasses.replace(self, held=None if held is None else iter(held), kept=[])

    def take(self) -> Any:
        return None if self.held is None else next(self.held)

    def keep(self, item: Any) -> None:
        if self.kept is not None:
            self.kept.append(item)


_current: contextvars.ContextVar[Reading | None] = contextvars.ContextVar("reading", default=None)


def current_reading() -> Reading:
    return _current.get() or Reading()


@contextlib.contextmanager
def reading_as(reading: Reading) -> Iterator[Reading]:
    token = _current.set(reading)
    try:
        yield reading
    finally:
        _current.reset(token)


@torch_rule("embrax.counted_on")
def _counted_on(numbers: Array) -> Array:
    """A graph's `arange` over its tokens, which with a cache goes on from those before."""
    if (seen := current_reading().seen) is None:
        return numbers
    return numbers[0] + seen.last_places(len(numbers)).astype(numbers.dtype)


@torch_rule("embrax.rows_for_tokens")
def _rows_for_tokens(first_rows: Array, table: Array, axis: int, start: int) -> Array:
    """Likewise a slice of a table of positions."""
    if (seen := current_reading().seen) is None:
        return first_rows
    return jnp.take(table, start + seen.last_places(first_rows.shape[axis]), axis)
