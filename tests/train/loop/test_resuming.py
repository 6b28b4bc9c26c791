"""A checkpoint knows its run, and one live run owns a folder."""

import json
import struct
from pathlib import Path

import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, classify, examples, new_state


class Rows:
    def __init__(self, seed):
        self.data = examples(8, seed)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {name: x[index] for name, x in self.data.items()}


def run(folder, steps, layer=nn.ReLU, optimizer=None, loader=None, **options):
    state = new_state(nn.Sequential(nn.Linear(3, 3), layer()).init(KEY), optimizer)
    options |= {"steps": steps, "checkpoint_dir": folder, "progress": False}
    return ex.fit(state, classify, loader or ex.DataLoader(Rows(0), 4), **options)


def injected(rate):
    return {"optimizer": optax.inject_hyperparams(optax.sgd)(rate)}


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"layer": nn.Tanh}, "1 is Tanh here, but was ReLU"),
        ({"layer": nn.Dropout}, {"layer": lambda: nn.Dropout(0.1)}, r"1\.p is 0\.1 here"),
        ({}, {"optimizer": optax.sgd(0.5)}, r"had -0\.1 where this one has -0\.5.*new ones apply"),
        (
            {"optimizer": optax.sgd(0.1, 0.9)},
            {"optimizer": optax.sgd(0.1, 0.9, nesterov=True)},
            "updates in another way",
        ),
        ({}, {"layer": lambda: nn.Sequential(nn.ReLU())}, "4 modules here, but had 3"),
        (injected(0.1), injected(0.5), r"0\.1.*0\.5.*keep their saved values"),
        ({}, {"loader": ex.DataLoader(Rows(1), 4)}, "training data differ"),
        ({"loader": [examples(4)]}, {"loader": [examples(4, 1)]}, "training data differ"),
    ],
)
def test_a_resume_that_differs_says_how(tmp_path, before, after, message):
    run(tmp_path, 2, **before)
    with pytest.warns(ex.EmbraxWarning, match=message) as caught:
        assert run(tmp_path, 3, **after).steps == 3
    assert [x.filename for x in caught] == [__file__]


def test_a_finished_run_says_that_it_resumed_and_trained_nothing(tmp_path):
    run(tmp_path, 2)
    with pytest.warns(ex.EmbraxWarning, match="resumed.*nothing was left to train"):
        run(tmp_path, 2)


def test_another_validation_set_ends_the_old_best(tmp_path):
    run(tmp_path, 2, validation=[examples(4)])
    harder = examples(4) | {"x": 100 * examples(4, 1)["x"]}
    with pytest.warns(ex.EmbraxWarning, match="validation data differ"):
        result = run(tmp_path, 4, validation=[harder])
    assert result.history["val_loss"][1] > result.history["val_loss"][0]
    assert result.best_checkpoint.name == "step-000000004.safetensors"


def test_a_second_live_run_is_refused_and_the_folder_is_free_afterwards(tmp_path):
    class Intrude(ex.callbacks.Callback):
        def on_step(self, _):
            run(tmp_path, 1)

    with pytest.raises(ex.ConfigError, match="Another live run"):
        run(tmp_path, 1, callbacks=[Intrude()])
    assert run(tmp_path, 1).steps == 1


def test_a_loader_that_shuffles_anew_is_warned_of_in_the_middle_of_an_epoch(tmp_path):
    class Shuffling:
        rng = np.random.default_rng(0)

        def __iter__(self):
            return (examples(4, seed) for seed in self.rng.permutation(50))

    run(tmp_path, 2, loader=Shuffling())
    with pytest.warns(ex.EmbraxWarning, match="may repeat some samples"):
        run(tmp_path, 3, loader=Shuffling())


def events_in(folder):
    from tensorboardX.proto.event_pb2 import Event

    for data in map(Path.read_bytes, sorted(folder.iterdir())):
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            yield Event.FromString(data[12 : 12 + size])
            data = data[16 + size :]


def test_a_run_that_dies_before_its_first_checkpoint_logs_each_step_once(tmp_path):
    class Die(ex.callbacks.Callback):
        def on_step(self, run):
            if run.step == 3:
                assert [x.step for x in events_in(tmp_path / "board")][-1] == 2
                raise MemoryError

    def attempt(*more):
        logs = ex.callbacks.JSONLines(log), ex.callbacks.TensorBoard(tmp_path / "board")
        run(tmp_path / "run", 4, callbacks=[*logs, *more], checkpoint_every=4, log_every=1)

    (log := tmp_path / "log").write_text('{"step": 77}\n')
    with pytest.raises(MemoryError):
        attempt(Die())
    attempt()
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == [77, 1, 2, 3, 4]
    assert [x.step for x in events_in(tmp_path / "board") if x.HasField("session_log")] == [1, 1]


@pytest.mark.parametrize("url", ["gs://bucket/m", Path("s3://bucket/m"), "https://host/m"])
@pytest.mark.parametrize(
    "use",
    [
        lambda url: ex.save({"w": np.ones(1)}, url),
        lambda url: ex.load(nn.Linear(1, 1), url),
        lambda url: ex.save_state(url, new_state(nn.Linear(1, 1).init(KEY))),
        lambda url: run(url, 1),
        ex.list_tensors,
        ex.use_compilation_cache,
        ex.callbacks.JSONLines,
        ex.callbacks.TensorBoard,
    ],
)
def test_a_url_is_refused_and_makes_no_folder(tmp_path, monkeypatch, use, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ex.ConfigError, match="is a URL"):
        use(url)
    assert not list(tmp_path.iterdir())
