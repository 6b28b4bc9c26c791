"""Folding BatchNorm into convolutions, whose kernels are prepared once."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.kernels.rewrite import prepared
from tests.kernels.forms import normal
from tests.support import KEY, assert_close

X = normal(2, 4, 4, 4).astype(np.float32)


def unit(convolution=None, seed=0):
    model = nn.Sequential(convolution or nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)).init(KEY)
    values = np.random.default_rng(seed).uniform(0.5, 2, (4, 4)).astype(np.float32)
    names = "1.weight", "1.bias", "1.running_mean", "1.running_var"
    return ex.replace(model, dict(zip(names, jnp.asarray(values), strict=True))).eval()


def kept_kernels():
    return [x for kept in prepared._latest for x in kept.kernels.values()]


@pytest.mark.parametrize("run", [ex.jit(lambda m, x: m(x)), lambda m, x: ex.predict(m, [x])])
def test_the_kernel_takes_in_the_scale_once_for_each_model(run):
    for model in (unit(), unit(seed=1)):
        assert_close(run(model, X), model(X), 1e-5)
        (kernel,) = kept_kernels()
        scale = model[1].weight / np.sqrt(model[1].running_var + 1e-5)
        assert_close(kernel, model[0].weight.transpose(2, 3, 1, 0) * scale[None, None, None], 1e-6)
        assert_close(run(model, -X), model(-X), 1e-5)
        assert kept_kernels()[0] is kernel
    del model
    gc.collect()
    assert kept_kernels() == []


USES = {
    "transposed": lambda m, x: unit(nn.ConvTranspose2d(4, 4, 3, 2))(m(x)),
    "read twice": lambda m, x: m[1](y := m[0](x)) + y,
    "also a result": lambda m, x: (m[1](y := m[0](x)), y),
    "scaled by column": lambda m, x: m[0](x) * m[1].weight.reshape(1, 1, 1, 4),
    "scaled by the input": lambda m, x: m[0](x) * x[:1, :, :1, :1],
    "subtracted from": lambda m, x: (m[1].bias.reshape(1, 4, 1, 1) - m[0](x)) * 2,
    "differentiated": jax.grad(lambda m, x: (m(x) ** 2).mean(), 1),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_other_uses_of_a_convolution_are_right(use):
    assert_close(ex.jit(use)(unit(), X), jax.jit(use)(unit(), X), 1e-5)


def test_a_call_follows_autocast_and_weights_that_are_written_to():
    run, model = ex.jit(lambda m, x: m(x)), jax.tree.map(np.array, unit())
    before = run(model, X)
    jax.tree.leaves(model)[0][...] += 1
    assert_close(run(model, X), model(X), 1e-5)
    assert np.abs(model(X) - before).max() > 0.1
    with ex.autocast(jnp.bfloat16):
        assert run(model, X).dtype == jnp.bfloat16
