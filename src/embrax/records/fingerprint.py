"""Checksums of arrays that stay on their devices, however they are split."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.processes import to_host


def _mixed(x: Array) -> Array:
    for multiplier in (0x9E3779B1, 0x85EBCA77):
        x = (x ^ (x >> 15)) * np.uint32(multiplier)
    return x ^ (x >> 16)


@jax.jit
def _fingerprint(array: Array) -> Array:
    """A sum of integers, so it is the same on any devices, and needs no array gathered."""
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], -1)
    bits = array.astype(jnp.uint8) if array.dtype == bool else array
    width = min(32, jax.dtypes.itemsize_bits(bits.dtype))
    bits = jax.lax.bitcast_convert_type(bits, jnp.dtype(f"uint{width}")).astype(jnp.uint32)
    places = (jax.lax.broadcasted_iota(jnp.uint32, bits.shape, i) for i in range(bits.ndim))
    place = functools.reduce(lambda a, b: _mixed(a + 1) + b, places, jnp.uint32(bits.size % 2**31))
    return _mixed(bits ^ _mixed(place)).sum(dtype=jnp.uint32)


def fingerprints(arrays: dict[str, Any]) -> dict[str, int]:
    def in_words(array: Any) -> Any:
        """JAX would round 64-bit values from the host, so they go as it would split them."""
        is_wide = isinstance(array, np.ndarray) and array.dtype.char in "lLqQdD"
        if is_wide and array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], -1)
        return np.ascontiguousarray(array[..., None]).view(np.uint32) if is_wide else array

    found = {path: _fingerprint(in_words(x)) for path, x in arrays.items()}
    return {path: int(to_host(x)) for path, x in found.items()}
