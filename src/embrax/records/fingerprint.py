"""Telling arrays apart by a few numbers, which are found where the arrays are."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.processes import to_host

_SMALL = 1 << 16  # For so few values NumPy is quicker than compiling a program for their shape.


def _mixed(x: Any) -> Any:
    for multiplier in (0x9E3779B1, 0x85EBCA77):
        x = (x ^ (x >> 15)) * np.uint32(multiplier)
    return x ^ (x >> 16)


def _hashed_places(xp: Any, shape: tuple[int, ...]) -> Any:
    axes = xp.indices(shape, np.uint32, sparse=True)
    start = xp.asarray(np.prod(shape, dtype=np.int64) % 2**31, np.uint32)
    return _mixed(functools.reduce(lambda a, b: _mixed(a + np.uint32(1)) + b, axes, start))


def _fingerprint(xp: Any, array: Any) -> Any:
    """A sum of integers, so it is the same on any devices, and needs no array gathered."""
    width = jax.dtypes.itemsize_bits(array.dtype)
    if width == 64 and xp is np:  # As JAX splits it.
        bits: Any = np.ascontiguousarray(array[..., None]).view(np.uint32)
    elif xp is np:
        bits = array.view(f"uint{max(width, 8)}")
    else:
        array = array.astype(jnp.uint8) if array.dtype == bool else array
        width = min(32, jax.dtypes.itemsize_bits(array.dtype))
        bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{width}"))
    return _mixed(bits.astype(np.uint32) ^ _hashed_places(xp, bits.shape)).sum(dtype=np.uint32)


def _sketch(xp: Any, array: Any) -> Any:
    values = xp.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
    weights = _hashed_places(xp, array.shape).astype(np.float32) / 2.0**31 - 1
    return xp.stack([xp.sqrt((values * values).sum()), (values * weights).sum()])


@functools.cache
def _compiled(fn: Callable[..., Any]) -> Any:
    return jax.jit(functools.partial(fn, jnp))


def _of(fn: Callable[..., Any], array: Any) -> Any:
    """It waits for each result, since a split CPU deadlocks on a long queue of collectives."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    is_on_host = not isinstance(array, jax.Array) or (
        array.size <= _SMALL and array.is_fully_addressable
    )
    xp: Any = np if is_on_host else jnp
    array = xp.asarray(array)
    array = xp.stack([array.real, array.imag], -1) if jnp.iscomplexobj(array) else array
    with np.errstate(over="ignore"):
        return (fn(np, array) if is_on_host else to_host(_compiled(fn)(array))).tolist()


def fingerprints(arrays: Mapping[str, Any]) -> dict[str, int]:
    """A 32-bit checksum of each array's bits."""
    return {name: _of(_fingerprint, x) for name, x in arrays.items()}


def sketch(array: Any) -> list[float]:
    """An array's norm and a random projection, which a rounding error hardly moves."""
    if jnp.issubdtype(array.dtype, jnp.inexact):
        return _of(_sketch, array)  # type: ignore[no-any-return]
    return [0, _of(_fingerprint, array)]


def are_alike(one: list[float], other: list[float], tolerance: float) -> bool:
    """Whether two sketches can be of arrays that differ by that share of their norm."""
    return bool(np.allclose(one, other, 0, tolerance * max(one[0], other[0])))
