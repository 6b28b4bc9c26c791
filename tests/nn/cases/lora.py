"""Low-rank adapters, and the quantised layer that takes them."""

from functools import partial

import numpy as np

import embrax as ex
from embrax import nn
from embrax.testing import Case, ErrorCase

X = np.random.default_rng(0).standard_normal((2, 2, 3))


def lora(device=None, dtype=None):
    base = nn.Linear(3, 4, device=device, dtype=dtype)
    return nn.LoRA(base, 2, 3.0, device=device, dtype=dtype)


def adapted(m, x):
    return x @ (m.base_layer.weight + 1.5 * m.lora_B @ m.lora_A).T + m.base_layer.bias


def quantized(device=None, dtype=None):
    return nn.QuantizedLinear(nn.Linear(3, 4, device=device, dtype=dtype))


def expanded(m, x):
    return x @ (m.codes * m.scale[:, None]).T + m.bias


CASES = [
    Case("LoRA", partial(lora), (X,), adapted),
    Case("QuantizedLinear", partial(quantized), (X,), expanded),
]

ERRORS = [
    ErrorCase("LoRA-rank", lambda: nn.LoRA(nn.Linear(2, 2), 0), ex.ConfigError, "rank must be"),
    ErrorCase("LoRA-alpha", lambda: nn.LoRA(nn.Linear(2, 2), 1, 0), ex.ConfigError, "alpha must"),
    ErrorCase("LoRA-base", lambda: nn.LoRA(nn.ReLU()), ex.ConfigError, "but got a ReLU"),
    ErrorCase("LoRA-unsized", lambda: nn.LoRA(nn.LazyLinear(2)), ex.ConfigError, "input size"),
]
