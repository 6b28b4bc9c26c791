"""Single steps of the recurrent layers, and what they share with them."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, as_array
from embrax.core.checks import require_at_least, require_choice, require_features, require_positive
from embrax.core.errors import ShapeError
from embrax.core.lazy import lazy
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import param
from embrax.core.numerics.precision import product_dtype
from embrax.nn import init
from embrax.nn.functional.recurrence import State, Weights, cell


def gate_weights(
    gates: int,
    input_size: int,
    hidden_size: int,
    proj_size: int,
    bias: bool,
    device: Placement,
    dtype: DTypeLike | None,
) -> dict[str, Any]:
    """The placeholders of one layer in one direction, by PyTorch's names and in its order."""
    rows = gates * hidden_size
    shapes: dict[str, tuple[int, ...]] = {
        "weight_ih": (rows, input_size),
        "weight_hh": (rows, proj_size or hidden_size),
    }
    if bias:
        shapes.update(bias_ih=(rows,), bias_hh=(rows,))
    if proj_size:
        shapes.update(weight_hr=(proj_size, hidden_size))
    draw = init.uniform(-1 / math.sqrt(hidden_size), 1 / math.sqrt(hidden_size))
    return {name: lazy(shape, draw, dtype, device=device) for name, shape in shapes.items()}


def rnn_mode(nonlinearity: str) -> str:
    return "RNN_" + require_choice("nonlinearity", nonlinearity, ("tanh", "relu")).upper()


def first_state(hx: Any, shapes: Sequence[tuple[int, ...]], input: Array) -> State:
    """`hx` as a checked tuple of arrays, or zeros for `None`."""
    if hx is None:
        return tuple(jnp.zeros(shape, product_dtype(input.dtype)) for shape in shapes)
    is_pair = len(shapes) == 2
    is_group = isinstance(hx, tuple) or (is_pair and isinstance(hx, list))
    parts = [None if part is None else as_array(part, "hx") for part in (hx if is_group else [hx])]
    given = [None if part is None else part.shape for part in parts]
    if is_group != is_pair or given != list(shapes):
        wanted = "a pair (h, c) of shapes" if is_pair else "one array of shape"
        raise ShapeError(
            f"hx must be {wanted} {' and '.join(map(str, shapes))} for this input, but got "
            f"{'a tuple of ' if is_group else ''}{' and '.join(map(str, given))}."
        )
    return tuple(part for part in parts if part is not None)


class _Cell(Module, metaclass=WritesInit):
    weight_ih: Array = param()
    weight_hh: Array = param()
    bias_ih: Array | None = param()
    bias_hh: Array | None = param()
    input_size: int
    hidden_size: int
    bias: bool

    def _build(
        self,
        gates: int,
        input_size: int,
        hidden_size: int,
        bias: bool,
        device: Placement,
        dtype: DTypeLike | None,
    ) -> None:
        self.input_size = require_at_least("input_size", input_size, 0)
        self.hidden_size = require_positive("hidden_size", hidden_size)
        self.bias = bool(require_choice("bias", bias, (True, False)))
        weights = Weights(**gate_weights(gates, input_size, hidden_size, 0, bias, device, dtype))
        self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, _ = weights

    def _advance(self, mode: str, input: Array, hx: Any) -> State:
        input = as_array(input)
        if input.ndim not in (1, 2):
            raise ShapeError(
                f"The input must be (N, {self.input_size}) or ({self.input_size},), "
                f"but got {input.shape}."
            )
        require_features(self, input, self.input_size)
        shapes = [(*input.shape[:-1], self.hidden_size)] * (2 if mode == "LSTM" else 1)
        weights = Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return cell(mode, as_weights(weights), input, first_state(hx, shapes, input))


def as_weights(weights: Weights) -> Weights:
    """Refuses placeholders here, where the error can still name their path."""
    arrays: list[Any] = [None if weight is None else as_array(weight) for weight in weights]
    return Weights(*arrays)


class RNNCell(_Cell):
    """One step of `RNN`.

    Shapes: `(N, input_size), (N, hidden_size) -> (N, hidden_size)`, or all without `N`.
    """

    nonlinearity: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        rnn_mode(nonlinearity)
        self.nonlinearity = nonlinearity
        self._build(1, input_size, hidden_size, bias, device, dtype)

    def __call__(self, input: Array, hx: Array | None = None) -> Array:
        return self._advance(rnn_mode(self.nonlinearity), input, hx)[0]


class GRUCell(_Cell):
    """One step of `GRU`.

    Shapes: `(N, input_size), (N, hidden_size) -> (N, hidden_size)`, or all without `N`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._build(3, input_size, hidden_size, bias, device, dtype)

    def __call__(self, input: Array, hx: Array | None = None) -> Array:
        return self._advance("GRU", input, hx)[0]


class LSTMCell(_Cell):
    """One step of `LSTM`.

    Shapes: `(N, input_size), (h, c) -> (h, c)` with both `(N, hidden_size)`, or all without `N`.

    >>> import jax
    >>> h, c = LSTMCell(3, 2).init(jax.random.key(0))(jnp.ones((5, 3)))
    >>> h.shape, c.shape
    ((5, 2), (5, 2))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._build(4, input_size, hidden_size, bias, device, dtype)

    def __call__(self, input: Array, hx: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
        h, c = self._advance("LSTM", input, hx)
        return h, c
