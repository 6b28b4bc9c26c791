"""Functions that return a changed copy of a model."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import (
    Placement,
    as_array,
    as_dtype,
    as_placement,
    available_dtype,
    is_floating,
)
from embrax.core.checks import require_module
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.foreign import Foreign
from embrax.core.lazy import Placeholder
from embrax.core.module.classify import check_tree, classify
from embrax.core.module.read import read_leaf
from embrax.core.module.stopped import refusing_gradient, refusing_gradient_when_read
from embrax.core.module.tie import retie, with_borrowed_ties
from embrax.core.node import (
    Leaf,
    N,
    Node,
    assemble,
    children_of,
    inline_fields,
    layout_of,
    leaves,
    local_name,
    members,
    modules,
    rebuild,
    ties,
    with_layout,
)
from embrax.core.paths import is_under, join, select, suggest
from embrax.core.static import Static, entries, refill
from embrax.core.tracing import is_traced


def replace(model: N, changes: Mapping[str, Any]) -> N:
    """A copy with new leaves, submodules or static values at the given paths.

    A tied parameter stays tied, and gets the new value at all its paths. If `head.weight` is tied,
    a new `head` brings a weight of its own, which ends that tie.
    """
    require_module("ex.replace", model)
    if not isinstance(changes, Mapping):
        raise ConfigError(
            f"ex.replace takes a dict of path to value, but got {type(changes).__name__}."
        )
    links, known = ties(model), dict.fromkeys(_paths(model))
    pending: dict[str, Any] = {}
    for path, value in changes.items():
        if path not in known:
            raise ConfigError(
                f"{type(model).__name__} has nothing at {path!r}. {suggest(str(path), known)}"
            )
        target = path if value is None else links.get(path, path)
        if pending.setdefault(target, value) is not value:
            raise ConfigError(f"{target} is tied, so give it one new value under one of its paths.")
    for path in pending:
        parts = path.split(".")
        for outer in (".".join(parts[:end]) for end in range(1, len(parts))):
            if outer in pending:
                raise ConfigError(f"{path} lies inside {outer}. Replace them in two calls.")
    kept = {a: s for a, s in links.items() if not any(is_under(a, path) for path in pending)}
    before, model = model, _replace(model, pending)
    check_tree(model)
    if any(map(is_traced, jax.tree.leaves(list(pending.values())))):
        model = rebuild(model, functools.partial(_guarded, pending))
    old, new = ({x.path: x.value.shape for x in leaves(m) if kept} for m in (before, model))
    for alias, source in kept.items():
        if source not in pending and new.get(source, old[source]) != old[source]:
            raise ShapeError(
                f"{alias} is tied to {source}, whose shape would go from {old[source]} to "
                f"{new[source]}. Replace the module that holds {alias} as well, and tie again."
            )
    return with_borrowed_ties(retie(model, kept)) if links else rebuild(model)


def _guarded(changed: Collection[str], leaf: Leaf) -> Any:
    """A new value that a frozen parameter, a buffer or a constant would cut from its gradient."""
    base, parts = leaf.path.removesuffix(leaf.name), leaf.name.split(".")
    is_new = any(base + ".".join(parts[: end + 1]) in changed for end in range(len(parts)))
    if leaf.trainable or not is_new:
        return leaf.value
    if leaf.kind == "param":
        return refusing_gradient(leaf.value, _frozen_message(leaf.path))
    return refusing_gradient_when_read(
        leaf.value,
        f"ex.replace gave the {leaf.kind} {leaf.path} an array that has a gradient, which reading "
        "it would stop. Declare the field with ex.param(), or use jax.lax.stop_gradient.",
    )


def _frozen_message(path: str) -> str:
    return (
        f"{path} is frozen, which would stop the gradient of its new value. Call "
        f"ex.unfreeze(model, {path!r}) first, differentiate ex.trainable(model) only, or use "
        "jax.lax.stop_gradient."
    )


def _fields(node: Node) -> dict[str, Any]:
    children = dict(zip(layout_of(node).names, children_of(node), strict=True))
    return {**layout_of(node).statics, **children}


def _paths(model: Node) -> Iterator[str]:
    for base, node in modules(model):
        pending = [(join(base, local_name(node, k)), v) for k, v in _fields(node).items()]
        while pending:
            path, value = pending.pop()
            if path != base:
                yield path
            pairs = entries(value.value if isinstance(value, Static) else value)
            pending.extend((join(path, key), item) for key, item in pairs or ())


def _replace(value: Any, changes: dict[str, Any]) -> Any:
    """`value` with `changes`, whose paths are relative to it."""
    if not changes:
        return value
    if "" in changes:
        return changes[""]
    if isinstance(value, Foreign):
        return refill(value, [changes.get(name, item) for name, item in value.pairs()])
    groups: dict[str, dict[str, Any]] = {}
    for path, new in changes.items():
        head, _, rest = path.partition(".")
        groups.setdefault(head, {})[rest] = new
    if not isinstance(value, Node):
        value = value.value if isinstance(value, Static) else value
        pairs = entries(value) or []
        return refill(value, [_replace(item, groups.get(str(key), {})) for key, item in pairs])
    fields = _fields(value)
    others = fields.keys() - inline_fields(value)
    for inline in inline_fields(value):
        groups[inline] = {p: x for p, x in changes.items() if p.split(".")[0] not in others}
    for name in fields:
        fields[name] = _replace(fields[name], groups.get(name, {}))
    fresh, children = classify(type(value), fields, [x for x in fields if not groups.get(x)])
    layout = dataclasses.replace(layout_of(value), names=fresh.names, statics=fresh.statics)
    node = assemble(type(value), layout, children)
    return with_layout(node, frozen=layout.frozen & {name for name, _, _ in members(node)})


def map_params(model: N, fn: Callable[[str, Array], Array]) -> N:
    """A copy with `fn(path, array)` for each parameter. For a placeholder it runs at `init`."""
    require_module("ex.map_params", model)

    def visit(leaf: Leaf) -> Any:
        if leaf.kind != "param":
            return leaf.value
        step = functools.partial(_mapped, fn, leaf.path)
        if isinstance(leaf.value, Placeholder):
            return leaf.value.then(step)
        new = step(read_leaf(leaf))
        return refusing_gradient(new, _frozen_message(leaf.path)) if leaf.frozen else new

    return rebuild(model, visit)


def _mapped(fn: Callable[[str, Array], Any], path: str, value: Array) -> Array:
    result = fn(path, value)
    if result is None:
        raise ConfigError(f"The function given to ex.map_params returned None for {path}.")
    return as_array(result, path)


def freeze(model: N, *patterns: str) -> N:
    """A copy whose matching parameters get no gradient, and whose matching buffers stay fixed.

    No pattern means all.
    """
    return _set_frozen("ex.freeze", model, patterns, True)


def unfreeze(model: N, *patterns: str) -> N:
    """Undoes `freeze` for the matching parameters and buffers. No pattern means all."""
    return _set_frozen("ex.unfreeze", model, patterns, False)


def _matching(model: Node, among: list[Leaf], patterns: Sequence[str], what: str) -> set[str]:
    """The paths of the leaves that a pattern matches, under any of their names."""
    source = {leaf.path: leaf.path for leaf in among} | ties(model)
    # A layer without weights is a fair thing to name, as in freeze(model, "stem", "pool").
    known = [*source, *(path for path, _ in modules(model) if path)]
    matched = select(known, patterns, f"{what} of {type(model).__name__}")
    return {source[path] for path in (matched if patterns else source) if path in source}


def _set_frozen(function: str, model: N, patterns: tuple[str, ...], frozen: bool) -> N:
    require_module(function, model)
    saved = [leaf for leaf in leaves(model) if leaf.kind != "constant"]
    return set_frozen(model, _matching(model, saved, patterns, "parameter or buffer"), frozen)


def set_frozen(model: N, chosen: set[str], frozen: bool) -> N:
    def visit(path: str, node: Node) -> Node:
        names = {name for name, _, _ in members(node) if join(path, name) in chosen}
        before = layout_of(node).frozen
        return with_layout(node, frozen=before | names if frozen else before - names)

    return rebuild(model, on_module=visit)


def cast(model: N, dtype: DTypeLike, *, keep: Iterable[str] = ()) -> N:
    """A copy with its floating parameters and buffers in `dtype`. Constants and counters stay.

    So does what `keep` matches, such as `["*.running_var"]`. It takes patterns as `freeze` does.
    """
    require_module("ex.cast", model)
    target = as_dtype(dtype)
    if not jnp.issubdtype(target, jnp.floating):
        raise ConfigError(f"ex.cast takes a floating dtype such as jnp.bfloat16, but got {target}.")
    patterns = [keep] if isinstance(keep, str) else list(keep)
    kept = _matching(model, leaves(model), patterns, "array") if patterns else set()

    def visit(leaf: Leaf) -> Any:
        value = leaf.value
        is_spared = leaf.kind == "constant" or leaf.saved_as is not None or leaf.path in kept
        if is_spared or not is_floating(value):
            return value
        if isinstance(value, Placeholder):
            return value.then(target)
        return value.astype(available_dtype(target))

    return rebuild(model, visit)


def to_device(model: N, device_or_sharding: Placement) -> N:
    """A copy with every leaf on a device or sharding. A placeholder is later filled there."""
    require_module("ex.to_device", model)
    placement = as_placement(device_or_sharding)

    def visit(leaf: Leaf) -> Any:
        if isinstance(leaf.value, Placeholder):
            return leaf.value.placed(placement)
        try:
            return jax.device_put(leaf.value, placement)
        except ValueError as error:
            raise ShapeError(
                f"{leaf.path} of shape {leaf.value.shape} cannot be put on {placement}: {error}"
            ) from None

    return rebuild(model, visit)
