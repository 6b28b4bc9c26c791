"""One update from gradients that the user has computed."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.checks import require_at_least
from embrax.core.edit.query import trainable
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.faults import is_error, report
from embrax.core.module.bundle import Bundle, bundled
from embrax.core.tracing import is_traced
from embrax.parallel.devices import beside
from embrax.train.arrays import Packed
from embrax.train.health import HEALTHY, Unread, all_finite, choose, is_usable, next_status
from embrax.train.optimizers import updated
from embrax.train.structure import Structure


def apply_gradients(
    structure: Structure, packed: Packed, status: Any, grads: Any, max_skipped: Any, extra: Any
) -> tuple[Packed, Unread | None]:
    max_skipped = (
        max_skipped if max_skipped is None else require_at_least("max_skipped", max_skipped, 0)
    )
    grads = _by_path(structure, grads)
    # All weights are on the devices of the first.
    grads = {k: beside(x, packed.variables.weights[0]) for k, x in grads.items()}
    is_eager = not any(map(is_traced, jax.tree.leaves((packed, grads, extra))))
    status = beside(status, packed.step) if is_eager else None
    apply = _apply if any(map(callable, extra.values())) else _apply_compiled
    *changing, status = apply(structure, max_skipped, packed.changing, status, grads, extra)

    def explain(_: Any) -> str:
        bad = next((path for path, x in grads.items() if not all_finite(x)), None)
        return f"Not finite: {f'the gradient of {bad}' if bad else 'the update'}."

    unread = None if status is None or is_traced(status) else Unread(status, explain)
    return Packed._make((*changing, *packed.constant)), unread


def _by_path(structure: Structure, grads: Any) -> dict[str, Any]:
    if isinstance(structure.outline, Bundle):
        grads = trainable(bundled(grads, "apply_gradients"))
    if not hasattr(grads, "keys"):
        raise ConfigError(
            f"apply_gradients takes a dict of path to array, but got {type(grads).__name__}. "
            "Use ex.grad, or ex.trainable(grads) on what jax.grad gave."
        )
    expected = {path: structure.arrays[path].shape for path in structure.weights}
    given = {path: jnp.shape(value) for path, value in grads.items()}
    if wrong := [path for path in expected | given if given.get(path) != expected.get(path)]:
        lines = (
            f"{path} is {expected.get(path, 'not trainable')} in the model and "
            f"{given.get(path, 'missing')} in the gradients"
            for path in wrong
        )
        raise ShapeError(f"The gradients do not fit ex.trainable(model): {'; '.join(lines)}.")
    return dict(grads)


def _apply(
    structure: Structure, max_skipped: Any, changing: Any, status: Any, grads: Any, extra: Any
) -> tuple[Any, Array, Any, Any]:
    def update(grads: Any, opt_state: Any, params: Any) -> Any:
        given = {"grad": grads, **extra} if "value_fn" in extra else extra
        return structure.optimizer.update(grads, opt_state, params, **given)

    variables, step, scaling = changing
    grads, old = structure.packing.pack(grads), (variables.weights, variables.moments)
    new = updated(structure, *old, grads, update)
    before = jnp.asarray(HEALTHY) if status is None else status
    finite = is_usable(0, grads) & all_finite(new[0]) & ~is_error(before)
    weights, moments = choose(finite, new, old)
    after = next_status(before, None, finite, False, max_skipped)
    variables = variables._replace(weights=weights, moments=moments)
    if status is None:
        report(after[:2])
        return variables, step + 1, scaling, None
    return variables, step + ~is_error(after), scaling, after


_apply_compiled = jax.jit(_apply, static_argnums=(0, 1))
