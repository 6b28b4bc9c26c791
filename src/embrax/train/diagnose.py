"""Finding what made a step not finite, by running its batch again."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from embrax.core.debug.nonfinite import NonFinite, first_nonfinite
from embrax.core.edit.query import require_initialized, trainable
from embrax.core.errors import ConfigError
from embrax.core.node import Node, leaves, set_leaves
from embrax.core.numerics.random import as_key
from embrax.core.tracing import is_top_level
from embrax.parallel.batch import split_sizes
from embrax.parallel.devices import replicated
from embrax.train.arrays import Packed
from embrax.train.results import as_result, call_loss, read_loss
from embrax.train.state import TrainState
from embrax.train.strategies.engines import StepContext


def find_nonfinite(
    loss_fn: Callable[..., Any], model: Node, batch: Any, *extra: Any, rng: jax.Array | None = None
) -> NonFinite | None:
    """The layer in which a NaN or an infinity of the loss or its gradient began, or `None`.

    `loss_fn(model, batch, *extra)` is that of a train step, and `rng` feeds its dropout. The result
    has the layer's `.path`, `.is_backward`, and as `.source` any weight or field that was bad from
    the start. The loss is run one operation at a time, which is far slower than a step.

    >>> from embrax import nn
    >>> model = nn.Sequential(nn.ReLU(), nn.Sequential(jnp.log), nn.Tanhshrink())
    >>> find_nonfinite(lambda model, x: model(x).sum(), model, jnp.array([-1.0, 1.0])).path
    '1'
    """
    require_initialized("ex.find_nonfinite", model)
    if not is_top_level():
        raise ConfigError("ex.find_nonfinite looks at values. Call it outside jit, grad and vmap.")
    key = jax.random.key(0) if rng is None else as_key(rng)

    def results(arrays: dict[str, Any], data: dict[str, Any]) -> Any:
        def loss_of(weights: dict[str, Any]) -> Any:
            whole, given = set_leaves(model, arrays | weights), (data["batch"], *data["extra"])
            outcome = call_loss(whole, loss_fn, given, key, jnp.int32(0))
            return as_result("loss", read_loss(outcome.output)["loss"], 0).value, outcome.written

        weights = {path: arrays[path] for path in trainable(model)}
        (loss, buffers), grads = jax.value_and_grad(loss_of, has_aux=True)(weights)
        return loss, grads, buffers

    arrays = {leaf.path: leaf.value for leaf in leaves(model)}
    return first_nonfinite(results, model, arrays, {"batch": batch, "extra": extra})


def _layer_at_fault(context_for: Callable[..., StepContext], given: Any, state: TrainState) -> str:
    """As `find_nonfinite`, with the step's own keys, slices, precision and loss scale."""

    def results(arrays: dict[str, Any], data: dict[str, Any]) -> Any:
        step = context_for(state.structure, arrays["state"], *data["given"])
        weights, _, buffers, _ = arrays["state"].variables
        sizes = split_sizes(step.objective.total_rows, step.accumulate)
        grads, found = step.objective.gradients(
            weights, buffers, step.rows.unpadded(step.batch), sizes
        )
        return found.loss.value, grads, found.buffers

    try:
        found = first_nonfinite(results, state.module(), {"state": state.packed}, {"given": given})
    except Exception as error:  # As when memory runs out. The last good state must not be lost.
        return f" The search for the layer failed with {type(error).__name__}."
    if found is None:
        return ""
    return f" It is first met by {found.layer}." if found.source else f" {found}"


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
        return f"Not finite: {found}.{_layer_at_fault(context_for, given, state)}"
    return "Loss and gradient are finite, so the gradient's norm or the optimiser's rate is not."
