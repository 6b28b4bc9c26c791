"""Affine layers."""

import math

from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement
from embrax.core.checks import require_at_least, require_features
from embrax.core.fields import param
from embrax.core.lazy import lazy
from embrax.core.module import Module
from embrax.nn import init
from embrax.nn.functional.affine import linear

__all__ = ["Linear"]


class Linear(Module):
    """Computes `input @ weight.T + bias`.

    Shapes: `(..., in_features) -> (..., out_features)`.

    >>> import jax
    >>> Linear(3, 2).init(jax.random.key(0))(jax.numpy.ones((5, 3))).shape
    (5, 2)
    """

    weight: Array = param()
    bias: Array | None = param()
    in_features: int
    out_features: int

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features = require_at_least("in_features", in_features, 0)
        self.out_features = require_at_least("out_features", out_features, 0)
        bound = 1 / math.sqrt(in_features) if in_features else 0.0
        draw = init.uniform(-bound, bound)
        self.weight = lazy((out_features, in_features), draw, dtype, device=device)
        self.bias = lazy((out_features,), draw, dtype, device=device) if bias else None

    def __call__(self, input: Array) -> Array:
        require_features(self, input, self.in_features)
        return linear(input, self.weight, self.bias)
