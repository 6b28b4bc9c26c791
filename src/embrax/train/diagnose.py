"""Finding the cause of steps that are not finite, or that keep compiling."""

from typing import Any

import jax
import jax.numpy as jnp

from embrax.parallel.batch import place_batch
from embrax.parallel.devices import replicated
from embrax.parallel.strategies import Synchronous
from embrax.train.placement import place_state
from embrax.train.state import TrainState, all_finite
from embrax.train.step import TrainStep


def first_non_finite(step: TrainStep, state: TrainState, batch: Any) -> str:
    """Runs the batch again, and says where NaN or infinity first shows."""
    state = state.replace()
    if step._strategy is not None:
        state = place_state(state, Synchronous(devices=step._strategy.devices))
    plan = state._plan
    batch, rows = place_batch(batch, step._mesh, "looking for a non-finite value")

    def flags(moving: Any, still: Any, batch: Any) -> Any:
        totals = step._work(plan, rows, moving, still, batch).whole_batch(moving)
        inputs = jax.tree.leaves_with_path(rows.unpadded(batch))
        arrays = plan.by_path(moving.weights) | {
            entry.path: x for entry, x in zip(plan.fixed, still.fixed, strict=True)
        }
        groups = (
            {f"batch{jax.tree_util.keystr(path)}": x for path, x in inputs},
            {f"the model's {path}": x for path, x in arrays.items()},
            {"the loss": totals.metrics["loss"].value},
            {f"the gradient of {path}": x for path, x in plan.by_path(totals.grads).items()},
        )
        names[:] = [list(group) for group in groups]
        return [jnp.array([all_finite(x) for x in group.values()], bool) for group in groups]

    names: list[list[str]] = []
    layout = None if step._mesh is None else replicated(step._mesh)
    results = jax.device_get(
        jax.jit(flags, out_shardings=layout)(state._moving, state._still, batch)
    )
    firsts = [group[ok.argmin()] for group, ok in zip(names, results, strict=True) if not ok.all()]
    return f"Not finite: {', then '.join(firsts)}." if firsts else "It was not so on a second try."


def recompile_cause(step: TrainStep) -> str:
    """What differed between the last two compilations."""
    (plan_before, batch_before), (plan, batch) = step._traces[-2:]
    if batch != batch_before:
        before, after = batch_before.split(", "), batch.split(", ")
        changed = [
            ", ".join(x for x in a if x not in b) for a, b in ((before, after), (after, before))
        ]
        return (
            f"the batch's shape or dtype keeps changing, last from {changed[0]} to {changed[1]}. "
            "Pad batches to a few fixed shapes."
        )
    if plan != plan_before:
        return (
            "the model's static fields or the optimiser keep changing. Hold what varies in arrays."
        )
    return "the batch's structure, or the arrays' devices, keep changing. Keep them fixed."
