import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax.core.numerics import random
from embrax.nn import init
from tests.support import KEY, assert_close

SHAPE = (100, 50, 4)
FAN_IN, FAN_OUT = 200, 400

# The initialiser, and its mean, standard deviation, kurtosis and largest distance from the mean.
DISTRIBUTIONS = {
    "uniform": (init.uniform(0.1, 0.7), 0.4, 0.6 / math.sqrt(12), 1.8, 0.3),
    "normal": (init.normal(0.3, 0.02), 0.3, 0.02, 3, math.inf),
    "truncated": (init.trunc_normal(0.5, 2, -3.5, 4.5), 0.5, 2 * 0.87963, 2.3655, 4),
    "xavier_uniform": (init.xavier_uniform(2), 0, 2 * math.sqrt(2 / 600), 1.8, 0.2),
    "xavier_normal": (init.xavier_normal(), 0, math.sqrt(2 / 600), 3, math.inf),
    "kaiming_uniform": (init.kaiming_uniform(5**0.5), 0, 600**-0.5, 1.8, FAN_IN**-0.5),
    "kaiming_normal": (
        init.kaiming_normal(0, "fan_out", "relu"),
        0,
        (2 / FAN_OUT) ** 0.5,
        3,
        math.inf,
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_have_the_stated_distribution(name):
    draw, mean, std, kurtosis, reach = DISTRIBUTIONS[name]
    z = (np.asarray(draw(KEY, SHAPE, jnp.float32), np.float64) - mean) / std
    assert abs(z.mean()) < 0.03
    assert abs(z.std() - 1) < 0.02
    assert abs((z**4).mean() - kurtosis) < 0.2
    assert np.abs(z).max() * std <= reach * (1 + 1e-6)


def compare_eager_jit_and_vmap():
    def draw(key):
        key = random.fold_in(key, 7, 2**32 - 1)
        return {name: row[0](key, SHAPE, jnp.float32) for name, row in DISTRIBUTIONS.items()}

    assert_close(jax.jit(draw)(KEY), draw(KEY), 0)
    assert_close(jax.vmap(draw)(KEY[None]), {k: x[None] for k, x in draw(KEY).items()}, 0)


@pytest.mark.slow
def test_values_are_the_same_eagerly_under_jit_and_under_vmap():
    # Only XLA's usual optimisations, which the suite turns off, regroup and fuse arithmetic.
    script = "from tests.nn.test_init import *; compare_eager_jit_and_vmap()"
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"XLA_FLAGS": ""}}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200, **options)


def test_other_generators_work():
    values = init.uniform()(jax.random.key(0, impl="rbg"), (1000,), jnp.bfloat16)
    assert values.dtype == jnp.bfloat16
    assert abs(np.asarray(values, float).mean() - 0.5) < 0.05


def test_constants():
    values = [
        make(KEY, (2,), jnp.float32).tolist()
        for make in (init.zeros(), init.ones(), init.constant(0.5))
    ]
    assert values == [[0, 0], [1, 1], [0.5, 0.5]]


@pytest.mark.parametrize("shape", [(3, 2, 4), (8, 3)])
def test_orthogonal_has_orthonormal_rows_or_columns(shape):
    matrix = np.asarray(init.orthogonal(2.0)(KEY, shape, jnp.float32)).reshape(shape[0], -1)
    assert_close(np.linalg.svd(matrix, compute_uv=False), np.full(3, 2.0))


def test_bad_arguments_are_refused():
    for make in (
        lambda: init.uniform(1, 0),
        lambda: init.normal(std=-1),
        lambda: init.kaiming_normal(mode="in"),
    ):
        with pytest.raises(ex.ConfigError, match="but got"):
            make()
    with pytest.raises(ex.ShapeError, match="2 dimensions"):
        init.xavier_normal()(KEY, (3,), jnp.float32)


@pytest.mark.parametrize(
    ("draw", "shape", "match"),
    [
        (init.eye(), (2, 2, 2), "needs 2 dimensions"),
        (init.sparse(0.5), (2,), "needs 2 dimensions"),
        (init.dirac(), (2, 2), "3 or 4 or 5"),
        (init.dirac(2), (3, 1, 1), "groups=2 must divide"),
    ],
)
def test_a_structured_initialiser_refuses_a_shape_that_it_does_not_fit(draw, shape, match):
    with pytest.raises(ex.ShapeError, match=match):
        draw(KEY, shape, jnp.float32)
