"""Activations. Half precision is computed in float32 and rounded once.

Each kink is written with `where`, whose condition puts the gradient at the kink, and at NaN, on
the side that PyTorch does.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import available_dtype, widen
from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError, ShapeError, warn
from embrax.core.forward.faults import require_valid
from embrax.core.numerics.precision import for_products, for_sums, stretched
from embrax.core.tracing import is_traced
from embrax.kernels.operators import as_operator
from embrax.nn.functional.operands import (
    as_floating,
    as_real,
    require_dim,
    require_key,
    require_number,
)

__all__ = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_softmax",
    "logsigmoid",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "rrelu",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
]


def _widely(fn: Callable[[Array], Array], input: Array) -> Array:
    input = as_floating(input)
    return fn(widen(input)).astype(input.dtype)


def require_nonzero(name: str, value: float) -> float:
    if require_number(name, value) == 0:
        raise ConfigError(f"{name} must not be 0, as the input is divided by it.")
    return float(value)


def require_bounds(min_val: float, max_val: float) -> None:
    if require_number("min_val", min_val) > require_number("max_val", max_val):
        raise ConfigError(f"min_val must not exceed max_val, but got {min_val} and {max_val}.")


def relu(input: Array, inplace: bool = False) -> Array:
    """`max(x, 0)`."""
    return as_operator("Relu", lambda x: threshold(x, 0, 0), input)


def threshold(input: Array, threshold: float, value: float, inplace: bool = False) -> Array:
    """`x` where it exceeds `threshold`, and else `value`."""
    x = as_real(input)
    return jnp.where(x <= threshold, value, x)


def hardtanh(
    input: Array, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Array:
    """`x` clipped to `[min_val, max_val]`."""
    require_bounds(min_val, max_val)
    x, low, high = as_real(input), float(min_val), float(max_val)
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def relu6(input: Array, inplace: bool = False) -> Array:
    """`x` clipped to `[0, 6]`."""
    return hardtanh(input, 0.0, 6.0)


def leaky_relu(input: Array, negative_slope: float = 0.01, inplace: bool = False) -> Array:
    """`x` where it is positive, and else `negative_slope * x`."""
    return _widely(lambda x: jnp.where(x > 0, x, x * negative_slope), input)


def require_slopes(lower: float, upper: float) -> tuple[float, float]:
    if not -math.inf < require_number("lower", lower) <= require_number("upper", upper) < math.inf:
        raise ConfigError(
            f"lower and upper must be finite, and in that order, but got {lower} and {upper}."
        )
    return float(lower), float(upper)


def rrelu(
    input: Array,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
    *,
    rng: Array | None = None,
) -> Array:
    """`leaky_relu` whose slopes are uniform in `[lower, upper]` in training, and else the mean."""
    lower, upper = require_slopes(lower, upper)
    if not training:
        return leaky_relu(input, (lower + upper) / 2)
    key = require_key(rng, "rrelu in training")

    def leak(x: Array) -> Array:
        shares = jax.random.uniform(key, x.shape, jnp.float32).astype(x.dtype)
        return jnp.where(x > 0, x, x * (lower + (upper - lower) * shares))

    return _widely(leak, input)


def prelu(input: Array, weight: Array, *, channels_last: bool = False) -> Array:
    """`leaky_relu` with one slope, or with one for each channel of `(N, C, ...)`."""
    x, weight = as_floating(input), as_floating(weight, "weight")
    axis = x.ndim - 1 if channels_last else 1
    channels = x.shape[axis] if 0 <= axis < x.ndim else 1
    if weight.ndim > 1 or weight.size not in (1, channels):
        raise ShapeError(
            f"weight must hold 1 slope, or one for each of the {channels} channels on axis {axis} "
            f"of shape {x.shape}, but has shape {weight.shape}."
        )
    slope = weight.reshape([weight.size if i == axis else 1 for i in range(x.ndim)])
    (x,) = for_products(x)
    return jnp.where(x > 0, x, x * stretched(slope, x))


def _exponential(x: Array, alpha: float, width: float = 1.0) -> Array:
    # The inner where keeps an overflow in the unused branch out of the gradient.
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / width))


def elu(input: Array, alpha: float = 1.0, inplace: bool = False) -> Array:
    """`x` where it is positive, and else `alpha * (exp(x) - 1)`."""
    return _widely(lambda x: _exponential(x, alpha), input)


def celu(input: Array, alpha: float = 1.0, inplace: bool = False) -> Array:
    """`x` where it is positive, and else `alpha * (exp(x / alpha) - 1)`."""
    alpha = require_nonzero("alpha", alpha)
    return _widely(lambda x: _exponential(x, alpha, alpha), input)


def selu(input: Array, inplace: bool = False) -> Array:
    """`elu`, scaled so that a standard normal input gives mean 0 and variance 1."""
    return _widely(lambda x: 1.0507009873554805 * _exponential(x, 1.6732632423543772), input)


def gelu(input: Array, approximate: str = "none") -> Array:
    """`x` times the normal distribution function at `x`, or its `"tanh"` approximation.

    >>> round(float(gelu(1.0)), 4)
    0.8413
    """
    is_tanh = require_choice("approximate", approximate, ("none", "tanh")) == "tanh"

    def plain(x: Array) -> Array:
        return jax.nn.gelu(x) if is_tanh else 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))

    return _widely(lambda x: as_operator("Gelu", plain, x, approximate=approximate), input)


def sigmoid(input: Array) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _widely(jax.nn.sigmoid, input)


def logsigmoid(input: Array) -> Array:
    """`log(sigmoid(x))`."""
    return _widely(jax.nn.log_sigmoid, input)


def hardsigmoid(input: Array, inplace: bool = False) -> Array:
    """`x / 6 + 1 / 2`, clipped to `[0, 1]`."""
    return _widely(lambda x: (hardtanh(x, -3.0, 3.0) + 3) / 6, input)


def silu(input: Array, inplace: bool = False) -> Array:
    """`x * sigmoid(x)`."""
    return _widely(jax.nn.silu, input)


def hardswish(input: Array, inplace: bool = False) -> Array:
    """`x * hardsigmoid(x)`."""
    return _widely(lambda x: x * hardsigmoid(x), input)


def mish(input: Array, inplace: bool = False) -> Array:
    """`x * tanh(log(1 + exp(x)))`."""
    return _widely(jax.nn.mish, input)


def tanh(input: Array) -> Array:
    """The hyperbolic tangent."""
    return _widely(jnp.tanh, input)


def tanhshrink(input: Array) -> Array:
    """`x - tanh(x)`."""
    return _widely(lambda x: x - jnp.tanh(x), input)


def softplus(input: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` exceeds `threshold`."""
    beta = require_nonzero("beta", beta)
    return _widely(
        lambda x: jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta),
        for_sums(as_floating(input)),
    )


def softsign(input: Array) -> Array:
    """`x / (1 + |x|)`."""
    return _widely(lambda x: x / (1 + x * jnp.sign(x)), input)


def hardshrink(input: Array, lambd: float = 0.5) -> Array:
    """0 within `lambd` of 0, and else `x`."""
    return _widely(lambda x: jnp.where(jnp.abs(x) <= lambd, 0, x), input)


def softshrink(input: Array, lambd: float = 0.5) -> Array:
    """`x` moved towards 0 by up to `lambd`."""
    lambd = require_number("lambd", lambd, 0)
    return _widely(lambda x: jnp.where(jnp.abs(x) <= lambd, 0, x - lambd * jnp.sign(x)), input)


def glu(input: Array, dim: int = -1) -> Array:
    """The first half of axis `dim`, times the sigmoid of the second."""
    input = as_floating(input)
    axis = require_dim(dim, input.shape)
    if not input.ndim or input.shape[axis] % 2:
        raise ShapeError(f"glu halves axis {dim}, which must be even, but got shape {input.shape}.")
    value, gate = jnp.split(widen(input), 2, axis)
    return (value * jax.nn.sigmoid(gate)).astype(input.dtype)


def _along(
    fn: Callable[[Array, int], Array], input: Array, dim: int | None, dtype: DTypeLike | None
) -> Array:
    input = for_sums(as_floating(input))
    if dtype is not None:
        if not jnp.issubdtype(available_dtype(dtype), jnp.floating):
            raise ConfigError(f"dtype must be a floating one, but got {dtype!r}.")
        input = input.astype(dtype)
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warn(
            f"Without dim, softmax follows PyTorch's old rule, and takes dim={dim} for shape "
            f"{input.shape}. Pass the dim that you mean."
        )
    axis = require_dim(dim, input.shape)
    return _widely(lambda x: fn(jnp.atleast_1d(x), axis).reshape(x.shape), input)


def softmax(
    input: Array, dim: int | None = None, _stacklevel: int = 3, dtype: DTypeLike | None = None
) -> Array:
    """`exp(x)` over its sum along `dim`. The input is first cast to `dtype`, if that is given."""
    return _along(jax.nn.softmax, input, dim, dtype)


def softmin(
    input: Array, dim: int | None = None, _stacklevel: int = 3, dtype: DTypeLike | None = None
) -> Array:
    """`softmax(-x)`."""
    return _along(lambda x, axis: jax.nn.softmax(-x, axis), input, dim, dtype)


def log_softmax(
    input: Array, dim: int | None = None, _stacklevel: int = 3, dtype: DTypeLike | None = None
) -> Array:
    """`log(softmax(x))`, without its underflow."""
    return _along(jax.nn.log_softmax, input, dim, dtype)


def gumbel_softmax(
    logits: Array,
    tau: float | Array = 1,
    hard: bool = False,
    eps: float = 1e-10,
    dim: int = -1,
    *,
    rng: Array | None = None,
) -> Array:
    """`softmax((logits + g) / tau)` for Gumbel noise `g`: a sample that has a gradient.

    With `hard` it is one-hot, and keeps the soft sample's gradient. `tau` may be an array, so that
    it can be annealed under `jit`. `eps` changes nothing, as in PyTorch.
    """
    logits = for_sums(as_floating(logits, "logits"))
    key, axis = require_key(rng, "gumbel_softmax"), require_dim(dim, logits.shape)
    message = "tau must be above 0, but got {}. For one-hot pass hard=True."
    require_valid((tau if is_traced(tau) else np.asarray(tau)) > 0, tau, message, ConfigError)
    x = widen(jnp.atleast_1d(logits))
    noisy = x + jax.random.gumbel(key, x.shape, jnp.float32)
    sample = jax.nn.softmax(noisy / jnp.where(tau > 0, tau, jnp.nan), axis)
    if hard:
        chosen = jax.nn.one_hot(noisy.argmax(axis), x.shape[axis], dtype=x.dtype, axis=axis)
        sample = chosen + (sample - jax.lax.stop_gradient(sample))
    return sample.astype(logits.dtype).reshape(logits.shape)
