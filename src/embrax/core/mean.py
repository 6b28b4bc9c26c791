"""Losses and metrics that can still be combined exactly with others."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mean:
    """A loss or metric `total / count`, averaged exactly over devices, micro-batches and batches.

    Return one where examples weigh differently, as with token counts. No gradient flows through
    `count`.

    >>> float(Mean(4.0, 1).merge(Mean(0.0, 3)))
    1.0
    """

    total: Any
    count: Any

    @property
    def value(self) -> Array:
        """The mean itself. NaN where nothing was counted."""
        return self._finish(jnp.divide(self.total, jax.lax.stop_gradient(self.count)))

    def merge(self, other: "Mean") -> "Mean":
        """The mean over what both have counted."""
        return type(self)(self.total + other.total, self.count + other.count)

    def _finish(self, mean: Array) -> Array:
        """What a subclass reports in place of the mean, once all parts are merged."""
        return mean

    def __float__(self) -> float:
        return float(self.value)


@jax.tree_util.register_pytree_node_class
class Sum(Mean):
    """A loss or metric that is added over devices, slices and batches, and keeps its shape.

    >>> Sum(jnp.eye(2)).merge(Sum(jnp.ones((2, 2)))).value.tolist()
    [[2.0, 1.0], [1.0, 2.0]]
    """

    def __init__(self, values: Any) -> None:
        super().__init__(values, 0.0)

    @property
    def value(self) -> Array:
        return jnp.asarray(self.total)

    def merge(self, other: Mean) -> "Sum":
        return Sum(self.total + other.total)

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self.total,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Sum":
        return cls(*children)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PerExample:
    """A metric that `evaluate` gives back with one row for each example, in order."""

    values: Any


def finished_on_host(mean: Mean) -> Any:
    """The value of a mean or sum whose parts are NumPy's, in their own precision."""
    if isinstance(mean, Sum):
        return mean.total if np.ndim(mean.total) else float(mean.total)
    with np.errstate(all="ignore"):
        return float(mean._finish(mean.total / mean.count))
