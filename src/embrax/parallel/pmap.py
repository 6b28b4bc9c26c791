"""Helpers for users who write their own `jax.pmap`."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import require_fits
from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.processes import to_host
from embrax.parallel.batch import check_batch
from embrax.parallel.devices import Devices, by_rows, make_mesh, resolve_devices

T = TypeVar("T")


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "The array"


def replicate(tree: T, devices: Devices = None) -> T:
    """A copy of every leaf on each of this process's devices, along a new leading axis."""
    mesh = make_mesh(resolve_devices(devices, local=True))

    def copies(path: Any, leaf: Any) -> Any:
        if _is_key(leaf):
            data = copies(path, jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        value = to_host(leaf)
        require_fits(value, _name(path))
        return jax.device_put(np.repeat(value[None], mesh.size, axis=0), by_rows(mesh))

    return jax.tree.map_with_path(copies, tree)  # type: ignore[no-any-return]


def _copies(path: Any, leaf: Any) -> np.ndarray[Any, Any]:
    if not jnp.ndim(leaf):
        raise ShapeError(
            f"{_name(path)} has no leading device axis. Pass what ex.replicate or jax.pmap gave."
        )
    leaf = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    return to_host(leaf)


def unreplicate(tree: T) -> T:
    """The first device's copy of every leaf, as ordinary arrays."""

    def first(path: Any, leaf: Any) -> Any:
        value = jax.device_put(_copies(path, leaf)[0].copy())
        if _is_key(leaf):
            return jax.random.wrap_key_data(value, impl=jax.random.key_impl(leaf))
        return value

    return jax.tree.map_with_path(first, tree)  # type: ignore[no-any-return]


def split_batch(batch: T, n: int) -> T:
    """Reshapes every leaf from `(rows, ...)` to `(n, rows / n, ...)`.

    >>> split_batch(np.arange(4), 2).tolist()
    [[0, 1], [2, 3]]
    """
    require_positive("n", n)
    batch, rows = check_batch(batch)
    if rows % n:
        raise ShapeError(
            f"A batch of {rows} rows does not split into {n} equal parts, as jax.pmap needs. "
            "Use drop_last=True in the loader, or ex.make_train_step, which takes any size."
        )
    return jax.tree.map(lambda x: x.reshape(n, rows // n, *x.shape[1:]), batch)  # type: ignore[no-any-return]


def check_replicas(tree: Any, *, rtol: float = 0.0, atol: float = 0.0) -> None:
    """Raises unless every leaf is the same all along its leading device axis.

    Replicas that differ mean that a gradient or a buffer was not reduced.
    """
    for path, leaf in jax.tree.leaves_with_path(tree):
        values = _copies(path, leaf)
        exact = values.dtype.kind in "iub"
        values = values if exact else values.astype(np.result_type(values, np.float32))
        for replica, value in enumerate(values):
            close = np.isclose(value, values[0], rtol, atol, equal_nan=True)
            if not (value == values[0] if exact else close).all():
                gap = np.abs(value.astype(complex) - values[0]).max()
                raise ConfigError(
                    f"{_name(path)} differs between replicas 0 and {replica}, by up to {gap:.3g}. "
                    "Reduce gradients with ex.grad(..., axis_name=), and name the axis "
                    "ex.REPLICA_AXIS so that BatchNorm keeps its statistics in step."
                )
