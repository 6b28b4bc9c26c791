"""Losses that ask for a margin between scores or distances."""

from collections.abc import Callable
from typing import overload

from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement
from embrax.core.checks import (
    require_choice,
)
from embrax.core.errors import ConfigError
from embrax.core.numerics.mean import Mean
from embrax.nn.functional import losses
from embrax.nn.functional.losses.operands import require_number
from embrax.nn.functional.losses.reduction import Loss
from embrax.nn.loss.base import Criterion, WeightedCriterion, require_class_weights
from embrax.nn.results import Generic, Reduction, Unweighted, Weighted


class MultiMarginLoss(WeightedCriterion, Generic[Reduction]):
    """The hinge loss of each label against the other classes. Shapes: `(N, C), (N,)`."""

    p: int
    margin: float

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: Array | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
        *,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction, device=device, dtype=dtype)
        require_class_weights(self.weight)
        self.p = int(require_choice("p", p, (1, 2)))
        self.margin = require_number("margin", margin)

    @overload
    def __call__(self: "MultiMarginLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "MultiMarginLoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.multi_margin_loss(
            input, target, self.p, self.margin, self.weight, reduction=self.reduction
        )


class MultiLabelMarginLoss(Criterion[Reduction]):
    """The hinge loss of several labels against the other classes.

    Shapes: `(N, C), (N, C)`. A row of `target` lists labels, up to its first -1.
    """

    @overload
    def __call__(self: "MultiLabelMarginLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "MultiLabelMarginLoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.multilabel_margin_loss(input, target, reduction=self.reduction)


class MarginRankingLoss(Criterion, Generic[Reduction]):
    """`max(0, margin - target * (input1 - input2))`. All have one rank, and broadcast."""

    margin: float

    def __init__(
        self,
        margin: float = 0.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = require_number("margin", margin)

    @overload
    def __call__(
        self: "MarginRankingLoss[str]", input1: Array, input2: Array, target: Array
    ) -> Array: ...
    @overload
    def __call__(
        self: "MarginRankingLoss[Weighted]", input1: Array, input2: Array, target: Array
    ) -> Mean: ...
    def __call__(self, input1: Array, input2: Array, target: Array) -> Loss:
        return losses.margin_ranking_loss(
            input1, input2, target, self.margin, reduction=self.reduction
        )


class HingeEmbeddingLoss(Criterion, Generic[Reduction]):
    """`input` where `target` is 1, and `max(0, margin - input)` where it is -1. Equal shapes."""

    margin: float

    def __init__(
        self,
        margin: float = 1.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = require_number("margin", margin)

    @overload
    def __call__(self: "HingeEmbeddingLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "HingeEmbeddingLoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.hinge_embedding_loss(input, target, self.margin, reduction=self.reduction)


class CosineEmbeddingLoss(Criterion, Generic[Reduction]):
    """`1 - cos` where `target` is 1, and `max(0, cos - margin)` where it is -1.

    Shapes: `(N, D), (N, D), (N,)`, or `(D,), (D,), ()`.
    """

    margin: float

    def __init__(
        self,
        margin: float = 0.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = require_number("margin", margin)

    @overload
    def __call__(
        self: "CosineEmbeddingLoss[str]", input1: Array, input2: Array, target: Array
    ) -> Array: ...
    @overload
    def __call__(
        self: "CosineEmbeddingLoss[Weighted]", input1: Array, input2: Array, target: Array
    ) -> Mean: ...
    def __call__(self, input1: Array, input2: Array, target: Array) -> Loss:
        return losses.cosine_embedding_loss(
            input1, input2, target, self.margin, reduction=self.reduction
        )


class TripletMarginLoss(Criterion, Generic[Reduction]):
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`, where `d` is the `p`-norm.

    Shapes: three of `(..., D)`.
    """

    margin: float
    p: float
    eps: float
    swap: bool

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = require_number("margin", margin, 0, strict=True)
        self.p = require_number("p", p, 0, strict=True)
        self.eps = require_number("eps", eps)
        self.swap = bool(swap)

    @overload
    def __call__(
        self: "TripletMarginLoss[str]", anchor: Array, positive: Array, negative: Array
    ) -> Array: ...
    @overload
    def __call__(
        self: "TripletMarginLoss[Weighted]", anchor: Array, positive: Array, negative: Array
    ) -> Mean: ...
    def __call__(self, anchor: Array, positive: Array, negative: Array) -> Loss:
        return losses.triplet_margin_loss(
            anchor,
            positive,
            negative,
            self.margin,
            self.p,
            self.eps,
            self.swap,
            reduction=self.reduction,
        )


class TripletMarginWithDistanceLoss(Criterion, Generic[Reduction]):
    """The triplet loss for any distance, a function or a module. The default is Euclidean."""

    distance_function: Callable[[Array, Array], Array] | None
    margin: float
    swap: bool

    def __init__(
        self,
        *,
        distance_function: Callable[[Array, Array], Array] | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: Unweighted | Reduction = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        if distance_function is not None and not callable(distance_function):
            raise ConfigError(f"distance_function must be callable, but got {distance_function!r}.")
        self.distance_function = distance_function
        self.margin = require_number("margin", margin, 0, strict=True)
        self.swap = bool(swap)

    @overload
    def __call__(
        self: "TripletMarginWithDistanceLoss[str]", anchor: Array, positive: Array, negative: Array
    ) -> Array: ...
    @overload
    def __call__(
        self: "TripletMarginWithDistanceLoss[Weighted]",
        anchor: Array,
        positive: Array,
        negative: Array,
    ) -> Mean: ...
    def __call__(self, anchor: Array, positive: Array, negative: Array) -> Loss:
        return losses.triplet_margin_with_distance_loss(
            anchor,
            positive,
            negative,
            distance_function=self.distance_function,
            margin=self.margin,
            swap=self.swap,
            reduction=self.reduction,
        )
