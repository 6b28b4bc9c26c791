"""Gradients with respect to a model's trainable parameters."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
from jax import Array

from embrax.core.arrays import is_array
from embrax.core.checks import require_choice
from embrax.core.edit.query import require_initialized, trainable
from embrax.core.errors import ShapeError
from embrax.core.forward.lift import differentiate
from embrax.core.forward.replicas import REDUCTIONS, all_reduce, require_axis
from embrax.core.node import Node, set_leaves
from embrax.core.numerics.mean import Mean
from embrax.core.tracing import vary

Gradients: TypeAlias = dict
"""A plain `dict` of path to array."""


def value_and_grad(
    fn: Callable[..., Any],
    has_aux: bool = False,
    *,
    axis_name: Hashable | None = None,
    reduce: str = "mean",
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad` of `fn(model, ...)` over `trainable(model)`.

    With `axis_name`, under `jax.pmap` or `jax.shard_map`, each device differentiates its own
    loss; the value and the gradients are then summed or averaged, exactly once. An auxiliary
    output stays each device's own. `fn` may return a `Mean`.

    Inside a loss, `fn` draws keys and updates buffers as usual. Its first argument may also be an
    array or a pytree of arrays, such as a model's input, which then gets its gradient as in JAX.

    >>> value, slope = value_and_grad(lambda x: x**2)(3.0)
    >>> float(value), float(slope)
    (9.0, 6.0)
    """
    require_choice("reduce", reduce, REDUCTIONS)

    def differentiated(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        parts = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, Node))
        is_model = not parts or not all(is_array(x) or isinstance(x, float) for x in parts)
        if is_model:
            require_initialized("ex.grad", model)
        axes = frozenset() if axis_name is None else require_axis(axis_name)

        def local(weights: Any) -> tuple[Array, Any]:
            output = fn(set_leaves(model, weights) if is_model else weights, *args, **kwargs)
            if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
                raise ShapeError(
                    f"has_aux=True needs a (loss, aux) pair, but got {type(output).__name__}."
                )
            loss, aux = output if has_aux else (output, None)
            if isinstance(loss, Mean):
                count = loss.count if axis_name is None else all_reduce(loss.count, axis_name)
                loss = Mean(loss.total, count).value
            return vary(loss, axes), aux

        # Under check_vma, JAX would itself sum the gradient of weights that do not vary.
        weights = trainable(model) if is_model else model
        loss, grads, aux = differentiate(_with_gradient, local, vary(weights, axes), has_aux=True)
        if axis_name is not None:
            loss, grads = all_reduce((loss, grads), axis_name, reduce)
        grads = {path: grads[path] for path in weights} if is_model else grads
        return (loss, aux) if has_aux else loss, grads

    return differentiated


def _with_gradient(fn: Callable[..., Any], weights: Any, has_aux: bool) -> tuple[Any, Any, Any]:
    (loss, aux), grads = jax.value_and_grad(fn, has_aux=has_aux)(weights)
    return loss, grads, aux


def grad(
    fn: Callable[..., Any],
    has_aux: bool = False,
    *,
    axis_name: Hashable | None = None,
    reduce: str = "mean",
) -> Callable[..., Any]:
    """As `value_and_grad`, but gives the gradients alone, or `(gradients, aux)`."""
    both = value_and_grad(fn, has_aux, axis_name=axis_name, reduce=reduce)

    def differentiated(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        value, grads = both(model, *args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def add_grads(a: dict[str, Array], b: dict[str, Array]) -> dict[str, Array]:
    """Sums the gradients that both have, and keeps the rest."""
    for path in a.keys() & b.keys():
        if a[path].shape != b[path].shape:
            raise ShapeError(
                f"The gradients of {path} have shapes {a[path].shape} and {b[path].shape}. "
                "Add only gradients of one model."
            )
    return {**a, **{path: a[path] + x if path in a else x for path, x in b.items()}}
