"""Primitives that move elements about, or make them from sizes."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.tracing import Equation
from embrax.export.graph import Graph, Value, held_dtype
from embrax.export.lowering import call, rewrite, rule


@rule("broadcast_in_dim")
def _broadcast(graph: Graph, eqn: Equation, x: Value) -> Value:
    return _placed(graph, x, eqn.params["broadcast_dimensions"], eqn.types[0].shape)


def _placed(graph: Graph, x: Value, axes: Sequence[int], shape: Any) -> Value:
    """`x`, whose axes become `axes` of `shape`, and which is repeated along the others."""
    name = graph.transpose(x.name, np.argsort(axes).tolist())
    if added := [axis for axis in range(len(shape)) if axis not in axes]:
        name = graph.op("Unsqueeze", name, graph.sizes(added))
    whole = {axis for i, axis in enumerate(axes) if i not in x.repeated and x.shape[i] != 1}
    repeated = (axis for axis, size in enumerate(shape) if axis not in whole and size != 1)
    return Value(name, shape, x.dtype, frozenset(repeated))


@rule("iota")
def _iota(graph: Graph, eqn: Equation) -> Value:
    kind, axis = eqn.types[0], eqn.params["dimension"]
    counts = graph.op("Range", np.int64(0), graph.size(kind.shape[axis]), np.int64(1))
    name = graph.rounded(graph.cast(counts, held_dtype(kind.dtype)), kind.dtype)
    return _placed(graph, Value(name, (kind.shape[axis],), kind.dtype), [axis], kind.shape)


@rule("dim_as_value")
def _size(graph: Graph, eqn: Equation) -> str:
    return graph.cast(graph.size(eqn.params["dim"]), eqn.types[0].dtype)


@rule("reshape", "squeeze")
def _reshape(graph: Graph, eqn: Equation, x: Value) -> str:
    order = eqn.params["dimensions"] if eqn.name == "reshape" else None
    return graph.reshape(graph.transpose(x, order or ()), eqn.types[0].shape)


@rule("transpose")
def _transpose(graph: Graph, eqn: Equation, x: Value) -> Value:
    return _placed(graph, x, np.argsort(eqn.params["permutation"]).tolist(), eqn.types[0].shape)


@rule("concatenate")
def _concatenate(graph: Graph, eqn: Equation, *parts: Value) -> str:
    return graph.op("Concat", *parts, axis=eqn.params["dimension"])


@rule("split")
def _split(graph: Graph, eqn: Equation, x: Value) -> list[str]:
    sizes = graph.sizes(eqn.params["sizes"])
    return graph.ops(len(eqn.types), "Split", x, sizes, axis=eqn.params["axis"])


@rewrite("stack")
def _stack(*parts: Array, axis: int) -> Array:
    return jnp.concatenate([jnp.expand_dims(x, axis) for x in parts], axis)


@rewrite("unstack")
def _unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


@rule("tile")
def _tile(graph: Graph, eqn: Equation, x: Value) -> str:
    return graph.op("Tile", x, graph.sizes(eqn.params["reps"]))


@rule("slice")
def _slice(graph: Graph, eqn: Equation, x: Value) -> Any:
    starts, ends = eqn.params["start_indices"], eqn.params["limit_indices"]
    steps = eqn.params["strides"] or (1,) * len(starts)
    cuts = zip(starts, ends, itertools.count(), steps, strict=False)
    cuts = [cut for cut in cuts if (*cut[:2], cut[3]) != (0, x.shape[cut[2]], 1)]  # type: ignore[assignment]
    return graph.op("Slice", x, *map(graph.sizes, zip(*cuts, strict=True))) if cuts else x


def reverse(graph: Graph, x: Any, axes: Sequence[int]) -> str:
    last, beyond = (graph.sizes([n] * len(axes)) for n in (-1, np.iinfo(np.int64).min))
    return graph.op("Slice", x, last, beyond, graph.sizes(axes), last)


@rule("rev")
def _reverse(graph: Graph, eqn: Equation, x: Value) -> Any:
    return reverse(graph, x, axes) if (axes := eqn.params["dimensions"]) else x


@rule("pad")
def _pad(graph: Graph, eqn: Equation, x: Value, fill: Value) -> Any:
    config = eqn.params["padding_config"]
    if all(margins == (0, 0, 0) for margins in config):
        return x
    if x.dtype == np.bool_:
        return call(graph, lambda x, fill: lax.pad(1 * x, 1 * fill, config) > 0, x, fill)
    if any(gap != 0 for _, _, gap in config):
        return call(graph, lambda x, fill: _spaced(x, fill, config), x, fill)
    before, after, _ = zip(*config, strict=True)
    amounts = graph.sizes(before + after)
    if all(isinstance(n, int) and n >= 0 for n in before + after):
        return graph.op("Pad", x, amounts, fill)
    # Pad cannot crop more than the input has, so the cropping comes second.
    padded = graph.op("Pad", x, graph.op("Max", amounts, np.int64(0)), fill)
    starts = graph.op("Max", graph.op("Neg", graph.sizes(before)), np.int64(0))
    ends = graph.op("Add", starts, graph.sizes(eqn.types[0].shape))
    return graph.op("Slice", padded, starts, ends)


def _spaced(x: Array, fill: Array, config: Any) -> Array:
    """`lax.pad`, where the gaps come from padding a new axis."""
    for axis, (_, _, gap) in enumerate(config):
        margins = [(0, gap * (i == axis + 1), 0) for i in range(x.ndim + 1)]
        x = lax.collapse(lax.pad(jnp.expand_dims(x, axis + 1), fill, margins), axis, axis + 2)
    return lax.pad(x, fill, [(before, after - gap, 0) for before, after, gap in config])


@rule("empty", "empty2")
def _empty(graph: Graph, eqn: Equation) -> Value:
    return _placed(graph, graph.constant(np.zeros((), eqn.types[0].dtype)), [], eqn.types[0].shape)
