"""Connectionist temporal classification."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array
from embrax.core.errors import ConfigError, IndexRangeError, ShapeError
from embrax.core.symbolic import surely_exceeds
from embrax.core.tracing import vary, varying_axes
from embrax.nn.functional.losses.operands import (
    as_integers,
    check_values,
    on_host,
    poison,
    require_index,
    result_dtype,
    widen_to,
    within,
)
from embrax.nn.functional.losses.reduction import Loss, choose_reduction, reduce_losses
from embrax.nn.results import array_or_mean

Lengths: TypeAlias = Array | Sequence[int] | int


@array_or_mean
def ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Loss:
    """Minus the log of the total probability of all paths that spell each target.

    Shapes: `log_probs` is `(T, N, C)`, and the lengths `(N,)`. `targets` is padded to `(N, S)`, or
    holds all labels end to end. Unbatched, they are `(T, C)`, `()` and `(S,)`. A mean is over the
    batch, of each loss divided by its target's length. A target that no path spells has an
    infinite loss (zero with `zero_infinity`) and no gradient.
    """
    reduction = choose_reduction(reduction)
    given = as_array(log_probs, "log_probs")
    if given.ndim not in (2, 3):
        raise ShapeError(f"log_probs must have shape (T, N, C) or (T, C), but got {given.shape}.")
    dtype = result_dtype(given)
    (log_probs,) = widen_to(dtype, given if given.ndim == 3 else given[:, None])
    steps, batch, classes = log_probs.shape
    if require_index("blank", blank) < 0 or surely_exceeds(blank + 1, classes):
        raise ConfigError(f"blank must be a class, from 0 to {classes - 1}, but got {blank}.")
    targets = as_integers(targets, "targets")
    if given.ndim == 2 and targets.ndim == 1:
        targets = targets[None]
    if targets.ndim not in (1, 2) or targets.shape[:-1] not in ((), (batch,)):
        raise ShapeError(
            f"targets must have shape ({batch}, S) or (sum(target_lengths),), "
            f"but got {targets.shape}."
        )
    frames, frames_fit = _read_lengths("input_lengths", input_lengths, batch, steps)
    lengths, valid = _read_lengths("target_lengths", target_lengths, batch, targets.shape[-1])
    if targets.ndim == 1:
        total, wanted = lengths.sum(), f"the number of labels in targets, {targets.size}"
        valid &= check_values("sum(target_lengths)", total, total == targets.size, wanted)
        known = on_host(target_lengths)
        # No path spells more labels than it has steps, so that bounds a width that is traced.
        width = (
            jax.core.min_dim(targets.size, steps) if known is None else int(known.max(initial=0))
        )
        targets = targets.at[(lengths.cumsum() - lengths)[:, None] + jnp.arange(width)[None]].get(
            mode="clip"
        )
    is_label = within(targets, 0, classes - 1) & ~within(targets, blank, blank)
    is_padding = jnp.arange(targets.shape[1])[None] >= lengths[:, None]
    wanted = f"from 0 to {classes - 1} and not the blank ({blank})"
    legal = check_values("targets", targets, is_label | is_padding, wanted, IndexRangeError)
    labels = jnp.where(is_label & ~is_padding, targets.astype(jnp.int32), blank)

    losses = -_log_likelihood(log_probs, labels, frames, lengths, blank)
    if zero_infinity:
        losses = jnp.where(losses == jnp.inf, 0, losses)
    losses = poison(valid & frames_fit & legal.all(1), losses)
    if reduction in ("mean", "weighted"):
        losses = losses / jnp.maximum(lengths, 1).astype(losses.dtype)
    return reduce_losses(losses.reshape(given.shape[1:-1]), reduction, dtype)


def _read_lengths(name: str, value: Any, batch: int, limit: int) -> tuple[Array, Array]:
    """The lengths as int32, and which of them are valid."""
    lengths = as_integers(value, name)
    if lengths.size != batch or lengths.ndim > 1:
        raise ShapeError(f"{name} must have shape ({batch},), but got {lengths.shape}.")
    lengths = lengths.reshape(batch)
    valid = check_values(name, lengths, within(lengths, 0, limit), f"from 0 to {limit}")
    return jnp.where(valid, lengths.astype(jnp.int32), 0), valid


@functools.partial(jax.jit, static_argnums=4)
def _log_likelihood(
    log_probs: Array, labels: Array, frames: Array, lengths: Array, blank: int
) -> Array:
    """The forward algorithm, whose states are the labels with a blank around each."""
    batch, width = labels.shape
    states = jnp.full((batch, 2 * width + 1), blank, jnp.int32).at[:, 1::2].set(labels)
    position = jnp.arange(2 * width + 1)[None]
    may_skip = states != _shift(states, 2, blank)
    running = jnp.arange(log_probs.shape[0])[:, None, None] < frames[None, :, None]
    emitted = jnp.where(running, jnp.take_along_axis(log_probs, states[None], 2), 0)

    def advance(paths: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        scores, is_running = frame
        skipped = jnp.where(may_skip, _shift(paths, 2, -jnp.inf), -jnp.inf)
        arrivals = jnp.stack([paths, _shift(paths, 1, -jnp.inf), skipped])
        return jnp.where(is_running, _log_sum(arrivals, 0) + scores, paths), None

    # Starting on the first blank, one step early, reaches exactly the first two states.
    start = jnp.full(states.shape, -jnp.inf, log_probs.dtype).at[:, 0].set(0)
    paths, _ = jax.lax.scan(advance, vary(start, varying_axes(emitted)), (emitted, running))
    last = 2 * lengths[:, None]
    is_end = ((position == last) | (position == last - 1)) & (last <= 2 * width)
    return _log_sum(jnp.where(is_end, paths, -jnp.inf), 1)


def _shift(values: Array, by: int, fill: float) -> Array:
    return jnp.pad(values, ((0, 0), (by, 0)), constant_values=fill)[:, :-by]


def _log_sum(logs: Array, axis: int) -> Array:
    """`logsumexp`, with a gradient of zero and not NaN where every term is `-inf`."""
    peak = jax.lax.stop_gradient(logs).max(axis)
    empty = peak == -jnp.inf
    total = jnp.exp(logs - jnp.expand_dims(jnp.where(empty, 0, peak), axis)).sum(axis)
    return peak + jnp.log(jnp.where(empty, 1, total))
