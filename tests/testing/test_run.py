import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.testing import CHECKS, ErrorCase, check_error, check_module

X = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)
DERIVATIVES = ["gradients", "forward_mode", "second_derivatives"]


class Tagger(ex.Module):
    embed: nn.Embedding
    hidden: nn.Linear
    norm: nn.BatchNorm1d
    drop: nn.Dropout

    def __init__(self):
        self.embed = nn.Embedding(5, 3)
        self.hidden = nn.LazyLinear(2)
        self.norm = nn.BatchNorm1d(2)
        self.drop = nn.Dropout(0.5)

    def __call__(self, batch, scale, *, mask, mode):
        assert (scale, mode) == (2, "tags")
        x = self.embed(batch["tokens"]) + batch["features"]
        logits = scale * self.drop(self.norm(self.hidden(x)))
        return {"logits": jnp.where(mask, logits, -jnp.inf), "best": (logits.argmax(-1), None)}


@pytest.mark.slow
def test_model_with_state_lazy_sizes_and_pytrees_passes():
    batch = {"tokens": np.array([0, 4, 2, 2]), "features": jnp.asarray(X)}
    kwargs = {"mask": X[:, :2] > -1, "mode": "tags"}
    report = check_module(Tagger, batch, 2, kwargs=kwargs, modes_differ=True)
    assert {*DERIVATIVES, "train_eval", "pmap", "shard_map"} <= set(report.passed)


def test_initialised_model_with_tied_and_frozen_weights_passes():
    def make():
        model = nn.Sequential(nn.Linear(3, 3), jnp.tanh, nn.Linear(3, 3))
        model = ex.freeze(ex.tie(model, "2.weight", to="0.weight"), "0.bias")
        return model.init(jax.random.key(0)).eval()

    only = ["gradients", "frozen_gradients", "lazy_shapes", "deepcopy", "retrace"]
    assert set(check_module(make, X, only=only).passed) == set(only)


@pytest.mark.parametrize("make", [nn.ReLU, nn.ELU, partial(nn.MaxPool1d, 2)])
def test_input_on_a_kink_is_no_failure(make):
    assert set(check_module(make, np.zeros((1, 4)), only=DERIVATIVES).passed) == set(DERIVATIVES)


def test_report_gives_a_reason_for_each_check_that_did_not_run():
    report = check_module(nn.Identity, X, only=["repr", "reference", "pickle"], skip="pickle")
    assert report.passed == ("repr",)
    assert report.skipped.keys() == set(CHECKS) - {"repr"}
    assert report.skipped["reference"] == "no reference was given"


def test_unknown_check_is_refused():
    with pytest.raises(ex.ConfigError, match=r"skip must be one of .*'gradients'.*'grads'"):
        check_module(nn.Identity, X, skip=["grads"])


def test_instance_in_place_of_make_is_refused():
    with pytest.raises(ex.ConfigError, match="instance of Linear"):
        check_module(nn.Linear(3, 2), X)


def test_error_case_needs_the_stated_type_and_message():
    bad = partial(nn.Linear, -1, 2)
    check_error(ErrorCase("negative", bad, ex.ConfigError, "in_features"))
    for run, error, match, complaint in [
        (bad, ex.ShapeError, "in_features", "but got ConfigError"),
        (bad, ex.ConfigError, "out_features", "matching 'out_features'"),
        (nn.Identity, ex.ConfigError, "", "nothing was raised"),
    ]:
        with pytest.raises(AssertionError, match=f"failed the check 'errors'.*{complaint}"):
            check_error(ErrorCase("negative", run, error, match))


@pytest.mark.slow
def test_runs_on_one_device_without_pytest_and_leaves_jax_as_it_was():
    script = """
import sys, jax, numpy as np
from embrax import nn, testing
report = testing.check_module(lambda: nn.Linear(3, 2), np.ones((4, 3)))
assert jax.device_count() == 1 and not jax.config.jax_enable_x64
assert {"pmap", "shard_map"} <= set(report.passed) and "device_move" in report.skipped
assert "pytest" not in sys.modules
"""
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=300)
