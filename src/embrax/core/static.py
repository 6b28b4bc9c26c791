"""Immutable forms of the values that modules hold outside their leaves."""

import collections
import dataclasses
import functools
import pickle
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np

from embrax.core.errors import FrozenError
from embrax.core.foreign import Foreign
from embrax.core.snapshot import can_change, content, take_snapshot

K = TypeVar("K")
V = TypeVar("V")


class FrozenDict(dict[K, V]):
    """An immutable dict that, unlike a plain one, keeps its order through JAX transforms."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        dict.update(self, state["_items"])  # As version 0.1 pickled it.

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A module's dicts are frozen. Use ex.replace, or change a copy: dict(x).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


jax.tree_util.register_pytree_with_keys(
    FrozenDict,
    lambda self: ([(jax.tree_util.DictKey(k), v) for k, v in self.items()], tuple(self)),
    lambda keys, values: FrozenDict(zip(keys, values, strict=True)),
    lambda self: (tuple(self.values()), tuple(self)),
)


def entries(value: object) -> list[tuple[Any, Any]] | None:
    """The (key, item) pairs of a list, tuple, dict or `Foreign`, and else `None`."""
    if isinstance(value, Foreign):
        return value.pairs()
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def refill(container: Any, items: list[Any]) -> Any:
    """An immutable container with the keys of `container` and the given items."""
    if isinstance(container, Foreign):
        return Foreign(container.outline, items)
    if isinstance(container, dict):
        return FrozenDict(zip(container, items, strict=True))
    return container._make(items) if hasattr(container, "_fields") else tuple(items)


def identity(value: Any) -> Any:
    """What a static value is compared by: its type and content, so that 1 is not 1.0 or True."""
    kind: Any = type(value)
    if isinstance(value, float | complex | np.inexact):
        return kind, repr(value)  # Tells -0.0 from 0.0, and lets NaN equal itself.
    if isinstance(value, jax.Array):
        is_key = jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
        with jax.ensure_compile_time_eval():
            data = np.asarray(jax.random.key_data(value) if is_key else value)
        return str(value.dtype), value.shape, data.tobytes()
    if (pairs := entries(value)) is not None:
        return kind, tuple((identity(key), identity(item)) for key, item in pairs)
    if isinstance(value, frozenset):
        return kind, frozenset(map(identity, value))
    if isinstance(value, functools.partial):
        try:
            return kind, identity((value.func, value.args, value.keywords))
        except TypeError:
            return kind, value
    hash(value)
    if dataclasses.is_dataclass(value) and kind.__eq__ is not object.__eq__:
        compared = [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
        return kind, identity(compared)
    # An object is compared by its address, which a change to its settings leaves the same.
    return kind, value, content(take_snapshot(value))


@jax.tree_util.register_static
class Static:
    """A value that is not a leaf. Compiled code is looked up by what it held at first."""

    def __init__(self, value: Any) -> None:
        self._identity = identity(value)
        snapshot = take_snapshot(value)
        self._value, self._snapshot = value, snapshot if can_change(snapshot) else None
        self._is_copy = False

    @property
    def value(self) -> Any:
        """The user's own object until its settings change, and from then on a copy of the old."""
        if self._snapshot is not None and not self._snapshot.holds(self._value):
            if self._is_copy:
                raise FrozenError(
                    f"A {type(self._value).__name__} in a module's field was changed in place, "
                    "which compiled code would not see. Use ex.replace to give the module a new "
                    "one, or keep what changes in an ex.buffer()."
                )
            self._value, self._is_copy = self._snapshot.restored(), True
            self._snapshot = take_snapshot(self._value)
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return repr(self.value)

    def __deepcopy__(self, memo: object) -> "Static":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        name = getattr(self.value, "__name__", None)
        if isinstance(name, str) and getattr(jax.nn, name, None) is self.value:
            return _activation, (name,)  # pickle cannot find functions such as jax.nn.relu.
        return Static, (self.value,)


def _activation(name: str) -> Static:
    return Static(getattr(jax.nn, name))


_exported: collections.Counter[str] = collections.Counter()


def make_exportable(cls: type) -> None:
    """Lets `jax.export` serialise a function that takes this pytree class."""
    name = f"{cls.__module__}.{cls.__qualname__}"
    _exported[name] += 1  # A notebook may define one class many times.
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"{name}#{_exported[name]}",
        serialize_auxdata=pickle.dumps,
        deserialize_auxdata=pickle.loads,
    )


make_exportable(FrozenDict)
make_exportable(Static)
make_exportable(Foreign)
