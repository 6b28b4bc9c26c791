"""Runs a traced gradient again, in the form that is fastest on the CPU."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from embrax.core.tracing import Equation, as_program, primitives_in, substitute
from embrax.kernels.rewrite.channels_last import CONVOLUTION, Held, run_held
from embrax.kernels.rewrite.folding import folded, folds_in
from embrax.kernels.rewrite.moves import moved_as_bits
from embrax.kernels.rewrite.products import fast_product
from embrax.kernels.rewrite.siblings import computed_together
from embrax.kernels.switch import for_cpu


def run_rewritten(fn: Callable[..., Any], *args: Any, folds: bool = False) -> Any:
    """`fn(*args)` on pytrees of arrays, in a CPU program that nothing will differentiate.

    With `folds`, a convolution's kernel takes in the scaling that follows it, which pays only if
    the kernel is then prepared ahead.
    """
    with for_cpu():
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr = substitute(jaxpr, lambda eqn: fast_product(eqn) or moved_as_bits(eqn))
    arrays = jax.tree.leaves(args)
    if {CONVOLUTION, "concatenate"} & primitives_in(jaxpr):
        results = [x.with_last(None) for x in _run(jaxpr, [Held(x, None) for x in arrays], folds)]
    else:
        results = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *arrays)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(jaxpr: Any, inputs: list[Held], folds: bool = False) -> list[Held]:
    program = as_program(jaxpr)
    values = dict(enumerate(inputs)) | {i: Held(x, None) for i, x in program.constants.items()}
    sources = {index: equation for equation in program.equations for index in equation.outputs}
    foldable = folds_in(program) if folds else {}
    for equation in program.equations:
        fold = foldable.get(equation.outputs[0]) if equation.outputs else None
        if fold and (product := folded(fold, values[equation.inputs[1]], values)):
            values[equation.outputs[0]] = product
            continue
        stack = None
        if equation.name == "concatenate" and equation.params["dimension"] == 0:
            stack = computed_together(equation.inputs, sources, lambda i: values[i].with_last(None))
        if stack is None:
            results = _apply(equation, [values[index] for index in equation.inputs])
        else:  # JAX drops the single operations when it lowers, unless something else reads them.
            results = [Held(lax.collapse(stack, 0, 2), None)]
        values.update(zip(equation.outputs, results, strict=True))
    return [values[index] for index in program.outputs]


def _apply(equation: Equation, operands: list[Held]) -> list[Held]:
    """Runs an operation, or the program inside it where that is a plain call."""
    name, params = equation.name, equation.params
    if name == "remat2":
        if params["differentiated"] and params["prevent_cse"]:  # As JAX lowers it.
            arrays = lax.optimization_barrier([x.array for x in operands])
            operands = [Held(array, x.last) for array, x in zip(arrays, operands, strict=True)]
        return _run(params["jaxpr"], operands)
    if name == "custom_jvp_call":
        return _run(params["call_jaxpr"], operands)
    if name == "cond" and params.get("branches_platforms"):
        suits = [x is None or "cpu" in x for x in params["branches_platforms"]]
        if any(suits):
            return _run(params["branches"][suits.index(True)], operands[1:])
    return run_held(equation, operands)
