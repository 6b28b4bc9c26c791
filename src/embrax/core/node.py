"""How a module stores its fields, and how to walk and rebuild a tree of modules."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import jax
import numpy as np

from embrax.core.foreign import Foreign
from embrax.core.forward.cell import Binding
from embrax.core.module.fields import Role
from embrax.core.paths import join
from embrax.core.static import Static, entries, make_exportable, refill


@jax.tree_util.register_static
class _Tied(enum.Enum):
    TIED = "tied"

    def __repr__(self) -> str:
        return "tied"


make_exportable(_Tied)
TIED = _Tied.TIED
"""Stands where a tied parameter would be. The source holds the one leaf."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layout:
    """The static half of a module. `frozen` and `ties` hold paths relative to the module."""

    names: tuple[str, ...]
    statics: Mapping[str, Static]
    training: bool = True
    frozen: frozenset[str] = frozenset()
    ties: tuple[tuple[str, str], ...] = ()
    binding: Binding | None = None
    borrowed: frozenset[str] = frozenset()
    """The parameters that a tie filled in when the module was taken out of its parent."""

    @functools.cached_property
    def _identity(self) -> tuple[object, ...]:
        statics = tuple((name, held._identity) for name, held in self.statics.items())
        binding = self.binding and self.binding.identity()
        return self.names, statics, self.training, self.frozen, self.ties, binding

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._identity == other._identity)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __deepcopy__(self, memo: object) -> "Layout":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.names, self.statics, self.training, self.frozen, self.ties)

    def __repr__(self) -> str:
        text = f"{dict(self.statics)}, training={self.training}"
        text += f", frozen={sorted(self.frozen)}" if self.frozen else ""
        text += f", ties={dict(self.ties)}" if self.ties else ""
        if self.binding:
            text += f", at {self.binding.path!r} in ex.apply (stack such layers with nn.Stack)"
        return f"<{text}>"


class Node:
    """The storage behind `Module`: one child for each name in the layout."""

    _roles: ClassVar[dict[str, Role]] = {}
    _inline: ClassVar[tuple[str, ...]] = ()
    """The fields that add no level to paths, as in `nn.Sequential`."""
    _repeats_children: ClassVar[bool] = False
    """Whether the submodules run in one loop, as in `nn.Stack`."""
    _saved_settings: ClassVar[tuple[str, ...]] = ()
    """The settings without which the module's arrays mean something else, as an adapter's scale."""

    _layout: Layout
    _children: tuple[Any, ...]

    def _class_name(self) -> str:
        return type(self).__name__


N = TypeVar("N", bound=Node)


def assemble(cls: type[N], layout: Layout, children: Any) -> N:
    """A module from its two halves, without running `__init__` or looking at a leaf."""
    node = object.__new__(cls)
    state = node.__dict__
    state["_layout"], state["_children"] = layout, tuple(children)
    return node


def with_layout(node: N, **changes: Any) -> N:
    return assemble(type(node), dataclasses.replace(node._layout, **changes), node._children)


def halves(node: Node) -> tuple[tuple[Any, ...], Layout]:
    return node._children, node._layout


def layout_of(node: Node) -> Layout:
    return node._layout


def children_of(node: Node) -> tuple[Any, ...]:
    return node._children


def class_name(node: Node) -> str:
    """The class that a reader knows the module by. For a converted one, that is PyTorch's."""
    return node._class_name()


def roles_of(node: Node | type[Node]) -> dict[str, Role]:
    return node._roles


def inline_fields(node: Node) -> tuple[str, ...]:
    return node._inline


def repeats_children(node: Node) -> bool:
    return node._repeats_children


def saved_settings(node: Node) -> dict[str, Any]:
    return {name: getattr(node, name) for name in node._saved_settings}


def local_name(node: Node, field: str) -> str:
    return "" if field in node._inline else field


def open_binding(node: Node) -> Binding | None:
    """The module's binding, while the `apply` that made it still runs."""
    binding = node._layout.binding if "_layout" in node.__dict__ else None
    return binding if binding and binding.cell.frames else None


class Leaf(NamedTuple):
    """An array or placeholder of a model. `name` is its path within `owner`."""

    path: str
    value: Any
    owner: Node
    name: str
    role: Role

    @property
    def kind(self) -> Literal["param", "buffer", "constant"]:
        kind = self.role.kind
        return kind if kind == "param" or kind == "buffer" else "constant"

    @property
    def saved_as(self) -> np.dtype[Any] | None:
        return self.role.saved_as

    @property
    def frozen(self) -> bool:
        return self.name in self.owner._layout.frozen

    @property
    def trainable(self) -> bool:
        return self.kind == "param" and not self.frozen


def role_within(container: Any, key: Any, role: Role) -> Role:
    """An item has its field's role, except that a foreign parameter's integers are buffers."""
    is_integer = isinstance(container, Foreign) and key in container.outline.integers
    return Role("buffer") if is_integer else role


def members(node: Node) -> Iterator[tuple[str, Any, Role]]:
    """The name, value and role of each submodule, leaf and `Static` directly in a module."""
    for field, child in zip(node._layout.names, node._children, strict=True):
        pending = [(local_name(node, field), child, node._roles[field])]
        while pending:
            name, value, role = pending.pop()
            pairs = entries(value)
            if pairs is not None:
                pending.extend(
                    (join(name, key), item, role_within(value, key, role))
                    for key, item in reversed(pairs)
                )
            elif value is not None:
                yield name, value, role


def _walk(root: Node) -> Iterator[Leaf]:
    pending = [Leaf("", root, root, "", Role("unmarked"))]
    while pending:
        item = pending.pop()
        yield item
        if isinstance(node := item.value, Node):
            inside = [
                Leaf(join(item.path, name), value, node, name, role)
                for name, value, role in members(node)
                if not isinstance(value, Static | _Tied)
            ]
            pending.extend(reversed(inside))


def leaves(root: Node) -> list[Leaf]:
    """Every leaf, in the order of `jax.tree.leaves`. A tied one appears once, at its source."""
    return [item for item in _walk(root) if not isinstance(item.value, Node)]


def modules(root: Node) -> list[tuple[str, Node]]:
    """The path and the stored form of every module, parents first."""
    return [(item.path, item.value) for item in _walk(root) if isinstance(item.value, Node)]


def ties(root: Node) -> dict[str, str]:
    """The path of each tied parameter, and the path of the leaf that it reads."""
    links = {
        join(path, alias): join(path, source)
        for path, node in modules(root)
        for alias, source in node._layout.ties
    }
    for alias in links:
        while links[alias] in links:
            links[alias] = links[links[alias]]
    return links


def rebuild(
    root: N,
    on_leaf: Callable[[Leaf], Any] | None = None,
    on_module: Callable[[str, Node], Node] | None = None,
) -> N:
    """A copy with each leaf mapped, and each module mapped after its children."""

    # Plain loops keep to two Python frames for each level of a deep model.
    def visit(value: Any, owner: Node, base: str, name: str, role: Role) -> Any:
        if value is None or isinstance(value, Static | _Tied):
            return value
        items = []
        if isinstance(value, Node):
            path = join(base, name)
            for field, child in zip(value._layout.names, value._children, strict=True):
                items.append(
                    visit(child, value, path, local_name(value, field), value._roles[field])
                )
            node = assemble(type(value), value._layout, items)
            return on_module(path, node) if on_module else node
        if (pairs := entries(value)) is not None:
            for key, item in pairs:
                items.append(
                    visit(item, owner, base, join(name, key), role_within(value, key, role))
                )
            return refill(value, items)
        return on_leaf(Leaf(join(base, name), value, owner, name, role)) if on_leaf else value

    return visit(root, root, "", "", Role("unmarked"))  # type: ignore[no-any-return]


def set_leaves(root: N, values: Mapping[str, Any]) -> N:
    """A copy with the leaves at the given paths swapped, unchecked."""
    return rebuild(root, lambda leaf: values.get(leaf.path, leaf.value))


def map_members(node: N, fn: Callable[[str, Any], Any]) -> N:
    """A copy with `fn(name, value)` in place of each of the module's own `members`."""
    pairs = zip(node._layout.names, node._children, strict=True)
    children = [_map_nested(child, local_name(node, field), fn) for field, child in pairs]
    return assemble(type(node), node._layout, children)


def _map_nested(value: Any, name: str, fn: Callable[[str, Any], Any]) -> Any:
    """Maps `fn(name, item)` over what a field's value holds, through nested containers."""
    pairs = entries(value)
    if pairs is None:
        return None if value is None else fn(name, value)
    return refill(value, [_map_nested(item, join(name, key), fn) for key, item in pairs])
