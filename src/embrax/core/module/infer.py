"""Layers that take one of their sizes from an example input or a record."""

import contextvars
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from embrax.core.arrays import is_array
from embrax.core.errors import ConfigError
from embrax.core.forward.apply import run
from embrax.core.forward.blame import blame
from embrax.core.lazy import NotInitializedError, Placeholder
from embrax.core.node import (
    Leaf,
    N,
    Node,
    layout_of,
    leaves,
    modules,
    open_binding,
    rebuild,
    with_layout,
)
from embrax.core.paths import join

_found: contextvars.ContextVar[dict[str, int] | None] = contextvars.ContextVar(
    "embrax_sizes", default=None
)


class Unsized(Node):
    """The first base of an `nn.Lazy*` layer. Its second base is the plain layer it becomes.

    Its placeholders have `None` for the unknown size.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next((base for base in cls.__mro__ if "__call__" in vars(base)), None)
        if owner is None or issubclass(owner, Unsized):
            return

        # Declared as a method, this would hide the plain layer's signature from editors and help().
        @functools.wraps(vars(owner)["__call__"])
        def call(self: Unsized, /, *args: Any, **kwargs: Any) -> Any:
            return self._find_size(*args, **kwargs)

        cls.__call__ = call  # type: ignore[method-assign]

    def _size_from_input(self, *args: Any, **kwargs: Any) -> int:
        """The unknown size, from the arguments of a call."""
        raise NotImplementedError

    def _size_from_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
        """The unknown size, from those of the layer's tensors that a record has, by name."""
        raise NotImplementedError

    def _sized(self, size: int) -> Node:
        """A new plain layer with that size and this layer's settings."""
        raise NotImplementedError

    def _find_size(self, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a call: notes the size, and gives an output of the right shape."""
        found, binding = _found.get(), open_binding(self)
        if found is None or binding is None:
            raise _still_unsized(self)
        size = found.setdefault(binding.path, self._size_from_input(*args, **kwargs))
        plain: Any = _zeros(_become(self, size))
        return run(plain, lambda layer: layer(*args, **kwargs), jax.random.key(0)).output


def plain_class(module: Node) -> type:
    """The module's class, or for an `nn.Lazy*` layer the class that it becomes."""
    return next(cls for cls in type(module).__mro__ if not issubclass(cls, Unsized))


def _still_unsized(layer: Node) -> ConfigError:
    return blame(
        layer,
        NotInitializedError,
        "does not know its input size yet. Call model.init(key, example_input) with an input "
        "that reaches this layer, or load a record.",
    )


def _become(layer: Unsized, size: int) -> Node:
    """The plain layer, keeping the casts, maps, placement, mode and frozen flags so far."""
    held = {leaf.path: leaf.value for leaf in leaves(layer)}

    def inherit(leaf: Leaf) -> Any:
        old = held.get(leaf.path, leaf.value)
        if isinstance(old, Placeholder):
            return dataclasses.replace(old, drawn_shape=leaf.value.shape, init=leaf.value.init)
        return old

    layout = layout_of(layer)
    plain = rebuild(layer._sized(size), inherit)
    return with_layout(plain, training=layout.training, frozen=layout.frozen)


def _zeros(model: N) -> N:
    def fill(leaf: Leaf) -> Any:
        value = leaf.value
        if isinstance(value, Placeholder) and not isinstance(leaf.owner, Unsized):
            return jnp.zeros(value.shape, value.dtype)
        return value

    return rebuild(model, fill)


def _with_sizes(model: N, sizes: Mapping[str, int | None]) -> N:
    def resolve(path: str, node: Node) -> Node:
        size = sizes.get(path)
        return _become(node, size) if isinstance(node, Unsized) and size is not None else node

    return rebuild(model, on_module=resolve)


def _unsized(model: Node) -> dict[str, Unsized]:
    return {path: node for path, node in modules(model) if isinstance(node, Unsized)}


def size_from_inputs(model: N, args: tuple[Any, ...], kwargs: dict[str, Any]) -> N:
    """Turns each `nn.Lazy*` layer into its plain class, by tracing one forward pass."""
    waiting = _unsized(model)
    if not waiting:
        return model
    found: dict[str, int] = {}
    if args or kwargs:
        items, structure = jax.tree.flatten((args, kwargs))
        arrays = {
            i: x for i, x in enumerate(items) if is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
        }

        def probe(traced: dict[int, Any]) -> None:
            given = [traced.get(i, x) for i, x in enumerate(items)]
            args, kwargs = jax.tree.unflatten(structure, given)
            # One example is a fair input here, though training-mode BatchNorm refuses it.
            quiet = rebuild(_zeros(model), None, lambda _, x: with_layout(x, training=False))
            run(quiet, lambda bound: bound(*args, **kwargs), jax.random.key(0))
            if waiting.keys() - found.keys():
                run(_zeros(model), lambda bound: bound(*args, **kwargs), jax.random.key(0))

        token = _found.set(found)
        try:
            jax.eval_shape(probe, arrays)
        finally:
            _found.reset(token)
    for path, layer in waiting.items():
        if path not in found:
            raise NotInitializedError(f"{path} {_still_unsized(layer)}".lstrip())
    return _with_sizes(model, found)


def size_from_shapes(model: N, shapes: Mapping[str, tuple[int, ...]]) -> N:
    """Turns each `nn.Lazy*` layer whose tensors are among `shapes` into its plain class."""
    sizes = {}
    for path, layer in _unsized(model).items():
        names = [leaf.path for leaf in leaves(layer) if join(path, leaf.path) in shapes]
        sizes[path] = layer._size_from_shapes({name: shapes[join(path, name)] for name in names})
    return _with_sizes(model, sizes) if sizes else model
