import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.kernels.rewrite.options import options_for_few_rows
from embrax.nn import functional as F
from tests.kernels.forms import lowered, normal
from tests.support import assert_close

X, WEIGHT = (normal(*shape).astype(np.float32) for shape in [(2, 3, 512), (600, 512)])


def test_only_the_cpu_puts_a_large_weight_first():
    has_barrier = ["barrier" in lowered(F.linear, x, X, WEIGHT) for x in ("cpu", "cuda", "tpu")]
    assert has_barrier == [True, False, False]


def test_values_and_gradients_are_those_of_the_product():
    assert_close(jax.jit(F.linear)(X, WEIGHT), X @ WEIGHT.T, 1e-4)
    grads = jax.jit(jax.grad(lambda *x: (F.linear(*x) ** 2).sum() / 1024, (0, 1)))(X, WEIGHT)
    slopes = X @ WEIGHT.T / 512
    assert_close(grads, (slopes @ WEIGHT, np.einsum("abo,abi->oi", slopes, X)), 1e-4)


def held_in(form, features):
    weight = normal(600, features).astype(np.float32)
    layer = ex.replace(nn.Linear(features, 600, False), {"weight": jnp.asarray(weight)})
    if form >= 16:
        return ex.cast(layer, jnp.bfloat16 if form == 16 else jnp.float32)
    return nn.quantize(layer, bits=form)


@pytest.mark.parametrize(("form", "rows"), [(32, 1), (16, 1), (16, 5), (8, 1), (8, 5), (4, 1)])
def test_few_rows_give_the_product_and_expand_no_weight(form, rows):
    layer, x = held_in(form, 500), normal(rows, 500).astype(np.float32)
    x[0, 3] = 3000  # Language models have such features.
    x = x.astype(jnp.bfloat16) if form == 16 else x
    program = jax.jit(lambda m, x: m(x), compiler_options=options_for_few_rows())
    exact = np.float64(x) @ np.float64(layer.weight).T
    np.testing.assert_allclose(
        np.float64(program(layer, x)), exact, 2**-8 if form == 16 else 1e-6, 2e-3
    )
    memory = program.lower(layer, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 600 * 500


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("value", [0, 1e-30, 1e30, np.inf, np.nan])
def test_a_quantised_product_follows_a_row_of_any_size(bits, value):
    layer, x = held_in(bits, 64), np.float32(value * normal(1, 64))
    found = jax.jit(lambda m, x: m(x))(layer, x)
    if np.isfinite(value):
        np.testing.assert_allclose(
            found, np.float64(x) @ np.float64(layer.weight).T, atol=1e-5 * value
        )
    else:
        assert not np.isfinite(found).any()
