"""Sorts a module's field values into leaves, submodules and static values, refusing traps."""

import contextlib
import dataclasses
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import as_array, as_counter, is_array
from embrax.core.errors import ConfigError
from embrax.core.foreign import Foreign, Outline, dotted, is_pytree
from embrax.core.lazy import Placeholder
from embrax.core.module.fields import Role
from embrax.core.module.hidden import hidden_modules, holder_of_arrays, is_floating_data
from embrax.core.module.stopped import refusing_gradient
from embrax.core.node import TIED, Layout, Node, leaves, members, modules, roles_of
from embrax.core.paths import join
from embrax.core.static import Static, entries, refill
from embrax.core.tracing import is_traced

MAX_DEPTH = 200
_MARKS = (
    "Declare the field with `= ex.param()` to train it, `= ex.buffer()` to save it untrained, or "
    "`= ex.skip()` for a constant."
)


def classify(
    cls: type[Node], values: Mapping[str, Any], stored: Collection[str] = ()
) -> tuple[Layout, tuple[Any, ...]]:
    """The layout and children of a module whose fields hold `values`.

    The fields named in `stored` come from a built module, and are taken as they are.
    """
    children, statics = {}, {}
    for name, role in roles_of(cls).items():
        value = values[name]
        value = value if name in stored else _store(value, role, f"{cls.__name__}.{name}", 0)
        if isinstance(value, Static):
            statics[name] = value
        else:
            children[name] = value
    return Layout(tuple(children), statics), tuple(children.values())


def _store(value: Any, role: Role, place: str, depth: int) -> Any:
    if isinstance(value, Static) or value is TIED:
        return value
    if depth > MAX_DEPTH:
        raise ConfigError(
            f"{'.'.join(place.split('.')[:2])} contains itself or nests over {MAX_DEPTH} deep. "
            "Hold the items in one flat list."
        )
    if isinstance(value, Foreign):
        return _foreign(value, role, place, depth)
    pairs = entries(value)
    if pairs is None:
        if role.kind != "unmarked" and (tree := _taken_apart(value, place)) is not None:
            return _foreign(tree, role, place, depth)
        is_activation = depth and callable(value) and not isinstance(value, Node)
        if role.kind in ("param", "buffer") and not is_activation:
            return _tensor(value, role, place)
        return _not_saved(value, role, place)
    items = [_store(item, role, join(place, key), depth + 1) for key, item in pairs]
    if all(isinstance(item, Static) for item in items):
        return Static(refill(value, [item.value for item in items]))
    names = [str(key) for key, _ in pairs]
    if len(set(names)) < len(names) or any("." in name or not name for name in names):
        raise ConfigError(
            f"The keys of {place} become parts of paths, so they must be distinct, not empty and "
            f"free of dots, but got {names}."
        )
    return refill(value, items)


def _is_tensor(value: Any) -> bool:
    return is_array(value) or isinstance(value, Placeholder | jax.ShapeDtypeStruct)


def _taken_apart(value: Any, place: str) -> Foreign | None:
    """Another library's pytree, if it has arrays."""
    if isinstance(value, Node) or not is_pytree(value):
        return None
    first_at: dict[int, tuple[str, Any]] = {}

    def is_leaf(path: Any, item: Any) -> bool:
        if is_pytree(item) and entries(item) is None and not isinstance(item, Node):
            first, _ = first_at.setdefault(id(item), (dotted(path), item))
            if first != dotted(path) and any(map(_is_tensor, jax.tree.leaves(item))):
                raise ConfigError(
                    f"{place} holds one {type(item).__name__} at both {first} and {dotted(path)}, "
                    "which would silently become two. Build a second one. To share weights, then "
                    "call ex.tie."
                )
        return isinstance(item, Node)

    pairs, structure = jax.tree.flatten_with_path(value, is_leaf, is_leaf_takes_path=True)
    if not any(_is_tensor(item) for _, item in pairs):
        return None
    names = tuple(dotted(path) for path, _ in pairs)
    if len(set(names)) < len(names):
        raise ConfigError(f"The key paths of {place} must be distinct, but got {names}.")
    return Foreign(Outline(structure, names), (item for _, item in pairs))


def _foreign(tree: Foreign, role: Role, place: str, depth: int) -> Foreign:
    items, integers, pending = [], set(), [tree.outline.structure]
    while pending:
        structure = pending.pop()
        pending += structure.children()
        _require_nothing_hidden((structure.node_data() or (None, None))[1], role, place)
    for name, item in tree.pairs():
        if isinstance(item, Node):
            raise ConfigError(
                f"{place} has a {type(item).__name__} at {name}, inside another library's tree. "
                "Hold it in an unmarked field of its own."
            )
        if not _is_tensor(item) and not isinstance(item, Static) and item is not TIED:
            items.append(_static(item, role, join(place, name)))
            continue
        if (
            role.kind == "param"
            and _is_tensor(item)
            and not jnp.issubdtype(item.dtype, jnp.inexact)
        ):
            integers.add(name)
        own = Role("buffer") if name in integers else role
        items.append(_store(item, own, join(place, name), depth + 1))
    return Foreign(dataclasses.replace(tree.outline, integers=frozenset(integers)), items)


def _tensor(value: Any, role: Role, place: str) -> Any:
    if value is None:
        return Static(None)
    if isinstance(value, Placeholder):
        return value.then(np.dtype("float32")) if role.saved_as and value.dtype != "f4" else value
    if not is_array(value) and not isinstance(value, np.number | np.bool_):
        if isinstance(value, dataclasses.Field):
            _static(value, role, place)
        if not is_floating_data(value):
            _require_nothing_hidden(None if isinstance(value, Node) else value, role, place)
        fix = "Leave it unmarked" if isinstance(value, Node) else "Use jnp.asarray or ex.lazy"
        raise ConfigError(
            f"{place} is an ex.{role.kind}() field, which holds arrays, placeholders, None or a "
            f"pytree of those, but got {type(value).__name__}. {fix}."
        )
    if role.saved_as is not None:
        return as_counter(value, place)
    array = as_array(value, place)
    if role.kind == "param" and not jnp.issubdtype(array.dtype, jnp.inexact):
        raise ConfigError(
            f"{place} is a parameter, which must be floating to have a gradient, but got "
            f"{array.dtype}. Convert it, or declare the field with ex.buffer()."
        )
    return array.astype(array.dtype) if getattr(array, "weak_type", False) else array


def _not_saved(value: Any, role: Role, place: str) -> Any:
    if isinstance(value, Node):
        if "_layout" not in value.__dict__:
            raise ConfigError(
                f"{place} holds a {type(value).__name__} that is still being built, so the module "
                "would contain itself. Pass the parent as an argument of the call instead."
            )
        if role.kind == "skip":
            raise ConfigError(
                f"{place} is an ex.skip() field but holds a {type(value).__name__}, whose weights "
                "would be hidden. Leave the field unmarked, and use ex.freeze to keep it fixed."
            )
        return value
    if isinstance(value, Placeholder):
        raise ConfigError(
            f"{place} holds a placeholder, so declare it with ex.param() or ex.buffer()."
        )
    if is_array(value):
        with contextlib.nullcontext() if is_traced(value) else jax.ensure_compile_time_eval():
            array = as_array(value, place)
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            return array if is_traced(array) else Static(array)
        if role.kind == "skip":
            return array
        if role.is_number and not array.ndim:
            return refusing_gradient(
                array,
                f"{place} is a setting, which has no gradient, but was given an array that has "
                "one. To learn it, declare it with ex.param(). Else use jax.lax.stop_gradient.",
            )
        raise ConfigError(f"{place} holds a floating array, but is not marked. {_MARKS}")
    return _static(frozenset(value) if isinstance(value, set) else value, role, place)


def _static(value: Any, role: Role, place: str) -> Static:
    if isinstance(value, dataclasses.Field):
        raise ConfigError(
            f"{place} is assigned a field specifier, but those declare a field in the class body, "
            "as in `w: jax.Array = ex.param()`. In __init__, assign the array or ex.lazy(...)."
        )
    if inspect.ismethod(value) and not isinstance(value.__self__, type):
        raise ConfigError(
            f"{place} holds the bound method {value.__qualname__}, which would keep using the "
            "object as it is now. Store the module or a plain function, and call the method "
            "in __call__."
        )
    _require_nothing_hidden(value, role, place)
    try:
        return Static(value)
    except TypeError:
        raise ConfigError(
            f"{place} is static, so it must be hashable, but a {type(value).__name__} is not. "
            "Use a tuple, a dict or a dataclass with frozen=True."
        ) from None


def _require_nothing_hidden(value: Any, role: Role, place: str) -> None:
    for hidden in hidden_modules(value, set()):
        if "_layout" not in hidden.__dict__ or leaves(hidden):
            raise ConfigError(
                f"{place} hides a {type(hidden).__name__} inside a {type(value).__name__}, where "
                "it would never be trained or saved. Hold it in a field of its own, or in a "
                "list, tuple or dict."
            )
    if role.kind == "skip" or (holder := holder_of_arrays(value)) is None:
        return
    what = f"{place} holds a {type(holder).__name__}"
    if role.kind == "unmarked" and any(map(is_array, jax.tree.leaves(holder))):
        raise ConfigError(
            f"{what} with arrays, which would never be trained or saved. Hold it in a "
            f"field of an ex.Module, not in a function or a container such as nn.Sequential. "
            f"{_MARKS}"
        )
    raise ConfigError(
        f"{what}, whose arrays JAX cannot see, so they would never be trained or saved. Hold them "
        "as JAX arrays, or in a registered pytree, in an ex.param() or ex.buffer() field. If they "
        "are constants, declare the field with ex.skip(). ex.from_torch converts a PyTorch module."
    )


def check_tree(root: Node) -> None:
    """Refuses a tree that is too deep, or holds one layer or placeholder in two places."""
    owner = type(root).__name__
    level, depth = [root], 0
    while level := [v for node in level for _, v, _ in members(node) if isinstance(v, Node)]:
        depth += 1
        if depth > MAX_DEPTH:
            raise ConfigError(
                f"{owner} nests modules over {MAX_DEPTH} deep. "
                "Hold the layers side by side, in a list or an nn.Sequential."
            )
    held = [(leaf.path, leaf.value) for leaf in leaves(root) if isinstance(leaf.value, Placeholder)]
    first_at: dict[int, str] = {}
    objects: list[tuple[str, Any]] = [*modules(root), *held]
    for path, value in objects:
        first = first_at.setdefault(id(value), path)
        is_module = isinstance(value, Node)
        if first != path and (not is_module or any(x.kind != "constant" for x in leaves(value))):
            raise ConfigError(
                f"{owner} holds one {type(value).__name__} at both {first} and {path}, which would "
                "silently become two. Build a second one (or copy.deepcopy it). To share weights, "
                f"then call ex.tie(model, {path!r}, to={first!r})."
            )
