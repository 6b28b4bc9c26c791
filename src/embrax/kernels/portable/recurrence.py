"""A recurrent loop whose weights' gradients are each one product, outside the loop.

Differentiating a scan leaves a product for each weight in every step of the backward loop, and
adds them up in the weight's own dtype. Here the loop holds the weights constant. What a change of
them does enters each step as a nudge, and the nudges' cotangents come out stacked.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.settings import WithSettings
from embrax.core.tracing import is_spread, vary, varying_axes

Advance: TypeAlias = Callable[[Callable[[int, Array], Array], Any, Any], tuple[Any, Array]]
"""`advance(product, state, row)` gives the next state and an output, as the body of a scan does.

`product(i, x)` is `x @ matrices[i].T`, and is called once for each matrix.
"""


def _is_product(primitive: Any, *operands: Any, **params: Any) -> bool:
    return bool(primitive.name == "dot_general")


def _scan(
    advance: Advance, reverse: bool, matrices: Any, state: Any, rows: Any, nudges: Any
) -> tuple[tuple[Any, Array], list[Array]]:
    """Also gives what each matrix was multiplied with."""

    # The backward loop reads the products, and computes the gates again from them.
    @functools.partial(jax.checkpoint, policy=_is_product, prevent_cse=False)
    def body(state: Any, item: Any) -> Any:
        inputs = {}

        def product(index: int, x: Array) -> Array:
            inputs[index] = x = x.astype(matrices[index].dtype)
            result = jnp.einsum("ni,oi->no", x, matrices[index])
            return result if item[1] is None else result + item[1][index]

        state, output = advance(product, state, item[0])
        return state, (output, [inputs[index] for index in range(len(matrices))])

    state, (output, inputs) = jax.lax.scan(body, state, (rows, nudges), reverse=reverse)
    return (state, output), inputs


def nudged_scan(
    advance: Advance, reverse: bool, matrices: list[Array], state: Any, rows: Any
) -> Any:
    """The last state and the outputs. `rows[0]` is `(L, N, ...)`, in the products' dtype."""
    scan = WithSettings.current(functools.partial(_scan, advance, reverse))
    return _nudged(scan, [x.astype(rows[0].dtype) for x in matrices], state, rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _nudged(scan: WithSettings, matrices: Any, state: Any, rows: Any) -> Any:
    return scan(matrices, state, rows, None)[0]


@_nudged.defjvp
def _nudged_jvp(scan: WithSettings, primals: Any, tangents: Any) -> Any:
    matrices, state, rows = primals
    driven = rows[0]
    zeros = [jnp.zeros_like(driven, x.dtype, (*driven.shape[:2], len(x))) for x in matrices]
    zeros = vary(zeros, varying_axes(driven))
    loop, einsum = functools.partial(scan, matrices), scan.but_for(jnp.einsum)
    result, linear, inputs = jax.linearize(loop, state, rows, zeros, has_aux=True)
    nudges = [
        einsum("lni,oi->lno", x, change)
        if is_spread(x)
        else einsum("ni,oi->no", jax.lax.collapse(x, 0, 2), change).reshape(zero.shape)
        for x, change, zero in zip(inputs, tangents[0], zeros, strict=True)
    ]
    return result, linear(*tangents[1:], nudges)
