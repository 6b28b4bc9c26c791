"""Functions of one number, applied to each element."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from embrax.core.numerics.precision import for_sums
from embrax.interop.rules.operands import (
    Function,
    cast,
    elementwise,
    float_limits,
    floating,
    is_inexact,
)
from embrax.interop.runtime.table import aten_rules, torch_rule


@jax.custom_jvp
def magnitude(x: Array) -> Array:
    """`abs`, whose gradient at zero is zero."""
    return jnp.abs(x)


@magnitude.defjvp
def _magnitude_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    return magnitude(x), (tangent * jnp.sign(x).conj()).real


def _whole(function: Function) -> Function:
    return lambda x: function(x) if is_inexact(x) else x


def _sign(x: Array) -> Array:
    return x if x.dtype == bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _unit(x: Array) -> Array:
    return x / jnp.where(x == 0, 1, magnitude(x)) * (x != 0) if jnp.iscomplexobj(x) else _sign(x)


def _angle(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jnp.angle(jnp.where(x == 0, lax.stop_gradient(x) + (x.real == 0), x))
    return lax.stop_gradient(jnp.where(jnp.isnan(x), x, (x < 0) * math.pi))


def _logit(x: Array, eps: float | None) -> Array:
    if eps is not None:
        x = jnp.where(x < eps, eps, jnp.where(x > 1 - eps, 1 - eps, x))
    return jnp.log(x / (1 - x))


def _round(x: Array, decimals: int = 0) -> Array:
    return jnp.round(x, decimals) if is_inexact(x) else x


def _polygamma(x: Array, n: int) -> Array:
    """XLA's is wrong below zero, so that side is reflected."""
    if not n:
        return _digamma(x)
    pole: Function = lambda x: math.pi * jnp.cos(math.pi * x) / jnp.sin(math.pi * x)  # noqa: E731
    for _ in range(n):
        pole = jax.grad(lambda x, inner=pole: inner(x).sum())
    value = lax.polygamma(jnp.full_like(x, n), jnp.where(x < 0, 1 - x, x))
    reflected = (-1) ** n * value - pole(jnp.where(x < 0, x - jnp.round(x), 0.5))
    is_pole = (x <= 0) & (x == jnp.round(x))
    return jnp.where(is_pole, (-1) ** (n + 1) * math.inf, jnp.where(x < 0, reflected, value))


@jax.custom_jvp
def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(math.inf, -x), lax.digamma(x))


_digamma.defjvps(lambda tangent, _, x: tangent * _polygamma(x, 1))


def _log_multivariate_gamma(x: Array, p: int) -> Array:
    return sum((lax.lgamma(x - i / 2) for i in range(1, p)), lax.lgamma(x)) + (
        p * (p - 1) / 4 * math.log(math.pi)
    )


def _scaled_erfc(x: Array) -> Array:
    """Beyond 6 the two factors leave the dtype's range, and a continued fraction takes over."""
    near, far = jnp.where(x > 6, 0, x), jnp.where(x > 6, x, 6)
    fraction = far
    for depth in range(16, 0, -1):
        fraction = far + depth / 2 / fraction
    return jnp.where(x > 6, math.pi**-0.5 / fraction, jnp.exp(near**2) * lax.erfc(near))


_real_valued = functools.partial(elementwise, to_float=True)


def _in_float32_under_autocast(function: Function) -> Function:
    return lambda x: _real_valued(function)(for_sums(floating(x)))


aten_rules(
    {
        "acos arccos": jnp.arccos,
        "asin arcsin": jnp.arcsin,
        "cosh": jnp.cosh,
        "erfinv special_erfinv": lax.erf_inv,
        "exp": jnp.exp,
        "expm1 special_expm1": jnp.expm1,
        "log": jnp.log,
        "log10": jnp.log10,
        "log1p special_log1p": jnp.log1p,
        "log2": jnp.log2,
        "reciprocal": jnp.reciprocal,
        "rsqrt": lax.rsqrt,
        "sinh": jnp.sinh,
        "tan": jnp.tan,
    },
    _in_float32_under_autocast,
)
aten_rules(
    {
        "acosh arccosh": jnp.arccosh,
        "angle": _angle,
        "asinh arcsinh": jnp.arcsinh,
        "atan arctan": jnp.arctan,
        "atanh arctanh": jnp.arctanh,
        "cos": jnp.cos,
        "deg2rad": jnp.deg2rad,
        "digamma special_digamma special_psi": _digamma,
        "erf special_erf": lax.erf,
        "erfc special_erfc": lax.erfc,
        "exp2 special_exp2": lambda x: jnp.power(2.0, x),
        "i0 special_i0": special.i0,
        "lgamma special_gammaln": lax.lgamma,
        "rad2deg": jnp.rad2deg,
        "sigmoid special_expit": lax.logistic,
        "sin": jnp.sin,
        "sinc special_sinc": jnp.sinc,
        "special_entr": special.entr,
        "special_erfcx": _scaled_erfc,
        "special_i0e": special.i0e,
        "special_i1": special.i1,
        "special_i1e": special.i1e,
        "special_log_ndtr": special.log_ndtr,
        "special_ndtr": special.ndtr,
        "special_ndtri": special.ndtri,
        "sqrt": jnp.sqrt,
        "tanh": jnp.tanh,
    },
    _real_valued,
)
aten_rules(
    {
        "abs absolute": lambda x: magnitude(x) if is_inexact(x) else jnp.abs(x),
        "ceil": _whole(jnp.ceil),
        "floor": _whole(jnp.floor),
        "frac": lambda x: x - jnp.trunc(x),
        "frexp": jnp.frexp,
        "isfinite": jnp.isfinite,
        "isinf": jnp.isinf,
        "isnan": jnp.isnan,
        "isneginf": jnp.isneginf,
        "isposinf": jnp.isposinf,
        "isreal": jnp.isreal,
        "logit special_logit": lambda x, eps: _real_valued(_logit)(x, eps=eps),
        "mvlgamma special_multigammaln": lambda x, p: _real_valued(_log_multivariate_gamma)(x, p=p),
        "neg negative": jnp.negative,
        "polygamma special_polygamma": lambda n, x: _real_valued(_polygamma)(x, n=n),
        "round special_round": elementwise(_round),
        "sgn": _unit,
        "sign": _sign,
        "signbit": jnp.signbit,
        "square": lambda x: jnp.square(for_sums(x) if is_inexact(x) else x),
        "trunc fix": _whole(jnp.trunc),
    }
)


@torch_rule("aten.nan_to_num")
def _nan_to_num(x: Array, nan: Any, posinf: Any, neginf: Any) -> Array:
    if not is_inexact(x):
        return x
    limits = float_limits(x.dtype)
    defaults = 0.0, float(limits.max), float(limits.min)
    tests = jnp.isnan(x), jnp.isposinf(x), jnp.isneginf(x)
    for test, value, default in zip(tests, (nan, posinf, neginf), defaults, strict=True):
        x = jnp.where(test, cast(default if value is None else value, x.dtype), x)
    return x
