"""From a user's loss function to gradients, over one device's slices of the batch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import is_floating, is_half, widen
from embrax.core.errors import warn
from embrax.core.forward.apply import map_modules
from embrax.core.forward.marks import has_marked_losses, marking, suits_shards
from embrax.core.node import Leaf, rebuild
from embrax.core.numerics.gradient_sums import with_wide_sums
from embrax.core.numerics.mean import Mean, PerExample, Sum
from embrax.core.numerics.precision import autocast, noting_targets
from embrax.kernels.loops import fast_scan
from embrax.kernels.rewrite.replay import run_rewritten
from embrax.train.results import Scattered, as_result, call_loss, read_loss
from embrax.train.rounding import TargetWatch
from embrax.train.slices import Slopes, slopes_of, weighed
from embrax.train.state.structure import Structure


class Forward(NamedTuple):
    """The loss, the metrics, and the buffers after the pass."""

    loss: Mean
    metrics: dict[str, Mean]
    buffers: tuple[Array, ...]


class Precision(NamedTuple):
    """A step's dtypes. At most one of the two is set."""

    compute_dtype: Any
    autocast: Any
    watch: TargetWatch


def _rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss function, and the arrays that stay the same throughout one step."""

    loss_fn: Callable[..., Any]
    structure: Structure
    precision: Precision
    fixed: tuple[Array, ...]
    extra: tuple[Any, ...]
    step: Array
    key: Array
    loss_scale: Array | None
    on_cpu: bool
    """Whether the program is certain to be compiled for the CPU."""
    places: Array | None = None
    """Where each of a shard's rows stands in the whole batch."""
    total_rows: int = 0

    def _cast(self, array: Array, stored: Any = None) -> Array:
        """`array` in the `compute_dtype`, or else a master weight in its `stored` dtype."""
        dtype = stored if self.precision.compute_dtype is None else self.precision.compute_dtype
        return array.astype(dtype) if dtype is not None and is_floating(array) else array

    def _cast_param(self, leaf: Leaf) -> Any:
        return self._cast(leaf.value) if leaf.kind == "param" else leaf.value

    def forward(
        self, weights: Any, buffers: Any, batch: Any, key: Array, notes: list[bool] | None = None
    ) -> Forward:
        """One pass. `notes` learns whether a buffer's new value depends on the shard."""
        structure = self.structure
        pairs = zip(structure.fixed, self.fixed, strict=True)
        fixed = [self._cast(x) if entry.is_param else x for entry, x in pairs]
        by_path = structure.by_path(list(map(self._cast, weights, structure.stack_dtypes)))
        model, cast = structure.model(by_path, buffers, fixed), jax.tree.map(self._cast, batch)
        extra = map_modules(lambda other: rebuild(other, self._cast_param), self.extra)
        with autocast(self.precision.autocast), noting_targets() as targets:
            outcome = call_loss(model, self.loss_fn, (cast, *extra), key, self.step)
        if self.precision.compute_dtype is not None:
            self.precision.watch.note(batch, targets)
        if notes is not None:
            notes.append(outcome.shard_dependent)
        metrics = {k: as_result(k, x, _rows(batch)) for k, x in read_loss(outcome.output).items()}
        pairs = zip(structure.buffers, buffers, strict=True)
        written = tuple(outcome.written.get(entry.path, x) for entry, x in pairs)
        return Forward(metrics.pop("loss"), metrics, written)

    def _marked(self, *arguments: Any, **options: Any) -> Forward:
        with marking():
            return self.forward(*arguments, **options)

    def suits_shards(self, weights: Any, buffers: Any, shard: Any) -> bool:
        """Whether its built-in parts, run by each replica, give the whole batch's answer."""
        notes: list[bool] = []
        traced = jax.make_jaxpr(lambda: self._marked(weights, buffers, shard, self.key, notes))()
        return suits_shards(traced) and not any(notes)

    def _gradient(
        self, forward: Callable[[Any], Forward], weights: Any, axis: str | None, places: Array
    ) -> Any:
        """This device's part of the gradient of one mean, the pass, and that mean's count."""

        def scaled_loss(weights: Any) -> tuple[Array, Any]:
            found = forward(weights)
            count = jax.lax.psum(found.loss.count, axis) if axis else found.loss.count
            loss = found.loss.total / jnp.where(count == 0, 1, count)
            return loss if self.loss_scale is None else loss * self.loss_scale, (found, count)

        gradient = jax.grad(scaled_loss, has_aux=True)
        is_asked = any(dtype is not None for dtype in self.precision[:2])
        if is_asked or any(map(is_half, (*self.structure.weights, *self.structure.fixed))):
            gradient = with_wide_sums(gradient)
        grads, (found, count) = (
            run_rewritten(gradient, weights) if self.on_cpu else gradient(weights)
        )
        scale = self.loss_scale
        grads = tuple(widen(g) if scale is None else widen(g) / scale for g in grads)
        metrics = {
            name: Scattered.of(x, places, self.total_rows) if isinstance(x, PerExample) else x
            for name, x in found.metrics.items()
        }
        return grads, found._replace(metrics=metrics), count

    def gradients(
        self,
        weights: Any,
        buffers: Any,
        batch: Any,
        sizes: Sequence[int],
        axis: str | None = None,
        constrain: Callable[[Any], Any] = lambda batch: batch,
    ) -> tuple[tuple[Array, ...], Forward]:
        """Accumulates over consecutive slices of the given sizes.

        Summed over `axis`, the gradients are those of the mean over all of them.
        """
        sizes = [size for size in sizes if size]
        batch = jax.tree.map(lambda x: x[: sum(sizes)], batch)
        places = jnp.arange(sum(sizes)) if self.places is None else self.places[: sum(sizes)]
        if len(sizes) == 1:
            rest = buffers, constrain(batch), self.key
            return self._gradient(lambda x: self.forward(x, *rest), weights, axis, places)[:2]  # type: ignore[no-any-return]
        whole = self._slopes(weights, buffers, batch, sizes[0])

        def body(carry: Any, item: Any) -> Any:
            summed, buffers = carry
            # Without the barrier, XLA may keep every unrolled slice's activations at once.
            summed, (index, (part, at)) = jax.lax.optimization_barrier((summed, item))
            rest = buffers, constrain(part), jax.random.fold_in(self.key, index)

            def forward(weights: Any) -> Any:
                if not whole:
                    return self.forward(weights, *rest)
                marked = functools.partial(self._marked, weights, *rest)
                return weighed(marked, _rows(part), whole, sum(sizes))

            grads, found, count = self._gradient(forward, weights, axis, at)
            pairs, weight = zip(summed, grads, strict=True), count + isinstance(found.loss, Sum)
            summed = tuple(total + (g * weight).astype(total.dtype) for total, g in pairs)
            return (summed, found.buffers), (found[:2], jnp.asarray(count))

        carry = tuple(jnp.zeros_like(widen(x)) for x in weights), tuple(buffers)
        start, done, results = 0, 0, []
        for size, alike in itertools.groupby(sizes):
            n = len(list(alike))
            items = jnp.arange(done, done + n), _slices((batch, places), start, n, size)
            carry, result = fast_scan(body, carry, items)
            results.append(result)
            start, done = start + n * size, done + n
        means, count = jax.tree.map(lambda *parts: sum(x.sum(0) for x in parts), *results)
        count = jnp.where(count == 0, 1, count)
        return tuple((x / count).astype(x.dtype) for x in carry[0]), Forward._make(
            (*means, carry[1])
        )

    def _slopes(self, weights: Any, buffers: Any, batch: Any, size: int) -> Slopes:
        def traced(rows: Any) -> Any:
            return jax.make_jaxpr(lambda: self._marked(weights, buffers, rows, self.key))()

        if not has_marked_losses(traced(jax.tree.map(lambda x: x[:size], batch))):
            return {}
        try:
            return slopes_of(traced(batch), _rows(batch))
        except (TypeError, ValueError, AssertionError) as error:
            warn(
                f"The loss takes a slice of {size} rows but not the whole batch ({error}), so "
                "accumulate can only average the slices. That is inexact for a summed loss and for "
                "ignored labels. Take the row count from the batch, as in x.reshape(len(x), -1)."
            )
            return {}


def _slices(batch: Any, start: int, count: int, size: int) -> Any:
    """`count` slices of `size` rows from row `start` on, along a new first axis."""
    end = start + count * size
    return jax.tree.map(lambda x: x[start:end].reshape(count, size, *x.shape[1:]), batch)
