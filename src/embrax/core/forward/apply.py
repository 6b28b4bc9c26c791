"""Running a forward pass that draws keys and updates buffers, as a pure function."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array

from embrax.core.edit.query import require_initialized
from embrax.core.errors import ConfigError
from embrax.core.forward.cell import Binding, Cell
from embrax.core.forward.lent import refusing_lost_changes
from embrax.core.forward.naming import is_following, stranger_name
from embrax.core.forward.replicas import REPLICA_AXIS, is_replicated
from embrax.core.node import (
    Leaf,
    N,
    Node,
    layout_of,
    leaves,
    members,
    modules,
    open_binding,
    rebuild,
    set_leaves,
    with_layout,
)
from embrax.core.numerics.random import as_key
from embrax.core.paths import join

T = TypeVar("T")


def map_modules(fn: Callable[[Node], Any], tree: T) -> T:
    """Maps `fn` over the outermost modules of any pytree that holds some."""
    items, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Node))
    if not any(isinstance(item, Node) for item in items):
        return tree
    return jax.tree.unflatten(structure, [fn(x) if isinstance(x, Node) else x for x in items])  # type: ignore[no-any-return]


def refresh(model: N) -> N:
    """The model with its buffers as the running forward pass has them now."""

    def latest(leaf: Leaf) -> Any:
        binding = open_binding(leaf.owner)
        if binding is None or leaf.kind != "buffer":
            return leaf.value
        return binding.cell.latest(join(binding.path, leaf.name), leaf.value)

    return rebuild(model, latest)


def detach(model: N) -> N:
    """An ordinary model from one that a forward pass was handed."""
    if not any(layout_of(node).binding for _, node in modules(model)):
        return model
    return rebuild(refresh(model), on_module=lambda _, node: with_layout(node, binding=None))


class Outcome(NamedTuple):
    output: Any
    written: dict[str, Array]
    shard_dependent: bool


def run(
    model: Node,
    fn: Callable[[Any], Any],
    key: Array | None,
    at: str = "",
    step: Array | None = None,
    name: str = "",
) -> Outcome:
    """Calls `fn` on a copy of the model that is bound to a new cell, with paths under `at`.

    In profiles its paths are under `name`.
    """
    cell = Cell(key, {join(at, x.path): x.value for x in leaves(model) if x.kind == "buffer"})
    cell.step = step

    def bind(path: str, node: Node) -> Node:
        owns_buffers = any(role.kind == "buffer" for _, _, role in members(node))
        binding = Binding(cell, join(at, path), join(name, path), owns_buffers or is_following())
        return with_layout(node, binding=binding)

    with cell.opened() as frame, refusing_lost_changes():
        output = map_modules(detach, fn(rebuild(model, on_module=bind)))
    return Outcome(output, frame.written, cell.shard_dependent)


def apply(
    model: N,
    /,
    *args: Any,
    rng: Array | None = None,
    method: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> tuple[Any, N]:
    """Runs `model(*args, **kwargs)`, and returns its output and the model with updated buffers.

    `rng` feeds `next_key`; each replica of `REPLICA_AXIS` derives its own keys from it.
    `method(model, *args, **kwargs)` replaces `__call__`. Called inside a forward pass, `apply` is
    still pure: its buffer updates are in the model it returns, and nowhere else.
    """
    require_initialized("ex.apply", model)
    call: Any = type(model).__call__ if method is None else method
    if not callable(model if method is None else method) or isinstance(
        getattr(call, "__self__", None), Node
    ):
        raise ConfigError(
            f"ex.apply needs a {type(model).__name__}.__call__, or a method= that takes the model "
            f"as its first argument, such as {type(model).__name__}.encode, but got {method!r}."
        )
    key = None if rng is None else as_key(rng)
    outer = open_binding(model)
    if key is None and outer and outer.cell.is_current and outer.cell.frames[-1].key is not None:
        key = outer.cell.draw(outer.path)
    if key is not None and is_replicated():
        key = jax.random.fold_in(key, jax.lax.axis_index(REPLICA_AXIS))
    model, name = detach(model), outer.name if outer else stranger_name(model)
    outcome = run(model, lambda bound: call(bound, *args, **kwargs), key, name=name)
    return outcome.output, set_leaves(model, outcome.written) if outcome.written else model
