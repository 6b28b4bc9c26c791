"""Small torch modules around any function."""

import jax
import numpy as np
import torch
from torch import nn as T

KEY = jax.random.key(0)
run = jax.jit(lambda model, *inputs, **named: model(*inputs, **named))


class Around(T.Module):
    """A layer, and then `fn(self, output)` as the submodule `inner`."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fc, self.inner = T.Linear(4, 4), Part(fn, **parts)

    def forward(self, x):
        return self.inner(self.fc(x))


class Part(T.Module):
    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, x):
        return self.fn(self, x)


def close(ours, theirs):
    np.testing.assert_allclose(ours, torch.as_tensor(theirs).detach(), rtol=1e-4, atol=1e-5)
