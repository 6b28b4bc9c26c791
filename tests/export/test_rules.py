"""What a user's own `jax.numpy` code does, ONNX Runtime does too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import embrax as ex
from embrax import nn
from tests.export.models import normal, session_of

EDGES = np.array([0, -1, 1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-9, -1e-9, 60, 3e10, np.inf], np.float32)
PLACES = np.array([[3, -1, 0, 9], [1, 1, -7, 2]], np.int32)


def ints(x, dtype=jnp.int32):
    return (x * 100).astype(jnp.int32).astype(dtype)


def at_edges(*functions):
    return lambda x: [f(jnp.concatenate([x[0, 0], EDGES])) for f in functions]


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (straight_through(x), None), lambda _, g: (g,))

# Each takes an array of shape (batch, 4, 5).
FUNCTIONS = {
    "logarithms": at_edges(jnp.log1p, jnp.expm1, jnp.log2, jnp.exp2, jnp.cbrt, lax.rsqrt, lax.erfc),
    "rounding": at_edges(jnp.round, lax.round, jnp.floor, jnp.ceil, jnp.sign, jnp.isfinite),
    "to-integers": at_edges(
        lambda x: x.astype(jnp.int8), jnp.int32, lambda x: (x * 0).astype(jnp.int32)
    ),
    "activations": lambda x: [
        getattr(jax.nn, name)(3 * x)
        for name in ("softplus", "log_sigmoid", "mish", "elu", "softmax", "logsumexp", "hard_swish")
    ],
    "bit-casts": at_edges(
        lambda x: x.view(jnp.int32),
        lambda x: (-x * 1e-25).view(jnp.uint32),
        lambda x: (x.view(jnp.int32) & -4096).view(jnp.float32),
        lambda x: ints(x).view(jnp.uint32),
        lambda x: jnp.copysign(2.0, -x),
    ),
    "angles": lambda x: (jnp.arctan2(x, x[:, ::-1]), jnp.tan(x / 4), jnp.sinc(x), x % 0.7),
    "powers": lambda x: (x**5, x**-2, x**0, abs(x) ** x, ints(x) ** 3, lax.clamp(-0.5, x, 0.5)),
    "division": lambda x: (ints(x) // 7, ints(x) % -3, lax.div(ints(x), ints(x) // 100)),
    "wrapping": lambda x: [ints(x, kind) * 77 + 3 for kind in ("uint8", "int16", "uint32")],
    "bits": lambda x: [
        (y >> 3, y << 5, lax.shift_right_logical(y, y % 40), ~y & 12 | y ^ 5)
        for y in (ints(x), ints(x, "int8"), ints(x, "uint32"))
    ],
    "booleans": lambda x: (
        jnp.where(x > 0, x > 1, x < -1),
        jnp.maximum(x > 1, x < 0) == (x > 0),
        (x > 0).all(1),
        jnp.pad(x > 0, 1, constant_values=True),
        (x > 0) @ (x[0].T > 1),
        lax.select_n(ints(x) % 3, x, -x, x * x),
    ),
    "reductions": lambda x: (x.prod(1), x.min((0, 2)), x.var(0), x.argmax(1), (x > 0).argmin()),
    "running": lambda x: (
        x.cumsum(0),
        lax.cumprod(x, 1, reverse=True),
        lax.cummax(x, 0),
        lax.cumlogsumexp(x, 2),
    ),
    "sorting": lambda x: (
        jnp.argsort(x > 0, 1),
        lax.top_k(x, 2),
        [jnp.searchsorted(np.arange(-2.0, 2), jnp.round(x), side) for side in ("left", "right")],
        lax.sort((jnp.round(x), -x, x), 0, num_keys=2),
    ),
    "products": lambda x: (
        jnp.einsum("bij,cik->kbjc", x, x),
        jnp.einsum("bij,bij->b", x, x),
        jnp.einsum("bij,bik->ibjk", x, x),
        ints(x[0]) @ ints(x[0, 0]),
        jnp.outer(x[0, 0], x[0, 1]),
        x.T @ x[:, 0],
        x[0, 0] @ x[0].T,
        lax.ragged_dot(x.reshape(-1, 5), normal(3, 5, 2), np.array([2, 0, 5], np.int32)),
    ),
    "shapes": lambda x: (
        jnp.tile(x, (2, 1, 2))[:, ::-2, 1::3],
        jnp.stack(jnp.unstack(x, axis=1), 2),
        jnp.roll(x, 2, 2).repeat(2, 0),
        jnp.tril(x) + jnp.eye(4, 5),
        lax.pad(x, 7.0, [(1, 0, 1), (-5, 3, 0), (2, -1, 2)]),
        lax.reshape(x, (x.size,), (2, 0, 1)),
        jnp.broadcast_to(x[:, :1], x.shape).T,
        x[:, :0],
    ),
    "gathers": lambda x: (
        [x.at[:, PLACES].get(mode=mode) for mode in ("clip", "fill")],
        x[:, PLACES % 4, PLACES % 5],
        x[PLACES % 2, 1:3, PLACES % 5],
        jnp.take_along_axis(x, ints(x) % 6, 1),
        jax.vmap(lambda row, at: lax.dynamic_slice(row, (at, 1), (2, 3)))(x, ints(x[:, 0, 0]) % 5),
        lax.dynamic_slice_in_dim(x, ints(x[0, 0, 0]), 2, 2),
    ),
    "scatters": lambda x: (
        [getattr(x.at[:, PLACES], how)(2.0) for how in ("add", "subtract", "mul", "min", "max")],
        x.at[:, 1:3, ::2].set(x[:, :2, :3]),
        (x > 0).at[..., PLACES].set(True, mode="clip"),
        jax.vmap(lambda row, at: row.at[at].add(1))(x, ints(x[:, 0]) % 5),
        lax.dynamic_update_slice(x, x[:, :2, :2] * 2, (0, ints(x[0, 0, 0]), 1)),
    ),
    "windows": lambda x: (
        lax.reduce_window(x, np.inf, lax.min, (1, 2, 3), (1, 2, 1), "SAME"),
        lax.reduce_window(ints(x), 0, lax.add, (1, 2, 2), (1, 1, 2), "VALID", (1, 2, 1)),
        lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME"),
        lax.conv_general_dilated(x, normal(6, 2, 2), (2,), [(-1, 3)], (3,), None, None, 2),
        lax.conv_general_dilated(
            x, normal(2, 5, 3), (1,), [(2, -1)], None, None, ("NWC", "WIO", "NWC")
        ),
    ),
    "loops": lambda x: (
        lax.scan(lambda total, row: (total * 0.5 + row, total), x[0], x, reverse=True),
        lax.while_loop(lambda y: abs(y).sum() < 9 * x.size, lambda y: 2 * y + x, x),
        lax.fori_loop(0, 3, lambda i, y: y.at[:, i].mul(i), x),
    ),
    "branches": lambda x: (
        lax.map(lambda row: lax.switch(ints(row[0, 0]) % 3, [jnp.sin, jnp.cos, abs], row), x),
        lax.cond(x.sum() > 0, lambda: x, lambda: jnp.zeros_like(x)),
        lax.platform_dependent(x, cuda=jnp.fft.fftshift, default=jnp.sin),
    ),
    "transforms": lambda x: (
        jax.grad(lambda y: nn.functional.gelu(y).sum() ** 2)(x),
        jax.vmap(lambda row: nn.functional.layer_norm(row, 4, x[0, :, 0], x[0, :, 1]), 2)(x),
        jax.checkpoint(straight_through)(x),
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", FUNCTIONS)
def test_onnx_runtime_agrees_with_jax(name, tmp_path):
    function, path, x = FUNCTIONS[name], tmp_path / "function.onnx", normal(3, 4, 5)
    ex.to_onnx(nn.Identity(), path, normal(2, 4, 5), method=lambda _, x: function(x))
    wanted = jax.tree.leaves(jax.jit(function)(x))
    for ours, theirs in zip(session_of(path).run(None, {"x": x}), wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(
                ours, theirs, 1e-5, 0 if name in ("rounding", "bit-casts") else 1e-5
            )
        else:
            np.testing.assert_array_equal(ours, theirs)
