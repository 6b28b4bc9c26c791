import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import utils
from embrax.nn.utils import parametrizations
from tests.support import KEY, assert_close, classify, examples, new_state, run_steps

X = examples(2)["x"]


class Gate(ex.Module):
    """A user's layer, with a generated constructor, a key to draw and a second method."""

    kernel: jax.Array = ex.param()
    noise: float = 0.0

    def __call__(self, x):
        return self.project(x) + self.noise * jax.random.normal(ex.next_key(self))

    def project(self, x):
        return x @ self.kernel.T


def largest_singular_value(weight):
    return np.linalg.norm(np.asarray(weight, np.float64), 2)


@pytest.mark.parametrize("norm", [utils.weight_norm, parametrizations.weight_norm])
def test_weight_norm_leaves_a_user_s_layer_its_outputs_methods_and_keys(norm):
    plain = Gate(X, noise=0.5)
    layer = pickle.loads(pickle.dumps(norm(plain, "kernel")))
    assert isinstance(layer, Gate)
    assert pickle.loads(pickle.dumps(type(layer))) is type(norm(plain, "kernel"))
    assert_close(layer.project(X), X @ X.T)
    assert_close(ex.apply(layer, X, rng=KEY)[0], ex.apply(plain, X, rng=KEY)[0])


@pytest.mark.parametrize("norm", [utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_starts_near_one(norm):
    layer = norm(Gate(5 * X), "kernel")
    assert largest_singular_value(layer.kernel) == pytest.approx(1, abs=1e-3)


def test_a_padding_row_stays_zero_and_has_a_finite_gradient():
    layer = utils.weight_norm(nn.Embedding(2, 3, padding_idx=0)).init(KEY)
    rows, pull = jax.vjp(jax.jit(lambda layer: layer(np.arange(2))), layer)
    assert (np.asarray(rows) == 0).tolist() == [[True] * 3, [False] * 3]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(pull(rows)))


def test_a_frozen_weight_and_eval_mode_survive_both_ways():
    plain = ex.freeze(nn.Linear(3, 2), "weight").init(KEY).eval()
    layer = parametrizations.spectral_norm(plain)
    assert list(ex.trainable(layer)) == ["bias"]
    assert not any(module.training for module in ex.modules(layer).values())
    back = utils.parametrize.remove_parametrizations(layer, "weight")
    assert jax.tree.structure(back) == jax.tree.structure(plain)


def test_capture_sees_one_call_and_decay_reaches_the_direction():
    model = nn.Sequential(utils.weight_norm(nn.Linear(3, 2))).init(KEY)
    output, inner = ex.capture(model, "0")(X)
    assert_close(inner, {"0": output})
    assert ex.decay_mask(model)["0.weight_v"]


@pytest.mark.slow
def test_half_precision_squares_are_summed_in_float32():
    weight = jnp.full((2, 3), 300, jnp.float16)  # Its square overflows.
    assert_close(utils.weight_norm(Gate(weight), "kernel").kernel, weight, 1e-3)
    assert_close(utils.spectral_norm(Gate(weight), "kernel").kernel, np.full((2, 3), 6**-0.5), 2e-3)


@pytest.mark.slow
def test_a_model_trains_alike_on_one_device_and_several_and_resumes(tmp_path):
    def build():
        blocks = [utils.spectral_norm(nn.Linear(3, 3)) for _ in range(2)]
        return nn.Sequential(nn.Stack(blocks), parametrizations.weight_norm(nn.Linear(3, 3)))

    model, batch = build().init(KEY), examples(8)
    model = ex.replace(model, {f"0.{i}.weight_u": np.eye(3, dtype="f4")[i] for i in range(2)})
    results = []
    for options in ({}, {"strategy": ex.Synchronous()}):
        step = ex.make_train_step(classify, **options)
        state, first = step(new_state(model, optax.sgd(0.2)), batch)
        for old, new in zip(jax.device_get(model[0]), state.model[0], strict=True):
            u = old.weight_orig @ old.weight_orig.T @ old.weight_u
            assert_close(new.weight_u, u / np.linalg.norm(u))
        state, last = run_steps(step, state, [batch] * 20)
        assert last["loss"] < 0.9 * first["loss"]
        results.append(ex.to_record(state.model))
    assert_close(*results, 1e-4)
    ex.save(state.model, tmp_path / "net.safetensors")
    assert_close(ex.load(build(), tmp_path / "net.safetensors").eval()(X), state.model.eval()(X))


@pytest.mark.parametrize("norm", [utils.weight_norm, parametrizations.spectral_norm])
def test_a_norm_gives_the_same_values_before_and_after_init(norm):
    before = pickle.loads(pickle.dumps(nn.Sequential(norm(nn.Linear(3, 2))))).init(KEY)
    after = norm(nn.Sequential(nn.Linear(3, 2)).init(KEY)[0])
    assert_close(before[0], after, 0)
