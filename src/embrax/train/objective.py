"""From a user's loss function to gradients, over one device's micro-batches."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.apply import Outcome, run
from embrax.core.arrays import is_floating, is_half, widen
from embrax.core.errors import ConfigError
from embrax.core.gradient_sums import with_wide_sums
from embrax.core.mean import Mean
from embrax.core.node import Node
from embrax.core.precision import autocast, noting_targets, wide_losses
from embrax.core.replicas import REPLICA_AXIS
from embrax.core.stacking import remembering_stacks
from embrax.core.tracing import has_axis
from embrax.kernels.loops import fast_scan
from embrax.kernels.rewrite.replay import run_rewritten
from embrax.train.plan import Plan
from embrax.train.rounding import TargetWatch

RESERVED_METRICS = ("loss", "skipped", "loss_scale")


class NeedsWholeBatch(Exception):
    """A layer wrote a buffer from one shard alone, which is not the one-device answer."""


def as_mean(value: Any, rows: int, name: str) -> Mean:
    """A scalar counts once for each row, and an array once for each of its values."""
    parts = (value.total, value.count) if isinstance(value, Mean) else (value,)
    if not all(isinstance(x, jax.Array | np.ndarray | np.generic | int | float) for x in parts):
        raise ConfigError(
            f"{name} must be a scalar, an array of per-example values or an ex.Mean, "
            f"but got {type(value).__name__}."
        )
    if isinstance(value, Mean):
        total, count = (widen(jnp.asarray(x)).sum() for x in parts)
        return type(value)(total, jax.lax.stop_gradient(count))
    value = widen(jnp.asarray(value))
    return Mean(value.sum(), float(value.size)) if value.ndim else Mean(value * rows, float(rows))


def as_means(metrics: Any, rows: int, source: str) -> dict[str, Mean]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise ConfigError(
            f"{source} must be a dict of name to value, such as {{'accuracy': hits}}, "
            f"but got {type(metrics).__name__}."
        )
    return {name: as_mean(value, rows, f"The metric {name!r}") for name, value in metrics.items()}


def loss_and_metrics(output: Any, rows: int) -> dict[str, Mean]:
    """What a loss function returned, with the loss under `"loss"`."""
    loss, metrics = output if isinstance(output, tuple) and len(output) == 2 else (output, {})
    means = as_means(metrics, rows, "The second result of loss_fn")
    if taken := [name for name in RESERVED_METRICS if name in means]:
        raise ConfigError(f"The step reports {taken[0]!r} itself. Give your metric another name.")
    return {"loss": as_mean(loss, rows, "The loss"), **means}


def call_loss(model: Node, fn: Callable[..., Any], batch: Any, key: Array) -> Outcome:
    """Runs `fn(model, batch)` under `apply`.

    Code that names `REPLICA_AXIS` where there is none gets one of size 1, so that it works on one
    device and on batches that the devices do not divide.
    """

    def loss(bound: Node) -> Any:
        with wide_losses():
            return fn(bound, batch)

    try:
        return run(model, loss, key)
    except (NameError, ConfigError) as error:
        if (
            has_axis(REPLICA_AXIS)
            or "axis name" not in str(error)
            or REPLICA_AXIS not in str(error)
        ):
            raise

    def alone() -> Any:
        return run(model, loss, key)[:2]

    results = jax.vmap(alone, axis_name=REPLICA_AXIS, axis_size=1)()
    output, written = jax.tree.map(lambda x: x[0], results)
    return Outcome(output, written, False)


class Totals(NamedTuple):
    """The gradient, the buffers after the pass, and the loss among the metrics."""

    grads: tuple[Array, ...]
    buffers: tuple[Array, ...]
    metrics: dict[str, Mean]


class Precision(NamedTuple):
    """A step's dtypes. At most one of the two is set."""

    compute_dtype: Any
    autocast: Any
    watch: TargetWatch


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss function, and the arrays that stay the same throughout one step."""

    loss_fn: Callable[..., Any]
    plan: Plan
    precision: Precision
    fixed: tuple[Array, ...]
    key: Array
    loss_scale: Array | None
    on_cpu: bool = False
    """Whether the program is certain to be compiled for the CPU."""

    def _cast(self, array: Array, stored: Any = None) -> Array:
        """`array` in the `compute_dtype`, or else a master weight in its `stored` dtype."""
        dtype = stored if self.precision.compute_dtype is None else self.precision.compute_dtype
        return array.astype(dtype) if dtype is not None and is_floating(array) else array

    def forward(
        self, weights: dict[str, Array], buffers: Sequence[Array], batch: Any, key: Array
    ) -> tuple[dict[str, Mean], tuple[Array, ...], bool]:
        """The metrics, the new buffers, and whether those depend on which shard was seen."""
        plan = self.plan
        fixed = [
            self._cast(x) if e.is_param else x for e, x in zip(plan.fixed, self.fixed, strict=True)
        ]
        weights = {e.path: self._cast(weights[e.path], e.dtype) for e in plan.weights}
        model, cast = plan.model(weights, buffers, fixed), jax.tree.map(self._cast, batch)
        with autocast(self.precision.autocast), noting_targets() as targets:
            outcome = call_loss(model, self.loss_fn, cast, key)
        if self.precision.compute_dtype is not None:
            self.precision.watch.note(batch, targets)
        metrics = loss_and_metrics(outcome.output, len(jax.tree.leaves(batch)[0]))
        pairs = zip(plan.buffers, buffers, strict=True)
        return (
            metrics,
            tuple(outcome.written.get(e.path, x) for e, x in pairs),
            outcome.shard_dependent,
        )

    @property
    def _has_half_precision(self) -> bool:
        is_asked = any(dtype is not None for dtype in self.precision[:2])
        return is_asked or any(map(is_half, (*self.plan.weights, *self.plan.fixed)))

    def _micro(
        self, weights: Any, buffers: Any, batch: Any, key: Array, axis: str | None
    ) -> tuple[Totals, Any]:
        """This device's part of the gradient of one micro-batch's mean, and that mean's count."""

        def scaled_loss(weights: Any) -> tuple[Array, Any]:
            with remembering_stacks():
                by_path = self.plan.by_path(list(map(self._cast, weights, self.plan.stack_dtypes)))
                metrics, updated, shard_dependent = self.forward(by_path, buffers, batch, key)
            if axis and shard_dependent:
                raise NeedsWholeBatch
            total, count = metrics["loss"].total, metrics["loss"].count
            count = jax.lax.psum(count, axis) if axis else count
            loss = total / jnp.where(count == 0, 1, count)
            scaled = loss if self.loss_scale is None else loss * self.loss_scale
            return scaled, (updated, metrics, count)

        gradient = jax.grad(scaled_loss, has_aux=True)
        if self._has_half_precision:
            gradient = with_wide_sums(gradient)
        grads, (updated, metrics, count) = (
            run_rewritten(gradient, weights) if self.on_cpu else gradient(weights)
        )
        grads = tuple(
            widen(g) if self.loss_scale is None else widen(g) / self.loss_scale for g in grads
        )
        return Totals(grads, updated, jax.tree.map(lambda x: widen(jnp.asarray(x)), metrics)), count

    def gradients(
        self,
        weights: Any,
        buffers: Any,
        batch: Any,
        sizes: Sequence[int],
        axis: str | None = None,
        constrain: Callable[[Any], Any] = lambda batch: batch,
    ) -> Totals:
        """Accumulates over consecutive micro-batches of the given sizes.

        Summed over `axis`, the gradients are those of the mean over all of them.
        """
        sizes = [size for size in sizes if size]
        if len(sizes) == 1:
            only = constrain(jax.tree.map(lambda x: x[: sizes[0]], batch))
            return self._micro(weights, buffers, only, self.key, axis)[0]

        def body(carry: Any, item: Any) -> Any:
            summed, buffers = carry
            # Without the barrier, XLA may keep every unrolled micro-batch's activations at once.
            summed, (index, micro) = jax.lax.optimization_barrier((summed, item))
            key = jax.random.fold_in(self.key, index)
            totals, count = self._micro(weights, buffers, constrain(micro), key, axis)
            summed = tuple(
                s + (g * count).astype(s.dtype) for s, g in zip(summed, totals.grads, strict=True)
            )
            return (summed, totals.buffers), (totals.metrics, jnp.asarray(count))

        carry = tuple(jnp.zeros_like(widen(x)) for x in weights), tuple(buffers)
        start, done, results = 0, 0, []
        for size, alike in itertools.groupby(sizes):
            n = len(list(alike))
            micros = _slices(batch, start, n, size)
            carry, result = fast_scan(body, carry, (jnp.arange(done, done + n), micros))
            results.append(result)
            start, done = start + n * size, done + n
        metrics, count = jax.tree.map(lambda *parts: sum(x.sum() for x in parts), *results)
        count = jnp.where(count == 0, 1, count)
        return Totals(tuple((s / count).astype(s.dtype) for s in carry[0]), carry[1], metrics)


def _slices(batch: Any, start: int, count: int, size: int) -> Any:
    """`count` micro-batches of `size` rows from row `start` on, along a new first axis."""
    end = start + count * size
    return jax.tree.map(lambda x: x[start:end].reshape(count, size, *x.shape[1:]), batch)
