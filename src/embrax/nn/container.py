"""Modules that hold other modules, and add no level of their own to paths."""

from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, cast

from embrax.core.errors import ConfigError
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.hidden import holder_of_arrays
from embrax.core.node import ties, with_layout
from embrax.nn.results import Generic, Output


class _Container(Module, metaclass=WritesInit):
    """Layers by position or by name. Named ones are also attributes."""

    _inline: ClassVar[tuple[str, ...]] = ("layers",)

    layers: Any

    def _hold(self, layers: Iterable[Any] | Mapping[str, Any]) -> None:
        self.layers = dict(layers) if isinstance(layers, Mapping) else tuple(layers)
        for key, layer in self._named().items():
            if isinstance(layer, type) or not (isinstance(layer, Module) or callable(layer)):
                fix = " Unpack it with *." if isinstance(layer, list | tuple | Iterator) else ""
                if not fix and holder_of_arrays(layer) is not None:
                    fix = " Hold arrays in a module's ex.param(), ex.buffer() or ex.skip() field."
                raise ConfigError(
                    f"{type(self).__name__} holds layers such as nn.ReLU(), or functions, "
                    f"but item {key!r} is {layer!r}.{fix}"
                )
            if key in self._roles and key != "layers":
                raise ConfigError(f"{key!r} is a field of {type(self).__name__}. Rename the item.")

    def _named(self) -> Mapping[Any, Any]:
        layers = self.layers
        return layers if isinstance(layers, Mapping) else dict(enumerate(layers))

    def _stored(self, key: Any) -> Module | None:
        """One submodule, without reading all the others, unless a tie is to be filled in."""
        is_plain = "_layout" in self.__dict__ and self._layout.names == ("layers",)
        layers = self._children[0] if is_plain and not self._layout.ties else ()
        is_found = key in layers if isinstance(layers, Mapping) else type(key) is int and layers
        return layers[key] if is_found and isinstance(layers[key], Module) else None

    def __len__(self) -> int:
        is_plain = "_layout" in self.__dict__ and self._layout.names == ("layers",)
        return len(self._children[0] if is_plain else self.layers)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and "_layout" in self.__dict__:
            if (layer := self._stored(name)) is not None:
                return layer
            if name in self._named():
                return self._named()[name]
        return object.__getattribute__(self, name)  # Keeps the error of a property that failed.


class Ordered(_Container):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._named().values())

    def __getitem__(self, index: int | slice | str) -> Any:
        if isinstance(index, int | str) and (layer := self._stored(index)) is not None:
            return layer
        if isinstance(index, str):
            return self._named()[index]
        if not isinstance(index, slice):
            return tuple(self)[index]
        part = dict(list(self._named().items())[index])
        if self._layout.ties and not self._layout.binding:
            for alias, source in ties(self).items():
                ends = {end.partition(".")[0] for end in (alias, source)}
                if len(ends) == 2 and ends <= set(map(str, part)):
                    raise ConfigError(
                        f"This slice would undo the tie of {alias} to {source}. "
                        "Take the layers one by one instead."
                    )
        items: list[Any] = [part] if isinstance(self.layers, Mapping) else list(part.values())
        return with_layout(self._part(items), training=self.training)

    def _part(self, items: list[Any]) -> Module:
        """A container of this kind for a slice of the layers."""
        return ModuleList(items) if isinstance(self, ModuleList) else Sequential(*items)


class Sequential(Ordered, Generic[Output]):
    """Calls its layers in order. Takes layers and plain functions, or one dict of named ones.

    To a type checker it gives an array. Write `Sequential[T]` where the last layer gives a `T`.

    >>> Sequential(abs, bin)(-3)
    '0b11'
    """

    def __init__(self, *args: Module | Callable[..., Any] | Mapping[str, Any]) -> None:
        self._hold(args[0] if len(args) == 1 and isinstance(args[0], Mapping) else args)

    def __call__(self, input: Any) -> Output:
        for layer in self:
            input = layer(input)
        return cast("Output", input)


class ModuleList(Ordered):
    """A list of modules. A plain list in a field has the same paths."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self._hold(() if modules is None else modules)


class ModuleDict(_Container):
    """Modules by name, in the order given. A plain dict in a field has the same paths."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        self._hold(dict(modules.items() if isinstance(modules, ModuleDict) else modules or {}))

    def __getitem__(self, key: str) -> Any:
        layer = self._stored(key)
        return self.layers[key] if layer is None else layer

    def __iter__(self) -> Iterator[str]:
        return iter(self._named())

    def __contains__(self, key: object) -> bool:
        return key in self.layers

    def keys(self) -> KeysView[str]:
        return self._named().keys()

    def values(self) -> ValuesView[Any]:
        return self._named().values()

    def items(self) -> ItemsView[str, Any]:
        return self._named().items()
