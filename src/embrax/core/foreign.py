"""Another library's pytree, such as an Equinox layer, in a field. Pickles name these classes."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Outline:
    """A pytree without its leaves. `names` are their key paths, as dotted text."""

    structure: Any
    names: tuple[str, ...]
    integers: frozenset[str] = frozenset()
    """The leaves that can have no gradient, such as a sparse matrix's indices."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A tree's own pickle is the reliable one: Equinox's structures hold sentinels.
        return _outline_of, (self.structure.unflatten(range(len(self.names))), self.integers)


def _outline_of(tree: Any, integers: frozenset[str]) -> Outline:
    pairs, structure = jax.tree.flatten_with_path(tree)
    return Outline(structure, tuple(dotted(path) for path, _ in pairs), integers)


def dotted(key_path: Any) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator=".")


class Foreign:
    """The tree taken apart, so that the module shares nothing with an object that may change."""

    def __init__(self, outline: Outline, items: Iterable[Any]) -> None:
        self.outline, self.items = outline, tuple(items)

    def pairs(self) -> list[tuple[str, Any]]:
        return list(zip(self.outline.names, self.items, strict=True))

    def tree(self) -> Any:
        """A new object of the library's own class."""
        return self.outline.structure.unflatten(self.items)


jax.tree_util.register_pytree_with_keys(
    Foreign,
    lambda self: ([(jax.tree_util.DictKey(k), x) for k, x in self.pairs()], self.outline),
    Foreign,
    lambda self: (self.items, self.outline),
)


def is_pytree(value: Any) -> bool:
    """Whether JAX looks inside the value."""
    return value is not None and bool(jax.tree_util.default_registry.is_node(type(value)))
