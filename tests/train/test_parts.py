"""A scalar of the user's is combined over slices, shards and batches rightly, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from tests.support import KEY, assert_close, classify, examples, new_state, regress

MODEL, DATA = nn.Linear(3, 3).init(KEY), examples(16)


def errors(model, batch):
    return (model(batch["x"])[:, 0] - batch["y"]) ** 2


def masked(model, batch):
    mask = batch["y"] > 0
    return (errors(model, batch) * mask).sum() / jnp.maximum(mask.sum(), 1)


def contrastive(model, batch):
    return F.cross_entropy(model(batch["x"]) @ batch["x"].T, jnp.arange(len(batch["x"])))


SUMS = {
    "count": lambda m, b: (m(b["x"]).argmax(-1) == b["y"]).sum(),
    "own sum": lambda m, b: errors(m, b).sum(),
    "built-in sum": lambda m, b: F.cross_entropy(m(b["x"]), b["y"], reduction="sum"),
}
NEITHER = {"masked": masked, "contrastive": contrastive, "root": lambda *x: regress(*x) ** 0.5}
MEANS = {
    "mean": regress,
    "penalised": lambda m, b: classify(m, b) + 0.1 * (m.weight**2).sum(),
    "ignored labels": lambda m, b: 2 * F.cross_entropy(m(b["x"]), b["y"], ignore_index=0),
}


@pytest.mark.parametrize("name", SUMS | MEANS)
def test_an_evaluation_gives_the_whole_data_s_sum_or_mean(name):
    fn = (SUMS | MEANS)[name]
    found = ex.evaluate(MODEL, lambda *x: {"it": fn(*x)}, ex.DataLoader(DATA, 5))
    assert_close(found["it"], fn(MODEL, DATA))


@pytest.mark.parametrize("name", NEITHER)
def test_an_evaluation_refuses_what_is_neither_unless_it_has_one_batch(name):
    def metric_fn(model, batch):
        return {"it": NEITHER[name](model, batch)}

    with pytest.raises(ex.ConfigError, match=r"'it'.*ex\.Mean.*ex\.Sum.*ex\.chunked"):
        ex.evaluate(MODEL, metric_fn, ex.DataLoader(DATA, 5))
    assert_close(ex.evaluate(MODEL, metric_fn, [DATA]), metric_fn(MODEL, DATA))


def by_hand(loss):
    return jax.tree.map(lambda w, g: w - 0.1 * g, MODEL, jax.grad(loss)(MODEL, DATA))


LOSSES = {"own sum": SUMS["own sum"], **NEITHER}


@pytest.mark.parametrize("name", LOSSES)
def test_slices_refuse_it_and_shards_take_the_whole_batch(name):
    with pytest.raises(ex.ConfigError, match=r"accumulate=4.*ex\.Mean"):
        ex.make_train_step(LOSSES[name], accumulate=4)(new_state(MODEL), DATA)
    step = ex.make_train_step(LOSSES[name], ex.Synchronous(engine="pmap"))
    assert_close(step(new_state(MODEL), DATA)[0].model, by_hand(LOSSES[name]))


@pytest.mark.parametrize("name", [*MEANS, "built-in sum"])
def test_slices_take_what_does_add_up(name):
    loss = (MEANS | SUMS)[name]
    assert_close(
        ex.make_train_step(loss, accumulate=3)(new_state(MODEL), DATA)[0].model, by_hand(loss)
    )


def test_a_random_mean_is_no_false_alarm():
    def noisy(model, batch):
        return (
            (model(batch["x"]) - jax.random.normal(ex.next_key(model), batch["x"].shape)) ** 2
        ).mean()

    assert ex.make_train_step(noisy, accumulate=2)(new_state(MODEL), DATA)[0].step == 1


@pytest.mark.parametrize("size", [4, 5, 99])
def test_a_contrastive_loss_in_chunks_is_exact(size):
    def loss(model, batch):
        return contrastive(ex.chunked(model, size), batch)

    assert_close(ex.make_train_step(loss)(new_state(MODEL), DATA)[0].model, by_hand(contrastive))


@pytest.mark.parametrize("strategy", [None, ex.Synchronous(devices=1)])
def test_any_pytree_is_a_batch_where_nothing_cuts_it(strategy):
    batch = {
        "inside": np.ones((5, 3), np.float32),
        "edge": np.ones((2, 3), np.float32),
        "scale": 2.0,
    }

    def loss(model, batch):
        return model(batch["inside"]).mean() + batch["scale"] * model(batch["edge"]).mean()

    assert_close(
        ex.make_train_step(loss, strategy)(new_state(MODEL), batch)[1]["loss"], loss(MODEL, batch)
    )
