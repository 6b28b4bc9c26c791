"""Matrix products and convolutions."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.tracing import Equation
from embrax.export.graph import Graph, Inexpressible, Value, held_dtype
from embrax.export.lowering import call, rule


@rule("dot_general")
def _dot(graph: Graph, eqn: Equation, left: Value, right: Value) -> str:
    summed, batch = eqn.params["dimension_numbers"]
    dtype = held_dtype(eqn.types[0].dtype)
    # Left in its shape, a layer's product is fused with what follows it.
    is_by_matrix = not batch[0] and len(right.shape) == 2 and len(summed[1]) == 1

    def matrices(side: int, x: Value) -> str:
        own = [i for i in range(len(x.shape)) if i not in (*summed[side], *batch[side])]
        rows = [[i] for i in own] if is_by_matrix else [own]
        groups = [[i] for i in batch[side]] + ([summed[1], own] if side else [*rows, summed[0]])
        name = graph.transpose(x, [i for group in groups for i in group])
        if any(len(group) != 1 for group in groups):
            name = graph.reshape(name, tuple(math.prod(x.shape[i] for i in g) for g in groups))
        wanted = np.int32 if dtype == np.bool_ else dtype
        return name if held_dtype(x.dtype) == wanted else graph.cast(name, wanted)

    product = graph.op("MatMul", matrices(0, left), matrices(1, right))
    product = graph.cast(product, bool) if dtype == np.bool_ else product
    is_shaped = len(left.shape) == len(right.shape) == len(batch[0]) + 2 and len(summed[0]) == 1
    return product if is_shaped or is_by_matrix else graph.reshape(product, eqn.types[0].shape)


@rule("ragged_dot_general")
def _grouped_dot(graph: Graph, eqn: Equation, rows: Value, matrices: Value, counts: Value) -> str:
    """A mixture of experts: each run of rows meets its own matrix, and spare rows give zeros."""
    numbers, kind = eqn.params["ragged_dot_dimension_numbers"], eqn.types[0]
    summed = [list(axes) for axes in numbers.dot_dimension_numbers[0]]
    if summed != [[1], [1]] or (len(rows.shape), len(matrices.shape)) != (2, 3):
        raise Inexpressible("a ragged_dot_general that is no plain ragged_dot")
    rows, matrices, ends = call(
        graph,
        lambda x, y, n: (x.astype(kind.dtype), y.astype(kind.dtype), n.cumsum()),
        *(rows, matrices, counts),
    )
    start, parts = graph.sizes([0]), []
    for group in range(counts.shape[0]):
        end = graph.cast(graph.op("Gather", ends, graph.sizes([group])), np.int64)
        matrix = graph.op("Gather", matrices, np.int64(group))
        parts.append(graph.op("MatMul", graph.op("Slice", rows, start, end), matrix))
        start = end
    spare = graph.op("Sub", graph.sizes(kind.shape[:1]), start)
    margins = graph.op("Concat", graph.sizes([0, 0]), spare, graph.sizes([0]), axis=0)
    return graph.op("Pad", graph.op("Concat", *parts, axis=0), margins)


@rule("conv_general_dilated")
def _convolution(graph: Graph, eqn: Equation, input: Value, weight: Value) -> Any:
    params, dtype = eqn.params, eqn.types[0].dtype
    if params["batch_group_count"] != 1 or not jnp.issubdtype(dtype, jnp.floating):
        raise Inexpressible("a convolution of integers, or with groups in its batch")
    input_axes, weight_axes, output_axes = params["dimension_numbers"]
    (input,) = call(graph, lambda x: x.transpose(input_axes).astype(dtype), input)
    (weight,) = call(graph, lambda x: x.transpose(weight_axes).astype(dtype), weight)
    padding = params["padding"]
    if max(params["lhs_dilation"]) > 1:
        output = graph.tensor(_transposed(graph, input, weight, params))
    else:
        if not all(isinstance(n, int | np.integer) and n >= 0 for pair in padding for n in pair):
            (input,) = call(graph, lambda x: _padded(x, params["padding"]), input)
            padding = [(0, 0)] * len(padding)
        output = graph.op(
            "Conv",
            input,
            weight,
            kernel_shape=list(map(int, weight.shape[2:])),
            strides=params["window_strides"],
            pads=[pair[side] for side in (0, 1) for pair in padding],
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
    return graph.transpose(output, np.argsort(output_axes).tolist())


def _padded(x: Array, padding: Any) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0)] * 2 + [(a, b, 0) for a, b in padding])


def _transposed(graph: Graph, input: Value, weight: Value, params: Any) -> Value:
    """A convolution over a spaced input: all that `ConvTranspose` gives, cut to size."""
    groups, spacing, gaps = (
        params[name] for name in ("feature_group_count", "lhs_dilation", "rhs_dilation")
    )
    margins = [gap * (size - 1) for gap, size in zip(gaps, weight.shape[2:], strict=True)]

    def mirrored(weight: Array) -> Array:
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        return jnp.flip(lax.collapse(grouped, 0, 2), range(2, weight.ndim))

    def cut(whole: Array) -> Array:
        along = zip(params["padding"], margins, strict=True)
        whole = _padded(whole, [(before - m, after - m) for (before, after), m in along])
        return lax.slice(whole, (0,) * whole.ndim, whole.shape, (1, 1, *params["window_strides"]))

    (kernel,) = call(graph, mirrored, weight)
    name = graph.op("ConvTranspose", input, kernel, strides=spacing, dilations=gaps, group=groups)
    along = zip(input.shape[2:], spacing, margins, strict=True)
    shape = input.shape[0], weight.shape[0], *((n - 1) * step + 1 + m for n, step, m in along)
    return call(graph, cut, Value(name, shape, input.dtype))[0]
