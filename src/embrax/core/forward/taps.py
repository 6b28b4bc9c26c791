"""How a module that `capture` has marked hands over its output, and gets an addition to it."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from embrax.core.arrays import as_array
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.cell import Cell
from embrax.core.node import Node, layout_of, with_layout
from embrax.core.static import Static

_TAP = "<tap>"  # No field can have this name.


class Recorder(Cell):
    """A cell for outputs, which lifted transforms carry outward as they do buffers."""

    def __init__(self, additions: Mapping[str, Any]) -> None:
        super().__init__(None, {})
        self.additions = additions
        self.calls: collections.Counter[str] = collections.Counter()

    def write(self, path: str, value: Any) -> None:
        self.frames[-1].written[path] = value


class _Tap(NamedTuple):
    recorder: Recorder
    path: str


def with_tap(node: Node, recorder: Recorder, path: str) -> Node:
    """A marked copy. It is unlike its neighbours in a `Stack`, which therefore runs it alone."""
    statics = layout_of(node).statics
    taps = (*(statics[_TAP].value if _TAP in statics else ()), _Tap(recorder, path))
    return with_layout(node, statics={**statics, _TAP: Static(taps)})


def has_tap(node: Node) -> bool:
    return _TAP in layout_of(node).statics


def tapped(node: Node, output: Any) -> Any:
    """The output with which the model goes on."""
    if (held := layout_of(node).statics.get(_TAP)) is None:
        return output
    for recorder, path in held.value:
        if not recorder.frames:
            continue
        if not recorder.is_current or not recorder.frames[-1].is_once:
            raise ConfigError(
                "runs inside a loop, a branch or a transform of the model's own, from which "
                "ex.capture cannot take an output. Capture a module around it. ex.remat and "
                "nn.Stack are no hindrance, nor is a transform around ex.capture."
            )
        recorder.calls[path] += 1
        count = recorder.calls[path]
        name = path if count == 1 else f"{path}#{count}"
        if name in recorder.additions:
            output = _plus(output, recorder.additions[name], f"add[{name!r}]")
        recorder.write(name, output)
    return output


def _plus(output: Any, addition: Any, name: str) -> Any:
    def add(extra: Any, value: Any) -> Any:
        if extra is None:
            return value
        if not hasattr(value, "dtype") or not jnp.issubdtype(value.dtype, jnp.inexact):
            kind = getattr(value, "dtype", type(value).__name__)
            raise ConfigError(
                f"{name} can be added to floating arrays only, but the output has a {kind} there. "
                "Give it the structure of the output, with None where nothing is added."
            )
        extra = as_array(extra, name)
        sizes = zip(extra.shape[::-1], value.shape[::-1], strict=False)
        if extra.ndim > value.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            raise ShapeError(
                f"{name} has shape {extra.shape}, which does not broadcast to the output's "
                f"{value.shape}. Capture the output first, and add jnp.zeros_like of it."
            )
        return value + extra.astype(value.dtype)

    structure: Any
    extras, structure = jax.tree.flatten(addition, is_leaf=lambda x: x is None)
    try:
        values = structure.flatten_up_to(output)
    except ValueError:
        raise ConfigError(
            f"{name} must have the structure of the output, {jax.tree.structure(output)}, but has "
            f"{structure}. Put None where nothing is added."
        ) from None
    return jax.tree.unflatten(structure, map(add, extras, values))
