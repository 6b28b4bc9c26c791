"""Any pytree of modules and arrays as one module, so that its arrays have paths."""

from typing import Any

import jax
import jax.numpy as jnp

from embrax.core.arrays import as_array, is_array
from embrax.core.errors import ConfigError
from embrax.core.module.base import Module
from embrax.core.module.fields import buffer, param
from embrax.core.node import Layout, Node, assemble
from embrax.core.static import FrozenDict, Static

_FIELDS = "trained", "integers"


class Bundle(Module):
    """Holds a tree's items under their key paths. Floating arrays are parameters."""

    _inline = _FIELDS

    trained: Any = param()
    integers: Any = buffer()
    outline: Any


def named_items(tree: Any, kinds: Any) -> tuple[dict[str, Any], Any]:
    """A tree's leaves and its objects of those `kinds` by dotted key path, and its structure."""
    pairs, structure = jax.tree.flatten_with_path(tree, lambda x: isinstance(x, kinds))
    items = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in pairs}
    if len(items) < len(pairs):
        raise ConfigError(f"Two parts of {structure} have the same dotted path. Rename one.")
    return items, structure


def holds_modules(tree: Any) -> bool:
    is_plain = isinstance(tree, dict | list | tuple)
    items = jax.tree.leaves(tree, lambda x: isinstance(x, Node)) if is_plain else ()
    return any(isinstance(x, Node) for x in items)


def bundled(tree: Any, taker: str) -> Module:
    """A module as it is, or a `Bundle` of any other tree."""
    if isinstance(tree, Module):
        return tree
    items, structure = named_items(tree, Node)
    trained, integers = dict[str, Any](), dict[str, Any]()
    for path, item in items.items():
        if not (isinstance(item, Node | int | float | jnp.generic) or is_array(item)):
            raise ConfigError(
                f"{taker} takes an ex.Module, or a pytree of modules and arrays, but got "
                f"{type(item).__name__}{path and f' at {path!r}'}."
            )
        item = item if isinstance(item, Node) else as_array(item, path)
        is_trained = isinstance(item, Node) or jnp.issubdtype(item.dtype, jnp.inexact)
        (trained if is_trained else integers)[path or "value"] = item
    outline = Static((structure, tuple(path or "value" for path in items)))
    layout = Layout(_FIELDS, {"outline": outline})
    return assemble(Bundle, layout, (FrozenDict(trained), FrozenDict(integers)))


def unbundled(model: Any) -> Any:
    """What was given to `bundled`."""
    if not isinstance(model, Bundle):
        return model
    (structure, paths), items = model.outline, {**model.trained, **model.integers}
    return jax.tree.unflatten(structure, [items[path] for path in paths])
