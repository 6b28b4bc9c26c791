import copy

import jax
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from embrax.train.health import all_finite
from tests.support import KEY, assert_close, classify, examples, new_state


def stacked_net():
    """Its four weights, and its four biases, are held in a stack."""
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(4))).init(KEY)


def test_a_replicated_state_gives_a_replicated_model():
    state = new_state(stacked_net(), optax.sgd(0.1, 0.9))
    state = state.apply_gradients(ex.trainable(state.model))
    copies = ex.replicate(state)
    assert_close(ex.unreplicate(copies.model), state.model, 0)
    assert_close(ex.unreplicate(copies.opt_state), state.opt_state, 0)


def test_a_deep_copy_outlives_a_donated_state():
    step = ex.make_train_step(classify, ex.Synchronous(), donate=True)
    state, _ = step(new_state(stacked_net()), examples(4))
    kept = copy.deepcopy(state)
    assert_close(step(state, examples(4))[0], step(kept, examples(4))[0], 0)


def test_a_state_on_the_host_takes_gradients():
    model = stacked_net()
    state = jax.device_get(new_state(model)).apply_gradients(ex.trainable(model))
    assert_close(state.model, ex.map_params(model, lambda _, x: 0.9 * x))


def test_donating_a_new_state_leaves_the_frozen_weights_and_the_key():
    model, key = ex.freeze(stacked_net(), "0"), jax.random.key(3)
    state = ex.TrainState.create(model, optax.sgd(0.1), key)
    jax.jit(lambda x: x, donate_argnums=0)(state)
    assert_close(model, stacked_net(), 0)
    np.testing.assert_array_equal(jax.random.key_data(key), [0, 3])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jax.numpy.bfloat16])
@pytest.mark.parametrize("last", [1, np.nan, np.inf, -np.inf])
def test_the_largest_values_count_as_finite_and_one_bad_value_does_not(dtype, last):
    values = np.full(100_000, jax.numpy.finfo(dtype).max, dtype)
    values[-1] = last
    assert jax.jit(all_finite)((values, np.arange(3), 0.0)) == (last == 1)
