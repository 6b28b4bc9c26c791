"""Activations, each against its formula."""

import math
from functools import partial

import jax
import numpy as np

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from embrax.testing import Case, ErrorCase

# Both sides of every kink, and none of them.
X = np.array([[-6.5, -2.2, -0.8, -0.2], [0.3, 0.9, 2.4, 6.6]])
IMAGES = np.random.default_rng(0).standard_normal((2, 3, 2, 2))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def elu(x, alpha, width=1):
    return np.maximum(x, 0) + np.minimum(alpha * (np.exp(x / width) - 1), 0)


def case(layer, formula, *args, input=X):
    return Case(layer.__name__, partial(layer, *args), (input,), lambda _, x: formula(x))


CASES = [
    case(nn.CELU, lambda x: elu(x, 2, 2), 2.0),
    case(nn.ELU, lambda x: elu(x, 2), 2.0),
    case(nn.GELU, lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2),
    case(nn.GLU, lambda x: x[:, :2] * sigmoid(x[:, 2:])),
    case(nn.Hardshrink, lambda x: x * (abs(x) > 0.85), 0.85),
    case(nn.Hardsigmoid, lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    case(nn.Hardswish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    case(nn.Hardtanh, lambda x: np.clip(x, -0.5, 2), -0.5, 2.0),
    case(nn.LeakyReLU, lambda x: np.maximum(x, 0.2 * x), 0.2),
    case(nn.LogSigmoid, lambda x: np.log(sigmoid(x))),
    case(nn.LogSoftmax, lambda x: np.log(softmax(x, -1)), -1),
    case(nn.Mish, lambda x: x * np.tanh(np.log1p(np.exp(x)))),
    case(nn.ReLU, lambda x: np.maximum(x, 0)),
    case(nn.ReLU6, lambda x: np.clip(x, 0, 6)),
    case(nn.SELU, lambda x: 1.05070098735548049342 * elu(x, 1.67326324235437728482)),
    case(nn.SiLU, lambda x: x * sigmoid(x)),
    case(nn.Sigmoid, sigmoid),
    case(nn.Softmax, lambda x: softmax(x, 0), 0),
    case(nn.Softmax2d, lambda x: softmax(x, 1), input=IMAGES),
    case(nn.Softmin, lambda x: softmax(-x, 1), 1),
    case(nn.Softplus, lambda x: np.where(x > 2, x, np.log1p(np.exp(2 * x)) / 2), 2.0, 4.0),
    case(nn.Softshrink, lambda x: x - np.clip(x, -0.5, 0.5)),
    case(nn.Softsign, lambda x: x / (1 + abs(x))),
    case(nn.Tanh, np.tanh),
    case(nn.Tanhshrink, lambda x: x - np.tanh(x)),
    case(nn.Threshold, lambda x: np.where(x > 0.5, x, -3), 0.5, -3.0),
    Case(
        "RReLU",
        partial(nn.RReLU, 0.1, 0.5),
        (X,),
        lambda _, x: np.maximum(x, 0.3 * x),
        modes_differ=True,
        random=True,
    ),
    Case(
        "PReLU",
        partial(nn.PReLU, 3),
        (IMAGES,),
        lambda m, x: np.maximum(x, 0) + m.weight[:, None, None] * np.minimum(x, 0),
    ),
]

ERRORS = [
    ErrorCase("CELU-alpha", partial(nn.CELU, 0), ex.ConfigError, "alpha must not be 0"),
    ErrorCase("GELU-approximate", partial(nn.GELU, "fast"), ex.ConfigError, "'tanh'.*'fast'"),
    ErrorCase("GLU-odd", lambda: nn.GLU(1)(IMAGES), ex.ShapeError, r"even.*\(2, 3, 2, 2\)"),
    ErrorCase("Hardtanh-order", partial(nn.Hardtanh, 1, -1), ex.ConfigError, "got 1 and -1"),
    ErrorCase("LeakyReLU-flag", partial(nn.LeakyReLU, True), ex.ConfigError, "negative_slope"),
    ErrorCase(
        "PReLU-channels",
        lambda: nn.PReLU(2).init(jax.random.key(0))(IMAGES),
        ex.ShapeError,
        r"PReLU.*3 channels.*\(2,\)",
    ),
    ErrorCase("ReLU-complex", lambda: nn.ReLU()(X * 1j), ex.ShapeError, "real numbers"),
    ErrorCase("RReLU-order", partial(nn.RReLU, 0.5, 0.1), ex.ConfigError, "got 0.5 and 0.1"),
    ErrorCase("rrelu-key", partial(F.rrelu, X, training=True), ex.ConfigError, "Pass rng="),
    ErrorCase("gumbel_softmax-key", partial(F.gumbel_softmax, X), ex.ConfigError, "Pass rng="),
    ErrorCase(
        "gumbel_softmax-tau",
        lambda: F.gumbel_softmax(X, 0, rng=jax.random.key(0)),
        ex.ConfigError,
        "hard=True",
    ),
    ErrorCase("Softmax-dim", lambda: nn.Softmax(2)(X), ex.ShapeError, "-2 to 1.*got 2"),
    ErrorCase("Softmax2d-rank", lambda: nn.Softmax2d()(X), ex.ShapeError, r"3 or 4.*\(2, 4\)"),
    ErrorCase("Softplus-beta", partial(nn.Softplus, 0), ex.ConfigError, "beta must not be 0"),
    ErrorCase("Softshrink-lambd", partial(nn.Softshrink, -1), ex.ConfigError, "at least 0"),
]
