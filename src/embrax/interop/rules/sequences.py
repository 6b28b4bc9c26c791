"""Attention and recurrent layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from embrax.interop.runtime.table import aten_rules, torch_rule
from embrax.nn import functional as F
from embrax.nn.functional.recurrence import Weights, cell, sweep


@torch_rule("aten.scaled_dot_product_attention", random=True)
def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    rng: Callable[[], Array],
) -> Array:
    settings = dropout, is_causal, scale, enable_gqa
    drawn = rng() if dropout else None
    return F.scaled_dot_product_attention(query, key, value, mask, *settings, rng=drawn)


def _cell(mode: str, x: Array, state: Any, *weights: Any) -> Any:
    if mode == "LSTM":
        return cell(mode, Weights(*weights), x, state)
    return cell(mode, Weights(*weights), x, (state,))[0]


def _layers(
    mode: str,
    x: Array,
    first: Any,
    parameters: Sequence[Array],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    rng: Callable[[], Array],
) -> tuple[Array, ...]:
    first = first if mode == "LSTM" else (first,)
    count = len(parameters) // (layers * (1 + bidirectional))
    names = [name for name in Weights._fields if has_biases or not name.startswith("bias")]
    x = x.swapaxes(0, 1) if batch_first else x
    last: list[tuple[Array, ...]] = []
    for layer in range(layers):
        if layer and train and dropout:
            x = F.dropout(x, dropout, rng=rng())
        outputs = []
        for reverse in (False, True)[: 1 + bidirectional]:
            own = parameters[len(last) * count :][:count]
            weights = Weights(**dict(zip(names, own, strict=False)))
            state = tuple(part[len(last)] for part in first)
            output, state = sweep(mode, weights, x, state, None, reverse)
            outputs.append(output)
            last.append(state)
        x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*last, strict=True))


for _mode in ("GRU", "LSTM", "RNN_RELU", "RNN_TANH"):
    aten_rules({f"{_mode.lower()}_cell": functools.partial(_cell, _mode)})
    aten_rules({f"{_mode.lower()}.input": functools.partial(_layers, _mode)}, random=True)
