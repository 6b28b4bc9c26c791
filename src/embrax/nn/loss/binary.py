"""Losses over independent choices between two classes."""

from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement
from embrax.core.fields import buffer
from embrax.nn.functional import losses
from embrax.nn.functional.losses.reduction import Loss
from embrax.nn.loss.base import Criterion, WeightedCriterion, as_weight


class BCELoss(WeightedCriterion, init=False):
    """The binary cross-entropy between probabilities of one shape. `weight` broadcasts to it."""

    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(WeightedCriterion):
    """The binary cross-entropy between `sigmoid(input)` and a `target` of the same shape.

    `weight` scales each loss, and `pos_weight` its positive term. Both broadcast to that shape.
    """

    pos_weight: Array | None = buffer()

    def __init__(
        self,
        weight: Array | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Array | None = None,
        *,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction, device=device, dtype=dtype)
        self.pos_weight = as_weight("pos_weight", pos_weight, device, dtype)

    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class MultiLabelSoftMarginLoss(WeightedCriterion, init=False):
    """Each sample's mean binary cross-entropy over its logits. Shapes: `(..., C), (..., C)`."""

    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.multilabel_soft_margin_loss(
            input, target, self.weight, reduction=self.reduction
        )


class SoftMarginLoss(Criterion, init=False):
    """`log(1 + exp(-target * input))`, for a `target` of 1 or -1 in the shape of `input`."""

    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.soft_margin_loss(input, target, reduction=self.reduction)
