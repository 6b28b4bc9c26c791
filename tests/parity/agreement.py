"""Compares a function with its PyTorch twin: outputs and gradients, in float64."""

import jax
import numpy as np
import torch
from hypothesis import strategies as st


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def ints(dims, low, high):
    return st.tuples(*[st.integers(low, high)] * dims)


def assert_agrees(ours, theirs, *arrays):
    """Both take `arrays`, and give an array or a pair of it and indices."""
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    output = theirs(*tensors)
    values, *indices = output if isinstance(output, tuple) else (output,)
    cotangent = normal(*values.shape, seed=1)
    gradients = torch.autograd.grad(values, tensors, torch.tensor(cotangent))

    def with_indices(*arrays):
        output = ours(*arrays)
        return (output[0], [output[1]]) if isinstance(output, tuple) else (output, [])

    @jax.jit
    def run(cotangent, *arrays):
        values, pull, indices = jax.vjp(with_indices, *arrays, has_aux=True)
        return values, *indices, *pull(cotangent)

    with jax.enable_x64():
        results = run(cotangent, *arrays)
    for got, expected in zip(results, (values, *indices, *gradients), strict=True):
        np.testing.assert_allclose(got, expected.detach().numpy(), 1e-9, 1e-9, strict=True)


def channels_first(function, dims):
    """A function that takes and gives channels last, as one that takes and gives them first."""

    def wrapped(input, *rest):
        output = function(jax.numpy.moveaxis(input, -dims - 1, -1), *rest)
        return jax.tree.map(lambda x: jax.numpy.moveaxis(x, -1, -dims - 1), output)

    return wrapped
