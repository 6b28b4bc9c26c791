"""How an error leaves compiled code.

A compiled program cannot raise. So a layer that meets a value out of range leaves a statement in
the traced program. `with_faults` turns those statements into one more result, a *fault*: two
integers, which say where it was and what the value was. The host later makes the error of them.
The statements stand in the jaxpr, so a `jit`, a `vmap` or a loop of the user's hides none.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad, batching, mlir, partial_eval

from embrax.core.errors import EmbraxError, IndexRangeError, NonFiniteError
from embrax.core.forward.naming import running_layer
from embrax.core.tracing import (
    Equation,
    Primitive,
    as_program,
    is_traced,
    primitives_in,
    scan_operands,
    vary,
    varying_axes,
)

T = TypeVar("T")

NOTHING, NO_LABEL_COUNTED, LABELS_COUNTED, NOT_FINITE = range(4)
"""The codes that stand for no layer. Of several faults, the one with the highest code is kept."""

_NO_VALUE = np.int32(-(2**31))
_report: Any = Primitive("report_fault")
_report.multiple_results = True
_collecting: Any = jax.make_user_context(False)  # A part of the key of JAX's caches.
_refusing_nan: Any = jax.make_user_context(False)


class _Site(NamedTuple):
    error: type[EmbraxError]
    message: str
    is_floating: bool


_SITES = {NOT_FINITE: _Site(NonFiniteError, "A step's loss or gradient was not finite.", False)}


def is_collecting() -> bool:
    """Whether a fault that is reported now will be raised."""
    return bool(_collecting.value)


def report(fault: Array | None) -> None:
    """Hands a fault on to the `with_faults` around the caller, if there is one."""
    if fault is not None and is_collecting():
        _report.bind(fault)


def fault_of(code: Any, value: Any = 0) -> Array:
    return jnp.stack([jnp.asarray(code, jnp.int32), jnp.asarray(value, jnp.int32)])


def require_valid(
    valid: Any, values: Any, message: str, error: type[EmbraxError] = IndexRangeError
) -> None:
    """Raises, now or once the program has run, unless all are `valid`. `{}` shows a bad value.

    A NaN passes: it is the sign of an earlier fault, and it spreads by itself.
    """
    if not is_traced(valid) and getattr(valid, "is_fully_addressable", True):
        if not np.all(valid):
            known = jax.lax.stop_gradient(values) if is_traced(values) else values
            bad = np.broadcast_to(known, np.shape(valid))[~np.asarray(valid)]
            raise error(message.replace("{}", str(bad[0])))
    elif is_collecting():
        values = jax.lax.stop_gradient(jnp.asarray(values))
        _report_values(valid | (values != values), values, message, error)


def _report_values(valid: Array, values: Array, message: str, error: type[EmbraxError]) -> None:
    layer, is_floating = running_layer(), jnp.issubdtype(values.dtype, jnp.floating)
    site = _Site(error, f"{layer}: {message}" if layer else message, is_floating)
    # The same in every process and run, so that they compile the same program. A NaN ranks below
    # an index out of range, which may be its cause.
    code = zlib.crc32(repr(site).encode()) >> 3 | 1 << (29 if error is NonFiniteError else 30)
    _SITES[code] = site
    bits = values.astype(jnp.float32).view(jnp.int32) if is_floating else values.astype(jnp.int32)
    value = jnp.where(valid, _NO_VALUE, jnp.maximum(bits, _NO_VALUE + 1)).max(initial=_NO_VALUE)
    report(fault_of(jnp.where(value == _NO_VALUE, NOTHING, code), value))


def note_count(count: Array) -> None:
    """Says how many labels a loss counted. A mean over none is NaN through nobody's fault."""
    if is_collecting():
        report(fault_of(jnp.where(count == 0, NO_LABEL_COUNTED, LABELS_COUNTED)))


def refusing_nan() -> contextlib.AbstractContextManager[None]:
    """Within the block, NaN in a model's output is a fault, since `argmax` would hide it."""
    return _refusing_nan(True)  # type: ignore[no-any-return]


def check_output(output: Any) -> None:
    """Takes what a module returns to a caller that is no module."""
    if _refusing_nan.value and is_collecting():
        for x in jax.tree.leaves(output):
            if is_traced(x) and jnp.issubdtype(x.dtype, jnp.floating):
                message = "its output holds {}. Look for NaN or infinity in the batch."
                _report_values(~jnp.isnan(x), x, message, NonFiniteError)


def is_error(fault: Any) -> Any:
    return fault[0] >= NOT_FINITE


def error_of(fault: Any) -> EmbraxError:
    """The error for a fault that is on the host."""
    site, value = _SITES[int(fault[0])], np.int32(fault[1])
    shown = value.view(np.float32) if site.is_floating else value
    return site.error(site.message.replace("{}", str(shown)))


def worst(*faults: Array | None) -> Array | None:
    """One fault for all, each of which may have leading axes. It takes no gather across devices."""
    present = [x for x in faults if x is not None]
    if len(present) < 2 and all(x.ndim == 1 for x in present):
        return next(iter(present), None)
    code = functools.reduce(jnp.maximum, (x[..., 0].max(initial=NOTHING) for x in present))
    values = (jnp.where(x[..., 0] == code, x[..., 1], _NO_VALUE) for x in present)
    return fault_of(code, functools.reduce(jnp.maximum, (x.max(initial=_NO_VALUE) for x in values)))


def with_faults(fn: Callable[[], T]) -> tuple[T, Array | None]:
    """`fn()`, which gives a pytree of arrays, and its fault, or `None` if it checks nothing."""
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return fn(), None
    with _collecting(True):
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    results, fault = _run(traced)
    return jax.tree.unflatten(jax.tree.structure(shapes), results), fault


def _has_reports(traced: Any) -> bool:
    return _report.name in primitives_in(traced)


def _programs_in(equation: Equation) -> Iterator[Any]:
    for value in equation.params.values():
        yield from (x for x in (value if type(value) is tuple else [value]) if hasattr(x, "eqns"))


def _run(traced: Any, *arrays: Array) -> tuple[list[Array], Array | None]:
    program, faults = as_program(traced, inlines=_has_reports), []
    values = dict(enumerate(arrays)) | program.constants
    for equation in program.equations:
        operands = [values[index] for index in equation.inputs]
        if equation.name == _report.name:
            results, fault = list[Array](), operands[0]
        elif any(map(_has_reports, _programs_in(equation))):
            results, fault = _enter(equation, operands)
        else:
            results, fault = equation.run(*operands), None
        faults.append(fault)
        values.update(zip(equation.outputs, results, strict=True))
    return [values[index] for index in program.outputs], worst(*faults)


def _enter(equation: Equation, operands: list[Any]) -> tuple[Any, Any]:
    """Runs a loop, a branch or a call anew, so that it gives its fault too."""
    name, params = equation.name, equation.params
    nothing = vary(fault_of(NOTHING), varying_axes(operands))

    def runner(traced: Any) -> Callable[..., Any]:
        def run(*arrays: Array) -> Any:
            results, fault = _run(traced, *arrays)
            return results, worst(fault, nothing)

        return run

    if name == "remat2":
        options = {key: params[key] for key in ("policy", "prevent_cse")}
        return jax.checkpoint(runner(params["jaxpr"]), **options)(*operands)  # type: ignore[no-any-return]
    if name == "cond" and not params.get("branches_platforms"):
        return jax.lax.switch(operands[0], list(map(runner, params["branches"])), *operands[1:])  # type: ignore[no-any-return]
    if name == "scan":
        constants, init, xs = scan_operands(equation, operands)

        def turn(carry: Any, x: Any) -> Any:
            results, fault = runner(params["jaxpr"])(*constants, *carry, *x)
            return results[: len(init)], (results[len(init) :], fault)

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, (ys, faults) = jax.lax.scan(turn, init, xs, **options)
        return [*carry, *ys], worst(faults)
    if name == "while":
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]

        def goes_on(state: Any) -> Any:
            return _run(params["cond_jaxpr"], *operands[:first], *state[0])[0][0]

        def body(state: Any) -> Any:
            results, fault = runner(params["body_jaxpr"])(*operands[first:second], *state[0])
            return results, worst(state[1], fault)

        return jax.lax.while_loop(goes_on, body, (operands[second:], nothing))
    # A custom derivative must stay as it is. Of a second pass XLA keeps what the checks need.
    inside = params.get("call_jaxpr")
    return equation.run(*operands), inside and _run(inside, *jax.lax.stop_gradient(operands))[1]


def _batched(operands: Any, axes: Any) -> Any:
    return _report.bind(worst(jnp.moveaxis(operands[0], axes[0], 0))), []


_report.def_impl(lambda fault: [])
_report.def_abstract_eval(lambda fault: [])
mlir.register_lowering(_report, lambda ctx, fault: [])
# A statement is never dead code. The equation is the last argument in every release of JAX.
partial_eval.dce_rules[_report] = lambda *given: ([True], given[-1])
batching.primitive_batchers[_report] = _batched
ad.primitive_jvps[_report] = lambda faults, _: (_report.bind(*faults), [])
