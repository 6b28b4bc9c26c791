"""Counting the floating-point operations of a traced program, by layer."""

import collections
import contextlib
import math
from typing import Any

import jax

from embrax.core.forward.naming import layer_of
from embrax.core.tracing import inner_programs

_counting: Any = jax.make_user_context(False)


def counting() -> contextlib.AbstractContextManager[None]:
    """Within the block layers use their plain forms, since a kernel's work cannot be seen."""
    return _counting(True)  # type: ignore[no-any-return]


def is_counting() -> bool:
    return bool(_counting.value)


def flops_by_layer(traced: Any, outer: str = "") -> collections.Counter[str]:
    """The FLOPs of each followed layer's own code, without those of the layers that it calls."""
    counts: collections.Counter[str] = collections.Counter()
    for eqn in getattr(traced, "jaxpr", traced).eqns:
        path = layer_of(eqn.source_info.name_stack, outer) or ""
        counts[path] += 2 * multiplications_in(eqn)
        inside = [flops_by_layer(program, path) for program in inner_programs(eqn)]
        if eqn.primitive.name == "cond":
            inside = [max(inside, key=collections.Counter.total)]
        for found in inside:
            counts.update({inner: count * _repeats(eqn) for inner, count in found.items()})
    return counts


def _repeats(eqn: Any) -> int:
    """How often the program inside an equation runs. Of a `while_loop` that is not known."""
    if eqn.primitive.name == "shard_map":
        return int(eqn.params["mesh"].size)
    return int(eqn.params["length"]) if eqn.primitive.name == "scan" else 1


def multiplications_in(eqn: Any) -> int:
    name = eqn.primitive.name
    if name not in ("dot_general", "ragged_dot_general", "conv_general_dilated"):
        return 0
    left, right, result = (x.aval.shape for x in (*eqn.invars[:2], eqn.outvars[0]))
    if name != "conv_general_dilated":
        numbers = eqn.params.get("dimension_numbers")
        (summed, _), _ = numbers or eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        return int(math.prod(result) * math.prod(left[axis] for axis in summed))
    input_axes, _, result_axes = eqn.params["dimension_numbers"]
    # A transposed convolution spreads its input out with zeros, which cost nothing.
    axes = zip(input_axes[2:], result_axes[2:], eqn.params["lhs_dilation"], strict=True)
    places = math.prod(left[i] if spacing > 1 else result[j] for i, j, spacing in axes)
    return int(result[result_axes[0]] * places * math.prod(right))
