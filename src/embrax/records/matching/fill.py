"""Moving tensors from a source to the devices that a model's leaves are on."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from embrax.core.arrays import Placement, available_dtype
from embrax.core.errors import RecordError, ShapeError
from embrax.core.lazy import Placeholder
from embrax.core.node import Leaf, N, set_leaves
from embrax.core.tracing import is_traced
from embrax.records.matching.casting import cast_checked
from embrax.records.matching.plan import Plan, Read
from embrax.records.source import BLOCK_BYTES, HostArray, Source, aligned_empty

_READERS = 2


def fill(plan: Plan[N], source: Source, progress: bool) -> N:
    values: dict[str, Any] = {}
    pending: collections.deque[tuple[Leaf, Future[HostArray]]] = collections.deque()

    def settle(keep: int) -> None:
        # JAX's default device and 64-bit mode are per thread, so arrays are placed from this one.
        while len(pending) > keep:
            leaf, fetched = pending.popleft()
            values[leaf.path] = place(fetched.result(), leaf)

    shown = tqdm(plan.fills, "Loading", unit="tensor", leave=False, disable=not progress)
    with ThreadPoolExecutor(_READERS) as pool, shown:
        for leaf, reads in shown:
            dtype = available_dtype(leaf.value.dtype)
            if not reads:
                if isinstance(leaf.value, Placeholder):
                    values[leaf.path] = place(np.zeros(leaf.value.shape, dtype), leaf)
            elif (tracer := source.traced(reads[0].key)) is not None:
                values[leaf.path] = (tracer.T if reads[0].transposed else tracer).astype(dtype)
            elif source.is_thread_safe and leaf.value.size * dtype.itemsize >= BLOCK_BYTES:
                pending.append((leaf, pool.submit(_fetch, source, reads, dtype)))
                settle(keep=_READERS)
            else:
                values[leaf.path] = place(_fetch(source, reads, dtype), leaf)
        settle(keep=0)
    return set_leaves(plan.model, values)


def _fetch(source: Source, reads: list[Read], dtype: np.dtype[Any]) -> HostArray:
    """A leaf's values. Casts and comparisons go block by block, so there is no second copy."""
    first, *others = reads

    def cast(key: str, block: HostArray) -> HostArray:
        fix = "Give the model a wider dtype."
        return cast_checked(block, dtype, f"{key} in {source.label}", fix)

    if source.dtypes[first.key] == dtype and not first.transposed:
        result = source.read(first.key)
    else:
        shape = source.shapes[first.key]
        result = aligned_empty(shape[::-1] if first.transposed else shape, dtype)
        as_stored = np.atleast_1d(result.T if first.transposed else result)
        for rows, block in source.blocks(first.key):
            as_stored[rows] = cast(first.key, block)
    for other in others:
        as_stored = np.atleast_1d(result.T if other.transposed else result)
        # Reading to the end first lets a failed checksum, the truer cause, be the error.
        equal = [_same(as_stored[rows], cast(other.key, x)) for rows, x in source.blocks(other.key)]
        if not all(equal):
            raise RecordError(
                f"{source.label} has different values for {first.key} and {other.key}, which are "
                "tied in the model. Load into a model without the tie, or put one in ignore=[...]."
            )
    return result


def _same(first: HostArray, second: HostArray) -> bool:
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)


def _placement(value: Any) -> Placement:
    """Where a leaf was put on purpose. `None` gives an array that mixes with any device."""
    if isinstance(value, Placeholder):
        return value.placement
    if is_traced(value) or (isinstance(value, jax.Array) and not value.committed):
        return None
    return getattr(value, "sharding", None)


def place(array: HostArray, leaf: Leaf) -> jax.Array:
    placement = _placement(leaf.value)
    try:
        if getattr(placement, "is_fully_addressable", True):
            return jax.device_put(array, placement)  # type: ignore[no-any-return]
        return jax.make_array_from_callback(array.shape, placement, lambda index: array[index])
    except ValueError as error:
        raise ShapeError(
            f"{leaf.path} of shape {array.shape} cannot be put on {placement}: {error}"
        ) from None
