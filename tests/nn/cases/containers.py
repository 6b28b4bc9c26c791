"""Containers, inside the smallest modules that call what they hold."""

from functools import partial

import numpy as np

import embrax as ex
from embrax import nn
from embrax.testing import Case, ErrorCase

X = np.random.default_rng(0).standard_normal((2, 3))


class Chain(ex.Module):
    steps: nn.ModuleList

    def __init__(self):
        self.steps = nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 2)])

    def __call__(self, x):
        for step in self.steps:
            x = step(x)
        return x


class Heads(ex.Module):
    heads: nn.ModuleDict

    def __init__(self):
        self.heads = nn.ModuleDict({"size": nn.Linear(3, 1), "kind": nn.Linear(3, 2)})

    def __call__(self, x):
        return [head(x) for head in self.heads.values()]


def affine(layer, x):
    return x @ layer.weight.T + layer.bias


CASES = [
    Case(
        "Sequential",
        lambda: nn.Sequential(nn.Linear(3, 4), abs, nn.Linear(4, 2)),
        (X,),
        lambda m, x: affine(m[2], np.abs(affine(m[0], x))),
    ),
    Case(
        "Stack",
        lambda: nn.Stack([nn.Linear(3, 3), nn.Linear(3, 3)], remat=True),
        (X,),
        lambda m, x: affine(m[1], affine(m[0], x)),
    ),
    Case("ModuleList", Chain, (X,), lambda m, x: affine(m.steps[1], affine(m.steps[0], x))),
    Case(
        "ModuleDict",
        Heads,
        (X,),
        lambda m, x: [affine(m.heads["size"], x), affine(m.heads["kind"], x)],
    ),
]

ERRORS = [
    ErrorCase("Sequential-class", partial(nn.Sequential, nn.Linear), ex.ConfigError, "item 0"),
    ErrorCase("Stack-function", partial(nn.Stack, [abs]), ex.ConfigError, "modules only"),
    ErrorCase("ModuleList-number", partial(nn.ModuleList, [3]), ex.ConfigError, "item 0 is 3"),
    ErrorCase("ModuleDict-text", partial(nn.ModuleDict, {"a": "b"}), ex.ConfigError, "item 'a'"),
]
