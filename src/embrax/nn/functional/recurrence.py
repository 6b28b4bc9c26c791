"""The steps of the recurrent layers, and the loop over a sequence.

In half precision only the products are narrow. The gates, and the state from step to step, are
float32.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import widen
from embrax.core.numerics.precision import product_dtype
from embrax.core.tracing import vary, varying_axes
from embrax.kernels import select
from embrax.nn.functional.activations import relu
from embrax.nn.functional.affine import linear

State: TypeAlias = tuple[Array, ...]
"""`(h,)`, or `(h, c)` for an LSTM."""


class Weights(NamedTuple):
    """The parameters of one layer in one direction."""

    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None = None
    bias_hh: Array | None = None
    weight_hr: Array | None = None

    @property
    def recurrent(self) -> list[Array]:
        """The matrices that every step applies."""
        return [x for x in (self.weight_hh, self.weight_hr) if x is not None]


def _dtypes(weights: Weights, input: Array, state: State) -> tuple[Any, Any]:
    """The dtypes of the products and of the state that is returned.

    Under autocast a state keeps its dtype, so that it can be the carry of a scan.
    """
    common = jnp.result_type(*jax.tree.leaves((weights, input, state)))
    narrow = product_dtype(common)
    return narrow, common if narrow == common else jnp.result_type(*state, narrow)


def cell(mode: str, weights: Weights, input: Array, state: State) -> State:
    """One step. Shapes: `(..., input_size)` and a state of `(..., size)`."""
    narrow, kept = _dtypes(weights, input, state)
    driven = _driven(mode, weights, input, narrow)
    matrices = [x.astype(narrow) for x in weights.recurrent]
    state = tuple(widen(x.astype(jnp.result_type(x, narrow))) for x in state)
    state = _step(mode, lambda i, x: linear(x.astype(narrow), matrices[i]), driven, state)
    return tuple(x.astype(kept) for x in state)


@functools.partial(jax.jit, static_argnames=("mode", "reverse"))
def sweep(
    mode: str, weights: Weights, input: Array, state: State, valid: Array | None, reverse: bool
) -> tuple[Array, State]:
    """The output `(L, N, size)` and the last state of one layer in one direction.

    Where `valid`, of shape `(L, N)`, is false, the state passes through and the output is zero.
    """
    if valid is not None:
        input = jnp.where(valid[..., None], input, 0)
    narrow, kept = _dtypes(weights, input, state)
    wide = jnp.promote_types(narrow, jnp.float32)
    operands = (*jax.tree.map(lambda x: x.astype(wide), (weights, input, state)), valid)
    plain = functools.partial(plain_sweep, mode, reverse, narrow)
    output, state = select.sweep(
        plain, mode, reverse, narrow, *vary(operands, varying_axes(operands))
    )
    output = output if valid is None else jnp.where(valid[..., None], output, 0)
    return output, tuple(x.astype(kept) for x in state)


def _plain_scan(advance: Any, reverse: bool, matrices: list[Array], state: State, rows: Any) -> Any:
    def product(index: int, x: Array) -> Array:
        return jnp.einsum("ni,oi->no", *(y.astype(rows[0].dtype) for y in (x, matrices[index])))

    return jax.lax.scan(functools.partial(advance, product), state, rows, reverse=reverse)


def plain_sweep(
    mode: str,
    reverse: bool,
    narrow: Any,
    weights: Weights,
    input: Array,
    state: State,
    valid: Array | None,
    scan: Callable[..., Any] = _plain_scan,
) -> tuple[Array, State]:
    """The hidden state after each step, and the last state. Products are in the dtype `narrow`."""

    def advance(product: Any, old: State, row: tuple[Array, Array | None]) -> tuple[State, Array]:
        driven, live = row
        new = _step(mode, product, driven, old)
        if live is not None:
            new = jax.tree.map(functools.partial(jnp.where, live[:, None]), new, old)
        return new, new[0].astype(narrow)

    rows = _driven(mode, weights, input, narrow), valid
    state, output = scan(advance, reverse, weights.recurrent, state, rows)
    return output, state


def _driven(mode: str, weights: Weights, input: Array, narrow: Any) -> Array:
    """All of the gates that does not depend on the state, side by side.

    A GRU's reset gate scales a part of `bias_hh`, which therefore stands apart, at the end.
    """
    bias, inner = weights.bias_ih, weights.bias_hh
    size = len(weights.weight_hh) // 3
    if bias is not None and inner is not None:
        outer = inner.at[-size:].set(0) if mode == "GRU" else inner
        bias = (widen(bias) + widen(outer)).astype(narrow)
    driven = linear(input.astype(narrow), weights.weight_ih.astype(narrow), bias)
    if mode != "GRU" or inner is None:
        return driven
    rest = jnp.broadcast_to(widen(inner[-size:]), (*driven.shape[:-1], size))
    return jnp.concatenate([driven, rest.astype(narrow)], -1)


def _step(mode: str, product: Callable[[int, Array], Array], driven: Array, state: State) -> State:
    """The next state. `product(i, x)` applies the matrix `weights.recurrent[i]`."""
    driven, recurrent = widen(driven), widen(product(0, state[0]))
    if mode == "LSTM":
        i, f, g, o = jnp.split(driven + recurrent, 4, axis=-1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return h if h.shape == state[0].shape else widen(product(1, h)), c
    if mode == "GRU":
        hr, hz, hn = jnp.split(recurrent, 3, -1)
        xr, xz, xn, *inner = jnp.split(driven, driven.shape[-1] // hn.shape[-1], -1)
        reset, update = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
        return ((1 - update) * jnp.tanh(xn + reset * sum(inner, hn)) + update * state[0],)
    return (relu(driven + recurrent) if mode == "RNN_RELU" else jnp.tanh(driven + recurrent),)
