"""All contact with JAX's tracing machinery. No other file imports `jax.extend`."""

import inspect
import itertools
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util

ELEMENTWISE = frozenset(
    {
        *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp"),
        *("square", "sqrt", "rsqrt", "pow", "integer_pow", "exp", "expm1", "log", "log1p"),
        *("tanh", "logistic", "erf", "erfc", "sin", "cos", "is_finite", "select_n"),
        *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not"),
        *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
        *("convert_element_type", "reduce_precision", "stop_gradient"),
    }
)
"""Primitives whose result at each position depends on the operands at that position alone."""

Primitive = core.Primitive

_HOLDING_PROGRAMS = ("jit", "closed_call", "custom_jvp_call", "remat2", "scan", "while", "cond")


def trace_state() -> object:
    """A token that compares equal only within one level of JAX transforms."""
    return core.get_opaque_trace_state()


with jax.core.eval_context():
    _TOP_LEVEL = trace_state()


def is_top_level() -> bool:
    """Whether the caller runs under no JAX transform."""
    return trace_state() == _TOP_LEVEL


def is_traced(value: object) -> bool:
    """Whether `value` stands for an array inside a JAX transform."""
    return isinstance(value, jax.core.Tracer)


def has_axis(axis_name: Any) -> bool:
    """Whether the caller runs under a `pmap`, `shard_map` or `vmap` that names this axis."""
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        return False
    return True


def is_spread(array: Any) -> bool:
    """Whether XLA may split the array over devices. Joining its axes could then gather it."""
    mesh = jax.typeof(array).sharding.mesh
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def varying_axes(*trees: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any leaf varies. Empty unless `check_vma` is on."""
    kinds = (jax.typeof(leaf) for leaf in jax.tree.leaves(trees) if is_traced(leaf))
    return frozenset().union(*(kind.manual_axis_type.varying for kind in kinds))


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Marks every leaf as varying over `axes`, as `check_vma` asks of a scan's first carry."""
    manual = axes & set(jax.sharding.get_abstract_mesh().manual_axes)  # Not those of a vmap.

    def mark(leaf: Any) -> Any:
        missing = manual - varying_axes(leaf)
        return jax.lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def is_in_loop() -> bool:
    """Whether the body of a `lax.scan`, `while_loop` or `fori_loop` is being traced."""
    called = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
    loops = [inspect.unwrap(loop).__code__ for loop in (jax.lax.scan, jax.lax.while_loop)]
    # lax.map is a scan that carries nothing.
    return sum(map(called.count, loops)) > called.count(inspect.unwrap(jax.lax.map).__code__)


def inner_programs(eqn: Any) -> Iterable[Any]:
    return core.jaxprs_in_params(eqn.params)


def scope_names(name_stack: Any) -> list[str]:
    """The `jax.named_scope`s and transforms around an equation, from the outermost."""
    return [entry.name for entry in name_stack.stack]


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr, and of any nested in it."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations_in(inner)


def primitives_in(jaxpr: Any) -> set[str]:
    return {eqn.primitive.name for eqn in equations_in(jaxpr)}


def substitute(traced: Any, rule: Callable[[Any], Callable[..., Any] | None]) -> Any:
    """A jaxpr in which `rule(equation)`, where it gives a function, stands for that equation.

    The function must keep the equation's types. Loops, branches and calls are entered.
    """
    if isinstance(traced, tuple):
        return tuple(substitute(item, rule) for item in traced)
    if not hasattr(traced, "eqns"):
        return traced
    if (jaxpr := getattr(traced, "jaxpr", traced)) is not traced:
        return traced.replace(jaxpr=substitute(jaxpr, rule))
    equations = []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _HOLDING_PROGRAMS:
            inner = {
                name: substitute(value, rule)
                for name, value in eqn.params.items()
                if name == "branches" or hasattr(value, "eqns")
            }
            eqn = eqn.replace(params=eqn.params | inner)
        if replacement := rule(eqn):
            with eqn.ctx.manager:
                call = jax.make_jaxpr(jax.jit(replacement))(*(var.aval for var in eqn.invars))
            eqn = eqn.replace(primitive=call.eqns[0].primitive, params=call.eqns[0].params)
        equations.append(eqn)
    return jaxpr.replace(eqns=equations)


class Equation(NamedTuple):
    """One operation of a traced program, over numbered values."""

    name: str
    params: Mapping[str, Any]
    kind: Hashable
    """Equal for two equations only if they compute the same pure function."""
    inputs: list[int]
    outputs: list[int]
    run: Callable[..., list[Any]]
    """Takes the operands, and any parameters to change."""
    name_stack: Any
    types: list[Any]
    """The shape and dtype of each output."""
    is_pure: bool


class Program(NamedTuple):
    """A jaxpr over numbered values. The inputs are numbered from 0."""

    constants: dict[int, Any]
    equations: list[Equation]
    outputs: list[int]

    def pruned(self) -> "Program":
        """Without the operations that neither an output nor an effect needs."""
        needed, kept = set(self.outputs), []
        for equation in reversed(self.equations):
            if needed.intersection(equation.outputs) or not equation.is_pure:
                kept.append(equation)
                needed.update(equation.inputs)
        return self._replace(equations=kept[::-1])

    def run(self, given: dict[int, Any]) -> list[Any]:
        """The outputs. An operation whose results are among the `given` values is left out."""
        values = self.constants | given
        for equation in self.equations:
            if not equation.outputs or not all(number in values for number in equation.outputs):
                results = equation.run(*(values[number] for number in equation.inputs))
                values.update(zip(equation.outputs, results, strict=True))
        return [values[number] for number in self.outputs]


def as_program(traced: Any, inlines: Callable[[Any], bool] = lambda _: True) -> Program:
    """A jaxpr's operations, with those of each nested `jit` that it `inlines` in its place."""
    jaxpr = getattr(traced, "jaxpr", traced)
    program, fresh = Program({}, [], []), itertools.count(len(jaxpr.invars))
    literals: dict[Hashable, int] = {}

    def constant(value: Any) -> int:
        program.constants[index := next(fresh)] = value
        return index

    def add(traced: Any, inputs: Iterable[int], outer: Any) -> list[int]:
        jaxpr = getattr(traced, "jaxpr", traced)
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        consts = map(constant, getattr(traced, "consts", ()))
        numbers.update(zip(jaxpr.constvars, consts, strict=True))

        def number(var: Any) -> int:
            if not isinstance(var, core.Literal):
                return numbers[var]
            if (key := (var.aval, np.asarray(var.val).tobytes())) not in literals:
                literals[key] = constant(var.val)
            return literals[key]

        for eqn in jaxpr.eqns:
            operands, scopes = list(map(number, eqn.invars)), outer + eqn.source_info.name_stack
            if eqn.primitive.name == "jit" and inlines(eqn.params["jaxpr"]):
                results = add(eqn.params["jaxpr"], operands, scopes)
            else:
                results = [next(fresh) for _ in eqn.outvars]
                program.equations.append(_equation(eqn, operands, results, scopes))
            numbers.update(zip(eqn.outvars, results, strict=True))
        return list(map(number, jaxpr.outvars))

    outputs = add(traced, range(len(jaxpr.invars)), source_info_util.current_name_stack())
    return program._replace(outputs=outputs)


def _equation(eqn: Any, inputs: list[int], outputs: list[int], scopes: Any) -> Equation:
    def run(*operands: Any, **changes: Any) -> list[Any]:
        params = eqn.primitive.get_bind_params(eqn.params | changes)
        source = source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes)
        with eqn.ctx.manager, source:
            result = eqn.primitive.bind(*operands, **params)
        return list(result) if eqn.primitive.multiple_results else [result]

    kind: Any = object() if eqn.effects else (eqn.primitive, tuple(eqn.params.items()))
    try:
        hash(kind)
    except TypeError:
        kind = object()
    types = [var.aval for var in eqn.outvars]
    return Equation(
        eqn.primitive.name, eqn.params, kind, inputs, outputs, run, scopes, types, not eqn.effects
    )


def scan_operands(scan: Equation, operands: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants, the first carry and the sliced arrays. What a scan slices loses an axis."""
    body = getattr(scan.params["jaxpr"], "jaxpr", scan.params["jaxpr"])

    def unsliced(arrays: Any, variables: Any) -> int:
        return sum(
            len(jax.typeof(x).shape) == v.aval.ndim for x, v in zip(arrays, variables, strict=True)
        )

    end = unsliced(operands, body.invars)
    start = end - unsliced(jax.eval_shape(scan.run, *operands), body.outvars)
    return operands[:start], operands[start:end], operands[end:]
