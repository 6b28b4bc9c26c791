"""A scan that costs little more than the same steps written out."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from embrax.core.tracing import ELEMENTWISE, equations_in, primitives_in
from embrax.kernels.switch import by_platform, uses_reference

_FUSED = ELEMENTWISE | {
    *("iota", "broadcast_in_dim", "reshape", "squeeze", "split", "transpose"),
    *("bitcast_convert_type", "polynomial"),
}
# The policy of a checkpoint around these would overrule their own choice of what to store.
_CHOOSING = frozenset({"remat2", "custom_vjp_call"})


def _is_costly(primitive: Any, *operands: Any, **params: Any) -> bool:
    if primitive.name == "custom_jvp_call":
        return not primitives_in(params["call_jaxpr"]) <= _FUSED | {"jit", "custom_jvp_call"}
    return primitive.name not in _FUSED


def native_convolution(ndim: int) -> jax.lax.ConvDimensionNumbers:
    """The order of axes that XLA's CPU kernels take, such as NHWC images and an HWIO kernel."""
    image = (0, ndim - 1, *range(1, ndim - 1))
    return jax.lax.ConvDimensionNumbers(image, (ndim - 1, ndim - 2, *range(ndim - 2)), image)


def _is_slow_in_a_loop(eqn: Any, differentiated: bool) -> bool:
    """Only outside loops does XLA bring other convolutions into the form that its kernels take.

    The gradients of a convolution in that form are not in that form.
    """
    if eqn.primitive.name != "conv_general_dilated":
        return False
    groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
    return bool(
        differentiated
        or groups > 1
        or eqn.params["dimension_numbers"] != native_convolution(eqn.outvars[0].aval.ndim)
    )


def fast_scan(body: Callable[[Any, Any], Any], init: Any, xs: Any, *, lean: bool = False) -> Any:
    """`lax.scan`, unrolled on the CPU if the body holds a slow convolution. It is traced once.

    A scan stores every value that its backward pass reads, even those that XLA would not store in
    straight code because it fuses them into their readers. With `lean`, those are computed again,
    unless the body itself says what to store.
    """
    if uses_reference():
        return jax.lax.scan(body, init, xs)
    step: Any = jax.jit(body, inline=True)
    jaxpr = step.trace(init, jax.tree.map(lambda x: x[0], xs)).jaxpr
    # Checkpoints refuse effects.
    if lean and not primitives_in(jaxpr) & _CHOOSING and not jaxpr.effects:
        step = jax.checkpoint(step, policy=_is_costly, prevent_cse=False)
    rolled = functools.partial(jax.lax.scan, step)
    unrolled = functools.partial(rolled, unroll=True)
    forms = {}
    if any(_is_slow_in_a_loop(eqn, lean) for eqn in equations_in(jaxpr)):
        forms["cpu"] = unrolled
    import os

    if lean and os.environ.get("X_UNROLL"):
        forms["cuda"] = unrolled
    return by_platform(rolled, init, xs, **forms)
