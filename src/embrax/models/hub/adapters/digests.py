"""Checksums and a few rows of an array, taken shard by shard so that none is gathered."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.records.source import HostArray

_LARGEST_ON_HOST = 1 << 18  # Up to here, NumPy is done before XLA has compiled.
_PIECE, _CPU_PIECE = 1 << 22, 1 << 18


def _without_last_bits(x: Any, count: int) -> Any:
    """Rounds to even in integers, since a compiler may drop a cast that is undone at once."""
    bits = x.view(np.uint32)
    bits = bits + np.uint32(2 ** (count - 1) - 1) + (bits >> count & 1)
    return (bits >> count << count).view(np.float32)


def _as_bfloat16(x: Any) -> Any:
    return _without_last_bits(x, 16)


def _as_float16(x: Any, xp: Any) -> Any:
    subnormal = xp.round(x * np.float32(2**24)) * np.float32(2**-24)
    return xp.where(abs(x) < 2**-14, subnormal, _without_last_bits(x, 13))


def _terms(xp: Any, block: Any, starts: Any, shape: tuple[int, ...]) -> list[Any]:
    """For each checksum, integers that depend on their place, and may be added in any order."""
    x, place = block.astype(np.float32), xp.zeros((1,) * block.ndim, np.uint32)
    for axis, size in enumerate(block.shape):
        index = xp.arange(size, dtype=np.uint32) + starts[axis]
        index = index.reshape([size if i == axis else 1 for i in range(block.ndim)])
        place = place * np.uint32(shape[axis]) + index
        x = xp.where(index < shape[0], x, np.float32(0)) if axis == 0 else x
    place = (place ^ place >> 15) * np.uint32(0x9E3779B1)
    factor = (place ^ place >> 15) * np.uint32(0x85EBCA77) | 1

    def terms(values: Any) -> Any:
        # Devices differ in subnormal numbers and in the bits of NaN, and zero has two forms.
        bits = xp.where(abs(values) > 2**-120, values, np.float32(0)).view(np.uint32)
        return (bits ^ bits >> 16) * factor

    if block.dtype == jnp.bfloat16:  # The other three forms repeat these.
        return [terms(x), terms(_as_float16(x, xp))]
    brain, half = _as_bfloat16(x), _as_float16(x, xp)
    return [terms(form) for form in (x, brain, half, _as_float16(brain, xp), _as_bfloat16(half))]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _checksums_in_pieces(block: Any, starts: Any, shape: tuple[int, ...], size: int) -> Any:
    """XLA holds each form in memory, so it gets some rows at a time."""
    rows = min(len(block), max(1, size * len(block) // block.size))
    count, rest = divmod(len(block), rows)

    def piece(first: Any, rows: int) -> list[Any]:
        part = jax.lax.dynamic_slice_in_dim(block, first, rows)
        return _terms(jnp, part, starts.at[0].add(jnp.uint32(first)), shape)

    def add(index: Any, sums: list[Any]) -> list[Any]:
        return list(map(jnp.add, sums, piece(index * rows, rows)))

    pieces = jax.lax.fori_loop(1, count, add, piece(0, rows)), piece(count * rows, rest)
    return sum(jnp.stack([x.sum(dtype=jnp.uint32) for x in terms]) for terms in pieces)


def _blocks(array: Any) -> tuple[list[tuple[list[int], Any]], bool]:
    """This process's parts, each with where it starts, and whether other processes have more."""
    if not isinstance(array, jax.Array):
        return [([0] * array.ndim, array)], False
    shards = array.addressable_shards
    shards = shards[:1] if array.is_fully_replicated else [x for x in shards if not x.replica_id]
    blocks = [([part.start or 0 for part in x.index], x.data) for x in shards]
    return blocks, not (array.is_fully_replicated or array.is_fully_addressable)


def _added_up(part: HostArray) -> HostArray:
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(part)).sum(0, dtype=part.dtype)  # type: ignore[no-any-return]


def _is_for_numpy(block: Any) -> bool:
    return not isinstance(block, jax.Array) or block.size <= _LARGEST_ON_HOST


def checksums(array: Any, shape: tuple[int, ...]) -> list[int]:
    """Of the first `shape[0]` rows in float32, then bfloat16, float16, and each after the other."""
    blocks, is_partial = _blocks(array)
    forms = [0, 0, 1, 1, 1] if array.dtype == jnp.bfloat16 else [0, 1, 2, 3, 4]
    parts = [np.zeros(forms[-1] + 1, np.uint32)]
    for starts, block in blocks:
        offsets = np.array(starts, np.uint32)
        if _is_for_numpy(block):
            with np.errstate(all="ignore"):
                terms = _terms(np, np.asarray(block), offsets, shape)
            parts.append(np.array([x.sum(dtype=np.uint32) for x in terms]))
        else:
            size = _CPU_PIECE if block.device.platform == "cpu" else _PIECE
            parts.append(_checksums_in_pieces(block, offsets, shape, size))
    total: Any = np.sum([np.asarray(x) for x in parts], 0, dtype=np.uint32)
    return (_added_up(total) if is_partial else total)[forms].tolist()  # type: ignore[no-any-return]


def rows_of(array: Any, rows: HostArray) -> HostArray:
    """Those rows in float32, each flattened."""
    blocks, is_partial = _blocks(array)
    found = np.zeros((len(rows), *array.shape[1:]), np.float32)
    for starts, block in blocks:
        local = rows - starts[0]
        is_here = (local >= 0) & (local < len(block))
        taken = (np.asarray(block) if _is_for_numpy(block) else block)[local * is_here]
        columns = [slice(x, x + size) for x, size in zip(starts, block.shape, strict=True)][1:]
        found[:, *columns][is_here] = np.asarray(taken)[is_here]
    found = _added_up(found) if is_partial else found
    return found.reshape(len(rows), math.prod(array.shape[1:]))
