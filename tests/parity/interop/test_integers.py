"""Integer arithmetic has PyTorch's 64 bits, although JAX's arrays have 32."""

import jax
import numpy as np
import pytest
import torch

import embrax as ex

SMALL = torch.tensor([[1, 2, 3], [4, 5, 6]])
LARGE = torch.tensor([[50_000, 2_000_000_000, 7], [1_999_999_999, 123_456_789, 1_500_000_000]])


class Computed(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, ids):
        return self.function(ids)


def in_place(ids):
    hashed = ids.clone()
    hashed *= 1_000_003
    hashed[:, 1:] %= 977
    return hashed[:, 1:]


def rolling(ids):
    hashed = ids.clone()
    hashed *= 1_000_003
    hashed ^= hashed >> 13
    hashed %= 977
    return hashed


FUNCTIONS = {
    "hash": lambda x: (x * 1_000_003) % 1000,
    "in place": rolling,
    "large constants": lambda x: ((x * 6364136223846793005 + 1) >> 33 & 0xFFFFFFFF) % 1000,
    "sums": lambda x: ((x + x).cumsum(1) - x.sum(1, keepdim=True)) // 1000,
    "powers": lambda x: torch.cat([x**2, x << 20, x.prod(1)[:, None]], 1)[:, 1:] % 1009,
    "products": lambda x: (x @ x.T + x @ x[0]) % 1009,
    "floats": lambda x: torch.stack([(x * x).float(), x * x / 3, x * x * 0.5, (x * x).double()]),
    "from floats": lambda x: (x.float() * 1024).long() % 1000,
    "choices": lambda x: torch.where(x * x > 10**10, x * 7, x).clamp(max=10**12) % 1000,
    "item": lambda x: x * 0 + x[0, 0].item() * 1_000_003 % 1000,
    "int32 wraps": lambda x: (x.int() * 1_000_003 + (x * x).int()) % 1000,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_are_pytorch_s_beyond_the_example(name):
    model, expected = ex.from_torch(Computed(FUNCTIONS[name]), SMALL), FUNCTIONS[name](LARGE)
    ids, compiled = LARGE.numpy(), jax.jit(lambda x: model(x))
    for result in (model(ids), jax.vmap(compiled)(ids[None])[0]):
        assert result.dtype.itemsize == 4
        np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize("function", [lambda x: x * 1_000_003, in_place])
def test_a_result_that_needs_64_bits_is_refused(function):
    model = ex.from_torch(Computed(function), SMALL)
    with pytest.raises(ex.ShapeError, match=r"does not fit int32.*jax_enable_x64"):
        model(LARGE.numpy())
