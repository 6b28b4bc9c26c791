"""JAX's transforms for use inside a forward pass, carrying keys and buffers through.

The body runs in a new frame of each open cell, which serves the modules that it closes over.
Modules that the transform slices get a nested cell, since their buffers have another shape there.
Either way the writes leave the body as extra outputs, and are committed outside it.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.errors import ConfigError
from embrax.core.forward.apply import map_modules, refresh
from embrax.core.forward.cell import Cell, Frame, current_cells
from embrax.core.node import Node, leaves, open_binding, rebuild, with_layout
from embrax.core.paths import join
from embrax.core.tracing import vary, varying_axes

Writes: TypeAlias = dict[tuple[int, str], Array]
"""Buffer values, by the index of their cell and their path."""


class _Retrace(Exception):
    """The body wrote buffers that the transform was not set up to carry."""


class _Lift:
    def __init__(self) -> None:
        self.cells = current_cells()
        self.carried: Writes = {}

    @contextlib.contextmanager
    def body(self, lane: Array | None = None, carried: Writes | None = None) -> Iterator[Writes]:
        """Opens the frames. The dict that it yields holds the body's writes after the block."""
        for index, cell in enumerate(self.cells):
            key = cell.frames[-1].key
            if key is not None and lane is not None:
                key = jax.random.fold_in(key, lane)
            own = {path: value for (i, path), value in (carried or {}).items() if i == index}
            is_once = cell.frames[-1].is_once and lane is None and carried is None
            cell.frames.append(Frame(key, cell.frames[-1].values.new_child(own), is_once))
        writes: Writes = {}
        try:
            yield writes
        finally:
            for index, cell in enumerate(self.cells):
                writes.update({(index, p): v for p, v in cell.frames.pop().written.items()})

    @contextlib.contextmanager
    def sliced(self, tree: Any, axes: Any = 0) -> Iterator[tuple[Any, Writes]]:
        """Moves the modules in `tree` that are cut along `axes` to nested cells."""
        nested: dict[Cell, Cell] = {}

        def move(path: str, node: Node) -> Node:
            binding = open_binding(node)
            if binding is None or binding.cell not in self.cells:
                return node
            if binding.cell not in nested:
                has_key = binding.cell.frames[-1].key is not None
                nested[binding.cell] = Cell(
                    binding.cell.draw(binding.path) if has_key else None, {}
                )
            cell = nested[binding.cell]
            cell.buffers.update({path: x for (_, path), x in self.buffers_in(node).items()})
            return with_layout(node, binding=binding._replace(cell=cell))

        def enter(axis: Any, part: Any) -> Any:
            if not jax.tree.leaves(axis) and (axis is None or jax.tree.leaves(part)):
                return part
            return map_modules(lambda module: rebuild(module, on_module=move), part)

        tree = jax.tree.map(enter, axes, tree, is_leaf=lambda x: x is None or isinstance(x, Node))
        writes: Writes = {}
        with contextlib.ExitStack() as stack:
            frames = {outer: stack.enter_context(cell.opened()) for outer, cell in nested.items()}
            yield tree, writes
        for outer, frame in frames.items():
            outer.shard_dependent |= nested[outer].shard_dependent
            writes.update({(self.cells.index(outer), p): v for p, v in frame.written.items()})

    def buffers_in(self, tree: Any) -> dict[tuple[int, str], Any]:
        """What the modules in `tree` hold in their buffer fields."""
        return {
            (self.cells.index(binding.cell), join(binding.path, leaf.name)): leaf.value
            for module in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Node))
            if isinstance(module, Node)
            for leaf in leaves(module)
            if leaf.kind == "buffer"
            and (binding := open_binding(leaf.owner))
            and binding.cell in self.cells
        }

    def carry(self, before: Writes, writes: Writes) -> Writes:
        """The values that leave the body. Starts over if `writes` outgrow what is carried."""
        outgrown = {
            name: varying_axes(value)
            for name, value in writes.items()
            if name not in before or not varying_axes(value) <= varying_axes(before[name])
        }
        if outgrown:
            raise _Retrace(outgrown)
        return {k: vary(writes.get(k, old), varying_axes(old)) for k, old in before.items()}

    def until_settled(self, attempt: Callable[[], Any]) -> Any:
        while True:
            try:
                return attempt()
            except _Retrace as retrace:
                for (index, path), axes in retrace.args[0].items():
                    cell = self.cells[index]
                    start = self.carried.get((index, path), cell.latest(path, cell.buffers[path]))
                    self.carried[index, path] = vary(start, axes)

    def commit(self, writes: Writes) -> None:
        for (index, path), value in writes.items():
            self.cells[index].write(path, value)


def remat(fun: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.checkpoint`, with its options. The result, masks included, is that of `fun` itself."""

    def lifted(*args: Any, **kwargs: Any) -> Any:
        lift = _Lift()

        def body(*args: Any, **kwargs: Any) -> tuple[Any, Writes]:
            with lift.body() as writes:
                output = fun(*args, **kwargs)
            return output, writes

        output, writes = jax.checkpoint(body, **options)(*args, **kwargs)
        lift.commit(writes)
        return output

    return lifted


def differentiate(
    transform: Callable[..., Any], fun: Callable[..., Any], *operands: Any, has_aux: bool
) -> tuple[Any, ...]:
    """`transform(fun, *operands, has_aux=has_aux)`, for one that gives its `aux` last."""
    lift = _Lift()

    def body(*primals: Any) -> tuple[Any, tuple[Any, Writes]]:
        with lift.body() as writes:
            result = fun(*primals)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ConfigError(
                f"has_aux=True needs an (output, aux) pair, but got {type(result).__name__}."
            )
        output, aux = result if has_aux else (result, None)
        return output, (aux, writes)

    *results, (aux, writes) = transform(body, *operands, has_aux=True)
    lift.commit(writes)
    return (*results, aux) if has_aux else tuple(results)


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`jax.vjp`, for a gradient inside a loss. `fun` draws keys and updates buffers as usual.

    >>> output, pull_back = vjp(jnp.square, jnp.array(3.0))
    >>> float(pull_back(jnp.ones_like(output))[0])
    6.0
    """
    return differentiate(jax.vjp, fun, *primals, has_aux=has_aux)


def jvp(
    fun: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False
) -> tuple[Any, ...]:
    """`jax.jvp`, for a derivative inside a loss. `fun` draws keys and updates buffers as usual.

    >>> output, slope = jvp(jnp.square, (3.0,), (1.0,))
    >>> float(slope)
    6.0
    """
    return differentiate(jax.jvp, fun, primals, tangents, has_aux=has_aux)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """`jax.lax.scan`. Each step draws its own keys, and sees the buffers of the step before.

    A module in `xs` is a stack of layers: each step reads and updates its own slice.
    """
    lift = _Lift()
    xs = map_modules(refresh, xs)

    def attempt() -> Any:
        def body(state: Any, x: Any) -> Any:
            step, before, carry = state
            with lift.body(step, before) as writes, lift.sliced(x) as (x, slices):
                carry, y = f(carry, x)
            return (step + 1, lift.carry(before, writes), carry), (slices, y)

        return jax.lax.scan(body, (jnp.uint32(0), lift.carried, init), xs, length, reverse, unroll)

    (_, writes, carry), (stacked, ys) = lift.until_settled(attempt)
    lift.commit(writes | stacked)
    return carry, ys


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`jax.lax.cond`. Only the branch that is taken updates buffers."""
    lift = _Lift()

    def branch(fun: Callable[..., Any], before: Writes, *operands: Any) -> tuple[Any, Writes]:
        with lift.body(carried=before) as writes:
            output = fun(*operands)
        return output, lift.carry(before, writes)

    def attempt() -> Any:
        on_true, on_false = (functools.partial(branch, fun) for fun in (true_fun, false_fun))
        return jax.lax.cond(pred, on_true, on_false, lift.carried, *operands)

    output, writes = lift.until_settled(attempt)
    lift.commit(writes)
    return output


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
) -> Callable[..., Any]:
    """`jax.vmap`. Each lane draws its own keys.

    A mapped module is an ensemble: each lane updates its own slice of the buffers. Lanes that
    share a module cannot write different values to its buffers.
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def lifted(*args: Any, **kwargs: Any) -> Any:
        lift = _Lift()
        name = object() if axis_name is None else axis_name
        inputs, axes = map_modules(refresh, (args, kwargs)), (in_axes, 0)
        shared: list[str] = []

        def body(args: Any, kwargs: Any) -> Any:
            lane = jax.lax.axis_index(name)
            with lift.body(lane) as writes, lift.sliced((args, kwargs), axes) as (parts, slices):
                output = fun(*parts[0], **parts[1])
            shared.extend(path for _, path in writes)
            return output, writes, slices

        mapped = jax.vmap(body, axes, (out_axes, None, 0), name, axis_size)
        try:
            output, writes, slices = mapped(*inputs)
        except ValueError as error:
            if not shared:
                raise
            raise ConfigError(
                f"The lanes of ex.vmap write different values to one of {shared}. Call the layer "
                "once on the whole batch, map over a stack of layers, or use .eval()."
            ) from error
        if slices:
            axis_of = lift.buffers_in(jax.tree.broadcast(axes, inputs, is_leaf=lambda x: x is None))
            slices = {k: jnp.moveaxis(v, 0, axis_of.get(k, 0)) for k, v in slices.items()}
        lift.commit(writes | slices)
        return output

    return lifted
