import json
import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import embrax as ex
from embrax.train.fit.callbacks import (
    Callback,
    EarlyStopping,
    JSONLines,
    MovingAverage,
)
from tests.support import Weight, assert_close, classify, new_state
from tests.train.checkpoint.resumable import RUNS, fresh


def loss(model, x):
    return model(x).mean()


def start():
    """With `loss`, each step lowers the weight by the batch's mean."""
    return new_state(Weight(jnp.zeros(())), optax.sgd(1.0))


def fit(loader, state=None, loss_fn=loss, **options):
    return ex.fit(state or start(), loss_fn, loader, **{"progress": False, **options})


def batches(*values):
    return [np.array([value], np.float32) for value in values]


def saved_steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("step-*"))


class Unsized:
    def __iter__(self):
        return iter(batches(1, 10, 100))


LOADERS = pytest.mark.parametrize(
    "make",
    [lambda: batches(1, 10, 100), lambda: ex.DataLoader(np.array([1.0, 10, 100]), 1), Unsized],
)


@LOADERS
def test_steps_cycle_through_the_loader_and_the_last_loss_is_true(make):
    state = start()
    result = fit(make(), state, steps=5)
    assert (result.steps, result.state.model.w, result.final_loss) == (5, -122, -1120)
    assert result.history["loss"] == [0, -10, -1100, -111, -1120]
    assert (state.model.w, result.stop_reason) == (0, "finished")
    assert fit(make(), epochs=2).state.model.w == -222


@LOADERS
@pytest.mark.parametrize("first", [2, 3, 4])
def test_a_resumed_run_goes_on_where_it_stopped(make, first, tmp_path):
    fit(make(), steps=first, checkpoint_dir=tmp_path)
    resumed, unbroken = fit(make(), epochs=2, checkpoint_dir=tmp_path), fit(make(), epochs=2)
    assert (resumed.steps, dict(resumed.history)) == (6, dict(unbroken.history))
    again = fit(make(), epochs=2, checkpoint_dir=tmp_path)
    assert (again.state.model.w, again.final_loss) == (-222, unbroken.final_loss)


def test_a_second_fit_goes_on_from_the_first_and_counts_are_totals():
    loader = ex.DataLoader(np.array([1.0, 10, 100]), 1)
    result = fit(loader, fit(loader, steps=2).state, steps=4)
    assert result.state.model.w == -112
    assert fit(loader, epochs=1).history["loss"] == [0, -10, -1100]
    with pytest.raises(ex.ConfigError, match="totals"):
        fit(loader, result.state, steps=4)


def test_zero_steps_or_an_empty_loader_return_the_state():
    state = start()
    result = fit(batches(1), state, steps=0)
    assert (result.state, result.steps, math.isnan(result.final_loss)) == (state, 0, True)
    with pytest.warns(UserWarning, match="empty"):
        result = fit([], state, steps=3)
    assert (result.state, result.steps) == (state, 0)


def test_a_one_shot_iterator_that_runs_dry_is_an_error_that_keeps_the_state():
    assert fit(iter(batches(1, 10)), epochs=1).steps == 2
    with pytest.raises(ex.ConfigError, match="ran dry after step 2") as caught:
        fit(iter(batches(1, 10)), steps=3)
    assert caught.value.state.model.w == -11


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"epochs": 1, "steps": 1}, "exactly one"),
        ({"steps": -1}, "steps must be"),
        ({"epochs": -1}, "epochs must be"),
        ({"steps": 1, "accumulate": 0}, "accumulate"),
        ({"steps": 1, "checkpoint_every": 2}, "checkpoint_dir"),
        ({"steps": 1, "callbacks": [print]}, "Callback"),
        ({"steps": 1, "validation": iter([])}, "one-shot"),
        ({"steps": 1, "validation": []}, "no batches"),
        ({"steps": 1, "validation": batches(1), "metric_fn": "accuracy"}, "metric_fn must be"),
        ({"steps": 1, "monitor": "val_accuracy"}, "validation="),
        ({"steps": 1, "checkpoint_dir": Path(__file__) / "inside"}, "cannot be written"),
    ],
)
def test_bad_arguments_are_refused_before_training(options, message):
    with pytest.raises(ex.ConfigError, match=message):
        fit(batches(1), loss_fn=lambda *_: pytest.fail("training began"), **options)


def test_the_last_checkpoints_and_the_best_are_kept(tmp_path):
    def distance(model, x):
        return {"distance": jnp.abs(model.w + 2)}

    options = {
        "validation": batches(1),
        "metric_fn": distance,
        "monitor": "val_distance",
        "mode": "min",
    }
    result = fit(batches(1), epochs=6, checkpoint_dir=tmp_path, keep_last=2, **options)
    assert result.history["val_distance"] == [1, 0, 1, 2, 3, 4]
    assert result.history["val_loss"] == [-1, -2, -3, -4, -5, -6]
    assert saved_steps(tmp_path) == [2, 5, 6]
    assert ex.load(Weight(jnp.zeros(())), result.best_checkpoint).w == -2


def test_a_damaged_checkpoint_is_passed_over_but_a_foreign_one_is_not(tmp_path):
    fit(batches(1, 10), steps=3, checkpoint_dir=tmp_path, checkpoint_every=1)
    newest = max(tmp_path.glob("step-*"))
    newest.write_bytes(newest.read_bytes()[:-1] + b"\x55")
    with pytest.raises(ex.RecordError, match="another optimiser"):
        fit(
            batches(1),
            new_state(Weight(jnp.zeros(())), optax.adam(1)),
            steps=4,
            checkpoint_dir=tmp_path,
        )
    with pytest.warns(UserWarning, match=f"damaged.*{newest.name}"):
        assert fit(batches(1, 10), steps=4, checkpoint_dir=tmp_path).state.model.w == -22
    for path in tmp_path.glob("step-*"):
        path.write_bytes(b"")
    with pytest.raises(ex.RecordError, match="Every checkpoint"), pytest.warns(match="damaged"):
        fit(batches(1, 10), steps=5, checkpoint_dir=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(number, tmp_path):
    script = f"""
import os, warnings, jax.numpy as jnp, numpy as np, jax, optax, embrax as ex
class Signal(ex.callbacks.Callback):
    def on_step(self, run):
        if run.step == 4:
            os.kill(os.getpid(), {int(number)})
model = ex.nn.Linear(1, 1).init(jax.random.key(0))
state = ex.TrainState.create(model, optax.sgd(1.0), jax.random.key(0))
try:
    ex.fit(state, lambda m, x: m(x).mean(), [np.ones((1, 1))] * 9, steps=99,
           checkpoint_dir={str(tmp_path)!r}, callbacks=[Signal()])
except BaseException as error:
    print(type(error).__name__, error.state.step, flush=True)
    raise
print("the next line")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200
    )
    expected = {
        signal.SIGINT: ("KeyboardInterrupt 4\n", -2),
        signal.SIGTERM: ("SystemExit 4\n", 143),
    }
    assert (done.stdout, done.returncode) == expected[number], done.stderr
    assert saved_steps(tmp_path) == [4]


@pytest.mark.parametrize("strategy", [None, ex.LocalSGD(2)])
def test_a_run_of_non_finite_steps_stops_and_keeps_the_last_good_checkpoint(tmp_path, strategy):
    options = {
        "checkpoint_dir": tmp_path,
        "checkpoint_every": 1,
        "keep_last": 1,
        "max_skipped": 9,
        "strategy": strategy,
    }
    pattern = r"step 12, nor in the 9 .*batch \(nan\), then the loss.*gradient of w.*0002\.safe"
    with pytest.raises(ex.NonFiniteError, match=pattern):
        fit(batches(1, 1, *[np.nan] * 50), epochs=1, **options)
    assert saved_steps(tmp_path) == [2]


def test_a_run_of_non_finite_steps_between_two_reports_is_not_missed():
    with pytest.raises(ex.NonFiniteError, match=r"step 12, nor in the 9 before it\. .*: batch"):
        fit(batches(1, 1, *[np.nan] * 10, 1, 1), epochs=1, max_skipped=9)


def test_a_bad_step_at_each_epochs_end_only_delays_the_checkpoint(tmp_path):
    with pytest.warns(UserWarning, match="3 steps were not finite"):
        fit(batches(1, 1, np.nan), epochs=3, checkpoint_dir=tmp_path, max_skipped=1)
    assert saved_steps(tmp_path) == [4, 7, 9]


def test_a_source_may_refill_one_buffer():
    def refilling():
        raw = np.zeros(1 << 18, np.float32)
        start = -raw.ctypes.data % 64 // 4  # JAX shares only memory that is aligned.
        buffer = raw[start : start + (1 << 17)].reshape(512, 256)
        for value in range(20):
            buffer[:] = value
            yield buffer

    def slow(model, x):
        return model(x).mean() + 0 * (x @ x.T).sum()

    state = new_state(Weight(jnp.ones(())), optax.sgd(0.0))
    assert fit(refilling(), state, slow, epochs=1).history["loss"] == list(range(20))
    assert ex.evaluate(state.model, lambda *x: {"mean": slow(*x)}, refilling()) == {"mean": 9.5}


def test_the_sampler_of_a_pytorch_style_loader_is_told_the_epoch():
    class Loader(Unsized):
        sampler = SimpleNamespace(set_epoch=lambda epoch: epochs.append(epoch))

    epochs = []
    fit(Loader(), epochs=3)
    assert epochs == [0, 1, 2]


def test_a_loaded_place_in_the_loader_counts_for_more_than_the_step():
    first, second = (ex.DataLoader(np.array([1.0, 10, 100]), 1) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert fit(second, start().replace(step=5), steps=6).state.model.w == -10


def test_the_training_loader_can_be_the_validation_too(tmp_path):
    def run(name, *stops):
        for steps in stops:
            loader = ex.DataLoader(10.0 ** np.arange(5), 1, shuffle=True)
            result = fit(loader, steps=steps, validation=loader, checkpoint_dir=tmp_path / name)
        return result.history["loss"], result.history["val_loss"][-1]

    assert run("broken", 2, 4, 8) == run("unbroken", 8)


def test_a_validation_metric_may_be_named_loss():
    def scores(model, x):
        return {"loss": model.w * 7, "w": model.w}

    history = fit(batches(1), epochs=1, validation=batches(1), metric_fn=scores).history
    assert (history["val_loss"], history["val_w"]) == ([-7], [-1])


def test_the_best_follows_a_training_metric_and_a_changed_monitor(tmp_path):
    options = {"checkpoint_dir": tmp_path, "keep_last": 1, "monitor": "loss"}
    assert fit(batches(1), epochs=3, mode="max", **options).best_checkpoint.stem.endswith("01")
    assert saved_steps(tmp_path) == [1, 3]
    result = fit(batches(1), epochs=5, validation=batches(-9), checkpoint_dir=tmp_path)
    assert result.best_checkpoint.stem.endswith("04")


def test_stopping_inside_an_epoch_uses_up_no_patience(tmp_path):
    for steps in (4, 5, 100):
        options = {"validation": batches(-1), "callbacks": [EarlyStopping(patience=2)]}
        result = fit(batches(1, 1, 1), steps=steps, checkpoint_dir=tmp_path, **options)
    assert (result.steps, result.history.steps("val_loss")) == (9, [3, 4, 5, 6, 9])


@pytest.mark.parametrize("strategy", [None, ex.Synchronous()])
def test_a_callback_can_keep_the_model(strategy):
    class Keep(Callback):
        def on_step(self, run):
            kept.append((run.state.model, average.model))

    kept, average = [], MovingAverage(0.5)
    fit(batches(1, 1, 1), epochs=1, strategy=strategy, callbacks=[Keep(), average])
    assert [(a.w, b.w) for a, b in kept] == [(-1, 0), (-2, -0.5), (-3, -1.25)]


def test_the_moving_average_follows_the_weights_to_other_devices():
    average = MovingAverage(0.5)
    state = new_state(ex.to_device(Weight(jnp.zeros(())), jax.devices()[-1]), optax.sgd(1.0))
    fit(batches(1, 1), state, epochs=1, strategy=ex.Synchronous(devices=2), callbacks=[average])
    assert average.model.w == -1.25


def test_a_callbacks_state_may_hold_numpy_numbers_but_not_nested_arrays(tmp_path):
    class Holder(Callback):
        def __init__(self, held):
            self.held = held

        def state_dict(self):
            return {"held": self.held}

        def load_state_dict(self, state):
            self.held = state["held"]

    fit(batches(1), steps=1, checkpoint_dir=tmp_path, callbacks=[Holder(np.float32(2))])
    fit(batches(1), steps=2, checkpoint_dir=tmp_path, callbacks=[holder := Holder(None)])
    assert holder.held == 2
    with pytest.raises(ex.ConfigError, match=r"Holder.*a name of its own"):
        fit(batches(1), steps=2, checkpoint_dir=tmp_path / "b", callbacks=[Holder([np.ones(2)])])


def test_a_few_non_finite_steps_give_a_warning():
    with pytest.warns(UserWarning, match="2 steps were not finite"):
        assert fit(batches(1, np.nan), epochs=2, max_skipped=1).state.model.w == -2


def test_changing_shapes_give_a_warning_that_names_them():
    with pytest.warns(UserWarning, match=r"recompiling.*float32\[1,4\] to batch float32\[1,5\]"):
        fit([np.ones((1, n), np.float32) for n in range(1, 7)], epochs=1)


def test_metrics_are_fetched_only_at_reports():
    class Watch(Callback):
        def on_metrics(self, run, step, metrics):
            seen.append(run.step)

    seen = []
    fit(batches(*[0] * 7), epochs=1, log_every=3, callbacks=[Watch()])
    assert seen == [1, 3, 3, 6, 6, 6, 7]


def test_callbacks_resume_with_the_run(tmp_path):
    def run(name, *stops):
        for steps in stops:
            average = MovingAverage(0.5)
            callbacks = [average, EarlyStopping(patience=3), JSONLines(tmp_path / f"{name}.jsonl")]
            options = {"checkpoint_dir": tmp_path / name, "callbacks": callbacks}
            result = fit(batches(1, 1), steps=steps, validation=batches(-1), **options)
            log = (tmp_path / f"{name}.jsonl").read_text()
        return result.steps, result.stop_reason, float(average.model.w), log

    steps, reason, average, log = run("broken", 4, 100)
    assert (steps, reason, average, log) == run("unbroken", 100)
    assert (steps, reason, average) == (8, "stopped", -7 - 0.5**8)
    assert [json.loads(line) for line in log.splitlines()[1:3]] == [
        {"step": 2, "loss": -1, "skipped": 0},
        {"step": 2, "val_loss": 2},
    ]


def test_a_monitor_that_does_not_exist_lists_those_that_do():
    with pytest.raises(ex.ConfigError, match=r"'val_loss' is not among.*'loss'"):
        fit(batches(1), epochs=2, callbacks=[EarlyStopping()])


def test_fit_resumes_from_a_version_1_folder(tmp_path):
    def run(folder):
        (state, loader), average = fresh(), MovingAverage(0.5)
        options = {"checkpoint_dir": folder, "callbacks": [average], **RUNS["local"]}
        return fit(loader, state, classify, steps=5, **options), average.model

    shutil.copytree(Path(__file__).parents[1] / "checkpoint" / "checkpoint-v1", tmp_path / "old")
    stored = load_file(tmp_path / "old" / "step-000000004.safetensors")
    result, average = run(tmp_path / "old")
    assert result.history["loss"][:4] == stored["extra.history.loss"][1].tolist()
    assert result.steps == 5
    assert_close(
        average[4].bias, (stored["extra.MovingAverage#0.4.bias"] + result.state.model[4].bias) / 2
    )
