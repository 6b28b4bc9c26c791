"""The recurrences of Mamba-like and linear-attention layers, as loops of any length with a state.

transformers writes them as Python loops, which a graph would hold for one length only.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.tracing import vary, varying_axes
from embrax.interop.runtime.table import torch_rule
from embrax.models.converted.reading import Kept, current_reading

_STRETCH = 32
"""The backward pass keeps the state once for so many tokens, and computes the others again."""


def _recur(step: Callable[..., tuple[Array, Array]], shape: tuple[int, ...], *inputs: Array) -> Any:
    """`state, output = step(state, *inputs)` along axis 1. With a cache, padding is passed over."""
    reading, (batch, tokens) = current_reading(), inputs[0].shape[:2]
    held, dtype = reading.take(), jnp.result_type(jnp.float32, *inputs)
    state = jnp.zeros((batch, *shape), dtype) if held is None else held.of_tokens
    counts = jnp.ones((batch, tokens), bool) if reading.mask is None else reading.mask
    size = min(tokens, _STRETCH)

    def in_stretches(x: Array) -> Array:
        x = jnp.pad(x.swapaxes(0, 1), [(0, -tokens % size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, size, *x.shape[1:])

    def one(state: Array, item: Any) -> tuple[Array, Array]:
        new, output = step(state, *(x.astype(dtype) for x in item[1:]))
        return jnp.where(item[0].reshape(-1, *[1] * len(shape)), new, state), output

    stretch = jax.checkpoint(lambda state, items: jax.lax.scan(one, state, items))
    items = tuple(map(in_stretches, (counts, *inputs)))
    state, outputs = jax.lax.scan(stretch, vary(state, varying_axes(inputs)), items)
    reading.keep(Kept(state))
    return jax.lax.collapse(outputs, 0, 2)[:tokens].swapaxes(0, 1)


@torch_rule("embrax.selective_scan")
def _selective_scan(x: Array, steps: Array, rates: Array, into: Array, out_of: Array) -> Array:
    """Each channel's state decays at its `rates`, takes `x` along `into`, and is read by `out_of`.

    Shapes: `x` is `(batch, tokens, heads, channels)` and `steps` has 1 or all of its channels.
    `into` and `out_of` are `(batch, tokens, heads, size)`. `rates` broadcasts to a row's state,
    which is `(heads, channels, size)`.
    """

    def step(state: Array, x: Array, dt: Array, into: Array, out_of: Array) -> Any:
        decay = jnp.exp(dt[..., None] * rates[None].astype(state.dtype))
        state = decay * state + (dt * x)[..., None] * into[:, :, None]
        return state, (state * out_of[:, :, None]).sum(3)

    return _recur(step, (*x.shape[2:], into.shape[3]), x, steps, into, out_of)  # type: ignore[no-any-return]


@torch_rule("embrax.delta_rule")
def _delta_rule(query: Array, key: Array, value: Array, log_decay: Array, rate: Array) -> Array:
    """A decaying memory moves what it holds for each key towards the value, at `rate`.

    Shapes: `(batch, tokens, heads, width)`, where the last two may have a width of 1.
    """

    def step(state: Array, query: Array, key: Array, value: Array, decay: Array, rate: Any) -> Any:
        state = state * jnp.exp(decay)[..., None]
        error = value - (state * key[..., None]).sum(2)
        state += key[..., None] * (rate * error)[:, :, None]
        return state, (state * query[..., None]).sum(2)

    return _recur(step, (*key.shape[2:], value.shape[3]), query, key, value, log_decay, rate)  # type: ignore[no-any-return]


@torch_rule("embrax.causal_convolution")
def _causal_convolution(x: Array, taps: Array, dilation: int) -> Array:
    """Each channel by its own `taps`, the last being the token's. `(batch, tokens, width)`."""
    reading, tokens, reach = current_reading(), x.shape[1], (taps.shape[1] - 1) * dilation
    held = reading.take()
    before = jnp.zeros((x.shape[0], reach, x.shape[2]), x.dtype) if held is None else held.of_tokens
    whole, order = jnp.concatenate([before, x], 1), None
    if reading.mask is not None:  # Padding goes to the front, where no token reaches it.
        order = jnp.argsort(jnp.pad(reading.mask, ((0, 0), (reach, 0)), constant_values=True))
        whole = jnp.take_along_axis(whole, order[..., None], 1)
    reading.keep(Kept(whole[:, tokens:]))
    wide = whole.astype(jnp.promote_types(x.dtype, jnp.float32))
    terms = (wide[:, i * dilation :][:, :tokens] * tap[None, None] for i, tap in enumerate(taps.T))
    output = sum(terms, jnp.zeros((), wide.dtype)).astype(x.dtype)
    if order is None:
        return output
    places = jnp.maximum(jnp.argsort(order)[:, reach:] - reach, 0)
    return jnp.take_along_axis(output, places[..., None], 1)
