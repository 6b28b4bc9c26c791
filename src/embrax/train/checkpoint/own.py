"""A strategy's own arrays as named tensors, and the outline by which they are put together again.

In an outline a string names a tensor, a list is a tuple, and a dict is a dict. A dict whose one key
is `""` holds an array for each weight, by path, so that no file depends on how a state is packed.
"""

from collections.abc import Callable
from typing import Any

from embrax.core.arrays import is_array
from embrax.core.errors import ConfigError
from embrax.train.state.packed import Packed


def named_own(state: Packed) -> tuple[Any, dict[str, Any]]:
    """The outline and the tensors."""
    shapes = [x.shape[state.has_replicas :] for x in state.variables.weights]
    tensors = {}

    def axes_before_weights(items: Any) -> int | None:
        if not shapes or len(items) != len(shapes) or not all(map(is_array, items)):
            return None
        lead = max(0, items[0].ndim - len(shapes[0]))
        return lead if [x.shape[lead:] for x in items] == shapes else None

    def visit(name: str, value: Any) -> Any:
        if is_array(value):
            tensors[name] = value
            return name
        if type(value) is dict and all(key and isinstance(key, str) for key in value):
            return {key: visit(f"{name}.{key}", item) for key, item in value.items()}
        if type(value) is not tuple:
            raise ConfigError(
                f"{name} is a {type(value).__name__}, which a checkpoint cannot hold. Make the "
                "strategy's init return arrays, in tuples and in dicts with names as keys."
            )
        if (lead := axes_before_weights(value)) is not None:
            return {"": visit(name, state.structure.by_path(value, lead))}
        return [visit(f"{name}.{index}", item) for index, item in enumerate(value)]

    return visit("strategy", state.variables.own), tensors


def read_own(outline: Any, read: Callable[[str], Any], pack: Callable[[Any], Any]) -> Any:
    if isinstance(outline, str):
        return read(outline)
    if isinstance(outline, list):
        return tuple(read_own(item, read, pack) for item in outline)
    items = {key: read_own(item, read, pack) for key, item in outline.items()}
    return pack(items[""]) if "" in items else items


def from_version_1(header: list[Any], names: list[str]) -> dict[str, Any]:
    """There the header was a name, a device count, and the length of a queue of gradients."""

    def under(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}

    queue = [{"": under(f"queue.{age}.")} for age in range(header[2])]
    arrays = under("strategy.") | ({"queue": queue} if queue else {})
    return {"name": header[0], "keeps_replicas": bool(under("replicas.")), "arrays": arrays}
