"""Notices a foreign layer that changes its own arrays, as NNX's BatchNorm and Dropout do.

Reading a field gives a new object each time, so such a change would be lost.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from embrax.core.errors import ConfigError
from embrax.core.foreign import Foreign, dotted
from embrax.core.node import Node, layout_of, open_binding
from embrax.core.paths import join


class _Loan(NamedTuple):
    owner: Node
    name: str
    tree: Any
    arrays: dict[str, Any]
    written: dict[str, Any]
    """The buffers' values in the forward pass when the tree was read."""


_loans: contextvars.ContextVar[list[_Loan] | None] = contextvars.ContextVar(
    "embrax_loans", default=None
)


def _written(owner: Node, name: str) -> Any:
    binding = open_binding(owner)
    return binding and binding.cell.latest(join(binding.path, name), None)


def lend(owner: Node, name: str, held: Foreign) -> Any:
    """The library's own object, for the field or item `name` of `owner`."""
    tree = held.tree()
    if (loans := _loans.get()) is not None:
        arrays = {join(name, k): x for k, x in held.pairs() if isinstance(x, jax.Array)}
        loans.append(_Loan(owner, name, tree, arrays, {k: _written(owner, k) for k in arrays}))
    return tree


@contextlib.contextmanager
def refusing_lost_changes() -> Iterator[None]:
    """Surrounds a forward pass. A change is not lost if it went to `update_buffer`."""
    loans: list[_Loan] = []
    token = _loans.set(loans)
    try:
        yield
    finally:
        _loans.reset(token)
    for owner, name, tree, arrays, written in loans:
        for path, now in jax.tree.leaves_with_path(tree):
            key = join(name, dotted(path))
            is_changed = arrays.get(key, now) is not now and key not in layout_of(owner).frozen
            if is_changed and _written(owner, key) is written[key]:
                raise ConfigError(
                    f"{type(owner).__name__}.{key} was changed in place, which would be lost. Hold "
                    "such state in an ex.buffer() field of its own (nnx.split parts a layer), and "
                    "give its new value to ex.update_buffer. Take keys from ex.next_key(self)."
                )
