"""Losses for real-valued targets and counts."""

from typing import overload

from jax import Array

from embrax.core.numerics.mean import Mean
from embrax.nn.functional import losses
from embrax.nn.functional.losses.operands import require_number
from embrax.nn.functional.losses.reduction import Loss
from embrax.nn.loss.base import Criterion
from embrax.nn.results import Generic, Reduction, Unweighted, Weighted


class L1Loss(Criterion[Reduction]):
    """The absolute error. `input` and `target` have one shape."""

    @overload
    def __call__(self: "L1Loss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "L1Loss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.l1_loss(input, target, reduction=self.reduction)


class MSELoss(Criterion[Reduction]):
    """The squared error. `input` and `target` have one shape.

    >>> import numpy as np
    >>> float(MSELoss(reduction="sum")(np.array([1.0, 3.0]), np.zeros(2)))
    10.0
    """

    @overload
    def __call__(self: "MSELoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "MSELoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.mse_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(Criterion, Generic[Reduction]):
    """The absolute error less `beta / 2`, a parabola within `beta` of zero. Equal shapes."""

    beta: float

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
        beta: float = 1.0,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.beta = require_number("beta", beta, 0)

    @overload
    def __call__(self: "SmoothL1Loss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "SmoothL1Loss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(Criterion, Generic[Reduction]):
    """Half the squared error up to `delta`, and a line of that slope beyond. Equal shapes."""

    delta: float

    def __init__(self, reduction: Unweighted | Reduction = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = require_number("delta", delta, 0, strict=True)

    @overload
    def __call__(self: "HuberLoss[str]", input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "HuberLoss[Weighted]", input: Array, target: Array) -> Mean: ...
    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.huber_loss(input, target, self.reduction, self.delta)


class PoissonNLLLoss(Criterion, Generic[Reduction]):
    """The negative log-likelihood of counts, given rates or log-rates of the same shape."""

    log_input: bool
    full: bool
    eps: float

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        size_average: bool | None = None,
        eps: float = 1e-8,
        reduce: bool | None = None,
        reduction: Unweighted | Reduction = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.log_input = bool(log_input)
        self.full = bool(full)
        self.eps = require_number("eps", eps, 0)

    @overload
    def __call__(self: "PoissonNLLLoss[str]", log_input: Array, target: Array) -> Array: ...
    @overload
    def __call__(self: "PoissonNLLLoss[Weighted]", log_input: Array, target: Array) -> Mean: ...
    def __call__(self, log_input: Array, target: Array) -> Loss:
        return losses.poisson_nll_loss(
            log_input, target, self.log_input, self.full, eps=self.eps, reduction=self.reduction
        )


class GaussianNLLLoss(Criterion, Generic[Reduction]):
    """The negative log-likelihood of `target` under normals with means `input`.

    `var` is a scalar, or has the shape of `input`, with sizes of 1 or without its last axis.
    """

    full: bool
    eps: float

    def __init__(
        self,
        *,
        full: bool = False,
        eps: float = 1e-6,
        reduction: Unweighted | Reduction = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.full = bool(full)
        self.eps = require_number("eps", eps, 0)

    @overload
    def __call__(
        self: "GaussianNLLLoss[str]", input: Array, target: Array, var: Array | float
    ) -> Array: ...
    @overload
    def __call__(
        self: "GaussianNLLLoss[Weighted]", input: Array, target: Array, var: Array | float
    ) -> Mean: ...
    def __call__(self, input: Array, target: Array, var: Array | float) -> Loss:
        return losses.gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)
