"""Sorts a module's field values into leaves, submodules and static values, refusing traps."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import as_array, is_array
from embrax.core.errors import ConfigError, warn
from embrax.core.lazy import Placeholder
from embrax.core.module.fields import Role
from embrax.core.node import TIED, Layout, Node, leaves, members, modules, roles_of
from embrax.core.paths import join
from embrax.core.static import Static, entries, refill
from embrax.core.tracing import is_traced

MAX_DEPTH = 200


def classify(cls: type[Node], values: Mapping[str, Any]) -> tuple[Layout, tuple[Any, ...]]:
    """The layout and children of a module whose fields hold `values`."""
    children, statics = {}, {}
    for name, role in roles_of(cls).items():
        stored = _store(values[name], role, f"{cls.__name__}.{name}", 0)
        if isinstance(stored, Static):
            statics[name] = stored
        else:
            children[name] = stored
    return Layout(tuple(children), statics), tuple(children.values())


def _store(value: Any, role: Role, place: str, depth: int) -> Any:
    if isinstance(value, Static) or value is TIED:
        return value
    if depth > MAX_DEPTH:
        raise ConfigError(
            f"{'.'.join(place.split('.')[:2])} contains itself or nests over {MAX_DEPTH} deep. "
            "Hold the items in one flat list."
        )
    pairs = entries(value)
    if pairs is None:
        if role.kind in ("param", "buffer"):
            return _tensor(value, role, place)
        return _unmarked(value, role, place)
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


def _tensor(value: Any, role: Role, place: str) -> Any:
    if value is None:
        return Static(None)
    if isinstance(value, Placeholder):
        return value.then(np.dtype("float32")) if role.saved_as and value.dtype != "f4" else value
    if not is_array(value) and not isinstance(value, np.number | np.bool_):
        if isinstance(value, dataclasses.Field):
            _static(value, place)
        fix = "Leave it unmarked" if isinstance(value, Node) else "Use jnp.asarray or ex.lazy"
        raise ConfigError(
            f"{place} is an ex.{role.kind}() field, which holds arrays, placeholders or None, "
            f"but got {type(value).__name__}. {fix}."
        )
    if role.saved_as is not None:
        value = value.astype(np.float32)
    array = as_array(value, place)
    if role.kind == "param" and not jnp.issubdtype(array.dtype, jnp.inexact):
        raise ConfigError(
            f"{place} is a parameter, which must be floating to have a gradient, but got "
            f"{array.dtype}. Convert it, or declare the field with ex.buffer()."
        )
    return array.astype(array.dtype) if array.weak_type else array


def _unmarked(value: Any, role: Role, place: str) -> Any:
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
        is_leaf = is_traced(array) or jnp.issubdtype(array.dtype, jnp.inexact)
        return array if is_leaf else Static(array)
    return _static(frozenset(value) if isinstance(value, set) else value, place)


def watched(value: Any, place: str, depth: int = 0) -> Any:
    """An unmarked field's value. It warns if a gradient reaches it, since reading stops that."""
    if depth < 4 and (pairs := entries(value)) is not None:
        items = [watched(item, join(place, key), depth + 1) for key, item in pairs]
        is_same = all(new is old for new, (_, old) in zip(items, pairs, strict=True))
        return value if is_same else refill(value, items)
    if not is_traced(value) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value

    @jax.custom_jvp
    def same(array: Any) -> Any:
        return array

    @functools.partial(same.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        if not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero):
            warn(
                f"{place} is given an array that has a gradient, but an unmarked field stops it. "
                "Declare the field with ex.param() to let it flow, or with ex.skip() to stop it."
            )
        return primals[0], tangents[0]

    return same(value)


def _static(value: Any, place: str) -> Static:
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
    for hidden in _hidden_modules(value, set()):
        if "_layout" not in hidden.__dict__ or leaves(hidden):
            raise ConfigError(
                f"{place} hides a {type(hidden).__name__} inside a {type(value).__name__}, where "
                "it would never be trained or saved. Hold it in a field of its own, or in a "
                "list, tuple or dict."
            )
    try:
        return Static(value)
    except TypeError:
        raise ConfigError(
            f"{place} is static, so it must be hashable, but a {type(value).__name__} is not. "
            "Use a tuple, a dict or a dataclass with frozen=True."
        ) from None


def _hidden_modules(value: Any, seen: set[int], depth: int = 0) -> Iterator[Node]:
    """The modules that a closure, a partial or a plain object holds."""
    if isinstance(value, Node):
        yield value
    elif id(value) not in seen and depth < 4:
        seen.add(id(value))
        for item in _held_by(value):
            yield from _hidden_modules(item, seen, depth + 1)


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
    if isinstance(value, type) or inspect.ismodule(value):
        return []
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).values())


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
