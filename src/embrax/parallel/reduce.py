"""Reducing a list of gradients, wherever they are."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, widen
from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.replicas import REDUCTIONS
from embrax.core.tracing import is_traced


def reduce_grads(grads_list: Iterable[Mapping[str, Any]], op: str = "mean") -> dict[str, Array]:
    """Sums or averages gradients by path, in at least float32, keeping their dtypes.

    The gradients may be on different devices. The result is bound to none, so it works with a
    model or a `TrainState` on any.

    >>> reduce_grads([{"w": jnp.array(1.0)}, {"w": jnp.array(3.0)}], "mean")
    {'w': Array(2., dtype=float32)}
    """
    require_choice("op", op, REDUCTIONS)
    if isinstance(grads_list, Mapping) or not isinstance(grads_list, Iterable):
        raise ConfigError(
            "reduce_grads takes a list with each worker's gradients, but got a "
            f"{type(grads_list).__name__}."
        )
    parts = [as_gradients(grads, f"worker {i}") for i, grads in enumerate(grads_list)]
    if not parts:
        raise ConfigError("reduce_grads needs at least one worker's gradients, but got none.")
    for worker, part in enumerate(parts):
        require_alike(part, f"worker {worker}", parts[0], "worker 0")
    return divided_sum(parts, len(parts) if op == "mean" else None)


def as_gradients(grads: Any, source: str) -> dict[str, Array]:
    if not isinstance(grads, Mapping):
        raise ConfigError(
            f"The gradients of {source} must be a dict of path to array, but are a "
            f"{type(grads).__name__}. Take them from ex.grad(loss_fn), with no loss or aux."
        )
    arrays = {}
    for path, value in grads.items():
        name = f"The gradient {path!r} of {source}"
        if value is None or isinstance(value, Mapping | str):
            raise ConfigError(f"{name} must be an array, but is a {type(value).__name__}.")
        arrays[path] = as_array(value, name)
    return arrays


def require_alike(
    grads: Mapping[str, Array], source: str, first: Mapping[str, Array], first_source: str
) -> None:
    faults = [f"missing  {path}" for path in first if path not in grads]
    for path, value in grads.items():
        if path not in first:
            faults.append(f"extra    {path}")
        elif value.shape != first[path].shape:
            faults.append(f"shape    {path} is {value.shape}, not {first[path].shape}")
    if faults:
        raise ShapeError(
            f"The gradients of {source} do not match those of {first_source}:\n  "
            + "\n  ".join(faults)
            + "\nAll must come from one model, with the same parameters frozen."
        )


def _is_committed(array: Array) -> bool:
    return not is_traced(array) and array.committed


def uncommitted(array: Array) -> Array:
    """`array` on the default device, and free to follow whatever it is combined with."""
    # JAX has no way to release an array but through the host.
    return as_array(np.asarray(array)) if _is_committed(array) else array


def divided_sum(
    parts: Sequence[Mapping[str, Array]],
    divisor: int | None,
    dtypes: Mapping[str, Any] | None = None,
) -> dict[str, Array]:
    """The sum of matching gradients over `divisor`. Floating ones come in their `dtypes`."""
    result = {}
    for path in parts[0]:
        terms = [part[path] for part in parts]
        dtype = jnp.result_type(*terms) if dtypes is None else dtypes[path]
        if homes := [term.sharding for term in terms if _is_committed(term)]:
            terms = jax.device_put(terms, homes[0])
        result[path] = _divided_sum(terms, divisor, dtype)
    return {path: uncommitted(value) for path, value in result.items()}


@functools.partial(jax.jit, static_argnums=(1, 2))
def _divided_sum(terms: list[Array], divisor: int | None, dtype: Any) -> Array:
    if divisor is None and not jnp.issubdtype(dtype, jnp.inexact):
        return jnp.sum(jnp.stack(terms), axis=0)
    total = functools.reduce(jnp.add, map(widen, terms)) / (divisor or 1)
    return total.astype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else total
