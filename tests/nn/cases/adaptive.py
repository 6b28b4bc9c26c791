"""The adaptive softmax, against products of probabilities."""

from functools import partial

import jax
import numpy as np

import embrax as ex
from embrax import nn
from embrax.nn.loss.adaptive import AdaptiveOutput
from embrax.testing import Case, ErrorCase

X = np.random.default_rng(0).standard_normal((2, 4))
LAYER = partial(nn.AdaptiveLogSoftmaxWithLoss, 4, 5, [2], 2.0)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def reference(m, x, target):
    head = softmax(x @ m.head.weight.T)
    tail = softmax(x @ m.tail[0][0].weight.T @ m.tail[0][1].weight.T)
    output = np.log(np.hstack([head[:, :2], head[:, 2:] * tail])[np.arange(len(x)), target])
    return AdaptiveOutput(output, -output.mean())


def called(*target):
    return lambda: LAYER().init(jax.random.key(0))(X, np.array(target))


CASES = [Case("AdaptiveLogSoftmaxWithLoss", LAYER, (X, np.array([1, 3])), reference)]

ERRORS = [
    ErrorCase("Adaptive-label", called(0, -100), IndexError, "from 0 to 4"),
    ErrorCase("Adaptive-rows", called(0), ex.ShapeError, r"shape \(2,\)"),
    *(
        ErrorCase(f"Adaptive-cutoffs-{x}", partial(LAYER.func, 4, 5, x), ex.ConfigError, "1 to 4")
        for x in ([], [2, 5], [3, 2], [1.5], 2)
    ),
]
