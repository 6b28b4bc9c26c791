"""Metrics that average exactly over devices and batches."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, widen
from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError, IndexRangeError, ShapeError
from embrax.core.mean import Mean
from embrax.core.tracing import is_traced

__all__ = ["accuracy", "perplexity", "top_k_accuracy"]


def _labelled(logits: Array, target: Array, ignore_index: int) -> tuple[Array, Array, Array, Array]:
    """The logits, each label's own logit (NaN for a bad label), the labels, and which count."""
    logits, target = widen(as_array(logits, "logits")), as_array(target, "target")
    if not logits.ndim or logits.shape[:-1] != target.shape:
        raise ShapeError(
            "A metric takes logits (..., classes) and a target (...), "
            f"but got {logits.shape} and {target.shape}."
        )
    if not jnp.issubdtype(target.dtype, jnp.integer):
        raise ShapeError(f"target must hold integer class labels, but has dtype {target.dtype}.")
    target = target.astype(int)
    counted = target != ignore_index
    is_bad = counted & ((target < 0) | (target >= logits.shape[-1]))
    if not is_traced(is_bad) and is_bad.any():
        raise IndexRangeError(
            f"target holds the label {target[is_bad][0]}, but there are {logits.shape[-1]} "
            "classes. Number them from 0, and mark the rest with ignore_index."
        )
    own = jnp.take_along_axis(logits, target[..., None], -1, mode="clip")[..., 0]
    return logits, jnp.where(is_bad, jnp.nan, own), target, counted


def top_k_accuracy(logits: Array, target: Array, k: int = 5, *, ignore_index: int = -100) -> Mean:
    """The share of labels among the `k` largest logits. A tie goes to the lower class.

    Shapes: logits `(..., classes)`, target `(...)`. NaN logits give NaN.
    """
    logits, own, target, counted = _labelled(logits, target, ignore_index)
    if require_positive("k", k) > logits.shape[-1]:
        raise ConfigError(f"k must be at most the {logits.shape[-1]} classes, but got {k}.")
    is_lower = jax.lax.broadcasted_iota(target.dtype, logits.shape, target.ndim) < target[..., None]
    ahead = (logits > own[..., None]) | ((logits == own[..., None]) & is_lower)
    hits = jnp.where(jnp.isnan(own) | jnp.isnan(logits).any(-1), jnp.nan, ahead.sum(-1) < k)
    return Mean(jnp.where(counted, hits, 0).sum(), counted.sum())


def accuracy(logits: Array, target: Array, *, ignore_index: int = -100) -> Mean:
    """The share of labels that have the largest logit.

    >>> float(accuracy(jnp.array([[2.0, 1.0], [2.0, 1.0]]), jnp.array([0, 1])))
    0.5
    """
    return top_k_accuracy(logits, target, 1, ignore_index=ignore_index)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Perplexity(Mean):
    def _finish(self, mean: Array) -> Array:
        return jnp.exp(mean) if isinstance(mean, jax.Array) else np.exp(mean)


def perplexity(logits: Array, target: Array, *, ignore_index: int = -100) -> Mean:
    """The exponential of the mean cross-entropy over all tokens, taken after averaging."""
    logits, own, _, counted = _labelled(logits, target, ignore_index)
    losses = jax.nn.logsumexp(logits, -1) - own
    return _Perplexity(jnp.where(counted, losses, 0).sum(), counted.sum())
