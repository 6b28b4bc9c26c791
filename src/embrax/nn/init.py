"""Initialisers for `ex.lazy`. Each call gives a `(key, shape, dtype)` function.

Fans follow PyTorch's weight layout, `(out, in, *kernel)`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import available_dtype
from embrax.core.checks import require_choice, require_positive, require_probability
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.lazy import Initializer
from embrax.core.numerics import random

__all__ = [
    "calculate_gain",
    "constant",
    "dirac",
    "eye",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "sparse",
    "trunc_normal",
    "truncated_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]


def _draw(
    sample: Any, settings: Any, key: Array, shape: Sequence[int], dtype: DTypeLike | None = None
) -> Array:
    dtype = available_dtype(dtype)
    values = sample(random.as_key(key, "key"), tuple(shape), dtype, *settings)
    return jax.device_put(values.astype(dtype))  # type: ignore[no-any-return]


def _require_numbers(*settings: Any) -> None:
    if shapes := [x.shape for x in settings if getattr(x, "shape", ())]:
        raise ConfigError(
            f"An initialiser takes numbers, and changes no array in place, but got one of shape "
            f"{shapes[0]}. Give it to ex.lazy, as in ex.lazy(shape, nn.init.xavier_uniform())."
        )


def _initializer(sample: Any, *settings: Any) -> Initializer:
    if sample is not _filled:
        _require_numbers(*settings)
    return functools.partial(_draw, sample, settings)  # Unlike a closure, this can be pickled.


def _symmetric(key: Array, shape: tuple[int, ...], dtype: Any) -> Any:
    return random.symmetric(key, shape).astype(jnp.promote_types(dtype, jnp.float32))


def _uniform(key: Array, shape: tuple[int, ...], dtype: Any, a: float, b: float) -> Any:
    return random.affine(_symmetric(key, shape, dtype), (b - a) / 2, (a + b) / 2)


def _normal(key: Array, shape: tuple[int, ...], dtype: Any, mean: float, std: float) -> Any:
    return random.affine(random.erf_inv(_symmetric(key, shape, dtype)), std * math.sqrt(2), mean)


def _truncated(
    key: Array, shape: tuple[int, ...], dtype: Any, mean: float, std: float, a: float, b: float
) -> Any:
    low, high = (math.erf((end - mean) / (std * math.sqrt(2))) for end in (a, b))
    # XLA regroups products with a constant, which changes no bit only for a power of two.
    steps = 2**23
    whole = (
        _uniform(key, shape, dtype, low * steps, high * steps).round().clip(1 - steps, steps - 1)
    )
    standard = random.erf_inv(random.affine(whole, 1 / steps))
    return random.affine(standard, std * math.sqrt(2), mean).clip(a, b)


def _scaled(
    key: Array, shape: tuple[int, ...], dtype: Any, gain: float, mode: str, is_uniform: bool
) -> Any:
    _require_matrix(shape)
    fan_out, fan_in = (size * math.prod(shape[2:]) for size in shape[:2])
    fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode]
    std = gain / math.sqrt(fan or 1)
    if is_uniform:
        return _uniform(key, shape, dtype, -std * math.sqrt(3), std * math.sqrt(3))
    return _normal(key, shape, dtype, 0.0, std)


def _orthogonal(key: Array, shape: tuple[int, ...], dtype: Any, gain: float) -> Any:
    _require_matrix(shape)
    draw = jax.nn.initializers.orthogonal(gain, column_axis=0)
    return draw(key, shape, jnp.promote_types(dtype, jnp.float32))


def _eye(key: Array, shape: tuple[int, ...], dtype: Any) -> Any:
    _require_rank("eye", shape, (2,))
    return jnp.eye(shape[0], shape[1], dtype=dtype)


def _dirac(key: Array, shape: tuple[int, ...], dtype: Any, groups: int) -> Any:
    _require_rank("dirac", shape, (3, 4, 5))
    if shape[0] % groups:
        raise ShapeError(f"groups={groups} must divide the first size of the shape {shape}.")
    kernel = np.zeros(shape, dtype)
    centre: Any = (..., *(size // 2 for size in shape[2:]))
    kernel[centre] = np.tile(np.eye(shape[0] // groups, shape[1]), (groups, 1))
    return kernel


def _sparse(key: Array, shape: tuple[int, ...], dtype: Any, sparsity: float, std: float) -> Any:
    _require_rank("sparse", shape, (2,))
    ranks = random.symmetric(random.fold_in(key, 1), shape).argsort(0, stable=True)
    values = _normal(random.fold_in(key, 0), shape, dtype, 0.0, std)
    return jnp.where(ranks < math.ceil(sparsity * shape[0]), 0, values)


def _require_rank(name: str, shape: tuple[int, ...], ranks: tuple[int, ...]) -> None:
    if len(shape) not in ranks:
        listed = " or ".join(map(str, ranks))
        raise ShapeError(f"init.{name} needs {listed} dimensions, but got shape {shape}.")


def _require_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise ShapeError(f"This initialiser needs at least 2 dimensions, but got shape {shape}.")


def _require_order(a: float, b: float) -> None:
    _require_numbers(a, b)
    if not a <= b:
        raise ConfigError(f"The lower bound a must not exceed b, but got a={a} and b={b}.")


def constant(val: float) -> Initializer:
    """Every value is `val`."""
    return _initializer(_filled, val)


def _filled(key: Array, shape: tuple[int, ...], dtype: Any, val: float) -> Any:
    return random.filled(key, shape, val, dtype)


def zeros() -> Initializer:
    """Every value is 0."""
    return constant(0)


def ones() -> Initializer:
    """Every value is 1."""
    return constant(1)


def uniform(a: float = 0.0, b: float = 1.0) -> Initializer:
    """Uniform between `a` and `b`."""
    _require_order(a, b)
    return _initializer(_uniform, a, b)


def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    """Normal with the given mean and standard deviation."""
    if not std >= 0:
        raise ConfigError(f"std must be at least 0, but got {std}.")
    return _initializer(_normal, mean, std)


def trunc_normal(
    mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Initializer:
    """A normal cut off at the values `a` and `b`, which are not multiples of `std`."""
    _require_order(a, b)
    if not std > 0 or a > mean + 4 * std or b < mean - 4 * std:
        raise ConfigError(
            f"std must be above 0, and [a, b] must come within 4 std of the mean, but got "
            f"mean={mean}, std={std}, a={a} and b={b}."
        )
    return _initializer(_truncated, mean, std, a, b)


truncated_normal = trunc_normal


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through a nonlinearity. `param` is a negative slope."""
    convolutions = (f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))
    gains = dict.fromkeys(("linear", "sigmoid", *convolutions), 1.0)
    slope = 0.01 if param is None else param
    gains.update(tanh=5 / 3, relu=math.sqrt(2), selu=0.75, leaky_relu=math.sqrt(2 / (1 + slope**2)))
    return gains[require_choice("nonlinearity", nonlinearity, gains)]


def xavier_uniform(gain: float = 1.0) -> Initializer:
    """Uniform with variance `gain² · 2 / (fan_in + fan_out)`."""
    return _initializer(_scaled, gain, "fan_avg", True)


def xavier_normal(gain: float = 1.0) -> Initializer:
    """Normal with variance `gain² · 2 / (fan_in + fan_out)`."""
    return _initializer(_scaled, gain, "fan_avg", False)


def _kaiming(a: float, mode: str, nonlinearity: str, is_uniform: bool) -> Initializer:
    _require_numbers(a)
    require_choice("mode", mode, ("fan_in", "fan_out"))
    return _initializer(_scaled, calculate_gain(nonlinearity, a), mode, is_uniform)


def kaiming_uniform(
    a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Initializer:
    """Uniform with variance `gain² / fan`, where `a` is the nonlinearity's negative slope."""
    return _kaiming(a, mode, nonlinearity, True)


def kaiming_normal(
    a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Initializer:
    """Normal with variance `gain² / fan`, where `a` is the nonlinearity's negative slope."""
    return _kaiming(a, mode, nonlinearity, False)


def orthogonal(gain: float = 1.0) -> Initializer:
    """Orthonormal rows or columns, whichever are fewer, times `gain`. Later axes are flattened."""
    return _initializer(_orthogonal, gain)


def eye() -> Initializer:
    """The identity matrix, which need not be square."""
    return _initializer(_eye)


def dirac(groups: int = 1) -> Initializer:
    """The kernel with which a convolution passes on as many of each group's channels as it can."""
    _require_numbers(groups)
    return _initializer(_dirac, require_positive("groups", groups))


def sparse(sparsity: float, std: float = 0.01) -> Initializer:
    """A normal matrix in which a share `sparsity` of each column, rounded up, is zero."""
    _require_numbers(sparsity, std)
    if not std >= 0:
        raise ConfigError(f"std must be at least 0, but got {std}.")
    return _initializer(_sparse, require_probability("sparsity", sparsity), std)
