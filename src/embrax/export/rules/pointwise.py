"""Primitives that work on each element by itself."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.tracing import Equation
from embrax.export.graph import Graph, Inexpressible, Value, held_dtype
from embrax.export.lowering import rewrite, rule

_SAME_NAME = "abs acos acosh add asin asinh atan atanh ceil cos cosh erf exp floor log max min mul"
_OPERATORS = {
    **{x: x.capitalize() for x in f"{_SAME_NAME} neg sign sin sinh sqrt sub tan tanh".split()},
    "add_any": "Add",
    "logistic": "Sigmoid",
}
_COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def pointwise(*primitives: str) -> Callable[[Callable[..., str]], None]:
    """Registers `fn(graph, equation, dtype, *names)`, where `dtype` is the last operand's."""

    def register(fn: Callable[..., str]) -> None:
        @rule(*primitives)
        def broadcasting(graph: Graph, eqn: Equation, *operands: Value) -> Value:
            shape, dtype = eqn.types[0].shape, eqn.types[0].dtype
            name = fn(graph, eqn, operands[-1].dtype, *(x.name for x in operands))
            repeated = frozenset(
                axis
                for axis, size in enumerate(shape)
                if size != 1
                and all(not x.shape or axis in x.repeated or x.shape[axis] == 1 for x in operands)
            )
            return Value(graph.rounded(name, dtype), shape, dtype, repeated)

    return register


def _number(value: Any, dtype: Any) -> Any:
    return np.array(value, held_dtype(dtype))


@pointwise(*_OPERATORS)
def _operator(graph: Graph, eqn: Equation, dtype: Any, *names: str) -> str:
    if dtype == np.bool_:
        numbers = [graph.cast(x, np.int32) for x in names]
        return graph.cast(graph.op(_OPERATORS[eqn.name], *numbers), bool)
    return graph.op(_OPERATORS[eqn.name], *names)


@pointwise(*_COMPARISONS)
def _comparison(graph: Graph, eqn: Equation, dtype: Any, *names: str) -> str:
    numbers = [graph.cast(x, np.int32) if dtype == np.bool_ else x for x in names]
    return graph.op(_COMPARISONS[eqn.name], *numbers)


@pointwise("and", "or", "xor", "not")
def _logic(graph: Graph, eqn: Equation, dtype: Any, *names: str) -> str:
    return graph.op(("" if dtype == np.bool_ else "Bitwise") + eqn.name.capitalize(), *names)


@pointwise("convert_element_type")
def _convert(graph: Graph, eqn: Equation, dtype: Any, x: str) -> str:
    wanted = held_dtype(eqn.types[0].dtype)
    if jnp.issubdtype(dtype, jnp.floating) and wanted.kind == "i":  # JAX saturates.
        limits, x = np.iinfo(eqn.types[0].dtype), graph.cast(x, np.float64)
        highest = min(limits.max, 2**63 - 1024)  # The last int64 that float64 holds.
        x = graph.op("Where", graph.op("IsNaN", x), np.float64(0), x)
        x = graph.op("Clip", x, np.float64(limits.min), np.float64(highest))
    return x if wanted == held_dtype(dtype) else graph.cast(x, wanted)


@pointwise("select_n")
def _select(graph: Graph, eqn: Equation, dtype: Any, which: str, *cases: str) -> str:
    chosen, *others = (graph.cast(x, np.int32) if dtype == np.bool_ else x for x in cases)
    for index, case in enumerate(others, 1):
        if len(cases) == 2:
            holds = graph.cast(which, bool)
        else:
            holds = graph.op("Equal", graph.cast(which, np.int32), np.int32(index))
        chosen = graph.op("Where", holds, case, chosen)
    return graph.cast(chosen, bool) if dtype == np.bool_ else chosen


@pointwise("div", "rem")
def _divide(graph: Graph, eqn: Equation, dtype: Any, x: str, y: str) -> str:
    if jnp.issubdtype(dtype, jnp.floating):
        return graph.op("Div", x, y) if eqn.name == "div" else graph.op("Mod", x, y, fmod=1)
    # Dividing an integer by zero would stop ONNX Runtime. JAX gives -1.
    is_zero = graph.op("Equal", y, _number(0, dtype))
    quotient = graph.op("Div", x, graph.op("Where", is_zero, _number(1, dtype), y))
    quotient = graph.op("Where", is_zero, _number(-1, dtype), quotient)
    return quotient if eqn.name == "div" else graph.op("Sub", x, graph.op("Mul", quotient, y))


@pointwise("pow")
def _power(graph: Graph, eqn: Equation, dtype: Any, x: str, y: str) -> str:
    return graph.op("Pow", x, graph.cast(y, held_dtype(eqn.types[0].dtype)))


@pointwise("round")
def _round(graph: Graph, eqn: Equation, dtype: Any, x: str) -> str:
    even = graph.op("Round", x)
    if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    half = _number(0.5, dtype)
    is_tie = graph.op("Equal", graph.op("Abs", graph.op("Sub", x, even)), half)
    away = graph.op("Add", x, graph.op("Mul", graph.op("Sign", x), half))
    return graph.op("Where", is_tie, away, even)


@pointwise("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _shift(graph: Graph, eqn: Equation, dtype: Any, x: str, places: str) -> str:
    """ONNX shifts unsigned integers only."""
    held, bits = held_dtype(dtype), 8 * dtype.itemsize
    sign = _number(0, dtype)
    if eqn.name == "shift_right_arithmetic":
        top = graph.cast(graph.cast(x, f"int{bits}"), held)
        sign = graph.op("Neg", graph.cast(graph.op("Less", top, sign), held))
    unsigned = graph.cast(graph.op("BitwiseXor", x, sign), f"uint{bits}")
    direction = "LEFT" if eqn.name == "shift_left" else "RIGHT"
    operands = graph.cast(unsigned, np.uint64), graph.cast(places, np.uint64)
    moved = graph.cast(graph.op("BitShift", *operands, direction=direction), held)
    is_within = graph.op("Less", places, _number(bits, dtype))
    return graph.op("BitwiseXor", graph.op("Where", is_within, moved, _number(0, dtype)), sign)


@rewrite("integer_pow")
def _integer_power(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / x**-y
    if y > 3:
        return jnp.square(x ** (y // 2)) * x ** (y % 2)
    return functools.reduce(jnp.multiply, [x] * y) if y else jnp.ones_like(x)


@rewrite("log1p")
def _log1p(x: Array, **_: Any) -> Array:
    """The quotient undoes the rounding of `1 + x`."""
    total = 1 + x
    rounded = jnp.where((total == 1) | (x == jnp.inf), 1, total - 1)
    return jnp.where((total == 1) | (x == jnp.inf), x, jnp.log(total) * (x / rounded))


@rewrite("expm1")
def _expm1(x: Array, **_: Any) -> Array:
    half = jnp.tanh(x / 2)
    return jnp.where(abs(x) < 0.5, 2 * half / (1 - half), jnp.exp(x) - 1)


@rewrite("atan2")
def _atan2(y: Array, x: Array) -> Array:
    angle = jnp.where(y == 0, 0, jnp.arctan(y / abs(x)))
    return jnp.where(x < 0, jnp.where(y < 0, -math.pi, math.pi) - angle, angle)


@rewrite("bitcast_convert_type")
def _reinterpret(x: Array, *, new_dtype: Any) -> Array:
    """ONNX has no such operator, but JAX's own functions read the bits of float32."""
    kinds = x.dtype.kind + np.dtype(new_dtype).kind
    if (
        x.dtype.itemsize != np.dtype(new_dtype).itemsize
        or ("V" in kinds)
        or ("f" in kinds and x.dtype.itemsize != 4)
    ):
        raise Inexpressible(f"the bits of {x.dtype} as {np.dtype(new_dtype)}")
    if kinds.count("f") != 1:
        return x.astype(new_dtype)
    # By exponent field, the number whose mantissa is zero. The subnormal ones share the first.
    powers = jnp.asarray(2.0 ** (np.arange(256).clip(1, 254) - 127), jnp.float32)
    if x.dtype.kind != "f":
        bits = x.astype(jnp.int32)
        field, mantissa = (bits >> 23) & 255, bits & (2**23 - 1)
        size = (mantissa.astype(jnp.float32) / 2**23 + (field > 0)) * powers[field]
        size = jnp.where(field == 255, jnp.where(mantissa == 0, jnp.inf, jnp.nan), size)
        return size * jnp.where(bits < 0, -1, 1).astype(jnp.float32)
    size = abs(x)
    field = (jnp.log2(size) + 127.5).clip(1, 254).astype(jnp.int32)  # Right, or one too many.
    field = jnp.maximum(field - (size < powers[field]), 1)
    bits = (field - 1) * 2**23 + (size / powers[field] * 2**23).astype(jnp.int32)
    bits = jnp.where(jnp.isfinite(x), bits, 255 * 2**23 + jnp.isnan(x).astype(jnp.int32) * 2**22)
    return jnp.where((x < 0) | (1 / x < 0), bits | np.int32(-(2**31)), bits).astype(new_dtype)


rewrite("ne")(lambda x, y: ~(x == y))
# In the order that sorting uses, NaN comes last.
rewrite("lt_to")(lambda x, y: (x < y) | ((x == x) & (y != y)))
rewrite("le_to")(lambda x, y: (x <= y) | (y != y))
rewrite("eq_to")(lambda x, y: (x == y) | ((x != x) & (y != y)))
rewrite("fma", "fmuladd")(lambda x, y, z, **_: x * y + z)
rewrite("polynomial")(
    lambda x, *factors, **_: functools.reduce(
        lambda y, c: y * x + c, factors[::-1], jnp.zeros_like(x)
    )
)
rewrite("sinpi")(lambda x, **_: lax.sin(math.pi * x))
rewrite("cospi")(lambda x, **_: lax.cos(math.pi * x))
rewrite("clamp")(lambda low, x, high: lax.min(lax.max(x, low), high))
rewrite("square")(lambda x: x * x)
rewrite("one_minus_square")(lambda x: (1 - x) * (1 + x))
rewrite("rsqrt")(lambda x, **_: 1 / lax.sqrt(x))
rewrite("cbrt")(lambda x, **_: lax.sign(x) * abs(x) ** (1 / 3))
rewrite("exp2")(lambda x, **_: 2.0**x)
rewrite("log2")(lambda x, **_: lax.log(x) / math.log(2))
rewrite("erfc")(lambda x, **_: 1 - lax.erf(x))
rewrite("is_finite")(lambda x: abs(x) < jnp.inf)
