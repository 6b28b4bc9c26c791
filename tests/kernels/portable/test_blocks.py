"""A Stack holds no second copy of its weights, and each form of its loop equals a list."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, assert_close, new_state

WIDTH = 256
X = np.random.default_rng(0).normal(size=(2, WIDTH)).astype(np.float32)
DEPTHS = pytest.mark.parametrize("depth", [4, 24])


def blocks(depth, width=WIDTH):
    return [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]


def shapes(model):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model)


def share(compiled, model):
    return compiled.memory_analysis().temp_size_in_bytes / (4 * ex.num_params(model))


def loss(model, x):
    return model(x) ** 2


@DEPTHS
def test_inference_copies_under_a_tenth_of_the_weights(depth):
    model = shapes(nn.Stack(blocks(depth)))
    assert share(jax.jit(lambda m: m(X)).lower(model).compile(), model) < 0.1


@pytest.mark.sampled
@DEPTHS
@pytest.mark.parametrize("remat", [False, True])
def test_training_adapters_copies_under_a_tenth_of_the_weights(depth, remat):
    model = nn.add_lora(nn.Stack(blocks(depth, 1024), remat=remat), rank=2)
    assert share(ex.estimate(model, optax.adam(1), loss, X.repeat(4, 1)).compiled, model) < 0.1


def test_generation_copies_under_a_tenth_of_the_weights():
    model = shapes(ex.models.GPT2(8, 128, 512, 6, 4))
    generate = jax.jit(lambda m, ids: m.generate(ids, 4)).lower(model, np.ones((1, 4), np.int32))
    assert share(generate.compile(), model) < 0.1


def test_a_train_step_needs_little_beside_the_gradients():
    model = nn.Stack(blocks(24))
    assert share(ex.estimate(model, optax.adam(1), loss, X).compiled, model) < 1.2


@pytest.mark.sampled
@DEPTHS
@pytest.mark.parametrize("remat", [False, True])
def test_frozen_and_trained_arrays_side_by_side_train_as_in_a_list(depth, remat):
    def trained(model):
        state = new_state(ex.freeze(model, "*.weight").init(KEY), optax.sgd(100.0))
        state, metrics = ex.make_train_step(loss)(state, X)
        return ex.to_record(state.model), metrics, jax.jit(loss)(state.model, jnp.asarray(X))

    assert_close(
        trained(nn.Stack(blocks(depth), remat=remat)), trained(nn.Sequential(*blocks(depth)))
    )
