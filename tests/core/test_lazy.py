import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close


def test_a_lazy_model_is_handled_without_allocating():
    def explode(key, shape, dtype):
        raise AssertionError("the initialiser ran")

    before = {id(array) for array in jax.live_arrays()}
    model = nn.Sequential(Weight(ex.lazy((10**6, 10**6), explode)), nn.BatchNorm1d(3))
    changed = ex.freeze(ex.cast(copy.deepcopy(model), jnp.bfloat16))
    assert "1000000" in repr(changed) + ex.summary(changed)
    assert ex.num_params(changed) == 10**12 + 6
    assert (changed[0].w.shape, changed[0].w.dtype) == ((10**6, 10**6), jnp.bfloat16)
    assert not ex.is_initialized(changed)
    assert {id(array) for array in jax.live_arrays()} <= before


def test_initialising_a_copy_leaves_the_original_lazy_and_keys_decide_values():
    lazy = nn.Linear(3, 3)
    first = copy.deepcopy(lazy).init(KEY)
    assert ex.is_initialized(first)
    assert not ex.is_initialized(lazy)
    assert_close(lazy.init(jax.random.PRNGKey(0)), first, 0)
    assert_close(copy.deepcopy(first), first, 0)
    assert not np.any(lazy.init(jax.random.key(1)).weight == first.weight)


def test_adding_a_layer_changes_no_other_layers_values():
    small = nn.ModuleDict({"a": nn.Linear(3, 3)}).init(KEY)
    large = nn.ModuleDict({"b": nn.Linear(3, 3), "a": nn.Linear(3, 3)}).init(KEY)
    assert_close(large["a"], small["a"], 0)
    assert not np.any(large["b"].weight == large["a"].weight)


def test_init_fills_only_what_is_left():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).init(KEY)
    again = ex.replace(model, {"1": nn.Linear(2, 5)}).init(jax.random.key(9))
    assert_close(again[0], model[0], 0)
    assert again[1].weight.shape == (5, 2)


def test_map_params_waits_for_init_and_leaves_the_original():
    ones, seen = Weight(ex.lazy((2,), nn.init.ones())), []
    twos = ex.map_params(ones, lambda path, x: seen.append(path) or 2 * x)
    assert not seen
    assert twos.init(KEY).w.tolist() == [2, 2]
    assert ones.init(KEY).w.tolist() == [1, 1]
    assert seen == ["w"]


def test_casting_and_moving_commute_with_init():
    lazy, device = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), jax.devices()[-1]
    early = ex.to_device(ex.cast(lazy, jnp.bfloat16), device).init(KEY)
    assert_close(early, ex.cast(lazy.init(KEY), jnp.bfloat16), 0)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(early))
    assert early[1].running_mean.dtype == jnp.bfloat16
    assert early[1].num_batches_tracked.dtype == jnp.float32


@pytest.mark.parametrize(
    "use",
    [
        lambda m: m(jnp.ones(2)),
        lambda m: ex.apply(m, jnp.ones(2)),
        lambda m: jax.jit(lambda m: m(jnp.ones(2)))(m),
        lambda m: jnp.ones(2) @ m[0].weight.T,
        lambda m: jnp.ones(2) + m[0].bias,
        lambda m: np.asarray(m[0].bias),
        lambda m: ex.grad(lambda m: 0.0)(m),
    ],
)
def test_computing_with_a_placeholder_says_to_init_or_load(use):
    with pytest.raises(ex.ConfigError, match=r"no values yet.*init.*load"):
        use(nn.Sequential(nn.Linear(2, 2)))


def test_a_lazy_layer_takes_its_size_from_an_example_and_keeps_earlier_edits():
    lazy = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Dropout(), nn.LazyLinear(2))
    edited = ex.cast(ex.freeze(lazy, "0"), jnp.float16).init(KEY, np.ones((1, 7)))
    plain = nn.Sequential(nn.Linear(7, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    expected = ex.cast(ex.freeze(plain, "0"), jnp.float16).init(KEY)
    assert jax.tree.structure(edited) == jax.tree.structure(expected)
    assert_close(edited, expected, 0)
    with pytest.raises(ex.ConfigError, match=r"0 LazyLinear.*example_input"):
        lazy.init(KEY)


def test_bad_keys_shapes_and_initialisers_are_refused():
    with pytest.raises(ex.ConfigError, match=r"jax\.random\.key"):
        nn.Linear(1, 1).init(0)
    with pytest.raises(ex.ConfigError, match="whole numbers"):
        ex.lazy((2.5,), nn.init.ones())
    with pytest.raises(ex.ShapeError, match=r"w: .*\(2,\).*\(3,\)"):
        Weight(ex.lazy((2,), lambda *_: jnp.ones(3))).init(KEY)
    with pytest.raises(ex.ConfigError, match="jax_enable_x64"):
        nn.Linear(1, 1, dtype=jnp.float64).init(KEY)
