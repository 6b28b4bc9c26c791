"""Recurrent layers over whole sequences."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from embrax.core.arrays import Placement, as_array
from embrax.core.checks import (
    require_at_least,
    require_choice,
    require_features,
    require_positive,
    require_probability,
)
from embrax.core.errors import ConfigError, ShapeError, warn
from embrax.core.forward.faults import require_valid
from embrax.core.forward.scope import next_key
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import param
from embrax.core.tracing import is_traced
from embrax.nn.functional.dropouts import dropout
from embrax.nn.functional.recurrence import State, Weights, sweep
from embrax.nn.recurrent.cells import as_weights, first_state, gate_weights, rnn_mode

Lengths: TypeAlias = ArrayLike | Sequence[int] | None


class _Recurrent(Module, metaclass=WritesInit):
    """Layers and directions. Each parameter has PyTorch's name, as its path and as an attribute."""

    _inline: ClassVar[tuple[str, ...]] = ("weights",)

    weights: Mapping[str, Array] = param()
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int

    def _build(
        self,
        gates: int,
        sizes: tuple[int, int, int, int],
        flags: tuple[bool, bool, bool],
        dropout: float,
        device: Placement,
        dtype: DTypeLike | None,
    ) -> None:
        input_size, hidden_size, num_layers, proj_size = sizes
        self.input_size = require_positive("input_size", input_size)
        self.hidden_size = require_positive("hidden_size", hidden_size)
        self.num_layers = require_positive("num_layers", num_layers)
        self.proj_size = require_at_least("proj_size", proj_size, 0)
        if proj_size >= hidden_size:
            raise ConfigError(
                f"proj_size must be below hidden_size={hidden_size}, but got {proj_size}."
            )
        self.bias, self.batch_first, self.bidirectional = (
            bool(require_choice(name, flag, (True, False)))
            for name, flag in zip(("bias", "batch_first", "bidirectional"), flags, strict=True)
        )
        self.dropout = require_probability("dropout", dropout)
        if dropout and num_layers == 1:
            warn(f"dropout={dropout} acts between layers, so with num_layers=1 it does nothing.")
        weights = {}
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            width = len(suffixes) * (proj_size or hidden_size) if layer else input_size
            for suffix in suffixes:
                drawn = gate_weights(gates, width, hidden_size, proj_size, self.bias, device, dtype)
                weights.update({name + suffix: weight for name, weight in drawn.items()})
        self.weights = weights

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def __getattr__(self, name: str) -> Array:
        is_built = "_layout" in self.__dict__
        if is_built and name.startswith(("weight_", "bias_")) and name in self.weights:
            return self.weights[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def _run(self, mode: str, input: Array, hx: Any, lengths: Lengths) -> tuple[Array, State]:
        x = as_array(input)
        if x.ndim not in (2, 3):
            raise ShapeError(
                f"The input must be ({'N, L' if self.batch_first else 'L, N'}, {self.input_size}) "
                f"or (L, {self.input_size}), but got {x.shape}."
            )
        require_features(self, x, self.input_size)
        is_batched = x.ndim == 3
        x = x[:, None] if not is_batched else x.swapaxes(0, 1) if self.batch_first else x
        batch = x.shape[1:2] if is_batched else ()
        count = self.num_layers * (1 + self.bidirectional)
        sizes = [self.proj_size or self.hidden_size] + [self.hidden_size] * (mode == "LSTM")
        first = first_state(hx, [(count, *batch, size) for size in sizes], x)
        first = first if is_batched else tuple(part[:, None] for part in first)
        x, valid = (x, None) if lengths is None else _mark_padding(x, lengths, batch)

        held: Any = self.weights
        last: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                x = dropout(x, self.dropout, True, rng=next_key(self))
            outputs = []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                weights = Weights(*(held.get(name + suffix) for name in Weights._fields))
                state = tuple(part[len(last)] for part in first)
                output, state = sweep(mode, as_weights(weights), x, state, valid, bool(reverse))
                outputs.append(output)
                last.append(state)
            x = jnp.concatenate(outputs, axis=-1)

        state = tuple(jnp.stack(parts) for parts in zip(*last, strict=True))
        if not is_batched:
            return x[:, 0], tuple(part[:, 0] for part in state)
        return x.swapaxes(0, 1) if self.batch_first else x, state


def _mark_padding(x: Array, lengths: Any, batch: tuple[int, ...]) -> tuple[Array, Array]:
    """The input `(L, N, features)`, and which of its `(L, N)` steps are not padding."""
    steps = x.shape[0]
    is_known = not any(map(is_traced, jax.tree.leaves(lengths)))
    lengths = np.asarray(lengths) if is_known else jnp.asarray(lengths)
    shapes = [batch] if batch else [(), (1,)]
    if lengths.shape not in shapes or (lengths.size and lengths.dtype.kind not in "iu"):
        raise ShapeError(
            f"lengths must be integers of shape {batch}, one for each sequence, "
            f"but got {lengths.dtype} of shape {lengths.shape}."
        )
    lengths = lengths.reshape(1, -1).astype(np.int64 if is_known else int)
    wrong = (lengths < 0) | (lengths > steps)
    message = f"lengths must be from 0 to the input's {steps} steps, but got {{}}."
    require_valid(~wrong, lengths, message, ShapeError)
    if not is_known:  # A plain jax.jit cannot raise, so there the sequence becomes NaN.
        x = jnp.where(wrong[..., None], jnp.nan, x)
    return x, (jnp.arange(steps)[:, None] < lengths) | wrong


class RNN(_Recurrent):
    """An Elman network: `h = nonlinearity(W_ih x + b_ih + W_hh h + b_hh)`.

    Shapes: `(L, N, input_size), h -> (L, N, D * hidden_size), h`, where `D` counts the directions
    and `h` is `(D * num_layers, N, hidden_size)`. `batch_first` swaps `L` and `N` in the input and
    the output only. `N` may be left out. `lengths` is as for `LSTM`.
    """

    nonlinearity: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        rnn_mode(nonlinearity)
        self.nonlinearity = nonlinearity
        sizes = input_size, hidden_size, num_layers, 0
        self._build(1, sizes, (bias, batch_first, bidirectional), dropout, device, dtype)

    def __call__(
        self, input: Array, hx: Array | None = None, *, lengths: Lengths = None
    ) -> tuple[Array, Array]:
        output, (h,) = self._run(rnn_mode(self.nonlinearity), input, hx, lengths)
        return output, h


class GRU(_Recurrent):
    """Gated recurrent units. The rows of each weight hold the reset, update and new gates.

    The reset gate scales `W_hn h + b_hn`. Shapes are those of `RNN`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        sizes = input_size, hidden_size, num_layers, 0
        self._build(3, sizes, (bias, batch_first, bidirectional), dropout, device, dtype)

    def __call__(
        self, input: Array, hx: Array | None = None, *, lengths: Lengths = None
    ) -> tuple[Array, Array]:
        output, (h,) = self._run("GRU", input, hx, lengths)
        return output, h


class LSTM(_Recurrent):
    """Long short-term memory. A weight's rows hold the input, forget, cell and output gates.

    Shapes are those of `RNN`, with the pair `(h, c)` as the state. A `proj_size` above 0 replaces
    `hidden_size` in `h` and the output.

    `lengths`, of shape `(N,)`, gives the steps of each sequence. The rest is padding: it may hold
    anything, its output is zero, and the returned state is that of the last real step.

    >>> lstm = LSTM(3, 2, bidirectional=True).init(jax.random.key(0))
    >>> output, (h, c) = lstm(jnp.ones((7, 2, 3)), lengths=[7, 4])
    >>> output.shape, h.shape, lstm.weight_ih_l0_reverse.shape
    ((7, 2, 4), (2, 2, 2), (8, 3))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        sizes = input_size, hidden_size, num_layers, proj_size
        self._build(4, sizes, (bias, batch_first, bidirectional), dropout, device, dtype)

    def __call__(
        self, input: Array, hx: tuple[Array, Array] | None = None, *, lengths: Lengths = None
    ) -> tuple[Array, tuple[Array, Array]]:
        output, (h, c) = self._run("LSTM", input, hx, lengths)
        return output, (h, c)
