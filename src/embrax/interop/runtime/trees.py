"""The nests of tuples and dicts that torch modules take and give."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from embrax.core.static import make_exportable


class Output(Mapping[str, Any]):
    """What transformers calls a `ModelOutput`: fields by attribute, key or position.

    As there, a field that is `None` has no key and no position.
    """

    def __init__(self, fields: Mapping[str, Any], absent: tuple[str, ...] = ()) -> None:
        self._fields, self._absent = dict(fields), absent

    def __getitem__(self, key: str | int | slice) -> Any:
        return self._fields[key] if isinstance(key, str) else self.to_tuple()[key]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and (name in self._fields or name in self._absent):
            return self._fields.get(name)
        raise AttributeError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Output({self._fields})"

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self._fields.values())


def _flatten(output: Output) -> tuple[list[Any], Any]:
    children = [(jax.tree_util.DictKey(key), value) for key, value in output.items()]
    return children, (tuple(output), output._absent)


def _unflatten(names: Any, values: Any) -> Output:
    return Output(dict(zip(names[0], values, strict=True)), names[1])


jax.tree_util.register_pytree_with_keys(Output, _flatten, _unflatten)
make_exportable(Output)


class Nest(NamedTuple):
    """A container as plain data. `kind` is tuple, list, dict, fields, or a named tuple's name.

    While a module is converted, the kind of an argument may be its own class.
    """

    kind: Any
    keys: tuple[Any, ...]
    items: tuple[Any, ...]


def as_nest(value: Any, leaf: Callable[[Any], Any], keeps_classes: bool = False) -> Any:
    """`value` with a `Nest` for each container, and `leaf` of all else."""
    pairs: Mapping[Any, Any]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        pairs = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
        kind, pairs = "fields", pairs | (dict(value) if isinstance(value, Mapping) else {})
    elif isinstance(value, Mapping):
        kind, pairs = "fields" if hasattr(value, "to_tuple") else "dict", value
    elif isinstance(value, tuple) and (names := getattr(value, "_fields", None)):
        kind, pairs = f"named {type(value).__name__}", dict(zip(names, value, strict=True))
    elif isinstance(value, tuple) and (names := getattr(value, "__match_args__", None)):
        kind, pairs = "named Result", dict(zip(names, value, strict=True))
    elif isinstance(value, tuple | list):
        kind, pairs = "tuple" if isinstance(value, tuple) else "list", dict(enumerate(value))
    else:
        return leaf(value)
    is_own = keeps_classes and (dataclasses.is_dataclass(value) or hasattr(value, "_fields"))
    items = tuple(as_nest(x, leaf, keeps_classes) for x in pairs.values())
    return Nest(
        type(value) if is_own and not isinstance(value, Output) else kind, tuple(pairs), items
    )


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)


def from_nest(nest: Any, leaf: Callable[[Any], Any]) -> Any:
    if not isinstance(nest, Nest):
        return leaf(nest)
    pairs = dict(zip(nest.keys, (from_nest(x, leaf) for x in nest.items), strict=True))
    if callable(nest.kind):
        return nest.kind(**pairs)
    if nest.kind == "fields":
        absent = tuple(key for key, value in pairs.items() if value is None)
        return Output({key: x for key, x in pairs.items() if key not in absent}, absent)
    if nest.kind.startswith("named "):
        return _named_tuple(nest.kind.removeprefix("named "), nest.keys)(*pairs.values())
    return (
        pairs if nest.kind == "dict" else (tuple if nest.kind == "tuple" else list)(pairs.values())
    )


def named_leaves(value: Any, name: str = "") -> dict[str, Any]:
    """What a nest, or real containers, hold, by names such as `state[0]`. `None` is left out."""
    nest = value if isinstance(value, Nest) else as_nest(value, lambda x: x)
    if not isinstance(nest, Nest):
        return {} if nest is None else {name: nest}
    found: dict[str, Any] = {}
    for key, item in zip(nest.keys, nest.items, strict=True):
        inner = f"{name}[{key!r}]" if name else str(key)
        found |= named_leaves(item, inner) if isinstance(item, Nest) else {inner: item}
    return {key: item for key, item in found.items() if item is not None}
