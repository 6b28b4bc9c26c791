"""Reading a model's arrays by path."""

from jax import Array

from embrax.core.checks import require_module
from embrax.core.lazy import Placeholder, not_initialized
from embrax.core.module.read import read_leaf
from embrax.core.node import Leaf, Node, leaves


def _leaves(function: str, model: Node) -> list[Leaf]:
    require_module(function, model)
    return leaves(model)


def params(model: Node) -> dict[str, Array]:
    """Every parameter by path, frozen ones too. A tied one appears once, at its source."""
    return {x.path: read_leaf(x) for x in _leaves("ex.params", model) if x.kind == "param"}


def trainable(model: Node) -> dict[str, Array]:
    """The parameters that are not frozen, by path: what an optimiser should see."""
    return {x.path: x.value for x in _leaves("ex.trainable", model) if x.trainable}


def buffers(model: Node) -> dict[str, Array]:
    """Every buffer by path."""
    return {x.path: read_leaf(x) for x in _leaves("ex.buffers", model) if x.kind == "buffer"}


def num_params(model: Node) -> int:
    """The number of values in all parameters, tied ones counted once. Allocates nothing."""
    return sum(int(x.value.size) for x in _leaves("ex.num_params", model) if x.kind == "param")


def is_initialized(model: Node) -> bool:
    """Whether no placeholder is left."""
    return not any(isinstance(x.value, Placeholder) for x in _leaves("ex.is_initialized", model))


def require_initialized(function: str, model: Node) -> None:
    for leaf in _leaves(function, model):
        if isinstance(leaf.value, Placeholder):
            raise not_initialized(f"{leaf.path} of {type(model).__name__}")
