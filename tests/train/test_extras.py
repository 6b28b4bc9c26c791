"""What a loss gets beside the batch, and what a step reports beside the loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close, batchnorm_net, examples, new_state, run_steps

STUDENT, TEACHER = (nn.Linear(3, 4).init(jax.random.key(seed)) for seed in (1, 2))
STRATEGIES = {
    "one": None,
    "pmap": ex.Synchronous(devices=2, engine="pmap"),
    "sharded": ex.Sharded(4),
    "asynchronous": ex.Asynchronous(1, devices=2),
    "local": ex.LocalSGD(1, 4),
}
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


def distil(model, batch, teacher, settings):
    shift = jax.random.normal(settings["key"], (4,))
    error = model(batch["x"]) - teacher(batch["x"]) - shift
    return settings["scale"] * (error**2).mean()


@pytest.mark.sampled
@every_strategy
def test_extras_are_whole_on_every_device_and_the_norms_are_the_whole_batch_s(strategy):
    batch, extra = examples(8), (TEACHER, {"scale": 0.5, "key": KEY})
    loss, grads = ex.value_and_grad(distil)(STUDENT, batch, *extra)
    if isinstance(strategy, ex.Sharded):
        extra = strategy.place(TEACHER), extra[1]
    report = "grad_norm", "param_norm", "update_norm"
    step = ex.make_train_step(distil, strategy, accumulate=2, report=report)
    state, metrics = step(new_state(STUDENT), batch, *extra)
    rate = 0 if isinstance(strategy, ex.Asynchronous) else 0.1
    new = {path: x - rate * grads[path] for path, x in ex.params(STUDENT).items()}
    assert_close(ex.params(state.model), new)
    norm = optax.tree.norm(grads)
    expected = [loss, norm, optax.tree.norm(new), rate * norm]
    assert_close([metrics[name] for name in ("loss", *report)], expected)


def test_a_new_value_of_an_extra_is_used_without_a_new_trace():
    traces = []

    def loss_fn(model, batch, teacher, scale):
        traces.append(scale)
        return scale * teacher.w * model(batch).mean()

    step, state = ex.make_train_step(loss_fn, ex.Synchronous()), new_state(Weight(jnp.ones(())))
    for w, scale in ((2.0, 1.0), (3.0, 1.0), (3.0, 5.0)):
        _, metrics = step(state, np.ones(4), Weight(jnp.float32(w)), scale)
        assert float(metrics["loss"]) == w * scale
    assert len(traces) == 1


def test_evaluate_fit_and_estimate_take_extras():
    extra, batches = (TEACHER, {"scale": 2.0, "key": KEY}), [examples(4)]
    expected = float(distil(STUDENT, batches[0], *extra))
    found = ex.evaluate(STUDENT, lambda *x: {"loss": distil(*x)}, batches, extra=extra)
    state = new_state(STUDENT, optax.sgd(0.0))
    result = ex.fit(state, distil, batches, 1, validation=batches, extra=extra, progress=False)
    assert_close([found["loss"], result.final_loss, *result.history["val_loss"]], [expected] * 3)
    assert ex.estimate(STUDENT, optax.sgd(1), distil, batches[0], ex.Sharded(), extra=extra).fits


@pytest.mark.parametrize("name", ["one", "pmap", "local"])
def test_the_loss_knows_the_step(name):
    def loss_fn(model, batch):
        return model(batch).mean(), {"at": ex.remat(lambda: ex.current_step(model))()}

    state, batches = new_state(Weight(jnp.ones(()))).replace(step=5), [np.ones(4)]
    options = {"strategy": STRATEGIES[name], "validation": batches, "progress": False}
    history = ex.fit(state, loss_fn, batches, steps=7, **options).history
    assert (history["at"], history["val_at"]) == ([5, 6], [6, 7])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((np.ones((8, 3)), TEACHER),), r"batch\[1\] is a model.*extra argument"),
        (((np.ones((4, 4)), nn.Linear(4, 4).init(KEY)),), r"batch\[1\] is a model"),
        (((np.ones((8, 3)), 0.5),), "is a scalar.*extra argument"),
        ((np.ones((8, 3)), {"mode": "soft"}), r"extra\[0\]\['mode'\] is a str"),
        ((np.ones((8, 3)), nn.Linear(3, 4)), "init"),
    ],
)
def test_what_would_be_split_or_cannot_be_passed_is_refused(arguments, message):
    step = ex.make_train_step(lambda model, *_: model.bias.sum(), ex.Synchronous())
    with pytest.raises(ex.EmbraxError, match=message):
        step(new_state(STUDENT), *arguments)


def test_mistaken_options_are_refused():
    with pytest.raises(ex.ConfigError, match=r"extra=\(value,\)"):
        ex.evaluate(STUDENT, distil, [examples(2)], extra=TEACHER)
    with pytest.raises(ex.ConfigError, match="grad_norm"):
        ex.make_train_step(distil, report=("gradient_norm",))
    with pytest.raises(ex.ConfigError, match="there is no step"):
        ex.evaluate(STUDENT, lambda m, _: {"at": ex.current_step(m)}, [examples(2)])


def test_a_vmapped_ensemble_trains_and_is_saved_as_its_members(tmp_path):
    def member(key):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 3))
        return ex.TrainState.create(model.init(key), optimizer, key)

    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch["x"]), batch["y"])

    optimizer, keys, batches = optax.sgd(0.1, 0.9), jax.random.split(KEY, 2), [examples(8)] * 2
    step, states = ex.make_train_step(loss_fn), jax.vmap(member)(keys)
    together = jax.vmap(step, (0, None))
    with pytest.raises(ex.ConfigError, match="leading axis of members"):
        step(states, batches[0])
    ex.save_state(tmp_path / "run", together(states, batches[0])[0])
    resumed = ex.load_state(tmp_path / "run", states)
    result = ex.fit(resumed, loader=batches, train_step=together, steps=2, progress=False)
    alone = [run_steps(step, member(key), batches) for key in keys]
    expected = jax.tree.map(lambda *x: np.stack(x), *(state.model for state, _ in alone))
    assert_close(result.state.model, expected)
    assert_close(result.final_loss, np.mean([metrics["loss"] for _, metrics in alone]))


def test_an_ensemble_inside_a_model_has_statistics_and_masks_of_its_own():
    members = jax.tree.map(lambda x: jnp.stack([x, x]), batchnorm_net(0.5))
    members = ex.replace(
        members, {"0.weight": members[0].weight * jnp.array([1, 2])[:, None, None]}
    )

    def loss_fn(model, batch):
        outputs = ex.vmap(lambda member: member(batch["x"]))(model)
        return outputs.mean(), {"gap": abs(outputs[0] - outputs[1]).mean()}

    batch = examples(8)
    state, metrics = ex.make_train_step(loss_fn, ex.Synchronous())(new_state(members), batch)
    means = 0.1 * np.einsum("mij,j->mi", members[0].weight, batch["x"].mean(0))
    assert_close(state.model[1].running_mean, means)
    assert metrics["gap"] > 0.1  # The norm makes the members alike, but for their masks.


def test_an_extra_may_be_closed_over_or_be_the_donated_model():
    step = ex.make_train_step(distil, ex.Synchronous(), donate=True)
    batch, settings = examples(8), {"scale": 1.0, "key": KEY}
    state, first = jax.jit(lambda state: step(state, batch, TEACHER, settings))(new_state(STUDENT))
    assert_close(step(new_state(STUDENT), batch, TEACHER, settings)[1], first)
    state, metrics = step(state, batch, state.model, settings)
    assert_close(metrics["loss"], (jax.random.normal(KEY, (4,)) ** 2).mean())
