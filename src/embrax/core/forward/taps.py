"""How a module that `capture` has marked hands over its output."""

import collections
from typing import Any, NamedTuple

from embrax.core.errors import ConfigError
from embrax.core.forward.cell import Cell
from embrax.core.node import Node, layout_of, with_layout
from embrax.core.static import Static

_TAP = "<tap>"  # No field can have this name.


class Recorder(Cell):
    """A cell for outputs, which lifted transforms carry outward as they do buffers."""

    def __init__(self) -> None:
        super().__init__(None, {})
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


def note_output(node: Node, output: Any) -> None:
    if (held := layout_of(node).statics.get(_TAP)) is None:
        return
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
        recorder.write(path if count == 1 else f"{path}#{count}", output)
