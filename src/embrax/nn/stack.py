"""Identical blocks under one scan."""

import dataclasses
import enum
import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import is_array
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.apply import detach, run
from embrax.core.forward.faults import is_collecting, report, with_faults, worst
from embrax.core.forward.lift import remat
from embrax.core.forward.naming import is_following, known_as, named, path_of
from embrax.core.lazy import Placeholder
from embrax.core.module.base import Module
from embrax.core.module.closures import ReachableState
from embrax.core.node import layout_of, leaves, members, modules, open_binding
from embrax.core.paths import join
from embrax.core.static import Static
from embrax.core.tracing import is_top_level, is_traced, vary, varying_axes
from embrax.kernels.operators import is_for_onnx
from embrax.kernels.portable.blocks import call_blocks, scan_blocks
from embrax.nn.container import Ordered
from embrax.nn.results import Generic, Output

__all__ = ["Stack"]

_VALUES = (numbers.Number, str, bytes, slice, range, frozenset, enum.Enum, np.generic, np.dtype)


class _CannotLoop(Exception):
    """A block changes the type of its input, or Python state, so one trace cannot serve all."""


class _BlockFailed(Exception):
    """The one trace raised. Only blocks that run one by one can tell which is at fault."""


class Stack(Ordered, Generic[Output]):
    """Calls blocks in order, as `x = block(x, *args, **kwargs)`, tracing one for them all.

    Paths, records and results are those of a list of the blocks. Neighbours that are alike share
    a loop; one that differs, say by being frozen, runs on its own. With `remat=True` each block
    is computed again in the backward pass, instead of keeping its activations.

    To a type checker it gives an array. Write `Stack[T]` where the blocks pass on a `T`.

    >>> import jax.numpy as jnp
    >>> from embrax import nn
    >>> model = Stack(nn.Linear(2, 2) for _ in range(3)).init(jax.random.key(0))
    >>> model(jnp.ones(2)).shape
    (2,)
    """

    _repeats_children: ClassVar[bool] = True

    remat: bool

    def __init__(self, blocks: Iterable[Module], *, remat: bool = False) -> None:
        self._hold(blocks)
        self.remat = bool(remat)
        if not all(isinstance(block, Module) for block in self):
            raise ConfigError("Stack holds modules only. Put a function inside a block.")

    def _part(self, items: list[Any]) -> "Stack[Output]":
        return Stack(items[0] if isinstance(self.layers, Mapping) else items, remat=self.remat)

    def __call__(self, input: Any, *args: Any, **kwargs: Any) -> Output:
        def call(block: Any, x: Any, _: None) -> Any:
            return block(x, *args, **kwargs), None

        return self._run(call, input, None, (args, kwargs), is_short=False)[0]

    def scan(self, input: Any, per_layer: Any, *args: Any, **kwargs: Any) -> tuple[Output, Any]:
        """Calls `x, out = block(x, item, *args, **kwargs)`, and gives `x` and the stacked `out`.

        Each array of `per_layer` has a leading axis of blocks, and `item` holds one block's slices.
        """
        shapes = [np.shape(x) for x in jax.tree.leaves(per_layer)]
        if wrong := [shape for shape in shapes if shape[:1] != (len(self),)]:
            raise ShapeError(
                f"Each array of per_layer needs a leading axis of {len(self)}, one for each block, "
                f"but got shape {wrong[0]}. Join the blocks' arrays with jnp.stack."
            )

        def call(block: Any, x: Any, item: Any) -> Any:
            result = block(x, item, *args, **kwargs)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ConfigError(
                    f"Under Stack.scan a block returns a pair (x, out), but {type(block).__name__} "
                    f"gave {type(result).__name__}. Return (x, None) if there is no output."
                )
            return tuple(result)

        with named(self):
            return self._run(call, input, per_layer, (args, kwargs), is_short=True)

    def with_caches(
        self, input: Any, caches: Sequence[Any], *args: Any, **kwargs: Any
    ) -> tuple[Output, list[Any]]:
        """Calls `x, cache = block(x, *args, cache=cache, **kwargs)`, and gives `x` and the caches.

        Each block has a cache of its own, which unlike the items of `scan` is never copied.
        """

        def call(block: Any, x: Any, cache: Any) -> Any:
            return tuple(block(x, *args, cache=cache, **kwargs))

        return self.fold(call, input, (args, kwargs), items=caches)

    def fold(
        self,
        call: Callable[[Any, Any, Any], tuple[Any, Any]],
        input: Any,
        shared: Any,
        *,
        items: Sequence[Any] | None = None,
        part: slice = slice(None),
    ) -> tuple[Any, Any]:
        """`x, out = call(block, x, item)` for the blocks in `part`. Gives `x` and each `out`.

        It is for blocks with a calling convention of their own. `shared` holds whatever else
        `call` hands them. Without `items`, each `item` is `None`, and so must `out` be.
        """
        blocks = tuple(self)[part]
        if items is not None and len(items) != len(blocks):
            raise ShapeError(f"Each of {len(blocks)} blocks needs a cache, but got {len(items)}.")
        is_listed = items is not None
        with named(self):
            return self._run(call, input, items, shared, is_listed, is_listed, blocks)

    def _run(
        self,
        call: Any,
        x: Any,
        per_layer: Any,
        given: Any,
        is_short: bool,
        is_listed: bool = False,
        chosen: Sequence[Module] | None = None,
    ) -> tuple[Output, Any]:
        """`per_layer` and the results hold stacked arrays, or if `is_listed` an item a block."""

        def items_at(place: int | slice) -> Any:
            take = operator.itemgetter(place)
            return take(per_layer) if is_listed else jax.tree.map(take, per_layer)

        def call_for_all(block: Any, *operands: Any) -> Any:
            before = _flat(given)
            try:
                result = call(block, *operands)
            except Exception as error:
                raise _BlockFailed from error
            after = _flat(given)
            if before[1] != after[1] or not all(map(operator.is_, before[0], after[0])):
                raise ConfigError(
                    f"{type(block).__name__} changes one of its arguments in place, but a Stack "
                    "runs the Python code of like blocks once for them all. Hold the blocks in an "
                    "nn.ModuleList, and call them in a loop."
                )
            return result

        others, outs, done = _flat(given)[0], [], 0
        # Under a raw transform, or with modules as arguments, each block makes its own checks.
        binding = open_binding(self)
        can_scan = all(map(_is_stateless, others)) and (binding is None or binding.cell.is_current)
        can_scan &= not is_for_onnx()  # A runtime tunes each weight that it knows to be constant.
        # Outside every transform, a cache that is full raises in the block that finds it so.
        can_scan &= not (is_listed and (is_following() or is_top_level()))
        options = None if is_listed else {"remat": self.remat, "is_short": is_short}
        for _, group in itertools.groupby(self if chosen is None else chosen, _likeness):
            blocks = list(group)
            while blocks:
                count = len(blocks)
                if can_scan and count > 1 and all(map(is_array, jax.tree.leaves(x))):
                    items = items_at(slice(done, done + count))
                    try:
                        x, out = _scan(call_for_all, blocks, x, items, others, options)
                    except _CannotLoop:
                        pass
                    except _BlockFailed:
                        can_scan = False
                    else:
                        outs.append(out)
                        done += count
                        break
                once = functools.partial(call, blocks.pop(0))
                x, out = (remat(once) if self.remat and not is_listed else once)(x, items_at(done))
                outs.append(
                    [out] if is_listed else jax.tree.map(lambda y: jnp.asarray(y)[None], out)
                )
                done += 1
        if is_listed:
            return x, [out for group in outs for out in group]
        return x, jax.tree.map(lambda *parts: jnp.concatenate(parts), *outs or [None])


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


def _functions(block: Module) -> Iterator[Any]:
    for _, node in modules(block):
        held = (*layout_of(node).statics.values(), *(value for _, value, _ in members(node)))
        yield from (item.value for item in held if isinstance(item, Static))


def _calls(block: Module) -> Iterator[Any]:
    return (getattr(type(node), "__call__", None) for _, node in modules(block))  # noqa: B004


def _likeness(block: Module) -> object:
    arrays, structure = jax.tree.flatten(detach(block))
    if any(isinstance(x, Placeholder) for x in arrays):
        return object()
    return structure, [(x.shape, x.dtype) for x in arrays]


def _types(tree: Any) -> Any:
    arrays, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, arrays)]


def _written_out(
    turn: Any, paths: list[str], x: Any, columns: Any, layers: Any, recomputes: bool
) -> Any:
    """The loop's results, dropout masks included, with each block traced under its own path."""
    results = []
    for index, path in enumerate(paths):
        once = functools.partial(turn, path)
        own = [column[index] for column in columns], jax.tree.map(lambda x: x[index], layers)  # noqa: B023
        x, result = (jax.checkpoint(once) if recomputes else once)(x, *own)
        results.append(result)
    return x, jax.tree.map(lambda *parts: jnp.stack(parts), *results)


def _scan(call: Any, blocks: list[Module], x: Any, items: Any, others: Any, options: Any) -> Any:
    """Like blocks from one trace. Without the `options` of a loop, `items` is a list."""
    plain = list(map(detach, blocks))
    structure, first = jax.tree.structure(plain[0]), open_binding(blocks[0])
    columns: list[Any] = list(zip(*map(jax.tree.leaves, plain), strict=True))
    for index, leaf in enumerate(leaves(plain[0])):
        if (
            not leaf.trainable
            and options
            and any(map(is_traced, columns[index]))
            and not is_following()
        ):
            columns[index] = jax.lax.stop_gradient(columns[index])
    keys = None
    if first and first.cell.frames[-1].key is not None:
        keys = jax.random.split(first.cell.draw(first.path), len(blocks))
    axes = varying_axes(others, x, columns, keys, items)

    def body(name: str, x: Any, arrays: Any, layer: Any) -> Any:
        (key, item, _), block = layer, jax.tree.unflatten(structure, arrays)
        written: dict[str, Any] = {}
        hooks, code = ReachableState([*others, *_functions(block)]), ReachableState(_calls(block))
        if hooks.has_iterator:
            raise _CannotLoop
        try:
            if first:
                outcome = run(block, lambda m: call(m, x, item), key, first.path, name=name)
                (y, out), written = outcome.output, outcome.written
                first.cell.shard_dependent |= outcome.shard_dependent
            else:
                with known_as(block, name):
                    y, out = call(block, x, item)
            if _types(y) != _types(x) or hooks.has_changed() or code.has_moved_arrays():
                raise _CannotLoop
        except (_CannotLoop, _BlockFailed):
            hooks.restore()
            code.restore()
            raise
        return vary(y, axes), (out, written)

    def checked(*operands: Any) -> Any:
        """The loop has a derivative of its own, through which no fault would find its way."""
        (y, results), fault = with_faults(lambda: body(*operands))
        return y, (*results, fault)

    layers, turn = (keys, items, np.arange(len(blocks))), checked if is_collecting() else body
    paths, x = list(map(path_of, blocks)), vary(x, axes)
    shared = functools.partial(turn, f"{paths[0]}-{paths[-1].rpartition('.')[2]}")
    results: Any
    if options is None:
        each = [
            ([column[i] for column in columns], (None if keys is None else keys[i], item, None))
            for i, item in enumerate(items)
        ]
        x, ys = call_blocks(shared, x, each)
        results = [y[0] for y in ys], *jax.tree.map(lambda *y: jnp.stack(y), *(y[1:] for y in ys))
    elif is_following():
        x, results = _written_out(turn, paths, x, columns, layers, options["remat"])
    else:
        x, results = scan_blocks(shared, x, columns, layers, **options)
    out, written, *faults = results
    report(worst(*faults))
    if first and written:
        names = [leaf.path for leaf in leaves(blocks[0]) if join(first.path, leaf.path) in written]
        for index, block in enumerate(blocks):
            cell, path, *_ = open_binding(block)  # type: ignore[misc]
            for name in names:
                cell.write(join(path, name), written[join(first.path, name)][index])
    return x, out
