"""Walks a jaxpr, and has each primitive's rule add its nodes to the graph."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from embrax.core.tracing import Equation, as_program
from embrax.export.graph import Graph, Inexpressible, Value, held_dtype

F = TypeVar("F", bound=Callable[..., Any])

_RULES: dict[str, Callable[..., Any]] = {}


def rule(*primitives: str) -> Callable[[F], F]:
    """Registers `fn(graph, equation, *operands)`, which gives tensors' names or `Value`s."""

    def register(fn: F) -> F:
        _RULES.update(dict.fromkeys(primitives, fn))
        return fn

    return register


def rewrite(*primitives: str) -> Callable[[F], F]:
    """Registers `fn(*arrays, **params)`, which is a primitive written with simpler ones."""

    def register(fn: F) -> F:
        rule(*primitives)(lambda g, eqn, *xs: call(g, lambda *ys: fn(*ys, **eqn.params), *xs))
        return fn

    return register


def type_of(value: Value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def call(graph: Graph, fn: Callable[..., Any], *operands: Value) -> list[Value]:
    """Adds the nodes of a JAX function, and gives the leaves of its result."""
    # A new function each time, since JAX would remember the trace of one that it has seen.
    return lower(graph, jax.make_jaxpr(lambda *xs: fn(*xs))(*map(type_of, operands)), operands)


def lower(graph: Graph, traced: Any, operands: Sequence[Value]) -> list[Value]:
    """Adds the nodes of a jaxpr, and gives its results."""
    program, values, outer = as_program(traced), dict(enumerate(operands)), graph.scope
    wanted, equations = set(program.outputs), []
    for equation in reversed(program.equations):
        if not wanted.isdisjoint(equation.outputs):
            wanted.update(equation.inputs)
            equations.append(equation)

    def read(index: int) -> Value:
        if index not in values:
            dtype = jax.typeof(constant := program.constants[index]).dtype
            held_dtype(dtype)
            values[index] = graph.constant(np.asarray(constant, dtype))
        return values[index]

    for equation in reversed(equations):
        graph.scope = f"{outer}/{equation.name_stack}"
        try:
            results = _apply(graph, equation, list(map(read, equation.inputs)))
        except Inexpressible as error:
            error.scope = error.scope or graph.scope
            raise
        values.update(zip(equation.outputs, results, strict=True))
    graph.scope = outer
    return list(map(read, program.outputs))


def _apply(graph: Graph, equation: Equation, operands: list[Value]) -> list[Value]:
    for kind in equation.types:
        held_dtype(kind.dtype)
    if equation.name not in _RULES:
        raise Inexpressible(f"JAX's operation {equation.name}")
    try:
        results = _RULES[equation.name](graph, equation, *operands)
    except jax.errors.InconclusiveDimensionOperation as error:
        raise Inexpressible(f"JAX's operation {equation.name} along a free axis") from error
    results = results if isinstance(results, list) else [results]
    return [
        dataclasses.replace(x, shape=kind.shape)
        if isinstance(x, Value)
        else Value(graph.rounded(x, kind.dtype), kind.shape, kind.dtype)
        for x, kind in zip(results, equation.types, strict=True)
    ]
