"""Changing a tensor's dtype without losing its values."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from embrax.core.errors import RecordError
from embrax.records.source import HostArray


def cast_checked(values: HostArray, dtype: np.dtype[Any], what: str, fix: str) -> HostArray:
    """`values` in `dtype`. Floats may round, but not overflow; integers must stay exact."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if np.can_cast(values.dtype, dtype) and dtype.itemsize > values.dtype.itemsize:
            return result
        lost, fault = np.isfinite(values) & ~np.isfinite(result), "overflows"
        is_whole = values.dtype.kind in "iu" or not jnp.issubdtype(dtype, jnp.inexact)
        if is_whole and not lost.any():
            lost, fault = result != values, "does not fit"
    if lost.any():
        raise RecordError(f"{what} holds the value {values[lost][0]}, which {fault} {dtype}. {fix}")
    return result
