"""The one-device answer, for every loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from tests.support import KEY, Weight, assert_close, new_state

MODEL = nn.ModuleDict({"fc": nn.Linear(4, 4), "norm": nn.BatchNorm1d(2)}).init(KEY)


def rows(count):
    rng = np.random.default_rng(count)
    labels = np.where(np.arange(count) % 5 > 2, -100, rng.integers(0, 4, count))
    labels[count // 2 :][:3] = -100
    return {"x": rng.normal(size=(count, 4)).astype(np.float32), "y": labels}


def summed(m, b):
    return F.mse_loss(m.fc(b["x"]), b["x"], reduction="sum")


def labelled(m, b, **options):
    return F.cross_entropy(m.fc(b["x"]), b["y"], **options)


def counted(b):
    return (b["y"] >= 0).sum()


def images(m, b):
    return m.fc(b["x"]).reshape(-1, 1, 2, 2)


def normalized(x):
    return jnp.sin(F.batch_norm(x, None, None, training=True) + 1).mean()


def scanned_norm(m, b):
    return ex.scan(lambda _, x: (None, jnp.sin(m.norm(x) + 1).mean()), None, images(m, b))[1].mean()


# Slices give the whole batch's answer for these, and so does either engine.
SLICED = {
    "sum": summed,
    "sum over rows": lambda m, b: summed(m, b) / len(b["x"]),
    "sum in a Mean": lambda m, b: ex.Mean(labelled(m, b, reduction="sum"), counted(b)),
    "sum over labels": lambda m, b: labelled(m, b, reduction="sum") / jnp.maximum(counted(b), 1),
    "ignored": labelled,
    "class weights": functools.partial(labelled, weight=np.float32([1, 2, 3, 4])),
    "jitted": jax.jit(lambda m, b: 0.5 * labelled(m, b) + 0.1 * summed(m, b)),
    "remat": lambda m, b: ex.remat(labelled)(m, b),
    "scanned": lambda m, b: ex.scan(
        lambda h, k: (jnp.tanh(m.fc(h)), k * labelled(m, b | {"x": h}) + summed(m, b)),
        b["x"],
        jnp.arange(3.0),
    )[1].mean(),
    "branched": lambda m, b: ex.cond(m.fc.bias[0] < 9, labelled, summed, m, b),
    "fused": lambda m, b: F.linear_cross_entropy(b["x"], m.fc.weight, b["y"]),
    "penalty": lambda m, b: labelled(m, b) + F.mse_loss(m.fc.bias, jnp.ones(4), reduction="sum"),
    "vmap": lambda m, b: jax.vmap(summed, (None, 0))(m, b).mean(),
    "vmap of norm": lambda m, b: jax.vmap(normalized)(images(m, b)).mean(),
    "scan of norm": scanned_norm,
}
# Either engine gives it for these, slice by slice.
BUILT_IN = {"norm": lambda m, b: jnp.sin(m.norm(images(m, b)[:, 0]) + 1).mean()}
# These have no parts: either engine takes the whole batch, and slices refuse them.
COUPLED = {
    "own sum": lambda m, b: jnp.sin(m.fc(b["x"])).sum(),
    "ratio": lambda m, b: (m.fc(b["x"]) ** 2).sum() / jnp.exp(m.fc(b["x"])).sum(),
    "contrastive": lambda m, b: F.cross_entropy(m.fc(b["x"]) @ b["x"].T, jnp.arange(len(b["x"]))),
    "scan": lambda m, b: jax.lax.scan(lambda h, x: (jnp.tanh(m.fc(h + x)), h), b["x"][0], b["x"])[
        1
    ],
}
LOSSES = SLICED | BUILT_IN | COUPLED
EXACT = {
    "synchronous": ex.Synchronous,
    "sharded": ex.Sharded,
    "asynchronous": functools.partial(ex.Asynchronous, 0),
    "tensor": lambda devices, **x: ex.Sharded(4, tensor=2, rules={"fc": 0}, **x),
    "replicas": lambda devices, **x: ex.Sharded(4, replicas=2, **x),
}


def one_device(loss_fn, batch, slices=1):
    """The loss and the model after SGD, from `apply` and `grad` alone."""

    def scalar(model, batch):
        loss, model = ex.apply(model, batch, method=loss_fn)
        return loss.value if isinstance(loss, ex.Mean) else loss.mean(), model

    both, count = jax.jit(ex.value_and_grad(scalar, has_aux=True)), len(batch["y"])
    model, total, new = MODEL, 0, jax.device_get(ex.trainable(MODEL))
    for part in np.array_split(np.arange(count), slices):
        (loss, model), grads = both(model, {name: x[part] for name, x in batch.items()})
        total += np.asarray(loss) * len(part) / count
        new = {k: x - 0.1 * np.asarray(grads[k]) * len(part) / count for k, x in new.items()}
    return total, ex.replace(model, new)


def stepped(loss_fn, batch, *options):
    state, metrics = ex.make_train_step(loss_fn, *options)(new_state(MODEL), batch)
    return metrics["loss"], state.model


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.sampled_from(list(LOSSES)),
    st.sampled_from([6, 7, 12, 13, 16, 24]),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from(list(EXACT)),
    st.sampled_from([{}, {"engine": "pmap"}]),
)
@example("contrastive", 16, 4, 1, "synchronous", {})
@example("ratio", 16, 4, 1, "sharded", {})
@example("own sum", 16, 4, 2, "asynchronous", {})
@example("scan", 12, 4, 1, "tensor", {})
@example("scan", 12, 4, 1, "synchronous", {"engine": "pmap"})
@example("norm", 16, 4, 2, "sharded", {"engine": "pmap"})
def test_any_exact_strategy_gives_the_one_device_loss_and_update(
    name, count, devices, accumulate, strategy, engine
):
    strategy = EXACT[strategy](devices=devices, **engine)
    if name in COUPLED and accumulate > 1:
        with pytest.raises(ex.ConfigError, match="not the average"):
            stepped(LOSSES[name], rows(count), strategy, accumulate)
        return
    expected = one_device(LOSSES[name], rows(count), 1 if name in SLICED else accumulate)
    assert_close(stepped(LOSSES[name], rows(count), strategy, accumulate), expected, 1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("name", SLICED)
def test_built_in_losses_are_exact_over_shards_and_slices(name):
    found = stepped(SLICED[name], rows(16), ex.Synchronous(devices=2, engine="pmap"), 2)
    assert_close(found, one_device(SLICED[name], rows(16)), 1e-4)


def test_a_slice_whose_labels_are_all_ignored_counts_for_nothing():
    batch = rows(4) | {"y": np.array([-100, -100, 1, 2])}
    assert_close(stepped(labelled, batch, None, 2), one_device(labelled, batch))


def test_a_summed_metric_counts_the_whole_batch_by_default():
    step = ex.make_train_step(lambda m, x: (m(x), {"hits": (x > 0).sum()}), ex.Synchronous())
    assert step(new_state(Weight(jnp.ones(()))), np.ones(16))[1]["hits"] == 16


@pytest.mark.parametrize("name", ["ignored", "norm", "stack"])
def test_the_pmap_engine_shows_the_loss_one_shard_where_that_is_exact(name):
    def stack(model, batch):
        return model.stack(images(model, batch)[:, 0]).mean()

    def loss(model, batch):
        return LOSSES.get(name, stack)(model, batch), {"rows": len(batch["x"])}

    model = nn.ModuleDict({**MODEL.layers, "stack": nn.Stack(nn.BatchNorm1d(2) for _ in "ab")})
    step = ex.make_train_step(loss, ex.Synchronous(engine="pmap"))
    assert step(new_state(model.init(KEY)), rows(16))[1]["rows"] == 4


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["ignored", "norm", "sum"])
@pytest.mark.parametrize("transform", ["pmap", "shard_map"])
def test_a_step_under_the_user_s_own_pmap_reduces_its_gradients(name, transform):
    step, state = ex.make_train_step(LOSSES[name]), new_state(MODEL)
    if transform == "pmap":
        mapped = jax.pmap(step, ex.REPLICA_AXIS)
        states, metrics = mapped(ex.replicate(state), ex.split_batch(rows(16), 4))
        ex.check_replicas(states)
        state, metrics = ex.unreplicate((states, metrics))
    else:
        specs = {"in_specs": (P(), P(ex.REPLICA_AXIS)), "out_specs": P()}
        mapped = jax.shard_map(step, mesh=Mesh(jax.devices(), ex.REPLICA_AXIS), **specs)
        state, metrics = jax.jit(mapped)(state, rows(16))
    assert_close((metrics["loss"], state.model), one_device(LOSSES[name], rows(16)))


@pytest.mark.parametrize(
    "options",
    [{"autocast": "float16"}, {"strategy": ex.LocalSGD(2)}, {"strategy": ex.Asynchronous()}],
)
def test_a_scan_over_a_fresh_state_says_what_to_call_first(options):
    step = ex.make_train_step(lambda m, x: m(x).mean(), **options)
    state, batches = new_state(Weight(jnp.ones(()))), np.ones((3, 4), np.float32)
    with pytest.raises(ex.ConfigError, match=r"state = step\.prepare\(state\)"):
        jax.lax.scan(step, state, batches)
    scanned, _ = jax.lax.scan(step, step.prepare(state), batches)
    for batch in batches:
        state, _ = jax.jit(step)(state, batch)
    assert_close(scanned, state)
    assert state.model.w < 1


def test_a_strategy_says_when_it_undoes_a_sharding_made_by_hand():
    by_hand = NamedSharding(Mesh(jax.devices(), "model"), P("model"))
    model = ex.replace(MODEL, {"fc.weight": jax.device_put(MODEL.fc.weight, by_hand)})
    with pytest.warns(ex.EmbraxWarning, match=r"fc\.weight has the sharding.*pass no strategy"):
        ex.make_train_step(summed, ex.Synchronous())(new_state(model), rows(8))
    with pytest.warns(ex.EmbraxWarning, match=r"fc\.weight has the sharding"):
        ex.evaluate(model, lambda m, b: {"sum": summed(m, b)}, [rows(8)], ex.Synchronous())
    kept, _ = ex.make_train_step(summed)(new_state(model), rows(8))
    assert kept.model.fc.weight.sharding.spec == P("model")
    ex.make_train_step(summed, ex.Synchronous())(new_state(ex.Sharded().place(MODEL)), rows(8))


def test_validation_counts_by_labels_and_a_batch_without_any_counts_for_nothing():
    def metrics(model, batch):
        return {"plain": labelled(model, batch), "scaled": 2 * labelled(model, batch)}

    batch, empty = rows(16), rows(4) | {"y": np.full(4, -100)}
    whole = float(labelled(MODEL, batch))
    assert_close(ex.evaluate(MODEL, metrics, [empty, batch]), {"plain": whole, "scaled": 2 * whole})
    assert_close(ex.evaluate(MODEL, metrics, ex.DataLoader(batch, 3))["plain"], whole)
    result = ex.fit(
        new_state(MODEL), summed, [batch], 1, validation=[empty, batch], metric_fn=metrics
    )
    assert_close(result.history["val_plain"], [labelled(result.state.model, batch)])


@pytest.mark.slow
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.Linear])
def test_a_batch_that_comes_after_time_is_never_gathered(layer):
    def loss(model, x):
        return jax.tree.leaves(model(x.swapaxes(0, 1)))[0] ** 2

    model, x = layer(4, 4).init(KEY), jax.random.normal(KEY, (8, 5, 4))
    together, alone = (ex.make_train_step(loss, each) for each in (ex.Synchronous(), None))
    assert "all-gather" not in together.lower(new_state(model), x).compile().as_text()
    assert_close(*(step(new_state(model), x)[0].model for step in (together, alone)))
