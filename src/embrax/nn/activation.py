"""Activation layers. All but `GLU` keep their input's shape. `inplace` changes nothing."""

from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, as_array
from embrax.core.checks import require_choice, require_positive
from embrax.core.errors import ShapeError
from embrax.core.forward.blame import blame
from embrax.core.forward.scope import next_key
from embrax.core.lazy import lazy
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import param
from embrax.nn.functional import activations
from embrax.nn.functional.operands import require_number
from embrax.nn.init import constant

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "RReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softmax2d",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]


class ReLU(Module):
    """`max(x, 0)`.

    >>> float(ReLU()(-2.0))
    0.0
    """

    inplace: bool = False

    def __call__(self, input: Array) -> Array:
        return activations.relu(input)


class Threshold(Module):
    """`x` where it exceeds `threshold`, and else `value`."""

    threshold: float
    value: float
    inplace: bool = False

    def __post_init__(self) -> None:
        self.threshold = require_number("threshold", self.threshold)
        self.value = require_number("value", self.value)

    def __call__(self, input: Array) -> Array:
        return activations.threshold(input, self.threshold, self.value)


class Hardtanh(Module, metaclass=WritesInit):
    """`x` clipped to `[min_val, max_val]`. `min_value` and `max_value` are their old names."""

    min_val: float
    max_val: float
    inplace: bool

    def __init__(
        self,
        min_val: float = -1.0,
        max_val: float = 1.0,
        inplace: bool = False,
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        self.min_val = min_val if min_value is None else min_value
        self.max_val = max_val if max_value is None else max_value
        self.inplace = inplace
        activations.require_bounds(self.min_val, self.max_val)

    def __call__(self, input: Array) -> Array:
        return activations.hardtanh(input, self.min_val, self.max_val)


class ReLU6(Hardtanh):
    """`x` clipped to `[0, 6]`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0, inplace)


class LeakyReLU(Module):
    """`x` where it is positive, and else `negative_slope * x`."""

    negative_slope: float = 0.01
    inplace: bool = False

    def __post_init__(self) -> None:
        self.negative_slope = require_number("negative_slope", self.negative_slope)

    def __call__(self, input: Array) -> Array:
        return activations.leaky_relu(input, self.negative_slope)


class RReLU(Module):
    """`LeakyReLU` whose slopes are uniform in `[lower, upper]` in training, and else the mean."""

    lower: float = 1 / 8
    upper: float = 1 / 3
    inplace: bool = False

    def __post_init__(self) -> None:
        self.lower, self.upper = activations.require_slopes(self.lower, self.upper)

    def __call__(self, input: Array) -> Array:
        key = next_key(self) if self.training else None
        return activations.rrelu(input, self.lower, self.upper, self.training, rng=key)


class PReLU(Module, metaclass=WritesInit):
    """`LeakyReLU` with one learned slope, or with one for each channel of `(N, C, ...)`."""

    weight: Array = param()
    num_parameters: int
    channels_last: bool

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: Placement = None,
        dtype: DTypeLike | None = None,
        *,
        channels_last: bool = False,
    ) -> None:
        self.num_parameters = require_positive("num_parameters", num_parameters)
        self.channels_last = bool(channels_last)
        start = constant(require_number("init", init))
        self.weight = lazy(num_parameters, start, dtype, device=device)

    def __call__(self, input: Array) -> Array:
        return activations.prelu(input, self.weight, channels_last=self.channels_last)


class ELU(Module):
    """`x` where it is positive, and else `alpha * (exp(x) - 1)`."""

    alpha: float = 1.0
    inplace: bool = False

    def __post_init__(self) -> None:
        self.alpha = require_number("alpha", self.alpha)

    def __call__(self, input: Array) -> Array:
        return activations.elu(input, self.alpha)


class CELU(Module):
    """`x` where it is positive, and else `alpha * (exp(x / alpha) - 1)`."""

    alpha: float = 1.0
    inplace: bool = False

    def __post_init__(self) -> None:
        self.alpha = activations.require_nonzero("alpha", self.alpha)

    def __call__(self, input: Array) -> Array:
        return activations.celu(input, self.alpha)


class SELU(Module):
    """`ELU`, scaled so that a standard normal input gives mean 0 and variance 1."""

    inplace: bool = False

    def __call__(self, input: Array) -> Array:
        return activations.selu(input)


class GELU(Module):
    """`x` times the normal distribution function at `x`, or its `"tanh"` approximation."""

    approximate: str = "none"

    def __post_init__(self) -> None:
        require_choice("approximate", self.approximate, ("none", "tanh"))

    def __call__(self, input: Array) -> Array:
        return activations.gelu(input, self.approximate)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def __call__(self, input: Array) -> Array:
        return activations.sigmoid(input)


class LogSigmoid(Module):
    """`log(sigmoid(x))`."""

    def __call__(self, input: Array) -> Array:
        return activations.logsigmoid(input)


class Hardsigmoid(Module):
    """`x / 6 + 1 / 2`, clipped to `[0, 1]`."""

    inplace: bool = False

    def __call__(self, input: Array) -> Array:
        return activations.hardsigmoid(input)


class SiLU(Module):
    """`x * sigmoid(x)`."""

    inplace: bool = False

    def __call__(self, input: Array) -> Array:
        return activations.silu(input)


class Hardswish(Module):
    """`x * hardsigmoid(x)`."""

    inplace: bool = False

    def __call__(self, input: Array) -> Array:
        return activations.hardswish(input)


class Mish(Module):
    """`x * tanh(log(1 + exp(x)))`."""

    inplace: bool = False

    def __call__(self, input: Array) -> Array:
        return activations.mish(input)


class Tanh(Module):
    """The hyperbolic tangent."""

    def __call__(self, input: Array) -> Array:
        return activations.tanh(input)


class Tanhshrink(Module):
    """`x - tanh(x)`."""

    def __call__(self, input: Array) -> Array:
        return activations.tanhshrink(input)


class Softsign(Module):
    """`x / (1 + |x|)`."""

    def __call__(self, input: Array) -> Array:
        return activations.softsign(input)


class Hardshrink(Module):
    """0 within `lambd` of 0, and else `x`."""

    lambd: float = 0.5

    def __post_init__(self) -> None:
        self.lambd = require_number("lambd", self.lambd)

    def __call__(self, input: Array) -> Array:
        return activations.hardshrink(input, self.lambd)


class Softshrink(Module):
    """`x` moved towards 0 by up to `lambd`."""

    lambd: float = 0.5

    def __post_init__(self) -> None:
        self.lambd = require_number("lambd", self.lambd, 0)

    def __call__(self, input: Array) -> Array:
        return activations.softshrink(input, self.lambd)


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` exceeds `threshold`."""

    beta: float = 1.0
    threshold: float = 20.0

    def __post_init__(self) -> None:
        self.beta = activations.require_nonzero("beta", self.beta)
        self.threshold = require_number("threshold", self.threshold)

    def __call__(self, input: Array) -> Array:
        return activations.softplus(input, self.beta, self.threshold)


class GLU(Module):
    """The first half of axis `dim`, times the sigmoid of the second."""

    dim: int = -1

    def __call__(self, input: Array) -> Array:
        return activations.glu(input, self.dim)


class Softmax(Module):
    """`exp(x)` over its sum along `dim`."""

    dim: int | None = None

    def __call__(self, input: Array) -> Array:
        return activations.softmax(input, self.dim)


class Softmin(Module):
    """`softmax(-x)` along `dim`."""

    dim: int | None = None

    def __call__(self, input: Array) -> Array:
        return activations.softmin(input, self.dim)


class LogSoftmax(Module):
    """`log(softmax(x))` along `dim`."""

    dim: int | None = None

    def __call__(self, input: Array) -> Array:
        return activations.log_softmax(input, self.dim)


class Softmax2d(Module):
    """`Softmax` over the channels of `(N, C, H, W)` or `(C, H, W)`."""

    def __call__(self, input: Array) -> Array:
        input = as_array(input)
        if input.ndim not in (3, 4):
            raise blame(
                self, ShapeError, f"takes an input with 3 or 4 axes, but got shape {input.shape}."
            )
        return activations.softmax(input, -3)
