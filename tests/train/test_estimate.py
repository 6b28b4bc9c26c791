import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, batchnorm_net, classify, examples, new_state

STRATEGIES = [None, ex.Synchronous(), ex.Sharded(), ex.LocalSGD(2), ex.Asynchronous(2)]


@pytest.mark.sampled
@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda x: type(x).__name__)
def test_a_step_is_lowered_from_shapes_as_from_arrays(strategy):
    step = ex.make_train_step(classify, strategy, autocast=jnp.float16)
    state, batch = new_state(batchnorm_net(0.1)), examples(10)
    abstract = jax.eval_shape(lambda: (new_state(batchnorm_net(0.1)), batch))
    assert step.lower(*abstract).as_text() == step.lower(state, batch).as_text()


def mean_square(model, x):
    return (model(x) ** 2).mean()


def test_an_estimate_counts_each_device_s_part_of_the_state():
    model, batch = nn.Linear(1024, 512, bias=False), np.ones((8, 1024), np.float32)
    whole, split = (
        ex.estimate(model, optax.adam(1), mean_square, batch, strategy)
        for strategy in (ex.Synchronous(), ex.Sharded())
    )
    counters = 4 + 4 + 8  # The step, Adam's count and the key.
    assert whole.state_bytes == 3 * 4 * 1024 * 512 + counters
    assert split.state_bytes == 3 * 4 * 1024 * 512 // 4 + counters
    assert whole.fits
    assert whole.collectives["all-reduce"] >= 1
    assert whole.temporary_bytes == whole.compiled.memory_analysis().temp_size_in_bytes
    assert "state          6.29 MB" in str(whole)


def test_a_model_larger_than_the_machine_is_estimated_and_does_not_fit():
    batch = jax.ShapeDtypeStruct((2, 1 << 20), jnp.float32)
    found = ex.estimate(nn.Linear(1 << 20, 1 << 20), optax.sgd(1), mean_square, batch)
    assert found.state_bytes > 4 << 40 > found.device_bytes
    assert not found.fits


def test_a_model_whose_sizes_are_still_to_be_inferred_says_what_to_pass():
    model, x = nn.LazyConv1d(2, 1), np.ones((2, 3, 4), np.float32)
    with pytest.raises(ex.ConfigError, match=r"weight.*jax\.eval_shape"):
        ex.estimate(model, optax.sgd(1), mean_square, x)
    sized = jax.eval_shape(lambda: model.init(KEY, x))
    assert ex.estimate(sized, optax.sgd(1), mean_square, x).state_bytes == 4 * 8 + 4 + 8


@pytest.mark.parametrize("topology", ["a100:8", "h100:12", "h100:0", "v5e", "v5e:4", "", 8])
def test_an_unknown_topology_lists_the_known_forms(topology):
    with pytest.raises(ex.ConfigError, match=r"Unknown topology.*h100:N.*v5e:4x4"):
        ex.virtual_devices(topology)


@pytest.mark.parametrize(("topology", "fix"), [("v5e:2x2", "jax.tpu."), ("h100:8", "jax-cuda13")])
def test_a_missing_compiler_says_how_to_install_it(monkeypatch, topology, fix):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ex.ConfigError, match=f"not installed.*pip install.*{fix}"):
        ex.virtual_devices(topology)
