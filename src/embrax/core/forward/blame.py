"""Names the layer at fault: in front of an embrax error's message, and in a note on any other."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from embrax.core.errors import EmbraxError
from embrax.core.forward.faults import check_output
from embrax.core.forward.lent import refusing_lost_changes
from embrax.core.forward.naming import named, note_shapes, running_layer
from embrax.core.forward.taps import tapped
from embrax.core.lazy import NotInitializedError, not_initialized
from embrax.core.node import Node, layout_of, leaves, modules, open_binding

E = TypeVar("E", bound=EmbraxError)


def describe(node: Node, root: Node | None = None) -> str:
    """`blocks.0.fc (Linear)` where the path is known, and else `Linear`."""
    if binding := open_binding(node):
        path = binding.path
    else:
        path = "" if root is None else _path_in(root, node)
    return f"{path} ({type(node).__name__})" if path else type(node).__name__


def _path_in(root: Node, node: Node) -> str:
    """Empty if it is not certain. A tie or a transform copies a layer, but not its settings."""
    inside = modules(root) if "_layout" in root.__dict__ and "_layout" in node.__dict__ else []
    found = [path for path, other in inside if other is node] or [
        path for path, other in inside if layout_of(other).statics is layout_of(node).statics
    ]
    return found[0] if len(found) == 1 else ""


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


class _Note(str):
    """A note that remembers its layer, so that each enclosing call can lengthen the path."""

    node: Node

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _note(error: Exception, caller: Node) -> None:
    notes = error.__dict__.setdefault("__notes__", [])
    index = next((i for i, x in enumerate(notes) if isinstance(x, _Note)), len(notes))
    node = notes[index].node if index < len(notes) else caller
    if node is caller or open_binding(node) or _path_in(caller, node):
        note = _Note(f"Raised in {describe(node, caller)}.")
        note.node = node
        notes[index : index + 1] = [note]


def locating(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a `__call__`, so that profiles, and errors from plain functions, name the layer."""

    @functools.wraps(call)
    def wrapper(self: Node, /, *args: Any, **kwargs: Any) -> Any:
        try:
            is_the_model = not running_layer()
            with named(self) as is_outermost, refusing_lost_changes():
                output = call(self, *args, **kwargs)
                if is_outermost:
                    output = tapped(self, output)
                    note_shapes(output)
                if is_the_model:
                    check_output(output)
                return output
        except EmbraxError as error:
            _locate(error, self)
            raise
        except Exception as error:
            _note(error, self)
            raise

    return wrapper
