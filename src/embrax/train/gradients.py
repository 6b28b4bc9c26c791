"""From a user's loss function to gradients, over one device's slices of the batch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import is_half, widen
from embrax.core.errors import ConfigError
from embrax.core.forward.faults import is_error, with_faults, worst
from embrax.core.forward.marks import has_batch_statistics, has_marked_losses, marking, suits_shards
from embrax.core.numerics.gradient_sums import with_wide_sums
from embrax.core.numerics.mean import Mean, PerExample, Sum
from embrax.core.numerics.precision import autocast
from embrax.kernels.loops import fast_scan
from embrax.kernels.rewrite.replay import run_rewritten
from embrax.train import parts
from embrax.train.results import Bare, Scattered, as_result, call_loss, read_loss
from embrax.train.slices import Slopes, slopes_of, weighed
from embrax.train.structure import Structure


class Forward(NamedTuple):
    """The loss, the metrics, the buffers after the pass, and any value that was out of range."""

    loss: Mean
    metrics: dict[str, Mean]
    buffers: tuple[Array, ...]
    fault: Array | None


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss function, and the arrays that stay the same throughout one step.

    Attributes:
        total_rows: Those of the whole batch, or 0 if it has none.
        on_cpu: Whether the program is certain to be compiled for the CPU.
        is_halted: Whether an earlier step has failed, so that this one must change nothing.
        places: Where each of a shard's rows stands in the whole batch.
        in_eval_mode: Turns off what makes a row's result depend on chance or on other rows.
    """

    loss_fn: Callable[..., Any]
    structure: Structure
    autocast: Any
    fixed: tuple[Array, ...]
    extra: tuple[Any, ...]
    step: Array
    key: Array
    loss_scale: Array | None
    total_rows: int
    on_cpu: bool = False
    is_halted: Any = False
    places: Array | None = None
    in_eval_mode: bool = False

    def _rows(self, batch: Any) -> int:
        return self.total_rows and len(jax.tree.leaves(batch)[0])

    def forward(
        self, weights: Any, buffers: Any, batch: Any, key: Array, notes: list[bool] | None = None
    ) -> Forward:
        """One pass. `notes` learns whether a buffer's new value depends on the shard."""
        model = self.structure.model(weights, buffers, self.fixed)
        model = model.eval() if self.in_eval_mode else model

        def results() -> Any:
            outcome = call_loss(model, self.loss_fn, (batch, *self.extra), key, self.step)
            if notes is not None:
                notes.append(outcome.shard_dependent)
            named, rows = read_loss(outcome.output), self._rows(batch)
            return {k: as_result(k, x, rows) for k, x in named.items()}, outcome.written

        with autocast(self.autocast):
            (metrics, written), fault = with_faults(results)
        new = tuple(map(written.get, self.structure.buffers, buffers))
        return Forward(metrics.pop("loss"), metrics, new, fault)

    def marked(self, *arguments: Any, **options: Any) -> Forward:
        with marking():
            return self.forward(*arguments, **options)

    def suits_shards(self, weights: Any, buffers: Any, shard: Any) -> bool:
        """Whether its built-in parts, run by each replica, give the whole batch's answer."""
        notes: list[bool] = []
        traced = jax.make_jaxpr(lambda: self.marked(weights, buffers, shard, self.key, notes))()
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
        if self.autocast is not None or any(map(is_half, self.structure.arrays.values())):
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
        # A loss of NaN is what keeps every strategy, on every device, from applying the step.
        is_refused = self.is_halted | (found.fault is not None and is_error(found.fault))
        total, *rest = jax.tree.leaves(found.loss)
        loss = jax.tree.unflatten(
            jax.tree.structure(found.loss), [jnp.where(is_refused, jnp.nan, total), *rest]
        )
        return grads, found._replace(loss=loss, metrics=metrics), count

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
        batch = jax.tree.map(lambda x: x[: sum(sizes)], batch) if sizes else batch
        places = jnp.arange(sum(sizes)) if self.places is None else self.places[: sum(sizes)]
        if len(sizes) < 2:
            batch = constrain(batch) if sizes else batch
            forward = functools.partial(self.forward, buffers=buffers, batch=batch, key=self.key)
            return self._gradient(forward, weights, axis, places)[:2]  # type: ignore[no-any-return]

        whole = self._slopes(weights, buffers, batch, sizes[0])

        def body(carry: Any, item: Any) -> Any:
            summed, buffers = carry
            # Without the barrier, XLA may keep every unrolled slice's activations at once.
            summed, (index, (part, at)) = jax.lax.optimization_barrier((summed, item))
            rest = buffers, constrain(part), jax.random.fold_in(self.key, index)
            forward = functools.partial(self._of_slice, whole, sum(sizes), rest)
            grads, found, count = self._gradient(forward, weights, axis, at)
            pairs, weight = zip(summed, grads, strict=True), count + isinstance(found.loss, Sum)
            summed = tuple(total + (g * weight).astype(total.dtype) for total, g in pairs)
            return (summed, found.buffers), ((found[:2], jnp.asarray(count)), found.fault)

        carry = tuple(jnp.zeros_like(widen(x)) for x in weights), tuple(buffers)
        start, done, results, fault = 0, 0, [], None
        for size, alike in itertools.groupby(sizes):
            n = len(list(alike))
            items = jnp.arange(done, done + n), _slices((batch, places), start, n, size)
            carry, (result, faults) = fast_scan(body, carry, items)
            results.append(result)
            start, done, fault = start + n * size, done + n, worst(fault, faults)
        means, count = jax.tree.map(lambda *each: sum(x.sum(0) for x in each), *results)
        grads = tuple((x / jnp.where(count == 0, 1, count)).astype(x.dtype) for x in carry[0])
        return grads, Forward._make((*means, carry[1], fault))

    def _of_slice(self, whole: Slopes, whole_rows: int, rest: Any, weights: Any) -> Any:
        if not whole:
            return self.forward(weights, *rest)
        marked = functools.partial(self.marked, weights, *rest)
        return weighed(marked, self._rows(rest[1]), whole, whole_rows)

    def _slopes(self, weights: Any, buffers: Any, batch: Any, size: int) -> Slopes:
        def traced(rows: Any) -> Any:
            return jax.make_jaxpr(lambda: self.marked(weights, buffers, rows, self.key))()

        if not has_marked_losses(traced(jax.tree.map(lambda x: x[:size], batch))):
            return {}
        try:
            return slopes_of(traced(batch), self._rows(batch))
        except (TypeError, ValueError, AssertionError) as error:
            raise ConfigError(
                f"The loss takes a slice of {size} rows but not the whole batch ({error}), so "
                "accumulate cannot weigh its sums and ignored labels. Take the row count from the "
                "batch, as in x.reshape(len(x), -1)."
            ) from error

    def whole_and_halves(self, weights: Any, buffers: Any, rows: Any) -> dict[str, Any]:
        """For `parts.Trials`: each bare result on some rows, and as two slices would give it."""
        marked = functools.partial(self.marked, weights, buffers, rows, self.key)
        traced, whole = jax.make_jaxpr(marked, return_shape=True)()
        named = {"loss": whole.loss, **whole.metrics}
        if has_batch_statistics(traced) or not any(isinstance(x, Bare) for x in named.values()):
            return {}  # BatchNorm is meant to see one slice at a time.
        slopes = slopes_of(traced, parts.ROWS) if has_marked_losses(traced) else {}

        def of_half(item: Any) -> Any:
            return self._of_slice(slopes, parts.ROWS, (buffers, *item), weights)

        each = jax.lax.map(of_half, (parts.halves(rows), jax.random.split(self.key)))
        both = self.forward(weights, buffers, rows, self.key), each
        is_doubtful = parts.may_hide_a_masked_mean(traced)
        found = [{"loss": x.loss, **x.metrics} for x in both]
        return {
            name: [*(x[name].total.sum() / x[name].count.sum() for x in found), is_doubtful]
            for name in named
            if isinstance(named[name], Bare)
        }


def _slices(batch: Any, start: int, count: int, size: int) -> Any:
    """`count` slices of `size` rows from row `start` on, along a new first axis."""
    end = start + count * size
    return jax.tree.map(lambda x: x[start:end].reshape(count, size, *x.shape[1:]), batch)
