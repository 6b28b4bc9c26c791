import subprocess
import sys
from pathlib import Path

import jax
import optax
import pytest
from safetensors.numpy import load_file

import embrax as ex
from embrax import nn
from tests.support import KEY, assert_close, batchnorm_net, classify, examples, new_state, run_steps
from tests.train.checkpoint.resumable import RUNS, STEPS, fresh, train

HERE = Path(__file__).parent


@pytest.mark.slow
def test_a_run_saved_mid_epoch_resumes_bit_for_bit_in_a_new_process(tmp_path):
    for name, options in RUNS.items():
        step, (state, loader) = ex.make_train_step(classify, **options), fresh()
        ex.save_state(tmp_path / name, train(step, state, loader, 4), loader)
        state, loader = fresh()
        ex.save_state(tmp_path / f"{name}.unbroken", train(step, state, loader, STEPS), loader)
    command = [sys.executable, "-m", "tests.train.checkpoint.resumable", tmp_path]
    subprocess.run(command, cwd=HERE.parents[2], check=True, timeout=500)
    for name in RUNS:
        resumed, unbroken = (load_file(tmp_path / f"{name}.{x}") for x in ("resumed", "unbroken"))
        assert_close(resumed, unbroken, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ex.Synchronous, ex.Sharded])
def test_a_run_resumes_on_another_number_of_devices(tmp_path, kind):
    fresh_state, batches = new_state(batchnorm_net(), optax.sgd(0.1, 0.9)), [examples(8)] * 2
    on_four = ex.make_train_step(classify, kind(devices=4))
    state, _ = run_steps(on_four, fresh_state, batches)
    ex.save_state(tmp_path / "run", state)
    for template in (fresh_state, state):
        loaded = ex.load_state(tmp_path / "run", template)
        resumed, _ = run_steps(ex.make_train_step(classify, kind(devices=2)), loaded, batches)
        assert_close(resumed.model, run_steps(on_four, state, batches)[0].model)


def test_the_file_has_one_tensor_for_each_path_and_loads_as_weights(tmp_path):
    state, _ = fresh()
    ex.save_state(tmp_path / "run", state)
    assert load_file(tmp_path / "run")["optimizer.0/mu/3.weight"].shape == (4,)
    assert_close(
        ex.load(ex.map_params(state.model, lambda _, x: 0 * x), tmp_path / "run"), state.model, 0
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: new_state(nn.Linear(3, 3).init(KEY), optax.adam(1)),
            r"(?s)another model.*model\.weight",
        ),
        (lambda: new_state(ex.cast(batchnorm_net(), "bfloat16"), optax.adam(1)), "another model"),
        (lambda: new_state(batchnorm_net(), optax.sgd(1)), "another optimiser"),
        (lambda: new_state(batchnorm_net(), optax.adamw(1)), "another optimiser"),
        (lambda: new_state(ex.freeze(batchnorm_net(), "0"), optax.adam(1)), "another optimiser"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused_and_moves_no_loader(tmp_path, other, message):
    loader = ex.DataLoader(examples(8), 2)
    next(iter(loader))
    ex.save_state(tmp_path / "run", new_state(batchnorm_net(), optax.adam(1)), loader)
    loader = ex.DataLoader(examples(8), 2)
    with pytest.raises(ex.RecordError, match=message):
        ex.load_state(tmp_path / "run", other(), loader)
    assert loader.state_dict()["batch"] == 0


def test_weights_alone_are_not_a_checkpoint(tmp_path):
    ex.save(batchnorm_net(), tmp_path / "net")
    with pytest.raises(ex.RecordError, match=r"ex\.load"):
        ex.load_state(tmp_path / "net", new_state(batchnorm_net()))


def test_a_state_goes_through_orbax(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    step, (template, loader) = ex.make_train_step(classify), fresh()
    state = train(step, template, loader, 2)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", template)
    assert_close(step(restored, examples(8))[0], step(state, examples(8))[0], 0)


def test_the_layout_that_orbax_stores_stays_as_released():
    paths = {jax.tree_util.keystr(k): x.shape for k, x in jax.tree.leaves_with_path(fresh()[0])}
    weights = [(4, 3), (5, 4), (3, 4), (3,)]
    assert [shape for path, shape in paths.items() if path.startswith(".weights")] == weights
    assert [shape for path, shape in paths.items() if path.startswith(".moments")] == [
        (),
        *[(5, 4), (4, 3), (3,), (3, 4)] * 2,
    ]
    assert list(paths)[-5:] == [".buffers[0]", ".buffers[1]", ".buffers[2]", ".step", ".key"]


def test_a_version_1_checkpoint_opens_whole():
    path, (state, loader) = HERE / "checkpoint-v1" / "step-000000004.safetensors", fresh()
    state, stored = ex.load_state(path, state, loader), load_file(path)
    assert (state.step, loader.epoch, loader.state_dict()["batch"]) == (4, 1, 1)
    assert_close(
        dict(ex.to_record(state.model)),
        {k[6:]: x for k, x in stored.items() if k.startswith("model.")},
    )
    assert_close(state.opt_state[0].nu["3.bias"], stored["optimizer.0/nu/3.bias"].mean(0))
