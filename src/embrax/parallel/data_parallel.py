"""A module that spreads each batch over several devices."""

import contextlib
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from embrax.core.arrays import require_fits
from embrax.core.checks import require_at_least, require_module
from embrax.core.edit.query import is_initialized
from embrax.core.errors import ConfigError
from embrax.core.forward.cell import current_cells
from embrax.core.forward.replicas import REPLICA_AXIS
from embrax.core.module.base import Module
from embrax.core.node import Node
from embrax.core.tracing import is_traced
from embrax.parallel.devices import Devices, make_mesh, replicated, resolve_devices


class DataParallel(Module):
    """Runs a module with the rows of each batch split over several devices.

    The result is the module's own on one device, BatchNorm and Dropout included, for any batch
    size. Its paths, parameters and record are those of `module`. The first array among the inputs
    gives the batch size, on axis `dim`; arrays of that size are split, and the rest are copied.

    >>> from embrax import nn
    >>> model = DataParallel(nn.Linear(3, 2)).init(jax.random.key(0))
    >>> model(np.ones((5, 3))).shape
    (5, 2)
    """

    _inline: ClassVar[tuple[str, ...]] = ("module",)

    module: Any
    # These share their paths with the wrapped module's fields, so their names stay out of its way.
    _split_devices: tuple[tuple[str, int], ...]
    _split_dim: int

    def __init__(self, module: Module, devices: Devices = None, *, dim: int = 0) -> None:
        require_module("ex.DataParallel", module)
        self.module = module
        chosen = resolve_devices(devices, local=True)
        # A jax.Device cannot be pickled.
        self._split_devices = tuple((device.platform, device.id) for device in chosen)
        self._split_dim = require_at_least("dim", dim, 0)

    @property
    def num_devices(self) -> int:
        return len(self._split_devices)

    @property
    def devices(self) -> tuple[Any, ...]:
        present = {(d.platform, d.id): d for d in jax.devices(self._split_devices[0][0])}
        if not present.keys() >= set(self._split_devices):
            raise ConfigError(
                f"built for the devices {list(self._split_devices)}, but there are only "
                f"{list(present)} here. Wrap it anew: ex.DataParallel(model.module)."
            )
        return tuple(present[name] for name in self._split_devices)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, dim = self.module, self._split_dim
        # A lazy module raises its own error, or is being sized.
        if not is_initialized(module) or _is_placed_by_caller(module, self.num_devices):
            return module(*args, **kwargs)
        mesh = make_mesh(self.devices)
        whole = replicated(mesh)
        split = NamedSharding(mesh, PartitionSpec(*[None] * dim, REPLICA_AXIS))

        # JAX would sort the keywords, and so change which array comes first.
        items, structure = jax.tree.flatten(
            (module, args, list(kwargs.values())), is_leaf=lambda x: isinstance(x, Node)
        )
        sizes = {i: x.shape[dim] for i, x in enumerate(items) if _is_numeric(x) and x.ndim > dim}
        size = next(iter(sizes.values()), 0)
        rows = tuple(i for i in sizes if sizes[i] == size > 0)
        even = size % self.num_devices == 0
        for i, item in enumerate(items):
            if i in rows:
                items[i] = _place_rows(item, split if even else whole, whole)
            elif isinstance(item, Node | Array):
                items[i] = jax.device_put(item, whole)
        call = _Call(structure, tuple(kwargs), rows, split)
        if even:
            return call.run(call.constrain(items, split))
        # Only a compiled program can split rows unevenly.
        if not current_cells():
            # A forward pass that cannot be traced runs below, where a true mistake raises again.
            with contextlib.suppress(TypeError, IndexError):
                return _run_compiled(call, items)
        return call.run_unevenly(items) if _is_staged() else call.run(items)


class _Call(NamedTuple):
    """How a list of items makes a module and its arguments, and which items have rows."""

    structure: Any
    keywords: tuple[str, ...]
    rows: tuple[int, ...]
    split: NamedSharding

    def constrain(self, items: list[Any], sharding: NamedSharding) -> list[Any]:
        return [
            jax.lax.with_sharding_constraint(x, sharding) if i in self.rows else x
            for i, x in enumerate(items)
        ]

    def run(self, items: list[Any]) -> Any:
        module, args, values = self.structure.unflatten(items)
        return module(*args, **dict(zip(self.keywords, values, strict=True)))

    def run_unevenly(self, items: list[Any]) -> Any:
        # jit cannot return six rows split four ways, so outputs and input gradients are gathered.
        whole = self.split.update(spec=PartitionSpec())
        output = self.run(self.constrain(self.constrain(items, whole), self.split))
        return jax.tree.map(
            lambda x: jax.lax.with_sharding_constraint(x, whole) if is_traced(x) else x, output
        )


def _is_staged() -> bool:
    """Whether operations are being collected into a program, as under `jit`."""
    return is_traced(jax.lax.neg(0))


def _is_placed_by_caller(module: Module, num_devices: int) -> bool:
    """Whether a `pmap`, a `shard_map` or a program on another number of devices is running."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return True
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(module) if is_traced(x))
    return any(mesh.size > 1 and mesh.size != num_devices for mesh in meshes) and _is_staged()


def _is_numeric(value: object) -> bool:
    return isinstance(value, Array) or (
        isinstance(value, np.ndarray) and value.dtype.kind not in "OSUMm"
    )


def _place_rows(value: Any, sharding: NamedSharding, whole: NamedSharding) -> Any:
    if isinstance(value, np.ndarray):
        require_fits(value, "input")
        # A copy, since device_put may share the memory of an array that later changes.
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    if not is_traced(value):
        return jax.device_put(value, sharding)
    # Under jit the constraint is enough. Under an eager grad or vmap the array may be elsewhere.
    return value if _is_staged() else jax.device_put(value, whole)


def _run_compiled(call: _Call, items: list[Any]) -> Any:
    traced = {i: x for i, x in enumerate(items) if isinstance(x, Node) or _is_numeric(x)}
    for value in traced.values():
        require_fits(value, "input")
    # With their types, because 1, 1.0 and True are equal.
    static = tuple((type(x), x) if i not in traced else (None, None) for i, x in enumerate(items))
    hash(static)
    return _compiled(call, static, traced)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(call: _Call, static: tuple[Any, ...], traced: dict[int, Any]) -> Any:
    return call.run_unevenly([traced.get(i, value) for i, (_, value) in enumerate(static)])
