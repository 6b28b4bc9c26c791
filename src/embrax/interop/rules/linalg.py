"""Factorisations, solvers and functions of matrices. A singular input gives NaN or infinity."""

import math
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from embrax.core.numerics.precision import for_sums
from embrax.interop.rules.arithmetic import clamp
from embrax.interop.rules.operands import (
    DType,
    Ints,
    Operand,
    as_long,
    cast,
    float_limits,
    is_inexact,
)
from embrax.interop.rules.reductions import vector_norm
from embrax.interop.runtime.table import Unsupported, aten_rules, torch_rule


def _adjoint(x: Array) -> Array:
    return x.mT.conj()


def _hermitian(x: Array, upper: bool) -> Array:
    """Reads one triangle, but has the symmetric gradient that PyTorch gives."""
    x = _adjoint(x) if upper else x
    fixed = lax.stop_gradient(x)
    change = jnp.where(jnp.isfinite(x), x - fixed, 0)
    return jnp.tril(fixed) + _adjoint(jnp.tril(fixed, -1)) + (change + _adjoint(change)) / 2


def _batched(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    return [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in matrices]


def _cholesky(x: Array, upper: bool) -> Array:
    factor = jnp.linalg.cholesky(_hermitian(x, upper))
    return _adjoint(factor) if upper else factor


def _with_status(result: Array) -> tuple[Array, Array]:
    """The status is 1 for any failure, where LAPACK's says at which row."""
    return result, (~jnp.isfinite(result).all((-2, -1))).astype(np.int32)


@torch_rule("aten.linalg_solve")
def _solve(a: Array, b: Array, left: bool) -> Array:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return _solve(a, b[..., None], left)[..., 0]
    return jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT  # type: ignore[no-any-return]


@torch_rule("aten.linalg_solve_triangular")
def _solve_triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    a, b = _batched(a, b)
    return lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@torch_rule("aten.cholesky_solve")
def _cholesky_solve(b: Array, factor: Array, upper: bool) -> Array:
    lower = _adjoint(factor) if upper else factor
    return _solve_triangular(_adjoint(lower), _solve_triangular(lower, b, False), True)


@torch_rule("aten.linalg_qr")
def _qr(x: Array, mode: str) -> tuple[Array, Array]:
    q, r = jnp.linalg.qr(x, "complete" if mode == "complete" else "reduced")
    return jnp.zeros(0, x.dtype) if mode == "r" else q, r


@torch_rule("aten.linalg_svd")
def _svd(x: Array, full: bool, driver: str | None = None) -> tuple[Array, Array, Array]:
    """The vectors that only complete a basis have no gradient."""
    u, values, vh = jnp.linalg.svd(x, False)
    if full and x.shape[-2] != x.shape[-1]:
        (left, _, right), count = jnp.linalg.svd(lax.stop_gradient(x)), values.shape[-1]
        u = jnp.concatenate([u, left[..., count:]], -1)
        vh = jnp.concatenate([vh, right[..., count:, :]], -2)
    return u, values, vh


@torch_rule("aten.svd")
def _old_svd(x: Array, some: bool, compute_uv: bool) -> tuple[Array, Array, Array]:
    if not compute_uv:
        u, v = (jnp.zeros((*x.shape[:-2], n, n), x.dtype) for n in x.shape[-2:])
        return u, jnp.linalg.svdvals(x), v
    u, values, vh = _svd(x, not some)
    return u, values, _adjoint(vh)


def _cutoff(values: Array, size: int, atol: Operand, rtol: Operand) -> Array:
    """The singular value at or below which a direction counts as missing."""
    atol = cast(0 if atol is None else atol, values.dtype)
    if rtol is None:
        rtol = jnp.where(atol > 0, 0, float_limits(values.dtype).eps * size)
    return jnp.maximum(atol, rtol * values.max(-1, initial=0))


@torch_rule("aten.linalg_pinv", "aten.pinverse")
def _pseudo_inverse(
    x: Array, rtol: Operand = None, hermitian: bool = False, atol: Operand = None
) -> Array:
    x = x + lax.stop_gradient(_hermitian(x, False) - x) if hermitian else x
    values = jnp.linalg.svdvals(lax.stop_gradient(x))
    cutoff = _cutoff(values, max(x.shape[-2:]), atol, rtol)
    largest = values.max(-1, initial=0)
    return jnp.linalg.pinv(x, cutoff / jnp.where(largest == 0, 1, largest))


@torch_rule("aten.linalg_matrix_rank")
def _rank(x: Array, atol: Operand = None, hermitian: bool = False, rtol: Operand = None) -> Array:
    values = jnp.linalg.svdvals(lax.stop_gradient(_hermitian(x, False) if hermitian else x))
    return as_long(values > _cutoff(values, max(x.shape[-2:]), atol, rtol)[..., None]).sum(-1)


@torch_rule("aten.linalg_matrix_norm")
def _matrix_norm(x: Array, order: Any, dims: Ints, keepdim: bool, dtype: DType | None) -> Array:
    x = for_sums(x) if dtype is None else cast(x, dtype)
    if order == "fro":
        return vector_norm(x, 2, dims, keepdim)
    x = jnp.moveaxis(x, dims, (-2, -1))
    if order in ("nuc", 2, -2):
        sizes = jnp.linalg.svdvals(x)
    else:
        sizes = vector_norm(x, 1, -2 if abs(order) == 1 else -1)
    if order == "nuc" or not sizes.shape[-1]:
        result = sizes.sum(-1)
    else:
        result = sizes.max(-1) if order > 0 else sizes.min(-1)
    return jnp.expand_dims(result, dims) if keepdim else result


@torch_rule("aten.linalg_norm")
def _norm(x: Array, order: Any, dims: Ints | None, keepdim: bool, dtype: DType | None) -> Array:
    if order is not None and len(x.shape if dims is None else dims) == 2:
        return _matrix_norm(x, order, dims or (0, 1), keepdim, dtype)
    return vector_norm(x, order, dims, keepdim, dtype)


def _reflections(x: Array, factors: Array) -> Array:
    """The first columns of a product of Householder reflections. LAPACK's has no gradient."""
    identity = jnp.broadcast_to(jnp.eye(x.shape[-2], x.shape[-1], dtype=x.dtype), x.shape)
    if not factors.size:
        return identity
    normals = jnp.moveaxis(jnp.tril(x, -1) + identity, -1, 0)[: factors.shape[-1], ..., None]

    def reflect(q: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        normal, factor = step
        return q - factor[..., None, None] * normal * (_adjoint(normal) @ q), None

    return lax.scan(reflect, identity, (normals, jnp.moveaxis(factors, -1, 0)), reverse=True)[0]


def _powers(x: Array, N: int | None) -> Array:
    x = jnp.atleast_1d(x if is_inexact(x) else as_long(x))
    return jnp.stack([x**i for i in range(N or x.shape[-1])], -1)


def _determinant(x: Array) -> Any:
    return jnp.linalg.det(x) if x.size else jnp.ones(x.shape[:-2], x.dtype)


def _log_determinant(x: Array) -> Array:
    sign, size = jnp.linalg.slogdet(x)
    return size + jnp.log(sign) if jnp.iscomplexobj(x) else jnp.where(sign < 0, math.nan, size)


@torch_rule("aten.cov")
def _covariance(
    x: Array, correction: int = 1, fweights: Array | None = None, aweights: Array | None = None
) -> Array:
    if fweights is not None or aweights is not None:
        raise Unsupported("fweights and aweights are not supported.")
    rows = x.reshape(1, -1) if x.ndim < 2 else x
    centred = rows - rows.mean(1, keepdims=True)
    return (centred @ _adjoint(centred) / max(rows.shape[1] - correction, 0)).squeeze()


@torch_rule("aten.corrcoef")
def _correlation(x: Array) -> Array:
    covariance = _covariance(x)
    if not covariance.ndim:
        return covariance / covariance
    spread = jnp.sqrt(jnp.diag(covariance))
    return clamp(covariance / spread[:, None] / spread, -1, 1)


aten_rules(
    {
        "linalg_cholesky cholesky": _cholesky,
        "linalg_cholesky_ex": lambda x, upper, check_errors: _with_status(_cholesky(x, upper)),
        "linalg_det det": _determinant,
        "linalg_eigh": lambda x, side: tuple(jnp.linalg.eigh(_hermitian(x, side == "U"))),
        "linalg_eigvalsh": lambda x, side: jnp.linalg.eigvalsh(_hermitian(x, side == "U")),
        "linalg_inv inverse": jnp.linalg.inv,
        "linalg_inv_ex": lambda x, check_errors: _with_status(jnp.linalg.inv(x)),
        "linalg_matrix_exp matrix_exp": jax.scipy.linalg.expm,
        "linalg_matrix_power matrix_power": jnp.linalg.matrix_power,
        "linalg_slogdet slogdet": lambda x: tuple(jnp.linalg.slogdet(x)),
        "linalg_solve_ex": lambda a, b, left, check_errors: (
            _solve(a, b, left),
            _with_status(jnp.linalg.inv(a))[1],
        ),
        "linalg_householder_product orgqr": _reflections,
        "linalg_vander": _powers,
        "linalg_svdvals": lambda x, driver: jnp.linalg.svdvals(x),
        "logdet": _log_determinant,
        "trace": lambda x: jnp.trace(x if is_inexact(x) else as_long(x)),
    }
)
