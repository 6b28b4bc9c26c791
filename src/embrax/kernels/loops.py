"""A scan that costs little more than the same steps written out."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from embrax.core.tracing import ELEMENTWISE, equations_in, primitives_in
from embrax.kernels.switch import by_platform

_FUSED = ELEMENTWISE | {
    *("iota", "broadcast_in_dim", "reshape", "squeeze", "split", "transpose"),
    *("bitcast_convert_type", "polynomial", "sharding_constraint"),
}
# The policy of a checkpoint around these would overrule their own choice of what to store.
_CHOOSING = frozenset({"remat2", "custom_vjp_call"})


def can_be_lean(jaxpr: Any) -> bool:
    """Whether a checkpoint with `is_costly` may surround it. Checkpoints refuse effects."""
    return not primitives_in(jaxpr) & _CHOOSING and not jaxpr.effects


def is_costly(primitive: Any, *operands: Any, **params: Any) -> bool:
    """What a loop should store for its backward pass.

    Left alone it stores every value that is read, even those that XLA would fuse into their readers
    in straight code.
    """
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


def fast_scan(
    body: Callable[[Any, Any], Any],
    init: Any,
    xs: Any,
    *,
    differentiated: bool = False,
    scope: str = "slices",
) -> Any:
    """`lax.scan`, unrolled on the CPU if the body holds a slow convolution. It is traced once."""
    step: Any = jax.jit(body, inline=True)
    jaxpr = step.trace(init, jax.tree.map(lambda x: x[0], xs)).jaxpr
    rolled = jax.named_scope(scope)(functools.partial(jax.lax.scan, step))
    if any(_is_slow_in_a_loop(eqn, differentiated) for eqn in equations_in(jaxpr)):
        return by_platform(rolled, init, xs, cpu=functools.partial(rolled, unroll=True))
    return rolled(init, xs)
