import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn

KEY = jax.random.key(0)
X = jnp.asarray(np.random.default_rng(0).standard_normal((8, 70), np.float32))
BITS = pytest.mark.parametrize("bits", [8, 4])


def net():
    return nn.Sequential(nn.Linear(70, 64), nn.Tanh(), nn.Linear(64, 4)).init(KEY)


def size(model):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model))


@pytest.mark.parametrize(("bits", "error"), [(8, 0.008), (4, 0.085)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_weights_of_any_scale_come_back_close(bits, error, dtype):
    rows = np.random.default_rng(1).standard_normal((4, 700)) * [[0], [1e-3], [1], [1e4]]
    layer = ex.replace(nn.Linear(700, 4, bias=False), {"weight": jnp.asarray(rows, dtype)})
    back = nn.quantize(layer, bits=bits).weight
    assert back.dtype == dtype
    rows = np.asarray(layer.weight, float)
    lost = np.linalg.norm(np.asarray(back, float) - rows, axis=1)
    assert (lost <= 1.1 * error * np.linalg.norm(rows, axis=1)).all()


@pytest.mark.parametrize(("bits", "share"), [(8, 0.51), (4, 0.27)])
def test_a_lazy_layer_has_its_final_size(bits, share):
    layer = nn.Linear(1024, 256, bias=False, dtype=jnp.bfloat16)
    assert size(nn.quantize(layer, bits=bits)) <= share * size(layer)


def test_quantising_before_or_after_init_gives_the_same():
    early = nn.quantize(nn.Linear(70, 3), bits=4).init(KEY)
    np.testing.assert_array_equal(early(X), nn.quantize(nn.Linear(70, 3).init(KEY), bits=4)(X))


@BITS
def test_values_and_derivatives_are_those_of_the_expanded_weight(bits):
    layer = nn.quantize(net(), "0", bits=bits)[0]
    weight, bias = np.asarray(layer.weight), np.asarray(layer.bias)

    @jax.jit
    def everything(fn):
        def total(x):
            return jnp.sin(fn(x)).sum()

        second = jax.grad(lambda x: (jax.grad(total)(x) ** 2).sum())
        return fn(X), jax.vmap(jax.grad(total))(X), jax.jvp(fn, (X,), (X,))[1], second(X)

    plain = jax.tree_util.Partial(lambda x: x @ weight.T + bias)
    for ours, expected in zip(everything(layer), everything(plain), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize(
    "strategy",
    [ex.Synchronous(engine="pmap"), ex.Sharded(tensor=2, rules={"0.weight": 1})],
    ids=["pmap", "sharded"],
)
def test_adapters_train_as_on_the_expanded_weights(strategy):
    def trained(base, strategy):
        state = ex.TrainState.create(nn.add_lora(base, rank=2).init(KEY), optax.sgd(1), KEY)
        step = ex.make_train_step(lambda model, x: (model(x) ** 2).mean(), strategy)
        return step(step(state, X)[0], X)[0].model

    small = nn.quantize(net(), bits=4)
    ours, expected = trained(small, strategy), trained(nn.dequantize(small), None)
    for path, value in ex.trainable(expected).items():
        np.testing.assert_allclose(ex.trainable(ours)[path], value, atol=1e-6)
    np.testing.assert_allclose(nn.merge_lora(ours)(X), expected(X), atol=1e-5)


@BITS
def test_it_saves_loads_into_a_lazy_model_and_pickles(bits, tmp_path):
    model = nn.quantize(net(), bits=bits)
    ex.save(model, tmp_path / "file")
    lazy = nn.quantize(nn.Sequential(nn.Linear(70, 64), nn.Tanh(), nn.Linear(64, 4)), bits=bits)
    for copy in (ex.load(lazy, tmp_path / "file"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy(X), model(X))
    with pytest.raises(ex.RecordError, match=r"0\.codes"):
        ex.load(net(), tmp_path / "file")


@pytest.mark.parametrize("container", [nn.Sequential, lambda *blocks: nn.Stack(blocks)])
def test_a_step_never_holds_all_the_expanded_weights(container):
    blocks = (nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(20))
    base = container(*blocks)
    model = nn.add_lora(nn.quantize(base, bits=4), rank=1)
    found = ex.estimate(model, optax.sgd(1), lambda m, x: m(x).sum(), jnp.ones((2, 512)))
    assert found.temporary_bytes < 0.2 * size(base)


def test_a_tied_weight_is_left_alone_unless_it_is_named():
    layers = {"words": nn.Embedding(5, 8), "inner": nn.Linear(8, 8), "head": nn.Linear(8, 5)}
    model = ex.tie(nn.Sequential(layers), "head.weight", to="words.weight").init(KEY)
    assert list(ex.buffers(nn.quantize(model))) == ["inner.codes", "inner.scale"]
    named = nn.quantize(model, "head")
    np.testing.assert_array_equal(named.words.weight, model.words.weight)
    np.testing.assert_allclose(named.head.weight, model.words.weight, atol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.quantize(net(), bits=2), "bits must be 8 or 4"),
        (lambda: nn.quantize(net(), "1"), "matches no Linear"),
        (lambda: nn.quantize(nn.utils.weight_norm(nn.Linear(2, 2))), "plain nn.Linear"),
        (lambda: nn.quantize(nn.LazyLinear(2)), "input size"),
        (lambda: nn.quantize(ex.map_params(net(), lambda _, x: x / 0)), "quantise 0: .* NaN"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises(ex.ConfigError, match=message):
        call()
