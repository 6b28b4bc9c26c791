"""The three GPU kernels of `flash.py`. Each holds one block, and loops over the tiles beside it.

A kernel reads whole arrays by name. Queries, keys and values are `(N, length, heads, size)`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from embrax.kernels.pattern import Pattern, within

_LOWEST = np.finfo(np.float32).min


def _dot(a: Array, b: Array) -> Array:
    return jax.lax.dot(a, b, precision="default", preferred_element_type=jnp.float32)


@dataclasses.dataclass(frozen=True)
class Tiles:
    """One kernel's view of the scores. With `is_turned`, a tile has its keys on the first axis."""

    refs: dict[str, Any]
    pattern: Pattern
    rows: int
    columns: int
    is_turned: bool
    exp2: Callable[[Array], Array]
    place: tuple[Any, Any, Any]
    """The kernel's own block, head and example."""

    @property
    def unit(self) -> float:
        """Scores are held times this, to save a product. A bias might overflow it."""
        return 1.0 if "bias" in self.refs else math.log2(math.e)

    def exp(self, x: Array) -> Array:
        return self.exp2(x * np.float32(math.log2(math.e)) if "bias" in self.refs else x)

    def at(self, name: str, block: Any, is_key: bool) -> tuple[Any, ...]:
        """The index of a block in an array of vectors, or in one of numbers `(N, H, length)`."""
        ref, (_, head, example) = self.refs[name], self.place
        size = self.columns if is_key else self.rows
        span, heads = pl.ds(block * size, size), self.refs["query"].shape[2]
        if ref.ndim == 4:
            return example, span, jax.lax.div(head, np.int32(heads // ref.shape[2])), slice(None)
        return example if ref.shape[0] > 1 else 0, head if ref.shape[1] > 1 else 0, span

    def of_queries(self, name: str, block: Any) -> Any:
        value = self.refs[name][self.at(name, block, False)]
        return value if value.ndim == 2 else jnp.expand_dims(value, int(not self.is_turned))

    def of_keys(self, name: str, block: Any) -> Any:
        value = self.refs[name][self.at(name, block, True)]
        return value if value.ndim == 2 else jnp.expand_dims(value, int(self.is_turned))

    def pairs(self, of_queries: Array, of_keys: Array) -> Array:
        return _dot(of_keys, of_queries.T) if self.is_turned else _dot(of_queries, of_keys.T)

    def scores(self, query: Array, key: Array, row: Any, column: Any, is_masked: bool) -> Array:
        pattern = self.pattern
        scores = self.pairs(query, key) * np.float32(pattern.scale * self.unit)
        if "bias" in self.refs:
            scores += self._bias(row, column)
        masks = []
        if is_masked and "key_ids" in self.refs:
            masks.append(self.of_queries("query_ids", row) == self.of_keys("key_ids", column))
        if is_masked and pattern.is_causal:
            queries, keys = (
                jax.lax.broadcasted_iota(jnp.int32, scores.shape, int(is_second))
                for is_second in (self.is_turned, not self.is_turned)
            )
            lead = row * self.rows - column * self.columns
            masks.append(within(queries - keys + lead, pattern.window))
        for mask in masks:
            scores = jnp.where(mask, scores, np.float32(-np.inf))
        return scores

    def _bias(self, row: Any, column: Any) -> Array:
        ref, (_, head, example) = self.refs["bias"], self.place
        lead = example if ref.shape[0] > 1 else 0, head if ref.shape[1] > 1 else 0
        keys = pl.ds(column * self.columns, self.columns)
        if ref.shape[2] == 1:
            return jnp.expand_dims(ref[*lead, 0, keys], int(self.is_turned)).astype(jnp.float32)
        tile: Array = ref[*lead, pl.ds(row * self.rows, self.rows), keys].astype(jnp.float32)
        return tile.T if self.is_turned else tile

    def dropped(self, tile: Array, row: Any, column: Any) -> Array:
        """Zeroes what dropout drops. The kernels scale their results instead of the tiles."""
        if not self.pattern.dropout:
            return tile
        words = self.of_queries("query_words", row), self.of_keys("key_words", column)
        return jnp.where(self.pattern.kept(*words), tile, np.float32(0))

    def weights(self, scores: Array, row: Any) -> Array:
        weights = self.exp(scores - self.of_queries("peak", row))
        return weights * self.of_queries("share", row) if "share" in self.refs else weights

    def loop(self, body: Callable[[bool, Any, Any], Any], carry: Any) -> Any:
        """Runs `body(is_masked, tile, carry)` on the tiles that the block sees any of."""
        ref, (block, _, example) = self.refs["bounds"], self.place
        first, start, stop, last = (
            ref[example if ref.shape[0] > 1 else 0, block, i] for i in range(4)
        )
        carry = jax.lax.fori_loop(start, stop, functools.partial(body, False), carry)
        if not self.pattern.is_causal and "key_ids" not in self.refs:
            return carry

        def around(tile: Any, carry: Any) -> Any:
            return body(True, jnp.where(tile < start, tile, tile + stop - start), carry)

        return jax.lax.fori_loop(first, last - (stop - start), around, carry)

    def store(self, name: str, value: Array) -> None:
        ref = self.refs[name]
        ref[self.at(name, self.place[0], self.is_turned)] = value.astype(ref.dtype)


def attend(tiles: Tiles) -> None:
    """Writes `output`, `peak` and `total` for a block of queries."""
    row = tiles.place[0]
    query = tiles.of_queries("query", row)

    def body(is_masked: bool, column: Any, carry: Any) -> Any:
        output, old, total = carry
        scores = tiles.scores(query, tiles.of_keys("key", column), row, column, is_masked)
        peak = jnp.maximum(old, scores.max(1))
        weights, fade = tiles.exp(scores - peak[:, None]), tiles.exp(old - peak)
        kept = tiles.dropped(weights, row, column).astype(query.dtype)
        output = output * fade[:, None] + _dot(kept, tiles.of_keys("value", column))
        return output, peak, total * fade + weights.sum(1)

    zeros = jnp.zeros((tiles.rows, tiles.refs["value"].shape[3]), jnp.float32)
    start = zeros, jnp.full(tiles.rows, _LOWEST), jnp.zeros(tiles.rows, jnp.float32)
    output, peak, total = tiles.loop(body, start)
    peak = jnp.where(total == 0, np.float32(0), peak)
    total = jnp.where(total == 0, np.float32(1), total)
    tiles.store("output", output * (np.float32(1 / (1 - tiles.pattern.dropout)) / total)[:, None])
    tiles.store("peak", peak / np.float32(tiles.unit))
    tiles.store("total", total)


def pull_queries(tiles: Tiles) -> None:
    """Writes `of_query` for a block of queries, and the `drift` that softmax subtracts."""
    row, survival = tiles.place[0], np.float32(1 - tiles.pattern.dropout)
    query, cotangent, output = (tiles.of_queries(x, row) for x in ("query", "cotangent", "output"))
    drift = (cotangent.astype(jnp.float32) * output.astype(jnp.float32)).sum(1) * survival

    def body(is_masked: bool, column: Any, pulled: Array) -> Array:
        key = tiles.of_keys("key", column)
        weights = tiles.weights(tiles.scores(query, key, row, column, is_masked), row)
        slopes = tiles.dropped(tiles.pairs(cotangent, tiles.of_keys("value", column)), row, column)
        return pulled + _dot((weights * (slopes - drift[:, None])).astype(key.dtype), key)

    pulled = tiles.loop(body, jnp.zeros(query.shape, jnp.float32))
    tiles.store("of_query", pulled * (np.float32(tiles.pattern.scale) / survival))
    tiles.store("drift", drift)


def pull_keys(tiles: Tiles) -> None:
    """Writes `of_key` and `of_value` for a block of keys, and one query head."""
    column, survival = tiles.place[0], np.float32(1 - tiles.pattern.dropout)
    key, value = tiles.of_keys("key", column), tiles.of_keys("value", column)

    def body(is_masked: bool, row: Any, carry: Any) -> Any:
        query, cotangent = tiles.of_queries("query", row), tiles.of_queries("cotangent", row)
        weights = tiles.weights(tiles.scores(query, key, row, column, is_masked), row)
        kept = tiles.dropped(weights, row, column)
        of_value = carry[1] + _dot(kept.astype(key.dtype), cotangent)
        slopes = kept * tiles.pairs(cotangent, value) - weights * tiles.of_queries("drift", row)
        return carry[0] + _dot(slopes.astype(key.dtype), query), of_value

    of_key, of_value = tiles.loop(
        body, tuple(jnp.zeros(x.shape, jnp.float32) for x in (key, value))
    )
    tiles.store("of_key", of_key * (np.float32(tiles.pattern.scale) / survival))
    tiles.store("of_value", of_value * (1 / survival))
