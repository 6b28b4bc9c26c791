"""Making the built-in losses of a batch's slices add up to those of the whole batch.

A step averages its slices. That is wrong for a sum, and for a mean over the labels that count, but
right for a sum that the user divides by the rows. So each such loss is weighed by how much it moves
the objective on the whole batch, against how much it does on the slice. Neither runs the model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import is_floating
from embrax.core.forward.marks import Mark, run_marked


class Slope(NamedTuple):
    """How the objective, which is a program's first output, moves with one marked loss.

    For a loss that only metrics use, it is how the other outputs move.
    """

    size: int
    by_value: Array
    by_total: Array


Slopes = dict[tuple[int, ...], Slope]
"""By the path of each mark."""


def slopes_of(traced: Any, rows: int) -> Slopes:
    """The slopes where every mean is 1 and every sum is `rows`, so that the model is dead code."""
    sizes, shapes = {}, {}

    def note(mark: Mark) -> Array:
        sizes[mark.place.path] = mark.size
        shapes[mark.place.path] = 2, *mark.place.lengths, *mark.value.shape
        return mark.value

    def objective(nudges: dict[Any, Array]) -> Array:
        def nudged(mark: Mark) -> Any:
            of_value, of_total = (x[mark.place.turns] for x in nudges[mark.place.path])
            if mark.divisor is None:
                return (rows + of_value + of_total).astype(mark.value.dtype)
            return (1 + of_value + of_total / _nonzero(mark.divisor)).astype(mark.value.dtype)

        first, *others = run_marked(traced, nudged)
        # Unequal weights keep two metrics from cancelling.
        rest = sum(x.sum() / (1.37 + i) for i, x in enumerate(others) if is_floating(x))
        return jnp.stack([first, rest])

    jax.eval_shape(lambda: run_marked(traced, note))
    found = jax.jacrev(objective)({path: jnp.zeros(shape) for path, shape in shapes.items()})
    return {
        path: Slope(sizes[path], *jnp.where(of_loss[0] != 0, of_loss, of_metrics))
        for path, (of_loss, of_metrics) in jax.lax.stop_gradient(found).items()
    }


def weighed(fn: Callable[[], Any], rows: int, whole: Slopes, whole_rows: int) -> Any:
    """`fn()` for a slice of `rows` rows. Its first leaf is the total of its loss."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    own = slopes_of(traced, rows)

    def substitute(mark: Mark) -> Array:
        if own.keys() != whole.keys():  # A loop in Python over the rows has other losses.
            return mark.value
        here, there = own[mark.place.path], whole[mark.place.path]
        is_over_rows = there.size * rows == here.size * whole_rows
        if not is_over_rows or there.by_total.shape != here.by_total.shape:
            return mark.value
        by_value, turns = here.by_value[mark.place.turns], mark.place.turns
        weight = there.by_total[turns] / _nonzero(by_value)
        alone = 1 if mark.divisor is None else 1 / _nonzero(mark.divisor)
        is_usable = (by_value != 0) & (there.by_value[turns] != 0) & jnp.isfinite(weight)
        return (mark.total * jnp.where(is_usable, weight, alone)).astype(mark.value.dtype)

    return jax.tree.unflatten(jax.tree.structure(shapes), run_marked(traced, substitute))


def _nonzero(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)
