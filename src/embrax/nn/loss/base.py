"""What the loss classes have in common."""

from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, as_array, as_placement, available_dtype, is_floating
from embrax.core.errors import ShapeError
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import buffer
from embrax.nn.functional.losses.reduction import choose_reduction
from embrax.nn.results import Generic, Reduction, Unweighted


class Criterion(Module, Generic[Reduction], metaclass=WritesInit):
    """A loss with a `reduction`: `"none"`, `"mean"`, `"sum"` or `"weighted"`.

    A subclass that writes an `__init__` derives from the bare class and from `Generic[Reduction]`,
    since a type checker cannot follow a constrained type variable through `super().__init__`.
    """

    reduction: str

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
    ) -> None:
        self.reduction = choose_reduction(reduction, size_average, reduce)


class WeightedCriterion(Criterion, Generic[Reduction]):
    """A loss with a `weight` that is saved but not trained."""

    weight: Array | None = buffer()

    def __init__(
        self,
        weight: Array | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
        *,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.weight = as_weight("weight", weight, device, dtype)


def as_weight(name: str, value: Any, device: Placement, dtype: DTypeLike | None) -> Array | None:
    """A floating buffer, since `jax.grad` refuses a model that holds an integer one."""
    placement = as_placement(device)
    wanted = None if dtype is None else available_dtype(dtype)
    if value is None:
        return None
    array = as_array(value, name)
    if wanted is not None or not is_floating(array):
        array = array.astype(available_dtype(wanted))
    return array if placement is None else jax.device_put(array, placement)


def require_class_weights(weight: Array | None, classes: int | None = None) -> None:
    if weight is not None and (weight.ndim != 1 or classes not in (None, weight.size)):
        raise ShapeError(
            f"weight must have one entry for each class, shape ({classes or 'C'},), "
            f"but got {weight.shape}."
        )
