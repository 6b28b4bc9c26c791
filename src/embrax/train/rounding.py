"""Noticing that `compute_dtype` has rounded the target of a built-in loss."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from embrax.core.arrays import is_floating
from embrax.core.errors import warn
from embrax.core.tracing import is_traced


class TargetWatch:
    """Tracing tells which of the batch's arrays are targets. Their values tell if they round."""

    def __init__(self, dtype: Any) -> None:
        self._dtype, self._has_warned = dtype, False
        self._paths: set[Any] = set()

    def note(self, batch: Any, targets: Sequence[Array]) -> None:
        """A target comes from the cast arrays of its size, or else from any of them."""
        leaves = jax.tree.leaves_with_path(batch)
        cast = {path: x.size for path, x in leaves if is_floating(x) and x.dtype != self._dtype}
        for target in targets:
            self._paths.update([path for path, n in cast.items() if n == target.size] or cast)

    def check(self, batch: Any) -> None:
        if self._has_warned or not self._paths:
            return
        for path, array in jax.tree.leaves_with_path(batch):
            if path in self._paths and (is_traced(array) or self._rounds(array)):
                self._has_warned = True
                warn(
                    f"compute_dtype={self._dtype} rounded batch{jax.tree_util.keystr(path)}, from "
                    "which the loss takes its target, so the model learns other values than you "
                    f"gave. Pass autocast=jnp.{self._dtype} instead, which leaves the batch alone."
                )
                return

    def _rounds(self, array: Any) -> bool:
        parts = [x.data for x in array.addressable_shards] if isinstance(array, Array) else [array]
        with np.errstate(over="ignore"):
            values = map(np.asarray, parts)
            return any(((x.astype(self._dtype) != x) & (x == x)).any() for x in values)
