"""Norm layers, and the running statistics that they keep."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from embrax.core.arrays import widen
from embrax.core.forward.replicas import across_replicas
from embrax.interop.runtime.table import Mutated, aten_rules, torch_rule
from embrax.nn import functional as F
from embrax.nn.functional.moments import Statistics, by_input_statistics, by_running_statistics


def _running_norm(
    per_instance: bool,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array | None,
    variance: Array | None,
    from_input: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Array | Mutated:
    if not from_input and mean is not None and variance is not None:
        return by_running_statistics(x, Statistics(mean, variance), weight, bias, eps, False)
    output, seen = by_input_statistics(x, weight, bias, eps, False, per_instance=per_instance)
    changes = {}
    for position, old, new in ((3, mean, seen.mean), (4, variance, seen.variance)):
        if old is not None and x.size:
            new = lax.stop_gradient(across_replicas(new.mean(0)) if per_instance else new)
            changes[position] = ((1 - momentum) * widen(old) + momentum * new).astype(old.dtype)
    return Mutated(output, changes) if changes else output


@torch_rule("aten._weight_norm")
def _weight_norm(direction: Array, length: Array, dim: int) -> Array:
    """A `dim` of -1 means one norm for the whole weight."""
    axes = [i for i in range(direction.ndim) if dim == -1 or i != dim % direction.ndim]
    wide = widen(direction)
    return (wide * (length / jnp.sqrt((wide**2).sum(axes, keepdims=True)))).astype(direction.dtype)


aten_rules(
    {
        "batch_norm": functools.partial(_running_norm, False),
        "cosine_similarity": F.cosine_similarity,
        "group_norm": lambda *args: F.group_norm(*args[:-1]),
        "instance_norm": functools.partial(_running_norm, True),
        "layer_norm": lambda *args: F.layer_norm(*args[:-1]),
        "rms_norm": F.rms_norm,
    }
)
