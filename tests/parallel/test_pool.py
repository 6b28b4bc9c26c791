import gc
import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn

WAIT = 30


def echo(model, batch):
    return {"w": batch}


def gated(model, batch):
    """Waits for the event that it is given as a batch."""
    assert batch is None or batch.wait(WAIT)
    return {"w": np.float32(1)}


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("embrax-worker")]


def test_workers_run_at_once_each_on_its_own_device():
    barrier, seen = threading.Barrier(6), {}

    def grad_fn(model, batch):
        barrier.wait(WAIT)
        seen[int(batch)] = model.devices() | batch.devices() | jnp.zeros(1).devices()
        return {"w": model * batch}

    devices = jax.devices()[:4]
    with ex.WorkerPool(grad_fn, 6, devices) as pool:
        for worker in range(6):
            pool.submit(worker, f"id{worker}", jnp.float32(2), np.array(worker))
        results = [pool.receive(worker, WAIT) for worker in range(6)]
    assert [(name, g["w"].item()) for name, g in results] == [(f"id{i}", 2 * i) for i in range(6)]
    assert seen == {worker: {devices[worker % 4]} for worker in range(6)}


def test_a_timeout_names_worker_and_time_and_loses_nothing():
    gate = threading.Event()
    with ex.WorkerPool(gated, 2) as pool:
        pool.submit(1, 7, None, gate)
        with pytest.raises(ex.WorkerTimeout, match=r"worker 1 within 0\.01 seconds"):
            pool.receive(1, 0.01)
        with pytest.raises(TimeoutError, match="from worker 1 within"):
            next(pool.as_completed(0))
        with pytest.raises(ex.WorkerTimeout, match="worker 1"):
            pool.gradients(None, [None, None], timeout=0.01)
        gate.set()
        assert pool.receive(1)[0] == 7
        with pytest.raises(ex.ConfigError, match="wait forever"):
            pool.receive(1)


def test_an_exception_arrives_with_its_traceback_and_the_worker_lives_on():
    def fragile(model, batch):
        return {"w": 1 / batch}

    with ex.WorkerPool(fragile, 2) as pool:
        pool.submit(1, "bad", None, 0)
        with pytest.raises(ZeroDivisionError, match="worker 1, on batch 'bad'") as caught:
            pool.receive(1, WAIT)
        assert traceback.extract_tb(caught.tb)[-1].name == "fragile"
        with pytest.raises(ZeroDivisionError, match="worker 1, on batch 3"):
            pool.gradients(None, [1, 1, 1, 0])
        assert pool.gradients(None, [1, 2], "sum")["w"] == 1.5


def test_a_slow_worker_does_not_hold_up_the_rest():
    gate, order = threading.Event(), []
    with ex.WorkerPool(gated, 2) as pool:
        pool.submit(0, "slow", None, gate)
        pool.submit(1, 0, None, None)
        for worker, batch_id, _ in pool.as_completed(WAIT):
            order.append((worker, batch_id))
            if batch_id in (0, 1):
                pool.submit(1, batch_id + 1, None, None)
            else:
                gate.set()
    assert order == [(1, 0), (1, 1), (1, 2), (0, "slow")]


def test_closing_drops_queued_batches_and_stops_every_worker():
    started, gate, calls = threading.Event(), threading.Event(), []

    def grad_fn(model, batch):
        calls.append(started.set())
        return gated(model, gate)

    pool = ex.WorkerPool(grad_fn, 3)
    for batch_id in range(3):
        pool.submit(0, batch_id, None, None)
    assert started.wait(WAIT)
    with pytest.warns(UserWarning, match="still in grad_fn") as caught:
        pool.close(timeout=0.01)
    assert "Worker 0" in str(caught[0].message)
    gate.set()
    pool.close()
    assert (len(calls), workers()) == (1, [])
    with pytest.raises(ex.ConfigError, match="closed"):
        pool.submit(0, 0, None, None)


def test_a_forgotten_pool_stops_its_workers():
    pool = ex.WorkerPool(echo, 2)
    threads = workers()
    del pool
    gc.collect()
    for thread in threads:
        thread.join(WAIT)
    assert (len(threads), workers()) == (2, [])


def test_a_batch_is_taken_as_it_was_when_submitted():
    gate, batch = threading.Event(), np.ones(64, np.float32)
    with ex.WorkerPool(lambda model, batch: gate.wait(WAIT) and {"w": batch}, 1) as pool:
        pool.submit(0, 0, None, batch)
        batch[:] = 5
        gate.set()
        assert pool.receive(0, WAIT)[1]["w"].tolist() == [1] * 64


@pytest.mark.parametrize("count", [1, 3, 7])
def test_gradients_deals_round_robin_and_divides_by_the_workers(count):
    dealt = {}

    def grad_fn(model, batch):
        dealt[int(batch)] = batch.device
        return {"w": batch}

    batches = [np.array(i + 1, np.float32) for i in range(count)]
    with ex.WorkerPool(grad_fn, 3) as pool:
        assert pool.gradients(None, batches, "sum")["w"] == sum(batches)
        np.testing.assert_allclose(pool.gradients(None, iter(batches))["w"], sum(batches) / 3, 1e-6)
    assert dealt == {i + 1: jax.devices()[i % 3] for i in range(count)}


def test_a_workers_sum_does_not_overflow_float16():
    batches = [np.array(x, np.float16) for x in (40000, 0, 40000)]
    with ex.WorkerPool(echo, 2) as pool:
        mean = pool.gradients(None, batches)["w"]
    assert (mean.dtype, mean.item()) == (jnp.float16, 40000)


def test_workers_follow_the_callers_64_bit_setting(x64):
    with ex.WorkerPool(lambda model, batch: {"w": batch + 1}, 1) as pool:
        assert pool.gradients(None, [np.array(2.0**40)])["w"].item() == 2**40 + 1


def test_gradients_from_any_worker_update_a_state_on_any_device():
    def loss_fn(model, batch):
        return model(batch).sum()

    model = ex.replace(nn.Linear(1, 1, bias=False), {"weight": np.zeros((1, 1), np.float32)})
    model = ex.to_device(model, jax.devices()[3])
    state = ex.TrainState.create(model, optax.sgd(0.1), jax.random.key(0))
    batches = [np.float32([[1]]), np.float32([[3]])]
    with ex.WorkerPool(jax.jit(ex.grad(loss_fn)), 2) as pool:
        state = state.apply_gradients(pool.gradients(state.model, batches))
        np.testing.assert_allclose(state.model.weight, [[-0.2]], 1e-6)
        for worker, batch in enumerate(batches):
            pool.submit(worker, worker, state.model, batch)
        received = [grads for _, _, grads in pool.as_completed(WAIT)]
        for grads in [*received, pool.all_reduce(received, "sum")]:
            state = state.apply_gradients(grads)
    np.testing.assert_allclose(state.model.weight, [[-1.0]], 1e-6)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"num_workers": 0}, "num_workers"),
        ({"devices": 99}, "99 devices"),
        ({"devices": []}, "devices"),
        ({"grad_fn": None}, "grad_fn"),
    ],
)
def test_bad_arguments_are_refused_at_construction(options, match):
    with pytest.raises(ex.ConfigError, match=match):
        ex.WorkerPool(**{"grad_fn": echo, **options})
    assert not workers()


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda pool: pool.all_reduce([{"w": 1.0}]), "all 2 workers, but got 1"),
        (lambda pool: pool.gradients(None, []), "at least one batch"),
        (lambda pool: pool.gradients(None, {"x": 1.0}), r"pass \[batch\]"),
        (lambda pool: pool.gradients(None, [1.0], "max"), "op must be"),
        (lambda pool: pool.gradients(None, [np.ones(1), np.ones(2)]), "worker 1 do not match"),
        (lambda pool: pool.gradients(None, [1.0, 1.0, np.ones(2)]), "batch 2 do not match"),
        (lambda pool: pool.submit(2, 0, None, 1.0), "no worker 2"),
        (lambda pool: pool.submit(-1, 0, None, 1.0), "worker must be"),
        (lambda pool: pool.submit(0, 0, None, np.array([2**40])), "does not fit"),
        (lambda pool: pool.submit(0, 0, nn.Linear(1, 1), 1.0), "init"),
        (lambda pool: pool.receive(0, -1), "timeout"),
    ],
)
def test_bad_calls_are_refused(call, match):
    with ex.WorkerPool(echo, 2) as pool, pytest.raises(ex.EmbraxError, match=match):
        call(pool)
