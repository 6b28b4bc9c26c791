"""Turning what users pass into arrays, dtypes and devices, without losing values."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from embrax.core.errors import ConfigError, ShapeError
from embrax.core.tracing import is_traced

COUNTER_LIMIT = 1 << 24

Placement: TypeAlias = Any
"""A `jax.Device`, a `jax.sharding.Sharding`, a name such as `"cpu"` or `"cuda:1"`, or `None`."""


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def is_floating(value: Any) -> bool:
    """Whether an array or placeholder has a real floating dtype."""
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def is_key(value: Any) -> bool:
    """Whether it is an array of typed random keys."""
    is_jax = isinstance(value, jax.Array | jax.ShapeDtypeStruct)
    return is_jax and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_half(value: Any) -> bool:
    """Whether an array or placeholder is floating and narrower than float32."""
    return is_floating(value) and value.dtype.itemsize < 4


def require_fits(value: object, name: str) -> None:
    """Refuses 64-bit integers that JAX would wrap to 32 bits."""
    if type(value) is int or isinstance(value, np.integer):
        value = np.asarray(value)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or not value.size:
        return
    narrow = jax.dtypes.canonicalize_dtype(value.dtype)
    if narrow.itemsize < value.dtype.itemsize:
        limits = np.iinfo(narrow)
        for extreme in (int(value.max()), int(value.min())):
            if not limits.min <= extreme <= limits.max:
                raise ShapeError(
                    f"{name} holds the {value.dtype} value {extreme}, which does not fit {narrow}. "
                    "Map the values to a smaller range, or turn on 64-bit types with "
                    "jax.config.update('jax_enable_x64', True)."
                )


def as_array(value: Any, name: str = "input") -> Array:
    """`value` as a JAX array. Integers that do not fit, and placeholders, are errors."""
    if isinstance(value, jax.Array):
        return value
    for part in jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]:
        require_fits(part, name)
    if isinstance(value, np.ndarray) and value.dtype.isnative:
        # device_put compiles nothing, but may share the memory of an array that later changes.
        return jax.device_put(np.array(value, order="C"))  # type: ignore[no-any-return]
    return jnp.asarray(value)


def as_counter(value: Any, name: str) -> Array:
    """Whole numbers as the float32 that holds a counter."""
    array = as_array(value, name)
    count = array.astype(jnp.float32)
    if not is_traced(count) and count.is_fully_addressable and array.dtype != count.dtype:
        exact = np.asarray(array)
        if (np.abs(exact) > COUNTER_LIMIT)[np.asarray(count) != exact].any():
            raise counter_overflow(name)
    return count


def counted(value: Array, name: str) -> Array:
    """A counter's new value. If it may have been rounded: an error, or NaN where it is traced."""
    is_exact = jnp.abs(count := value.astype(jnp.float32)) < COUNTER_LIMIT
    if not is_traced(is_exact) and not is_exact.all():
        raise counter_overflow(name)
    return jnp.where(is_exact, count, jnp.nan)


def counter_overflow(name: str) -> ShapeError:
    return ShapeError(
        f"The counter {name} has reached 2**24, where the float32 that holds it stops counting. "
        "Reset it with ex.replace, count in larger units, or hold an integer array in a plain "
        "ex.buffer()."
    )


def as_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """`dtype` as a NumPy dtype. `None` means float32, or float64 where 64-bit types are on."""
    try:
        return jnp.dtype(jax.dtypes.canonicalize_dtype(float) if dtype is None else dtype)
    except TypeError:
        raise ConfigError(f"dtype must be one such as jnp.float32, but got {dtype!r}.") from None


def available_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """The dtype that JAX will hold `dtype` in. Refuses to narrow float64 without a word."""
    wanted = as_dtype(dtype)
    held = np.dtype(jax.dtypes.canonicalize_dtype(wanted))
    if held != wanted and jnp.issubdtype(wanted, jnp.inexact):
        raise ConfigError(
            f"dtype {wanted} needs 64-bit types, which are off. "
            f"Call jax.config.update('jax_enable_x64', True) first, or use {held}."
        )
    return held


def widen(value: Array) -> Array:
    """`value` in at least float32."""
    return value.astype(jnp.promote_types(value.dtype, jnp.float32))


def as_placement(device: Placement) -> Placement:
    """A device or sharding as it is, or the device that a PyTorch-style name stands for."""
    if device is None or isinstance(device, jax.Device | jax.sharding.Sharding):
        return device
    platform, _, index = str(device).partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        raise ConfigError(
            "device must be a jax.Device, a sharding or a name such as 'cpu:0', "
            f"but got {device!r}. This process has {jax.local_devices()}."
        ) from None
