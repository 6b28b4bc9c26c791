"""Linear and bilinear maps."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement
from embrax.core.checks import require_at_least, require_features, require_positive
from embrax.core.errors import ShapeError
from embrax.core.lazy import lazy
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import param
from embrax.core.module.infer import Unsized
from embrax.nn import init
from embrax.nn.functional.affine import bilinear, linear
from embrax.nn.functional.operands import require_number
from embrax.nn.functional.vectors import cosine_similarity, pairwise_distance

__all__ = ["Bilinear", "CosineSimilarity", "LazyLinear", "Linear", "PairwiseDistance"]


class Linear(Module, metaclass=WritesInit):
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


class LazyLinear(Unsized, Linear):
    """Becomes a `Linear` when `init` sees an example input, or a record is loaded.

    >>> import jax
    >>> LazyLinear(2).init(jax.random.key(0), jnp.ones((5, 3))).weight.shape
    (2, 3)
    """

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype)
        self.weight = lazy((out_features, None), init.zeros(), dtype, device=device)

    def _size_from_input(self, input: Array) -> int:
        if not jnp.ndim(input):
            raise ShapeError("The input must be (..., in_features), but got a scalar.")
        return jnp.shape(input)[-1]

    def _size_from_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
        shape = shapes.get("weight", ())
        return shape[1] if len(shape) == 2 else None

    def _sized(self, size: int) -> Linear:
        return Linear(size, self.out_features, self.bias is not None)


class Bilinear(Module, metaclass=WritesInit):
    """Computes `input1 @ weight[o] @ input2 + bias[o]` for each output `o`.

    Shapes: `(..., in1_features), (..., in2_features) -> (..., out_features)`.
    """

    weight: Array = param()
    bias: Array | None = param()
    in1_features: int
    in2_features: int
    out_features: int

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in1_features = require_positive("in1_features", in1_features)
        self.in2_features = require_at_least("in2_features", in2_features, 0)
        self.out_features = require_at_least("out_features", out_features, 0)
        bound = 1 / math.sqrt(in1_features)
        draw = init.uniform(-bound, bound)
        self.weight = lazy((out_features, in1_features, in2_features), draw, dtype, device=device)
        self.bias = lazy((out_features,), draw, dtype, device=device) if bias else None

    def __call__(self, input1: Array, input2: Array) -> Array:
        return bilinear(input1, input2, self.weight, self.bias)


class CosineSimilarity(Module):
    """The cosine between vectors along `dim`, after broadcasting. Lengths count as `eps` or more.

    Shapes: `(..., D, ...), (..., D, ...) -> (..., ...)`.
    """

    dim: int = 1
    eps: float = 1e-8

    def __post_init__(self) -> None:
        self.eps = require_number("eps", self.eps, 0)

    def __call__(self, x1: Array, x2: Array) -> Array:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module, metaclass=WritesInit):
    """The `p`-norm of `x1 - x2 + eps` along the last axis, after broadcasting.

    Shapes: `(..., D), (..., D) -> (...)`, or `(..., 1)` with `keepdim`.
    """

    norm: float
    eps: float
    keepdim: bool

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        self.norm, self.eps = require_number("p", p), require_number("eps", eps)
        self.keepdim = bool(keepdim)

    def __call__(self, x1: Array, x2: Array) -> Array:
        return pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
