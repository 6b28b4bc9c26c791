import copy
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import embrax as ex
from embrax import nn

KEY = jax.random.key(0)


def data(rows, features=3):
    return np.random.default_rng(rows).normal(size=(rows, features)).astype(np.float32)


def assert_close(actual, expected):
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="module")
def linear():
    return nn.Linear(3, 2).init(KEY)


@pytest.fixture(scope="module")
def noisy():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)).init(KEY)


@pytest.mark.parametrize("rows", [0, 1, 6, 7, 8])
def test_the_output_is_the_modules_for_any_batch_size(linear, rows):
    model, x = ex.DataParallel(linear, 4), data(rows)
    expected = x @ np.asarray(linear.weight).T + np.asarray(linear.bias)
    assert model.num_devices == 4
    assert_close(model(x), expected)
    assert_close(jax.jit(lambda model, x: model(x))(model, x), expected)


@pytest.mark.parametrize("rows", [64, 63, 62])
def test_each_device_does_a_quarter_of_the_work(rows):
    def flops(model):
        compiled = jax.jit(lambda model, x: model(x)).lower(model, data(rows, 32)).compile()
        return compiled.cost_analysis()["flops"]

    layer = nn.Linear(32, 32).init(KEY)
    assert flops(ex.DataParallel(layer, 4)) < 0.3 * flops(layer)


@pytest.mark.parametrize("rows", [8, 7])
def test_an_eager_call_splits_the_rows_too(rows):
    shardings = []

    class Spy(ex.Module):
        def __call__(self, x):
            jax.debug.inspect_array_sharding(x, callback=shardings.append)
            return x * 2

    ex.DataParallel(Spy(), 4)(data(rows))
    ex.DataParallel(Spy(), 4, dim=1)(data(rows).T)
    assert [sharding.shard_shape((8, 8)) for sharding in shardings] == [(2, 8), (8, 2)]


@pytest.mark.parametrize("rows", [4, 3])
def test_inputs_and_outputs_may_be_any_pytree(linear, rows):
    class Mixed(ex.Module):
        layer: nn.Linear

        def __call__(self, batch, shift, *, mode, scale):
            y = self.layer(batch["x"]) * batch["w"][0][:, None] + shift
            return {"rows": y * scale if mode == "scaled" else y, "total": y.sum()}

    args = ({"x": data(rows), "w": [np.arange(rows)]}, np.float32([1, 2]))
    module = Mixed(linear)
    output = ex.DataParallel(module)(*args, mode="scaled", scale=3)
    assert_close(output, module(*args, mode="scaled", scale=3))


def test_a_forward_pass_that_branches_on_values_works_eagerly():
    class Branchy(ex.Module):
        def __call__(self, x):
            return x if x.sum() > 0 else -x

    for rows in (3, 4):
        assert ex.DataParallel(Branchy())(-np.ones(rows)).tolist() == [1] * rows


@pytest.mark.sampled
@pytest.mark.parametrize(("rows", "wrap"), [(8, jax.jit), (7, jax.jit), (4, None), (2, None)])
def test_training_gives_the_one_device_answer(noisy, rows, wrap):
    def loss(model, x):
        y, model = ex.apply(model, x, rng=KEY)
        return (y * np.arange(y.size).reshape(y.shape)).mean(), (y, ex.buffers(model))

    step = ex.value_and_grad(loss, has_aux=True)
    actual = (wrap(step) if wrap else step)(ex.DataParallel(noisy), data(rows))
    assert_close(actual, jax.jit(step)(noisy, data(rows)))


@pytest.mark.parametrize("rows", [4, 3])
def test_model_and_input_may_start_on_any_device(linear, rows):
    devices, x = jax.devices(), data(rows)
    model = ex.DataParallel(ex.to_device(linear, devices[0]), devices[2:4])
    placed = jax.device_put(x, devices[1])
    assert model(placed).devices() == set(devices[2:4])
    grads, dx = jax.grad(lambda model, x: model(x).sum(), (0, 1))(model, placed)
    assert_close(grads.module.weight, np.tile(x.sum(0), (2, 1)))
    assert_close(dx, np.tile(np.asarray(linear.weight).sum(0), (rows, 1)))


def test_rows_that_share_a_factor_with_the_devices_cross_jit(noisy):
    def loss(model, x):
        return (ex.apply(model, x, rng=KEY)[0] ** 3).sum()

    everywhere = NamedSharding(Mesh(np.array(jax.devices()), ("all",)), PartitionSpec())
    model, x = ex.to_device(ex.DataParallel(noisy), everywhere), data(6)
    expected = jax.jit(jax.grad(loss, 1))(noisy, x)
    assert_close(jax.jit(jax.grad(loss, 1))(model, x), expected)
    assert_close(jax.grad(jax.jit(loss), 1)(model, x), expected)


def test_it_works_under_vmap_and_pmap(linear):
    model, x = ex.DataParallel(linear), data(12).reshape(3, 4, 3)
    for transform in (jax.vmap, jax.pmap):
        assert_close(transform(lambda x: model(x))(x), linear(x))


@pytest.mark.parametrize("engine", [None, "pmap", "jit"])
def test_it_trains_in_a_train_step(linear, engine):
    def weights(model, strategy):
        state = ex.TrainState.create(model, optax.sgd(0.1), KEY)
        step = ex.make_train_step(lambda model, x: (model(x) ** 2).mean(), strategy)
        for rows in (8, 6):
            state, _ = step(state, data(rows))
        return ex.params(state.model)

    strategy = engine and ex.Synchronous(engine=engine)
    assert_close(weights(ex.DataParallel(linear, 2), strategy), weights(linear, None))


def test_paths_values_and_records_are_the_modules(tmp_path):
    def build(wrap):
        return wrap(nn.Sequential(wrap(nn.Linear(3, 4)), nn.BatchNorm1d(4)))

    plain, wrapped = (build(wrap).init(KEY) for wrap in (lambda x: x, ex.DataParallel))
    assert list(ex.to_record(wrapped)) == list(ex.to_record(plain))
    chex.assert_trees_all_equal(ex.params(wrapped), ex.params(plain))
    ex.save(wrapped, tmp_path / "wrapped.safetensors")
    ex.save(plain, tmp_path / "plain.safetensors")
    for name, wrap in [("wrapped", lambda x: x), ("plain", ex.DataParallel)]:
        loaded = ex.load(build(wrap), tmp_path / f"{name}.safetensors")
        chex.assert_trees_all_equal(ex.params(loaded), ex.params(plain))


def test_edits_reach_the_module(noisy):
    model = ex.replace(ex.freeze(ex.DataParallel(noisy), "1"), {"0.bias": np.ones(4), "2.p": 0.25})
    assert list(ex.trainable(model)) == list(ex.trainable(model.module)) == ["0.weight", "0.bias"]
    assert (model.module[0].bias.tolist(), model.module[2].p) == ([1] * 4, 0.25)
    assert not model.eval().module[2].training
    assert model.eval().train().module[2].training


@pytest.mark.parametrize("tie_first", [False, True])
def test_ties_hold_through_it(tie_first):
    def tie(model):
        return ex.tie(model, "1.weight", to="0.weight")

    pair = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model = ex.DataParallel(tie(pair)) if tie_first else tie(ex.DataParallel(pair))
    model = ex.replace(model, {"1.weight": np.float32([[3]])})
    grads = jax.jit(ex.grad(lambda model: model(jnp.ones((4, 1))).mean()))(model)
    assert_close(grads, {"0.weight": np.float32([[6]])})
    assert list(ex.params(model.module)) == ["0.weight"]


def test_lazy_layers_take_their_size_through_it():
    model = ex.DataParallel(nn.LazyLinear(2)).init(KEY, data(5))
    assert model.module.weight.shape == (2, 3)


def test_copies_keep_their_devices_and_structure(linear):
    model = ex.DataParallel(linear, jax.devices()[1:3])
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert twin.devices == tuple(jax.devices()[1:3])
        assert jax.tree.structure(twin) == jax.tree.structure(model)


def test_mistakes_are_named(linear):
    for devices, match in [
        (99, "99 devices"),
        (0, "devices"),
        ([jax.devices()[0]] * 2, "duplicate"),
    ]:
        with pytest.raises(ex.ConfigError, match=match):
            ex.DataParallel(linear, devices)
    with pytest.raises(ex.ConfigError, match=r"takes an ex\.Module"):
        ex.DataParallel(jnp.tanh)
    with pytest.raises(ex.ConfigError, match="init"):
        ex.DataParallel(nn.Linear(3, 2))(data(4))
    with pytest.raises(ex.ShapeError, match=r"Linear.*3 input features.*\(5, 2\)"):
        ex.DataParallel(linear)(data(5, 2))
    with pytest.raises(ex.ShapeError, match="does not fit"):
        ex.DataParallel(linear)(np.full((4, 3), 2**40))
