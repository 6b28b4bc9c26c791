import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from tests.support import Weight, new_state

X = np.arange(22.0).reshape(11, 2)


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = threading.enumerate(), multiprocessing.active_children()
    yield
    assert (threading.enumerate(), multiprocessing.active_children()) == before


class Indexed:
    def __init__(self, read=X.__getitem__):
        self.read = read

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.read(index)


class Streamed:
    def __iter__(self):
        return iter(X)


def jitter(x, rng):
    x += rng.random(2)
    return x


def noise(seed, epoch, index):
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch, index))).random(2)


def rows(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("data", [X, list(X), Indexed(), Streamed()], ids=type)
def test_a_sample_s_randomness_comes_from_seed_epoch_and_index_alone(data, workers):
    loader = ex.DataLoader(data, 3, seed=7, transform=jitter, workers=workers)
    for epoch in range(2):
        expected = [np.array([2 * i, 2 * i + 1]) + noise(7, epoch, i) for i in range(11)]
        np.testing.assert_array_equal(np.concatenate(list(loader)), expected)


@pytest.mark.parametrize("data", [X, Streamed()], ids=type)
def test_an_augmented_padded_epoch_resumes_to_the_same_bits_with_other_workers(data):
    def make(workers):
        options = {"shuffle": data is X, "pad": 0, "workers": workers}
        return ex.DataLoader(data, 2, transform=lambda x, r: r.random(r.integers(40)), **options)

    whole, first, second = make(0), make(2), make(3)
    head = rows(first) + rows(itertools.islice(first, 2))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert head + rows(second) + rows(second) == [x for _ in range(3) for x in rows(whole)]


def test_processes_transform_their_shares_as_one_process_would(monkeypatch):
    whole = list(ex.DataLoader(X, 5, shuffle=True, transform=jitter))
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    shares = ex.DataLoader(X, 5, shuffle=True, transform=jitter, workers=2)
    assert rows(shares) == [np.array_split(batch, 2)[1].tolist() for batch in whole]


def test_a_transform_may_even_out_samples_and_read_a_column_of_names():
    ragged = ex.DataLoader([np.ones(3), np.ones(4)], 2, transform=lambda x, _: x[:2])
    named = ex.DataLoader({"name": ["a", "bc"]}, 2, transform=lambda x, _: len(x["name"]))
    assert (rows(ragged), rows(named)) == ([[[1, 1], [1, 1]]], [[1, 2]])


class UnpicklableError(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} {two}")


def at_sample_five(act):
    def transform(x, rng):
        return act() if x[0] == 10 else x

    return transform


def fail(error):
    raise error


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_s_error_arrives_at_its_batch_with_the_index(workers):
    loader = ex.DataLoader(X, 2, transform=at_sample_five(lambda: {}["key"]), workers=workers)
    with pytest.raises(KeyError, match="transformed sample 5"):
        list(loader)
    assert loader.state_dict()["batch"] == 2


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: os._exit(3), "died at sample 5: it exited with status 3"),
        (lambda: sys.exit(0), "died at sample 5"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "died at sample 5: .* signal 9"),
        (lambda: fail(UnpicklableError(1, 2)), "(?s)UnpicklableError: 1 2.*sample 5"),
        (lambda: lambda: None, r"samples \[4, 5\] cannot pass between processes"),
        (lambda: jnp.ones(2) * 2, "(?s)cannot run JAX.*sample 5"),
        (lambda: jnp.zeros((3, 5, 7)), "(?s)cannot run JAX.*sample 5"),
    ],
)
def test_a_worker_that_cannot_go_on_names_the_sample(act, message, prefetch):
    jnp.ones(2) * 2  # What is compiled already takes another way through JAX.
    loader = ex.DataLoader(X, 2, transform=at_sample_five(act), workers=2, prefetch=prefetch)
    with pytest.raises(ex.EmbraxError, match=message):
        list(loader)
    assert loader.state_dict()["batch"] == 2


def test_a_stream_s_error_waits_for_the_batches_before_it():
    loader = ex.DataLoader((X[i] for i in range(12)), 2, transform=jitter, workers=2)
    with pytest.raises(IndexError, match="read sample 11"):
        list(loader)
    assert loader.state_dict()["batch"] == 5


def test_leaving_a_pass_ends_a_worker_that_hangs():
    transform = at_sample_five(lambda: time.sleep(1000))
    assert len(list(itertools.islice(ex.DataLoader(X, 2, transform=transform, workers=2), 2))) == 2


def test_workers_do_not_repeat_a_dataset_s_own_random_numbers():
    data = Indexed(lambda _: [np.random.random(), data.rng.random()])
    data.rng = np.random.default_rng(0)
    one, two = (ex.DataLoader(data, 2, workers=workers) for workers in (1, 2))
    epochs = [rows(two), rows(two)]
    assert len(np.unique(np.concatenate(epochs[0] + epochs[1]))) == 44
    assert rows(one) == epochs[0]


def test_workers_do_not_move_each_other_in_a_file_that_the_dataset_holds_open(tmp_path):
    def read(index):
        file.seek(index)
        time.sleep(0.005)
        return file.read(1)[0]

    (tmp_path / "bytes").write_bytes(bytes(range(11)))
    with open(tmp_path / "bytes", "rb", buffering=0) as file:
        assert rows(ex.DataLoader(Indexed(read), 1, workers=3)) == [[i] for i in range(11)]


def train(loader, loss_fn=lambda model, x: (model(x) ** 2).mean() / 100, **options):
    return ex.fit(new_state(Weight(jnp.ones(2))), loss_fn, loader, progress=False, **options)


@pytest.mark.parametrize(
    ("act", "workers", "error", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 2, ex.EmbraxError, "died at sample 5"),
        (lambda: {}["key"], 2, KeyError, "transformed sample 5"),
        (lambda: {}["key"], 0, KeyError, "transformed sample 5"),
    ],
)
def test_fit_names_the_sample_that_failed_and_keeps_the_steps_before(act, workers, error, message):
    loader = ex.DataLoader(X, 2, transform=at_sample_five(act), workers=workers)
    with pytest.raises(error, match=message) as caught:
        train(loader, epochs=2)
    # The traceback still holds the pass, so only fit itself can have ended it.
    assert not multiprocessing.active_children()
    assert not [x for x in threading.enumerate() if x.name.startswith("embrax")]
    expected = np.prod([1 - (x**2).sum(0) / 2000 for x in (X[:2], X[2:4])], 0)
    np.testing.assert_allclose(caught.value.state.model.w, expected, rtol=1e-6)


@pytest.mark.slow
def test_fit_names_a_sample_that_fails_in_validation(tmp_path):
    good = ex.DataLoader(X, 2, transform=jitter, workers=2)
    bad = ex.DataLoader(X, 2, transform=at_sample_five(lambda: os._exit(3)), workers=2)
    with pytest.raises(ex.EmbraxError, match="died at sample 5") as caught:
        train(good, steps=9, validation=bad, validate_every=2, checkpoint_dir=tmp_path)
    assert (caught.value.state.step, multiprocessing.active_children()) == (2, [])


@pytest.mark.slow
def test_fit_ends_the_workers_when_it_stops_in_mid_epoch():
    loader = ex.DataLoader(X, 1, transform=at_sample_five(lambda: time.sleep(1000)), workers=2)
    assert train(loader, steps=2).steps == 2
    assert not multiprocessing.active_children()
    loader.set_epoch(1)
    with pytest.raises(ex.NonFiniteError) as caught:
        train(loader, lambda model, x: model(x).mean() * np.nan, steps=3)
    assert (caught.value.state.step, multiprocessing.active_children()) == (0, [])


@pytest.mark.slow
def test_a_repeated_ctrl_c_ends_a_fit_that_waits_for_a_stuck_worker():
    has_stepped = multiprocessing.Event()

    class Tell(ex.callbacks.Callback):
        def on_step(self, run):
            if run.step == 2:
                has_stepped.set()

    def hang():
        has_stepped.wait()
        time.sleep(1)
        for pause in (0.5, 60):
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(pause)

    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt) as caught:
        train(
            ex.DataLoader(X, 2, transform=at_sample_five(hang), workers=2),
            epochs=1,
            callbacks=[Tell()],
        )
    assert time.monotonic() - began < 60
    assert caught.value.state.step == 2
    assert not multiprocessing.active_children()


KILLED = """
import os, signal, sys, jax, numpy as np, optax, embrax as ex
folder, workers, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
class Kill(ex.callbacks.Callback):
    def on_step(self, run):
        self.first = getattr(self, "first", run.step)
        if run.step == last:
            os.kill(os.getpid(), signal.SIGKILL)
def train(workers, **options):
    key = jax.random.key(0)
    state = ex.TrainState.create(ex.nn.Linear(2, 1).init(key), optax.adam(0.1), key)
    loader = ex.DataLoader(np.arange(22.0).reshape(11, 2), 2, shuffle=True, workers=workers,
                           transform=lambda x, rng: x + rng.normal(size=2))
    loss = lambda model, x: (model(x) ** 2).mean()
    return ex.fit(state, loss, loader, epochs=3, progress=False, **options).state.model.weight
weight = train(workers, checkpoint_dir=folder, checkpoint_every=1, callbacks=[kill := Kill()])
print(weight.tobytes() == train(0).tobytes(), 7 < kill.first <= 10)  # An epoch has 6 steps.
"""


@pytest.mark.slow
def test_an_augmented_run_that_is_killed_resumes_to_the_same_bits_with_other_workers(tmp_path):
    def run(workers, last):
        # This returns only once every process that holds the pipe, workers included, has ended.
        command = [sys.executable, "-c", KILLED, tmp_path, str(workers), str(last)]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    assert run(2, 10).returncode == -signal.SIGKILL
    assert any(tmp_path.glob("step-*"))
    resumed = run(3, 0)
    assert (resumed.stdout, resumed.stderr) == ("True True\n", "")
