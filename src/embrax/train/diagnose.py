"""Finding what made a step not finite, by running its batch again."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from embrax.parallel.devices import replicated
from embrax.train.arrays import Packed
from embrax.train.state import TrainState
from embrax.train.strategies.engines import StepContext


def first_non_finite_in_step(
    context_for: Callable[..., StepContext], mesh: Mesh | None, given: Any, state: TrainState
) -> str:
    """`context_for(structure, packed, *given)` is the step, and `given` its batch and extras."""
    state = state.with_variables()
    structure, names = state.structure, list[list[str]]()

    def bad_values(packed: Packed, batch: Any, extra: Any) -> Any:
        step = context_for(structure, packed, batch, extra)
        found = step.gradients(packed.variables)
        inputs = {"batch": step.rows.unpadded(batch), "extra": extra}
        arrays, grads = (
            TrainState(structure, packed).arrays(),
            structure.packing.unpack(found.grads),
        )
        stages = (
            {
                k + jax.tree_util.keystr(path): x
                for k in inputs
                for path, x in jax.tree.leaves_with_path(inputs[k])
            },
            {f"the model's {k}": x for k, x in (arrays.weights | arrays.fixed).items()},
            {"the loss": found.loss.value},
            {f"the new {k}": x for k, x in zip(structure.buffers, found.buffers, strict=True)},
            {f"the gradient of {k}": x for k, x in grads.items()},
        )
        floats = [
            {k: x for k, x in each.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
            for each in stages
        ]
        names[:] = map(list, floats)
        # The sum of what is not finite is 0, or else an infinity or NaN.
        return [[jnp.where(jnp.isfinite(x), 0, x).sum() for x in each.values()] for each in floats]

    program = jax.jit(bad_values, out_shardings=mesh and replicated(mesh))
    values = jax.device_get(program(state.packed, *given))
    firsts = (
        next((f"{name} ({x})" for name, x in zip(*stage, strict=True) if x != 0), None)
        for stage in zip(names, values, strict=True)
    )
    if found := ", then ".join(filter(None, firsts)):
        return f"Not finite: {found}."
    return "Loss and gradient are finite, so the gradient's norm or the optimiser's rate is not."
