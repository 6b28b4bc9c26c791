"""Calls that draw, each with so many results that their distribution shows."""

import functools

import torch
import torch.nn.functional as F

from tests.parity.interop.replay import trace

aten = torch.ops.aten
N = 4000


def _shapes(x):
    return x.view(N // 4, 2, 2)


def _attention(x):
    rows = x.view(N // 4, 1, 4, 1)
    return F.scaled_dot_product_attention(rows, rows, rows.cumsum(2), dropout_p=0.4)[:, 0, 0]


def _stacked_layers(x):
    weights = [x[:1, None] * 2] * 4
    first = torch.zeros(2, N, 1)
    return torch.rnn_relu(x.view(1, N, 1), first, weights, False, 2, 0.3, True, False, False)[0]


def _channels(function):
    """The sum over a channel tells one draw for it from one for each element."""
    return lambda x: function(_shapes(x), 0.3, True).sum(2)


def _weights(x):
    return x[:, None] * torch.tensor([0.0, 1, 5, 2])


DRAWS = {
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "attention": _attention,
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "bernoulli_ of a number": lambda x: x.bernoulli_(0.8),
    "bernoulli_ of a tensor": lambda x: x.bernoulli_(x * 0.8),
    "binomial": lambda x: torch.binomial(x * 7, x * 0.3),
    "cauchy_": lambda x: x.cauchy_(2, 3),
    "dirichlet": lambda x: torch._sample_dirichlet(_weights(x) + 0.5)[:, 1],
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout_": lambda x: F.dropout(x, 0.3, inplace=True),
    "exponential_": lambda x: x.exponential_(3),
    "feature_alpha_dropout": _channels(torch.feature_alpha_dropout),
    "feature_dropout": _channels(torch.feature_dropout),
    "gamma": lambda x: torch._standard_gamma(x * 2.5),
    "geometric_": lambda x: x.geometric_(0.3),
    "gumbel_softmax": lambda x: F.gumbel_softmax(_weights(x))[:, 3],
    "log_normal_": lambda x: x.log_normal_(1, 0.5),
    "multinomial": lambda x: torch.multinomial(_weights(x), 2).diff(),
    "multinomial with replacement": lambda x: torch.multinomial(_weights(x), 2, True).diff(),
    "normal of numbers": lambda x: torch.normal(2.0, 3.0, (N,)),
    "normal of tensors": lambda x: torch.normal(x, x * 3) + torch.normal(2.0, x),
    "normal_": lambda x: x.normal_(2, 3) + aten.normal_functional(x, 1, 2),
    "poisson": lambda x: torch.poisson(x * 3),
    "rand": lambda x: torch.rand(N) + torch.rand_like(x),
    "rand in bfloat16": lambda x: torch.rand(N, dtype=torch.bfloat16),
    "randint": lambda x: torch.randint(3, (N,)) + torch.randint(-5, 2, (N,)),
    "randint_like": lambda x: torch.randint_like(x, 3) + torch.randint_like(x, 2, 4),
    "randn": lambda x: torch.randn(N) + torch.randn_like(x),
    "random_": lambda x: x.random_(3),
    "random_ to the dtype's end": lambda x: x.to(torch.uint8).random_(),
    "random_ of floats": lambda x: x.random_(),
    "random_ of truth values": lambda x: x.bool().random_(),
    "randperm": lambda x: torch.randperm(N).diff(),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "stacked recurrent layers": _stacked_layers,
    "uniform_": lambda x: x.uniform_(-2, 3),
}


@functools.cache
def random_call(name):
    return trace(DRAWS[name], torch.ones(N))
