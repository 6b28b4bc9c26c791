"""Functions of several numbers, applied to each element after broadcasting."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from embrax.core.numerics.precision import for_sums
from embrax.interop.rules.operands import (
    Operand,
    cast,
    elementwise,
    is_inexact,
    is_number,
    promoted,
    result_type,
)
from embrax.interop.rules.pointwise import magnitude
from embrax.interop.runtime.table import aten_rules, torch_rule


def scaled(x: Array, factor: Operand) -> Array:
    return x if is_number(factor) and factor == 1 else x * cast(factor, x.dtype)


@torch_rule("aten.add")
def _add(x: Operand, y: Operand, alpha: Operand = 1) -> Any:
    return elementwise(lambda x, y: x + scaled(y, alpha))(x, y)


@torch_rule("aten.sub", "aten.subtract")
def _subtract(x: Operand, y: Operand, alpha: Operand = 1) -> Any:
    return elementwise(lambda x, y: x - scaled(y, alpha))(x, y)


def _truncated_quotient(x: Array, y: Array) -> Array:
    return jnp.trunc(x / y) if is_inexact(x) else lax.div(*jnp.broadcast_arrays(x, y))


def _floored_quotient(x: Array, y: Array) -> Array:
    if not is_inexact(x):
        return x // y
    return lax.stop_gradient(jnp.where(y == 0, x / y, x // y))


@torch_rule("aten.div", "aten.divide", "aten.true_divide")
def _divide(x: Operand, y: Operand, rounding_mode: str | None = None) -> Any:
    quotient = {None: jnp.divide, "trunc": _truncated_quotient, "floor": _floored_quotient}
    return elementwise(quotient[rounding_mode], to_float=rounding_mode is None)(x, y)


def _any_power(x: Array, y: Array) -> Array:
    if is_inexact(x):
        return jnp.where((x == 0) & (y == 0), 1, x) ** y
    # JAX's integer power reads only the exponent's six lowest bits, and no sign.
    odd = y % 2
    inverse = jnp.where(jnp.abs(x) == 1, x**odd, 0)
    return jnp.where(y < 0, inverse, x ** jnp.where(y > 63, 62 + odd, y))


@torch_rule("aten.pow")
def _power(x: Operand, y: Operand) -> Any:
    x, y = (z if is_number(z) or not is_inexact(z) else for_sums(z) for z in (x, y))
    if isinstance(y, int | float) and abs(y) <= 64 and y == int(y):
        return elementwise(lambda x, _: x ** int(y) if y != 1 else x)(x, y)
    if isinstance(y, float) and abs(y) == 0.5:
        return elementwise(jnp.sqrt if y > 0 else lax.rsqrt, to_float=True)(x)
    return elementwise(_any_power)(x, y)


@torch_rule("aten.float_power")
def _float_power(x: Operand, y: Operand) -> Any:
    dtype = np.complex128 if result_type(x, y).kind == "c" else np.float64
    return _power(cast(x, dtype), y if is_number(y) else cast(y, dtype))


def _times_log(log: Any, x: Array, y: Array, pole: int) -> Array:
    return x * log(jnp.where((x == 0) & (y <= pole), pole + 1, y)).astype(x.dtype)  # type: ignore[no-any-return]


def _arctan2(y: Array, x: Array) -> Array:
    at_origin = (x == 0) & (y == 0)
    x = jnp.where(at_origin, jnp.copysign(1, lax.stop_gradient(x)), x)
    return jnp.arctan2(jnp.where(at_origin, lax.stop_gradient(y), y), x)


@jax.custom_jvp
def _next_after(x: Array, y: Array) -> Array:
    return jnp.nextafter(x, y)


_next_after.defjvps(lambda tangent, result, x, y: jnp.where(x == y, 0, tangent), None)


def _lerp(start: Array, end: Array, weight: Array) -> Array:
    gap = end - start
    return jnp.where(jnp.abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@torch_rule("aten.clamp", "aten.clip")
def clamp(x: Array, low: Operand = None, high: Operand = None) -> Array:
    """At a bound, all of the gradient goes to `x`."""
    x = cast(x, result_type(x, low, high))
    if low is not None:
        low = cast(low, x.dtype)
        x = jnp.where((x < low) | jnp.isnan(low), low, x)
    if high is not None:
        high = cast(high, x.dtype)
        x = jnp.where((x > high) | jnp.isnan(high), high, x)
    return x


aten_rules(
    {
        "addcmul": lambda x, y, z, value: x + scaled(y, value) * z,
        "floor_divide": _floored_quotient,
        "fmod": jnp.fmod,
        "gcd": jnp.gcd,
        "heaviside": lambda x, y: jnp.where(x == 0, y, x > 0),
        "lcm": jnp.lcm,
        "lerp": _lerp,
        "mul multiply": jnp.multiply,
        "remainder": jnp.remainder,
    },
    elementwise,
)
aten_rules(
    {
        "addcdiv": lambda x, y, z, value: x + scaled(y, value) / z,
        "atan2 arctan2": _arctan2,
        "copysign": lambda x, y: jnp.where(jnp.signbit(y), -magnitude(x), magnitude(x)),
        "hypot": jnp.hypot,
        "igamma special_gammainc": special.gammainc,
        "igammac special_gammaincc": special.gammaincc,
        "ldexp": lambda x, y: x * 2.0**y,
        "logaddexp": jnp.logaddexp,
        "logaddexp2": jnp.logaddexp2,
        "special_xlog1py": lambda x, y: _times_log(jnp.log1p, x, y, -1),
        "xlogy special_xlogy": lambda x, y: _times_log(jnp.log, x, y, 0),
    },
    functools.partial(elementwise, to_float=True),
)
aten_rules(
    {
        "clamp_max": lambda x, high: clamp(x, None, high),
        "clamp_min": clamp,
        "nextafter": lambda x, y: _next_after(*promoted(x, y)),
        "rsub": lambda x, y, alpha: _subtract(y, x, alpha),
    }
)
