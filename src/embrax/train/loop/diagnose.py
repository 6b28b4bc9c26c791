"""Finding the cause of steps that are not finite, or that keep compiling."""

from typing import Any

import jax
import jax.numpy as jnp

from embrax.core.errors import warn
from embrax.core.node import layout_of, modules
from embrax.parallel.batch import place_batch
from embrax.parallel.devices import replicated
from embrax.parallel.extras import Extras
from embrax.train.state.guard import all_finite
from embrax.train.state.packed import Packed
from embrax.train.state.state import TrainState, packed_of
from embrax.train.stepper import Stepper
from embrax.train.strategies.placement import place_state
from embrax.train.strategies.protocol import Strategy


def first_non_finite(step: Stepper, given: TrainState, batch: Any, extra: Any) -> str:
    """Runs the batch again, and says where NaN or infinity first shows."""
    state, strategy = packed_of(given.replace(), "fit"), step.strategy
    if strategy is not None:
        state = place_state(
            state, Strategy(strategy.devices) if strategy.keeps_replicas else strategy
        )
    structure = state.structure
    batch, rows = place_batch(batch, step.mesh, "looking for a non-finite value")
    extra = extra and Extras(step.mesh).place(extra)

    def flags(changing: Any, constant: Any, batch: Any, extra: Any) -> Any:
        traced = state.holding(changing, constant)
        found = step.step_on(traced, rows, batch, extra, False).gradients(traced.variables)
        given = {"batch": rows.unpadded(batch), "extra": extra}
        inputs = {
            name + jax.tree_util.keystr(path): x
            for name, tree in given.items()
            for path, x in jax.tree.leaves_with_path(tree)
            if jnp.issubdtype(x.dtype, jnp.inexact)
        }
        arrays = structure.by_path(traced.variables.weights) | {
            entry.path: x for entry, x in zip(structure.fixed, traced.fixed, strict=True)
        }
        groups = (
            inputs,
            {f"the model's {path}": x for path, x in arrays.items()},
            {"the loss": found.loss.value},
            {f"the gradient of {path}": x for path, x in structure.by_path(found.grads).items()},
        )
        names[:] = [list(group) for group in groups]
        return [jnp.array([all_finite(x) for x in group.values()], bool) for group in groups]

    names: list[list[str]] = []
    layout = None if step.mesh is None else replicated(step.mesh)
    results = jax.device_get(
        jax.jit(flags, out_shardings=layout)(state.changing, state.constant, batch, extra)
    )
    firsts = [group[ok.argmin()] for group, ok in zip(names, results, strict=True) if not ok.all()]
    return f"Not finite: {', then '.join(firsts)}." if firsts else "It was not so on a second try."


def warn_of_eval_mode(state: Packed) -> None:
    model = state.structure.outline()
    idle = [x.path for x in state.structure.buffers if x.path.endswith("running_mean")]
    for path, node in modules(model):
        settings = layout_of(node).statics
        rate = settings.get("p" if "Dropout" in type(node).__name__ else "dropout")
        idle += [path] if rate and isinstance(rate.value, float) and rate.value > 0 else []
    if idle and not any(layout_of(node).training for _, node in modules(model)):
        warn(
            f"The model is in eval mode, so its dropout and batch statistics are off, as at "
            f"{idle[0] or 'its root'}. Call model.train() first. To keep them off, ex.freeze the "
            "norms and set the rates to 0."
        )


def recompile_cause(step: Stepper) -> str:
    """What differed between the last two compilations."""
    (structure_before, batch_before), (structure, batch) = step.traces[-2:]
    if batch != batch_before:
        before, after = batch_before.split(", "), batch.split(", ")
        changed = [
            ", ".join(x for x in a if x not in b) for a, b in ((before, after), (after, before))
        ]
        return (
            f"the batch's shape or dtype keeps changing, last from {changed[0]} to {changed[1]}. "
            "Pad batches to a few fixed shapes, as ex.DataLoader(..., pad=...) does."
        )
    if structure != structure_before:
        return (
            "the model's static fields or the optimiser keep changing. Hold what varies in arrays."
        )
    return "the batch's structure, or the arrays' devices, keep changing. Keep them fixed."
