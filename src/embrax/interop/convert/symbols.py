"""Turning PyTorch's symbolic sizes into formulas of the inputs' sizes."""

from collections.abc import Sequence
from typing import Any

import torch

from embrax.interop.runtime.sizes import Formula, Guards, Size, evaluate

_NAMES = {
    "Add": "+",
    "Mul": "*",
    "Mod": "%",
    "PythonMod": "%",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "Pow": "**",
    "FloatPow": "**",
    "PowByNatural": "**",
    "Equality": "==",
    "Unequality": "!=",
    "LessThan": "<=",
    "GreaterThan": ">=",
    "StrictLessThan": "<",
    "StrictGreaterThan": ">",
    "And": "and",
    "Or": "or",
    "Not": "not",
    "Max": "max",
    "Min": "min",
    "Abs": "abs",
    "RoundToInt": "round",
    "Identity": "+",
    "floor": "floor",
    "FloorToInt": "floor",
    "ceiling": "ceil",
    "CeilToInt": "ceil",
    "TruncToInt": "int",
    "TruncToFloat": "int",
    "ToFloat": "float",
    "Piecewise": "first",
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "log", "log2", "exp")},
}
_LARGEST = 1 << 31


class Unknown(Exception):
    """A size depends on values, or on a function that formulas lack."""


class Symbols:
    """The symbols in the shapes of a graph's inputs."""

    def __init__(self, inputs: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> None:
        self.inputs, self.shapes = inputs, shapes
        self.known: dict[Any, Any] = {}
        self.environment: Any = None
        sizes = {Size(i, axis): n for i, x in enumerate(inputs) for axis, n in enumerate(x.shape)}
        sizes = {place: n for place, n in sizes.items() if isinstance(n, torch.SymInt)}
        for place, size in sorted(sizes.items(), key=lambda item: not item[1].node.expr.is_Symbol):
            expression, self.environment = size.node.expr, size.node.shape_env
            for symbol in expression.free_symbols - self.known.keys():
                offset, slope = expression.subs(symbol, 0), expression.coeff(symbol)
                if expression == symbol:
                    self.known[symbol] = place
                elif slope.is_Integer and offset.is_Integer and slope:
                    self.known[symbol] = Formula(
                        "//", (Formula("-", (place, int(offset))), int(slope))
                    )

    def formula(self, value: Any) -> Any:
        """Of a symbolic number or a SymPy expression."""
        value = value.node.expr if hasattr(value, "node") else value
        if isinstance(value, bool | int | float):
            return value
        if value in self.known:
            return self.known[value]
        if not value.free_symbols and (value.is_Number or value.is_Boolean):
            return (
                bool(value)
                if value.is_Boolean
                else int(value)
                if value.is_Integer
                else float(value)
            )
        if (name := _NAMES.get(type(value).__name__)) is None:
            raise Unknown
        operands = [x for pair in value.args for x in pair] if name == "first" else value.args
        return Formula(name, tuple(map(self.formula, operands)))

    def guards(self) -> Guards:
        shapes = tuple(tuple(map(self.formula, x.shape)) for x in self.inputs)
        conditions: list[Any] = []
        if (environment := self.environment) is not None:
            for symbol, place in self.known.items():
                bounds = environment.var_to_range[symbol]
                conditions += [Formula(">=", (place, int(bounds.lower)))] * bool(bounds.lower > 2)
                if bounds.upper < _LARGEST:
                    conditions.append(Formula("<=", (place, int(bounds.upper))))
            deferred = environment.deferred_runtime_asserts.get(None, ())
            for guard in (*environment.guards, *deferred):
                conditions += self._conditions(environment.replace(guard.expr))
        return Guards(shapes, tuple(dict.fromkeys(x for x in conditions if x is not True)))

    def _conditions(self, expression: Any) -> list[Any]:
        """Where a condition cannot be put as a formula, its sizes are fixed instead."""
        try:
            return [self.formula(expression)]
        except Unknown:
            places = (x for symbol, x in self.known.items() if symbol in expression.free_symbols)
            return [Formula("==", (x, evaluate(x, self.shapes))) for x in places]
