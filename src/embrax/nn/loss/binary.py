"""Losses over independent choices between two classes."""

from typing import overload

from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement
from embrax.core.module.fields import buffer
from embrax.core.numerics.mean import Mean
from embrax.nn.functional import losses
from embrax.nn.functional.losses.reduction import Loss
from embrax.nn.loss.base import Criterion, WeightedCriterion, as_weight
from embrax.nn.results import Generic, Reduction, Unweighted, Weighted


class BCELoss(WeightedCriterion[Reduction]):
    """The binary cross-entropy between probabilities of one shape. `weight` broadcasts to it."""

    @overload
    def __call__(self: "BCELoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "BCELoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(WeightedCriterion, Generic[Reduction]):
    """The binary cross-entropy between `sigmoid(input)` and a `target` of the same shape.

    `weight` scales each loss, and `pos_weight` its positive term. Both broadcast to that shape.
    """

    pos_weight: Array | None = buffer()

    def __init__(
        self,
        weight: Array | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
        pos_weight: Array | None = None,
        *,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction, device=device, dtype=dtype)
        self.pos_weight = as_weight("pos_weight", pos_weight, device, dtype)

    @overload
    def __call__(self: "BCEWithLogitsLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "BCEWithLogitsLoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class MultiLabelSoftMarginLoss(WeightedCriterion[Reduction]):
    """Each sample's mean binary cross-entropy over its logits. Shapes: `(..., C), (..., C)`."""

    @overload
    def __call__(self: "MultiLabelSoftMarginLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(
        self: "MultiLabelSoftMarginLoss[Weighted]", input: Array, target: Array
    ) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.multilabel_soft_margin_loss(
            input, target, self.weight, reduction=self.reduction
        )


class SoftMarginLoss(Criterion[Reduction]):
    """`log(1 + exp(-target * input))`, for a `target` of 1 or -1 in the shape of `input`."""

    @overload
    def __call__(self: "SoftMarginLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "SoftMarginLoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.soft_margin_loss(input, target, reduction=self.reduction)
