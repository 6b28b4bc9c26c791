"""Holds a tuned form to the plain one."""

import jax
import jax.numpy as jnp
import numpy as np

from embrax.testing.compile import quick_jit


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def assert_same_derivatives(tuned, plain, *arrays):
    """Values, forward mode, gradients and second derivatives, of functions that give one array."""

    def measure(form, arrays, directions):
        gradient = jax.grad(lambda arrays: jnp.sin(form(*arrays)).sum())
        return jax.jvp(form, arrays, directions), jax.jvp(gradient, (arrays,), (directions,))

    directions = tuple(normal(array.size).reshape(array.shape) for array in arrays)
    both = quick_jit(lambda *args: (measure(tuned, *args), measure(plain, *args)))
    got, expected = both(arrays, directions)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-8, strict=True)


def lowered(function, platform, *arrays):
    """The program of `function` for a platform, which need not be present."""
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()
