import jax
import jax.numpy as jnp
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close, new_state


def pair():
    return nn.ModuleDict({"a": Weight(jnp.array(1.0)), "b": Weight(jnp.array(7.0))})


def tied():
    return ex.tie(pair(), "b.w", to="a.w")


def loss(model):
    return model["a"](2.0) + model["b"](3.0)


def test_freezing_removes_a_gradient_and_unfreezing_brings_it_back():
    frozen = ex.freeze(pair(), "a")
    assert ex.grad(loss)(frozen) == {"b.w": 3}
    assert jax.grad(loss)(frozen)["a"].w == 0
    assert ex.grad(loss)(ex.unfreeze(frozen)) == {"a.w": 2, "b.w": 3}
    assert ex.trainable(ex.freeze(pair())) == {}


def test_patterns_are_globs_over_whole_paths():
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1)), *(nn.Linear(1, 1) for _ in range(10)))
    assert set(ex.params(model)) - set(ex.trainable(ex.freeze(model, "1"))) == {
        "1.weight",
        "1.bias",
    }
    assert all(path.endswith("weight") for path in ex.trainable(ex.freeze(model, "*.bias")))
    with pytest.raises(ex.ConfigError, match=r"matches no.*nearest paths.*0\.0\.weight"):
        ex.freeze(model, "0.0.wieght")


def test_a_tied_weight_is_one_leaf_with_the_summed_gradient():
    model = tied()
    assert (len(jax.tree.leaves(model)), ex.num_params(model)) == (1, 1)
    assert ex.grad(loss)(model) == {"a.w": 5}
    assert jax.grad(loss)(model)["b"].w == 5
    state, _ = ex.make_train_step(lambda m, _: loss(m))(
        new_state(model, optax.sgd(0.1)), jnp.ones(1)
    )
    assert_close([state.model["a"].w, state.model["b"].w], [0.5, 0.5])


def test_the_reading_end_of_a_tie_is_whole_when_taken_out():
    assert jax.jit(lambda m: m(3.0))(tied()["b"]) == 3
    assert jax.grad(loss)(ex.freeze(tied(), "b"))["a"].w == 0


def test_ties_chain_and_survive_nesting():
    outer = nn.ModuleDict({"inner": tied(), "c": Weight(jnp.array(4.0))})
    model = ex.tie(outer, "inner.a.w", to="c.w")
    assert list(ex.params(model)) == ["c.w"]
    assert model["inner"]["b"].w == 4
    assert ex.grad(lambda m: loss(m["inner"]))(model) == {"c.w": 5}


def test_tying_modules_ties_their_parameters():
    model = ex.tie(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "1", to="0").init(KEY)
    assert ex.num_params(model) == 6
    assert_close(model[1], model[0], 0)


def test_bad_ties_are_refused():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2), nn.BatchNorm1d(2))
    with pytest.raises(ex.ShapeError, match=r"\(2, 3\).*\(3, 2\)"):
        ex.tie(model, "1.weight", to="0.weight")
    with pytest.raises(ex.ConfigError, match="buffer"):
        ex.tie(model, "2.running_mean", to="1.bias")
    with pytest.raises(ex.ConfigError, match="nearest"):
        ex.tie(model, "1.weights", to="0.weight")


def test_replace_sets_leaves_submodules_and_static_values():
    model = ex.freeze(nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5), nn.ReLU()).init(KEY))
    changes = {"0.weight": jnp.eye(2), "0.bias": None, "1.p": 0.25, "2": nn.Linear(2, 1)}
    new = ex.replace(model, changes)
    assert (new[0].weight.tolist(), new[0].bias, new[1].p) == ([[1, 0], [0, 1]], None, 0.25)
    assert list(ex.trainable(new)) == ["2.weight", "2.bias"]
    assert model[1].p == 0.5


def test_replace_keeps_a_tie_until_its_reader_is_replaced():
    for path in ("a.w", "b.w"):
        assert loss(ex.replace(tied(), {path: jnp.array(2.0)})) == 10
    assert loss(ex.replace(tied(), {"a": Weight(jnp.array(2.0))})) == 10
    assert ex.params(ex.replace(tied(), {"b": Weight(jnp.array(2.0))})) == {"a.w": 1, "b.w": 2}
    with pytest.raises(ex.ConfigError, match="would be gone"):
        ex.replace(tied(), {"a": nn.ReLU()})
    with pytest.raises(ex.ShapeError, match="tied"):
        ex.replace(tied(), {"a": Weight(jnp.ones(3))})


def test_replace_refuses_unknown_overlapping_and_shared_targets():
    model = pair()
    with pytest.raises(ex.ConfigError, match=r"nothing at 'a\.v'.*a\.w"):
        ex.replace(model, {"a.v": 1})
    with pytest.raises(ex.ConfigError, match="two calls"):
        ex.replace(model, {"a": nn.ReLU(), "a.w": jnp.ones(())})
    with pytest.raises(ex.ConfigError, match=r"ex\.tie"):
        ex.replace(model, {"b": model["a"]})


def test_a_class_can_tie_its_own_fields():
    class Both(ex.Module):
        a: nn.Linear
        b: nn.Linear

        def __init__(self):
            self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
            ex.tie(self, "b.weight", to="a.weight")

    model = Both().init(KEY)
    assert ex.num_params(model) == 8
    assert model.b.weight is model.a.weight
