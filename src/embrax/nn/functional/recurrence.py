"""The steps of the recurrent layers, and the loop over a sequence."""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.tracing import vary, varying_axes
from embrax.nn.functional.activations import relu
from embrax.nn.functional.affine import linear
from embrax.nn.functional.lstm_cpu import tuned_lstm

State: TypeAlias = tuple[Array, ...]
"""`(h,)`, or `(h, c)` for an LSTM."""


class Weights(NamedTuple):
    """The parameters of one layer in one direction."""

    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None = None
    bias_hh: Array | None = None
    weight_hr: Array | None = None


def cell(mode: str, weights: Weights, input: Array, state: State) -> State:
    """One step. Shapes: `(..., input_size)` and a state of `(..., size)`."""
    weights, input, state = _promote(weights, input, state)
    return _step(mode, weights, linear(input, weights.weight_ih, weights.bias_ih), state)


@functools.partial(jax.jit, static_argnames=("mode", "reverse"))
def sweep(
    mode: str, weights: Weights, input: Array, state: State, valid: Array | None, reverse: bool
) -> tuple[Array, State]:
    """The output `(L, N, size)` and the last state of one layer in one direction.

    Where `valid`, of shape `(L, N)`, is false, the state passes through and the output is zero.
    """
    if valid is not None:
        input = jnp.where(valid[..., None], input, 0)
    operands = (*_promote(weights, input, state), valid)
    operands = vary(operands, varying_axes(operands))
    plain = functools.partial(plain_sweep, mode, reverse)
    if mode == "LSTM" and weights.weight_hr is None:
        tuned = functools.partial(_tuned_sweep, reverse)
        output, state = jax.lax.platform_dependent(*operands, cpu=tuned, default=plain)
    else:
        output, state = plain(*operands)
    return output if valid is None else jnp.where(valid[..., None], output, 0), state


def plain_sweep(
    mode: str, reverse: bool, weights: Weights, input: Array, state: State, valid: Array | None
) -> tuple[Array, State]:
    """The hidden state after each step, and the last state."""

    def advance(old: State, row: tuple[Array, Array | None]) -> tuple[State, Array]:
        driven, live = row
        new = _step(mode, weights, driven, old)
        if live is not None:
            new = jax.tree.map(functools.partial(jnp.where, live[:, None]), new, old)
        return new, new[0]

    driven = linear(input, weights.weight_ih, weights.bias_ih)
    state, output = jax.lax.scan(advance, state, (driven, valid), reverse=reverse)
    return output, state


def _tuned_sweep(
    reverse: bool, weights: Weights, input: Array, state: State, valid: Array | None
) -> tuple[Array, State]:
    matrix = jnp.concatenate([weights.weight_ih, weights.weight_hh], axis=1)
    biases = (bias for bias in (weights.bias_ih, weights.bias_hh) if bias is not None)
    bias = sum(biases, jnp.zeros_like(matrix, shape=len(matrix)))
    return tuned_lstm(reverse, matrix, bias, input, state, valid)


def _promote(*trees: Any) -> Any:
    dtype = jnp.result_type(*jax.tree.leaves(trees))
    return jax.tree.map(lambda leaf: leaf.astype(dtype), trees)


def _step(mode: str, weights: Weights, driven: Array, state: State) -> State:
    """The next state, where `driven` is the input's share of the gates."""
    recurrent = linear(state[0], weights.weight_hh, weights.bias_hh)
    if mode == "LSTM":
        i, f, g, o = jnp.split(driven + recurrent, 4, axis=-1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return h if weights.weight_hr is None else linear(h, weights.weight_hr), c
    if mode == "GRU":
        (xr, xz, xn), (hr, hz, hn) = jnp.split(driven, 3, -1), jnp.split(recurrent, 3, -1)
        reset, update = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
        return ((1 - update) * jnp.tanh(xn + reset * hn) + update * state[0],)
    return (relu(driven + recurrent) if mode == "RNN_RELU" else jnp.tanh(driven + recurrent),)
