"""Identical blocks under one scan."""

import dataclasses
import enum
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from embrax.core.apply import detach, run
from embrax.core.arrays import is_array
from embrax.core.errors import ConfigError
from embrax.core.lazy import Placeholder
from embrax.core.lift import remat
from embrax.core.module import Module
from embrax.core.node import leaves, open_binding
from embrax.core.paths import join
from embrax.core.stacking import stack
from embrax.core.tracing import vary, varying_axes
from embrax.kernels.loops import fast_scan
from embrax.nn.container import _Ordered

__all__ = ["Stack"]

_VALUES = (numbers.Number, str, bytes, slice, range, frozenset, enum.Enum, np.generic, np.dtype)


class _CarryChanged(Exception):
    """A block's output differs from its input in shape or dtype, which a scan cannot carry."""


class Stack(_Ordered):
    """Calls blocks in order, as `x = block(x, *args, **kwargs)`, compiling one for them all.

    Paths, records and results are those of a list of the blocks. Neighbours that are alike share
    a scan; one that differs, say by being frozen, runs on its own. With `remat=True` each block
    is computed again in the backward pass, instead of keeping its activations.

    >>> import jax.numpy as jnp
    >>> from embrax import nn
    >>> model = Stack(nn.Linear(2, 2) for _ in range(3)).init(jax.random.key(0))
    >>> model(jnp.ones(2)).shape
    (2,)
    """

    _stacks_children: ClassVar[bool] = True

    remat: bool

    def __init__(self, blocks: Iterable[Module], *, remat: bool = False) -> None:
        self._hold(blocks)
        self.remat = bool(remat)
        if not all(isinstance(block, Module) for block in self):
            raise ConfigError("Stack holds modules only. Put a function inside a block.")

    def _part(self, items: list[Any]) -> "Stack":
        return Stack(items[0] if isinstance(self.layers, Mapping) else items, remat=self.remat)

    def __call__(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        def call(block: Any, x: Any) -> Any:
            def once(x: Any) -> Any:
                return block(x, *args, **kwargs)

            return remat(once)(x) if self.remat else once(x)

        def call_for_all(block: Any, x: Any) -> Any:
            before = _flat((args, kwargs))
            y = call(block, x)
            after = _flat((args, kwargs))
            if before[1] != after[1] or not all(map(operator.is_, before[0], after[0])):
                raise ConfigError(
                    f"{type(block).__name__} changes one of its arguments in place, but a Stack "
                    "runs the Python code of like blocks once for them all. Hold the blocks in an "
                    "nn.ModuleList, and call them in a loop."
                )
            return y

        others = _flat((args, kwargs))[0]
        # Under a raw transform, or with modules as arguments, each block makes its own checks.
        binding = open_binding(self)
        can_scan = all(map(_is_stateless, others)) and (binding is None or binding.cell.is_current)
        for _, group in itertools.groupby(self, _likeness):
            blocks = list(group)
            while blocks:
                if can_scan and len(blocks) > 1 and all(map(is_array, jax.tree.leaves(input))):
                    try:
                        input = _scan(call_for_all, blocks, input, varying_axes(others))
                        break
                    except _CarryChanged:
                        pass
                input = call(blocks.pop(0), input)
        return input


def _flat(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Module | Iterator))


def _is_stateless(value: Any) -> bool:
    """Whether all blocks see the same in it, unlike in an iterator or a cache that they fill."""
    if isinstance(value, Module):
        return False
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return bool(value.__dataclass_params__.frozen)  # type: ignore[attr-defined]
    is_function = callable(value) and not hasattr(value, "__self__")
    return is_function or is_array(value) or isinstance(value, _VALUES)


def _likeness(block: Module) -> object:
    arrays, structure = jax.tree.flatten(detach(block))
    if any(isinstance(x, Placeholder) for x in arrays):
        return object()
    return structure, [(x.shape, x.dtype) for x in arrays]


def _types(tree: Any) -> Any:
    arrays, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, arrays)]


def _scan(call: Callable[[Any, Any], Any], blocks: list[Module], x: Any, axes: Any) -> Any:
    flat = [jax.tree.flatten(detach(block)) for block in blocks]
    stacked = [stack(column) for column in zip(*(arrays for arrays, _ in flat), strict=True)]
    first = open_binding(blocks[0])
    keys = None
    if first and first.cell.frames[-1].key is not None:
        keys = jax.random.split(first.cell.draw(first.path), len(blocks))
    axes |= varying_axes(x, stacked, keys)

    def body(x: Any, layer: Any) -> Any:
        arrays, key, _ = layer
        block = jax.tree.unflatten(flat[0][1], arrays)
        written: dict[str, Any] = {}
        if first:
            y, written, dependent = run(block, lambda bound: call(bound, x), key, first.path)
            first.cell.shard_dependent |= dependent
        else:
            y = call(block, x)
        if _types(y) != _types(x):
            raise _CarryChanged
        return vary(y, axes), written

    layers = stacked, keys, jax.numpy.arange(len(blocks))
    x, written = fast_scan(body, vary(x, axes), layers, lean=True)
    if first and written:
        names = [leaf.path for leaf in leaves(blocks[0]) if join(first.path, leaf.path) in written]
        for index, block in enumerate(blocks):
            cell, path, _ = open_binding(block)  # type: ignore[misc]
            for name in names:
                cell.write(join(path, name), written[join(first.path, name)][index])
    return x
