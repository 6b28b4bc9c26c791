"""Numbers keep their precision and their range, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, new_state


class Waves(ex.Module):
    weight: jax.Array = ex.param()
    frequencies: jax.Array = ex.skip()


def test_a_cast_spares_constants():
    table = np.float32([0.7498942])
    model = ex.cast(Waves(jnp.ones(1), table), jnp.bfloat16)
    assert model.weight.dtype == jnp.bfloat16
    assert np.allclose(jnp.cos(1000 * model.frequencies), np.cos(1000 * table), atol=1e-4)


@pytest.mark.parametrize("form", [int, np.int64, np.uint64, np.array])
def test_an_integer_past_32_bits_is_refused(form):
    step = ex.make_train_step(lambda model, x, tokens: model(x).mean() * tokens)
    with pytest.raises(ex.ShapeError, match="5000000000, which does not fit"):
        step(new_state(Weight(jnp.ones(()))), np.ones(4), form(5 * 10**9))
    with pytest.raises(ex.ShapeError, match="5000000000, which does not fit"):
        nn.ReLU()([form(5 * 10**9)])


def test_a_counter_is_exact_or_refused():
    x, count = jnp.arange(2.0)[:, None], "num_batches_tracked"
    norm = ex.replace(nn.BatchNorm1d(1).init(KEY), {count: np.int64(2**24 - 2)})
    norm = ex.apply(norm, x)[1]
    assert ex.to_record(norm)[count] == 2**24 - 1
    for mistake in (
        lambda: ex.apply(norm, x),
        lambda: ex.to_record(jax.jit(ex.apply)(norm, x)[1]),
        lambda: ex.replace(norm, {count: np.int64(2**24 + 1)}),
        lambda: ex.load_record(norm, {**ex.to_record(norm), count: np.array(2**24 + 1)}),
    ):
        with pytest.raises(ex.EmbraxError, match=count):
            mistake()


def test_layers_follow_jax_s_default_dtype():
    weight = np.array([[1 + 1e-12]])
    with jax.enable_x64(True):
        layer = ex.load_record(nn.Linear(1, 1, bias=False), {"weight": weight})
        assert layer.weight.item() == weight.item()
        layers = [nn.Transformer(2, 1, 1, 1, 2), nn.LSTM(1, 1), nn.Conv1d(1, 1, 1), nn.PReLU()]
        assert {x.dtype for x in jax.tree.leaves(layers)} == {np.dtype("float64")}
        assert nn.Linear(1, 1, dtype=jnp.float32).weight.dtype == jnp.float32
    assert nn.Linear(1, 1).weight.dtype == jnp.float32
