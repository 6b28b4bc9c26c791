"""The two passes of another library's attention kernel, as functions of their own.

Such a kernel offers its backward pass through `jax.vjp` alone, which runs the forward pass too.
What that leaves for the backward pass is the operands, the output, and each row's log-sum-exp.
Given the last two from an earlier run, the forward pass is dead code, and XLA drops it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.tracing import as_program


def _traced(kernel: Callable[..., Array], operands: Any) -> tuple[list[Any], Any, list[int], int]:
    """The leaves and structure of `jax.vjp`'s result, and where the two residuals are."""
    traced, shapes = jax.make_jaxpr(lambda *x: jax.vjp(kernel, *x), return_shape=True)(*operands)
    values = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *operands)
    numbers = as_program(traced).outputs
    outputs = [i for i, number in enumerate(numbers) if number == numbers[0]]
    (sums,) = (i for i, x in enumerate(values) if x.ndim == 3 and x.dtype == jnp.float32)
    if len(outputs) < 2:
        raise NotImplementedError("The kernel does not keep its output for the backward pass.")
    return values, jax.tree.structure(shapes), outputs, sums


def forward(kernel: Callable[..., Array], *operands: Array) -> tuple[Array, Array]:
    """The output, and the log-sum-exp `(N, H, L)`."""
    values, _, _, sums = _traced(kernel, operands)
    return values[0], values[sums]


def backward(
    kernel: Callable[..., Array], operands: Any, output: Array, log_sums: Array, cotangent: Array
) -> Any:
    """The operands' cotangents, from what `forward` gave."""
    values, structure, outputs, sums = _traced(kernel, operands)
    known = dict.fromkeys(outputs, output) | {sums: log_sums}
    _, pull = jax.tree.unflatten(structure, [known.get(i, x) for i, x in enumerate(values)])
    return pull(cotangent)
