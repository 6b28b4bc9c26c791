"""Runs each layer under a `jax.named_scope` of its path, so that a profile shows paths.

`summary` and `find_nonfinite` read the same scopes, to tell which layer an operation belongs to.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

from embrax.core.node import Node, modules, open_binding
from embrax.core.paths import join
from embrax.core.tracing import scope_names

_LAYER = "layer:"  # Tells a layer's scope from any other, while layers are followed.


@dataclasses.dataclass
class _Caller:
    module: Node
    path: str

    @functools.cached_property
    def paths(self) -> dict[int, str]:
        return {id(node): join(self.path, path) for path, node in modules(self.module)}


_caller: contextvars.ContextVar[_Caller | None] = contextvars.ContextVar(
    "embrax_caller", default=None
)
_shapes: contextvars.ContextVar[dict[str, list[Any]] | None] = contextvars.ContextVar(
    "embrax_shapes", default=None
)


@contextlib.contextmanager
def following_layers() -> Iterator[dict[str, list[Any]]]:
    """Within the block no two layers share a trace, so `layer_of` knows each operation's own.

    Yields a dict that fills up with, for each path, the output shapes of each call.
    """
    shapes: dict[str, list[Any]] = {}
    token = _shapes.set(shapes)
    try:
        yield shapes
    finally:
        _shapes.reset(token)


def is_following() -> bool:
    return _shapes.get() is not None


def layer_of(name_stack: Any, outer: str | None = None) -> str | None:
    """The path of the innermost followed layer in an operation's name stack, or else `outer`."""
    paths = [x.removeprefix(_LAYER) for x in scope_names(name_stack) if x.startswith(_LAYER)]
    return paths[-1] if paths else outer


def note_shapes(output: Any, part: str = "") -> None:
    """Takes the output of the running layer, or of the submodule at the path `part` within it."""
    if (shapes := _shapes.get()) is not None:
        found = [x.shape for x in jax.tree.leaves(output) if hasattr(x, "shape")]
        shapes.setdefault(join(_running_path(), part), []).append(found)


def path_of(module: Node) -> str:
    """Under `apply` a module knows its path. Otherwise the module that calls it may."""
    if binding := open_binding(module):
        return binding.name
    if (caller := _caller.get()) is None:
        return stranger_name(module)
    return caller.paths.get(id(module)) or join(caller.path, type(module).__name__)


def stranger_name(module: Node) -> str:
    """A second model, such as a teacher, must not take the paths of the one that is followed."""
    return type(module).__name__ if is_following() else ""


@contextlib.contextmanager
def known_as(module: Node, path: str) -> Iterator[None]:
    """Gives a path to a module that the running layer has made, and is about to call."""
    paths = caller.paths if (caller := _caller.get()) else {}
    paths[id(module)] = path
    try:
        yield
    finally:
        del paths[id(module)]


def _running_path() -> str:
    return caller.path if (caller := _caller.get()) else ""


def running_layer() -> str:
    """The innermost module that is being called, as `blocks.0.fc (Linear)`. Empty outside any."""
    if (caller := _caller.get()) is None:
        return ""
    kind = type(caller.module).__name__
    return f"{caller.path} ({kind})" if caller.path else kind


def part_scope(part: str, otherwise: str) -> Any:
    """The scope of a submodule of the running layer. If its path is empty, it is `otherwise`."""
    path = join(_running_path(), part)
    return jax.named_scope(_LAYER + path if is_following() else path or otherwise)


@contextlib.contextmanager
def named(module: Node) -> Iterator[bool]:
    """Surrounds a module's call. One whose path is not known goes by its class.

    Yields false in a call that the module makes of itself, as through `super()`.
    """
    caller = _caller.get()
    if "_layout" not in module.__dict__ or (caller and caller.module is module):
        yield False
        return
    token = _caller.set(_Caller(module, path_of(module)))
    try:
        with part_scope("", type(module).__name__):
            yield True
    finally:
        _caller.reset(token)
