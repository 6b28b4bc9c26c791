"""Each strategy against a NumPy simulation of its rule, on least squares."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from embrax.core.tracing import as_program
from tests.support import KEY, Weight, assert_close, examples, new_state

START = np.array([1.0, -1.0, 0.5])
SIZES = [8, 8, 7, 2, 8, 8, 8]
BATCHES = [examples(rows, seed) for seed, rows in enumerate(SIZES)]


def loss(model, batch):
    return ((batch["x"] @ model.w - batch["y"]) ** 2).mean()


def gradient(w, batch, rows=slice(None)):
    x, y = batch["x"][rows], batch["y"][rows]
    return 2 * x.T @ (x @ w - y) / len(y)


def trajectory(strategy, accumulate=1, momentum=0.5):
    step, weights = ex.make_train_step(loss, strategy, accumulate), []
    state = new_state(Weight(START), optax.sgd(0.05, momentum))
    for batch in BATCHES:
        state, _ = step(state, batch)
        weights.append(state.model.w)
    return weights


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("strategy", "accumulate", "staleness", "factor"),
    [
        (ex.Synchronous(devices=4), 1, 0, 1),
        (ex.Synchronous("sum", 4), 1, 0, 4),
        (ex.Asynchronous(0, devices=4), 1, 0, 1),
        (ex.Asynchronous(1, "sum", 4), 2, 1, 4),
        (ex.Asynchronous(3, devices=4), 1, 3, 1),
    ],
)
@pytest.mark.parametrize("engine", ["jit", "pmap"])
def test_a_step_applies_the_gradient_of_so_many_steps_before(
    strategy, accumulate, staleness, factor, engine
):
    strategy = dataclasses.replace(strategy, engine=engine)
    w, velocity, queue, expected = START, 0, [], []
    for batch in BATCHES:
        queue.append(factor * gradient(w, batch))
        if len(queue) > staleness:
            velocity = 0.5 * velocity + queue.pop(0)
            w = w - 0.05 * velocity
        expected.append(w)
    assert_close(trajectory(strategy, accumulate), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("sync_every", "accumulate"), [(1, 1), (3, 1), (2, 2)])
def test_local_replicas_keep_their_own_momentum_and_average_on_schedule(sync_every, accumulate):
    w, velocity, expected = np.tile(START, (4, 1)), np.zeros((4, 3)), []
    for step, batch in enumerate(BATCHES, 1):
        slices = np.array_split(np.arange(len(batch["y"])), accumulate)
        for replica in range(4):
            rows = np.concatenate([np.array_split(part, 4)[replica] for part in slices])
            if len(rows):
                velocity[replica] = 0.5 * velocity[replica] + gradient(w[replica], batch, rows)
                w[replica] -= 0.05 * velocity[replica]
        if step % sync_every == 0:
            w[:] = w.mean(0)
        expected.append(w.mean(0))
    assert_close(trajectory(ex.LocalSGD(sync_every, 4), accumulate), expected)


def test_local_sgd_that_syncs_every_step_equals_synchronous():
    local, synchronous = (
        trajectory(x, momentum=None) for x in (ex.LocalSGD(1, 4), ex.Synchronous())
    )
    assert_close(local[:2], synchronous[:2])


def test_local_batchnorm_uses_each_replicas_own_statistics():
    x = np.array([[0.0], [2.0], [100.0], [104.0]])
    step = ex.make_train_step(lambda m, x: m(x).mean(), ex.LocalSGD(1, 2))
    model = step(new_state(nn.BatchNorm1d(1).init(KEY)), x)[0].model
    assert_close([model.running_mean[0], model.running_var[0]], [5.15, 0.9 + 0.1 * (2 + 8) / 2])


def replica_programs(strategy):
    """The bodies of the step's `shard_map`s, for a weight of 1,000 values."""
    step, state = (
        ex.make_train_step(lambda m, x: m(x).mean(), strategy),
        new_state(Weight(np.ones(1000))),
    )
    program, arguments = step.describe(state, np.ones((8, 1)), ())
    return program.trace(*arguments).jaxpr


def test_between_syncs_only_scalars_cross_devices():
    (mapped,) = (
        x for x in replica_programs(ex.LocalSGD(5)).eqns if x.primitive.name == "shard_map"
    )
    sent = [
        x.outvars[0].aval.size for x in mapped.params["jaxpr"].eqns if "psum" in x.primitive.name
    ]
    assert sent == [3]
    step = ex.make_train_step(loss, ex.LocalSGD(5))
    compiled = step.lower(new_state(Weight(START)), BATCHES[0]).compile().as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled)


def test_the_stale_sum_does_not_depend_on_this_steps_batch():
    jaxpr = replica_programs(ex.Asynchronous(1, engine="pmap"))
    from_batch, sums = {len(jaxpr.jaxpr.invars) - 1}, []
    for equation in as_program(jaxpr).equations:
        depends = bool(from_batch & set(equation.inputs))
        from_batch |= set(equation.outputs) if depends else set()
        if re.search(r"f32\[1000\] = psum", str(equation.params.get("jaxpr"))):
            sums.append(depends)
    assert sums == [False]


def test_a_lazy_model_is_initialised_in_its_shards_with_the_usual_values():
    model = ex.Sharded(4).place(nn.Linear(8, 3)).init(KEY)
    assert model.weight.addressable_shards[0].data.shape == (3, 2)
    assert_close(model, nn.Linear(8, 3).init(KEY), 0)


@pytest.mark.parametrize("first", [ex.LocalSGD(3, 4), ex.Asynchronous(1, devices=4)])
def test_a_strategy_that_cannot_go_on_from_a_slot_says_so(first):
    state, _ = ex.make_train_step(loss, first)(new_state(Weight(START)), BATCHES[0])
    for other in (None, ex.Synchronous(), ex.LocalSGD(3, 2), ex.Asynchronous(2, devices=4)):
        with pytest.raises(ex.ConfigError, match=rf"{type(first).__name__}.*state\.replace\(\)"):
            ex.make_train_step(loss, other)(state, BATCHES[1])
    w = np.asarray(state.model.w)
    moved, _ = ex.make_train_step(loss, ex.Synchronous(devices=2))(state.replace(), BATCHES[1])
    assert_close(moved.model.w, w - 0.1 * gradient(w, BATCHES[1]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ex.Synchronous(devices=99), "99 devices"),
        (lambda: ex.Sharded(jax.devices()[:1] * 2), "duplicates"),
        (lambda: ex.Sharded([]), "non-empty"),
        (lambda: ex.LocalSGD(0), "sync_every"),
        (lambda: ex.Asynchronous(-1), "staleness"),
        (lambda: ex.Synchronous("max"), "'sum', 'mean'"),
        (lambda: ex.Synchronous(engine="xla"), "'pmap', 'jit'"),
    ],
)
def test_bad_strategies_are_refused_at_construction(make, message):
    with pytest.raises(ex.ConfigError, match=message):
        make()
