"""Calls, branches and loops, and the primitives that mean nothing outside JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from embrax.core.tracing import Equation, scan_operands
from embrax.export.graph import Body, Graph, Inexpressible, Value, held_dtype
from embrax.export.lowering import call, lower, rule, type_of
from embrax.export.rules.shapes import reverse


@rule("copy", "copy_p", "device_put", "name", "optimization_barrier", "stop_gradient")
@rule("reshard", "sharding_constraint")
def _unchanged(graph: Graph, eqn: Equation, *operands: Value) -> list[Value]:
    return list(operands)


@rule("closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")
def _inlined(graph: Graph, eqn: Equation, *operands: Value) -> list[Value]:
    return lower(graph, eqn.params.get("call_jaxpr", eqn.params.get("jaxpr")), operands)


@rule("call_hi_primitive")
def _expanded(graph: Graph, eqn: Equation, *operands: Value) -> list[Value]:
    """An operation that JAX itself writes with simpler ones, as it does `searchsorted`."""
    (operation,) = (x for x in eqn.params.values() if hasattr(x, "expand"))
    return call(
        graph, lambda *xs: operation.expand(*jax.tree.unflatten(operation.in_tree, xs)), *operands
    )


@rule("opaque")
def _opaque(graph: Graph, eqn: Equation, *operands: Value) -> Any:
    if eqn.params["label"] is None:
        return call(graph, eqn.params["run"], *operands)
    name, attributes = eqn.params["label"][0], dict(eqn.params["label"][1])
    if "epsilon" in attributes:  # It may have been given as 0, and ONNX wants a float.
        attributes["epsilon"] = float(attributes["epsilon"])
    return graph.op(name, *operands, **attributes)


@rule("platform_index")
def _platform(graph: Graph, eqn: Equation) -> Value:
    """The default branch, or without one the CPU's."""
    choices = list(eqn.params["platforms"])
    on_cpu = (i for i, names in enumerate(choices) if "cpu" in names)
    index = choices.index(None) if None in choices else next(on_cpu, 0)
    return graph.constant(np.array(index, np.int32))


def _body(graph: Graph, like: list[Any], fn: Callable[..., list[Value]]) -> Body:
    """The graph of `fn`, whose arguments have the shapes and dtypes of `like`."""
    inputs = [Value(graph.fresh_name(), x.shape, x.dtype) for x in like]
    body = Body([Value(x.name, x.shape, held_dtype(x.dtype)) for x in inputs], [], [])
    with graph.writing_to(body.nodes):
        for x in fn(*inputs):
            body.outputs.append(Value(graph.op("Identity", x), x.shape, held_dtype(x.dtype)))
    return body


@rule("cond")
def _branch(graph: Graph, eqn: Equation, index: Value, *operands: Value) -> list[Value]:
    branches = [functools.partial(lower, graph, x, operands) for x in eqn.params["branches"]]
    if index.number is not None:
        return branches[int(index.number)]()

    def starting_at(first: int) -> list[Value]:
        if first == len(branches) - 1:
            return branches[first]()
        names = graph.ops(
            len(eqn.types),
            "If",
            graph.op("Equal", index, np.array(first, index.dtype)),
            then_branch=_body(graph, [], branches[first]),
            else_branch=_body(graph, [], lambda: starting_at(first + 1)),
        )
        return [Value(name, x.shape, x.dtype) for name, x in zip(names, eqn.types, strict=True)]

    return starting_at(0)


_COUNTERS = [np.int64(0), np.True_]  # A Loop's body first gets its turn, and whether to go on.


@rule("scan")
def _scan(graph: Graph, eqn: Equation, *operands: Value) -> list[str]:
    fixed, carried, _ = map(len, scan_operands(eqn, list(map(type_of, operands))))
    first, sliced = operands[fixed : fixed + carried], operands[fixed + carried :]
    length, tables = graph.size(eqn.params["length"]), list(map(graph.tensor, sliced))

    def step(turn: Value, goes_on: Value, *carry: Value) -> list[Value]:
        at = graph.op("Sub", np.int64(-1), turn) if eqn.params["reverse"] else turn
        rows = [
            Value(graph.op("Gather", table, at), x.shape[1:], x.dtype)
            for table, x in zip(tables, sliced, strict=True)
        ]
        return [goes_on, *lower(graph, eqn.params["jaxpr"], [*operands[:fixed], *carry, *rows])]

    body = _body(graph, [*_COUNTERS, *first], step)
    names = graph.ops(len(eqn.types), "Loop", length, np.True_, *first, body=body)
    stacked = (reverse(graph, x, [0]) if eqn.params["reverse"] else x for x in names[carried:])
    return [*names[:carried], *stacked]


@rule("while")
def _while(graph: Graph, eqn: Equation, *operands: Value) -> list[str]:
    params, first = eqn.params, operands[len(operands) - len(eqn.types) :]
    test_takes = len(params["cond_jaxpr"].in_avals) - len(first)

    def test(carry: Any) -> Value:
        (holds,) = lower(graph, params["cond_jaxpr"], [*operands[:test_takes], *carry])
        if holds.shape:
            raise Inexpressible("a while_loop under vmap")
        return holds

    def step(turn: Value, goes_on: Value, *carry: Value) -> list[Value]:
        fixed = operands[test_takes : len(operands) - len(first)]
        after = lower(graph, params["body_jaxpr"], [*fixed, *carry])
        return [test(after), *after]

    body = _body(graph, [*_COUNTERS, *first], step)
    return graph.ops(len(first), "Loop", "", test(first), *first, body=body)
