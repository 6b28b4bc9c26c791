from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from embrax import nn
from embrax.nn import functional as F

ELEMENTWISE = [
    *(nn.CELU(), nn.ELU(), nn.GELU(), nn.GELU("tanh"), nn.Hardshrink(), nn.Hardsigmoid()),
    *(nn.Hardswish(), nn.Hardtanh(), nn.LeakyReLU(), nn.LogSigmoid(), nn.Mish(), nn.ReLU()),
    *(nn.ReLU6(), nn.SELU(), nn.SiLU(), nn.Sigmoid(), nn.Softplus(), nn.Softshrink()),
    *(nn.Softsign(), nn.Tanh(), nn.Tanhshrink(), nn.Threshold(1, 2)),
]


def test_gelu_is_exact_unless_asked_to_approximate():
    assert_allclose(nn.GELU()(1.0), 0.841345, atol=1e-6)
    assert_allclose(nn.GELU(approximate="tanh")(1.0), 0.841192, atol=1e-6)


def test_gradients_at_kinks_take_pytorchs_side():
    slopes = [
        (F.relu, 0.0, 0),
        (F.relu6, 6.0, 0),
        (F.hardtanh, -1.0, 0),
        (F.leaky_relu, 0.0, 0.01),
        (partial(F.elu, alpha=2.0), 0.0, 2),
        (F.hardshrink, 0.5, 0),
        (F.softshrink, -0.5, 0),
        (F.hardsigmoid, 3.0, 0),
        (F.hardswish, -3.0, 0),
        (F.hardswish, 3.0, 1),
        (F.softplus, 0.0, 0.5),
        (F.logsigmoid, 0.0, 0.5),
    ]
    actual = jax.jit(lambda: [jax.grad(fn)(point) for fn, point, _ in slopes])()
    assert_allclose(actual, [slope for _, _, slope in slopes], rtol=1e-6)


def test_nan_stays_nan_and_large_inputs_have_finite_gradients():
    @jax.jit
    def run(x):
        return [jax.vmap(jax.value_and_grad(layer))(x) for layer in ELEMENTWISE]

    results = run(np.float32([np.nan, -1e4, 1e4, -1e18, 1e18]))
    for layer, (value, slope) in zip(ELEMENTWISE, results, strict=True):
        assert np.isnan(value[0]), layer
        assert np.isfinite([value[1:], slope[1:]]).all(), layer


def test_half_precision_softmax_sums_in_float32():
    output = jax.jit(nn.LogSoftmax(0))(np.zeros(70_000, np.float16))
    assert output.dtype == np.float16
    assert_array_equal(output, np.float16(-np.log(70_000)))


def test_softmax_casts_to_the_dtype_it_is_given():
    output = jax.jit(partial(F.softmax, dim=0, dtype=jnp.float32))(np.zeros(3, np.float16))
    assert_array_equal(output, np.full(3, 1 / 3, np.float32), strict=True)


def test_softmax_without_dim_warns_and_says_which_it_took():
    with pytest.warns(UserWarning, match="takes dim=0"):
        output = jax.jit(nn.Softmax())(np.zeros((4, 2, 1), np.float32))
    assert_array_equal(output, 0.25)


def test_relu_keeps_integers():
    assert_array_equal(F.relu(np.int32([-1, 2])), np.int32([0, 2]), strict=True)


def test_a_hard_gumbel_sample_is_one_hot_and_has_the_soft_one_s_gradient():
    logits, cotangent = np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)

    @jax.jit
    def samples(tau):
        for_both = {"tau": tau, "dim": 0, "rng": jax.random.key(0)}
        pairs = (
            jax.vjp(
                lambda x, hard=hard: nn.functional.gumbel_softmax(x, hard=hard, **for_both), logits
            )
            for hard in (False, True)
        )
        return [(sample, *pull(cotangent)) for sample, pull in pairs]

    (soft, _), (hard, gradient) = jax.device_get(samples(0.5))
    np.testing.assert_array_equal(hard, soft == soft.max(0))
    expected = soft * (cotangent - (soft * cotangent).sum(0)) / 0.5
    np.testing.assert_allclose(gradient, expected, atol=1e-6)
