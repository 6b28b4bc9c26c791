"""Making the built-in losses of a batch's slices add up to those of the whole batch.

A step averages its slices. That is wrong for a sum, and for a mean over the labels that count, but
right for a sum that the user divides by the rows. So each such loss is weighed by how much it moves
the objective on the whole batch, against how much it does on the slice. Neither runs the model.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.marks import Mark, run_marked


class Slope(NamedTuple):
    """How the objective, which is a program's first output, moves with one marked loss."""

    size: int
    by_value: Array
    by_total: Array


def slopes_of(traced: Any, rows: int) -> list[Slope]:
    """The slopes where every mean is 1 and every sum is `rows`, so that the model is dead code."""
    kinds: list[tuple[int, Any]] = []

    def note(mark: Mark) -> Array:
        kinds.append((mark.size, jax.typeof(mark.value)))
        return mark.value

    def objective(nudges: list[Array]) -> Array:
        pending = iter(nudges)

        def nudged(mark: Mark) -> Any:
            of_value, of_total = next(pending)
            if mark.divisor is None:
                return (rows + of_value + of_total).astype(mark.value.dtype)
            return (1 + of_value + of_total / _nonzero(mark.divisor)).astype(mark.value.dtype)

        return run_marked(traced, nudged)[0]

    jax.eval_shape(lambda: run_marked(traced, note))
    found = jax.grad(objective)([jnp.zeros((2, *kind.shape)) for _, kind in kinds])
    pairs = zip(kinds, jax.lax.stop_gradient(found), strict=True)
    return [Slope(size, *slope) for (size, _), slope in pairs]


def weighed(fn: Callable[[], Any], rows: int, whole: list[Slope], whole_rows: int) -> Any:
    """`fn()` for a slice of `rows` rows. Its first leaf is the total of its loss."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    own = slopes_of(traced, rows)
    # A loop in Python over the rows has other losses in each slice.
    pairs = zip(own, whole if len(own) == len(whole) else itertools.repeat(None), strict=False)

    def substitute(mark: Mark) -> Array:
        here, there = next(pairs)
        is_over_rows = there is not None and there.size * rows == here.size * whole_rows
        if there is None or not is_over_rows or there.by_total.shape != mark.value.shape:
            return mark.value
        weight = there.by_total / _nonzero(here.by_value)
        alone = 1 if mark.divisor is None else 1 / _nonzero(mark.divisor)
        is_usable = (here.by_value != 0) & jnp.isfinite(weight)
        return (mark.total * jnp.where(is_usable, weight, alone)).astype(mark.value.dtype)

    return jax.tree.unflatten(jax.tree.structure(shapes), run_marked(traced, substitute))


def _nonzero(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)
