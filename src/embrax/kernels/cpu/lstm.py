"""The LSTM loop in the form that is fastest on the CPU.

A step is one product `W @ [x; h]` with the batch last, so that each gate is a contiguous block.
The derivative's loop holds the weights constant and reads the saved gates. What the weights and
inputs add to the gates comes from products outside it. JAX transposes that to a backward loop with
one product a step, and one product for the whole weight gradient.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.tracing import is_spread


def sweep(reverse: bool, weights: Any, input: Array, state: Any, valid: Array | None) -> Any:
    """`plain_sweep` for an LSTM without a projection."""
    matrix = jnp.concatenate([weights.weight_ih, weights.weight_hh], axis=1)
    biases = (bias for bias in (weights.bias_ih, weights.bias_hh) if bias is not None)
    bias = sum(biases, jnp.zeros_like(matrix, shape=len(matrix)))
    return _lstm(reverse, matrix, bias, input, state, valid)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _lstm(
    reverse: bool,
    weight: Array,
    bias: Array,
    input: Array,
    state: tuple[Array, ...],
    valid: Array | None,
) -> tuple[Array, tuple[Array, ...]]:
    """`weight` is `[weight_ih, weight_hh]`, and `bias` the sum of both."""
    return _forward(reverse, weight, bias, input, state, valid)[0]


def _hold(live: Array | None, new: tuple[Array, Array], old: tuple[Array, Array]) -> Any:
    return new if live is None else jax.tree.map(functools.partial(jnp.where, live), new, old)


def _flip(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.swapaxes(-1, -2), tree)


def _forward(
    reverse: bool, weight: Array, bias: Array, input: Array, state: Any, valid: Array | None
) -> tuple[tuple[Array, tuple[Array, ...]], Any]:
    def advance(old: Any, row: Any) -> Any:
        (h, before), (x, live) = old, row
        i, f, g, o = jnp.split(weight @ jnp.concatenate([x, h]) + bias[:, None], 4)
        i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
        c = f * before + i * g
        new = _hold(live, (o * jnp.tanh(c), c), old)
        return new, (new[0], (i, f, g, o, before))

    rows = _flip(input), valid
    state, (output, gates) = jax.lax.scan(advance, _flip(state), rows, reverse=reverse)
    return _flip((output, state)), gates


@_lstm.defjvp
def _lstm_jvp(reverse: bool, primals: Any, tangents: Any) -> Any:
    weight, _, input, (first, _), valid = primals
    d_weight, d_bias, d_input, d_state, _ = tangents
    (output, state), gates = _forward(reverse, *primals)
    steps, batch, features = input.shape
    ends = [output, first[None]] if reverse else [first[None], output]
    previous = jnp.concatenate(ends)[1:] if reverse else jnp.concatenate(ends)[:-1]
    # Batch before time, so that a batch that is split over devices stays so.
    order = (1, 0, 2) if is_spread(input) else (0, 1, 2)
    rows, d_rows = (
        jax.lax.collapse(x.transpose(order), 0, 2)
        for x in (jnp.concatenate([input, previous], -1), d_input)
    )
    driven = d_weight @ rows.T + weight[:, :features] @ d_rows.T + d_bias[:, None]
    if is_spread(input):
        driven = driven.reshape(len(weight), batch, steps).transpose(2, 0, 1)
    else:
        driven = driven.reshape(len(weight), steps, batch).swapaxes(0, 1)
    # Transposed here, the backward loop's product is a plain one, which XLA's best kernel needs.
    recurrent = weight[:, features:].T

    # Without the checkpoint, JAX would store every factor below in a loop of its own.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def advance(old: Any, row: Any) -> Any:
        (dh, dc), (dz, (i, f, g, o, before), live) = old, row
        di, df, dg, do = jnp.split(dz + jnp.einsum("hg,hn->gn", recurrent, dh), 4)
        squashed = jnp.tanh(f * before + i * g)
        dc = f * dc + g * i * (1 - i) * di + before * f * (1 - f) * df + i * (1 - g * g) * dg
        dh = squashed * o * (1 - o) * do + o * (1 - squashed * squashed) * dc
        new = _hold(live, (dh, dc), old)
        return new, new[0]

    d_state, d_output = jax.lax.scan(
        advance, _flip(d_state), (driven, gates, valid), reverse=reverse
    )
    return (output, state), _flip((d_output, d_state))
