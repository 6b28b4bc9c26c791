"""Reductions over axes and over windows, running totals, and sorting."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.tracing import Equation
from embrax.export.graph import Graph, Inexpressible, Value, held_dtype
from embrax.export.lowering import call, rewrite, rule
from embrax.kernels.window import lowest

_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
}
_RUNNING: dict[str, Any] = {
    "cummax": lax.max,
    "cummin": lax.min,
    "cumprod": lax.mul,
    "cumlogsumexp": jnp.logaddexp,
}


def _numbers(graph: Graph, x: Value) -> Any:
    return graph.cast(x, np.int32) if x.dtype == np.bool_ else x


@rule(*_REDUCTIONS)
def _reduce(graph: Graph, eqn: Equation, x: Value) -> Any:
    if not (axes := eqn.params["axes"]):
        return x
    name = graph.op(_REDUCTIONS[eqn.name], _numbers(graph, x), graph.sizes(axes), keepdims=0)
    return graph.cast(name, bool) if x.dtype == np.bool_ else name


@rule("reduce_or", "reduce_and")
def _any_or_all(graph: Graph, eqn: Equation, x: Value) -> Any:
    if x.dtype != np.bool_:
        raise Inexpressible("a reduction of the bits of integers")
    axes = eqn.params["axes"]
    if eqn.name == "reduce_or":
        return call(graph, lambda x: x.sum(axes, jnp.int32) > 0, x)
    return call(graph, lambda x: (~x).sum(axes, jnp.int32) == 0, x)


@rule("argmax", "argmin")
def _place_of_extreme(graph: Graph, eqn: Equation, x: Value) -> str:
    operator, (axis,) = "ArgMax" if eqn.name == "argmax" else "ArgMin", eqn.params["axes"]
    place = graph.op(operator, _numbers(graph, x), axis=axis, keepdims=0)
    return graph.cast(place, held_dtype(eqn.types[0].dtype))


@rule("cumsum")
def _running_sum(graph: Graph, eqn: Equation, x: Value) -> str:
    return graph.op("CumSum", x, np.int64(eqn.params["axis"]), reverse=int(eqn.params["reverse"]))


@rule(*_RUNNING)
def _running(graph: Graph, eqn: Equation, x: Value) -> list[Value]:
    axis, reverse = eqn.params["axis"], eqn.params["reverse"]

    def step(carry: tuple[Array, Array], row: Array) -> tuple[Any, Array]:
        total = jnp.where(carry[1], row, _RUNNING[eqn.name](carry[0], row))
        return (total, False), total

    def scanned(x: Array) -> Array:
        rows = jnp.moveaxis(x, axis, 0)
        return jnp.moveaxis(lax.scan(step, (rows[0], True), rows, reverse=reverse)[1], 0, axis)  # type: ignore[arg-type]

    return call(graph, scanned, x)


@rule("top_k")
def _top(graph: Graph, eqn: Equation, x: Value) -> list[str]:
    count, axis = graph.sizes([eqn.params["k"]]), eqn.params.get("axis", -1)
    values, places = graph.ops(2, "TopK", x, count, axis=axis)
    return [values, graph.cast(places, eqn.types[1].dtype)]


@rule("sort")
def _sort(graph: Graph, eqn: Equation, *arrays: Value) -> list[str]:
    """`TopK` is stable, so sorting by each key in turn, from the last, sorts by them all."""
    axis = eqn.params["dimension"]
    count, names = graph.sizes([arrays[0].shape[axis]]), list(map(graph.tensor, arrays))
    for key in reversed(range(eqn.params["num_keys"])):
        keys = _numbers(graph, Value(names[key], arrays[key].shape, arrays[key].dtype))
        places = graph.ops(2, "TopK", keys, count, axis=axis, largest=0)[1]
        names = [graph.op("GatherElements", name, places, axis=axis) for name in names]
    return names


def _combiner(jaxpr: Any, consts: Any) -> Any:
    """A reduction's function of two lists of scalars, as one of two lists of arrays."""

    def combine(first: list[Array], second: list[Array]) -> Any:
        run = functools.partial(jax.core.eval_jaxpr, getattr(jaxpr, "jaxpr", jaxpr), consts)
        return functools.reduce(lambda fn, _: jax.vmap(fn), first[0].shape, run)(*first, *second)

    return combine


@rewrite("reduce")
def _reduce_by_function(*operands: Array, jaxpr: Any, dimensions: Any, **_: Any) -> Any:
    count, combine = len(operands) // 2, _combiner(jaxpr, getattr(jaxpr, "consts", ()))
    rank = len(dimensions)
    rows = [
        lax.collapse(jnp.moveaxis(x, dimensions, range(rank)), 0, rank) for x in operands[:count]
    ]
    first = [jnp.broadcast_to(x, rows[0].shape[1:]) for x in operands[count:]]
    return lax.scan(lambda total, row: (combine(total, row), None), first, rows)[0]


def _taps(graph: Graph, eqn: Equation, x: Value, fill: Value) -> list[Value]:
    """What each position of a sliding window sees. Each array has the result's shape."""
    params, shape, taps = eqn.params, eqn.types[0].shape, []
    along = zip(params["padding"], params["base_dilation"], strict=True)
    margins, steps = [(*pair, gap - 1) for pair, gap in along], params["window_strides"]
    (padded,) = call(graph, lambda x, fill: lax.pad(x, fill, margins), x, fill)
    for tap in itertools.product(*map(range, params["window_dimensions"])):
        starts = np.multiply(tap, params["window_dilation"]).tolist()
        ends = [start + n * step for start, n, step in zip(starts, shape, steps, strict=True)]
        cut = map(graph.sizes, (starts, ends, range(len(shape)), steps))
        taps.append(Value(graph.op("Slice", padded, *cut), shape, x.dtype))
    return taps


@rule("reduce_window")
def _windows_by_function(graph: Graph, eqn: Equation, *operands: Value) -> list[Value]:
    count, combine = len(operands) // 2, _combiner(eqn.params["jaxpr"], eqn.params["consts"])
    fills, shape = operands[count:], eqn.types[0].shape
    total = call(graph, lambda *fills: [jnp.broadcast_to(x, shape) for x in fills], *fills)
    taps = (_taps(graph, eqn, x, fill) for x, fill in zip(operands, fills, strict=False))
    for tap in zip(*taps, strict=True):
        total = call(graph, lambda *xs: combine(xs[:count], xs[count:]), *total, *tap)
    return total


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _pool(graph: Graph, eqn: Equation, x: Value) -> Any:
    params, shape, kind = eqn.params, eqn.types[0].shape, eqn.name.rpartition("_")[2]
    names = "window_dimensions", "window_strides", "window_dilation", "padding"
    settings = list(zip(*(params[name] for name in names), strict=True))
    axes = [i for i, setting in enumerate(settings) if setting != (1, 1, 1, (0, 0))]
    others = [i for i in range(len(shape)) if i not in axes]
    is_pool = (
        kind != "min"
        and x.dtype == np.float32
        and 1 <= len(axes) <= 3
        and max(params["base_dilation"]) == 1
        and all(isinstance(n, int) and 0 <= n < size for size, *_, pair in settings for n in pair)
    )
    if not is_pool:
        floor = lowest(x.dtype)
        ceiling = np.inf if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).max
        fill, combine = {"sum": (0, lax.add), "max": (floor, lax.max), "min": (ceiling, lax.min)}[
            kind
        ]
        taps = _taps(graph, eqn, x, graph.constant(np.array(fill, x.dtype)))
        return call(graph, lambda *taps: functools.reduce(combine, taps), *taps)
    # ONNX's pools take a batch axis, a channel axis, and then those that the window moves along.
    name, order = graph.transpose(x, others + axes), np.argsort(others + axes).tolist()
    if len(others) != 2:
        lead = math.prod(x.shape[i] for i in others), 1
        name = graph.reshape(name, (*lead, *(x.shape[i] for i in axes)))
    kernel, strides, dilations, padding = zip(*(settings[i] for i in axes), strict=True)
    pads = [pair[side] for side in (0, 1) for pair in padding]
    options = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    if kind == "max":
        name = graph.op("MaxPool", name, **options)
    else:
        name = graph.op("AveragePool", name, count_include_pad=1, **options)
        name = graph.op("Mul", name, np.float32(math.prod(kernel)))
    if len(others) != 2:
        name = graph.reshape(name, tuple(shape[i] for i in others + axes))
    return graph.transpose(name, order)
