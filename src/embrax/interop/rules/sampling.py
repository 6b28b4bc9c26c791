"""Dropout and random draws. They have PyTorch's distributions, but not its numbers."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from embrax.interop.rules.operands import (
    DType,
    Function,
    Ints,
    Operand,
    as_long,
    cast,
    float_limits,
    held,
    invalid,
    is_inexact,
    require_exact,
    result_type,
)
from embrax.interop.runtime.table import aten_rules, torch_rule
from embrax.nn import functional as F

Keys: TypeAlias = Callable[[], Array]

_SELU_FLOOR = -1.7580993408473766


def _channels(x: Array) -> Ints:
    return x.shape[:2] + (1,) * (x.ndim - 2)


def _dropout(x: Array, p: float, train: bool, *, rng: Keys) -> Array:
    return F.dropout(x, p, rng=rng()) if train and p else x


def _drop_channels(x: Array, p: float, train: bool, *, rng: Keys) -> Array:
    if not train or not p:
        return x
    return (x * F.dropout(jnp.ones(_channels(x)), p, rng=rng())).astype(x.dtype)


def _alpha_dropout(by_channel: bool, x: Array, p: float, train: bool, *, rng: Keys) -> Array:
    """Drops to SELU's lowest value, and restores a mean of 0 and a variance of 1."""
    if not train or p in (0, 1):
        return x * 0 if train and p else x
    is_kept = random.bernoulli(rng(), 1 - p, _channels(x) if by_channel else x.shape)
    scale: float = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
    return (jnp.where(is_kept, x, _SELU_FLOOR) - p * _SELU_FLOOR) * scale


def _wide(dtype: DType) -> DType:
    return held(jnp.promote_types(dtype, np.float32))


def _uniform(key: Array, shape: Ints, dtype: DType, low: float = 0, high: float = 1) -> Array:
    values = random.uniform(key, shape, _wide(dtype), low, high).astype(dtype)
    # Rounding must not reach the open end. It wraps, which keeps both ends equally likely.
    return jnp.where(values == cast(high, dtype), cast(low, dtype), values)


def _normal(key: Array, shape: Ints, dtype: DType, mean: Operand = 0, std: Operand = 1) -> Any:
    return mean + std * random.normal(key, shape, _wide(dtype))


def _largest_whole(dtype: DType) -> int:
    if is_inexact(dtype):
        return 1 << (int(float_limits(dtype).nmant) + 1)
    return 1 if dtype.kind == "b" else np.iinfo(dtype).max


def _integers(key: Array, shape: Ints, dtype: DType, *limits: Operand) -> Array:
    low, high = (0, *limits, None)[:2] if len(limits) < 2 else limits
    whole = held(np.int64)
    if high is None:
        high = min(_largest_whole(dtype) + 1, np.iinfo(whole).max)
    require_exact(whole, low, high)
    return random.randint(key, shape, cast(low, whole), cast(high, whole), whole)


def _in_shape(draw: Function) -> Function:
    def rule(*args: Any, dtype: DType | None, rng: Keys) -> Array:
        *settings, shape = args
        return cast(draw(rng(), shape, held(dtype), *settings), dtype)

    return rule


def _like(draw: Function) -> Function:
    def rule(x: Array, *settings: Any, dtype: DType | None = None, rng: Keys) -> Array:
        dtype = held(dtype, x.dtype)
        return lax.stop_gradient(cast(draw(rng(), x.shape, dtype, *settings), dtype))

    return rule


def _geometric(key: Array, shape: Ints, dtype: DType, p: float) -> Array:
    return random.geometric(key, p, shape)


aten_rules(
    {"normal.float_float randn": _normal, "rand": _uniform, "randint": _integers},
    _in_shape,
    random=True,
)
aten_rules(
    {
        "cauchy": lambda key, shape, _, median, width: median + width * random.cauchy(key, shape),
        "exponential": lambda key, shape, _, rate: random.exponential(key, shape) / rate,
        "geometric": _geometric,
        "log_normal": lambda *args: jnp.exp(_normal(*args)),
        "rand_like uniform": _uniform,
        "randint_like random": _integers,
        "randn_like normal_ normal_functional": _normal,
    },
    _like,
    random=True,
)


@torch_rule("aten.normal", random=True)
def _normal_around(mean: Operand, std: Operand, *, rng: Keys) -> Array:
    shape, dtype = jnp.broadcast_shapes(np.shape(mean), np.shape(std)), result_type(mean, std)
    return lax.stop_gradient(cast(_normal(rng(), shape, dtype, mean, std), dtype))


@torch_rule("aten.bernoulli", random=True)
def _bernoulli(x: Array, p: Operand = None, *, rng: Keys) -> Array:
    return (random.uniform(rng(), x.shape) < (x if p is None else p)).astype(x.dtype)


@torch_rule("aten.multinomial", random=True)
def _multinomial(weights: Array, count: int, replacement: bool, *, rng: Keys) -> Array:
    logits = jnp.log(lax.stop_gradient(weights).astype(_wide(weights.dtype)))
    if replacement:
        draws = random.categorical(rng(), logits[..., None, :], shape=(*logits.shape[:-1], count))
    else:
        draws = lax.top_k(logits + random.gumbel(rng(), logits.shape, logits.dtype), count)[1]
    is_valid = jnp.isfinite(jax.nn.logsumexp(logits, -1, keepdims=True))
    return jnp.where(is_valid, as_long(draws), invalid(held(np.int64)))


@torch_rule("aten.binomial", random=True)
def _binomial(count: Array, p: Array, *, rng: Keys) -> Array:
    return cast(random.binomial(rng(), *lax.stop_gradient((count, p))), count.dtype)


aten_rules(
    {
        "_sample_dirichlet": lambda x, rng: cast(random.dirichlet(rng(), x), x.dtype),
        "_standard_gamma": lambda x, rng: cast(
            random.gamma(rng(), cast(x, _wide(x.dtype))), x.dtype
        ),
        "alpha_dropout": functools.partial(_alpha_dropout, False),
        "dropout": _dropout,
        "feature_alpha_dropout": functools.partial(_alpha_dropout, True),
        "feature_dropout": _drop_channels,
        "poisson": lambda x, rng: cast(random.poisson(rng(), lax.stop_gradient(x)), x.dtype),
        "rrelu": lambda x, low, high, train, rng: F.rrelu(
            x, low, high, train, rng=rng() if train else None
        ),
        "randperm": lambda n, dtype, rng: cast(random.permutation(rng(), n), dtype),
    },
    random=True,
)
