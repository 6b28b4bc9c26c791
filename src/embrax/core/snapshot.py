"""The settings of a plain object, such as a config, as they were when a module took it."""

import copy
import enum
import inspect
import itertools
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

_LIBRARIES = "embrax", "jax", "jaxlib", "numpy", "logging"
_SCALARS = str, bytes, numbers.Number, enum.Enum, np.generic
_DEEPEST, _LONGEST = 5, 1000


class Snapshot(NamedTuple):
    """`parts` has an object's attributes or a container's items, and is `None` for the rest."""

    value: Any
    parts: dict[Any, "Snapshot"] | None = None
    whole: Any = None
    """A shallow copy of a container or a NumPy array."""

    def holds(self, now: Any) -> bool:
        """Whether `now` has these settings. A new attribute, such as a cache, is no change."""
        if isinstance(self.value, _SCALARS):
            return type(now) is type(self.value) and repr(now) == repr(self.value)
        if now is not self.value:
            return False
        if isinstance(now, np.ndarray):
            return (now.shape, now.tobytes()) == (self.whole.shape, self.whole.tobytes())
        if self.whole is not None and len(now) != len(self.whole):
            return False
        parts = (_parts(now) or {}) if self.parts else {}
        return all(k in parts and x.holds(parts[k]) for k, x in (self.parts or {}).items())

    def restored(self) -> Any:
        """The object if it is unchanged, and else a copy with the old settings."""
        if self.holds(self.value):
            return self.value
        parts = {key: part.restored() for key, part in (self.parts or {}).items()}
        if isinstance(self.value, tuple):
            items = [parts.get(index, item) for index, item in enumerate(self.value)]
            return getattr(self.value, "_make", tuple)(items)
        if isinstance(self.value, type):
            return type(self.value)(self.value.__name__, (self.value,), parts)
        if isinstance(self.value, dict):
            return (type(self.value) if _is_immutable(self.value) else dict)(self.whole | parts)
        result = copy.copy(self.value if self.whole is None else self.whole)
        for key, part in parts.items():
            (object.__setattr__ if self.whole is None else list.__setitem__)(result, key, part)
        return result


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict | list | tuple):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return dict(itertools.islice(pairs, _LONGEST))
    kind = value if isinstance(value, type) else type(value)
    is_code = inspect.isroutine(value) or inspect.ismodule(value)
    if is_code or isinstance(value, _SCALARS) or kind.__module__.partition(".")[0] in _LIBRARIES:
        return None
    declared = {k: x for base in reversed(kind.__mro__[:-1]) for k, x in vars(base).items()}
    held = {k: x for k, x in declared.items() if not hasattr(x, "__get__")}
    if value is not kind:
        slots = (k for k in getattr(kind, "__slots__", ()) if hasattr(value, k))
        held |= {k: getattr(value, k) for k in slots} | getattr(value, "__dict__", {})
    # A private attribute is a setting only where a property shows it.
    return {
        name: item
        for name, item in held.items()
        if not name.startswith("_") or isinstance(declared.get(name[1:]), property)
    }


def take_snapshot(value: Any, depth: int = 0) -> Snapshot:
    if isinstance(value, np.ndarray):
        return Snapshot(value, None, value.copy())
    if depth > _DEEPEST or isinstance(value, jax.Array) or not (parts := _parts(value)):
        return Snapshot(value)  # An empty list is where a hook puts what it sees, so it may grow.
    whole = copy.copy(value) if isinstance(value, dict | list) else None
    return Snapshot(value, {k: take_snapshot(x, depth + 1) for k, x in parts.items()}, whole)


def _is_immutable(value: Any) -> bool:
    return isinstance(value, tuple | dict) and isinstance(value, Hashable)


def can_change(snapshot: Snapshot) -> bool:
    if _is_immutable(snapshot.value):
        return any(map(can_change, (snapshot.parts or {}).values()))
    return snapshot.parts is not None or snapshot.whole is not None


def content(snapshot: Snapshot) -> Any:
    """A hashable form, which tells apart two snapshots of one object."""
    if isinstance(snapshot.value, np.ndarray):
        return snapshot.whole.shape, hash(snapshot.whole.tobytes())
    if snapshot.parts is None:
        return repr(snapshot.value) if isinstance(snapshot.value, _SCALARS) else id(snapshot.value)
    return tuple((str(key), content(part)) for key, part in snapshot.parts.items())
