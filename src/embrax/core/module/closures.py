"""The mutable Python state that a function can reach, to see whether a call of it changed any."""

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from embrax.core.node import Node
from embrax.core.tracing import is_traced

_LIBRARIES = "embrax", "jax", "jaxlib", "numpy", "functools", "logging", "_pytest"
_MUTABLE = list, dict, set, collections.deque, types.CellType
_LONGEST = 1000


def _reached_from(value: Any) -> list[Any]:
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            return [value.cell_contents]
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value)[:_LONGEST]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value) or inspect.isbuiltin(value):
        return [value.__self__]
    is_function = inspect.isfunction(value)
    if is_function and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    module = (value if is_function else type(value)).__module__ or ""
    if module.partition(".")[0] in _LIBRARIES or isinstance(value, type | types.ModuleType | Node):
        return []
    if is_function:
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *named]
    return [vars(value)] if hasattr(value, "__dict__") else []


def _items(holder: Any) -> list[Any]:
    if isinstance(holder, dict):
        return [x for pair in holder.items() for x in pair]
    return _reached_from(holder) if isinstance(holder, types.CellType) else list(holder)


class ReachableState:
    """What the lists, dicts and variables within reach of `roots` hold now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        found: dict[int, Any] = {}
        level = list(roots)
        for _ in range(6):
            level = [found.setdefault(id(x), x) for x in level if id(x) not in found]
            level = [inner for value in level for inner in _reached_from(value)]
        self.has_iterator = any(
            isinstance(x, Iterator) and not hasattr(x, "fileno") for x in found.values()
        )
        self._before = [(x, _items(x)) for x in found.values() if isinstance(x, _MUTABLE)]

    def _changes(self) -> Iterator[tuple[Any, list[Any], list[Any]]]:
        for holder, before in self._before:
            if list(map(id, now := _items(holder))) != list(map(id, before)):
                yield holder, before, now

    def has_changed(self) -> bool:
        return any(self._changes())

    def has_moved_arrays(self) -> bool:
        """Whether a traced array was stored, or an item taken away."""
        return any(
            len(now) < len(before) or any(map(is_traced, jax.tree.leaves(now)))
            for _, before, now in self._changes()
        )

    def restore(self) -> None:
        for holder, before, _ in list(self._changes()):
            if isinstance(holder, types.CellType):
                for value in before:
                    holder.cell_contents = value
                continue
            holder.clear()
            items = (
                zip(before[::2], before[1::2], strict=True) if isinstance(holder, dict) else before
            )
            (holder.update if isinstance(holder, dict | set) else holder.extend)(items)
