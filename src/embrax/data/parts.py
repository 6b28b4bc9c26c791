"""The datasets and samplers inside a wrapper, such as PyTorch's `Subset` or `DataLoader`."""

import io
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from embrax.data.collate import is_array

_USUAL_NAMES = ("dataset", "sampler", "batch_sampler")
_DEEPEST = 16


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    slots = (
        name
        for kind in type(value).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    )
    held = {name: getattr(value, name, None) for name in slots}
    return held | dict(getattr(value, "__dict__", {}))


def gives_items(value: Any) -> bool:
    """Whether `value` is like a dataset, a sampler or a loader, and not like a sample."""
    kind = type(value)
    if kind.__module__ == "builtins" or is_array(value) or isinstance(value, Mapping | io.IOBase):
        return False
    return hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")


def is_stream(data: Any) -> bool:
    """Whether `data` gives samples in an order of its own, and has no sample `i`."""
    if not hasattr(type(data), "__iter__") or isinstance(data, set | frozenset):
        return False
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        return True
    # PyTorch's IterableDataset inherits a __getitem__ that raises.
    for kind in type(data).__mro__:
        if kind.__name__ == "IterableDataset":
            return True
        if "__getitem__" in vars(kind):
            break
    return False


def _member(value: Any, name: str) -> Any:
    try:
        return getattr(value, name, None)
    except Exception:  # A property or a __getattr__ may raise anything.
        return None


def _inside(value: Any) -> Iterator[tuple[str, Any]]:
    usual = {name: _member(value, name) for name in _USUAL_NAMES}
    for name, held in (attributes(value) | usual).items():
        if type(held) in (list, tuple, dict):
            # The first item speaks for the rest, which may be millions of samples.
            items: Any = held.values() if isinstance(held, dict) else held
            if gives_items(next(iter(items), None)):
                yield from ((f"{name}.{i}", x) for i, x in enumerate(items) if gives_items(x))
        elif gives_items(held) or (name in usual and hasattr(held, "set_epoch")):
            yield name, held


def parts_of(source: Any, stops_at: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    """`source` and all that it wraps, each once, by path."""
    found, seen = {}, set()

    def visit(path: str, value: Any, depth: int) -> None:
        if id(value) not in seen:
            seen.add(id(value))
            found[path] = value
            if depth < _DEEPEST and not stops_at(value):
                for name, part in _inside(value):
                    visit(f"{path}{name}.", part, depth + 1)

    visit("", source, 0)
    return found


def epoch_takers(source: Any) -> list[Any]:
    """The outermost parts that have `set_epoch`. Each answers for what is inside it."""

    def takes_epoch(part: Any) -> bool:
        return callable(_member(part, "set_epoch"))

    return [part for part in parts_of(source, takes_epoch).values() if takes_epoch(part)]


def tell_epoch(source: Any, epoch: int, *, unwrap: bool = True) -> None:
    for part in epoch_takers(source):
        if unwrap or part is source:
            part.set_epoch(epoch)
