"""The reductions that every loss shares."""

from collections.abc import Collection
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError
from embrax.core.forward.faults import note_count
from embrax.core.forward.marks import marked_loss
from embrax.core.forward.replicas import shared_denominator
from embrax.core.numerics.mean import Mean

Loss: TypeAlias = Any
"""An `Array`, or a `Mean` for `reduction="weighted"`. `nn/results.py` tells callers which."""

REDUCTIONS = ("none", "mean", "sum", "weighted")


def choose_reduction(
    reduction: str,
    size_average: bool | None = None,
    reduce: bool | None = None,
    choices: Collection[str] = REDUCTIONS,
) -> str:
    """The name of the reduction. Either legacy flag overrides `reduction`, as in PyTorch."""
    require_choice("reduction", reduction, choices)
    if size_average is None and reduce is None:
        return reduction
    for name, flag in {"size_average": size_average, "reduce": reduce}.items():
        if shape := getattr(flag, "shape", ()):
            raise ConfigError(
                f"{name} must be None, True or False, but got an array of shape {shape}. "
                "Build a loss and then call it, as in nn.MSELoss()(input, target)."
            )
    require_choice("size_average", size_average, (None, True, False))
    require_choice("reduce", reduce, (None, True, False))
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def reduce_losses(
    losses: Array, reduction: str, dtype: DTypeLike, count: Array | int | None = None
) -> Loss:
    """Reduces `losses`, which are held in at least float32. A mean is over `count`, or all."""
    if reduction == "none":
        return losses.astype(dtype)
    count = losses.size if count is None else count
    return reduce_total(losses.sum(), losses.size, reduction, dtype, count)


def reduce_total(
    total: Array, terms: int, reduction: str, dtype: DTypeLike, count: Array | int
) -> Loss:
    """Finishes a summed loss. An array `count` depends on the data, so replicas share it."""
    if reduction == "sum":
        return marked_loss(terms, total.astype(dtype), total)
    if reduction == "weighted":
        return Mean(total, jnp.asarray(count, total.dtype))
    if isinstance(count, int):
        return (total / float(count)).astype(dtype)
    count = shared_denominator(count)
    note_count(count)
    return marked_loss(terms, (total / count).astype(dtype), total, count)
