"""Runs each layer under a `jax.named_scope` of its path, so that a profile shows paths."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator

import jax

from embrax.core.node import Node, modules, open_binding
from embrax.core.paths import join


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


def _path(module: Node, caller: _Caller | None) -> str:
    """Under `apply` a module knows its path. Otherwise the module that calls it may."""
    if binding := open_binding(module):
        return binding.path
    if caller is None:
        return ""
    return caller.paths.get(id(module)) or join(caller.path, type(module).__name__)


def running_layer() -> str:
    """The innermost module that is being called, as `blocks.0.fc (Linear)`. Empty outside any."""
    if (caller := _caller.get()) is None:
        return ""
    kind = type(caller.module).__name__
    return f"{caller.path} ({kind})" if caller.path else kind


@contextlib.contextmanager
def named(module: Node) -> Iterator[bool]:
    """Surrounds a module's call. One whose path is not known goes by its class.

    Yields false in a call that the module makes of itself, as through `super()`.
    """
    caller = _caller.get()
    if "_layout" not in module.__dict__ or (caller and caller.module is module):
        yield False
        return
    path = _path(module, caller)
    token = _caller.set(_Caller(module, path))
    try:
        with jax.named_scope(path or type(module).__name__):
            yield True
    finally:
        _caller.reset(token)
