import os
import re
import subprocess
import sys

import numpy as np
import pytest

import embrax as ex
from embrax.demo.digits import load_dataset


def demo(folder, *arguments):
    env = {k: v for k, v in os.environ.items() if k not in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES")}
    command = [sys.executable, "-m", "embrax.demo", *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=400)


@pytest.mark.slow
def test_the_demo_learns_the_digits_and_leaves_weights_curves_and_a_cache(tmp_path):
    done = demo(tmp_path, "--plot", "--compilation-cache", "cache")
    assert done.returncode == 0, done.stderr
    assert (
        float(re.fullmatch(r"test accuracy: (\d\.\d{4})", done.stdout.splitlines()[-1])[1]) >= 0.97
    )
    assert {path.name for path in tmp_path.iterdir()} == {
        "cache",
        "curves.png",
        "digits.safetensors",
    }
    assert list(tmp_path.glob("cache/jit_train_step*"))


@pytest.mark.slow
def test_the_demo_learns_the_digits_under_autocast(tmp_path):
    done = demo(tmp_path, "--autocast")
    assert float(done.stdout.split()[-1]) >= 0.97, done.stderr


def test_a_missing_file_is_one_line_without_a_traceback(tmp_path):
    done = demo(tmp_path, "--data", "nowhere.npz")
    assert done.returncode == 1
    assert re.fullmatch(r"error: .*nowhere\.npz.*\n", done.stderr)


@pytest.mark.parametrize("shape", [(36,), (6, 6), (1, 6, 6), (6, 6, 1)])
def test_images_in_any_layout_are_split_without_overlap(tmp_path, shape):
    np.savez(tmp_path / "d.npz", x=np.arange(360).reshape(10, *shape), y=np.arange(10) * 3.0)
    train, test, classes = load_dataset(tmp_path / "d.npz")
    assert (train["x"].shape, test["x"].shape, classes) == ((8, 1, 6, 6), (2, 1, 6, 6), 10)
    assert sorted([*train["y"], *test["y"]]) == list(range(10))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.ones(3)}, r"x and y.*images"),
        ({"x": np.ones((9, 4)), "y": np.ones(8)}, r"\(9, 4\) and \(8,\)"),
        ({"x": np.full((9, 4), np.nan), "y": np.ones(9)}, "finite"),
        ({"x": np.ones((9, 4)), "y": np.full(9, 0.5)}, "class labels"),
        ({"x": np.array([{}]), "y": np.ones(1)}, "cannot be read"),
    ],
)
def test_bad_data_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(ex.RecordError, match=message):
        load_dataset(tmp_path / "d.npz")


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "engine"), [([], "pmap"), (["--engine", "jit"], "jit")])
def test_the_synchronous_demo_runs_on_pmap_unless_told_otherwise(tmp_path, flags, engine):
    np.savez(tmp_path / "d.npz", x=np.arange(160).reshape(10, 16), y=np.arange(10) % 2)
    done = demo(tmp_path, "--data", "d.npz", "--epochs", "1", *flags)
    assert f"(Synchronous, engine {engine})" in done.stdout, done.stderr
