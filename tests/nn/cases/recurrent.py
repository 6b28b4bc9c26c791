from functools import partial

import jax
import numpy as np

import embrax as ex
from embrax import nn
from embrax.testing import Case, ErrorCase

normal = np.random.default_rng(0).standard_normal


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(module, suffix, x, state):
    def weight(name):
        return np.asarray(getattr(module, name + suffix), np.float64)

    a, b = x @ weight("weight_ih").T, state[0] @ weight("weight_hh").T
    if module.bias:
        a, b = a + weight("bias_ih"), b + weight("bias_hh")
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        i, f, g, o = np.split(a + b, 4, -1)
        c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        return [h @ weight("weight_hr").T if getattr(module, "proj_size", 0) else h, c]
    if isinstance(module, nn.GRU | nn.GRUCell):
        r, z, _ = np.split(sigmoid(a + b), 3, -1)
        n = np.tanh(np.split(a, 3, -1)[2] + r * np.split(b, 3, -1)[2])
        return [n + z * (state[0] - n)]
    return [np.tanh(a + b) if module.nonlinearity == "tanh" else np.maximum(a + b, 0)]


def cell(module, input, hx):
    state = step(module, "", input, hx if isinstance(hx, tuple) else [hx])
    return tuple(state) if isinstance(hx, tuple) else state[0]


def recurrent(module, input, hx=None, lengths=None):
    """Runs each sequence alone, over its real steps."""
    x = np.swapaxes(input, 0, 1) if module.batch_first else input
    steps, batch, _ = x.shape
    directions, size = 1 + module.bidirectional, module.proj_size or module.hidden_size
    sizes = [size, module.hidden_size] if isinstance(module, nn.LSTM) else [size]
    if hx is None:
        hx = tuple(np.zeros((directions * module.num_layers, batch, n)) for n in sizes)
    states = [np.array(part, np.float64) for part in (hx if isinstance(hx, tuple) else [hx])]
    for layer in range(module.num_layers):
        output = np.zeros((steps, batch, directions, size))
        for n, d in np.ndindex(batch, directions):
            at, suffix = (layer * directions + d, n), f"_l{layer}" + "_reverse" * d
            for t in range(steps if lengths is None else lengths[n])[:: -1 if d else 1]:
                new = step(module, suffix, x[t, n], [part[at] for part in states])
                for part, value in zip(states, new, strict=True):
                    part[at] = value
                output[t, n, d] = new[0]
        x = output.reshape(steps, batch, directions * size)
    x = np.swapaxes(x, 0, 1) if module.batch_first else x
    return x, tuple(states) if len(states) == 2 else states[0]


CASES = [
    Case("RNNCell", partial(nn.RNNCell, 3, 2), (normal((4, 3)), normal((4, 2))), cell),
    Case("GRUCell", partial(nn.GRUCell, 3, 2), (normal((4, 3)), normal((4, 2))), cell),
    Case(
        "LSTMCell",
        partial(nn.LSTMCell, 3, 2),
        (normal((4, 3)), (normal((4, 2)), normal((4, 2)))),
        cell,
    ),
    Case(
        "RNN",
        partial(nn.RNN, 3, 2, 2, bias=False, dropout=0.4),
        (normal((3, 4, 3)),),
        recurrent,
        modes_differ=True,
        random=True,
    ),
    Case(
        "GRU",
        partial(nn.GRU, 3, 2, batch_first=True),
        (normal((4, 3, 3)), normal((1, 4, 2))),
        recurrent,
    ),
    Case(
        "LSTM",
        partial(nn.LSTM, 3, 2),
        (normal((3, 4, 3)),),
        recurrent,
        kwargs={"lengths": np.array([3, 1, 2, 3])},
    ),
]


def call(make, *args, **kwargs):
    return lambda: jax.eval_shape(lambda: make(3, 2).init(jax.random.key(0))(*args, **kwargs))


X, H = np.zeros((5, 4, 3)), np.zeros((1, 4, 2))

ERRORS = [
    ErrorCase("LSTM-hidden", partial(nn.LSTM, 3, 0), ex.ConfigError, "hidden_size .* got 0"),
    ErrorCase("GRU-layers", partial(nn.GRU, 3, 2, 0), ex.ConfigError, "num_layers .* got 0"),
    ErrorCase("GRU-dropout", partial(nn.GRU, 3, 2, 2, dropout=2), ex.ConfigError, "between 0 and"),
    ErrorCase("GRU-flag", partial(nn.GRU, 3, 2, 2, 0.5), ex.ConfigError, "bias .* got 0.5"),
    ErrorCase("LSTM-proj", partial(nn.LSTM, 3, 2, proj_size=2), ex.ConfigError, "below hidden"),
    ErrorCase("RNN-kind", partial(nn.RNN, 3, 2, 1, "elu"), ex.ConfigError, "'relu', but got 'elu'"),
    ErrorCase("RNN-rank", call(nn.RNN, X[None]), ex.ShapeError, r"\(L, N, 3\).*\(1, 5, 4, 3\)"),
    ErrorCase("GRU-features", call(nn.GRU, X[..., :2]), ex.ShapeError, r"3 input .*\(5, 4, 2\)"),
    ErrorCase("GRU-state", call(nn.GRU, X, H[:, :1]), ex.ShapeError, r"\(1, 4, 2\).*\(1, 1, 2\)"),
    ErrorCase("GRU-pair", call(nn.GRU, X, (H, H)), ex.ShapeError, "one array .* a tuple"),
    ErrorCase("LSTM-single", call(nn.LSTM, X, H), ex.ShapeError, r"a pair \(h, c\)"),
    ErrorCase("LSTM-long", call(nn.LSTM, X, lengths=[1, 6, 1, 1]), ex.ShapeError, "5 steps.* 6"),
    ErrorCase("LSTM-negative", call(nn.LSTM, X, lengths=[1, -1, 1, 1]), ex.ShapeError, "got -1"),
    ErrorCase("LSTM-count", call(nn.LSTM, X, lengths=[1]), ex.ShapeError, r"\(4,\).*\(1,\)"),
    ErrorCase("LSTM-fraction", call(nn.LSTM, X, lengths=[1.5] * 4), ex.ShapeError, "integers"),
    ErrorCase("LSTM-lazy", lambda: nn.LSTM(3, 2)(X), ex.ConfigError, "weight_ih_l0 .* no values"),
    ErrorCase("RNNCell-rank", call(nn.RNNCell, X), ex.ShapeError, r"\(N, 3\).*\(5, 4, 3\)"),
    ErrorCase("GRUCell-state", call(nn.GRUCell, X[0], H[0, 0]), ex.ShapeError, r"\(4, 2\).*\(2,\)"),
    ErrorCase("LSTMCell-single", call(nn.LSTMCell, X[0], H[0]), ex.ShapeError, "a pair"),
]
