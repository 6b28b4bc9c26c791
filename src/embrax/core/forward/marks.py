"""Marks in a traced loss, wherever a built-in layer or loss looks across the examples.

A step that cuts the batch into shards or slices reads them, to still give the whole batch's answer.
They stand in the jaxpr, so a nested `jit` hides none. Outside `marking` there are none.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.interpreters import ad, batching, mlir

from embrax.core.tracing import Equation, Primitive, as_program, inner_programs, scan_operands

BLOCKS_SCOPE = "blocks"
"""The named scope of a loop over layers, which unlike other loops cannot be one over examples."""

_marking: Any = jax.make_user_context(False)
_mark: Any = Primitive("across_examples")


def marking() -> contextlib.AbstractContextManager[None]:
    return _marking(True)  # type: ignore[no-any-return]


class Place(NamedTuple):
    """Where a mark stands in a program, and the length and the turn of each loop around it."""

    path: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()
    turns: tuple[Array, ...] = ()

    def at(self, number: int) -> "Place":
        return self._replace(path=(*self.path, number))


class Mark(NamedTuple):
    """A sum of `size` terms. A mean's `value` is `total / divisor`; a sum has no divisor."""

    place: Place
    size: int
    value: Array
    total: Array
    divisor: Array | None = None


def marked_loss(size: int, value: Array, total: Array, count: Array | None = None) -> Array:
    """`value`, which is a summed loss, or a mean over a count that depends on the data."""
    if not _marking.value:
        return value
    parts = (total,) if count is None else (total, count)
    return _mark.bind(value, *parts, size=size, is_mapped=False)  # type: ignore[no-any-return]


def marked_statistic(value: Array) -> Array:
    """`value`, which the replicas are about to share."""
    return _mark.bind(value, size=0, is_mapped=False) if _marking.value else value


def _marks_in(traced: Any, is_looped: bool = False) -> Iterator[tuple[Any, bool]]:
    for eqn in getattr(traced, "jaxpr", traced).eqns:
        if eqn.primitive is _mark:
            yield eqn, is_looped or eqn.params["is_mapped"]
        is_loop = eqn.primitive.name in ("scan", "while")
        is_loop &= BLOCKS_SCOPE not in str(eqn.source_info.name_stack).split("/")[-1:]
        for inner in inner_programs(eqn):
            yield from _marks_in(inner, is_looped or is_loop)


def has_marked_losses(traced: Any) -> bool:
    return any(len(eqn.invars) > 1 for eqn, _ in _marks_in(traced))


def counted_means_in(traced: Any) -> int:
    return sum(len(eqn.invars) == 3 for eqn, _ in _marks_in(traced))


def has_batch_statistics(traced: Any) -> bool:
    return any(len(eqn.invars) == 1 for eqn, _ in _marks_in(traced))


def suits_shards(traced: Any) -> bool:
    """Whether the replicas' mean of this program is its result on the whole batch.

    What becomes of a sum is not known. Nor is whether a `vmap` or a loop runs over the examples.
    """
    return not any(len(eqn.invars) == 2 or is_repeated for eqn, is_repeated in _marks_in(traced))


def run_marked(
    traced: Any, substitute: Callable[[Mark], Array], *arrays: Array, enters: bool = True
) -> list[Array]:
    """Runs a jaxpr with `substitute(mark)` for each marked loss.

    With `enters` that goes for those in a `checkpoint`, a `scan` or a `cond` too.
    """
    return _run(traced, substitute, Place(), enters, *arrays)


def _run(traced: Any, substitute: Any, place: Place, enters: bool, *arrays: Array) -> list[Array]:
    program, count = as_program(traced), itertools.count()
    values = dict(enumerate(arrays)) | program.constants
    for equation in program.equations:
        operands, params = [values[index] for index in equation.inputs], equation.params
        inside = params.get("branches", [params.get("jaxpr")])
        is_entered = enters and equation.name in ("remat2", "scan", "cond")
        if equation.name == _mark.name and len(operands) > 1:
            results = [substitute(Mark(place.at(next(count)), params["size"], *operands))]
        elif is_entered and any(map(has_marked_losses, inside)):
            results = _enter(equation, substitute, place.at(next(count)), operands)
        else:
            results = equation.run(*operands)
        values.update(zip(equation.outputs, results, strict=True))
    return [values[index] for index in program.outputs]


def _enter(equation: Equation, substitute: Any, place: Place, operands: list[Array]) -> Any:
    def runner(traced: Any, place: Place) -> Any:
        return functools.partial(_run, traced, substitute, place, True)

    params = equation.params
    if equation.name == "remat2":
        return jax.checkpoint(runner(params["jaxpr"], place), policy=params["policy"])(*operands)
    if equation.name == "cond":
        branches = [runner(x, place.at(i)) for i, x in enumerate(params["branches"])]
        return jax.lax.switch(operands[0], branches, *operands[1:])
    constants, init, xs = scan_operands(equation, operands)

    def body(carry: Any, item: Any) -> Any:
        inner = Place(place.path, (*place.lengths, params["length"]), (*place.turns, item[0]))
        results = runner(params["jaxpr"], inner)(*constants, *carry, *item[1])
        return results[: len(init)], results[len(init) :]

    items = jax.numpy.arange(params["length"]), xs
    carry, ys = jax.lax.scan(body, init, items, reverse=params["reverse"], unroll=params["unroll"])
    return [*carry, *ys]


def _batched(operands: Any, axes: Any, *, size: int, is_mapped: bool) -> Any:
    lanes = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    operands = [batching.bdim_at_front(x, i, lanes) for x, i in zip(operands, axes, strict=True)]
    return _mark.bind(*operands, size=size, is_mapped=True), 0


_mark.def_impl(lambda value, *parts, **params: value)
_mark.def_abstract_eval(lambda value, *parts, **params: value)
mlir.register_lowering(_mark, lambda ctx, value, *parts, **params: [value])
ad.primitive_jvps[_mark] = lambda x, tangents, **params: (_mark.bind(*x, **params), tangents[0])
batching.primitive_batchers[_mark] = _batched
