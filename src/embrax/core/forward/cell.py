"""The cell that hands out keys and collects buffer writes during one `apply`."""

import contextlib
import contextvars
import dataclasses
from collections import ChainMap
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax import Array

from embrax.core.errors import ConfigError, ShapeError
from embrax.core.paths import stable_hash
from embrax.core.tracing import trace_state

_open_cells: contextvars.ContextVar[tuple["Cell", ...]] = contextvars.ContextVar(
    "embrax_cells", default=()
)


@dataclasses.dataclass
class Frame:
    """One level of tracing: that of `apply` itself, or the body of a lifted transform."""

    key: Array | None
    values: ChainMap[str, Array]
    is_once: bool = True
    """Whether the code is certain to run exactly once, unlike in a loop, a branch or a `vmap`."""
    trace: object = dataclasses.field(default_factory=trace_state)
    written: dict[str, Array] = dataclasses.field(default_factory=dict)


class Cell:
    """Shared by the modules of one forward pass, and compared by identity."""

    def __init__(self, key: Array | None, buffers: dict[str, Array]) -> None:
        self.buffers = buffers
        self.frames = [Frame(key, ChainMap())]
        self.shard_dependent = False
        """Whether a buffer was written by a layer that does not look across replicas."""
        self.step: Array | None = None
        """The count of the train step that runs the pass."""
        self._salts: set[int] = set()

    @contextlib.contextmanager
    def opened(self) -> Iterator[Frame]:
        """Makes the cell known to lifted transforms, and empties it on exit."""
        token = _open_cells.set((*_open_cells.get(), self))
        try:
            yield self.frames[0]
        finally:
            _open_cells.reset(token)
            self.frames, self.buffers = [], {}

    @property
    def is_current(self) -> bool:
        """Whether no raw JAX transform lies between the cell and the caller."""
        return bool(self.frames) and self.frames[-1].trace == trace_state()

    def _frame(self, action: str) -> Frame:
        if not self.is_current:
            raise ConfigError(
                f"cannot {action} under a raw JAX transform inside ex.apply, where masks would "
                "repeat and buffer updates would be lost. Use ex.scan for lax.scan and other "
                "loops, ex.remat for jax.checkpoint, ex.vmap for jax.vmap and ex.cond for "
                "lax.cond. Remove a nested jax.jit or make it ex.remat. Under any other "
                "transform, call ex.apply again inside it, or use .eval()."
            )
        return self.frames[-1]

    def draw(self, path: str) -> Array:
        """A key that no other draw from this cell gives."""
        key = self._frame("draw a random key").key
        if key is None:
            raise ConfigError(
                "a random key is needed in training mode, but ex.apply got none. "
                "Pass rng=jax.random.key(...) to ex.apply, or call .eval() on the model."
            )
        salt = stable_hash(path)[0]
        while salt in self._salts:
            salt = (salt + 1) & 0xFFFFFFFF
        self._salts.add(salt)
        return jax.random.fold_in(key, salt)

    def latest(self, path: str, default: Any) -> Any:
        return self.frames[-1].values.get(path, default)

    def read(self, path: str, stored: Any, training: bool) -> Any:
        if training or path in self.frames[-1].values:
            self._frame(f"read the buffer {path}")
        return self.latest(path, stored)

    def write(self, path: str, value: Array) -> None:
        frame = self._frame(f"update the buffer {path}")
        if value.shape != self.buffers[path].shape:
            raise ShapeError(
                f"the buffer {path} has shape {self.buffers[path].shape}, but its new value has "
                f"{value.shape}. A buffer keeps its shape. To run a stack of layers, pass it to "
                "ex.scan or ex.vmap as an argument, or use nn.Stack."
            )
        if value.dtype != self.buffers[path].dtype or getattr(value, "weak_type", False):
            value = value.astype(self.buffers[path].dtype)
        frame.values[path] = frame.written[path] = value


def current_cells() -> list[Cell]:
    """The open cells that the caller may use."""
    return [cell for cell in _open_cells.get() if cell.is_current]


def running_step() -> Array | None:
    return next((x.step for x in reversed(_open_cells.get()) if x.step is not None), None)


class Binding(NamedTuple):
    """A module's place in a forward pass."""

    cell: Cell
    path: str
    name: str
    """The path that profiles show. It differs in a nested `apply`, and in a `Stack`'s loop."""
    is_distinct: bool
    """Whether the path matters, as it does where buffers are written."""

    def identity(self) -> object:
        # Leaving the path out where it does not matter lets jax.tree.map combine blocks.
        return self.cell, self.path if self.is_distinct else None
