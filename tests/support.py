"""Small models and comparisons that many tests share."""

import re

import jax
import numpy as np
import optax

import embrax as ex
from embrax import nn
from embrax.nn import functional as F

KEY = jax.random.key(0)


class Weight(ex.Module):
    w: jax.Array = ex.param()

    def __call__(self, x):
        return self.w * x


def batchnorm_net(dropout=0.0):
    return nn.Sequential(
        nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(dropout), nn.Linear(4, 3)
    ).init(KEY)


def classify(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def regress(model, batch):
    return ((model(batch["x"])[:, 0] - batch["y"]) ** 2).mean()


def examples(rows, seed=0):
    rng = np.random.default_rng(seed)
    return {"x": rng.normal(size=(rows, 3)).astype(np.float32), "y": rng.integers(0, 3, rows)}


def new_state(model, optimizer=None, seed=1):
    return ex.TrainState.create(model, optimizer or optax.sgd(0.1), jax.random.key(seed))


def run_steps(step, state, batches):
    for batch in batches:
        state, metrics = step(state, batch)
    return state, metrics


def assert_close(actual, expected, tolerance=1e-5):
    """Compares pytrees leaf by leaf. A tolerance of 0 means bit for bit."""
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, a), b in pairs:
        assert np.shape(a) == np.shape(b), path
        np.testing.assert_allclose(
            np.asarray(a, np.float64),
            np.asarray(b, np.float64),
            rtol=tolerance,
            atol=tolerance,
            err_msg=jax.tree_util.keystr(path),
        )


def layer_rows(summary):
    """The class, the output and the FLOPs of each path in `ex.summary`'s table of layers."""
    rows = (re.split("  +", line) for line in summary.split("\n\n")[1].splitlines()[1:-1])
    return {path: (*rest, int(flops.replace(",", ""))) for path, *rest, flops in rows}
