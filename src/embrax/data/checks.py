"""Checks of the arguments and values that loaders and samplers are given."""

import numbers
from typing import Any

import jax
import numpy as np

from embrax.core.errors import ConfigError, ShapeError


def require_whole(name: str, value: Any, minimum: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(
            f"{name} must be a whole number of at least {minimum}, but got {value!r}."
        )
    return int(value)


def require_flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise ConfigError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)


def require_fits(name: str, value: object) -> None:
    """Refuses 64-bit integers that JAX would silently wrap to 32 bits."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "iu":
        return
    if value.dtype.itemsize < 8 or not value.size or jax.enable_x64.value:
        return
    narrow, low, high = (
        ("int32", -(2**31), 2**31) if value.dtype.kind == "i" else ("uint32", 0, 2**32)
    )
    for extreme in (int(value.max()), int(value.min())):
        if not low <= extreme < high:
            raise ShapeError(
                f"{name} holds the {value.dtype} value {extreme}, which does not fit {narrow}. "
                "Map the values to a smaller range, or turn on 64-bit types with "
                "jax.config.update('jax_enable_x64', True)."
            )
