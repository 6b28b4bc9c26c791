"""The adaptive softmax: a softmax over frequent classes and clusters, and one in each cluster."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import widen
from embrax.core.errors import ShapeError
from embrax.core.numerics.precision import for_sums
from embrax.nn.functional.embeddings import as_indices
from embrax.nn.functional.losses.operands import result_dtype
from embrax.nn.functional.losses.reduction import reduce_losses


def _parts(head: Array, tails: Sequence[Array]) -> list[Array]:
    """The log-probabilities of the frequent classes, and those of each cluster's classes."""
    first, shortlist = jax.nn.log_softmax(widen(head)), head.shape[-1] - len(tails)
    rest = (
        jax.nn.log_softmax(widen(tail)) + first[..., place, None]
        for place, tail in enumerate(tails, shortlist)
    )
    return [first[..., :shortlist], *rest]


def clustered_log_probs(head: Array, tails: Sequence[Array]) -> Array:
    """Every class's log-probability, from the logits of the head and of each cluster."""
    return jnp.concatenate(_parts(head, tails), -1).astype(for_sums(head).dtype)


def clustered_loss(head: Array, tails: Sequence[Array], target: Array) -> tuple[Array, Array]:
    """Each target's log-probability, and minus their mean."""
    parts = _parts(head, tails)
    labels = as_indices(target, sum(part.shape[-1] for part in parts), "target")
    if labels.shape != head.shape[:-1]:
        raise ShapeError(
            f"target must have shape {head.shape[:-1]}, with a label for each input, "
            f"but got {labels.shape}."
        )
    output = jnp.full(labels.shape, jnp.nan, parts[0].dtype)
    for part in parts:
        found = jnp.take_along_axis(part, labels[..., None], -1, mode="clip")[..., 0]
        output = jnp.where((labels >= 0) & (labels < part.shape[-1]), found, output)
        labels = labels - part.shape[-1]
    return output.astype(for_sums(head).dtype), reduce_losses(-output, "mean", result_dtype(head))
