"""A scan that costs little more than the same steps written out."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from embrax.core.tracing import ELEMENTWISE, primitives_in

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


def fast_scan(body: Callable[[Any, Any], Any], init: Any, xs: Any, *, lean: bool = False) -> Any:
    """`lax.scan`, unrolled on the CPU if the body holds a convolution. The body is traced once.

    A scan stores every value that its backward pass reads, even those that XLA would not store in
    straight code because it fuses them into their readers. With `lean`, those are computed again,
    unless the body itself says what to store.
    """
    step: Any = jax.jit(body, inline=True)
    jaxpr = step.trace(init, jax.tree.map(lambda x: x[0], xs)).jaxpr
    primitives = primitives_in(jaxpr)
    if lean and not primitives & _CHOOSING and not jaxpr.effects:  # Checkpoints refuse effects.
        step = jax.checkpoint(step, policy=_is_costly, prevent_cse=False)
    rolled = functools.partial(jax.lax.scan, step)
    if "conv_general_dilated" not in primitives:
        return rolled(init, xs)
    unrolled = functools.partial(rolled, unroll=True)
    return jax.lax.platform_dependent(init, xs, cpu=unrolled, default=rolled)
