"""Losses for real-valued targets and counts."""

from jax import Array

from embrax.nn.functional import losses
from embrax.nn.functional.losses.operands import require_number
from embrax.nn.functional.losses.reduction import Loss
from embrax.nn.loss.base import Criterion


class L1Loss(Criterion, init=False):
    """The absolute error. `input` and `target` have one shape."""

    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.l1_loss(input, target, reduction=self.reduction)


class MSELoss(Criterion, init=False):
    """The squared error. `input` and `target` have one shape.

    >>> import numpy as np
    >>> float(MSELoss(reduction="sum")(np.array([1.0, 3.0]), np.zeros(2)))
    10.0
    """

    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.mse_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(Criterion):
    """The absolute error less `beta / 2`, a parabola within `beta` of zero. Equal shapes."""

    beta: float

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        beta: float = 1.0,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.beta = require_number("beta", beta, 0)

    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(Criterion):
    """Half the squared error up to `delta`, and a line of that slope beyond. Equal shapes."""

    delta: float

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = require_number("delta", delta, 0, strict=True)

    def __call__(self, input: Array, target: Array) -> Loss:
        return losses.huber_loss(input, target, self.reduction, self.delta)


class PoissonNLLLoss(Criterion):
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
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.log_input = bool(log_input)
        self.full = bool(full)
        self.eps = require_number("eps", eps, 0)

    def __call__(self, log_input: Array, target: Array) -> Loss:
        return losses.poisson_nll_loss(
            log_input, target, self.log_input, self.full, eps=self.eps, reduction=self.reduction
        )


class GaussianNLLLoss(Criterion):
    """The negative log-likelihood of `target` under normals with means `input`.

    `var` is a scalar, or has the shape of `input`, with sizes of 1 or without its last axis.
    """

    full: bool
    eps: float

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full = bool(full)
        self.eps = require_number("eps", eps, 0)

    def __call__(self, input: Array, target: Array, var: Array | float) -> Loss:
        return losses.gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)
