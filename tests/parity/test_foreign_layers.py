"""Layers of Equinox and Flax train inside an embrax module as they do in their own library."""

import pickle
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.core import unfreeze

import embrax as ex
from embrax import nn
from tests.support import KEY, assert_close, new_state

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
OPTIMIZER = optax.sgd(0.1, momentum=0.9)
DENSE = linen.Sequential([linen.Dense(8), linen.relu, linen.Dense(4)])


class Wrapper(ex.Module):
    layer: Any = ex.param()
    call: Any

    def __call__(self, x):
        return self.call(self.layer, x)


def error(output):
    return ((output - 1) ** 2).mean()


def call_rows(layer, x):
    return jax.vmap(layer)(x)


def call_batch(layer, x):
    return layer(x)


def call_linen(variables, x):
    return DENSE.apply(variables, x)


def train_equinox(layer, steps):
    moments = OPTIMIZER.init(eqx.filter(layer, eqx.is_array))
    for _ in range(steps):
        grads = eqx.filter_grad(lambda m: error(call_rows(m, X)))(layer)
        updates, moments = OPTIMIZER.update(grads, moments)
        layer = eqx.apply_updates(layer, updates)
    return layer


def train_nnx(layer, steps):
    optimizer = nnx.Optimizer(layer, OPTIMIZER, wrt=nnx.Param)
    for _ in range(steps):
        optimizer.update(layer, nnx.grad(lambda m: error(m(X)))(layer))
    return layer


def train_linen(variables, steps):
    moments = OPTIMIZER.init(variables)
    for _ in range(steps):
        grads = jax.grad(lambda v: error(call_linen(v, X)))(variables)
        updates, moments = OPTIMIZER.update(grads, moments)
        variables = optax.apply_updates(variables, updates)
    return variables


LIBRARIES = {
    "equinox": (lambda key: eqx.nn.MLP(4, 4, 8, 1, key=key), call_rows, train_equinox),
    "nnx": (lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)), call_batch, train_nnx),
    "linen": (lambda key: DENSE.init(key, X), call_linen, train_linen),
}


def arrays(tree):
    return [x for x in jax.tree.leaves(unfreeze(tree)) if isinstance(x, jax.Array)]


@pytest.mark.parametrize("strategy", [None, ex.Synchronous(), ex.Sharded()])
@pytest.mark.parametrize("library", LIBRARIES)
def test_the_update_is_the_library_s_own_across_a_checkpoint(library, strategy, tmp_path):
    make, call, train = LIBRARIES[library]
    step = ex.make_train_step(lambda model, x: error(model(x)), strategy)
    state, _ = step(new_state(Wrapper(make(KEY), call), OPTIMIZER), X)
    ex.save_state(tmp_path / "state", state)
    fresh = new_state(Wrapper(make(jax.random.key(5)), call), OPTIMIZER)
    state, _ = step(ex.load_state(tmp_path / "state", fresh), X)
    assert_close(arrays(state.model.layer), arrays(train(make(KEY), 2)))


def test_paths_are_jax_s_key_paths():
    paths = [next(iter(ex.params(Wrapper(make(KEY), None)))) for make, _, _ in LIBRARIES.values()]
    assert paths == ["layer.layers.0.weight", "layer.bias.value", "layer.params.layers_0.kernel"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: eqx.nn.Linear(4, 4, key=KEY),
        lambda: nnx.Linear(4, 4, rngs=nnx.Rngs(0)),
        lambda: linen.Dense(4).bind(linen.Dense(4).init(KEY, X)),
        lambda: torch.nn.Linear(4, 4),
    ],
)
def test_a_container_refuses_another_library_s_layer(make):
    with pytest.raises(ex.ConfigError, match=r"Sequential\.layers\.1.*ex\.param\(\)"):
        nn.Sequential(nn.ReLU(), make())


def test_equinox_layers_pickle_and_stack():
    blocks = [Wrapper(eqx.nn.Linear(4, 4, key=k), call_rows) for k in jax.random.split(KEY)]
    stack = pickle.loads(pickle.dumps(nn.Stack(blocks)))
    assert jax.tree.structure(stack) == jax.tree.structure(nn.Stack(blocks))
    assert_close(stack(X), call_rows(blocks[1].layer, call_rows(blocks[0].layer, X)))


@pytest.mark.parametrize(
    "make", [lambda r: nnx.BatchNorm(4, rngs=r), lambda r: nnx.Dropout(0.5, rngs=r)]
)
def test_an_nnx_layer_whose_state_would_be_lost_is_refused(make):
    step = ex.make_train_step(lambda model, x: error(model(x)))
    model = nn.Sequential(nn.Linear(4, 4), Wrapper(make(nnx.Rngs(0)), call_batch)).init(KEY)
    with pytest.raises(ex.ConfigError, match=r"changed in place.*ex\.update_buffer"):
        step(new_state(model), X)


def test_nnx_statistics_are_kept_in_a_buffer():
    class Norm(ex.Module):
        graph: Any
        weights: Any = ex.param()
        statistics: Any = ex.buffer()

        def __call__(self, x):
            layer = nnx.merge(self.graph, self.weights, self.statistics)
            output = layer(x)
            ex.update_buffer(self, "statistics", nnx.state(layer, nnx.BatchStat))
            return output

    layer = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    output, model = jax.jit(ex.apply)(Norm(*nnx.split(layer, nnx.Param, nnx.BatchStat)), X)
    assert_close(output, layer(jnp.asarray(X)))
    assert_close(model.statistics, nnx.state(layer, nnx.BatchStat))
