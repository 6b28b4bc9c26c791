"""A checkpoint knows its run, and one live run owns a folder."""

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
