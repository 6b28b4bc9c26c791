"""Prepares a model's convolution kernels once, for all the calls that have the same weights.

On every call, XLA would copy each kernel into the order that it takes, which is a fifth of the
time of a small batch.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from embrax.core.node import Node
from embrax.core.tracing import Program, as_program
from embrax.kernels.rewrite.channels_last import CONVOLUTION


class _Prepared(NamedTuple):
    prepare: Callable[..., Any]
    weights: list[weakref.ref[Array]]
    kernels: dict[int, Array]


_latest: list[_Prepared] = []
"""Only one set is kept, and only while its weights live, so that copies cannot pile up."""


def weights_among(arguments: Any) -> list[bool]:
    """For each leaf, whether it is a model's."""
    parts = jax.tree.leaves(arguments, lambda x: isinstance(x, Node))
    return [isinstance(part, Node) for part in parts for _ in jax.tree.leaves(part)]


def with_prepared_kernels(
    traced: Any, is_weight: Sequence[bool], options: dict[str, Any]
) -> Callable[..., list[Array]] | None:
    """The jaxpr as a compiled function of its inputs, or `None` if it has nothing to prepare."""
    program = as_program(traced).pruned()
    weights = [number for number, is_one in enumerate(is_weight) if is_one]
    known, kernels, preparing = {*weights, *program.constants}, [], []
    for equation in program.equations:
        if known.issuperset(equation.inputs) and equation.is_pure:
            known.update(equation.outputs)
            preparing.append(equation)
        elif equation.name == CONVOLUTION and equation.inputs[1] in known:
            kernels.append(equation.inputs[1])
    if not kernels or not weights:
        return None

    def kernels_of(*arrays: Array) -> dict[int, Array]:
        part = Program(program.constants, preparing, kernels)
        return dict(zip(kernels, part.run(dict(zip(weights, arrays, strict=True))), strict=True))

    def results(ready: dict[int, Array], *arrays: Array) -> list[Array]:
        return program.run(dict(enumerate(arrays)) | ready)

    prepare, finish = (jax.jit(fn, compiler_options=options) for fn in (kernels_of, results))
    return lambda *arrays: finish(_kernels(prepare, [arrays[i] for i in weights]), *arrays)


def _kernels(prepare: Callable[..., Any], weights: list[Array]) -> dict[int, Array]:
    if not all(isinstance(weight, Array) for weight in weights):  # NumPy's can be written to.
        return prepare(*weights)  # type: ignore[no-any-return]
    for kept in _latest[:]:
        pairs = zip(kept.weights, weights, strict=True)
        if kept.prepare is prepare and all(held() is weight for held, weight in pairs):
            return kept.kernels
    _latest.clear()
    watched = [weakref.ref(weight, lambda _: _latest.clear()) for weight in weights]
    _latest[:] = [new := _Prepared(prepare, watched, prepare(*weights))]
    return new.kernels
