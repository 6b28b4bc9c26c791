"""Arithmetic on the sizes of a call's inputs, and the conditions under which a graph holds."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from embrax.core.symbolic import is_symbolic

Shapes = Sequence[tuple[int, ...]]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: functools.reduce(operator.add, terms),
    "*": lambda *factors: functools.reduce(operator.mul, factors),
    "-": operator.sub,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "**": operator.pow,
    "neg": operator.neg,
    "and": lambda *x: all(x),
    "or": lambda *x: any(x),
    "not": operator.not_,
    "max": lambda *x: functools.reduce(jax.core.max_dim, x) if is_symbolic(*x) else max(x),
    "min": lambda *x: functools.reduce(jax.core.min_dim, x) if is_symbolic(*x) else min(x),
    "abs": abs,
    "round": round,
    "int": int,
    "float": float,
    **{name: getattr(math, name) for name in ("floor", "ceil", "sqrt", "log", "log2", "exp")},
    "first": lambda *pairs: next(
        x for x, holds in zip(pairs[::2], pairs[1::2], strict=True) if holds
    ),
}
_ON_ARRAYS = FUNCTIONS | {
    "and": lambda *x: jnp.array(x).all(),
    "or": lambda *x: jnp.array(x).any(),
    "not": jnp.logical_not,
    "max": lambda *x: jnp.array(x).max(),
    "min": lambda *x: jnp.array(x).min(),
    "int": jnp.trunc,
    "float": jnp.float32,
    **{name: getattr(jnp, name) for name in ("floor", "ceil", "sqrt", "log", "log2", "exp")},
    "first": lambda *pairs: jnp.select(pairs[1::2], pairs[::2]),
}
ON_VALUES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv")},
    **{name: getattr(operator, name) for name in ("mod", "pow", "neg", "abs", "and_", "or_")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "getitem")},
    "sym_max": jnp.maximum,
    "sym_min": jnp.minimum,
    "sym_not": jnp.logical_not,
    "sym_float": lambda x: x * 1.0,
    "trunc": lambda x: jnp.asarray(x, int),
    "_sym_sqrt": jnp.sqrt,
}
"""Python's operators, for numbers that `.item()` took from an array, and so may be traced."""


class Size(NamedTuple):
    """One axis of one of the arrays that a model is called with."""

    input: int
    axis: int


class Formula(NamedTuple):
    function: str
    operands: tuple[Any, ...]


def evaluate(value: Any, shapes: Shapes) -> Any:
    if isinstance(value, Size):
        return shapes[value.input][value.axis]
    if isinstance(value, Formula):
        return FUNCTIONS[value.function](*(evaluate(x, shapes) for x in value.operands))
    return value


def _traced(value: Any, shapes: Shapes) -> Any:
    """`evaluate`, in the program itself, where symbolic sizes have become numbers."""
    if isinstance(value, Formula):
        return _ON_ARRAYS[value.function](*(_traced(x, shapes) for x in value.operands))
    value = evaluate(value, shapes)
    return jnp.asarray(float(value) if type(value) is int and abs(value) >= 2**31 else value)


def _is_open(condition: Formula, shapes: Shapes) -> bool:
    return is_symbolic(*(evaluate(size, shapes) for size in sizes_in(condition)))


def sizes_in(value: Any) -> set[Size]:
    if isinstance(value, Formula):
        return set().union(*map(sizes_in, value.operands))
    return {value} if isinstance(value, Size) else set()


def spelled(value: Any, names: Sequence[str]) -> str:
    if isinstance(value, Size):
        return f"{names[value.input]}.shape[{value.axis}]"
    if not isinstance(value, Formula):
        return repr(value)
    parts = [spelled(x, names) for x in value.operands]
    if value.function.isalnum() and value.function not in ("and", "or"):
        return f"{value.function}({', '.join(parts)})"
    return "(" + f" {value.function} ".join(parts) + ")"


class Guards(NamedTuple):
    """PyTorch takes every free size to be 2 or more. Those in `may_be_one` were tried at 1 too."""

    shapes: tuple[tuple[Any, ...], ...]
    conditions: tuple[Formula, ...]
    may_be_one: frozenset[Size] = frozenset()

    @property
    def free(self) -> list[Size]:
        every = (Size(i, axis) for i, shape in enumerate(self.shapes) for axis in range(len(shape)))
        return [size for size in every if self.shapes[size.input][size.axis] == size]

    def broken(self, shapes: Shapes) -> Formula | None:
        """The first condition that these shapes, of the right ranks, do not meet."""
        for index, wanted in enumerate(self.shapes):
            for axis, size in enumerate(wanted):
                if evaluate(size, shapes) != shapes[index][axis]:
                    return Formula("==", (Size(index, axis), size))
        seen, conditions = self._conditions(shapes)
        known = (x for x in conditions if not _is_open(x, seen))
        return next((x for x in known if not evaluate(x, seen)), None)

    def later(self, shapes: Shapes) -> list[Any]:
        """Whether each condition on symbolic sizes holds. `broken` has to pass over those."""
        seen, conditions = self._conditions(shapes)
        return [_traced(x, seen) for x in conditions if _is_open(x, seen)]

    def _conditions(self, shapes: Shapes) -> tuple[Shapes, list[Formula]]:
        """The shapes that the conditions are tried on, and the conditions."""
        sizes = {x: evaluate(x, shapes) for x in self.may_be_one}
        seen = self.resized(shapes, {x: jax.core.max_dim(n, 2) for x, n in sizes.items() if n != 0})
        floors = (Formula(">=", (x, 2)) for x in self.free if sizes.get(x, 0) == 0)
        return seen, [*floors, *self.conditions]

    def resized(self, shapes: Shapes, changes: Mapping[Size, int]) -> list[tuple[int, ...]]:
        """The shapes with new free sizes, and the others following them."""
        given = [
            tuple(changes.get(Size(index, axis), size) for axis, size in enumerate(shape))
            for index, shape in enumerate(shapes)
        ]
        return [tuple(evaluate(size, given) for size in wanted) for wanted in self.shapes]
