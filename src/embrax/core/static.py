"""Immutable forms of the values that modules hold outside their leaves."""

import collections
import dataclasses
import enum
import functools
import inspect
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

K = TypeVar("K")
V = TypeVar("V")


class FrozenDict(Mapping[K, V]):
    """An immutable mapping that, unlike `dict`, keeps its order through JAX transforms."""

    def __init__(self, items: Mapping[K, V] | Iterable[tuple[K, V]] = ()) -> None:
        self._items: dict[K, V] = dict(items)

    def __getitem__(self, key: K) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


jax.tree_util.register_pytree_with_keys(
    FrozenDict,
    lambda self: ([(jax.tree_util.DictKey(k), v) for k, v in self.items()], tuple(self)),
    lambda keys, values: FrozenDict(zip(keys, values, strict=True)),
    lambda self: (tuple(self._items.values()), tuple(self._items)),
)


def entries(value: object) -> list[tuple[Any, Any]] | None:
    """The (key, item) pairs of a list, tuple or mapping, and `None` for anything else."""
    if isinstance(value, dict | FrozenDict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def refill(container: Any, items: list[Any]) -> Any:
    """An immutable container with the keys of `container` and the given items."""
    if isinstance(container, dict | FrozenDict):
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
    return kind, value, _settings(value)


def _settings(value: Any, depth: int = 0) -> Any:
    """What an object holds now. It is compared by its address, which a change leaves the same."""
    if value is None or isinstance(value, str | bytes | int | float | complex | enum.Enum):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, hash(value.tobytes())
    if depth > 3 or inspect.isroutine(value) or inspect.ismodule(value):
        return None
    pairs = entries(value)
    if pairs is None:
        kind = value if isinstance(value, type) else type(value)
        if kind.__module__.partition(".")[0] in ("embrax", "jax", "jaxlib", "numpy", "logging"):
            return None
        held = {**vars(kind), **getattr(value, "__dict__", {})}
        pairs = [(name, item) for name, item in held.items() if not name.startswith("_")]
    return tuple((str(key), _settings(item, depth + 1)) for key, item in pairs)


@jax.tree_util.register_static
class Static:
    """Holds a static value that sits in a container beside modules or arrays."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._identity = identity(value)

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
