"""Finding and undoing the norms of `parametrizations`."""

from embrax.core.node import N, Node
from embrax.nn.utils.convert import remove
from embrax.nn.utils.derived import origin

__all__ = ["is_parametrized", "remove_parametrizations"]


def is_parametrized(module: Node, tensor_name: str | None = None) -> bool:
    """Whether that parameter of the module, or any, has a norm from `parametrizations`."""
    return any(x.is_nested and tensor_name in (None, x.name) for x in origin(type(module))[1])


def remove_parametrizations(module: N, tensor_name: str, leave_parametrized: bool = True) -> N:
    """A copy with a plain parameter again: the computed value, or else the stored `original`."""
    return remove("parametrize.remove_parametrizations", module, tensor_name, leave_parametrized)
