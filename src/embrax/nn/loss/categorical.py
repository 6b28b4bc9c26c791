"""Losses over distributions of classes."""

import math
from collections.abc import Sequence
from typing import Literal, overload

from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement
from embrax.core.checks import (
    require_at_least,
    require_features,
    require_positive,
    require_probability,
)
from embrax.core.errors import ConfigError
from embrax.core.numerics.mean import Mean
from embrax.nn.functional import losses
from embrax.nn.functional.losses.ctc import Lengths
from embrax.nn.functional.losses.fused import LinearCrossEntropyOptions, as_options
from embrax.nn.functional.losses.likelihood import KL_REDUCTIONS
from embrax.nn.functional.losses.operands import require_index
from embrax.nn.functional.losses.reduction import Loss, choose_reduction
from embrax.nn.linear import Linear
from embrax.nn.loss.base import Criterion, WeightedCriterion, require_class_weights
from embrax.nn.results import Generic, Reduction, Unweighted, Weighted


class NLLLoss(WeightedCriterion, Generic[Reduction]):
    """Minus the log-probability of each label. Shapes: `(N, C, ...), (N, ...)` or `(C,), ()`."""

    ignore_index: int

    def __init__(
        self,
        weight: Array | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
        *,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction, device=device, dtype=dtype)
        require_class_weights(self.weight)
        self.ignore_index = require_index("ignore_index", ignore_index)

    @overload
    def __call__(self: "NLLLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "NLLLoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(WeightedCriterion, Generic[Reduction]):
    """The cross-entropy between the softmax of logits and labels or probabilities.

    Shapes: `input` is `(N, C, ...)` or `(C,)`. Labels lack the axis `C`; probabilities have it.

    >>> import numpy as np
    >>> round(float(CrossEntropyLoss()(np.zeros((2, 4)), np.array([0, 3]))), 4)  # log(4)
    1.3863
    """

    ignore_index: int
    label_smoothing: float

    def __init__(
        self,
        weight: Array | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
        label_smoothing: float = 0.0,
        *,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction, device=device, dtype=dtype)
        require_class_weights(self.weight)
        self.ignore_index = require_index("ignore_index", ignore_index)
        self.label_smoothing = require_probability("label_smoothing", label_smoothing)

    @overload
    def __call__(self: "CrossEntropyLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "CrossEntropyLoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class LinearCrossEntropyLoss(WeightedCriterion, Generic[Reduction]):
    """A `Linear` output layer and its cross-entropy, which never holds all the logits.

    Shapes: `input` is `(*batch, in_features)`. `target` holds labels `(*batch, *out_features)` or
    probabilities `(*batch, num_classes, *out_features)`.
    """

    linear: Linear
    num_classes: int
    out_features: tuple[int, ...]
    ignore_index: int | None
    label_smoothing: float
    options: LinearCrossEntropyOptions | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: Sequence[int] = (),
        bias: bool = False,
        device: Placement = None,
        dtype: DTypeLike | None = None,
        reduction: Unweighted | Reduction = "mean",
        weight: Array | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: LinearCrossEntropyOptions | None = None,
    ) -> None:
        super().__init__(weight, reduction=reduction, device=device, dtype=dtype)
        self.num_classes = require_positive("num_classes", num_classes)
        require_class_weights(self.weight, self.num_classes)
        if not isinstance(out_features, Sequence):
            raise ConfigError(f"out_features must be a tuple of sizes, but got {out_features!r}.")
        self.out_features = tuple(require_positive("out_features", size) for size in out_features)
        self.ignore_index = (
            None if ignore_index is None else require_index("ignore_index", ignore_index)
        )
        self.label_smoothing = require_probability("label_smoothing", label_smoothing)
        self.options = None if options is None else as_options(options)
        outputs = self.num_classes * math.prod(self.out_features)
        self.linear = Linear(in_features, outputs, bias, device, dtype)

    @overload
    def __call__(self: "LinearCrossEntropyLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "LinearCrossEntropyLoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        require_features(self, input, self.linear.in_features)
        outputs, bias = (self.num_classes, *self.out_features), self.linear.bias
        return losses.linear_cross_entropy(
            input,
            self.linear.weight.reshape(*outputs, self.linear.in_features),
            target,
            linear_bias=None if bias is None else bias.reshape(outputs),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
        )


class KLDivLoss(Criterion, Generic[Reduction]):
    """The terms of the KL divergence from log-probabilities `input` to `target`, of one shape.

    `reduction="batchmean"` gives the mean divergence of a sample; `"mean"` is over all elements.
    """

    log_target: bool

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Unweighted | Literal["batchmean"] | Reduction = "mean",
        log_target: bool = False,
    ) -> None:
        self.reduction = choose_reduction(reduction, size_average, reduce, KL_REDUCTIONS)
        self.log_target = bool(log_target)

    @overload
    def __call__(self: "KLDivLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "KLDivLoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class CTCLoss(Criterion, Generic[Reduction]):
    """Connectionist temporal classification: the loss of a transcript that is not aligned.

    Shapes: `(T, N, C), (N, S), (N,), (N,)`. See `functional.ctc_loss` for the other layouts.
    """

    blank: int
    zero_infinity: bool

    def __init__(
        self,
        blank: int = 0,
        reduction: Unweighted | Reduction = "mean",
        zero_infinity: bool = False,
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank = require_at_least("blank", blank, 0)
        self.zero_infinity = bool(zero_infinity)

    @overload
    def __call__(
        self: "CTCLoss[str]",
        log_probs: Array,
        targets: Array,
        input_lengths: Lengths,
        target_lengths: Lengths,
    ) -> Array: ...
    @overload
    def __call__(
        self: "CTCLoss[Weighted]",
        log_probs: Array,
        targets: Array,
        input_lengths: Lengths,
        target_lengths: Lengths,
    ) -> Mean: ...
    def __call__(
        self, log_probs: Array, targets: Array, input_lengths: Lengths, target_lengths: Lengths
    ) -> Loss:
        return losses.ctc_loss(
            log_probs,
            targets,
            input_lengths,
            target_lengths,
            self.blank,
            self.reduction,
            self.zero_infinity,
        )
