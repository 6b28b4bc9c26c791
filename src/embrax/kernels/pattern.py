"""What every form of attention is given: its operands, and which keys each query sees."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.symbolic import is_symbolic, surely_exceeds

_MOST_ROWS = 1024


class Operands(NamedTuple):
    """`(N, H, L, E)`, `(N, G, S, E)`, `(N, G, S, V)`, and what is added to the scores.

    `G` divides `H`. `bias` has four axes that broadcast to `(N, H, L, S)`.
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None = None


class Attended(NamedTuple):
    """The output `(N, H, L, V)`. A weight is `exp(score - peak) / total`, with both `(N, H, L)`."""

    output: Array
    peak: Array
    total: Array


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """The masks and the dropout. Each array has four axes that broadcast to `(N, H, L, S)`."""

    keys: Array | None = None
    """`(N, 1, 1, S)`, false at padding."""
    query_segments: Array | None = None
    key_segments: Array | None = None
    mask: Array | None = None
    """Any other boolean mask."""
    query_words: Array | None = None
    key_words: Array | None = None
    """Odd random int32, `(N, H, L, 1)` and `(1, 1, 1, S)`, from which `kept` draws."""
    is_causal: bool = _static(False)
    window: int | None = _static(None)
    """Only with `is_causal`."""
    keys_lead: bool = _static(False)
    """Whether all padding is known to come after the real keys."""
    scale: float = _static(1.0)
    dropout: float = _static(0.0)

    def seen(self, bias: Array | None, length: int, source: int, lead: Any = 0) -> Array | None:
        """The whole mask, or `None` if there is none. The first query stands at key `lead`."""
        masks: list[Any] = [self.keys, self.mask, None if bias is None else bias != -jnp.inf]
        if self.query_segments is not None:
            masks.append(self.query_segments == self.key_segments)
        if self.is_causal:
            queries, keys = (
                jax.lax.broadcasted_iota(jnp.int32, (1, 1, length, source), axis) for axis in (2, 3)
            )
            masks.append(within(queries + lead - keys, self.window))
        given = [mask for mask in masks if mask is not None]
        return functools.reduce(jnp.logical_and, given) if given else None

    def kept(self, query_words: Any, key_words: Any) -> Any:
        """Which weights dropout keeps. Any block of them can be drawn alone, at little cost.

        The high bits of the products of random odd words are as good as independent.
        """
        return query_words * key_words >= np.int32(min(self.dropout * 2**32, 2**32 - 1) - 2**31)

    def dropout_factors(self, dtype: Any) -> Array:
        """What each weight is multiplied by."""
        gain = dtype.type(1 / (1 - self.dropout) if self.dropout < 1 else 0)
        return jnp.where(self.kept(self.query_words, self.key_words), gain, 0)

    def may_hide_all(self, bias: Array | None, length: int, source: int) -> bool:
        """Whether some query might see no key."""
        runs_out = self.window is not None and not surely_exceeds(source + self.window, length)
        return runs_out or any(x is not None for x in (self.keys, self.mask, bias))

    def ids(self, batch: int, length: int, source: int) -> tuple[Array, Array] | None:
        """`(N, L)` and `(N, S)`, equal where `keys` and the segments allow. Padding is odd."""
        if self.query_segments is not None and self.key_segments is not None:
            queries, keys = 2 * self.query_segments[:, 0, :, 0], 2 * self.key_segments[:, 0, 0]
        elif self.keys is not None:
            queries, keys = (jnp.zeros((batch, size), jnp.int32) for size in (length, source))
        else:
            return None
        return queries, keys if self.keys is None else jnp.where(self.keys[:, 0, 0], keys, 1)


Plain: TypeAlias = Callable[[Operands, Pattern, Any], tuple[Attended, Array]]
"""The definition of attention. It takes `lead` as `Pattern.seen` does, and gives the weights."""


def within(distance: Any, window: int | None) -> Any:
    """Whether a causal query sees the key that lies `distance` before it."""
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def part(tree: Any, axis: int, start: Any, size: int) -> Any:
    """A slice of every array along an axis, except of those that broadcast along it."""

    def cut(x: Array) -> Array:
        return (
            x if x.shape[axis] in (1, size) else jax.lax.dynamic_slice_in_dim(x, start, size, axis)
        )

    return jax.tree.map(cut, tree)


def in_use(operands: Operands, pattern: Pattern) -> tuple[Array | None, Array | None]:
    """Which queries see a key, and which keys are seen, to broadcast against `query` and `key`.

    `None` stands for all. The whole mask is never held.
    """
    query, key, _, bias = operands
    length, source = query.shape[2], key.shape[2]
    if not pattern.may_hide_all(bias, length, source):
        is_cut = pattern.is_causal and not surely_exceeds(length + 1, source)
        return None, (jnp.arange(source) < length).reshape(1, 1, -1, 1) if is_cut else None

    def of_rows(start: Any, rows: int) -> tuple[Array, Array]:
        own, own_bias = part((pattern, bias), 2, start, rows)
        seen: Any = own.seen(own_bias, rows, source, start)
        return seen.any(3, keepdims=True), seen.any(2)[..., None]

    by_query = pattern.query_segments, pattern.mask, bias
    varies = pattern.is_causal or any(x is not None and x.shape[2] != 1 for x in by_query)
    if not varies or is_symbolic(length) or length <= _MOST_ROWS:
        alive, used = of_rows(0, length)
    else:  # The last block overlaps the one before it.
        count, rest = divmod(length, _MOST_ROWS)
        starts = np.minimum(np.arange(count + bool(rest)) * _MOST_ROWS, length - _MOST_ROWS)
        blocks, useds = jax.lax.map(lambda start: of_rows(start, _MOST_ROWS), np.int32(starts))
        alive = jax.lax.collapse(jnp.moveaxis(blocks[:count], 0, 2), 2, 4)
        alive = jnp.concatenate([alive, blocks[-1, :, :, _MOST_ROWS - rest :]], 2)
        used = useds.any(0)
    if used.shape[1] not in (0, 1):
        used = used.reshape(used.shape[0], key.shape[1], -1, *used.shape[2:]).any(2)
    return alive, used


def padded_to(multiple: int, x: Array, axis: int = 2, fill: Any = 0) -> Array:
    """`x` with `fill` after its end, so that `multiple` divides the length of `axis`."""
    widths = [(0, -size % multiple * (i == axis)) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill)
