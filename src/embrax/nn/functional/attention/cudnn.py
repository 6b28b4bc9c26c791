"""cuDNN's fused attention, and the rule for when it may stand in for the plain form.

JAX gives the kernel a reverse-mode first derivative only, and a batching rule that needs every
operand batched. So the kernel serves the forward and the backward pass, and the plain form serves
`vmap`, forward mode and higher derivatives.
"""

import functools
import numbers
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.checks import require_choice
from embrax.core.tracing import vary, varying_axes

SWITCH = "EMBRAX_CUDNN_ATTENTION"

Attention: TypeAlias = Callable[[Array, Array, Array], Array]


def compute_capability() -> float:
    """The lowest compute capability of this process's devices, or 0 unless all are NVIDIA's."""
    try:
        return min(float(getattr(d, "compute_capability", 0)) for d in jax.local_devices())
    except ValueError:  # ROCm reports a name such as gfx90a.
        return 0.0


def fits(query: Array, key: Array, value: Array, is_causal: bool, scale: Any) -> bool:
    """Whether the kernel takes these `(N, H, L, E)` operands, given no mask and no dropout."""
    if query.dtype not in (jnp.float16, jnp.bfloat16) or not query.ndim == key.ndim == 4:
        return False
    if require_choice(SWITCH, os.environ.get(SWITCH, "1"), ("0", "1")) == "0":
        return False
    (batch, heads, length, size), source = query.shape, key.shape[2]
    capability = compute_capability()
    if not (
        capability >= 8
        and key.shape == value.shape
        and key.shape[0] == batch
        and query.size > 0
        and key.size > 0
        and heads % key.shape[1] == 0
        and size % 8 == 0
        and size <= (256 if capability == 9 else 128)
        and min(length, source) > 1
        and (length == source or not is_causal)
        and (scale is None or isinstance(scale, numbers.Real))
    ):
        return False
    try:  # JAX knows which versions of cuDNN serve which cards.
        jax.eval_shape(functools.partial(_kernel, is_causal, scale), query, key, value)
    except (NotImplementedError, RuntimeError):
        return False
    return True


def attention(
    plain: Attention, is_causal: bool, scale: float | None, query: Array, key: Array, value: Array
) -> Array:
    """What `plain(query, key, value)` gives, from the kernel."""
    operands = vary((query, key, value), varying_axes(query, key, value))
    return _fused(plain, functools.partial(_kernel, is_causal, scale), *operands)


def _kernel(is_causal: bool, scale: Any, *operands: Array) -> Array:
    query, key, value = (x.swapaxes(1, 2) for x in operands)
    scale = None if scale is None else float(scale)
    output = jax.nn.dot_product_attention(
        query, key, value, scale=scale, is_causal=bool(is_causal), implementation="cudnn"
    )
    return output.swapaxes(1, 2)


def _unless_batched(fast: Callable[..., Any], plain: Callable[..., Any], *args: Array) -> Any:
    call = jax.custom_batching.custom_vmap(lambda *args: fast(*args))

    @call.def_vmap
    def batched(size: int, is_batched: list[bool], *args: Array) -> tuple[Any, Any]:
        output = jax.vmap(plain, [0 if flag else None for flag in is_batched])(*args)
        return output, jax.tree.map(lambda _: True, output)

    return call(*args)


def _pull(function: Attention, cotangent: Array, *operands: Array) -> Any:
    return jax.vjp(function, *operands)[1](cotangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(plain: Attention, kernel: Attention, query: Array, key: Array, value: Array) -> Array:
    output: Array = _unless_batched(kernel, plain, query, key, value)
    return output


@_fused.defjvp
def _fused_jvp(plain: Attention, kernel: Attention, operands: Any, tangents: Any) -> Any:
    # A linear solve is the one operation of JAX that takes a custom transpose and also supports
    # every transform. With J the Jacobian, (t, u) -> (t, u - J t) has the inverse
    # (t, u) -> (t, u + J t), and the transpose of that inverse needs only the kernel's J.T.
    def shear(sign: int, pair: Any) -> Any:
        return pair[0], pair[1] + sign * jax.jvp(plain, operands, pair[0])[1]

    def transposed(_: Any, pair: Any) -> Any:
        pulls = functools.partial(_pull, kernel), functools.partial(_pull, plain)
        return jax.tree.map(jnp.add, pair[0], _unless_batched(*pulls, pair[1], *operands)), pair[1]

    output = _fused(plain, kernel, *operands)
    # Transposing the solve needs all its inputs to depend on a tangent, those that are zero too.
    zero = jnp.where(False, sum(tangent[0, 0, 0, 0] for tangent in tangents), 0)
    _, tangent = jax.lax.custom_linear_solve(
        functools.partial(shear, -1),
        jax.tree.map(lambda x: x + zero, (tangents, jnp.zeros_like(output))),
        solve=lambda _, pair: shear(1, pair),
        transpose_solve=transposed,
    )
    return output, tangent
