"""Gathers and scatters. The axes that they index are joined into one, which ONNX can index."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.tracing import Equation
from embrax.export.graph import Graph, Inexpressible, Shape, Value
from embrax.export.lowering import call, rewrite, rule

_REDUCTIONS = {"": "none", "add": "add", "mul": "mul", "min": "min", "max": "max"}


class _Windows(NamedTuple):
    """Windows of `sizes` in an array of `shape`, described as `lax.gather` does."""

    shape: Shape
    sizes: Shape
    numbers: lax.GatherDimensionNumbers

    @property
    def indexed(self) -> list[int]:
        """The array's axes that a window does not simply cover."""
        numbers = self.numbers
        moved = {*numbers.start_index_map, *numbers.operand_batching_dims}
        moved |= set(numbers.collapsed_slice_dims)
        return [i for i, size in enumerate(self.shape) if i in moved or size != self.sizes[i]]

    @property
    def covered(self) -> list[int]:
        return [i for i in range(len(self.shape)) if i not in self.indexed]

    @property
    def places(self) -> dict[int, int]:
        """Where each axis of a window stands among the gathered array's axes."""
        gone = *self.numbers.collapsed_slice_dims, *self.numbers.operand_batching_dims
        kept = [i for i in range(len(self.shape)) if i not in gone]
        return dict(zip(kept, self.numbers.offset_dims, strict=True))

    def order(self, rank: int, lead: int) -> list[int]:
        """The gathered array's axes as ONNX has them, where `lead` covered axes come first."""
        batch = [i for i in range(rank) if i not in self.numbers.offset_dims]
        inner = [self.places[i] for i in self.indexed if i in self.places]
        covered = [self.places[i] for i in self.covered]
        return covered[:lead] + batch + inner + covered[lead:]

    def joined(self, array: Array, lead: int) -> Array:
        order = self.covered[:lead] + self.indexed + self.covered[lead:]
        sizes = [self.shape[i] for i in self.covered]
        sizes.insert(lead, math.prod(self.shape[i] for i in self.indexed))
        return array.transpose(order).reshape(sizes)

    def positions(self, starts: Array) -> tuple[Array, Array]:
        """Each element's position along the joined axis, and whether its window is in bounds."""
        numbers, spanning = self.numbers, [i for i in self.indexed if i in self.places]
        shape = *starts.shape[:-1], *(self.sizes[i] for i in spanning)
        counted = {axis: starts.ndim - 1 + i for i, axis in enumerate(spanning)}
        batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        counted.update(zip(*batching, strict=True))
        starts = starts if starts.dtype == np.int64 else starts.astype(jnp.int32)
        position, is_inside = jnp.zeros(shape, starts.dtype), jnp.ones(shape, bool)
        for axis in self.indexed:
            position = position * jnp.asarray(self.shape[axis], starts.dtype)
            if axis in numbers.start_index_map:
                start = lax.index_in_dim(starts, numbers.start_index_map.index(axis), -1, False)
                start = start.reshape(start.shape + (1,) * len(spanning))
                last = jnp.asarray(self.shape[axis] - self.sizes[axis], starts.dtype)
                position += jnp.clip(start, 0, last)
                is_inside &= (start >= 0) & (start <= last)
            if axis in counted:
                position += lax.broadcasted_iota(starts.dtype, shape, counted[axis])
        return position, is_inside


@rule("gather")
def _gather(graph: Graph, eqn: Equation, array: Value, starts: Value) -> list[Value]:
    params, shape = eqn.params, eqn.types[0].shape
    windows = _Windows(array.shape, params["slice_sizes"], params["dimension_numbers"])
    lead = min(windows.indexed, default=0)
    order = windows.order(len(shape), lead)
    (table,) = call(graph, lambda x: windows.joined(x, lead), array)
    positions, is_inside = call(graph, windows.positions, starts)
    taken = graph.op("Gather", table, positions, axis=lead)

    def arranged(taken: Array, is_inside: Array) -> Array:
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            axes = range(lead, lead + is_inside.ndim)
            is_inside = lax.broadcast_in_dim(is_inside, taken.shape, axes)
            taken = lax.select(is_inside, taken, lax.full_like(taken, params["fill_value"]))
        return taken.transpose(np.argsort(order).tolist())

    return call(
        graph, arranged, Value(taken, tuple(shape[i] for i in order), array.dtype), is_inside
    )


@rule("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(graph: Graph, eqn: Equation, array: Value, starts: Value, updates: Value) -> Any:
    given = eqn.params["dimension_numbers"]
    gone = *given.inserted_window_dims, *given.operand_batching_dims
    spans = (updates.shape[i] for i in given.update_window_dims)
    sizes = tuple(1 if i in gone else next(spans) for i in range(len(array.shape)))
    windows = _Windows(array.shape, sizes, lax.GatherDimensionNumbers(*given))
    axes = windows.indexed + windows.covered

    def prepared(array: Array, starts: Array, updates: Array) -> tuple[Array, Array, Array]:
        table, (positions, is_inside) = windows.joined(array, 0), windows.positions(starts)
        if eqn.params["mode"] != lax.GatherScatterMode.CLIP:
            positions = jnp.where(is_inside, positions, table.shape[0])
        # What is out of bounds goes to one more row, which is then cut off.
        table = jnp.pad(table, [(0, 1)] + [(0, 0)] * (table.ndim - 1))
        updates = updates.transpose(windows.order(updates.ndim, 0))
        dtype = jnp.int32 if array.dtype == bool else array.dtype
        return table.astype(dtype), positions[..., None], updates.astype(dtype)

    def restored(table: Array) -> Array:
        whole = table[:-1].reshape([array.shape[i] for i in axes])
        return whole.transpose(np.argsort(axes).tolist()).astype(array.dtype)

    table, positions, rows = call(graph, prepared, array, starts, updates)
    reduction = _REDUCTIONS[eqn.name.partition("-")[2]]
    if reduction == "none" and eqn.params["update_jaxpr"] is not None:
        raise Inexpressible("a scatter that applies a function")
    name = graph.op("ScatterND", table, graph.cast(positions, np.int64), rows, reduction=reduction)
    return call(graph, restored, Value(graph.rounded(name, table.dtype), table.shape, table.dtype))


@rewrite("scatter-sub")
def _scatter_subtract(array: Array, starts: Array, updates: Array, **params: Any) -> Array:
    return lax.scatter_add(
        array, starts, -updates, params["dimension_numbers"], mode=params["mode"]
    )


@rule("dynamic_slice")
def _dynamic_slice(graph: Graph, eqn: Equation, array: Value, *starts: Value) -> Any:
    if not starts:
        return array
    sizes = eqn.types[0].shape
    first = graph.op("Concat", *(graph.reshape(x, (1,)) for x in starts), axis=0)
    last = graph.sizes(n - size for n, size in zip(array.shape, sizes, strict=True))
    first = graph.op("Min", graph.op("Max", graph.cast(first, np.int64), np.int64(0)), last)
    return graph.op("Slice", array, first, graph.op("Add", first, graph.sizes(sizes)))


@rewrite("dynamic_update_slice")
def _dynamic_update(array: Array, update: Array, *starts: Array) -> Array:
    axes = tuple(i for i in range(array.ndim) if array.shape[i] != update.shape[i])
    if not axes:
        return update
    numbers = lax.ScatterDimensionNumbers(tuple(range(array.ndim)), (), axes)
    return lax.scatter(array, jnp.stack([starts[i] for i in axes]), update, numbers, mode="clip")
