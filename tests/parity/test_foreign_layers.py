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
from safetensors.torch import load_file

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


def loss_fn(model, x):
    return error(model(x))


class StepsTaken(ex.callbacks.Callback):
    count = 0

    def on_step(self, run):
        self.count += 1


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
    step = ex.make_train_step(loss_fn, strategy)
    state, _ = step(new_state(Wrapper(make(KEY), call), OPTIMIZER), X)
    ex.save_state(tmp_path / "state", state)
    fresh = new_state(Wrapper(make(jax.random.key(5)), call), OPTIMIZER)
    state, _ = step(ex.load_state(tmp_path / "state", fresh), X)
    assert_close(arrays(state.model.layer), arrays(train(make(KEY), 2)))


@pytest.mark.parametrize(
    ("format", "first", "second"),
    [("safetensors", None, ex.Sharded(4)), ("orbax", ex.Sharded(4), None)],
    ids=["safetensors", "orbax"],
)
@pytest.mark.parametrize("library", LIBRARIES)
def test_fit_resumes_to_the_library_s_own_weights(library, format, first, second, tmp_path):
    make, call, train = LIBRARIES[library]
    options = {"checkpoint_dir": tmp_path, "checkpoint_format": format, "progress": False}
    for epochs, strategy in [(2, first), (3, second)]:
        state, steps = new_state(Wrapper(make(KEY), call), OPTIMIZER), StepsTaken()
        result = ex.fit(
            state, loss_fn, [X], epochs, strategy=strategy, callbacks=[steps], **options
        )
    assert steps.count == 1
    assert_close(arrays(result.state.model.layer), arrays(train(make(KEY), 3)))
    if format == "safetensors":
        checkpoint = max(tmp_path.glob("step-*"))
        assert_close(ex.params(ex.load(state.model, checkpoint)), ex.params(result.state.model), 0)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_frozen_array_stays_and_the_others_get_the_library_s_update(library):
    make, call, train = LIBRARIES[library]
    model = ex.freeze(Wrapper(make(KEY), call), "*.bias*")
    state, _ = ex.make_train_step(loss_fn)(new_state(model, OPTIMIZER), X)
    before, after = ex.params(model), ex.params(Wrapper(train(make(KEY), 1), call))
    expected = {path: (before if "bias" in path else after)[path] for path in before}
    assert_close(dict(ex.params(state.model)), expected)
    assert list(state.opt_state[0].trace) == [path for path in before if "bias" not in path]


@pytest.mark.parametrize("library", LIBRARIES)
def test_arrays_are_cast_sharded_saved_and_loaded_by_path(library, tmp_path):
    make, call, _ = LIBRARIES[library]
    model = ex.cast(Wrapper(make(KEY), call), jnp.bfloat16, keep=["*.bias*"])
    assert {(x.ndim, x.dtype.name) for x in arrays(model.layer)} == {
        (1, "float32"),
        (2, "bfloat16"),
    }

    ex.save(model, tmp_path / "model.safetensors")
    assert set(load_file(tmp_path / "model.safetensors")) == set(ex.params(model))
    matrix = next(path for path, x in ex.params(model).items() if x.ndim == 2)
    strategy = ex.Sharded(4, tensor=4, rules={matrix: 1})
    other = strategy.place(Wrapper(make(jax.random.key(5)), call))
    loaded = ex.load(other, tmp_path / "model.safetensors")
    assert_close(arrays(loaded.layer), arrays(model.layer), 0)
    rows, columns = ex.params(loaded)[matrix].shape
    assert ex.params(loaded)[matrix].addressable_shards[3].data.shape == (rows, columns // 4)
    assert type(loaded.layer) is type(model.layer)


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
    step = ex.make_train_step(loss_fn)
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
