"""What each release saved opens whole, and goes on as it did there."""

import pickle
import shutil
from pathlib import Path

import jax
import pytest
from safetensors.flax import load_file

import embrax as ex
from tests.released.runs import BATCHES, RUNS, SAVED_AFTER, models, start
from tests.support import KEY, assert_close, run_steps


@pytest.fixture(scope="module", params=["d11be24", "062fd6d"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), folder)
    return folder


def assert_goes_on(saved, name, step, state):
    stored = load_file(saved / f"{name}.safetensors")
    record = {key[6:]: x for key, x in stored.items() if key.startswith("model.")}
    assert_close(dict(ex.to_record(state.model)), record, 1e-2 if "16-local" in name else 1e-6)
    assert state.step == SAVED_AFTER
    state, _ = run_steps(step, state, BATCHES[SAVED_AFTER:])
    final = load_file(saved / f"{name}.final.safetensors")
    # Half-precision runs now add up their gradients and updates in float32.
    assert_close(dict(ex.to_record(state.model)), final, 2e-2 if "16" in name else 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes(saved, name):
    step, fresh = start(name)
    assert_goes_on(saved, name, step, ex.load_state(saved / f"{name}.safetensors", fresh))


@pytest.mark.sampled
@pytest.mark.parametrize("name", RUNS)
def test_a_state_stored_through_orbax_resumes(saved, name):
    orbax = pytest.importorskip("orbax.checkpoint")
    step, fresh = start(name)
    with orbax.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(saved / f"{name}.orbax", step(fresh, BATCHES[0])[0])
    assert_goes_on(saved, name, step, state)


def test_pickled_models_are_the_models_that_are_built_today(saved):
    built = models()
    files = sorted(saved.glob("*.pickle"))
    assert len(files) > 120
    for path in files:
        loaded, model = pickle.loads(path.read_bytes()), built[path.stem]
        assert jax.tree.structure(loaded) == jax.tree.structure(model), path.stem
        if path.stem != "lazy resnet" and "Lazy" not in path.stem:
            assert_close(loaded.init(KEY), model.init(KEY), 1e-6)
