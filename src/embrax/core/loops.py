"""A scan that avoids XLA's slow convolutions in CPU loops."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from embrax.core.tracing import uses_primitive


def fast_scan(body: Callable[[Any, Any], Any], init: Any, xs: Any) -> Any:
    """`lax.scan`, unrolled on the CPU if the body holds a convolution. The body is traced once."""
    step = jax.jit(body, inline=True)
    first = jax.tree.map(lambda x: x[0], xs)
    rolled = functools.partial(jax.lax.scan, step)
    if not uses_primitive(step.trace(init, first).jaxpr, "conv_general_dilated"):
        return rolled(init, xs)
    unrolled = functools.partial(rolled, unroll=True)
    return jax.lax.platform_dependent(init, xs, cpu=unrolled, default=rolled)
