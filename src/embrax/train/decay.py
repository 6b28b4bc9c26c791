"""Which parameters weight decay should touch."""

from collections.abc import Mapping
from typing import Any

from embrax.core.checks import require_module
from embrax.core.node import Node, leaves


def _decays(path: str, value: Any) -> bool:
    return bool(value.ndim > 1) and "bias" not in path.rpartition(".")[2].split("_")


def decay_mask(model: Node | Mapping[str, Any]) -> dict[str, bool]:
    """The optax mask that spares norms and biases: `optax.adamw(..., mask=decay_mask(model))`.

    It is false for vectors and scalars, for names such as `bias` or `in_proj_bias`, and for the
    parameters of a class with `Norm` in its name. Given a dict of parameters, as optax passes to
    `mask=decay_mask`, it goes by shapes and names alone.

    >>> from embrax import nn
    >>> decay_mask(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm((2, 2), bias=False)))
    {'0.weight': True, '0.bias': False, '1.weight': False}
    """
    if isinstance(model, Mapping):
        return {path: _decays(path, value) for path, value in model.items()}
    require_module("ex.decay_mask", model)
    return {
        leaf.path: _decays(leaf.path, leaf.value)
        and not any("Norm" in cls.__name__ for cls in type(leaf.owner).__mro__)
        for leaf in leaves(model)
        if leaf.trainable
    }
