"""Tries an accelerator's attention kernel on a few heads of a problem, before its first use.

Cards, drivers and releases of JAX differ. A kernel that fails on any process's machine, or
disagrees with the portable form, is passed over by all of them, with a warning.
"""

import dataclasses
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from embrax.core.errors import warn
from embrax.core.opaque import Target
from embrax.core.processes import exchange
from embrax.core.settings import WithSettings
from embrax.kernels.pattern import Operands, Pattern, Plain, in_use
from embrax.kernels.portable.attention import blockwise

_TOLERANCE = 0.05


def passes(kernel: Any, plain: Plain, target: Target, operands: Operands, pattern: Pattern) -> bool:
    """Whether the kernel works with these lengths, masks, dtypes and settings of the trace."""
    query, key, value, bias = operands
    batch, groups = (min(size, 2) for size in key.shape[:2])
    heads = groups * (query.shape[1] // key.shape[1])

    def cut(x: Any, heads: int = heads) -> Any:
        shape = min(x.shape[0], batch), min(x.shape[1], heads), *x.shape[2:]
        return jax.ShapeDtypeStruct(shape, x.dtype)

    pattern = dataclasses.replace(pattern, scale=query.shape[3] ** -0.5)
    bias, pattern = jax.tree.map(cut, (bias, pattern))
    small = Operands(cut(query), cut(key, groups), cut(value, groups), bias)
    verdict = _passes(kernel, plain, WithSettings.current(_try), target, small, pattern)
    # Every process lowers a program that spans them, and all must put one kernel in it.
    if (
        jax.process_count() > 1
        and jax.local_device_count() < target.mesh.size <= jax.device_count()
    ):
        return all(_untraced(exchange, f"trying the {kernel.NAME} kernel", verdict).result())
    return verdict


def _untraced(function: Any, *args: Any) -> Future[Any]:
    """JAX keeps its tracing state for each thread, and this one is in the middle of a program."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args)


@functools.cache
def _passes(
    kernel: Any, plain: Plain, attempt: Any, target: Target, operands: Operands, pattern: Pattern
) -> bool:
    try:
        device = jax.local_devices(backend=target.platform)[0]
    except RuntimeError:  # The program is for a virtual device, so all there is to try is lowering.
        device = None
    error = _untraced(attempt, kernel, plain, target, device, operands, pattern).exception()
    if error is not None and "RESOURCE_EXHAUSTED" in str(error):
        raise error  # That says nothing of the kernel, and the real program needs far more.
    if error is not None and device is not None:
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
            places = np.arange(x.shape[2] * x.shape[3], dtype=np.int32).reshape(x.shape[2:])
            return np.broadcast_to(places // 100, x.shape)
        if x.dtype != bool:
            return rng.normal(size=x.shape).astype(x.dtype)
        seen = rng.random(x.shape) < 0.8
        return ~np.sort(~seen) if name == "keys" and pattern.keys_lead else seen

    return jax.tree.map_with_path(draw, (operands, pattern))  # type: ignore[no-any-return]


def _try(
    kernel: Any, plain: Plain, target: Target, device: Any, operands: Operands, pattern: Pattern
) -> None:
    @jax.jit
    def errors(operands: Operands, pattern: Pattern) -> Any:
        def expected(*arrays: Any) -> Any:
            return blockwise(plain, Operands._make((*arrays, operands.bias)), pattern).output

        alive = in_use(operands, pattern)[0]
        output, pull = jax.vjp(expected, *operands[:3])
        result = kernel.forward(operands, pattern)
        actual = result.output if alive is None else jnp.where(alive, result.output, 0)
        pulled = kernel.backward(operands, pattern, result, output)
        pairs = zip((actual, *pulled), (output, *pull(output)), strict=True)
        return jnp.stack([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in pairs]).max()

    if device is None:
        card = AbstractMesh(
            (1,), ("device",), (AxisType.Auto,), abstract_device=target.mesh.abstract_device
        )
        with jax.sharding.use_abstract_mesh(card):
            errors.trace(operands, pattern).lower(lowering_platforms=(target.platform,))
    elif (
        not (error := float(errors(*jax.device_put(_sample(operands, pattern), device))))
        < _TOLERANCE
    ):
        raise ArithmeticError(f"it is {error:.0%} off the plain form.")
