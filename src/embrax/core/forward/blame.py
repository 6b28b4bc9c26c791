"""Puts the path and class of the layer at fault in front of an error's message."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from embrax.core.errors import EmbraxError
from embrax.core.forward.naming import named
from embrax.core.forward.taps import note_output
from embrax.core.lazy import NotInitializedError, not_initialized
from embrax.core.node import Node, leaves, modules, open_binding

E = TypeVar("E", bound=EmbraxError)


def describe(node: Node, root: Node | None = None) -> str:
    """`blocks.0.fc (Linear)` where the path is known, and else `Linear`."""
    if binding := open_binding(node):
        path = binding.path
    else:
        inside = modules(root) if root is not None else []
        path = next((path for path, other in inside if other is node), "")
    return f"{path} ({type(node).__name__})" if path else type(node).__name__


def blame(node: Node, kind: type[E], predicate: str) -> E:
    """An error that reads `<path> (<class>) <predicate>`."""
    return _attach(kind(), node, " " + predicate)


def _attach(error: E, node: Node, detail: str) -> E:
    # Under apply the path is known. Otherwise each enclosing call finds a longer part of it.
    error.__dict__["_culprit"] = None if open_binding(node) else (node, detail)
    error.args = (describe(node) + detail,)
    return error


def _locate(error: EmbraxError, caller: Node) -> None:
    if isinstance(error, NotInitializedError) and error.placeholder is not None:
        for leaf in leaves(caller):
            if leaf.value is error.placeholder:
                error.args = not_initialized(f"{leaf.path} of {type(caller).__name__}").args
    elif "_culprit" not in error.__dict__:
        _attach(error, caller, f": {error}")
    elif error.__dict__["_culprit"]:
        node, detail = error.__dict__["_culprit"]
        error.args = (describe(node, caller) + detail,)


def locating(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a `__call__`, so that profiles, and errors from plain functions, name the layer."""

    @functools.wraps(call)
    def wrapper(self: Node, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with named(self) as is_outermost:
                output = call(self, *args, **kwargs)
                if is_outermost:
                    note_output(self, output)
                return output
        except EmbraxError as error:
            _locate(error, self)
            raise

    return wrapper
