"""What a state is made of, and changing it in mid-run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.support import (
    KEY,
    Weight,
    assert_close,
    batchnorm_net,
    classify,
    examples,
    new_state,
    run_steps,
)


def total(model, _):
    return sum(layer.w for layer in model)


def test_a_model_in_eval_mode_trains_only_if_that_is_meant():
    for model in (batchnorm_net(), ex.freeze(batchnorm_net(0.5), "1")):
        with pytest.raises(ex.ConfigError, match=r"eval mode.*model\.train\(\).*training=False"):
            new_state(model.eval())
    assert new_state(ex.freeze(batchnorm_net(), "1").eval()).step == 0
    state = ex.TrainState.create(batchnorm_net(0.5), optax.sgd(0.1), KEY, training=False)
    state, metrics = ex.make_train_step(classify)(state, examples(4))
    assert_close(metrics["loss"], classify(batchnorm_net().eval(), examples(4)))
    assert_close(ex.buffers(state.model), ex.buffers(batchnorm_net()), 0)


def test_any_pytree_of_modules_and_arrays_is_trained_and_saved(tmp_path):
    def loss(model, batch):
        return model["nu"] * classify(model["net"], batch)

    tree = {"net": nn.Linear(3, 3).init(KEY), "nu": jnp.float32(2)}
    state, _ = ex.make_train_step(loss)(new_state(tree), examples(4))
    expected = jax.tree.map(lambda w, g: w - 0.1 * g, tree, jax.grad(loss)(tree, examples(4)))
    ex.save_state(tmp_path / "run", state)
    assert_close(ex.load_state(tmp_path / "run", new_state(tree)).model, expected)
    ex.save(state.model, tmp_path / "model")
    assert_close([ex.load(tree, tmp_path / x) for x in ("model", "run")], [expected] * 2)


def test_unfreezing_keeps_the_schedule_and_the_moments():
    model = ex.freeze(nn.Sequential(*(Weight(jnp.zeros(())) for _ in range(4))), "1")
    step, optimizer = ex.make_train_step(total), optax.sgd(lambda count: count + 1.0, 0.5)
    state, _ = run_steps(step, new_state(model, optimizer), [None] * 2)
    state, _ = step(state.replace(model=ex.unfreeze(state.model)), None)
    assert [x.w for x in state.model][:2] == [-(1 + 2 * 1.5 + 3 * 1.75), -3]


def test_hyperparameters_are_set_by_replace_and_not_by_writing():
    state = new_state(
        nn.Sequential(Weight(jnp.zeros(()))), optax.inject_hyperparams(optax.sgd)(1.0)
    )
    step = ex.make_train_step(total)
    state, _ = step(step(state, None)[0].replace(hyperparams={"learning_rate": 10}), None)
    assert (state.model[0].w, len(step.traces)) == (-11, 1)
    with pytest.raises(ex.ConfigError, match=r"replace\(hyperparams"):
        state.opt_state.hyperparams["learning_rate"] = 0
    with pytest.raises(ex.ConfigError, match=r"no hyperparameter 'lr'.*learning_rate"):
        state.replace(hyperparams={"lr": 0})


def test_another_optimiser_takes_over_what_it_can():
    step = ex.make_train_step(total)
    state, _ = step(new_state(nn.Sequential(Weight(jnp.zeros(()))), optax.sgd(1.0, 0.5)), None)
    assert step(state.replace(optimizer=optax.sgd(2.0, 0.5)), None)[0].model[0].w == -4
    assert_close(step(state.replace(optimizer=optax.adam(0.5)), None)[0].model[0].w, -1.5)


@pytest.mark.parametrize("container", [lambda x: nn.Sequential(*x), nn.Stack])
def test_like_layers_keep_the_places_that_rules_give_them(container):
    model = container(nn.Linear(4, 4) for _ in range(4)).init(KEY)
    strategy = ex.Sharded(2, tensor=2, rules={"[02].weight": 0, "[13].weight": 1})
    x, loss = np.ones((4, 4), np.float32), lambda m, x: (m(x) ** 2).mean()
    state, _ = ex.make_train_step(loss, strategy)(new_state(model, optax.adam(0.1)), x)
    for layers in (ex.params(state.model), state.opt_state[0].mu):
        shapes = [layers[f"{i}.weight"].addressable_shards[0].data.shape for i in range(4)]
        assert shapes == [(2, 4), (4, 2)] * 2
    assert_close(
        state.model, ex.make_train_step(loss)(new_state(model, optax.adam(0.1)), x)[0].model
    )


def test_a_schedule_free_run_goes_on_from_its_result():
    state = new_state(nn.Linear(3, 3).init(KEY), optax.contrib.schedule_free_sgd(1.0))

    def fit(state, steps):
        return ex.fit(
            state, classify, [examples(4)], steps=steps, validation=[examples(4)], progress=False
        )

    first = fit(state, 3)
    assert_close(classify(first.state.model, examples(4)), first.history["val_loss"][-1])
    for given in (first.state, first.state.replace(model=first.state.model)):
        assert_close(fit(given, 5).state.model, fit(state, 5).state.model)
