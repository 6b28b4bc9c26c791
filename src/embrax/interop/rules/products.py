"""Matrix products, contractions and distances between rows."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from embrax.core.numerics.precision import for_products, for_sums
from embrax.interop.rules.arithmetic import scaled
from embrax.interop.rules.operands import DType, Function, Ints, Operand, held, is_number, promoted
from embrax.interop.rules.reductions import vector_norm
from embrax.interop.runtime.table import Unsupported, aten_rules, torch_rule
from embrax.nn import functional as F


@torch_rule("aten.matmul", "aten.linalg_matmul", "aten.mm", "aten.bmm", "aten.mv", "aten.dot")
def matmul(x: Array, y: Array, out_dtype: DType | None = None) -> Array:
    wanted = None if out_dtype is None else held(out_dtype)
    return jnp.matmul(*for_products(x, y), preferred_element_type=wanted)


def _added(product: Function) -> Function:
    """`beta * x + alpha * product(...)`. With a `beta` of zero, a NaN in `x` is left out."""

    def rule(x: Array, *operands: Any, beta: Operand, alpha: Operand) -> Any:
        result = scaled(product(*operands), alpha)
        return (
            result if is_number(beta) and beta == 0 else result + scaled(for_products(x)[0], beta)
        )

    return rule


aten_rules(
    {
        "addbmm": lambda x, y: jnp.einsum("bij,bjk->ik", *for_products(x, y)),
        "addmm addmv baddbmm": matmul,
        "addr": lambda x, y: jnp.multiply(*for_products(x[:, None], y)),
    },
    _added,
)


@torch_rule("aten.linear")
def _linear(x: Array, weight: Array, bias: Array | None) -> Array:
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return F.linear(x, weight, bias)
    result = matmul(x, weight.T)
    return result if bias is None else result + for_products(bias)[0]


@torch_rule("aten.einsum")
def _einsum(equation: str, operands: Sequence[Array], path: Ints | None) -> Array:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or "..." in output or "..." not in inputs:
        return jnp.einsum(inputs + arrow + output, *for_products(*operands))
    # PyTorch sums over an ellipsis that the output leaves out.
    result = jnp.einsum(f"{inputs}->...{output}", *for_products(*operands))
    return result.sum(range(result.ndim - len(output)), result.dtype)


def _kronecker(x: Array, y: Array) -> Array:
    x, y = promoted(x, y)
    return jnp.kron(x.astype(jnp.uint8), y) > 0 if x.dtype == bool else jnp.kron(x, y)


def _tensordot(x: Array, y: Array, x_dims: Ints, y_dims: Ints) -> Array:
    """An axis of size 1 broadcasts against its partner."""
    x, y = for_products(x, y)
    for i, j in zip(x_dims, y_dims, strict=True):
        if x.shape[i] != y.shape[j] and 1 in (x.shape[i], y.shape[j]):
            x, y = x.sum(i, x.dtype, keepdims=True), y.sum(j, y.dtype, keepdims=True)
    return jnp.tensordot(x, y, (x_dims, y_dims))


aten_rules(
    {
        "bilinear": F.bilinear,
        "cross": lambda x, y, dim: jnp.cross(x, y, axis=x.shape.index(3) if dim is None else dim),
        "inner": lambda x, y: jnp.inner(*for_products(x, y)),
        "kron": _kronecker,
        "linalg_cross": lambda x, y, dim: jnp.cross(x, y, axis=dim),
        "linalg_multi_dot chain_matmul": lambda xs: functools.reduce(matmul, xs),
        "linalg_vecdot": lambda x, y, dim: jnp.multiply(*for_products(x.conj(), y)).sum(dim),
        "outer ger": jnp.outer,
        "pairwise_distance": F.pairwise_distance,
        "pdist": F.pdist,
        "tensordot": _tensordot,
        "vdot": lambda x, y: matmul(x.conj(), y),
    }
)


@torch_rule("transformers.grouped_mm_fallback")
def _experts(x: Array, weights: Array, ends: Array) -> Array:
    return _grouped_product(x, weights, ends, None, None)


@torch_rule("aten._grouped_mm")
def _grouped_product(
    x: Array, y: Array, ends: Array | None, bias: Array | None, out_dtype: DType | None
) -> Array:
    """`ends` cuts the operands that are matrices into groups. What lies beyond gives zeros."""
    if bias is not None:
        raise Unsupported("A grouped product takes no bias. Add it to the result.")
    x, y = promoted(*for_products(x, y))
    if ends is None:
        result = matmul(x, y)
    elif x.ndim == y.ndim:
        # JAX cannot differentiate a ragged product whose groups lie on the summed axis.
        groups = jnp.searchsorted(ends, jnp.arange(len(y)), side="right")
        result = matmul(jnp.where(groups == jnp.arange(len(ends))[:, None, None], x, 0), y)
    elif x.ndim == 2:
        result = lax.ragged_dot(x, y, jnp.diff(ends, prepend=0))
    else:
        result = lax.ragged_dot(y.T, x.mT, jnp.diff(ends, prepend=0)).T
    return result.astype(held(out_dtype, result.dtype))


@torch_rule("aten.cdist", "aten._cdist_forward")
def _distances(x: Array, y: Array, p: float, compute_mode: int | None) -> Array:
    if p != 2 or compute_mode == 2 or (compute_mode != 1 and max(x.shape[-2], y.shape[-2]) <= 25):
        return vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1)
    x, y = for_sums(x), for_sums(y)
    squares = (x * x).sum(-1)[..., :, None] + (y * y).sum(-1)[..., None, :]
    squares -= 2 * jnp.matmul(x, y.mT, precision="highest")
    return jnp.where(squares <= 0, 0, jnp.sqrt(jnp.where(squares <= 0, 1, squares)))
