"""Losses and metrics that can still be combined exactly with others."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.errors import ShapeError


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
        return self._finish(jnp.asarray(self.total))

    def merge(self, other: Mean) -> "Sum":
        return jax.tree.map(operator.add, self, other)  # type: ignore[no-any-return]

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self.total,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Sum":
        return cls(*children)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PerExample:
    """A metric that comes back with one row for each example, in order."""

    values: Any

    @property
    def value(self) -> Any:
        """What a step or an evaluation reports."""
        return self.values

    def _flattened(self) -> "PerExample":
        """A batch's rows, on the host, in the form in which batches are joined."""
        return self

    def __float__(self) -> float:
        return float(self.value)


def merged_on_host(parts: list[Any]) -> Any:
    """Batches' means, sums or rows that NumPy holds, as one."""
    if isinstance(parts[0], PerExample):
        return jax.tree.map(_joined, *(part._flattened() for part in parts))
    return functools.reduce(type(parts[0]).merge, parts)


def finished_on_host(parts: list[Any]) -> Any:
    """The value of what `merged_on_host` takes, in the parts' own precision."""
    whole = merged_on_host(parts)
    with np.errstate(all="ignore"):
        if isinstance(whole, PerExample):
            value = whole.value
        else:
            value = whole._finish(whole.total / (1 if isinstance(whole, Sum) else whole.count))
    return float(value) if np.isscalar(value) or getattr(value, "shape", None) == () else value


def _joined(*arrays: Any) -> Any:
    if len(shapes := dict.fromkeys(x.shape[1:] for x in arrays)) > 1:
        raise ShapeError(
            f"its rows have the shape {' in one batch and '.join(map(str, list(shapes)[:2]))} in "
            "another, so they make no one array. Reduce or pad them to one shape."
        )
    return np.concatenate(arrays)
