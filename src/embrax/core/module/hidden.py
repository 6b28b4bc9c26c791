"""Finds the layers and arrays inside a static value, where nothing would train or save them."""

import contextlib
import dataclasses
import functools
import inspect
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from embrax.core.foreign import is_pytree
from embrax.core.node import Node
from embrax.core.static import entries

_DEEPEST_MODULE, _DEEPEST_ARRAY = 4, 6


def hidden_modules(value: Any, seen: set[int], depth: int = 0) -> Iterator[Node]:
    """The modules that a closure, a partial or a plain object holds."""
    if isinstance(value, Node):
        yield value
    elif id(value) not in seen and depth < _DEEPEST_MODULE:
        seen.add(id(value))
        for item in _held_by(value):
            yield from hidden_modules(item, seen, depth + 1)


def is_floating_data(value: Any) -> bool:
    """Whether it is any library's floating array. A NumPy scalar is a number like Python's."""
    if isinstance(value, type | np.generic | jax.ShapeDtypeStruct) or not hasattr(
        type(value), "shape"
    ):
        return False
    return any(word in str(getattr(value, "dtype", "")) for word in ("float", "complex"))


def holder_of_arrays(value: Any) -> Any | None:
    """The outermost object in a static value that holds floating arrays, or is a layer with any.

    What a function closes over is a constant, unless it is a layer or Linen's variables.
    """
    seen: set[int] = set()
    level = [(value, value)]
    for _ in range(_DEEPEST_ARRAY + 1):
        following = []
        for item, holder in level:
            if id(item) in seen or isinstance(item, Node | str | int | float):
                continue
            seen.add(id(item))
            if _is_function(item):
                holder = None
            elif holder is None and _is_layer(item):
                holder = item
            is_layer_state = isinstance(item, jax.Array) and _is_layer(holder)
            if not is_floating_data(item) and not is_layer_state:
                following += [(inner, holder) for inner in _held_by(item)]
            elif holder is not None:
                return holder
        level = following
    return None


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or type(value) is functools.partial


def _is_layer(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("params"), dict)
    return callable(value) and is_pytree(value) and not isinstance(value, functools.partial)


def _held_by(value: Any) -> list[Any]:
    if (pairs := entries(value)) is not None:
        return [item for _, item in pairs]
    if isinstance(value, frozenset):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        held = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable is not assigned yet.
                held.append(cell.cell_contents)
        return held
    if isinstance(value, type | jax.Array | logging.Logger) or inspect.ismodule(value):
        return []
    held = list(getattr(value, "__dict__", {}).values())
    if dataclasses.is_dataclass(value):
        return held + [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    slots = getattr(type(value), "__slots__", ())
    return held + [getattr(value, name, None) for name in slots if not name.startswith("__")]
