"""Makes the sums of a traced half-precision gradient in float32.

JAX transposes a broadcast into a sum, a lookup into a scatter, and a scan's constant into a running
total, all in the array's own dtype. In bfloat16 such a sum stops growing once it is 256 times its
terms. The built-in layers avoid that themselves; this pass does it for the user's own code.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from embrax.core.arrays import is_half, widen
from embrax.core.tracing import substitute


def with_wide_sums(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` on pytrees of arrays, for a result that nothing will differentiate in another way."""

    def widened(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        traced = substitute(traced, _wide_form)
        results = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return widened


def _wide_form(eqn: Any) -> Callable[..., Any] | None:
    name = eqn.primitive.name
    if name == "scan" and not eqn.effects and (totals := _running_totals(eqn)):
        return functools.partial(_scan, eqn, totals)
    if name not in _FORMS or not is_half(result := eqn.outvars[0].aval):
        return None
    # A product accumulates in float32 already. But a weight's gradient, which contracts the rows
    # of both operands, may go on to be summed over devices.
    if name == "dot_general" and not all(0 in x for x in eqn.params["dimension_numbers"][0]):
        return None
    form = functools.partial(_FORMS[name], eqn)

    def float32_sum(*operands: Array) -> Array:
        return form(*operands).astype(result.dtype)

    return float32_sum


def _reduction(eqn: Any, operand: Array) -> Any:
    return eqn.primitive.bind(widen(operand), **eqn.params)


def _product(eqn: Any, *operands: Array) -> Any:
    wide = {"preferred_element_type": jnp.dtype(jnp.float32)}
    return eqn.primitive.bind(*operands, **eqn.params | wide)


def _scatter(eqn: Any, operand: Array, indices: Array, updates: Array) -> Array:
    names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
    options = {name: eqn.params[name] for name in names}
    return lax.scatter_add(widen(operand), indices, widen(updates), **options)


def _running_totals(eqn: Any) -> dict[int, int]:
    """The half-precision carries that a scan only adds cotangents to, as output: input."""
    body = eqn.params["jaxpr"].jaxpr
    carries = sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, body.outvars, strict=True)
    )
    unsliced = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, body.invars, strict=True))
    readers = collections.defaultdict(list)
    for inner in body.eqns:
        for var in inner.invars:
            readers[id(var)].append(inner)
    for index, var in enumerate(body.outvars):
        readers[id(var)].append(index)

    def only_adds(var: Any, output: int) -> bool:
        while len(found := readers[id(var)]) == 1 and not isinstance(found[0], int):
            if found[0].primitive.name != "add_any":
                return False
            var = found[0].outvars[0]
        return found == [output]

    inputs = enumerate(range(unsliced - carries, unsliced))
    return {
        k: i for k, i in inputs if is_half(body.invars[i].aval) and only_adds(body.invars[i], k)
    }


def _scan(eqn: Any, totals: dict[int, int], *operands: Array) -> list[Array]:
    body, wide = eqn.params["jaxpr"], set(totals.values())
    types = [var.aval for var in body.jaxpr.invars]

    def step(*args: Array) -> list[Array]:
        given = (jnp.zeros_like(x, types[i].dtype) if i in wide else x for i, x in enumerate(args))
        results = jax.core.eval_jaxpr(body.jaxpr, body.consts, *given)
        return [args[totals[k]] + x if k in totals else x for k, x in enumerate(results)]

    widened = (
        x.update(dtype=jnp.dtype(jnp.float32)) if i in wide else x for i, x in enumerate(types)
    )
    results = eqn.primitive.bind(
        *(widen(x) if i in wide else x for i, x in enumerate(operands)),
        **eqn.params | {"jaxpr": jax.make_jaxpr(step)(*widened)},
    )
    return [x.astype(types[totals[k]].dtype) if k in totals else x for k, x in enumerate(results)]


_FORMS: dict[str, Callable[..., Array]] = {
    "reduce_sum": _reduction,
    "reduce_window_sum": _reduction,
    "cumsum": _reduction,
    "dot_general": _product,
    "scatter-add": _scatter,
}
