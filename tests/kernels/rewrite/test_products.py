"""The bfloat16 forms of the CPU's passes, on any CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.kernels.cpu import units
from embrax.nn import functional as F
from tests.kernels.forms import normal
from tests.support import KEY, new_state


@pytest.fixture
def with_units(monkeypatch):
    monkeypatch.setattr(units, "has_bfloat16_units", lambda: True)


def halves(*shapes):
    return [normal(*shape).astype(jnp.bfloat16) for shape in shapes]


@pytest.mark.parametrize(
    "subscripts", ["ab,bc->ac", "ba,bc->ac", "bd,bc->dc", "acb,adb->acd", "bca,bda->acd", "a,a->"]
)
def test_a_product_is_the_exact_one_rounded_once(with_units, subscripts):
    sizes = {"a": 64, "b": 40, "c": 3, "d": 5}
    arrays = halves(*([sizes[x] for x in part] for part in subscripts.split("->")[0].split(",")))
    found = ex.jit(lambda *x: jnp.einsum(subscripts, *x))(*arrays)
    assert found.dtype == jnp.bfloat16
    np.testing.assert_allclose(
        np.float64(found), np.einsum(subscripts, *map(np.float64, arrays)), 2**-8, 1e-5
    )


def test_a_stack_s_step_keeps_its_products_and_its_stacked_values_narrow(with_units):
    blocks = nn.Stack(
        nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256)) for _ in range(3)
    )
    step = ex.make_train_step(lambda model, x: model(x).std(), autocast=jnp.bfloat16)
    lowered = step.lower(new_state(blocks.init(KEY)), np.ones((512, 256), np.float32))
    products = re.findall(r"dot_general.*: \((.*)\) -> (.*)", lowered.as_text())
    assert {(x.count("bf16"), "f32" in y) for x, y in products} == {(2, True)}
    assert not re.search(r"dynamic_update_slice.*bf16", lowered.as_text())
    assert not re.search(r"f32\[256,512\]", lowered.compile().as_text())


def test_a_loop_s_narrow_slices_and_results_keep_their_values():
    def running(xs):
        last, ys = jax.lax.scan(lambda most, x: (jnp.maximum(most, x), (-x, most)), xs[0], xs)
        return jax.lax.dynamic_update_slice(ys[0], last[None], (1, 0)), ys[1]

    (xs,) = halves((4, 3))
    np.testing.assert_array_equal(np.float32(ex.jit(running)(xs)), np.float32(running(xs)))


@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        ((2, 16, 9, 8), (32, 16, 3, 3), {"padding": 1}),
        ((2, 3, 17, 16), (16, 3, 7, 5), {"padding": (3, 1), "stride": (2, 3)}),
        ((2, 16, 12, 9), (8, 16, 2, 3), {"padding": "same", "dilation": 2}),
        ((1, 16, 8, 8), (8, 16, 1, 1), {"stride": 2, "padding": 2}),
        ((2, 128, 11), (64, 2, 3), {"groups": 64}),
        ((2, 8, 5, 4, 6), (8, 8, 3, 2, 3), {"padding": 1, "stride": (1, 2, 1)}),
    ],
)
def test_narrow_convolutions_and_their_gradients_are_right(input, weight, options):
    """Where XLA has oneDNN and the CPU has AMX, these go there."""

    def both_passes(x, w):
        y, pull = jax.vjp(lambda *a: getattr(F, f"conv{x.ndim - 2}d")(*a, **options), x, w)
        return y, *pull(jnp.sin(jnp.arange(y.size) * 1.0).reshape(y.shape).astype(y.dtype))

    arrays = halves(input, weight)
    exact = jax.jit(both_passes)(*map(np.float32, arrays))
    for ours, theirs in zip(ex.jit(both_passes)(*arrays), exact, strict=True):
        np.testing.assert_allclose(np.float32(ours), theirs, atol=0.01 * np.abs(theirs).max())
