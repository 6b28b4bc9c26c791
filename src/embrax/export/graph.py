"""An ONNX graph under construction, as plain data."""

import ast
import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

Shape: TypeAlias = tuple[Any, ...]
"""Each size is a number, or one of `jax.export`'s formulas."""

# ONNX Runtime has few operators for the narrow dtypes, so their values are held in wider ones.
_HELD_AS = {
    **{name: name for name in ("bool", "int32", "int64", "float32", "float64")},
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    "uint32": "int64",
}


class Inexpressible(Exception):
    """What ONNX has no form for. `scope` is JAX's name stack there, which tells the layer."""

    scope = ""


def held_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype in which the graph computes with values of `dtype`."""
    if str(dtype) not in _HELD_AS:
        is_key = str(dtype).startswith("key")
        raise Inexpressible("random numbers" if is_key else f"arrays of {dtype}")
    return np.dtype(_HELD_AS[str(dtype)])


@dataclasses.dataclass(frozen=True)
class Value:
    """One of the program's arrays, and the name of the tensor that holds it.

    The tensor has size 1 on the axes in `repeated`. ONNX's arithmetic broadcasts, so most such
    arrays are never written out. `number` is the value of a scalar that is known already.
    """

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    repeated: frozenset[int] = frozenset()
    number: Any = None


class Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    scope: str


class Body(NamedTuple):
    """The main graph, or that of a loop or a branch."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]


class Graph:
    """Collects nodes, and the constant `tensors` that they read."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray[Any, Any]] = {}
        self.nodes: list[Node] = []
        self.scope = ""
        self.has_half_precision = False
        self._outermost = self.nodes
        self._numbers = itertools.count()
        self._small: dict[Any, str] = {}
        self._sizes: dict[str, str] = {}

    def fresh_name(self) -> str:
        return f"_{next(self._numbers)}"

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node. An input is a `Value`, a tensor's name, or a NumPy array."""
        return self.ops(1, operator, *inputs, **attributes)[0]

    def ops(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """As `op`, for a node with `count` results."""
        names, outputs = list(map(self.tensor, inputs)), [self.fresh_name() for _ in range(count)]
        self.nodes.append(Node(operator, names, outputs, attributes, self.scope))
        return outputs

    def tensor(self, x: Any) -> str:
        """The name of a tensor with all of `x`'s elements."""
        if isinstance(x, Value):
            sizes = [n if axis in x.repeated else 1 for axis, n in enumerate(x.shape)]
            return self.op("Expand", x.name, self.sizes(sizes)) if x.repeated else x.name
        if isinstance(x, str):
            return x
        x = np.asarray(x)
        key = (x.dtype, x.shape, x.tobytes()) if x.size <= 64 else id(x)
        if key not in self._small:
            self._small[key] = self.fresh_name()
            self.tensors[self._small[key]] = x
        return self._small[key]

    def constant(self, array: np.ndarray[Any, Any], name: str | None = None) -> Value:
        """The file keeps the array's own dtype, however narrow."""
        held_dtype(array.dtype)
        if name is not None:
            self.tensors[name] = array
        tensor = self.widened(name or self.tensor(array), array.dtype)
        return Value(tensor, array.shape, array.dtype, number=None if array.ndim else array.item())

    def cast(self, x: Any, dtype: Any) -> str:
        return self.op("Cast", x, to=np.dtype(dtype))

    def widened(self, name: str, dtype: Any) -> str:
        """A tensor of `dtype`, as it is held."""
        return name if held_dtype(dtype) == dtype else self.cast(name, held_dtype(dtype))

    def rounded(self, name: str, dtype: Any) -> str:
        """A result, wrapped around or rounded as it would be in `dtype` itself."""
        if held_dtype(dtype) == dtype:
            return name
        self.has_half_precision |= bool(jnp.issubdtype(dtype, jnp.floating))
        return self.widened(self.cast(name, dtype), dtype)

    def reshape(self, x: Any, shape: Shape) -> str:
        free = [n for n in shape if not isinstance(n, int)]
        if len(free) == 1 and 0 not in shape:
            return self.op("Reshape", x, self.sizes(-1 if n is free[0] else n for n in shape))
        return self.op("Reshape", x, self.sizes(shape), allowzero=1)

    def transpose(self, x: Any, order: Sequence[int]) -> str:
        if list(order) == sorted(order):
            return self.tensor(x)
        return self.op("Transpose", x, perm=[int(axis) for axis in order])

    def define_size(self, name: str, input: str, axis: int, multiple: int) -> None:
        """Says that an input has `multiple` times the size `name` on this axis."""
        if name not in self._sizes:
            size = self.op("Shape", input, start=axis, end=axis + 1)
            self._sizes[name] = self.op("Div", size, np.array([multiple], np.int64))

    def sizes(self, shape: Iterable[Any]) -> str:
        """Numbers and formulas as a vector of int64."""
        shape = list(shape)
        if all(isinstance(n, int | np.integer) for n in shape):
            return self.tensor(np.array(shape, np.int64))
        # In the outermost graph a size is computed once, and every loop and branch can read it.
        with self.writing_to(self._outermost):
            if (text := ", ".join(map(str, shape)) + ",") not in self._sizes:
                formulas: Any = ast.parse(text.replace("^", "**"), mode="eval").body
                self._sizes[text] = self.op("Concat", *map(self._size, formulas.elts), axis=0)
        return self._sizes[text]

    def size(self, size: Any) -> str:
        """A number or a formula as an int64 scalar."""
        return self.reshape(self.sizes([size]), ())

    def _size(self, formula: Any) -> str:
        if (text := ast.unparse(formula)) not in self._sizes:
            self._sizes[text] = self._computed(formula)
        return self._sizes[text]

    def _computed(self, formula: Any) -> str:
        if isinstance(formula, ast.Constant):
            return self.sizes([formula.value])
        if isinstance(formula, ast.UnaryOp):
            return self.op("Neg", self._size(formula.operand))
        if isinstance(formula, ast.BinOp):
            operator = type(formula.op).__name__.replace("Mult", "Mul")
            return self.op(operator, self._size(formula.left), self._size(formula.right))
        if isinstance(formula, ast.Name):
            raise Inexpressible(f"the size {formula.id}, which no input has")
        a, b = map(self._size, formula.args)
        if formula.func.id == "floordiv":  # Div rounds towards zero.
            return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
        return self.op(formula.func.id.capitalize(), a, b)

    @contextlib.contextmanager
    def writing_to(self, nodes: list[Node]) -> Iterator[None]:
        outer, self.nodes = self.nodes, nodes
        try:
            yield
        finally:
            self.nodes = outer


def pruned(body: Body) -> tuple[Body, set[str]]:
    """The body without the nodes that no output needs, and the names that it then reads."""
    read, kept = {x.name for x in body.outputs}, collections.deque[Node]()
    for node in reversed(body.nodes):
        if read.isdisjoint(node.outputs):
            continue
        attributes = dict(node.attributes)
        for name, inner in node.attributes.items():
            if isinstance(inner, Body):
                attributes[name], inside = pruned(inner)
                read |= inside
        read.update(node.inputs)
        kept.appendleft(node._replace(attributes=attributes))
    return body._replace(nodes=list(kept)), read
