"""`fit`'s checkpoints: in the background, without frozen weights, and through Orbax."""

import errno
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from embrax.train.checkpoint import safetensors as files
from tests.support import KEY, assert_close, batchnorm_net, classify, examples, new_state
from tests.train.checkpoint import gan

every_format = pytest.mark.parametrize("checkpoint_format", ["safetensors", "orbax"])


def fit(folder, steps, state=None, **options):
    state = new_state(batchnorm_net(0.3), optax.adam(0.05)) if state is None else state
    loader = ex.DataLoader(examples(24), 8, shuffle=True)
    options = {"checkpoint_dir": folder, "checkpoint_every": folder and 1, **options}
    return ex.fit(state, classify, loader, steps=steps, progress=False, **options)


def outcome(result, average):
    return [(x.model, x.opt_state) for x in result.state.values()], average, dict(result.history)


@pytest.mark.slow
@every_format
def test_a_gan_that_is_killed_at_random_moments_ends_as_an_unbroken_one(
    tmp_path, checkpoint_format
):
    draw, ends = random.Random(0), []
    command = [sys.executable, "-m", gan.__name__, str(tmp_path / "run"), checkpoint_format]
    for _ in range(3):
        with subprocess.Popen(
            command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE
        ) as run:
            ends.append([int(run.stdout.readline()) for _ in range(draw.randint(3, 6))][-1])
            time.sleep(draw.random() / 50)  # A checkpoint is being written nearly all the time.
            run.kill()
    assert ends == sorted(set(ends))
    resumed = gan.train(tmp_path / "run", checkpoint_format=checkpoint_format, checkpoint_every=999)
    assert_close(outcome(*resumed), outcome(*gan.train(None)), 0)


@pytest.mark.parametrize(
    "strategy",
    [ex.Sharded(2), ex.LocalSGD(2, 2), ex.Asynchronous(1, devices=2)],
    ids=lambda x: type(x).__name__,
)
@pytest.mark.slow
@every_format
def test_several_states_resume_under_every_strategy(tmp_path, strategy, checkpoint_format):
    options = {"strategy": strategy, "checkpoint_format": checkpoint_format}
    gan.train(tmp_path, 3, **options)
    assert_close(
        outcome(*gan.train(tmp_path, 6, **options)), outcome(*gan.train(None, 6, strategy)), 0
    )


@pytest.mark.sampled
@every_format
def test_each_model_of_a_joint_checkpoint_loads_by_its_name(tmp_path, checkpoint_format):
    result, average = gan.train(tmp_path, 3, checkpoint_format=checkpoint_format)
    file, fresh = next(tmp_path.iterdir()), gan.new_states()
    assert_close(ex.load(fresh["d"].model, file, prefix="d"), result.state["d"].model, 0)
    assert_close(ex.load(fresh["g"].model, file, prefix="average"), average, 0)
    with pytest.raises(ex.RecordError, match="several models: average, d, g"):
        ex.load(fresh["g"].model, file)
    with pytest.raises(ex.RecordError, match="it has d, g, but this run has one state"):
        ex.load_state(file, fresh["g"])
    with pytest.raises(ex.RecordError, match=r"\(at 'd'\) is a checkpoint of another model"):
        ex.load_state(file, {"g": fresh["g"], "d": fresh["g"]})


def test_models_arrays_and_numbers_are_saved_beside_states(tmp_path):
    def tree(seed):
        model = ex.map_params(batchnorm_net(), lambda _, x: x + seed)
        return new_state(model), {"slow": model, "scale": jnp.float32(seed), "count": seed}

    ex.save_state(tmp_path / "run", tree(1))
    assert_close(ex.load_state(tmp_path / "run", tree(2)), tree(1), 0)


def test_steps_go_on_during_a_write_and_leave_its_values_alone(tmp_path, monkeypatch):
    write, has_gone_on = files.write_tensors, threading.Event()

    class Watch(ex.callbacks.Callback):
        def on_step(self, run):
            if run.step == 4:
                has_gone_on.set()

    def late(*arguments):
        assert has_gone_on.wait(60)
        write(*arguments)

    monkeypatch.setattr(files, "write_tensors", late)
    result = fit(tmp_path, 4, checkpoint_every=2, callbacks=[Watch()])
    early, last = (ex.load_state(x, result.state) for x in sorted(tmp_path.glob("step-*")))
    expected = fit(None, 2).state
    assert_close((early.model, early.opt_state), (expected.model, expected.opt_state), 0)
    assert_close(last.model, result.state.model, 0)


@pytest.mark.parametrize("failing", [3, 5])
def test_a_full_disk_is_raised_in_the_loop_and_the_last_checkpoint_survives(
    tmp_path, monkeypatch, failing
):
    real, calls = files.write_tensors, []

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def write(*arguments):
        calls.append(arguments)
        with monkeypatch.context() as patch:
            if len(calls) == failing:
                patch.setattr("os.fsync", full)
            real(*arguments)

    monkeypatch.setattr(files, "write_tensors", write)
    with pytest.raises(
        OSError, match=rf"(?s)No space left.*good one is .*0{failing - 1}\.safe"
    ) as caught:
        fit(tmp_path, 5, keep_last=1)
    assert caught.value.state.step >= failing
    assert [x.name for x in tmp_path.iterdir()] == [f"step-{failing - 1:09d}.safetensors"]


def adapted(shift=0.0):
    model = nn.Sequential(nn.Linear(3, 256), nn.Linear(256, 256), nn.Linear(256, 3)).init(KEY)
    model = ex.replace(model, {"1.weight": model[1].weight.at[7, 9].add(shift)})
    return new_state(nn.add_lora(model, "1").init(KEY), optax.adam(0.01))


@pytest.mark.sampled
@every_format
def test_an_adapter_run_saves_its_adapters_alone(tmp_path, checkpoint_format):
    options = {"save_frozen": False, "checkpoint_format": checkpoint_format, "keep_last": 1}
    fit(tmp_path, 1, adapted(), **options)
    resumed = fit(tmp_path, 2, adapted(), strategy=ex.Sharded(), **options).state.model
    assert_close(resumed, fit(None, 2, adapted()).state.model, 1e-4)
    size = sum(x.stat().st_size for x in tmp_path.rglob("*") if x.is_file())
    assert size < 5 * sum(x.nbytes for x in ex.trainable(resumed).values())
    with pytest.raises(
        ex.RecordError, match=r"frozen weights differ:\n  1.base_layer.weight\nBuild"
    ):
        fit(tmp_path, 3, adapted(1e-6), **options)


@pytest.mark.slow
def test_orbax_resumes_on_another_mesh_and_keeps_the_best_and_the_last(tmp_path):
    def state(strategy):
        blocks = nn.Stack(nn.Linear(4, 4) for _ in range(2))
        model = nn.Sequential(nn.Linear(3, 4), blocks, nn.BatchNorm1d(4), nn.Linear(4, 3)).init(KEY)
        return new_state(strategy.place(model), optax.sgd(0.1, 0.9))

    class Score(ex.callbacks.Callback):
        def on_validation(self, run, metrics):
            metrics["distance"] = abs(run.step - 2)

    first, second = ex.Sharded(4), ex.Sharded(2, tensor=2, rules={"0.weight": 0})
    options = {"checkpoint_format": "orbax", "keep_last": 1, "monitor": "distance", "mode": "min"}
    options |= {"validation": [examples(4)], "validate_every": 1, "callbacks": [Score()]}
    fit(tmp_path, 3, state(first), strategy=first, **options)
    result = fit(tmp_path, 5, state(second), strategy=second, **options)
    assert_close(result.state.model, fit(None, 5, state(first), strategy=first).state.model, 1e-4)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["orbax_2", "orbax_5"]
    best = ex.load_state(result.best_checkpoint, state(second))
    assert best.step == 2
    assert best.model[0].weight.sharding == state(second).model[0].weight.sharding
    with pytest.raises(ex.ConfigError, match="checkpoint_format='orbax'"):
        fit(tmp_path, 6)


def test_a_state_that_is_not_finite_is_not_saved(tmp_path):
    overflowing = optax.chain(optax.scale(1e25), optax.adam(0.1))
    with pytest.raises(ex.NonFiniteError, match=r"the optimiser's state for 0\.weight"):
        fit(tmp_path, 1, new_state(batchnorm_net(), overflowing))
    state = new_state(batchnorm_net(), optax.sgd(np.nan))
    assert_close(
        state.apply_gradients(ex.trainable(state.model), max_skipped=1).model, state.model, 0
    )
    with pytest.raises(ex.NonFiniteError, match=r"0\.weight is not finite"):
        ex.save_state(tmp_path / "run", new_state(ex.map_params(state.model, lambda _, x: x / 0)))
    with pytest.raises(ex.NonFiniteError, match=r"1\.0\.weight is not finite"):
        ex.save_state(tmp_path / "run", (state, ex.map_params(state.model, lambda _, x: x / 0)))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("cut", [False, True], ids=["flipped", "cut"])
def test_a_damaged_orbax_step_is_passed_over_and_kept(tmp_path, cut):
    expected = fit(tmp_path, 2, adapted(), checkpoint_format="orbax").state
    file = max((tmp_path / "orbax_2").rglob("*/d/*"), key=lambda x: x.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data[: len(data) // 2] if cut else data)
    with pytest.raises(ex.RecordError, match="orbax_2 is damaged"):
        ex.load_state(tmp_path / "orbax_2", expected)
    with pytest.warns(ex.EmbraxWarning, match="Passing over"):
        fit(tmp_path, 2, adapted(), checkpoint_format="orbax")
    assert_close(ex.load_state(tmp_path / "orbax_2", expected).model, expected.model, 0)
    assert len(list(tmp_path.glob("damaged-2-*"))) == 1


@every_format
def test_a_checkpoint_at_an_epoch_s_end_has_what_the_callbacks_did(tmp_path, checkpoint_format):
    class Reset(ex.callbacks.Callback):
        def on_epoch_end(self, run, metrics):
            run.state = run.state.replace(model=state.model)

    state = new_state(nn.Linear(3, 3).init(KEY))
    options = {"checkpoint_every": 2, "checkpoint_format": checkpoint_format, "progress": False}
    ex.fit(
        state,
        classify,
        [examples(4)] * 2,
        steps=4,
        checkpoint_dir=tmp_path,
        callbacks=[Reset()],
        **options,
    )
    assert_close([ex.load(state.model, x) for x in tmp_path.iterdir()], [state.model] * 2, 0)
