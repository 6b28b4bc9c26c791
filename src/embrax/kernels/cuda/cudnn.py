"""cuDNN's fused attention, within the limits that JAX documents for it."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import is_half
from embrax.core.checks import require_choice
from embrax.kernels import residuals
from embrax.kernels.pattern import Attended, Operands, Pattern, padded_to

NAME = "cuDNN"
SWITCH = "EMBRAX_CUDNN_ATTENTION"
_LARGEST_MASK = 8192**2


def compute_capability() -> float:
    """The lowest compute capability of this process's devices, or 0 unless all are NVIDIA's."""
    try:
        return min(float(getattr(d, "compute_capability", 0)) for d in jax.local_devices())
    except ValueError:  # ROCm reports a name such as gfx90a.
        return 0.0


def _needs_mask(pattern: Pattern) -> bool:
    """Whether lengths and a window cannot say which keys are seen."""
    if pattern.mask is not None or pattern.query_segments is not None:
        return True
    # Moving the padding to the end would move keys past causal queries.
    is_padded = pattern.keys is not None and pattern.is_causal
    return is_padded and not (pattern.keys_lead and pattern.window is None)


def fits(operands: Operands, pattern: Pattern) -> bool:
    query, key, value, bias = operands
    (length, size), source = query.shape[2:], key.shape[2]
    if require_choice(SWITCH, os.environ.get(SWITCH, "1"), ("0", "1")) == "0":
        return False
    capability = compute_capability()
    # A mask that the user holds may have any size. One that is made for cuDNN must stay small.
    is_held = pattern.mask is not None and pattern.mask.shape[2] > 1
    takes_masks = is_held or not _needs_mask(pattern) or length * source <= _LARGEST_MASK
    return (
        capability >= 8
        and takes_masks
        and is_half(query)
        # Its dropout takes a constant seed. It adds a bias in half precision.
        and not pattern.dropout
        and bias is None
        and key.shape == value.shape
        and size % 8 == 0
        and size <= (256 if capability == 9 else 128)
        and (length == source or not pattern.is_causal)
    )


def _prepare(operands: Operands, pattern: Pattern) -> tuple[Callable[..., Array], Any, Any]:
    """The kernel, its operands `(N, L, H, E)`, and the order in which it is given the keys.

    A query that sees no key is shown some, since cuDNN leaves its result open.
    """
    query, key, value = (x.swapaxes(1, 2) for x in operands[:3])
    options: dict[str, Any] = {"is_causal": pattern.is_causal}
    order = None
    if _needs_mask(pattern):  # With a mask, both lengths must be even.
        shape = query.shape[1], key.shape[1]
        seen: Any = pattern.seen(None, *shape)
        seen = padded_to(2, padded_to(2, jnp.broadcast_to(seen, seen.shape[:2] + shape), 2), 3)
        query, key, value = (padded_to(2, x, 1) for x in (query, key, value))
        options = {"mask": seen | ~seen.any(3, keepdims=True)}
    elif pattern.keys is not None:
        real = pattern.keys[:, 0, 0]
        options["key_value_seq_lengths"] = jnp.maximum(real.sum(1, dtype=jnp.int32), 1)
        if not pattern.keys_lead:
            order = jnp.argsort(~real, stable=True)
            key, value = _in_order(key, order), _in_order(value, order)
    elif pattern.window is not None:
        options["local_window_size"] = pattern.window - 1, 0
    kernel = functools.partial(
        jax.nn.dot_product_attention, scale=pattern.scale, implementation="cudnn", **options
    )
    return kernel, (query, key, value), order


def _in_order(keys: Array, order: Array) -> Array:
    return jnp.take_along_axis(keys, order[..., None, None], 1, mode="promise_in_bounds")


def forward(operands: Operands, pattern: Pattern) -> Attended:
    kernel, arrays, _ = _prepare(operands, pattern)
    output, log_sums = residuals.forward(kernel, *arrays)
    output, log_sums = (
        x[:, :, : operands.query.shape[2]] for x in (output.swapaxes(1, 2), log_sums)
    )
    return Attended(output, log_sums, jnp.ones_like(log_sums))


def backward(operands: Operands, pattern: Pattern, result: Attended, cotangent: Array) -> Any:
    kernel, arrays, order = _prepare(operands, pattern)
    multiple = 2 if _needs_mask(pattern) else 1
    output, cotangent = (padded_to(multiple, x).swapaxes(1, 2) for x in (result.output, cotangent))
    log_sums = padded_to(multiple, result.peak + jnp.log(result.total))
    query, *others = residuals.backward(kernel, arrays, output, log_sums, cotangent)
    if order is not None:
        others = [_in_order(x, jnp.argsort(order)) for x in others]
    pairs = zip((query, *others), operands[:3], strict=True)
    return tuple(x.swapaxes(1, 2)[:, :, : like.shape[2]] for x, like in pairs)
