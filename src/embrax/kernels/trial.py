"""Tries an accelerator's attention kernel on a small problem, before its first use.

Cards, drivers and releases of JAX differ. A kernel that fails on this machine, or disagrees with
the plain form, is passed over with a warning.
"""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.errors import warn
from embrax.core.opaque import Target
from embrax.kernels.pattern import Operands, Pattern, Plain, in_use

_LENGTH, _TOLERANCE = 256, 0.05


def passes(kernel: Any, plain: Plain, target: Target, operands: Operands, pattern: Pattern) -> bool:
    """Whether the kernel works for problems with these masks, dtypes and sizes of a head."""
    query, key, value, bias = operands
    batch, heads = (min(size, 2) for size in query.shape[:2])
    groups = heads if key.shape[1] == query.shape[1] else 1

    def vectors(x: Any, heads: int) -> Any:
        return jax.ShapeDtypeStruct((batch, heads, _LENGTH, x.shape[3]), x.dtype)

    def scores(x: Any) -> Any:
        sizes = zip(x.shape, (batch, heads, _LENGTH, _LENGTH), strict=True)
        return jax.ShapeDtypeStruct([1 if old == 1 else new for old, new in sizes], x.dtype)

    window = pattern.window and _LENGTH // 3
    pattern = dataclasses.replace(pattern, window=window, scale=query.shape[3] ** -0.5)
    bias, pattern = jax.tree.map(scores, (bias, pattern))
    small = Operands(vectors(query, heads), vectors(key, groups), vectors(value, groups), bias)
    return _passes(kernel, plain, target.platform, small, pattern)


@functools.cache
def _passes(kernel: Any, plain: Plain, platform: str, operands: Operands, pattern: Pattern) -> bool:
    try:
        device = jax.local_devices(backend=platform)[0]
    except RuntimeError:  # The program is for a virtual device, so all there is to try is lowering.
        device = None
    # JAX keeps its tracing state for each thread, and this one is in the middle of a program.
    with ThreadPoolExecutor(1) as thread:
        trial = thread.submit(_try, kernel, plain, platform, device, operands, pattern)
    if (error := trial.exception()) is not None and device is not None:
        warn(
            f"The {kernel.NAME} attention kernel failed its check on {device.device_kind}, so "
            f"attention takes a slower form. Another release of JAX may mend it. The cause: {error}"
        )
    return error is None


def _sample(operands: Operands, pattern: Pattern) -> tuple[Operands, Pattern]:
    rng = np.random.default_rng(0)

    def draw(path: Any, x: Any) -> Any:
        name = path[-1].name
        if name.endswith("words"):
            return rng.integers(-(2**31), 2**31, x.shape, np.int32) | 1
        if name.endswith("segments"):
            return (
                np.broadcast_to(
                    np.arange(_LENGTH, dtype=np.int32).reshape(1, 1, *x.shape[2:]), x.shape
                )
                // 100
            )
        if x.dtype != bool:
            return rng.normal(size=x.shape).astype(x.dtype)
        seen = rng.random(x.shape) < 0.8
        return ~np.sort(~seen) if name == "keys" and pattern.keys_lead else seen

    return jax.tree.map_with_path(draw, (operands, pattern))  # type: ignore[no-any-return]


def _try(
    kernel: Any, plain: Plain, platform: str, device: Any, operands: Operands, pattern: Pattern
) -> None:
    @jax.jit
    def errors(operands: Operands, pattern: Pattern) -> Any:
        def expected(*arrays: Any) -> Any:
            return plain(Operands._make((*arrays, operands.bias)), pattern, 0)[0].output

        alive = in_use(operands, pattern)[0]
        output, pull = jax.vjp(expected, *operands[:3])
        result = kernel.forward(operands, pattern)
        actual = result.output if alive is None else jnp.where(alive, result.output, 0)
        pulled = kernel.backward(operands, pattern, result, output)
        pairs = zip((actual, *pulled), (output, *pull(output)), strict=True)
        return jnp.stack([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in pairs]).max()

    if device is None:
        errors.trace(operands, pattern).lower(lowering_platforms=(platform,))
    elif (
        not (error := float(errors(*jax.device_put(_sample(operands, pattern), device))))
        < _TOLERANCE
    ):
        raise ArithmeticError(f"it is {error:.0%} off the plain form.")
